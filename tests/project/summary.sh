#!/bin/bash
# tests/summarize, whose verdict is that of `./dev test`.
set -uo pipefail
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"
summarize=$SOURCE_DIR/tests/summarize

# log NAME RESULT STATUS STDERR STDOUT_LINE...: as meson would.
log() {
    mkdir -p build/meson-logs
    jq -n -c --arg name "$1" --arg result "$2" --argjson returncode "$3" --arg stderr "$4" \
        --arg stdout "$(printf '%s\n' "${@:5}")" '$ARGS.named' >>build/meson-logs/testlog.json
}

test_a_skip_is_counted_as_one_with_its_reason() {
    log some OK 0 '' 1..2 'ok 1 - first' 'ok 2 - second # SKIP no card'
    log whole SKIP 0 '' '1..0 # SKIP needs root'
    expect 0 "$summarize" build
    has_lines out '' 'skipped  build: some: second: no card' 'skipped  build: whole: needs root' \
        '1 passed, 0 failed, 2 skipped'
}

test_a_failure_comes_with_the_comments_around_it() {
    log some FAIL 1 '' 1..3 '# unrelated' 'ok 1 - first' '# before' 'not ok 2 - second' '# after' \
        'ok 3 - third'
    expect 1 "$summarize" build
    has_lines out '' 'FAILED  build: some: second' '    # before' '    # after' \
        '2 passed, 1 failed, 0 skipped'
}

test_a_crash_fails_with_its_last_words() {
    log some ERROR -11 'heap-use-after-free' 1..2 'ok 1 - first'
    expect 1 "$summarize" build
    has out '^FAILED  build: some: ERROR, exit status -11$'
    has out '^    heap-use-after-free$'
}

test_no_tests_or_no_build_is_a_failure() {
    mkdir -p build/meson-logs
    expect 1 "$summarize" build
    has out '^FAILED  no test ran$'
    log some OK 0 '' 1..1 'ok 1 - first'
    touch build/meson-logs/build-failed
    expect 1 "$summarize" build
    has out '^FAILED  build: the build$'
}

run_tests
