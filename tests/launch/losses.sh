#!/bin/bash
# Over ssh: the launcher, an agent, a host or the network is lost.
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
set -u
# shellcheck source=tests/launch/hosts-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/hosts-support.sh"

test_int_leaves_nothing() { use_hosts node-a node-b && check_nothing_outlives INT; }
test_term_leaves_nothing() { use_hosts node-a node-b && check_nothing_outlives TERM; }

test_kill_leaves_nothing_even_of_a_suspended_job() {
    use_hosts node-a node-b
    start_family
    kill -TSTP "$launcher"
    eventually family_is T
    kill -CONT "$launcher"
    eventually family_is S
    kill -TSTP "$launcher"
    eventually family_is T
    kill -KILL "$launcher"
    family_ends_with 137
    eventually nothing_runs
}

test_kill_of_an_agent_leaves_nothing() {
    use_hosts node-a
    start_family
    kill -KILL "$(<agent)"
    family_ends_with 1
    has err 'failed on node-a: .*the agent was killed by signal 9'
}

# No connection is closed: each side can only notice the other's silence.
test_a_cut_cable_ends_the_job_on_both_sides() {
    use_hosts node-c
    placement+=(--peer-timeout 3)
    start_family
    ip link set node-c nomaster
    trap 'ip link set node-c master switch; kill $(jobs -p)' EXIT
    family_ends_with 1
    has err 'failed on node-c: its agent has been silent for 3 s'
}

test_a_host_lost_before_the_save_is_not_taken_for_a_good_end() {
    local status=0
    use_hosts node-a
    touch hold
    start_savers -s 1 "$saver"
    kill -TERM "$launcher"
    eventually test -e agreed
    kill -KILL "$(pids_named ssh)"
    wait "$launcher" || status=$?
    ((status == 1)) || fail "status $status"
    has err 'lost node-a'
    has err 'the workers may not have saved$'
    eventually nothing_runs
}

test_a_host_that_is_down() {
    use_hosts node-a node-down
    run 1 -n 2 -s 0 true
    has err 'failed on node-down: .*check that the host is up'
}

writer_rests() {
    local before
    before=$(grep wchar "/proc/$(<pid)/io") && sleep 0.3 &&
        [[ $(grep wchar "/proc/$(<pid)/io") == "$before" ]]
}

test_a_stalled_reader_holds_the_job_back_but_not_its_end() {
    use_hosts node-a
    mkfifo pipe
    exec 3<>pipe
    "$kvlane" run "${placement[@]}" -n 1 -s 0 sh -c 'echo $$ >pid; exec yes' >pipe &
    local launcher=$! status=0
    eventually test -s pid
    eventually writer_rests
    (($(awk '/wchar/ { print $2 }' "/proc/$(<pid)/io") < 32 << 20)) || fail 'its output piled up'
    kill -TERM "$launcher"
    wait "$launcher" || status=$?
    ((status == 143)) || fail "status $status"
    state_is '' "$(<pid)" || fail 'the worker outlived the launcher'
}

run_tests
