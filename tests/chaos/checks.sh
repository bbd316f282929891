#!/bin/bash
# The chaos run must fail on each kind of defect that it looks for. Usage: checks.sh TRIAL
here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
# shellcheck source=tests/tools/tap.sh
source "$here/../tools/tap.sh"
trial=$(realpath "$1")

# Seeds of jobs on one host that aren't elastic. Their faults are a short stop and a kill.
readonly ends_well=21 ends_in_error=6

# catches DEFECT SEED MESSAGE
catches() {
    expect 0 "$here/run" --program "$trial" 1 "$2"
    grep -q ' 0 skipped' out || skip 'making namespaces is not permitted'
    CHAOS_PLANT=$1 expect 1 "$here/run" --program "$trial" 1 "$2"
    has out "^# seed $2 FAILED"
    has out "$3"
    has out ' 1 failed'
}

test_a_wrong_sum_is_caught() {
    catches wrong-sum $ends_well 'wrong sum: word 77777 of "large sync"'
}

test_a_wrong_collective_is_caught() {
    catches wrong-collective $ends_well 'a wrong result on member'
}

test_a_push_that_counts_twice_is_caught() {
    catches double-push $ends_well 'wrong count: .* has 2 pushes of incarnation 0, not 1 to 1'
}

test_workers_that_disagree_are_caught() {
    catches disagreement $ends_well 'worker 0 has other results'
}

test_a_hang_is_caught() {
    catches hang $ends_well 'waited 2 s for'
}

test_an_error_without_the_victims_name_is_caught() {
    catches unnamed-error $ends_in_error "doesn't name the victim"
}

test_a_stray_process_is_caught() {
    catches stray-process $ends_well 'a process is left behind'
}

test_a_stray_shared_memory_object_is_caught() {
    catches stray-object $ends_well 'a shared-memory object is left behind'
}

run_tests
