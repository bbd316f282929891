# shellcheck shell=bash
# What the scripts of this folder share: jobs of examples/allreduce, started by hand.
# shellcheck source=tests/tools/tap.sh
source "${SOURCE_DIR:?}/tests/tools/tap.sh"
# shellcheck source=tests/clusters/sandbox.sh
source "$SOURCE_DIR/tests/clusters/sandbox.sh"

PATH=${BUILD_DIR:?}/tests/clusters:$BUILD_DIR/tools:$PATH
started=()

# start COMMAND...: in the background, adding its output to the files `sums` and `log`.
start() {
    timeout "$hang_limit" "$@" >>sums 2>>log &
    started+=($!)
}

# finish_with STATUS: all that were started end with that status.
finish_with() {
    jobs_end_with "$1" "${started[@]}"
    started=()
}

finish() {
    finish_with 0
}

# has_sums FILE WORKERS...: the output of one job of each of these sizes.
has_sums() {
    local file=$1 workers rank lines=()
    for workers in "${@:2}"; do
        for ((rank = 0; rank < workers; rank++)); do
            lines+=("rank $rank of $workers: the sum is $((workers * (workers + 1) / 2))")
        done
    done
    has_lines "$file" "${lines[@]}"
}

logged() {
    grep -qE -- "$1" log 2>/dev/null
}

# has_joined COUNT: by the logs of schedulers with log=info.
has_joined() {
    [[ $(grep -cs 'has joined' log) == "$1" ]]
}
