#!/bin/bash
# kvlane-bench links on one host. Usage: links.sh KVLANE KVLANE_BENCH FAULTY_BENCH
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
kvlane=$(realpath "$1") bench=$(realpath "$2") faulty_bench=$(realpath "$3")

readonly brief=(--milliseconds 1 --json)

# pairs_are EXPRESSION VALUE...: what Python makes of it for each `pair` in `out`, in order.
pairs_are() {
    python3 - "$@" <<'END' || fail "not the expected pairs"
import json, sys

found = []
for pair in map(json.loads, open("out")):
    assert 0 < pair["median_us"] <= pair["p99_us"] and pair["round_trips"] >= 10
    assert (pair["tail_us"] is None) == (pair["round_trips"] < 100) and pair["messages_per_second"] > 0
    for flow in "up", "down", "write", "both", "incast":
        assert pair[flow + "_rounds"] >= 1 and pair[flow + "_line_rate_share"] is None
        assert abs(pair[flow + "_gigabits_per_second"] / pair[flow + "_bytes_per_second"] - 8e-9) < 1e-15
    found.append(eval(f"f'{sys.argv[1]}'", pair))
assert found == sys.argv[2:], found
END
}

test_every_worker_meets_every_lane() {
    expect 0 "$bench" links -n 2 -s 2 --lanes 2 "${brief[@]}"
    pairs_are '{worker} {server}.{lane} {transport} {verified} {emulated} {lane_end["retries"]}' \
        {0,1}\ {0,1}.{0,1}' shm True False None'
    jq -es 'group_by([.server, .lane]) | all(.[0].incast_workers == 2 and
        ((map(.incast_bytes_per_second) | add) / .[0].incast_total_bytes_per_second - 1 | fabs) < 1e-6)' \
        out >/dev/null || fail "an incast's parts don't add up"
}

test_a_built_in_server_describes_its_end() {
    expect 0 "$kvlane" run -n 1 -s 1 --lanes 1 --transport tcp "$bench" links "${brief[@]}"
    sed -i 's/^\[worker 0\] //' out
    pairs_are '{transport} {counters_per} {lane_end["address"]} {lane_end["device"]}' \
        'tcp connection 127.0.0.1 lo'
    pairs_are '{lane_end["host"]} {lane_end["mtu"] > 0} {lane_end["retries"] >= 0}' \
        "$(uname -n) True True"
}

test_a_joint_job_prints_a_table() {
    expect 0 "$bench" links -s 0 --lanes 1 --transport tcp --milliseconds 1
    has out '^worker +lane +link +device +Gb/s +MTU +trips +p50 +p99 +msg/s +retries$'
    has out '^worker +lane +up +down +write +both +incast +total +rounds +retries$'
    has out '^0 [^ ]+ +0\.0 [^ ]+ +shm +- +- +- +[0-9]+ .* +-$'
    has out '^1 [^ ]+ +0\.0 [^ ]+ +tcp +lo +- +[0-9]+ .* +[0-9]+/[0-9]+$'
    has out '^1 [^ ]+ +0\.0 [^ ]+( +[0-9.]+){7} +[0-9]+/[0-9]+$'
}

test_wrong_data_is_laid_at_its_pair() {
    local fault
    for fault in flip stale; do
        FAULT=$fault expect 1 "$faulty_bench" links --lanes 1 "${brief[@]}"
        pairs_are '{worker} {verified}' '0 True' '1 False'
        has err 'wrong data between worker 1 and lane 0 of server 0'
    done
}

test_bad_flags() {
    refuses "--milliseconds is '0'" "$bench" links --milliseconds 0
    refuses "unexpected argument 'all'" "$bench" links all
}

run_tests
