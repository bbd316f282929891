"""Saving only a table's changes, loading one key, and exporting changes."""

import subprocess

import numpy as np
import pytest

import kvlane

IDS = np.arange(3000, dtype=np.uint64) * 0x9E3779B97F4A7C15


def declare(node):
    return node.declare_table("t", 8, init_range=0.1, expire_after=30, admit_after=2)


def train(table, steps):
    for step in steps:
        random = np.random.default_rng(step)
        ids = IDS[:2000] if step < 2 else random.choice(IDS[::10], 40)
        table.push(ids, random.random((len(ids), 8), np.float32))
        table.delete(random.choice(IDS, 5))


def export(folder, name, *flags):
    path = folder.parent / name
    subprocess.run(["kvlane", "export", "--key", "t", *flags, folder, path], check=True)
    return path


def test_a_table_goes_on_from_its_changes_as_if_it_had_never_stopped(tmp_path):
    with kvlane.Node(lanes=2) as node:
        table = declare(node)
        table.set_updater(kvlane.Updater("rowwise_adagrad", 0.1, initial_accumulator=0.5))
        node.declare("not declared later", 1)
        train(table, range(5))
        node.save(tmp_path / "run", incremental=True)
        first = export(tmp_path / "run", "first")
        train(table, range(5, 15))
        node.save(tmp_path / "run", b"step 15", incremental=True)
        assert (tmp_path / "run/checkpoint-000002/base-0.safetensors").exists()
        train(table, range(15, 40))
        node.save(tmp_path / "straight")
    with kvlane.Node(lanes=3) as node:
        table = declare(node)
        with pytest.raises(kvlane.UsageError, match="not declared later"):
            node.restore(tmp_path / "run")
        with pytest.raises(kvlane.UsageError, match='no key "u"'):
            node.restore(tmp_path / "run", key="u")
        assert node.restore(tmp_path / "run", key=table) == b"step 15"
        train(table, range(15, 40))
        node.save(tmp_path / "run", incremental=True)
        rows = table.pull(IDS)
    for flags in [], ["--since", "5"]:
        last = export(tmp_path / "run", "last", *flags)
        assert last.read_bytes() == export(tmp_path / "straight", "other", *flags).read_bytes()
    with kvlane.ExportedTable(first) as file:
        assert file.contains(IDS).sum() > 1900
        file.apply(last)
        assert file.step == 40
        assert 0 < file.contains(IDS).sum() <= 300
        assert file.pull(IDS).tobytes() == rows.tobytes()
