#!/bin/bash
# kvlane-bench's transfer benchmarks. Usage: bench.sh KVLANE KVLANE_BENCH FAULTY_BENCH
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/tap.sh"
kvlane=$(realpath "$1") bench=$(realpath "$2") faulty_bench=$(realpath "$3")
find_commit=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../../bench/commit")

readonly brief=(--size 40K --keys 3 --rounds 4 --json)

# result_is FIELD=VALUE...: `out` is one JSON object, with those values and plausible figures.
result_is() {
    python3 - "$@" <<'END' || fail "not the expected result"
import json, sys

result = json.load(open("out"))
assert 0 < result["median_us"] <= result["p99_us"] and result["bytes_per_second"] > 0
for field, value in (pair.split("=") for pair in sys.argv[1:]):
    assert json.dumps(result[field]).strip('"') == value, field
END
}

test_each_operation_on_each_transport() {
    local op transport
    for op in pushpull push pull; do
        for transport in shm tcp; do
            expect 0 "$bench" "$op" --transport "$transport" "${brief[@]}"
            result_is op="$op" transport="$transport" size=40960 keys=3 workers=2 servers=1 \
                rounds=4 verified=true emulated=false
        done
    done
}

# holds JQ_CONDITION, in which `near(A; B)` compares two figures.
holds() {
    jq -e "def near(a; b): (a / b - 1 | fabs) < 1e-3; $1" out >/dev/null || fail "not true: $1"
}

test_the_units_are_those_of_nccl_tests() {
    local op bus directions
    while read -r op bus directions; do
        expect 0 "$bench" "$op" -n 3 "${brief[@]}" --rounds 1
        holds 'near(.messages_per_second; 3e6 / .median_us)'
        holds 'near(.algorithm_bytes_per_second; 40960 * .messages_per_second)'
        holds "near(.bus_bytes_per_second; .algorithm_bytes_per_second * $bus)"
        holds 'near(.link_gigabits_per_second; .algorithm_bytes_per_second * 8e-9)'
        holds "near(.bytes_per_second; .algorithm_bytes_per_second * 3 * $directions)"
        result_is line_rate_share=null busiest_port=null
    done <<<'pushpull 4/3 2
        push 1 1
        pull 1 1'
    expect 0 "$bench" rows --rows 1000 --width 4 --batch 10 --rounds 1 --json
    holds 'near(.algorithm_bytes_per_second; .rows_per_second / 2 * 16)'
    holds 'near(.messages_per_second; .rows_per_second / 2 / 10)'
}

# A row's memory is checked loosely, since at this size a few huge pages are much of it.
test_growth_follows_the_rows_and_the_servers_memory() {
    expect 0 "$bench" growth --rows 400000 --width 32 --batch 5000 --adagrad --json
    holds '.verified and .rounds == 40 and .worst_ratio >= 1 and (.marks | length) == 10'
    holds '.marks[-1] | .rows == 400000 and .row_overhead > 0 and .peak_bytes >= .resident_bytes'
    expect 0 "$bench" growth -n 1 -s 2 --rows 30000 --batch 1000 --expire-after 4
    has out '^ +30000 +4000 '
    has out '^30 pushes: .* data ok$'
    expect 2 "$bench" growth --width 65536
}

test_each_op_on_objects_is_timed_and_checked() {
    local flags=(--objects 10 --batch 3 --rounds 4 --milliseconds 1 --json) fault op
    expect 0 "$bench" objects "${flags[@]}"
    [[ $(jq -j '.op, .batch, " "' out) == 'get1 get3 put1 put3 new1 new3 stat1 stat3 ' ]] ||
        fail 'other lines'
    holds '.verified and near(.op_us * .messages_per_second; 1e6) and .counted_overhead > 0'
    expect 0 "$bench" objects -s 2 --transport tcp --size 3M --objects 1 --memory plain --put --rounds 2
    has out '^ +put +1 +2 .* yes$'
    for op in get put new; do
        for fault in flip stale; do
            FAULT=$fault expect 1 "$faulty_bench" objects "--$op" "${flags[@]}"
            holds '.verified == false'
            has err '^\[worker 1\] .*wrong data of the object bench/'
        done
    done
    refuses 'at most --objects' "$bench" objects --objects 2 --batch 3
    refuses 'at least 32' "$bench" objects --size 8
}

test_a_tail_takes_a_hundred_rounds() {
    local command
    for command in pushpull collective sum; do
        expect 0 "$bench" "$command" --size 8 --rounds 99 --json
        holds '.tail_us == null and .p99_us >= .median_us'
        expect 0 "$bench" "$command" --size 8 --rounds 100 --json
        holds '.tail_us == .p99_us'
    done
}

test_every_result_has_the_label_and_the_commit() {
    local command wanted
    expect 0 "$bench" sum --size 8 --json
    holds '.label == null and (.commit // "0123456789ab" | test("^[0-9a-f]{12,}(-dirty)?$"))'
    wanted=$(jq -c '["new \"cables\"", .commit]' out)
    for command in {push,collective}' --size 8 --milliseconds 1' 'sum --size 8' 'rows --rows 9 --batch 1' \
        'links --lanes 1 --milliseconds 1'; do
        # shellcheck disable=SC2086 # several words
        expect 0 "$bench" $command --label 'new "cables"' --json
        [[ $(jq -c '[.label, .commit]' out | uniq) == "$wanted" ]] || fail "$command has another label or commit"
    done
}

test_the_commit_is_that_of_kvlanes_own_checkout() {
    local git=(git -c user.name=t -c user.email=t@example.org)
    unset "${!GIT_@}"
    mkdir unpacked
    touch file
    { git init -q && git add file && "${git[@]}" commit -qm first; } || fail 'git failed'
    expect 0 "$find_commit" .
    has_lines out "$(git rev-parse --short=12 HEAD)"
    echo changed >file
    expect 0 "$find_commit" .
    has out '^[0-9a-f]{12}-dirty$'
    expect 1 "$find_commit" unpacked
    is_empty out
}

test_a_straggler_delays_every_round() {
    expect 0 "$bench" pushpull --straggle 60000 "${brief[@]}"
    # One round outlasts the warm-up's time, and two more are checks.
    result_is straggle_us=60000 all_rounds=7 verified=true
    python3 -c 'import json; assert json.load(open("out"))["median_us"] >= 60000' ||
        fail 'a round was shorter than the delay'
}

test_async_keys() {
    local op
    for op in pushpull push pull; do
        expect 0 "$bench" "$op" -n 3 -s 2 --mode async "${brief[@]}"
        result_is mode=async workers=3 servers=2 verified=true
    done
}

test_each_type() {
    local dtype
    for dtype in f32 f64 f16 bf16 i32 i64 i8 u8; do
        expect 0 "$bench" pushpull -n 3 --dtype "$dtype" "${brief[@]}"
        result_is dtype="$dtype" verified=true
    done
}

test_more_workers_than_the_type_can_sum_at_once() {
    expect 0 "$bench" pushpull -n 9 --dtype i8 "${brief[@]}"
    result_is workers=9 verified=true
}

test_each_kind_of_memory() {
    local memory
    for memory in registered plain; do
        expect 0 "$bench" pushpull --memory "$memory" "${brief[@]}"
        result_is memory="$memory" verified=true
    done
}

test_a_joint_job() {
    expect 0 "$bench" pushpull -s 0 "${brief[@]}"
    result_is workers=2 verified=true
}

test_inside_kvlane_run() {
    expect 0 "$kvlane" run -n 3 -s 2 --transport tcp "$bench" pushpull "${brief[@]}"
    sed -i 's/^\[worker 0\] //' out
    result_is transport=tcp workers=3 servers=2 verified=true
    expect 2 "$kvlane" run -n 3 -s 0 "$bench" pushpull -n 2
    has err '-n is 2, but this is inside a job that has 3'
}

test_the_workers_agree_on_the_rounds() {
    expect 0 "$bench" pushpull --size 8 --json
    result_is size=8 verified=true
}

test_the_sweep_prints_a_table_and_says_where_it_stops() {
    expect 0 "$bench" pushpull -n 1 --keys 1025 --rounds 1
    has out '^pushpull over shm: 1 worker, 1 server, 1025 sync f32 keys'
    has out '^ +size +rounds +p50 +p99 +algbw +busbw +link Gb/s +line +msg/s +verified$'
    has out '^ +8 B +1 +[0-9.]+ [mu]?s +- .*B/s +[0-9.]+ +- .* yes$'
    has out '^The sweep stops here'
    lacks out ' NO$|^\['
}

test_wrong_data_on_one_worker_is_noticed() {
    local op mode fault
    for op in pushpull push pull; do
        for mode in sync async; do
            for fault in flip stale; do
                FAULT=$fault expect 1 "$faulty_bench" "$op" --mode "$mode" "${brief[@]}"
                result_is verified=false
                has err '^\[worker 1\] .*wrong data at 40 KiB: key 2'
            done
        done
    done
}

test_bad_flags() {
    refuses "--size is '0'" "$bench" push --size 0
    refuses "--size is 'big'" "$bench" push --size big
    refuses 'multiple of 8' "$bench" push --size 12 --dtype f64
    refuses '--size times --keys' "$bench" push --size 1024G --keys 2
    refuses "--keys is '-1'" "$bench" pull --keys -1
    refuses "--rounds is '0'" "$bench" pull --rounds 0
    refuses "--mode is 'both'; it must be one of sync, async" "$bench" pull --mode both
    refuses '--transport.*pigeon' "$bench" pushpull --transport pigeon
    refuses "unexpected argument '4K'" "$bench" pushpull 4K
    refuses "unknown command 'shove'" "$bench" shove
}

test_a_sweep_can_be_cut_short() {
    expect 0 "$bench" pushpull --max-size 600 --milliseconds 1 --json
    [[ $(jq -cs 'map(.size)' out) == '[8,64,512]' ]] || fail 'other sizes'
}

test_the_sum_takes_its_own_flags_and_no_others() {
    expect 0 "$bench" sum --inputs 3 --size=4K --dtype f32 --isa portable --rounds 2 --no-saxpy --json
    result_is inputs=3 size=4096 isa=portable rounds=2 vs_saxpy=null verified=true
    expect 0 "$bench" sum --size 4K --dtype bf16 --update adam --rounds 2 --json
    result_is dtype=bf16 update=adam verified=true
    refuses 'must be one of sgd' "$bench" sum --update none
    refuses 'whole number of f64' "$bench" sum --size 4 --dtype f64
    refuses "lanes can't be given" "$bench" sum --lanes 2
}

run_tests
