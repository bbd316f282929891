#!/bin/bash
# The sparse example. Usage: logistic.sh KVLANE LOGISTIC
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/../tools/tap.sh"
kvlane=$(realpath "$1") logistic=$(realpath "$2")

# Weights of zero have a loss of ln 2.
has_learnt() {
    has out 'step 0 loss 0\.6931 '
    awk '{ loss = $(NF - 2); accuracy = $NF } END { exit !(loss < 0.32 && accuracy > 0.85) }' out ||
        fail 'it learnt too little'
}

test_it_learns_alone() {
    expect 0 "$logistic"
    has_learnt
}

test_a_job_learns_the_same_on_other_servers() {
    expect 0 "$kvlane" run -n 3 -s 1 --transport shm "$logistic"
    has_learnt
    mv out reference
    expect 0 "$kvlane" run -n 3 -s 3 --transport tcp "$logistic"
    diff reference out || fail 'the two differ'
}

run_tests
