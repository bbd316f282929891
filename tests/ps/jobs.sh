#!/bin/bash
# Usage: jobs.sh KVLANE SCENARIOS
set -u
# shellcheck source=tests/ps/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

# plain_job SCENARIO WORKERS SERVERS: with ps-lite's variables alone, and no launcher to stop the
# others when one fails. The launcher only lends a port.
plain_job() {
    cat >start <<'END'
unset "${!KVLANE_@}" DMLC_WORKER_ID DMLC_SERVER_ID
export DMLC_NUM_WORKER=$3 DMLC_NUM_SERVER=$4 HOME=$PWD
for role in scheduler $(yes worker | head -n "$3") $(yes server | head -n "$4"); do
    DMLC_ROLE=$role "$1" "$2" &
done
wait
END
    expect 0 "$kvlane" run -n 1 -s 0 bash start "$scenarios" "$@"
}

test_arrays_share_and_grow() {
    expect 0 "$scenarios" arrays_are_built
    expect 0 "$scenarios" arrays_change
}

test_the_macros_check_and_log() {
    expect 0 env PS_VERBOSE=1 "$scenarios" macros
    has err '^[0-9:]{8} INFO arrays\.cc:[0-9]+: one \[2\]: 1 2$'
    has err 'WARNING .*: two$'
    has err 'ERROR .*: three$'
    has err 'ERROR .*: four$'
    has err 'FATAL .*: fatal 1$'
    has err ': verbose 1$'
    lacks err 'too verbose'
}

test_nodes_know_who_they_are_from_plain_variables() {
    plain_job who 2 3
    all_passed 6
    sed -n 's/^\[worker 0\] \(.* is .*\)/\1/p' out >ids
    has_lines ids 'scheduler 0 is 1' 'server 0 is 8' 'server 1 is 10' 'server 2 is 12' \
        'worker 0 is 9' 'worker 1 is 11'
}

test_a_slicer_decides_who_gets_a_message() {
    job slicers 1 2
}

test_callbacks_run_in_order_and_may_wait() {
    job callbacks 1 1
}

test_every_role_can_ask_any_node_or_group() {
    job simple 2 2
}

test_an_app_with_no_handle_responds_with_nothing() {
    job default_handle 1 1
    has err 'server 0: app 0 of customer 0 still has no request handle'
}

test_a_handle_that_comes_after_the_default_throws() {
    job handle_after_the_default 1 1
}

test_a_handle_may_change_what_it_responded_with() {
    job response_that_changes 1 1 --transport shm
    job response_that_changes 1 1 --transport tcp
}

test_requests_wait_in_order_for_their_app_and_handles() {
    job early_requests 1 1
}

test_each_thread_may_be_a_customer() {
    job customers 3 1
}

test_finalize_sees_requests_through_that_nobody_waits_for() {
    job haste_with_a_barrier 2 1
    job haste_without_a_barrier 2 1
    job haste_with_half_a_barrier 1 1
}

test_an_app_may_go_before_its_replies() {
    job worker_apps_that_go 1 1
}

test_a_server_in_finalize_is_no_stall() {
    job long_job 1 1 --stall-warning 0.05
    lacks err barrier
}

test_bad_requests_throw_and_send_nothing() {
    job bad_requests 1 2
}

test_bad_responses_throw_and_leave_the_outputs() {
    job bad_responses 1 1
    has err "callback won't run"
}

test_a_callback_that_will_never_run_fails_the_job() {
    job failure_that_nobody_waits_for 1 1
}

test_requests_to_apps_that_are_missing_throw() {
    job missing_apps 1 1
}

test_a_barrier_that_a_worker_skips_throws() {
    job missed_barrier 2 1
}

test_an_exception_in_a_handle_or_callback_reaches_every_role() {
    job throwing_handle 1 1
    job throwing_callback 1 1
}

test_a_death_reaches_every_role() {
    plain_job dead_server 1 1
    all_passed 2
    plain_job worker_that_forgets_finalize 1 1
    all_passed 3
}

test_a_job_without_the_programs_servers_is_refused() {
    expect 1 "$kvlane" run -n 1 -s 1 "$scenarios" sums
    has err 'must run in every role.*--all-roles'
    expect 1 "$scenarios" sums
    has err 'needs servers of its own'
    expect 1 env DMLC_ROLE=joint DMLC_NUM_SERVER=1 "$scenarios" sums
    has err 'DMLC_ROLE is joint'
    expect 1 env DMLC_NUM_SERVER=1 "$scenarios" sums
    has err 'DMLC_PS_ROOT_URI'
}

run_tests
