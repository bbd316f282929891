#!/bin/bash
# The MNIST example on three test hosts, and through restarts. Usage: training.sh KVLANE MNIST
# shellcheck disable=SC2016 # the wrappers' scripts expand their own variables
set -u
# shellcheck source=tests/launch/hosts-support.sh
source "$(dirname "${BASH_SOURCE[0]}")/hosts-support.sh"
# shellcheck source=tests/examples/mnist-support.sh
source "$launch_dir/../examples/mnist-support.sh"

# The bits depend on which kernels OpenBLAS takes, so any choice of them must go along.
use_all_hosts() {
    use_hosts "${test_hosts[@]}"
    placement+=(${OPENBLAS_CORETYPE:+--env OPENBLAS_CORETYPE})
}

# The hosts have neither the programs nor the data until the launcher copies them.
test_it_trains_on_three_hosts_and_leaves_nothing() {
    local host before=() copy_bytes results=$PWD
    use_all_hosts
    mkdir "$host_disk/project" && cd "$host_disk/project" || exit
    mkdir bin lib
    cp "$kvlane" "$mnist" bin
    cp "$BUILD_DIR/lib/libkvlane.so.0" lib
    make_digits digits 28
    train shm 1 --epochs 3 --save "$results/here"
    for host in "${test_hosts[@]}"; do
        before+=("$(bytes_sent_to "$host")")
    done
    kvlane=bin/kvlane run 0 -n 3 --launcher ssh --sync-dst-dir "$host_disk/job" --transport tcp \
        bin/mnist --data digits --epochs 3 --save "$results/there"
    reaches 0.95 3
    same_checkpoints "$results/here" "$results/there"

    eventually nothing_runs
    copy_bytes=$(tar -cz . | wc -c)
    for host in "${test_hosts[@]}"; do
        has_lines <(on_host "$host" find "$host_disk" /dev/shm -mindepth 1 -maxdepth 1) "$host_disk/job"
        lacks <(on_host "$host" ss -Hlxt) 'kvlane|:[0-9]{5} '
        # Beyond the compressed copy: in each of 12 steps, most of a model of 800 KB.
        (($(bytes_sent_to "$host") - before[0] > copy_bytes + 12 * 800000)) ||
            fail "too little reached $host"
        before=("${before[@]:1}")
    done
}

# pid_of ROLE: the first that is running.
pid_of() {
    grep -lsaP "kvlane\\x00$1" /proc/[0-9]*/cmdline | head -n 1 | cut -d / -f 3
}

# The training's own progress paces the kill, which comes within the third epoch of twelve.
survives_the_loss_of() {
    local flags=(--data digits --epochs 12)
    make_digits digits
    train tcp 2 "${flags[@]}" --save reference
    "$kvlane" run "${placement[@]}" -n 3 -s 2 --transport tcp --restarts 1 bash -c '
        [[ $KVL_ATTEMPT$KVLANE_RANK == 10 ]] || exec "$@"
        exec "$@" 2> >(while read -r line; do
            [[ $line != "epoch 3  50%"* ]] || { kill -STOP $$; echo $$ >paused; }
            echo "$line" >&2
        done)' bash "$mnist" "${flags[@]}" --resume run --save run >out 2>err &
    eventually test -s paused
    kill -KILL "$(pid_of "$1")"
    kill -CONT "$(<paused)"
    wait $! || fail "status $?"
    has err "failed: $1.* signal 9"
    has err 'restart 1 of 1'
    [[ $(grep -c 'starting afresh' err) == 1 ]] || fail "it didn't resume"
    has <(sed '1,/restarting/d' err) 'epoch 12 100%'
    same_checkpoints reference run
}

test_the_same_bits_after_the_scheduler_is_killed() { survives_the_loss_of scheduler; }
test_the_same_bits_after_a_server_is_killed() { survives_the_loss_of server; }

test_the_same_bits_after_a_server_is_killed_on_another_host() {
    use_all_hosts
    survives_the_loss_of server
}

run_tests
