#!/bin/bash
# The comparison with the three MPIs, which it installs. Usage: peers-mpi.sh KVLANE_BENCH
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

run_tests
