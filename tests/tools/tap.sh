# shellcheck shell=bash
# Runs each function named test_* in a subshell and an empty directory, and speaks TAP.

# Seconds. Only a hang takes this long.
hang_limit=60

fail() {
    echo "$*"
    tail -n 20 out err log 2>/dev/null | cut -c -300
    exit 1
}

# skip REASON
skip() {
    echo "$*"
    exit 77
}

# expect STATUS COMMAND...: leaves the command's output in the files `out` and `err`.
expect() {
    local wanted=$1 status=0
    shift
    timeout --kill-after 5 "$hang_limit" "$@" >out 2>err || status=$?
    ((status == wanted)) || fail "status $status, not $wanted, from: $*"
}

# jobs_end_with STATUS PID...
jobs_end_with() {
    local pid status
    for pid in "${@:2}"; do
        status=0
        wait "$pid" || status=$?
        ((status == $1)) || fail "status $status, not $1"
    done
}

# has FILE EXTENDED_REGEX
has() {
    grep -qE -- "$2" "$1" || fail "$1 lacks: $2"
}

lacks() {
    ! grep -qE -- "$2" "$1" || fail "$1 has: $2"
}

# has_lines FILE LINE...: those and no others, in any order.
has_lines() {
    local file=$1
    shift
    diff <(sort "$file") <(printf '%s\n' "$@" | sort) || fail "$file has other lines"
}

is_empty() {
    [[ ! -s $1 ]] || fail "$1 isn't empty"
}

# refuses EXTENDED_REGEX COMMAND...
refuses() {
    local message=$1
    shift
    expect 2 "$@"
    has err "$message"
    is_empty out
}

eventually() {
    local deadline=$((SECONDS + hang_limit))
    until "$@"; do
        ((SECONDS < deadline)) || fail "never true: $*"
        sleep 0.02
    done
}

run_tests() {
    local names name number=0 scratch title
    export LC_ALL=C
    unset "${!KVLANE_@}" "${!DMLC_@}"
    mapfile -t names < <(compgen -A function test_)
    scratch=$(mktemp -d)
    echo "1..${#names[@]}"
    for name in "${names[@]}"; do
        title="$((++number)) - ${name#test_}"
        mkdir "$scratch/$name"
        if (cd "$scratch/$name" && "$name") >"$scratch/log" 2>&1 </dev/null; then
            echo "ok $title"
        elif (($? == 77)); then
            echo "ok $title # SKIP $(tail -n 1 "$scratch/log")"
        else
            echo "not ok $title"
            sed 's/^/# /' "$scratch/log"
        fi
    done
    rm -rf "$scratch"
}
