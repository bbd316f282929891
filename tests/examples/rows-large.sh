#!/bin/bash
# kvlane-bench rows at its default table sizes. Usage: rows-large.sh KVLANE_BENCH
set -u
# shellcheck source=tests/tools/tap.sh
source "$(dirname "${BASH_SOURCE[0]}")/../tools/tap.sh"
bench=$(realpath "$1")

test_the_two_tables_are_compared() {
    expect 0 "$bench" rows --width 1 --rounds 1 --json
    python3 - <<'END' || fail "not the expected results"
import json, math

results = [json.loads(line) for line in open("out")]
assert [result["rows"] for result in results] == [10**6, 10**6, 10**7, 10**7]
assert all(result["verified"] for result in results)
for small, large in zip(results[:2], results[2:]):
    assert small["op"] == large["op"] and small["cost_ratio"] is None
    assert math.isclose(large["cost_ratio"], large["ns_per_row"] / small["ns_per_row"], rel_tol=1e-6)
END
}

run_tests
