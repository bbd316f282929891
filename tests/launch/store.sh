#!/bin/bash
# A store on two test hosts, with clients on those and on a third.
set -u
# shellcheck source=tests/launch/hosts-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/hosts-support.sh"
visitor=$BUILD_DIR/tests/tools/visitor

test_a_store_spans_hosts() {
    local founder server
    export KVL_STORE_TOKEN_FILE=$PWD/token KVL_STORE=node-a:9090
    on_host node-a "$kvlane" store --listen "$KVL_STORE" --servers 2 >printed 2>>log &
    founder=$!
    eventually grep -qs TOKEN_FILE printed
    has printed '^KVL_STORE=10\.77\.0\.11:9090$'
    on_host node-b "$kvlane" store --join "$KVL_STORE" 2>>log &
    server=$!
    expect 0 "$visitor" put a 5M
    for host in node-a node-b node-c; do
        on_host "$host" "$visitor" check a 5M put "$host" 3M 2>>log || fail "a client on $host failed"
    done
    expect 0 "$kvlane" status --store "$KVL_STORE" --json
    jq -e '[.nodes[] | select(.role == "server" and .objects.held_bytes > 0) | .host] ==
        ["node-a", "node-b"] and .objects.count == 4' out >/dev/null || fail 'one host has it all'
    kill "$(jq '.nodes[0].pid' out)"
    jobs_end_with 0 "$founder" "$server"
}

run_tests
