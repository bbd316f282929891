# shellcheck shell=bash
# For scripts whose first arguments are KVLANE and SCENARIOS.
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/../tools/tap.sh"

kvlane=$(realpath "${1:?}")
scenarios=$(realpath "${2:?}")
unset "${!PS_@}"

# all_passed PROCESSES
all_passed() {
    [[ $(grep -c 'passed$' out) == "$1" ]] || fail "not all of $1 processes passed"
}

# job SCENARIO WORKERS SERVERS [FLAG]...
job() {
    expect 0 "$kvlane" run --all-roles -n "$2" -s "$3" "${@:4}" "$scenarios" "$1"
    all_passed $(($2 + $3 + 1))
}
