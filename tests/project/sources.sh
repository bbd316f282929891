#!/bin/bash
# Facts that are written in two places, and the layers of lib/.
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

test_the_options_page_names_every_ps_lite_variable() {
    local name
    grep -rhoE '"(DMLC|PS)_[A-Z_]+"' "$SOURCE_DIR/lib" | tr -d '"' | sort -u >variables
    has variables '^DMLC_ROLE$'
    while read -r name; do
        has "$SOURCE_DIR/docs/options.md" "\\b$name\\b"
    done <variables
}

test_the_launching_page_names_every_launchers_variable() {
    local name
    grep -ohE '"[A-Z][A-Za-z_]+"' "$SOURCE_DIR/lib/base/option_launchers.c" | tr -d '"' | sort -u >variables
    has variables '^WORLD_SIZE$'
    while read -r name; do
        has "$SOURCE_DIR/docs/launching.md" "\\b$name\\b"
    done <variables
}

run_tests
