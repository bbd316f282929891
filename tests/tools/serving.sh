#!/bin/bash
# Signals to a kvlane scheduler and server that no launcher shields. Usage: serving.sh KVLANE SAVER
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
kvlane=$(realpath "$1") saver=$(realpath "$2")

# start COMMAND...: a shell would have it ignore INT.
start() {
    env --default-signal "$@" >>out 2>>err &
    pids+=($!)
    trap 'kill -KILL $(jobs -p) 2>/dev/null' EXIT
}

# start_services FLAG...: the scheduler and the server are the first two of $pids.
start_services() {
    rm -rf meet running saved.* checkpoint ready.*
    pids=()
    export KVLANE_RENDEZVOUS=$PWD/meet KVLANE_INTERFACE=lo KVLANE_WORKERS=2 KVLANE_SERVERS=1
    start "$kvlane" scheduler --ready-fd 3 "$@" 3>ready.scheduler
    start "$kvlane" server --ready-fd 3 "$@" 3>ready.server
    eventually test -s meet
}

start_job() {
    start_services "$@"
    start "$saver"
    start "$saver"
    eventually test -e running -a -s ready.scheduler -a -s ready.server
}

test_they_serve_until_the_workers_have_saved() {
    local signal
    for signal in TERM USR1 USR2; do
        start_job
        kill "-$signal" "${pids[@]}"
        jobs_end_with 0 "${pids[@]}"
        has_lines <(cat saved.[01]) "$(kill -l "$signal")"{,}
    done
}

test_the_grace_period_ends_them() {
    start_job --grace 0.1
    kill -TERM "${pids[1]}"
    jobs_end_with 143 "${pids[1]}"
    has err "^kvlane server: the job hasn't ended in 0.1 s \(--grace\)"
    jobs_end_with 1 "${pids[0]}" "${pids[@]:2}"
}

test_int_cuts_the_grace_period_short() {
    start_job --grace 0
    kill -TERM "${pids[0]}"
    eventually grep -q 'serving until the job ends' err
    kill -INT "${pids[0]}"
    jobs_end_with 130 "${pids[0]}"
}

test_with_no_job_running_term_ends_them() {
    start_services --grace 0
    kill -TERM "${pids[1]}"
    jobs_end_with 143 "${pids[1]}"
    kill -TERM "${pids[0]}"
    jobs_end_with 143 "${pids[0]}"
}

run_tests
