#!/bin/bash
# The example on the real digits. Usage: mnist-accuracy.sh KVLANE MNIST DATA_FOLDER
set -u
# shellcheck source=tests/examples/mnist-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/mnist-support.sh"
data=$(realpath --canonicalize-missing "$3")

if [[ ! -d $data ]]; then
    echo '1..2'
    echo "ok 1 - async_reaches_97_percent # SKIP MNIST's files aren't in $data"
    echo "ok 2 - sync_reaches_97_percent # SKIP MNIST's files aren't in $data"
    exit
fi

test_async_reaches_97_percent() {
    ln -s "$data" digits
    train shm 1 --epochs 5 --async
    reaches 0.97 5
}

test_sync_reaches_97_percent() {
    ln -s "$data" digits
    train shm 1 --epochs 5
    reaches 0.97 5
}

run_tests
