#!/bin/bash
# What kvlane-bench report measures; tests/python/report has the drawing.
# Usage: report.sh KVLANE KVLANE_BENCH FAULTY_BENCH BINDIR DATADIR
# shellcheck disable=SC2016 # jq expands its own variables
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
kvlane=$(realpath "$1") bench=$(realpath "$2") faulty_bench=$(realpath "$3") bindir=$4 datadir=$5
# Its figures are made up, and round.
saved=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../python/report/round.json")

readonly no_page=(-o /dev/null --json kvlane-report.json)
readonly only_sizes=("${no_page[@]}" --quick --transport tcp --skip={scaling,kernels,collectives,links})
readonly nothing=("${no_page[@]}" --quick --skip={sizes,scaling,kernels,collectives,links})

# holds FILTER: is true of the first run in kvlane-report.json.
holds() {
    jq -e ".runs[0] | $1" kvlane-report.json >/dev/null || fail "not true: $1"
}

test_a_quick_run_has_every_part() {
    expect 0 "$bench" report --quick --label first "${no_page[@]}"
    has err '^\[ *1/[0-9]+, .*\] pushpull over shm$'
    holds '[.sizes[] | select(.size == 8 and .transport != "rdma") | .transport + " " + .op] ==
        ["shm pushpull", "shm push", "shm pull", "tcp pushpull", "tcp push", "tcp pull"]'
    holds '[.workers[] | select(.transport == "tcp").workers] == [1, 2]'
    holds '[.lanes[] | select(.transport == "shm").lanes] == [1, 2]'
    holds '[.kernels[] | select(.isa == "portable").dtype] | unique | length == 8'
    holds '.hosts[0].isa as $best | any(.kernels[]; .isa == $best)'
    holds 'any(.sizes[]; .transport == "rdma") != any(.omissions[]; .what == "rdma")'
    holds ".hosts[0] | .cpus > 0 and (.versions.kernel | contains(\"$(uname -r)\"))"
    holds '.failures == [] and .job == [] and .label == "first"'
    holds '[.collectives[] | select(.size == 8 and .transport != "rdma") | .transport + " " + .op] ==
        ["shm allreduce", "tcp allreduce"]'
    holds '[.links[] | select(.transport == "tcp") | [.worker, .server, .lane]] == [[0, 0, 0], [1, 0, 0]]'
    holds '.hosts[0] | any(.findings[]; .check == "transfer" and .status == "ok") and (.facts | length) > 0'
}

test_inside_a_job_it_measures_that_job_too_and_keeps_the_token_out() {
    expect 0 "$kvlane" run -n 3 -s 2 sh -c 'printenv KVLANE_TOKEN >token; exec "$@"' sh \
        "$bench" report "${no_page[@]}" --quick --transport tcp --skip={scaling,kernels,links}
    [[ $(grep -c wrote err) == 1 ]] || fail 'more than worker 0 wrote'
    holds '.job | length > 0 and all(.workers == 3 and .servers == 2 and .verified)'
    holds '.sizes | length > 0 and all(.workers == 2 and .transport == "tcp")'
    holds '[.collectives[] | [.workers, .whole_job]] | unique == [[2, null], [3, true]]'
    holds '(.hosts | length) == 1 and any(.omissions[]; .what == "shm")'
    ! grep -qFf token kvlane-report.* || fail 'the token is in the report'
}

test_wrong_data_shows_in_the_json_and_in_the_status() {
    FAULT=flip expect 1 "$faulty_bench" report "${only_sizes[@]}"
    has err 'measurements failed or gave wrong data'
    holds '(.sizes | length > 0 and all(.verified | not)) and (.failures | length) == 3'
}

# install_peers SCRIPT: makes an installation in which that stands for the peers' program.
install_peers() {
    [[ $bindir$datadir != /* && $datadir != /* ]] || skip "the installation can't be moved"
    install -D "$bench" "root/$bindir/kvlane-bench"
    install -D <(printf '#!/bin/sh\n%s\n' "$1") "root/$datadir/kvlane/peers/compare"
}

test_an_installed_copy_runs_its_peers() {
    jq -c '.runs[0].comparisons[], {kind: "versions", "Open MPI": "9.9"}' "$saved" >lines
    install_peers 'echo "$@" >arguments; cat lines'
    expect 0 "root/$bindir/kvlane-bench" report --peers "${nothing[@]}"
    has_lines arguments "--bench $(pwd -P)/root/$bindir/kvlane-bench --json --quick"
    holds '(.comparisons | length) == 3 and .peer_versions == {"Open MPI": "9.9"}'

    expect 0 "root/$bindir/kvlane-bench" report --only mpi-shm --only gloo "${no_page[@]}"
    has_lines arguments "--bench $(pwd -P)/root/$bindir/kvlane-bench --json mpi-shm gloo"
    holds '(.comparisons | length) == 3 and .sizes + .workers + .kernels + .links + .collectives == []'

    install_peers 'head -n 1 lines; echo nonsense; echo it broke >&2; exit 3'
    expect 1 "root/$bindir/kvlane-bench" report --peers "${nothing[@]}"
    holds '(.comparisons | length) == 1 and (.failures | length) == 2'
    holds '.failures[0].reason == "exit status 3, after it broke"'

    rm "root/$datadir/kvlane/peers/compare"
    expect 1 "root/$bindir/kvlane-bench" report --peers
    has err 'peers needs .*/compare'
}

test_bad_flags_are_refused_before_anything_is_measured() {
    refuses 'must be sizes, collectives, links, scaling or kernels' "$bench" report --skip all
    refuses 'measures nothing' "$bench" report --from "$saved" --peers
    cp "$saved" run.json
    refuses 'would be overwritten' "$bench" report --from run.json --json ./run.json
    expect 1 "$bench" report -o missing/page.html
    has err "can't write missing/page"
    lacks err pushpull
}

run_tests
