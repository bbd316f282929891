import copy
import json
import pathlib
import random

import pytest

from kvlane_report import compare, files, page, schema

ODD_VALUES = [None, True, -1, 0, 0.5, 1e-9, 1e15, 1e300, 10**400, "", "$\\\ud800", [], [0], {}]


def places(value):
    """Every container with a key of it."""
    for key in list(value if isinstance(value, dict) else range(len(value))):
        yield value, key
        if isinstance(value[key], (dict, list)):
            yield from places(value[key])


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["sizes", 1, "median_us"], 0, ".sizes[1].median_us must be a number from"),
        (["sizes", 0, "size"], "8", ".sizes[0].size must be a number"),
        (["sizes", 0, "size"], float("nan"), ".sizes[0].size must be a number"),
        (["sizes", 0, "transport"], "shm tcp", ".sizes[0].transport must be one of rdma shm"),
        (["kernels", 0, "verified"], ..., ".kernels[0].verified is missing"),
        (["comparisons", 0, "ratio"], ..., ".comparisons[0].ratio is missing"),
        (["hosts", 0, "versions", "kernel"], 6, ".hosts[0].versions must be an object of"),
        (["hosts", 0, "numa"], [1], ".hosts[0].numa[0] must be an object"),
    ],
)
def test_a_bad_field_is_named(call, save, run, path, value, message):
    holder = run
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] = value
    if value is ...:
        del holder[path[-1]]
    result = call("report", "--from", save("bad", run), "-o", "page")
    assert (result.returncode, pathlib.Path("page").exists()) == (1, False)
    assert f"bad: runs[0]{message}" in result.stderr


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b" \n", "it is empty"),
        (b'{"format": "kvlane-report",\n"vers', "it is cut short, in line 2"),
        (b'{"format": "kvlane-report", "version": 2}', "its version isn't the number 1"),
        (b'{"format": "kvlane-report", "version": 1, "runs": []}', "it has no runs"),
        (b'{"op": "push", "size": 1, "size": 2}', "an object has the field 'size' twice"),
        (b'\n\n{"op": "push"}', "line 3: transport is missing"),
        (b'{"status": "ok", "findings": []}', "line 1 is neither a report nor"),
        (b"pushpull over shm: 2 workers", "line 1 isn't JSON"),
        ("{}".encode("utf-16"), "line 1 isn't text in UTF-8"),
        pytest.param(b"[" * 100000, "line 1 nests too deeply", id="deep"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(call, released, data, message):
    pathlib.Path("bad").write_bytes(data)
    result = call("compare", released[0], "bad")
    assert (result.returncode, result.stdout) == (2, "")
    assert f"bad: {message}" in result.stderr


def test_the_form_of_the_text_makes_no_difference(released):
    text = released[1].read_text()
    rows = [json.loads(line) for line in text.splitlines()]
    for form in [
        "\ufeff" + text.replace("\n", "\r\n\r\n"),
        "".join(json.dumps(row, indent=2) for row in rows),
        json.dumps(rows),
    ]:
        assert files.parse(form.encode()) == files.parse(text.encode())


def test_a_damaged_text_is_refused_or_read(released):
    chance, data = random.Random(1), released[1].read_bytes()
    refused = 0
    for _ in range(300):
        at = chance.randrange(len(data))
        insert = bytes(chance.choices(b'{}[]",:-.e0\\\n\xff\0', k=chance.randrange(3)))
        try:
            files.parse(data[:at] + insert + data[at + chance.choice([0, 1, 9, len(data)]) :])
        except files.Refusal:
            refused += 1
    assert 100 < refused < 300


def test_whatever_is_accepted_can_be_compared_and_laid_out(run, released, monkeypatch):
    for chart in "lines", "bars", "host_map":  # test_page.py gives them the extremes
        monkeypatch.setattr(f"kvlane_report.charts.{chart}", lambda *_: "")
    loose = files.load(str(released[1]))[0]
    whole = run | {part: run.get(part, []) + loose[part][:1] for part in schema.PARTS}
    chance, accepted = random.Random(1), 0
    for _ in range(400):
        changed = copy.deepcopy(whole)
        holder, key = chance.choice(list(places(changed)))
        holder[key] = chance.choice(ODD_VALUES)
        if chance.random() < 0.2:
            del holder[key]
        try:
            runs = files.parse(files.dump([whole, changed]).encode())
        except files.Refusal:
            continue
        accepted += 1
        assert list(compare.as_text(compare.Comparison(runs[:1], runs[1:], 1.5)))
        assert page.draw_page(runs).encode()
    assert 50 < accepted < 350
