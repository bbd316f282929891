#!/bin/bash
# A small cluster on real verbs: two guests with Linux 6.12, each with three devices on one subnet.
# guest0 runs the tests, and reaches guest1 by ssh.
set -uo pipefail
# shellcheck source=tests/launch/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"
# shellcheck source=tests/launch/guest-hosts.sh
source "$launch_dir/guest-hosts.sh"

# Emulation on a busy machine is very slow.
hang_limit=900

packets_received_by_guest1() {
    ssh guest1 cat '/sys/class/infiniband/*/ports/1/hw_counters/rcvd_pkts' |
        awk '{ sum += $1 } END { print sum }'
}

# The server is on guest0, and each round sends 1 MiB to the worker on guest1.
test_a_job_launched_over_ssh_sums_exactly_over_rdma() {
    local before
    printf '%s\n' guest0 guest1 >hosts
    placement=(-H hosts)
    ssh guest1 mkdir -p "$(printf %q "$PWD")"
    before=$(packets_received_by_guest1)
    run 0 -n 2 -s 1 --transport rdma "$BUILD_DIR/bench/kvlane-bench" pushpull --size 1M --rounds 4 --json
    has out '"transport": ?"rdma".*"verified": ?true'
    (($(packets_received_by_guest1) - before > 4 * 256)) || fail 'too little reached guest1'
}

test_several_ports_share_the_load_and_values_have_huge_pages() {
    local program=$BUILD_DIR/tests/faults/test_several_ports
    # shellcheck disable=SC2029 # it is meant to expand here
    ssh guest1 "SOFT_ROCE_GUEST=1 $(printf %q "$program") rdma" >log 2>&1 &
    expect 0 "$program" rdma
    jobs_end_with 0 $!
    grep -H '^# [^o]' out log | sed 's/^out:#/# guest0:/; s/^log:#/# guest1:/' >&3
}

test_some_of_the_conformance_suite_passes() {
    local part
    [[ $(uname -r) == 6.12.* ]] || fail "the kernel is $(uname -r)"
    for part in read_only_memory new_pages_at kinds_of_memory_mix_in forked_child around_the_inline; do
        expect 0 "$BUILD_DIR/tests/conformance/conformance" rdma "$part"
    done
}

if (($# == 0)); then
    boot_with_sshd --guests 2 --devices 3 --one-subnet --kernel 6.12 --memory 2G --timeout 1800 "$0"
else
    start_sshd "$@" || exit
    dmesg --console-off # rxe logs each query of a port, and the console is slow
    ((SOFT_ROCE_GUEST > 0)) || { log_in_to_guests && run_tests 3>&1; }
fi
