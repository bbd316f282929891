# shellcheck shell=bash disable=SC2034 # the tests use these variables
# What the tests of kvlane store share. The script's arguments are KVLANE VISITOR.
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
kvlane=$(realpath "$1") visitor=$(realpath "$2")
readonly kill=9 stop=19
unset "${!KVL_STORE@}"

# start FILE COMMAND...: in the background, with its output in FILE.
start() {
    "${@:2}" >"$1" 2>>log &
    trap 'kill -KILL $(jobs -p) 2>/dev/null' EXIT
}

# found FLAG...: sets $store, and what a client needs.
found() {
    export HOME=$PWD
    rm -f printed ready
    start printed "$kvlane" store --ready-fd 3 "$@" 3>ready
    store=$!
    eventually grep -qs KVL_STORE= printed
    KVL_STORE=$(sed -n 's/^KVL_STORE=//p' printed)
    export KVL_STORE
}

start_store() {
    found "$@"
    eventually test -s ready
}

# Sets $server too.
start_two_servers() {
    found --servers 2 "$@"
    start /dev/null "$kvlane" store --join "$KVL_STORE"
    server=$!
    eventually test -s ready
}

is_stopped() {
    grep -q '^State:.T' "/proc/$1/status"
}

# start_client DEED...: sets $client, once it has said that it waits, or has stopped.
start_client() {
    rm -f said
    start said "$visitor" "$@"
    client=$!
    eventually test -s said
    if grep -q signalled said; then
        eventually is_stopped "$client"
    fi
}

# shows JQ_CONDITION
shows() {
    "$kvlane" status --store "$KVL_STORE" --json >out && jq -e "$1" out >/dev/null
}

stop_store() {
    kill "$store"
    jobs_end_with 0 "$store"
}
