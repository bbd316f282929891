"""An updater's state, a table's ids, and the other calls that look after keys."""

import numpy as np
import pytest

import kvlane
from kvlane import _keys

ADAM = kvlane.Updater("adam", learning_rate=0.125, beta1=0.5, beta2=0.75)


@pytest.fixture(autouse=True)
def small_pages(monkeypatch):
    monkeypatch.setattr(_keys, "_PAGE_BYTES", 40)


@pytest.mark.parametrize(("dtype", "wide"), [("float16", "float32"), ("float64", "float64")])
def test_a_keys_state_comes_and_goes_in_its_shape(node, dtype, wide):
    key = node.declare("w", (5, 7), dtype)
    key.set_updater(ADAM)
    gradient = np.arange(35, dtype=dtype).reshape(5, 7)
    key.push(gradient)
    state = key.pull_state("state0")
    assert state.dtype == wide
    assert np.array_equal(state, gradient / 2)
    key.set_state("state1", state)
    assert np.array_equal(key.pull_state("state1", np.empty(35, wide)), state.ravel())
    assert key.steps() == 1
    key.set_steps(2**40)
    assert key.steps() == 2**40


def test_a_tables_state_goes_by_id(node):
    table = node.declare_table("t", 3, "float16", master_copy=True, init_range=1)
    table.set_updater(ADAM)
    ids = np.array([2**63 + 1, *range(20, 0, -1)], np.uint64)
    rows = np.arange(63, dtype="f").reshape(21, 3)
    assert np.array_equal(table.pull_state("master", ids), table.pull(ids))
    assert table.ids().size == 0
    table.set_state("master", ids, rows)
    assert np.array_equal(table.pull(ids), rows)
    assert np.array_equal(table.pull_state("master", ids), rows)
    assert np.array_equal(table.ids(), np.sort(ids))
    table.clear()
    assert table.ids().size == 0


def test_bad_state_is_refused_before_any_of_it_is_set(node):
    key = node.declare("w", 35)
    with pytest.raises(kvlane.UsageError, match="set the updater first"):
        key.set_state("state0", np.ones(35, "f"))
    key.set_updater(ADAM)
    for bad, complaint in [(np.ones(34, "f"), "34 elements"), (np.ones(35), "float64")]:
        with pytest.raises(kvlane.UsageError, match=complaint):
            key.set_state("state0", bad)
    with pytest.raises(kvlane.UsageError, match="master, state0, state1"):
        key.pull_state("momentum")
    assert not key.pull_state("state0").any()


def test_declarations_that_differ_only_in_shape_are_refused(node):
    node.declare("w", (2, 3))
    with pytest.raises(kvlane.UsageError, match=r"\[3,2\].*\[2,3\]|\[2,3\].*\[3,2\]"):
        node.declare("w", (3, 2))
    with pytest.raises(kvlane.UsageError, match="at most 64"):
        node.declare("deep", (1,) * 65)


def test_a_dropped_keys_handle_fails_and_its_name_is_free(node):
    key = node.declare("w", 4)
    key.set(np.ones(4, "f"))
    node.drop("w")
    with pytest.raises(kvlane.Error, match='"w" was dropped by worker 0'):
        key.pull()
    assert not node.declare("w", 2).pull().any()


def test_only_an_uneven_sum_goes_on_without_a_worker(jobs):
    def worker():
        with kvlane.Node() as node:
            even, uneven = node.declare("even", 1), node.declare("uneven", 1, uneven=True)
            if node.rank == 0:
                with pytest.raises(kvlane.Error, match="lacks worker 1"):
                    even.push(np.ones(1, "f"))
                assert uneven.push(np.ones(1, "f")) == 1

    jobs.run(worker)
