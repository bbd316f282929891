#!/bin/bash
# kvlane-bench report across the test hosts.
set -u
# shellcheck source=tests/launch/hosts-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/../launch/hosts-support.sh"

# The job's server is on node-a, and its workers are on the other two.
test_the_measurements_cross_the_network() {
    use_hosts node-a node-b node-c
    run 0 -n 2 -s 1 "$BUILD_DIR/bench/kvlane-bench" report --quick --skip scaling --skip kernels \
        -o /dev/null --json kvlane-report.json
    jq -r '.runs[0] | .hosts[].name, (.sizes[], .job[] | "\(.transport) \(.path)"), .omissions[].what' \
        kvlane-report.json | grep -v ^rdma | sort -u >facts
    has_lines facts node-{a,b,c} 'shm within node-b' 'tcp from node-c to node-b' 'tcp null' \
        scaling kernels
    jq -r '.runs[0] | (.links[] | "\(.transport) \(.worker_end.host) \(.lane_end.host)"),
        (.collectives[] | "\(.transport) \(.path)"), (.hosts[] | select(.findings[0]).name)' \
        kvlane-report.json | grep -v ^rdma | sort -u >facts
    has_lines facts 'tcp node-'{b,c}' node-'{b,c} 'shm within node-b' 'tcp on 2 hosts' node-{b,c}
    has kvlane-report.json 'has a server but no worker'
    # Only the small jobs have a server there, and each of their rounds at 1 MiB brings it two.
    local rounds
    rounds=$(jq '[.runs[0].sizes[] | select(.transport == "tcp" and .size == 1048576 and
        .op != "pull").rounds] | add' kvlane-report.json)
    (($(bytes_sent_to node-b) > rounds * (2 << 20))) || fail 'too little reached node-b'
}

run_tests
