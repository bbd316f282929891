"""Looking rows up in a file that `kvlane export` wrote."""

import errno
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kvlane

DTYPES = ["float32", "float64", "float16", "bfloat16", "int32", "int64", "int8", "uint8"]
RELEASED = Path(__file__).parents[2] / "store/fixtures/v1.safetensors"


def export(node, folder, name, *flags):
    node.save(folder / "run")
    subprocess.run(["kvlane", "export", *flags, folder / "run", folder / name], check=True)
    return folder / name


def test_a_file_gives_the_bits_of_a_live_pull_for_every_type(node, tmp_path):
    random = np.random.default_rng(1)
    ids = np.append(random.integers(0, 2**64, 598, np.uint64), np.array([0, 2**64 - 1], "u8"))
    tables = []
    for dtype, shape in zip(DTYPES, [(2, 3), (), 700, 33] * 2):
        seeded = {"init_range": 0.3, "seed": 2**64 - 3} if "float" in dtype else {}
        tables.append(node.declare_table(f"a:{dtype}", shape, dtype, **seeded))
        rows = tables[-1].pull(ids[::2])
        tables[-1].set(ids[::2], random.integers(1, 100, rows.shape).astype(rows.dtype))
    path = export(node, tmp_path, "model")
    for table in tables:
        with kvlane.ExportedTable(path, table.name) as file:
            assert (file.name, file.shape, file.dtype) == (table.name, table.shape, table.dtype)
            live, read = table.pull(ids.reshape(-1, 2)), file.pull(ids.reshape(-1, 2))
            assert (read.shape, read.dtype) == (live.shape, live.dtype)
            assert read.tobytes() == live.tobytes()
            assert file.contains(ids).tolist() == [True, False] * 300


def test_a_file_of_the_last_release_gives_its_rows(node):
    data = RELEASED.read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    ids, rows = (data[start:][slice(*header[n]["data_offsets"])] for n in ("table:ids", "table"))
    file = kvlane.ExportedTable(RELEASED, "table")
    assert file.pull(np.frombuffer(ids, np.uint64)).tobytes() == rows
    live = node.declare_table("table", 3, init_range=0.5, seed=2**64 - 2)
    assert np.array_equal(file.pull([12345]), live.pull([12345]))
    assert file.step == 3


def test_bad_files_and_arguments_are_refused(node, tmp_path):
    node.declare_table("t", 2).set([1], np.ones((1, 2), "f"))
    path = export(node, tmp_path, "model")
    with pytest.raises(kvlane.CheckpointError, match='no table "u", only "t"'):
        kvlane.ExportedTable(path, "u")
    with pytest.raises(kvlane.CheckpointError, match="absent"):
        kvlane.ExportedTable(tmp_path / "absent")
    file = kvlane.ExportedTable(path)
    assert file.pull([]).shape == (0, 2)
    for dst, complaint in [(np.empty(2), "float64"), (np.empty(3, "f"), "1 rows of 8")]:
        with pytest.raises(kvlane.UsageError, match=complaint):
            file.pull([1], dst)
    os.truncate(path, 100)
    with pytest.raises(kvlane.CheckpointError, match="has changed") as raised:
        file.pull([1])
    assert raised.value.errno == errno.ESTALE
    file.close()
    with pytest.raises(kvlane.UsageError, match="closed"):
        file.pull([1])


def test_a_lack_of_memory_is_a_memory_error_too(node):
    with pytest.raises(MemoryError, match="huge") as raised:
        node.declare("huge", 2**43)
    assert isinstance(raised.value, kvlane.OutOfMemoryError)
    assert raised.value.errno == errno.ENOMEM


def test_exports_of_changes_keep_a_file_equal_to_the_live_table(node, tmp_path):
    random = np.random.default_rng(3)
    table = node.declare_table("t", 3, update="add", init_range=1, expire_after=7, admit_after=2)
    ids = np.arange(300)

    def train():
        for _ in range(4):
            table.push(random.choice(ids, 100), random.random((100, 3), "f"))
        table.delete(random.choice(ids, 20))
        table.set(random.choice(ids, 5), random.random((5, 3), "f"))

    train()
    full = export(node, tmp_path, "full")
    file = kvlane.ExportedTable(full)
    for turn in range(4):
        train()
        last = export(node, tmp_path, f"changes{turn}", "--key", "t", "--since", str(file.step))
        file.apply(last)
        assert file.step == table.table_step()
        assert np.array_equal(file.pull(ids), table.pull(ids))
        assert np.array_equal(ids[file.contains(ids)], table.ids())
    with pytest.raises(kvlane.CheckpointError, match="the table is at step 4"):
        kvlane.ExportedTable(full).apply(last)


@pytest.mark.parametrize("how", ["restored", "declared anew"])
def test_changes_of_a_table_that_took_its_steps_again_are_refused(node, tmp_path, how):
    table = node.declare_table("t", 2, update="add")
    one = np.ones((1, 2), "f")
    table.push([1], one)
    node.save(tmp_path / "early")
    table.push([2], one)
    file = kvlane.ExportedTable(export(node, tmp_path, "full"))
    if how == "restored":
        node.restore(tmp_path / "early")
    else:
        table.undeclare()
        table = node.declare_table("t", 2, update="add")
        table.push([1], one)
    table.push([3], one)
    table.push([4], one)
    changes = export(node, tmp_path, "changes", "--key", "t", "--since", str(file.step))
    with pytest.raises(kvlane.CheckpointError, match="export the table whole") as raised:
        file.apply(changes)
    assert raised.value.errno == errno.ESTALE
    assert file.step == 2 and file.contains([1, 2, 3, 4]).tolist() == [True, True, False, False]
