#!/bin/bash
# What the link has a part in. Usage: links.sh KVLANE SCENARIOS TRANSPORT...
set -u
# shellcheck source=tests/ps/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

readonly transports=("${@:3}")

# A job that is given a transport uses it or fails.
on_each_link() {
    local transport
    for transport in "${transports[@]}"; do
        echo "on $transport"
        job "$@" --transport "$transport"
    done
}

test_threads_of_several_workers_add_to_every_server() {
    on_each_link sums 2 2
}

test_values_of_any_lengths_come_back() {
    on_each_link lengths 1 3
}

test_a_server_keeps_pairs_and_responds_later() {
    on_each_link rounds 2 2
}

run_tests
