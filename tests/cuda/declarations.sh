#!/bin/bash
# Compares lib/device/cuda.h with the toolkit's cuda.h, where that is installed.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

# compile STATUS [SED_SCRIPT]: with a copy of our header that the script has changed.
compile() {
    local toolkit=${CUDA_HOME:-/usr/local/cuda}/include
    [[ -e $toolkit/cuda.h ]] || skip "there is no $toolkit/cuda.h; set CUDA_HOME"
    mkdir -p device
    sed "${2:-}" "$SOURCE_DIR/lib/device/cuda.h" >device/cuda.h
    expect "$1" cc -std=c11 -D_GNU_SOURCE -I. -I"$SOURCE_DIR/include" -I"$SOURCE_DIR/lib" \
        -isystem "$toolkit" "$SOURCE_DIR/tests/cuda/declarations.c" -o declarations
}

test_calls_and_constants_are_the_toolkits() {
    compile 0
    expect 0 ./declarations
}

test_a_wrong_suffix_type_or_value_is_found() {
    compile 1 's/cuEventDestroy, _v2/cuEventDestroy, /; s/(void \*, size_t, unsigned)/(void *, int, unsigned)/
        s/NOT_READY, 600/NOT_READY, 601/'
    has err 'the suffix of cuEventDestroy'
    has err 'the type of cuMemHostRegister'
    has err 'CUDA_ERROR_NOT_READY'
}

run_tests
