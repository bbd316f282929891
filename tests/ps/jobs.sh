#!/bin/bash
# Usage: jobs.sh KVLANE SCENARIOS NARROW
set -u
# shellcheck source=tests/ps/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

narrow=$(realpath "${3:?}")

# processes WORKERS SERVERS 'ROLE COMMAND'...: with ps-lite's variables alone, and no launcher to
# stop the others when one fails. The launcher only lends a port.
processes() {
    cat >start <<'END'
unset "${!KVLANE_@}" DMLC_WORKER_ID DMLC_SERVER_ID
export DMLC_NUM_WORKER=$1 DMLC_NUM_SERVER=$2 HOME=$PWD
for process in "${@:3}"; do
    eval "DMLC_ROLE=$process" &
done
wait
END
    ln -sf "$scenarios" scenarios
    ln -sf "$narrow" narrow
    expect 0 "$kvlane" run -n 1 -s 0 bash start "$@"
}

# plain_job SCENARIO WORKERS SERVERS [JOINT]: of which so many are one process.
plain_job() {
    local joint=${4:-0} all
    mapfile -t all < <(
        echo scheduler
        yes joint | head -n "$joint"
        yes worker | head -n $(($2 - joint))
        yes server | head -n $(($3 - joint))
    )
    processes "$2" "$3" "${all[@]/%/ ./scenarios $1}"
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
    has err 'INFO .*: five$'
    has err 'WARNING .*: six$'
    has err 'INFO .*: seven$'
    lacks err 'too verbose|never'
}

test_variables_are_read_and_set() {
    expect 0 "$scenarios" variables
}

test_a_job_may_be_described_to_environment_init() {
    processes 9 9 'unknown '{'ROLE=scheduler','ROLE=server','ROLE=worker'}' ./scenarios initialized'
    all_passed 3
}

test_an_old_program_spreads_32_bit_keys_over_the_servers() {
    expect 0 "$kvlane" run --all-roles -n 2 -s 3 "$narrow"
    has_lines out '[server '{0,1,2}'] has 2 keys'
}

test_processes_with_keys_of_different_widths_are_refused() {
    processes 1 1 'scheduler ./narrow' 'server ./narrow' 'worker ./scenarios sums'
    has err 'server 0 has 32-bit keys, but worker 0 has 64-bit keys.*USE_KEY32'
    is_empty out
    processes 1 1 'scheduler ./narrow' 'server ./scenarios sums' 'worker ./narrow'
    has err 'server 0 has 64-bit keys, but worker 0 has 32-bit keys'
    is_empty out
    processes 1 1 'scheduler ./scenarios who_has_no_keys' 'server ./narrow' 'worker ./narrow'
    has_lines out '[worker 0] '{passed,'has 6 keys'}
}

test_the_calls_with_no_customer_mean_customer_0() {
    job no_customer 2 1
}

test_startps_decides_the_role_and_the_rank() {
    processes 2 2 'worker ROLE='{scheduler,'joint RANK=1','worker RANK=0','server RANK=1'}' ./scenarios chosen'
    has_lines out '[worker 0] '{passed,passed,passed,passed} \
        '[worker 0] '{'scheduler -1 -1','joint 1 0','worker 0 -1','server -1 1'}
}

test_a_joint_node_is_a_worker_and_a_server() {
    plain_job joint 2 2 2
    all_passed 3
    plain_job joint 2 3 1
    all_passed 5
}

test_a_joint_node_serves_until_the_last_worker_has_left() {
    plain_job joint_in_haste 2 1 1
    all_passed 3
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
    expect 1 env DMLC_NUM_SERVER=1 "$scenarios" sums
    has err 'DMLC_PS_ROOT_URI'
}

run_tests
