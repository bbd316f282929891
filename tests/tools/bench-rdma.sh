#!/bin/bash
# The benchmarks on an RDMA device. Usage: bench-rdma.sh COUNTING_BENCH KVLANE_BENCH COMPARE
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
counting_bench=$(realpath "$1") bench=$(realpath "$2") compare=$(realpath "$3")
hang_limit=600

# mebibytes JQ_ROUNDS: of so many rounds of 8 MiB.
mebibytes() {
    jq "8 * ($1)" out
}

# The untimed rounds are one of each flow, two that fill the async keys and three that check.
test_each_flow_of_links_is_made_of_the_verb_that_it_names() {
    expect 0 "$counting_bench" links -n 1 --lanes 1 --transport rdma --milliseconds 1 --json
    has err "^\[worker 0\] READ $(mebibytes '.down_rounds + 4') MiB, WRITE 0 MiB$"
    has err "^\[server 0\] READ $(mebibytes '.up_rounds + .both_rounds + .incast_rounds + 4') MiB,"
    has err "^\[server 0\] .* WRITE $(mebibytes '.write_rounds + .both_rounds + 2') MiB$"
    jq -e '.verified and .up_line_rate_share == null and all(.worker_end, .lane_end; .driver and .gid)' \
        out >/dev/null || fail 'not the expected pair'
}

test_a_plain_program_is_timed_beside_perftest() {
    type -P ib_send_lat >/dev/null || skip 'needs perftest'
    expect 0 "$compare" --bench "$bench" --quick --json rdma-8b-program
    jq -es '.[0] | .ours > 0 and .theirs > 0' out >/dev/null || fail 'no figures'
}

run_tests
