#!/bin/bash
# A host whose libibverbs can't be used. wheel.sh has one with none at all.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

readonly kvlane=${BUILD_DIR:?}/tools/kvlane program=$BUILD_DIR/examples/allreduce

# only_rdma_fails EXTENDED_REGEX
only_rdma_fails() {
    export LD_LIBRARY_PATH=$PWD
    expect 0 "$kvlane" run -n 2 -s 1 "$program"
    has out 'rank 1 of 2: the sum is 3'
    lacks err ibverbs
    expect 1 env KVLANE_TRANSPORT=rdma "$kvlane" run -n 2 -s 1 "$program"
    has err "transport is rdma, but $1"
    expect 1 env KVLANE_TRANSPORT=rdma "$kvlane" doctor --json
    has out "\"remedy\": *\"$1"
}

test_a_library_that_does_not_load() {
    touch libibverbs.so.1
    only_rdma_fails "libibverbs can't be loaded .*; install rdma-core .*ibverbs-providers"
}

test_a_library_whose_functions_have_other_versions() {
    echo 'IBVERBS_1.0 { global: *; };' >versions
    echo 'void _ibv_query_gid_ex(void) {}' >old.c
    expect 0 cc -shared -fPIC old.c -Wl,--version-script=versions -o libibverbs.so.1
    only_rdma_fails 'libibverbs lacks _ibv_query_gid_ex; install rdma-core 35 or later'
}

run_tests
