#!/bin/bash
# The comparison with the three MPIs and Mooncake, which it installs. Usage: peers-mpi.sh KVLANE_BENCH
set -u
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=tests/tools/tap.sh
source "$here/tap.sh"
bench=$(realpath "$1")

test_each_mpi_runs_on_each_link_and_with_yielding() {
    local mpi
    type -P mpicc >/dev/null || skip 'needs openmpi-bin and libopenmpi-dev'
    [[ $(uname -m) == x86_64 ]] || skip 'Intel MPI is only for x86-64'
    for mpi in intel-mpi mpich; do
        expect 0 "$here/../python/environment" "$mpi" "$(dirname "$bench")/.."
    done
    expect 0 "$here/../../bench/peers/compare" --bench "$bench" --quick --json mpi-tcp-4k mpi-shm-4-8b
    jq -es '.[:2] | all(.ours > 0 and (.peers | keys) == ["Intel MPI", "MPICH", "Open MPI"] and
        .theirs == (.peers | [.[]] | min))' out >/dev/null || fail 'not every MPI gave a time'
    has out '"Intel MPI": "2021\.[0-9.]+", "MPICH": "[0-9]'
}

test_mooncake_runs_over_tcp() {
    unshare --map-root-user --net true || skip "this user can't make a network namespace"
    [[ $(uname -m) == x86_64 ]] || skip "Mooncake's package is tried only on x86-64"
    hang_limit=300 expect 0 "$here/../python/environment" mooncake "$(dirname "$bench")/.."
    expect 0 "$here/../../bench/peers/compare" --bench "$bench" --quick --json tcp-mooncake-4k
    jq -es '.[0].ours > 0 and .[0].theirs > 0 and .[1].Mooncake' out >/dev/null || fail 'no figures'
    expect 0 "$here/../../bench/peers/compare" --bench "$bench" --quick --json objects-tcp-mooncake
    jq -es '.[:-1] | length == 8 and all(.ours > 0 and .theirs > 0)' out >/dev/null ||
        fail 'no figures of its store'
}

run_tests
