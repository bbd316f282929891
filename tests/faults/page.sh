#!/bin/bash
# The table of faults in docs/internals/testing.md names only tests that exist.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"

# The last cell of a row is a list of `FILE:TEST`, with FILE under tests/.
test_every_row_names_tests_that_exist() {
    local cell file name
    sed -n '/^## Faults$/,$p' "$SOURCE_DIR/docs/internals/testing.md" | grep '^| ' |
        awk -F '|' '$4 != " Test " { print $4 }' >cells
    has cells :
    while read -r cell; do
        [[ $cell == *:* ]] || fail 'a row names no test'
    done <cells
    tr -d '` ' <cells | tr , '\n' >names
    while IFS=: read -r file name; do
        has "$SOURCE_DIR/tests/$file" \
            "^(TEST\\($name\\)|TEST_ON\\(.*, $name\\)|test_$name\\(\\).*|(def|static void) $name\\(.*)\$"
    done <names
}

run_tests
