#!/bin/bash
# TERM, USR1 and USR2 let the workers save, on this machine.
# shellcheck disable=SC2016 # the workers' scripts expand their own variables
set -u
# shellcheck source=tests/launch/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

test_each_signal_lets_the_workers_save() {
    check_savers_save TERM -s 2 "$saver"
    check_savers_save USR1 -s 0 "$saver"
    check_savers_save USR2 -s 1 --restarts 1 "$saver"
}

test_a_programs_own_servers_serve_on_and_may_finish() {
    check_savers_save TERM -s 1 --all-roles sh -c '
        [ $KVLANE_ROLE = worker ] && exec "$0"
        "$0" && sleep 0.5 && touch $KVLANE_ROLE' "$saver"
    [[ -e server && -e scheduler ]] || fail 'they were stopped first'
}

test_a_wrapper_ends_but_its_worker_and_its_pipeline_go_on() {
    check_savers_save TERM -s 1 sh -c '"$0" | cat >log$KVLANE_RANK; touch next-step' "$saver"
    has_lines <(cat log[01]) saved saved
    [[ ! -e next-step ]] || fail 'the script went on'
}

# Such as data loaders.
test_a_workers_own_children_are_spared() {
    check_savers_save USR1 -s 1 sh -c '
        (trap "touch hit" USR1; touch helper$KVLANE_RANK; while :; do sleep 0.02; done) 2>/dev/null &
        until [ -e helper$KVLANE_RANK ]; do sleep 0.02; done
        exec "$0"' "$saver"
    [[ ! -e hit ]] || fail 'a helper got the signal'
}

test_a_manager_may_signal_every_process() {
    local order
    for order in cat tac; do
        start_savers -s 1 --restarts 1 sh -c '"$0"; true' "$saver"
        # shellcheck disable=SC2046 # several pids
        kill -TERM $(descendants_of "$launcher" | "$order") 2>/dev/null
        savers_end_with TERM
        is_empty err
    done
}

test_a_manager_may_signal_the_group_and_twice() {
    starter=(setsid)
    start_savers -s 1 "$saver"
    kill -TERM "$launcher"
    kill -TERM -- "-$launcher"
    savers_end_with TERM
}

test_a_manager_may_signal_only_the_agent() {
    start_savers -s 1 sh -c 'echo $PPID >agent; exec "$0"' "$saver"
    kill -USR1 "$(<agent)"
    savers_end_with USR1
}

# ends_with STATUS
ends_with() {
    local status=0
    eventually state_is 'Z?' "$launcher"
    wait "$launcher" || status=$?
    ((status == $1)) || fail "status $status, not $1"
}

readonly stubborn='exec 2>/dev/null; trap ": >told" TERM; : >running; while :; do sleep 0.02; done'

test_the_grace_period_ends_in_a_kill() {
    start_savers -s 1 --grace 0.3 sh -c "$stubborn"
    kill -TERM "$launcher"
    ends_with 137
    has_lines err "kvlane run: pre-empted by signal 15 (Terminated), and killed after 0.3 s \
(--grace): the workers may not have saved"
}

test_ctrl_c_cuts_the_grace_period_short() {
    start_savers -s 1 --grace 0 sh -c "$stubborn"
    kill -TERM "$launcher"
    eventually test -e told
    kill -INT "$launcher"
    ends_with 130
}

test_workers_that_do_not_catch_it_end_the_job_in_silence() {
    start_savers -s 1 --grace 0 sh -c '"$0" pause | (read -r _ && touch running; cat)' "$quitter"
    kill -TERM "$launcher"
    ends_with 143
    lacks err 'kvlane (run|server|scheduler):'
}

# fails_to_save COMMAND...
fails_to_save() {
    start_savers -s 1 --restarts 1 "$@"
    touch checkpoint
    kill -TERM "$launcher"
    ends_with 1
    has <(tail -n 1 err) '^kvlane run: pre-empted by signal 15 .* may not have saved$'
    lacks err restarting
}

test_a_save_that_fails_is_reported() {
    fails_to_save "$saver"
    has err '^kvlane run: the job failed: worker . .* exited with status 1'
}

test_a_save_that_fails_is_reported_though_the_signal_ended_its_wrapper() {
    fails_to_save sh -c '"$0"; true' "$saver"
}

test_an_elastic_job_spares_no_worker_that_fails_to_save() {
    start_savers -s 1 --max-workers 2 sh -c 'trap : TERM; "$0"; exit $((KVLANE_RANK * 4))' "$saver"
    kill -TERM "$launcher"
    ends_with 4
}

run_tests
