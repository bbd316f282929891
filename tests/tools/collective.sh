#!/bin/bash
# kvlane-bench collective. Usage: collective.sh KVLANE KVLANE_BENCH FAULTY_BENCH
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
kvlane=$(realpath "$1") bench=$(realpath "$2") faulty_bench=$(realpath "$3")

readonly brief=(--size 120K --calls 3 --rounds 4 --milliseconds 1 --json)

# results_are COUNT JQ_CONDITION: `out` has so many results, and that holds for each.
results_are() {
    jq -es "length == $1 and all(0 < .median_us and .median_us <= .p99_us and ($2))" out >/dev/null ||
        fail "there aren't $1 results with: $2"
}

test_each_collective_in_each_style() {
    local op styles factor transport
    while read -r op styles factor; do
        for transport in shm tcp; do
            expect 0 "$bench" collective -n 3 --op "$op" --transport "$transport" --style all "${brief[@]}"
            results_are "$styles" "[.op, .transport, .size, .calls, .workers, .rounds, .memory, .verified] ==
                [\"$op\", \"$transport\", 122880, 3, 3, 4, \"plain\", true]"
            results_are "$styles" "(.bus_bytes_per_second / .algorithm_bytes_per_second - $factor | fabs) < 1e-3"
            results_are "$styles" '(.link_gigabits_per_second / .bus_bytes_per_second / 8e-9 - 1 | fabs) < 1e-3'
            [[ $(jq .style out | sort -u | wc -l) == "$styles" ]] || fail 'a style came twice'
        done
    done <<<'allreduce 6 4/3
        reduce-scatter 6 2/3
        allgather 6 2/3
        broadcast 3 1
        alltoall 3 2/3'
}

test_bandwidth_counts_a_rounds_calls_once() {
    expect 0 "$bench" collective "${brief[@]}" --rounds 1
    results_are 1 '(.algorithm_bytes_per_second * .median_us / 1e6 / (3 * 122880) - 1 | fabs) < 1e-3'
}

test_other_types_memory_and_jobs() {
    expect 0 "$bench" collective --dtype bf16 --memory alloc --style batch-in-place "${brief[@]}"
    results_are 1 '[.dtype, .memory, .style, .verified] == ["bf16", "alloc", "batch-in-place", true]'
    expect 0 "$bench" collective -n 1 "${brief[@]}"
    results_are 1 '.verified and .bus_bytes_per_second == 0'
    expect 0 "$kvlane" run -n 3 -s 1 "$bench" collective "${brief[@]}"
    has out '^\[worker 0\] .*"workers": 3, .*"verified": true'
}

test_a_sweep_rounds_sizes_up_to_whole_blocks() {
    expect 0 "$bench" collective -n 3 --op allgather --max-size 600 --milliseconds 1
    has out '^allgather over shm: 3 workers'
    [[ $(awk '/ yes$/ { printf "%s ", $1 }' out) == '12 72 516 ' ]] || fail 'not those sizes'
}

test_wrong_data_on_one_worker_is_noticed() {
    local op fault
    for op in allreduce reduce-scatter allgather broadcast alltoall; do
        for fault in flip stale; do
            FAULT=$fault expect 1 "$faulty_bench" collective --op "$op" --style batch "${brief[@]}"
            results_are 1 '.verified == false'
            has err '^\[worker 1\] .*wrong data at 120 KiB: call 2'
        done
    done
    FAULT=flip expect 1 "$faulty_bench" collective --style batch-in-place "${brief[@]}"
    results_are 1 '.verified == false'
}

test_bad_flags() {
    refuses "--op is 'gossip'; it must be one of allreduce" "$bench" collective --op gossip
    refuses 'alltoall has no form in place' "$bench" collective --op alltoall --style batch-in-place
    refuses '--size times --calls' "$bench" collective --size 1024G --calls 2
    refuses "--calls is '0'" "$bench" collective --calls 0
}

run_tests
