#!/bin/bash
# The man pages, as installed. Usage: man.sh BUILD_FOLDER MANDIR PROGRAM...
set -uo pipefail
# shellcheck source=tests/doctor/support.sh
source "$(dirname "$0")/support.sh"
needs mandoc

build=$(realpath "$1")
include=$(realpath "$(dirname "$0")/../../include")
mapfile -t programs < <(realpath "${@:3}")
readonly build include mandir=$2 programs

install_pages() {
    expect 0 meson install -C "$build" --no-rebuild --tags man --destdir "$PWD/root"
    cd "root$mandir" || fail 'nothing was installed'
}

# render PAGE: into the file `page`. mandoc wants a date with a day, which these pages lack.
render() {
    [[ -e $1 ]] || fail "there is no $1"
    ! mandoc -T lint -W warning "$1" 2>&1 | grep -vw date || fail "$1 has warnings"
    mandoc -T ascii -O width=1000 "$1" | sed 's/.\x08//g' >page
}

# check_command PROGRAM [SUBCOMMAND]
check_command() {
    local name=${1##*/}${2:+ $2} example
    expect 0 "$@" --help
    is_empty err
    has out '^Usage: '
    render "man1/${name// /-}.1"
    sed -n '/^Examples:$/,/^$/s/^  //p' out >examples
    has examples "\\b$name( |\$)"
    while read -r example; do
        grep -qxF -- "$example" <(sed 's/^ *//' page) || fail "can't be pasted from the page: $example"
    done <examples
}

test_every_command_has_a_page_with_its_examples_whole() {
    local program subcommand subcommands
    type -P help2man >/dev/null || skip 'help2man is not installed'
    install_pages
    for program in "${programs[@]}"; do
        check_command "$program"
        mapfile -t subcommands < <(sed -nE '/^Examples:/q; s/^  ([a-z]+)  .*/\1/p' out)
        ((${#subcommands[@]} >= 5)) || fail "$program lists too few subcommands"
        for subcommand in "${subcommands[@]}"; do
            check_command "$program" "$subcommand"
        done
    done
}

test_every_exported_function_leads_to_its_prototype() {
    local name
    install_pages
    render man3/kvlane.3
    expect 0 nm --dynamic --defined-only --format=just-symbols "$build/lib/libkvlane.so"
    sed -n 's/^\(kvl_\w*\)@.*/\1/p' out >functions
    has functions '^kvl_open$'
    while read -r name; do
        has_lines "man3/$name.3" '.so man3/kvlane.3'
        has page "^ {7}\\w[^(]*[ *]$name\\(.*[,;]\$"
    done <functions
}

test_the_api_page_loses_nothing_of_the_header() {
    install_pages
    render man3/kvlane.3
    # The second line of each is its title, which becomes a heading.
    sed -s 2d "$include"/kvlane.h "$include"/kvlane/*.h |
        grep -vE '^(#(if|else|endif|include|define KVL(_API|ANE_))|/\* (SPDX|clang))' |
        sed 's/^KVL_API //' | grep -oE '\w+' | sort >wanted
    comm -23 wanted <(grep -oE '\w+' page | sort) >missing
    [[ ! -s missing ]] || fail "the page lacks: $(<missing)"
}

run_tests
