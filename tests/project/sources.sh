#!/bin/bash
# Facts that are written in two places, and the layers of lib/ and of the commands.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

# The order is that of the table in docs/internals/architecture.md.
test_folders_include_only_earlier_layers() {
    local layers folder allowed=''
    mapfile -t layers < <(sed -nE 's,^\| .lib/(\w+)/. \|.*,\1,p' \
        "$SOURCE_DIR/docs/internals/architecture.md")
    find "$SOURCE_DIR/lib" -mindepth 1 -maxdepth 1 -type d -printf '%f\n' >folders
    has_lines folders "${layers[@]}"
    for folder in "${layers[@]}"; do
        allowed+="|$folder/[a-z0-9_/]+"
        grep -rnE '^#\s*include "' "$SOURCE_DIR/lib/$folder" >includes
        has includes include
        ! grep -vE "\"(kvlane$allowed)\\.h\"" includes || fail "lib/$folder includes a later layer"
    done
}

# code_of FILE...: their lines, as FILE:NUMBER:LINE, less the strings that users are shown.
code_of() {
    grep -Hn '' "$@" | sed -E '/^[^:]*:[0-9]+:#\s*include/!s/"([^"\\]|\\.)*"//g'
}

test_nothing_above_the_links_names_a_kind_of_link() {
    local above=() file
    for file in "$SOURCE_DIR"/lib/*.[ch] "$SOURCE_DIR"/lib/*/*.[ch]; do
        [[ $file =~ /lib/(base|sum|mem|wire|checkpoint|net|link)/[^/]+$ ]] || above+=("$file")
    done
    code_of "${above[@]}" | sed "s,^$SOURCE_DIR/,," >code
    has code '^lib/server/.*#include "link/'
    ! grep -iE ':.*(rdma|ibv_|infiniband|\bverbs\b|roce\b|TRANSPORT_(SHM|TCP))' code ||
        fail 'ask the links, through a header of lib/link'
    ! grep '#include "link/' code | grep -vE '"link/(barrier|devices|link|poll_group|setup)\.h"' ||
        fail 'that header is for the links themselves'
}

test_the_links_share_no_code_that_names_one_of_them() {
    code_of "$SOURCE_DIR"/lib/link/*.[ch] | sed "s,^$SOURCE_DIR/,," >code
    has code '^lib/link/transports.c:.*kvi_tcp_ops'
    ! grep -E 'TRANSPORT_(RDMA|SHM|TCP)|kvi_(rdma|shm|tcp)_|#include "link/\w+/' code |
        grep -v '^lib/link/transports.c:.*kvi_tcp_ops' || fail 'add to struct link_ops instead'
}

test_the_library_has_one_event_loop() {
    (cd "$SOURCE_DIR" && grep -rlE '\bepoll_\w+\(|\bp?select\(' lib) >loops
    has_lines loops lib/base/reactor.c
}

# insides_for FILE: the modules of lib/ that a command's source may use, with _ for each slash.
insides_for() {
    case $1 in
    tools/support/*)
        echo '(base|wire|net)_.*|mem_(placement|region)|sum_(sum|cpu)|link_rdma_(rdma|calls|devices|info|library)' \
            'link_(devices|transports)|cluster_(inspection|rendezvous|verdict)' | tr ' ' '|'
        ;;
    tools/export/*) echo 'checkpoint_.*' ;;
    tools/store/*) echo standing ;;
    bench/sum*) echo 'sum_.*' ;;
    *) echo none ;;
    esac
}

test_the_commands_include_only_their_share_of_the_library() {
    local file header
    (cd "$SOURCE_DIR" && grep -rE --include='*.[ch]' '^#\s*include' tools bench) |
        sed -E 's,:#.*["<](\.\./|lib/)*(.*)[">].*, \2,' >includes
    has includes '^tools/support/base.h base/error.h$'
    while read -r file header; do
        [[ ! -e $SOURCE_DIR/lib/$header || ${header//\//_} =~ ^($(insides_for "$file"))\.h$ ]] ||
            echo "$file includes lib/$header"
    done <includes >strays
    [[ ! -s strays ]] || fail "$(<strays)"
}

# Every command gets lib/base through support/base.h.
test_the_commands_call_only_their_share_of_the_library() {
    local file object symbol module
    local -A module_of
    expect 0 nm --print-file-name --extern-only --defined-only "${BUILD_DIR:?}/lib/libkvlane.a"
    while read -r module symbol; do
        module_of[$symbol]=$module
    done < <(sed -nE 's/.*\.a:(.*)\.c\.o:.* (kvi_\w+)$/\1 \2/p' out)
    jq -r '.[] | select(.output | test("^(tools|bench/kvlane-bench)")) | "\(.file) \(.output)"' \
        "$BUILD_DIR/compile_commands.json" | sed -E 's,^.*/((tools|bench)/\S+ ),\1,' >objects
    has objects '^bench/report/suite.c '
    while read -r file object; do
        expect 0 nm --undefined-only --format=just-symbols "$BUILD_DIR/$object"
        while read -r symbol; do
            module=${module_of[$symbol]:-unknown}
            [[ $module =~ ^(base_.*|$(insides_for "$file"))$ ]] ||
                echo "$file uses $symbol, of $module"
        done < <(grep '^kvi_' out) >>strays
    done <objects
    [[ ! -s strays ]] || fail "$(<strays)"
}

test_the_headers_version_is_the_projects() {
    echo 'KVL_VERSION_MAJOR KVL_VERSION_MINOR KVL_VERSION_PATCH' >version.c
    expect 0 cc -E -P -include "$SOURCE_DIR/include/kvlane.h" version.c
    tail -n 1 out | tr ' ' . >version
    has_lines version "${PROJECT_VERSION:?}"
}

test_the_options_page_is_current() {
    local page=$SOURCE_DIR/docs/options.md
    expect 0 "$SOURCE_DIR/tests/project/options-page" \
        "${BUILD_DIR:?}/tests/project/print-options" "$page"
    diff "$page" out || fail 'run: ninja -C build update-options'
}

run_tests
