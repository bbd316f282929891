"""Row-wise AdaGrad, FTRL, Nesterov momentum and an initial accumulator, against plain NumPy."""

import dataclasses
import json
import subprocess

import numpy as np
import pytest

import kvlane

IDS = np.array([2**64 - 1, 0, 5, 77, 2**40], np.uint64)
ROWWISE = kvlane.Updater("rowwise_adagrad", 0.5, weight_decay=0.1, initial_accumulator=0.25)
FTRL = kvlane.Updater("ftrl", 0.5, l1=0.75, l2=0.2, beta=0.3, initial_accumulator=0.25)


def gradients(shape, steps=4):
    return np.random.default_rng(1).uniform(-1, 1, (steps, *shape))


@pytest.mark.parametrize("decoupled", [False, True])
def test_rowwise_adagrad_keeps_one_number_a_row(node, decoupled):
    table = node.declare_table("t", (3, 7), "float64", init_range=1)
    table.set_updater(dataclasses.replace(ROWWISE, decoupled_decay=decoupled))
    w, h = table.pull(IDS), np.full(IDS.size, 0.25)
    assert np.array_equal(table.pull_state("row_state", IDS), h)
    for g in gradients(w.shape):
        table.push(IDS, g)
        total = g if decoupled else g + 0.1 * w
        h = h + (total**2).mean(axis=(1, 2))
        w = (0.95 if decoupled else 1) * w - 0.5 * total / (np.sqrt(h) + 1e-8)[:, None, None]
    np.testing.assert_allclose(table.pull(IDS), w, rtol=1e-12)
    np.testing.assert_allclose(table.pull_state("row_state", IDS), h, rtol=1e-12)
    assert not table.pull_state("state0", IDS).any()


def test_rowwise_adagrad_gives_what_fbgemm_gave(node):
    """The numbers are from the CPU tables of FBGEMM 1.8, with EXACT_ROWWISE_ADAGRAD."""
    table = node.declare_table("t", 4)
    table.set([0, 1], np.arange(8, dtype="f").reshape(2, 4) / 4 - 1)
    table.set_updater(kvlane.Updater("rowwise_adagrad", 0.5))
    for step in range(3):
        table.push([0, 1, 0], (np.arange(12, dtype="f").reshape(3, 4) - 5 * step) / 8)
    theirs = [
        [-0.8629381, -0.8567927, -0.8506472, -0.8445016],
        [0.13706177, 0.14320734, 0.14935283, 0.15549839],
    ]
    np.testing.assert_allclose(table.pull([0, 1]), theirs, rtol=1e-6)
    assert table.pull_state("row_state", [0, 1]).tolist() == [3.40625, 0.8515625]


def test_an_export_has_the_initial_accumulator_where_a_sum_has_not_begun(node, tmp_path):
    table, key = node.declare_table("t", (2, 3)), node.declare("w", 2)
    table.set_updater(dataclasses.replace(ROWWISE, weight_decay=0))
    table.set([4], np.ones((1, 2, 3), "f"))
    table.push([9], np.full((1, 2, 3), 2, "f"))
    key.set_updater(FTRL)
    key.push(np.ones(1, "f"), offset=1)
    node.save(tmp_path / "saved")
    subprocess.run(["kvlane", "export", tmp_path / "saved", tmp_path / "model"], check=True)
    data = (tmp_path / "model").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header = json.loads(data[8:start])
    for name, wanted in ("t:row_state", [0.25, 4.25]), ("w:state1", [0.25, 1.25]):
        assert header[name]["shape"] == [2]
        offset = start + header[name]["data_offsets"][0]
        assert np.frombuffer(data, "f", 2, offset).tolist() == wanted


def test_ftrl_leaves_exact_zeros(node):
    key = node.declare("w", 40, "float64")
    key.set_updater(FTRL)
    w, z, n = np.zeros(40), np.zeros(40), np.full(40, 0.25)
    assert np.array_equal(key.pull_state("state1"), n)
    assert not key.pull_state("state0").any()
    for g in gradients(w.shape):
        key.push(g)
        z = z + g - w * (np.sqrt(n + g * g) - np.sqrt(n)) / 0.5
        n = n + g * g
        w = np.where(abs(z) <= 0.75, 0, (np.sign(z) * 0.75 - z) / ((0.3 + np.sqrt(n)) / 0.5 + 0.2))
    assert 0 < np.count_nonzero(w) < 40
    np.testing.assert_allclose(key.pull(), w, rtol=1e-11)
    np.testing.assert_allclose(key.pull_state("state0"), z, rtol=1e-11)
    np.testing.assert_allclose(key.pull_state("state1"), n, rtol=1e-11)


def test_ftrl_survives_a_gradient_whose_square_underflows(node):
    key = node.declare("w", 3)
    key.set_updater(kvlane.Updater("ftrl", 0.5))
    key.push(np.array([1e-30, 0, 1], "f"))
    assert key.pull().tolist() == [0, 0, -0.5]


def test_nesterov_momentum_looks_a_step_ahead(node):
    key = node.declare("w", 1)
    key.set_updater(kvlane.Updater("sgd", 1, momentum=0.5, nesterov=True))
    for _ in range(2):
        key.push(np.ones(1, "f"))
    assert key.pull() == -1.5 - 1.75


def test_row_state_is_refused_where_there_is_none(node):
    key, table = node.declare("w", 4), node.declare_table("t", 4)
    with pytest.raises(kvlane.UsageError, match="needs a table"):
        key.set_updater(ROWWISE)
    with pytest.raises(kvlane.UsageError, match="no table"):
        key.pull_state("row_state")
    with pytest.raises(kvlane.UsageError, match="no row_state; set the updater first"):
        table.set_state("row_state", IDS, np.ones(IDS.size, "f"))
    table.set_updater(ROWWISE)
    with pytest.raises(kvlane.UsageError, match="5 elements"):
        table.set_state("row_state", IDS, np.ones((IDS.size, 4), "f"))


@pytest.mark.parametrize(
    ("updater", "planes"),
    [
        (dataclasses.replace(ROWWISE, decoupled_decay=True), ["row_state"]),
        (FTRL, ["state0", "state1"]),
        (kvlane.Updater("sgd", 0.5, momentum=0.5, nesterov=True), ["state0"]),
        (kvlane.Updater("adagrad", 0.5, initial_accumulator=0.25), ["state0"]),
    ],
)
def test_training_goes_on_from_a_checkpoint_or_from_copied_state(node, tmp_path, updater, planes):
    table, copy = (node.declare_table(name, 5, "float16", master_copy=True) for name in "tc")
    first, second = gradients((IDS.size, 5), 2).astype("float16")
    table.set_updater(updater)
    table.push(IDS[:3], first[:3])
    node.save(tmp_path)
    copy.set_updater(updater)
    for plane in ["master", *planes]:
        copy.set_state(plane, IDS, table.pull_state(plane, IDS))
    for each in table, copy:
        each.push(IDS, second)
    wanted = table.pull_state("master", IDS)
    assert np.array_equal(copy.pull_state("master", IDS), wanted)

    table.set_updater(kvlane.Updater("add"))
    node.restore(tmp_path)
    table.push(IDS, second)
    assert np.array_equal(table.pull_state("master", IDS), wanted)
