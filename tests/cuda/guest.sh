#!/bin/bash
# In the guest, where all is slow: a few of the tests, over Soft-RoCE. Takes their folder.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "$(dirname "$0")/../tools/tap.sh"

programs=$(realpath "${1:?}")
hang_limit=480
export CUDA_STAND_IN=$programs/driver/libcuda.so.1

test_copies_overlap_transfers() {
    expect 0 "$programs/cases" rdma overlap
}

test_values_and_collectives_have_the_hosts_bits() {
    expect 0 "$programs/cases" rdma ops_on_values
    expect 0 "$programs/cases" rdma ops_on_groups
}

test_random_ops_in_a_joint_job() {
    expect 0 "$programs/conformance" rdma random_ops_match_the_model_in
}

test_seeded_ops_and_collectives() {
    CUDA_STAND_IN_SEED=2 expect 0 "$programs/conformance" rdma seeded
}

run_tests
