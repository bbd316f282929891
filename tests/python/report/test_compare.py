import copy
import json
import pathlib
import re

import pytest


def slowed(value, factor, fields):
    """With every such field that many times worse."""
    if isinstance(value, list):
        return [slowed(each, factor, fields) for each in value]
    if not isinstance(value, dict):
        return value
    result = {name: slowed(each, factor, fields) for name, each in value.items()}
    for name in value:
        if re.fullmatch(fields, name) and value[name]:
            is_time = name.endswith(("_us", "_ms")) or (name == "ours" and value["unit"] != "B/s")
            result[name] *= factor if is_time else 1 / factor
    return result


def write_lines(name, rows, prefix=""):
    pathlib.Path(name).write_text("".join(f"{prefix}{json.dumps(row)}\n" for row in rows))
    return name


def test_ratios_come_row_by_row_under_both_origins(call, save, run):
    new = copy.deepcopy(run) | {"label": "after", "commit": "abc123"}
    new["sizes"][0]["median_us"] *= 3
    new["sizes"][1]["size"] = 16
    new["kernels"][0]["bytes_per_second"] *= 2
    result = call("compare", save("old", run), save("new", new))
    text = re.sub(" +", " ", result.stdout)
    assert result.returncode == 1
    assert 'OLD: old: no label, commit unknown\nNEW: new: "after", commit abc123\n' in text
    assert "1 MiB, 2 workers, 1 server p50 200 us 600 us 0.333 - / - << SLOWER, 3.00 times" in text
    assert "f32, avx2 bandwidth 30.0 GB/s 60.0 GB/s 2.00 - / - << faster" in text
    assert "Only in OLD:\n pushpull on shm, 8 B, 2 workers, 1 server: p50, algbw\n" in text
    assert "Only in NEW:\n pushpull on shm, 16 B, 2 workers, 1 server: p50, algbw\n" in text
    assert "9 figures compared: 1 more than 1.5 times slower, and 1 as much faster" in text
    assert call("compare", "--threshold=3", "old", "new").returncode == 0
    assert call("compare", "--threshold=2.9", "old", "new").returncode == 1


TRAINING = [
    {"model": "mlp", "store": "ps-lite", "workers": 2, "median_ms": 5, "turns_ms": [5]},
    {"backend": "gloo", "size": 8, "workers": 2, "median_us": 5, "turns_us": [5]},
    {"network": "mlp", "method": "ddp", "workers": 2, "step_ms": 5, "turns_ms": [5]},
]
OBJECTS = {"op": "get", "transport": "tcp", "size": 64, "objects": 9, "batch": 3, "op_us": 5}
OBJECTS |= {"workers": 1, "servers": 1, "verified": True, "emulated": False}


@pytest.mark.parametrize("fields", [r"median_us|\w+_ms|rows_per_second", r"\w+_second|\w+_[mu]s"])
def test_every_kind_of_line_is_flagged_when_three_times_slower(call, released, fields):
    rows = [json.loads(line) for line in released[1].read_text().splitlines()] + TRAINING
    for row in [*rows, OBJECTS]:
        if "skipped" in row or row.get("kind") == "versions":
            continue
        worse = slowed(row, 3, f"{fields}|ours|bytes_per_second|op_us")
        write_lines("old", [row]), write_lines("new", [worse], prefix="[worker 0] ")
        assert [call("compare", *pair).returncode for pair in (["old", "new"], ["new", "old"])] == [
            1,
            0,
        ]


def test_stalls_that_spare_the_median_are_flagged(call, save, run):
    save("new", slowed(run, 3, "bytes_per_second") | {"kernels": []})
    assert call("compare", save("old", run), "new").returncode == 1


@pytest.mark.parametrize(
    "change",
    [
        {"op": "push"},
        {"transport": "tcp"},
        {"keys": 2},
        {"workers": 3},
        {"servers": 2},
        {"dtype": "f16"},
        {"mode": "async"},
        {"memory": "plain"},
        {"straggle_us": 10},
        {"emulated": True},
    ],
)
def test_other_work_is_never_matched(call, run, change):
    row = run["sizes"][0]
    result = call("compare", write_lines("old", [row]), write_lines("new", [row | change]))
    assert result.returncode == 2
    assert "old and new have no measurement in common" in result.stderr


def test_repeats_count_by_their_median(call, save, run):
    row = run["sizes"][0]
    write_lines("new", [row | {"median_us": time} for time in (9000, 220, 100)])
    result = call("compare", save("old", run), "new")
    assert result.returncode == 0
    assert re.search("200 us +220 us", result.stdout)


def test_a_failure_counts_only_in_the_new_run(call, save, run):
    save("good", run)
    for part, row, message in [
        ("sizes", run["sizes"][0] | {"verified": False}, "1 server: wrong data"),
        ("failures", {"what": "push", "reason": "it died"}, "push: it died"),
        ("comparisons", run["comparisons"][2] | {"failed": True}, "LeNet: no PyTorch"),
    ]:
        save("bad", run | {part: [row]})
        result = call("compare", "good", "bad")
        assert result.returncode == 1
        assert re.search(f"FAILED in NEW:\n.*{message}", result.stdout)
        assert call("compare", "bad", "good").returncode == 0
