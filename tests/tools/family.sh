# shellcheck shell=bash
# A job that is hard to end, for scripts that set $kvlane.
# shellcheck disable=SC2016,SC2154 # the workers' scripts expand their own variables

placement=() starter=()

# Each worker records itself, a child, and an orphan in a session of its own that ignores TERM.
readonly family='
    sleep 300 & echo $! >>pids
    (trap "" TERM INT HUP; setsid sleep 300 & echo $! >>pids)
    echo $PPID >agent
    echo $$ >>pids'

# state_is EXTENDED_REGEX PID: the state is empty once the process has gone.
state_is() {
    [[ $(sed -E 's/.*\) (.).*/\1/' "/proc/$2/stat" 2>/dev/null) =~ ^($1)$ ]]
}

family_is() {
    local pid
    [[ -e pids && $(wc -l <pids) == 6 ]] || return
    while read -r pid; do
        state_is "$1" "$pid" || return
    done <pids
}

# With the flags in $placement, and under the command in $starter.
start_family() {
    sleep 300 &
    bystander=$!
    "${starter[@]}" "$kvlane" run -n 2 -s 0 "${placement[@]}" sh -c "$family; wait" >out 2>err &
    launcher=$!
    trap 'kill $(jobs -p) 2>/dev/null' EXIT
    eventually family_is S
}

family_ends_with() {
    local status=0
    eventually family_is 'Z?'
    wait "$launcher" || status=$?
    ((status == $1)) || fail "status $status, not $1"
    state_is S "$bystander" || fail "the bystander was harmed"
}
