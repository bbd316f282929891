#!/bin/bash
# How kvlane run ends a job, and whom it blames. Usage: endings.sh KVLANE QUITTER
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
# shellcheck source=tests/tools/family.sh
source "$(dirname "${BASH_SOURCE[0]}")/family.sh"
kvlane=$(realpath "$1") quitter=$(realpath "$2")

test_int_leaves_nothing() {
    start_family
    kill -INT "$launcher"
    family_ends_with 130
}

test_term_leaves_nothing() {
    start_family
    kill -TERM "$launcher"
    family_ends_with 143
    is_empty err
}

test_kill_leaves_nothing() {
    start_family
    kill -KILL "$launcher"
    family_ends_with 137
}

test_kill_of_the_launchers_group_leaves_nothing() {
    starter=(setsid)
    start_family
    kill -KILL -- "-$launcher"
    family_ends_with 137
}

test_kill_of_the_agent_leaves_nothing() {
    start_family
    kill -KILL "$(<agent)"
    family_ends_with 1
    has err 'agent was killed by signal 9'
}

test_suspending_the_launcher_suspends_the_job() {
    start_family
    kill -TSTP "$launcher"
    eventually family_is T
    kill -CONT "$launcher"
    eventually family_is S
    kill -KILL "$launcher"
    family_ends_with 137
}

test_a_stalled_reader_does_not_hold_up_term() {
    mkfifo out
    exec 3<>out
    "$kvlane" run -n 1 -s 0 sh -c 'echo $$ >pid; exec yes' >out &
    local launcher=$! status=0
    eventually test -s pid
    eventually state_is S "$(<pid)"
    rm out
    kill -TERM "$launcher"
    eventually state_is 'Z?' "$launcher"
    state_is '' "$(<pid)" || fail "the worker outlived the launcher"
    wait "$launcher" || status=$?
    ((status == 143))
}

test_success_leaves_nothing() {
    expect 0 "$kvlane" run -n 2 -s 0 sh -c "$family"
    family_is '' || fail "a process outlived the launcher"
}

test_the_first_failure_is_named_and_stops_the_rest() {
    expect 3 "$kvlane" run -n 2 -s 0 sh -c '
        if [ $KVLANE_RANK = 0 ]; then
            trap "echo told to stop; exit 9" TERM
            echo $$ >stopped; kill -STOP $$; sleep 300
        fi
        until [ -s stopped ]; do sleep 0.02; done
        echo $$ >pid; seq 100; exit 3'
    has err "worker 1 \(pid $(<pid)\) exited with status 3"
    has err '^    100$'
    lacks err '^    50$'
    has out '^\[worker 0\] told to stop'
}

test_a_signal_is_named() {
    expect 137 "$kvlane" run -n 1 -s 0 sh -c 'kill -KILL $$'
    has err 'worker 0 .* killed by signal 9 \(Killed\)'
}

test_a_witness_that_exits_first_is_not_blamed() {
    expect 3 "$kvlane" run -n 2 -s 0 sh -c '
        if [ $KVLANE_RANK = 0 ]; then echo "worker 1 aborted" >&2; echo $$ >witness; exit 1; fi
        until [ -s witness ] && [ ! -e /proc/$(cat witness) ]; do sleep 0.02; done
        exit 3'
    has err 'failed: worker 1 '
}

test_a_command_that_cannot_run() {
    expect 127 "$kvlane" run -n 2 ./missing
    has err "can't run './missing' as worker .: No such file"
    touch data
    expect 126 "$kvlane" run -n 2 -s 0 ./data
    has err "can't run './data' as worker .: Permission denied"
}

test_workers_that_never_join() {
    expect 0 "$kvlane" run -n 2 echo hello
    has_lines out '[worker '{0,1}'] hello'
    is_empty err
}

test_workers_that_close() {
    local servers
    for servers in 0 2; do
        expect 0 "$kvlane" run -n 3 -s "$servers" "$quitter" close
        has_lines out '[worker '{0,1,2}'] joined'
        is_empty err
    done
}

test_a_worker_that_returns_without_closing() {
    expect 1 "$kvlane" run -n 2 -s 1 "$quitter" return
    has err 'failed: scheduler '
    has err '^    kvlane scheduler: .*worker 1'
    expect 1 "$kvlane" run -n 1 -s 1 "$quitter" return
    has err '^    kvlane scheduler: .*worker 0'
}

test_a_worker_that_aborts_is_blamed_though_it_exits_last() {
    local servers
    for servers in 0 1; do
        expect 3 "$kvlane" run -n 3 -s "$servers" "$quitter" abort
        has err 'failed: worker 2 .* status 3'
    done
}

test_a_worker_that_is_killed_is_blamed() {
    expect 137 "$kvlane" run -n 3 -s 1 "$quitter" die
    has err 'failed: worker 2 .* signal 9'
}

run_tests
