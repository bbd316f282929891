#!/bin/bash
# What the libraries export, hold and call.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

readonly archive=${BUILD_DIR:?}/lib/libkvlane.a

test_the_shared_library_exports_the_headers_functions_with_versions() {
    local declared
    # The compiler lists the prototypes, so one that lacks KVL_API counts too.
    expect 0 gcc -fsyntax-only -aux-info prototypes -x c "$SOURCE_DIR/include/kvlane.h"
    mapfile -t declared < <(sed -nE 's/^[^(]*[ *](\w+) \(.*/\1/p' <(grep -F "$SOURCE_DIR/include/" prototypes))
    expect 0 nm --dynamic --defined-only --format=just-symbols "$BUILD_DIR/lib/libkvlane.so"
    grep -v '^KVLANE_' out >functions
    has functions '^kvl_open@@KVLANE_0\.1$'
    lacks functions '^[^@]*$'
    sed 's/@@KVLANE_[0-9.]*$//' functions >names
    has_lines names "${declared[@]}"
}

test_every_global_symbol_has_a_prefix() {
    expect 0 nm --extern-only --defined-only --format=just-symbols "$archive"
    has out '^kvl_open$'
    grep -vE '^(kv[li]_|$)|:$' out >strays
    [[ ! -s strays ]] || fail "without kvl_ or kvi_: $(<strays)"
}

# Tables of pointers are in .data.rel.ro, which only the loader writes.
test_the_only_writable_data_is_a_threads_own_or_where_rdma_core_is() {
    expect 0 nm --format=sysv "$archive"
    tr -d ' ' <out | awk -F '|' '$4 ~ /^(OBJECT|TLS)$/ && $7 !~ /^(\.rodata|\.data\.rel\.ro|\*UND\*)/ {
        print $1, $7
    }' >writable
    has_lines writable 'message .tbss' 'interrupter .tdata' 'kvi_rdma_core .bss'
}

test_nothing_needs_rdma_core_to_start() {
    expect 0 readelf --dynamic "$BUILD_DIR"/{lib/libkvlane.so,tools/kvlane,bench/kvlane-bench}
    has out 'NEEDED.*libhwloc'
    lacks out 'NEEDED.*lib(ibverbs|rdmacm)'
}

test_nothing_ends_the_process_or_handles_signals() {
    expect 0 nm --undefined-only --format=just-symbols "$archive"
    has out '^pthread_create$'
    lacks out '^(abort|_?exit|_Exit|quick_exit|__assert_fail|v?errx?|error|raise|kill)$'
    lacks out '^(signal|(__)?(sysv|bsd)_signal|sigaction|sigset|(__cxa_)?atexit)$'
    lacks out '^pthread_atfork$'
}

run_tests
