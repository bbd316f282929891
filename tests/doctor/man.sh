#!/bin/bash
# Every command's --help and man page. Usage: man.sh BUILD_FOLDER MANDIR PROGRAM...
set -uo pipefail
# shellcheck source=tests/doctor/support.sh
source "$(dirname "$0")/support.sh"
needs mandoc

build=$(realpath "$1")
mapfile -t programs < <(realpath "${@:3}")
readonly build mandir=$2 programs

# for_each_command FUNCTION: calls it with the command's name, with its help in the file `help`.
for_each_command() {
    local program subcommand subcommands
    for program in "${programs[@]}"; do
        expect 0 "$program" --help
        mv out help
        mapfile -t subcommands < <(sed -nE '/^Examples:/q; s/^  ([a-z]+)  .*/\1/p' help)
        ((${#subcommands[@]} >= 5)) || fail "$program lists too few subcommands"
        "$1" "${program##*/}"
        for subcommand in "${subcommands[@]}"; do
            expect 0 "$program" "$subcommand" --help
            is_empty err
            mv out help
            "$1" "${program##*/} $subcommand"
        done
    done
}

page_of() {
    echo "$build/man/man1/${1// /-}.1"
}

has_examples() {
    sed -n '/^Examples:$/,/^$/p' help >examples
    has help '^Usage: '
    has examples "^  .*\\b$1( |\$)"
}

renders_cleanly() {
    expect 0 mandoc -T lint -W warning "$(page_of "$1")"
    is_empty out
}

words() {
    tr -s ' \n' '\n' | grep . | sort -u
}

holds_its_help() {
    local flag
    mandoc -T ascii -O width=1000 "$(page_of "$1")" | sed 's/.\x08//g' >page
    sed -nE 's/^ {2,6}((-\w, )?--[a-z-]+).*/\1/p' help >flags
    [[ $1 != *' '* ]] || has flags '--help'
    while read -r flag; do
        has page "^ {7}$flag( |,|\$)"
    done <flags
    comm -23 <(sed -E '1s/^Usage://; /^\S.*:$/d' help | words) <(words <page) >missing
    [[ ! -s missing ]] || fail "the page of $1 lacks: $(<missing)"
}

test_every_command_has_help_with_examples_of_itself() {
    for_each_command has_examples
}

test_every_page_renders_without_warnings() {
    for_each_command renders_cleanly
}

test_every_page_holds_each_flag_and_word_of_the_help() {
    for_each_command holds_its_help
}

test_the_pages_are_installed() {
    expect 0 meson install -C "$build" --no-rebuild --tags man --destdir "$PWD/root"
    diff -r "$build/man/man1" "root$mandir/man1" || fail 'they differ'
    has "root$mandir/man1/kvlane-doctor.1" '^\.TH KVLANE\\-DOCTOR 1 '
}

test_text_that_means_something_to_roff_prints_as_itself() {
    cat >tool <<'END'
#!/bin/sh
[ "$1" != --version ] || exec echo tool 1.0
printf '%s\n' 'Usage: tool' 'Does little.' '.SH not a heading' "'quoted' \\fBplain ~/x" '' 'Examples:' '  ./tool'
END
    chmod +x tool
    expect 0 "$generator" pages tool
    mandoc -T ascii pages/tool.1 >page
    grep -qF ".SH not a heading 'quoted' \\fBplain ~/x" <(tr -s ' \n' ' ' <page) || fail "$(<page)"
    has page '^ +\./tool$'
}

generator=$(realpath "$(dirname "$0")/../../man/make-pages")
run_tests
