#!/bin/bash
# Logs, wrappers, crashes and restarts, on this machine.
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
set -u
# shellcheck source=tests/launch/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

test_what_arrives() { check_what_arrives; }
test_gdb_has_the_terminal() { check_gdb_has_the_terminal; }

test_an_elastic_job_outlives_a_worker_but_not_its_last() {
    run 0 -n 3 -s 1 --max-workers 3 "$BUILD_DIR/tests/tools/quitter" die
    has err 'the job went on without one: worker 2 .* was killed by signal 9'
    run 137 -n 1 -s 1 --max-workers 1 "$BUILD_DIR/tests/tools/quitter" die
    has err 'the job failed: worker 0 .* was killed by signal 9'
    run 3 -n 2 -s 1 --max-workers 3 sh -c '[ $KVLANE_RANK = 0 ] || exit 3; exec "$0"' \
        "$BUILD_DIR/tests/tools/quitter"
}

test_an_elastic_job_outlives_an_observer_that_aborts() {
    local roles
    for roles in '-s 0' '-s 1' '-s 1 --all-roles'; do
        # shellcheck disable=SC2086 # several flags
        run 0 -n 2 $roles --max-workers 2 "$quitter" abort 1
        has err 'the job went on without one: worker 1 .* exited with status 3'
    done
    run 3 -n 2 -s 0 --max-workers 2 "$quitter" abort
    has err 'the job failed: worker 1 .* exited with status 3'
    run 3 -n 2 -s 0 --max-workers 2 sh -c '[ $KVLANE_RANK = 0 ] || exit 3; exec "$0"' "$quitter"
}

test_each_process_has_a_log() {
    run 0 -n 2 -s 1 --log-dir a/logs echo old
    run 0 -n 2 -s 1 --log-dir a/logs sh -c 'echo out $KVLANE_RANK; printf unfinished >&2'
    has_lines <(ls a/logs) {scheduler,server-0,worker-0,worker-1}.log
    has_lines a/logs/worker-1.log 'out 1' unfinished
    has_lines out '[worker 0] out 0' '[worker 1] out 1'
}

test_a_log_that_cannot_be_written_is_a_failure() {
    run 1 -n 1 -s 0 --log-dir /dev/null/logs touch ran
    has err "can't write the log /dev/null/logs/worker-0.log"
    [[ ! -e ran ]] || fail 'the job ran'
    ln -s /dev/full worker-0.log
    run 1 -n 1 -s 0 --log-dir . echo text
    has err 'output was lost: No space'
}

test_only_one_process_is_wrapped_and_none_times_out() {
    run 0 -n 2 -s 0 --peer-timeout 5 --wrap 'worker:1=env WRAPPED=yes' \
        sh -c 'echo ${WRAPPED-no} $KVLANE_PEER_TIMEOUT $KVLANE_START_TIMEOUT'
    has_lines out '[worker 0] no 0 0' '[worker 1] yes 0 0'
    run 127 -n 1 --wrap worker:0=no-such-tool true
    has err "can't run 'no-such-tool' as worker 0"
}

test_the_built_in_roles_can_be_wrapped() {
    local tool='sh -c '\''"$@"; echo ended with $?'\'' sh'
    run 0 -n 1 --wrap "server:0=$tool" --wrap "scheduler=$tool" "$quitter" close
    has_lines out '[worker 0] joined' '['{scheduler,'server 0'}'] ended with 0'
}

test_a_crash_says_how_to_get_a_core() {
    ulimit -Sc 0
    run 139 -n 1 -s 0 sh -c 'kill -SEGV $$'
    has err 'worker 0 .* signal 11 \(Segmentation fault\)'
    has err 'ulimit -c unlimited'
    run 137 -n 1 -s 0 sh -c 'kill -KILL $$'
    lacks err '[Cc]ore'
}

test_a_crash_names_its_core() {
    allow_cores
    run 134 -n 1 -s 0 sh -c 'kill -ABRT $$'
    has "$(sed -n 's,^Its core file is /,/,p' err)" ELF
}

test_too_few_descriptors_are_named() {
    ulimit -n 40
    run 126 -n 60 -s 0 sleep 300
    has err 'Too many open files.*ulimit -n'
}

test_a_quoted_command_gets_a_hint() {
    run 127 -n 1 -s 0 'echo hello'
    has err 'No shell splits the command'
}

test_the_schedulers_address_can_be_chosen() {
    run 0 -n 1 --scheduler 127.0.0.2 sh -c 'echo $KVLANE_SCHEDULER; exec "$0"' "$quitter"
    has out '127\.0\.0\.2:[0-9]+$'
    # Until the first scheduler listens, a second job could take its port.
    run 1 -n 1 sh -c 'until "$0" status >/dev/null 2>&1; do sleep 0.02; done
        "$0" run -n 1 --scheduler $KVLANE_SCHEDULER true 2>&1 | grep reserve; exit 1' "$kvlane"
    has out "can't reserve 127.0.0.1:[0-9]+: Address already in use"
}

test_restarts_end_at_the_first_success() {
    run 0 -n 1 -s 0 --restarts 5 --log-dir . \
        sh -c 'echo $KVLANE_TOKEN >>tokens; echo try $KVL_ATTEMPT; [ $KVL_ATTEMPT = 3 ]'
    has_lines out '[worker 0] try '{1,2,3}
    has err 'restart 2 of 5'
    has_lines worker-0.log 'try '{1,2,3} 'kvlane run: attempt '{2,3}
    [[ $(sort -u tokens | wc -l) == 3 ]] || fail 'a token was used twice'
}

test_restarts_run_out() {
    run 5 -n 1 -s 0 --restarts 2 sh -c 'exit $((KVL_ATTEMPT + 2))'
}

test_a_signal_or_a_missing_command_is_not_restarted() {
    run 127 -n 1 --restarts 2 ./missing
    lacks err restart
    run 143 -n 1 -s 0 --restarts 2 sh -c 'kill $(cut -d " " -f 4 /proc/$PPID/stat); exec sleep 300'
    lacks err restart
}

test_workers_get_the_variables_of_a_process_group() {
    check_the_process_group -s 1
    has_lines groups '0 3 0 3 0' '1 3 1 3 0' '2 3 2 3 0'
    MASTER_ADDR=mine run 0 -n 1 -s 0 --env MASTER_ADDR --env-worker MASTER_PORT=29500 \
        sh -c 'echo $MASTER_ADDR:$MASTER_PORT'
    has_lines out '[worker 0] mine:29500'
}

test_the_start_is_timed_from_the_first_worker() {
    run 0 -n 1 -s 1 --start-timeout 2 --stall-warning 1 sleep 3
    lacks err kvlane
    run 1 -n 2 -s 1 --start-timeout 0.5 sh -c '[ $KVLANE_RANK = 0 ] || exec sleep 300; exec "$0"' \
        "$BUILD_DIR/tests/tools/quitter"
    has err "didn't start in .* \(start_timeout\)"
}

run_tests
