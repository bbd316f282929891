#!/bin/bash
# A program that was built against the last release can run with this library.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

readonly release=1c41893 library=${BUILD_DIR:?}/lib/libkvlane.so

skip_all() {
    echo "1..0 # SKIP $*"
    exit 0
}

type -P abidiff >/dev/null || skip_all 'abidiff is not installed; Debian has it in abigail-tools'
git -C "$SOURCE_DIR" cat-file -e "$release^{commit}" 2>/dev/null ||
    skip_all "the released commit, $release, isn't in this clone"
[[ $(readelf --sections "$library") == *.debug_info* ]] || skip_all 'the build has no debug information'

# build_release FOLDER [SED_SCRIPT]: with that edit, if any, to what defines the API.
# Only the files that define public functions are compiled, since the result is never run.
build_release() {
    local sources flags
    mkdir "$1"
    git -C "$SOURCE_DIR" archive "$release" include lib | tar -x -C "$1"
    sed -i -E "${2-}" "$1/include/kvlane.h" "$1/lib/kvlane.map" "$1"/lib/api*.c
    mapfile -t sources < <(grep -rlE --include '*.c' '^\w.*\bkvl_\w+\(' "$1/lib")
    read -ra flags < <(pkg-config --cflags hwloc jansson libibverbs librdmacm libsodium)
    expect 0 cc -std=c11 -D_GNU_SOURCE -g -shared -fPIC -I "$1/include" -I "$1/lib" "${flags[@]}" \
        "${sources[@]}" -Wl,-soname,libkvlane.so.0,--version-script="$1/lib/kvlane.map" -o "$1/lib.so"
}

# constants INCLUDE_FOLDER: abidiff sees no macro, and no enum that travels as a uint32_t.
constants() {
    {
        echo 'int main(void) {'
        cc -E -dD -P "$1/kvlane.h" | grep -oP '\bKVL_(?!API|VERSION_|\w+_INIT\b(?= *\{))\w+\b(?!\()' |
            sort -u | sed 's/.*/printf("& %lld\\n", (long long)&);/'
        echo '}'
    } | cc -include stdio.h -include "$1/kvlane.h" -x c - -o print-constants && ./print-constants
}

# compare INCLUDE_FOLDER LIBRARY: leaves in the file `breaks` what programs built with old/ can't bear.
# abidiff's own rule for members added at the end would hide any other change to the same struct, so
# this drops the lines about growth. A member added elsewhere moves others, whose lines stay.
# Callers keep arrays of events and of parts, which have no size field and so can't grow.
compare() {
    local status=0
    printf '%s\n' '[suppress_type]' 'name_regexp = ^kvl_(node|key|queue|kept)$' 'drop = yes' >opaque
    abidiff --leaf-changes-only --no-added-syms --no-show-locs --suppressions opaque \
        --drop-private-types --headers-dir1 old/include --headers-dir2 "$1" old/lib.so "$2" >out 2>err ||
        status=$?
    ((status % 4 == 0)) || fail "abidiff failed, with status $status"
    sed -E -e "/^'struct kvl_(event|part)' changed:/b" -e '/^$|summary:/d' \
        -e "/^'struct kvl_\\w+' changed:\$/d" -e '/^  type size changed from /d' \
        -e '/^  [0-9]+ data member insertions?:$/,/^ {0,2}[^ ]/{/insertions?:$|^    /d}' out >breaks
    constants old/include >old-constants || fail "can't list the release's constants"
    constants "$1" >new-constants || fail "can't list the constants"
    has old-constants '^KVL_KEY_NEEDS_INIT 1$'
    grep -vxFf new-constants old-constants | sed 's/^/no longer so: /' >>breaks
}

test_the_library_has_the_releases_abi() {
    build_release old
    compare "$SOURCE_DIR/include" "$library"
    [[ ! -s breaks ]] || fail "$(<breaks)"
}

test_planted_breaks_are_caught() {
    build_release old
    build_release new '
        s/^\tuint64_t seed;/\tuint32_t seed[2]; uint64_t grown;/
        s/^\tdouble learning_rate;/\tdouble inserted, learning_rate;/
        s/^\tuint32_t contributors;/& uint64_t grown;/
        s/^\tuint64_t rounds_last, waited_ns;/& uint64_t harmless;/
        s/(int kvl_barrier_among.*) uint32_t roles/\1 uint64_t roles/
        s/KVL_F32 = 0x20/KVL_F32 = 0x21/
        s/^(#define KVL_SERVERS) .*/\1 0x800u/
        /^\tkvl_abort;/d'
    compare new/include new/lib.so
    has breaks 'kvl_key_spec::seed'
    has breaks 'learning_rate. offset changed'
    has breaks 'struct kvl_event'
    has breaks 'KVL_F32 32'
    has breaks 'KVL_SERVERS 512'
    has breaks 'kvl_abort'
    has breaks 'kvl_barrier_among'
    lacks breaks 'harmless|kvl_link_counters'
}

run_tests
