#!/bin/bash
# How kvlane run ends a job, and whom it blames. Usage: endings.sh KVLANE QUITTER SAVER SUMMER
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
# shellcheck source=tests/tools/family.sh
source "$(dirname "${BASH_SOURCE[0]}")/family.sh"
kvlane=$(realpath "$1") quitter=$(realpath "$2") saver=$(realpath "$3") summer=$(realpath "$4")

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

# Every worker is under a shell, whose last words accuse another.
test_the_text_of_stderr_blames_nobody() {
    local roles
    for roles in '-s 0' '-s 1' '-s 1 --all-roles'; do
        # shellcheck disable=SC2086 # several flags
        expect 3 "$kvlane" run -n 3 $roles sh -c '
            "$0" abort 2>/dev/null; status=$?
            echo "worker 0 aborted" >&2; exit $status' "$quitter"
        has err 'failed: worker 2 .* status 3'
    done
}

test_a_worker_that_aborts_and_never_exits_is_blamed() {
    expect 1 "$kvlane" run -n 2 -s 1 "$quitter" linger
    has err '^kvlane run: the job failed: worker 1 \(host .*\) aborted: told to'
}

# It exits after its witnesses, as a large process does, and has had no chance of a verdict.
test_a_scheduler_that_is_killed_is_blamed() {
    expect 9 "$kvlane" run -n 1 -s 1 --all-roles sh -c '
        if [ $KVLANE_ROLE = scheduler ]; then
            "$0" & until [ -e running ]; do sleep 0.02; done
            kill -KILL $!
            until [ -e witnessed ]; do sleep 0.02; done
            sleep 0.1; exit 9
        fi
        "$1" || { touch witnessed; exit 1; }' "$quitter" "$saver"
    has err 'failed: scheduler .* status 9'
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
    has err '^kvlane run: the job failed: worker 1 .* without calling kvl_close'
    expect 1 "$kvlane" run -n 2 -s 0 "$quitter" return
    has err '^kvlane run: the job failed: worker 1 .* without calling kvl_close'
    expect 1 "$kvlane" run -n 1 -s 1 "$quitter" return
    has err '^kvlane run: the job failed: worker 0 .* without calling kvl_close'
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

# It exits last, and once after the second that its peers are given.
test_a_worker_that_closes_and_then_fails_is_blamed() {
    local row servers way delay
    for row in '1 close 1.5' '1 abort 0' '1 crash 0' '0 close 0' '0 abort 0'; do
        read -r servers way delay <<<"$row"
        rm -f gone
        expect 7 "$kvlane" run -n 3 -s "$servers" sh -c '
            "$0" $1; status=$?
            [ $KVLANE_RANK = 2 ] || { touch gone; exit $status; }
            until [ -e gone ]; do sleep 0.02; done
            sleep $2; echo out of data; exit 7' "$summer" "$way" "$delay"
        has err '^kvlane run: the job failed: worker 2 .* status 7'
        has err '^    out of data'
    done
}

test_a_worker_that_closes_early_and_succeeds_is_named() {
    local way
    for way in close abort; do
        expect 1 "$kvlane" run -n 3 -s 1 "$summer" "$way"
        has err '^kvlane run: the job failed: a worker closed early: .* lacks worker 2, .*UNEVEN'
        has err '^kvlane run: as a result: worker [01] .* status 1'
    done
}

test_a_worker_that_closed_in_good_time_is_not_named() {
    expect 5 "$kvlane" run -n 2 -s 1 sh -c '"$0" close; exit $((KVLANE_RANK ? 0 : 5))' "$quitter"
    has err '^kvlane run: the job failed: worker 0 .* status 5'
    lacks err 'worker 1|closed early'
}

test_a_deadlock_is_nobodys_fault() {
    local row
    for row in '0 close' '1 abort' '1 crash'; do
        expect 1 "$kvlane" run -n 2 -s "${row% *}" "$summer" "${row#* }" deadlock
        has <(tail -n 1 err) '^kvlane run: the job failed: deadlock: .*worker 0'
    done
}

# The other worker has more to do after the job's end.
test_a_dropped_worker_is_not_waited_for() {
    expect 0 "$kvlane" run -n 2 -s 1 --max-workers 2 sh -c '
        [ $KVLANE_RANK = 0 ] && "$0" && sleep 0.5 && exec touch finished
        "$0" die; kill -STOP $$' "$quitter"
    has err '^kvlane run: the job went on without one: worker 1 .* had to be stopped'
    [[ -e finished ]] || fail 'worker 0 was stopped too'
}

run_tests
