#!/bin/bash
# Usage: copies.sh KVLANE SCENARIOS. Sanitizers hold freed memory back, so it isn't for them.
set -u
# shellcheck source=tests/ps/support.sh
source "$(dirname "${BASH_SOURCE[0]}")/support.sh"

test_large_values_are_not_copied_on_shm() {
    job copies 1 1 --transport shm
}

test_large_values_are_not_copied_on_tcp() {
    job copies 1 1 --transport tcp
}

run_tests
