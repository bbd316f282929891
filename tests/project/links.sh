#!/bin/bash
# Every relative link in the Markdown files, and every page that the source names, leads somewhere.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

without_code() {
    local fence='```'
    sed "/^$fence/,/^$fence/d" "$1"
}

# The anchors that GitHub gives to a page's headings.
anchors() {
    without_code "$1" | sed -nE '/^#+ /{s/^#+ //; s/[^[:alnum:]_ -]//g; s/ /-/g; s/.*/\L&/p}'
}

# resolves FILE[#ANCHOR]
resolves() {
    [[ -e ${1%%#*} ]] && { [[ $1 != *'#'* ]] || grep -qxF -- "${1#*#}" <(anchors "${1%%#*}"); }
}

# broken_links PAGE...
broken_links() {
    local page link
    for page; do
        without_code "$page" | grep -oP '\]\(\K(?!https?://)[^)]+' | while read -r link; do
            [[ $link == '#'* ]] && link=${page##*/}$link
            resolves "${page%/*}/$link" || echo "$page: $link"
        done
    done
}

test_a_missing_file_or_anchor_is_found() {
    printf '%s\n' "# A server's memory" '```sh' '# comment' '```' \
        '[a](#a-servers-memory) [b](page.md) [c](gone.md) [d](page.md#comment)' >page.md
    broken_links ./page.md >broken
    has_lines broken './page.md: gone.md' './page.md: page.md#comment'
}

test_the_pages_links_resolve() {
    broken_links "$SOURCE_DIR"/{.,docs,docs/internals}/*.md >broken
    is_empty broken
}

test_the_readme_lists_every_page() {
    local page
    for page in "$SOURCE_DIR"/docs/{,internals/}*.md; do
        has "$SOURCE_DIR/README.md" "^\\| \\[.*\\]\\(${page#"$SOURCE_DIR"/}\\) \\|"
    done
}

test_the_pages_that_the_source_names_exist() {
    local page
    grep -rIohE '\bdocs/[a-z/_-]+\.md(#[a-z0-9_-]+)?' \
        "$SOURCE_DIR"/{bench,cmake,dev,examples,include,lib,man,python,soft-roce,tests,tools} \
        "$SOURCE_DIR"/{meson.build,meson_options.txt,pyproject.toml} | sort -u >pages
    has pages '^docs/options\.md$'
    while read -r page; do
        resolves "$SOURCE_DIR/$page" || fail "the source names $page, which doesn't exist"
    done <pages
}

run_tests
