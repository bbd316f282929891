#!/bin/bash
# Needs an RDMA device. Usage: mnist-rdma.sh KVLANE MNIST
set -u
# shellcheck source=tests/examples/mnist-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/mnist-support.sh"

# The reference runs here too, since a guest's processor may get other kernels from OpenBLAS.
test_rdma_gives_the_bits_of_shm_across_a_resume() {
    make_digits digits
    train shm 1 --epochs 2 --save reference
    train rdma 1 --epochs 1 --save resumed
    train rdma 2 --epochs 2 --resume resumed --save resumed
    same_checkpoints reference resumed
}

run_tests
