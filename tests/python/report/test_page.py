import copy
import itertools
import json
import pathlib
import re
from xml.etree import ElementTree

import pytest

from kvlane_report import links, units


def words_of(path):
    """The file must be well-formed, and refer to nothing else."""
    root = ElementTree.parse(path).getroot()
    ids = [element.get("id") for element in root.iter() if element.get("id")]
    assert len(ids) == len(set(ids))
    for element in root.iter():
        assert not element.tag.endswith(("script", "img", "link"))
        for name, value in element.attrib.items():
            assert name != "src" and not name.startswith("on")
            if name.endswith("href"):
                assert value.startswith("data:image/png") or value[1:] in ids
            else:
                assert not re.search(r"\b(nan|inf)\b", value)
    text = " ".join(root.find("body").itertext() if root.tag == "html" else root.itertext())
    return " ".join(text.split())


@pytest.fixture
def draw(call, save):
    def draw(*runs, flags=(), status=0):
        result = call("report", "--from", save("runs", *runs), "-o", "page", *flags)
        assert result.returncode == status, result.stderr
        return words_of("page")

    return draw


def only(run, *parts):
    """Charts take time, so a test keeps just the parts that it is about."""
    return run | {part: [] for part in ("sizes", "workers", "kernels") if part not in parts}


def mesh(hosts):
    """All pairs have 80 Gb/s in all directions."""

    def end(host):
        facts = {"device": "mlx5_0", "driver": "mlx5_core", "firmware": "28.39.1002"}
        return {"host": f"node{host}", "gid": f"::ffff:10.0.0.{host}", **facts}

    rates = {f"{rate}_bytes_per_second": 1e10 for rate in links.RATE_NAMES}
    return [
        {"worker": worker, "server": server, "lane": 0, "transport": "rdma", "verified": True}
        | {"median_us": 4, "worker_end": end(worker), "lane_end": end(server), **rates}
        for worker, server in itertools.product(range(hosts), repeat=2)
    ]


def test_it_shows_the_saved_figures_in_the_fields_units(draw, run):
    run["sizes"][0] |= {"rounds": 99}
    run["sizes"][1] |= {"rounds": 100, "line_rate_share": 0.25}
    run["hosts"][0]["findings"] = [
        {"check": "pcie", "status": "warning", "message": "x8 of x16", "remedy": "move it"}
    ]
    words = draw(run)
    for expected in [
        "loses 1 of 2 comparisons, and meets 1 of 2 targets",
        "1.00 ms 4.00 ms 4.00 3.50 to 4.50 ▲ 2 ✓ met",
        "▼ lost 0.5 ▲ 0.6 ✗ missed",
        "LeNet Gloo no PyTorch",
        "size p50 p99 algbw busbw Gb/s of line ops rounds",
        "8 B 2.00 µs 5.00 µs 4.00 MB/s 4.00 MB/s 0.03 25% 500 k/s 100",
        "1 MiB 200 µs 5.00 GB/s 5.00 GB/s 40.00 4.77 k/s 99",  # too few rounds for a p99
        "4 4.00 µs 2.00 MB/s 3.00 MB/s",  # of four workers
        "f32 30.0 GB/s 0.75",
        "mlx5_0 port 1: RoCE, 100 Gb/s, MTU 4096",
        "The doctor has 1 warning",
        "warning pcie x8 of x16 Remedy: move it node0",
        "tcp no cable",
    ]:
        assert expected in words
    assert not re.search("emulated|failed|busy|slower", words)


def test_a_busy_host_and_wrong_data_are_at_the_top(draw, run):
    run["hosts"][0]["load"] = 7
    run["sizes"][0]["verified"] = False
    top = draw(only(run, "sizes"), status=1).partition("kvlane loses")[0]
    assert "node0 was already busy" in top
    assert re.search(r"Some measurements failed\. pushpull on shm, 1 MiB.*: wrong data", top)


def test_a_slower_run_is_flagged(draw, run):
    old = only(run, "workers") | {"label": "before", "commit": "abc123"}
    new = copy.deepcopy(old) | {"label": "after"}
    new["workers"][0]["median_us"] *= 3
    words = draw(old, new)
    assert "after is slower than before in 1 of 6 figures, by up to 3.00 times" in words
    assert "p50 4.00 µs 12.0 µs ▼ 0.333" in words
    assert "commit abc123" in words
    assert "is slower than" not in draw(only(new), only(old))


def test_runs_merge_and_emulated_figures_are_marked(draw, run):
    guest = copy.deepcopy(only(run, "sizes"))
    for row in guest["sizes"]:
        row |= {"transport": "rdma", "emulated": True, "unknown": 1}
    words = draw(guest, only(run, "sizes"), flags=["--plot", "plot", "--json", "both"])
    assert json.loads(pathlib.Path("both").read_text())["runs"] == [guest, only(run, "sizes")]
    assert "rdma, run 1 emulated" in words and "shm, run 2 emulated" not in words
    figures = "2.00 µs p50 at 8 B, 5.00 GB/s algbw at 1 MiB"
    assert re.search(rf"rdma \(emulated\): {figures}.* shm: {figures}", words_of("plot"))


def test_text_stays_text(draw, run):
    text = '$\\x^$<b>"&\x01日\u200d'
    run = only(run, "sizes", "kernels") | {"label": text, "started": text, "links": mesh(2)}
    run["options"] = run["peer_versions"] = run["hosts"][0]["versions"] = {text: text}
    run["hosts"][0] |= {"name": text, "cpu": "</style><script>\uffff\ud800"}
    run["links"][0]["lane_end"] |= {"host": text, "firmware": text}
    run["kernels"][0] |= {"dtype": "$\\x^$", "isa": text}
    run["comparisons"][0] |= {"work": text, "peer_settings": text}
    words = draw(run, flags=["--plot", "plot"])
    shown = text.replace("\x01", "?")
    charts = ElementTree.parse("page").iter("{http://www.w3.org/2000/svg}text")
    assert {shown, "$\\x^$"} <= {element.text for element in charts}
    assert "</style><script>??" in words and "</style><script>??" in words_of("plot")


def test_extreme_figures_can_be_drawn(draw, run):
    run["links"] = mesh(2)
    for part, index, extreme in ("sizes", 0, 1e-9), ("sizes", 1, 1e15), ("links", 0, 1e-9):
        row = run[part][index]
        row |= {name: extreme for name in row if name.endswith(("size", "_us", "_second"))}
    run["comparisons"][0] |= {"ratio": 1e-9, "target": 1e15}
    assert "pushpull: algbw" in draw(only(run, "sizes"))
    empty = {name: [] if isinstance(value, list) else value for name, value in run.items()}
    assert "pushpull" not in draw(empty, flags=["--plot", "plot"], status=1)


def test_a_slow_host_stands_out_among_64(draw, run):
    rows = mesh(64)
    for row in rows:
        if row["server"] == 10:
            row["write_bytes_per_second"] = 2.5e9
        for end in row["worker_end"], row["lane_end"]:
            end |= {"firmware": "28.1.1"} if end["host"] == "node10" else {}
    pairs = links.Pairs(rows)
    assert pairs.map("up").marked == set()
    assert pairs.map("write").marked == {(worker, 10) for worker in range(64)}
    assert pairs.map("write").gigabits[3, 10] == pytest.approx(20)

    words = draw(only(run) | {"links": rows})
    assert "64 of 4,096 pairs are slow. 64 of them end at node10 mlx5_0." in words
    assert "20.0 Gb/s ▼ 4.0 times slower" in words
    assert "count node10 mlx5_0 mlx5_core 28.1.1 1" in words
    assert "node63 mlx5_0 mlx5_core 28.39.1002 ::ffff:10.0.0.63" in words
    assert pathlib.Path("page").stat().st_size < 500_000


def test_a_report_of_the_release_opens_whole(call, released):
    assert call("report", "--from", released[0], "-o", "page").returncode == 0
    words, (run,) = words_of("page"), json.loads(released[0].read_text())["runs"]
    for part in "sizes", "workers", "lanes":
        assert run[part] and all(units.time(row["median_us"]) in words for row in run[part])
    assert all(units.rate(row["bytes_per_second"]) in words for row in run["kernels"])
    assert all(f"{row['work']} {row['peer']}" in words for row in run["comparisons"])
    assert all(remark["reason"] in words for remark in run["omissions"])
    assert run["hosts"][0]["cpu"] in words and "kvlane 0.1.0" in words
