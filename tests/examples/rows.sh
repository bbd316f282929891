#!/bin/bash
# kvlane-bench rows. Usage: rows.sh KVLANE KVLANE_BENCH FAULTY_BENCH
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/../tools/tap.sh"
kvlane=$(realpath "$1") bench=$(realpath "$2") faulty_bench=$(realpath "$3")

readonly brief=(--rows 5003 --width 5 --batch 100 --rounds 3)

# results_are FIELD=VALUE...: `out` has a push and a pull, with those values and plausible figures.
results_are() {
    python3 - "$@" <<'END' || fail "not the expected results"
import json, math, sys

results = [json.loads(line) for line in open("out")]
assert [result["op"] for result in results] == ["push", "pull"]
for result in results:
    assert math.isclose(result["rows_per_second"] * result["ns_per_row"], 1e9, rel_tol=1e-6)
    for field, value in (pair.split("=") for pair in sys.argv[1:]):
        assert json.dumps(result[field]).strip('"') == value, field
END
}

test_each_transport() {
    local transport
    for transport in shm tcp; do
        expect 0 "$bench" rows -n 3 -s 2 --transport "$transport" "${brief[@]}" --json
        results_are transport="$transport" rows=5003 width=5 batch=100 rounds=3 workers=3 \
            servers=2 cost_ratio=null verified=true
    done
}

test_a_table_of_one_row() {
    expect 0 "$bench" rows "${brief[@]}" --rows 1 --json
    results_are rows=1 verified=true
    expect 1 "$bench" rows --rows 1 --width 1 --batch 40000
    has err 'pushed too often to be checked'
}

test_inside_kvlane_run_it_prints_a_table() {
    expect 0 "$kvlane" run -n 2 -s 0 "$bench" rows "${brief[@]}"
    has out '^\[worker 0\] rows over shm: 2 workers, 1 server, 5 x f32 a row, batches of 100$'
    has out ' 5003 +push +3 +[0-9]+ +[0-9.]+ +- .*B/s .* yes$'
    has out ' 5003 +pull +3 +[0-9]+ +[0-9.]+ +- .*B/s .* yes$'
    lacks out 'worker 1'
}

test_wrong_data_on_one_worker_is_noticed() {
    local fault
    for fault in flip stale; do
        FAULT=$fault expect 1 "$faulty_bench" rows "${brief[@]}" --json
        results_are verified=false
        has err '^\[worker 1\] .*wrong data at 5003 rows: id 0x'
    done
}

test_bad_flags() {
    refuses "--rows is '0'" "$bench" rows --rows 0
    refuses "--width is 'wide'" "$bench" rows --width wide
    refuses '--batch rows of --width elements' "$bench" rows --width 65536 --batch 257
}

run_tests
