# shellcheck shell=bash
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/../tools/tap.sh"

# examine STATUS COMMAND...: runs a doctor with --json, and leaves in `findings` a line for each:
# "HOST STATUS CHECK: MESSAGE => REMEDY". Findings about several hosts have the host "all".
# $doctor_limit, if set, is the time that only a hang takes.
examine() {
    local status=0
    timeout --kill-after 5 "${doctor_limit:-$hang_limit}" "${@:2}" --json >out 2>err || status=$?
    ((status == $1)) || fail "status $status, not $1, from: ${*:2}"
    jq -r '.findings[] | "\(.host // "all") \(.status) \(.check): \(.message) => \(.remedy // "")"' \
        out >findings || fail 'the output is not JSON'
    ! grep -E '^\S+ (note|warning|failure) .* => $' findings || fail 'that has no remedy'
}

# finds EXTENDED_REGEX
finds() {
    grep -qE -- "$1" findings || { cat findings && fail "no finding matches: $1"; }
}

needs() {
    local tool
    for tool; do
        PATH=$PATH:/usr/sbin type -P "$tool" >/dev/null && continue
        echo "1..0 # SKIP $tool is not installed"
        exit 0
    done
}
