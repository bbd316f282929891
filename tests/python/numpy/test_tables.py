"""Counting, scanning, deleting and copying a table's rows."""

import pickle

import numpy as np
import pytest

import kvlane


def ones(count, width=2):
    return np.ones((count, width), "f")


def apply(copy, changes):
    if changes.afresh:
        copy.clear()
    for each in changes.deleted.tolist():
        copy.pop(each, None)
    copy.update(zip(changes.ids.tolist(), changes.rows.tolist()))
    return changes.step


def contents(table):
    ids = table.ids()
    return dict(zip(ids.tolist(), table.pull(ids).tolist()))


def test_rows_are_counted_scanned_and_deleted(node):
    table = node.declare_table("t", 2, update="add", init_range=1)
    initial = table.pull(range(100))
    table.push([*range(100), 2**64 - 1], ones(101))
    assert (table.count(), table.table_step()) == (101, 1)
    pages = list(table.scan(page_size=7))
    assert all(0 < page.size <= 7 for page in pages)
    assert sorted(np.concatenate(pages).tolist()) == [*range(100), 2**64 - 1]

    table.delete([3, 3, -1, 5000])
    table.delete([])
    table.delete(range(10, 20))
    table.start_delete(np.array([[4], [5]], np.int32)).result()
    node.submit([kvlane.Op("delete", table, ids=[6]), kvlane.Op("delete", table, ids=[7])]).result()
    gone = [*range(3, 8), *range(10, 20)]
    assert table.ids().tolist() == sorted({*range(100)} - {*gone})
    assert table.count() == 85
    assert np.array_equal(table.pull(gone), initial[gone])


def test_ids_can_share_rows(node):
    table = node.declare_table("t", 2, update="add")
    rows = np.arange(6, dtype="f").reshape(3, 2)
    table.push([7, 8, 7, 9], rows, places=[2, 0, 1, 2])
    table.start_push(range(8, 10), rows, places=np.array([1, 9, 1], np.uint32)[::2]).result()
    node.submit([kvlane.Op("push", table, rows, ids=[], places=[])]).result()
    assert contents(table) == {7: [6, 8], 8: [2, 4], 9: [6, 8]}


@pytest.mark.parametrize(
    ("elements", "places", "problem"),
    [
        (4, [0, 2], r"places\[1\] is 2, but src has 2 rows"),
        (0, [0, 0], r"places\[0\] is 0, but src has 0 rows"),
        (4, [0, -1], "negative"),
        (4, [0, 2**32], "over 32 bits"),
        (4, [0], "has 1 elements, but there are 2 ids"),
        (4, np.zeros(2), "places has elements of float64"),
        (4, [0, 2**70], "places has a number that doesn't fit"),
        ((1, 4), [0, 1], "has rows of 4"),
        (3, [0, 0], "no whole rows of 2"),
    ],
)
def test_bad_places_change_nothing(node, elements, places, problem):
    table = node.declare_table("t", 2)
    with pytest.raises(kvlane.UsageError, match=problem):
        table.push([1, 2], np.ones(elements, "f"), places=places)
    assert (table.count(), table.table_step()) == (0, 0)


def test_only_a_push_takes_places(node):
    table = node.declare_table("t", 2)
    table.set([1], ones(1))
    with pytest.raises(kvlane.UsageError, match="only a push"):
        node.submit([kvlane.Op("delete", table, ids=[1], places=[0])])
    assert table.count() == 1


def test_a_scan_can_delete_as_it_goes(node):
    table = node.declare_table("t", 2)
    table.set(range(500), ones(500))
    for page in table.scan(page_size=16):
        table.delete(page[page % 2 == 1])
    assert table.ids().tolist() == list(range(0, 500, 2))


def test_a_deletion_leaves_the_other_rows_their_state_of_one_number(node):
    table = node.declare_table("t", 2)
    table.set_updater(kvlane.Updater("rowwise_adagrad", learning_rate=1))
    table.push(range(50), ones(50) * np.arange(50, dtype="f")[:, None])
    table.delete(range(0, 50, 2))
    table.push([2], ones(1))
    wanted = [1 if each == 2 else each % 2 * each**2 for each in range(50)]
    assert table.pull_state("row_state", range(50)).tolist() == wanted


def test_rows_are_admitted_and_expire_by_steps(node):
    table = node.declare_table("t", 1, update="add", expire_after=3, admit_after=2)
    seen = []
    for ids in ([7, 7], [7], [7], [], [], [], [7], [7]):
        table.push(ids, ones(len(ids), 1))
        seen.append((table.count(), table.pull([7]).item()))
    assert seen == [(0, 0), (1, 1), (1, 2), (1, 2), (1, 2), (0, 0), (0, 0), (1, 1)]


def test_bad_arguments_change_nothing(node):
    table, key = node.declare_table("t", 2), node.declare("k", 2)
    table.set(range(4), ones(4))
    for bad, complaint in [
        ([1, 2**64], "64 bits"),
        ([1, 2.0], "float"),
        ([[1], [2]], "list"),
        ([True, False], "bool"),
        (np.array([True, False]), "bool"),
        (np.array([1.0]), "float64"),
        ({1, 2}, "integers"),
        (range(2**40), "rows"),
    ]:
        with pytest.raises((kvlane.UsageError, TypeError), match=complaint):
            table.delete(bad)
    good = kvlane.Op("delete", table, ids=[0])
    for op in [good._replace(src=ones(1)), good._replace(ids=None), kvlane.Op("delete", key)]:
        with pytest.raises(kvlane.UsageError, match="delete"):
            node.submit([good, op])
    for name in ("expire_after", "admit_after"):
        for value in (-1, 2**32):
            with pytest.raises(kvlane.UsageError, match=name):
                node.declare_table("u", 1, **{name: value})
    with pytest.raises(kvlane.UsageError, match="page_size"):
        table.scan(page_size=0)
    with pytest.raises(kvlane.UsageError, match="since"):
        table.changes(-1)
    assert table.count() == 4


def test_changes_are_those_since_a_step(node):
    table = node.declare_table("t", 2, update="add")
    table.push([3, 1, 2], ones(3))
    first = table.changes()
    assert (first.afresh, first.ids.tolist(), first.step) == (True, [1, 2, 3], 1)
    table.delete([1, 2])
    table.push([2, 4], 5 * ones(2))
    afresh, deleted, ids, rows, step = table.changes(first.step)
    assert (afresh, deleted.tolist(), ids.tolist(), step) == (False, [1], [2, 4], 2)
    assert np.array_equal(rows, 5 * ones(2))
    assert table.changes(step).rows.shape == (0, 2)
    table.clear()
    assert table.changes(step).afresh


@pytest.mark.parametrize("steps_after", [0, 2, 9])
def test_a_reader_catches_up_with_a_table_that_a_restore_took_back(node, tmp_path, steps_after):
    table = node.declare_table("t", 2, update="add")
    table.push([0], ones(1))
    node.save(tmp_path)
    for each in range(5):
        table.push([0, each], ones(2))
    copy = {}
    since = apply(copy, table.changes())
    node.restore(tmp_path)
    for each in range(steps_after):
        table.push([100 + each], ones(1))
    apply(copy, table.changes(since))
    assert copy == contents(table)


def test_a_reader_that_stops_at_any_page_can_go_on_from_its_step(node):
    random = np.random.default_rng(2)
    table = node.declare_table("t", 2, update="add", expire_after=9)
    copy, since = {}, None
    for turn in range(150):
        table.push(random.integers(0, 200, 20), ones(20))
        table.delete(random.integers(0, 200, 5))
        if turn % 40 == 39:
            table.clear()
        for page in table.iter_changes(since, page_size=8):
            since = apply(copy, page)
            if random.random() < 0.3:
                break
        else:
            assert copy == contents(table)


def test_a_worker_keeps_a_copy_while_the_others_train(jobs):
    def worker():
        with kvlane.Node() as node:
            watches = node.rank == 2
            table = node.declare_table("t", 2, update="add", mode="async", expire_after=50)
            done = node.declare("done", 1, update="add", mode="async")
            random, copy, since = np.random.default_rng(node.rank), {}, None
            node.barrier()
            while watches and done.pull()[0] < 2:
                since = apply(copy, table.changes(since))
            for _ in range(0 if watches else 200):
                table.push(random.integers(0, 2000, 30), ones(30))
                table.delete(random.integers(0, 2000, 30))
            if watches:
                apply(copy, table.changes(since))
                assert copy
                assert copy == contents(table)
            else:
                done.push(np.ones(1, "f"))

    jobs.run(worker, workers=3, servers=2)


def test_a_step_of_an_earlier_job_starts_afresh(tmp_path):
    row = np.ones((1, 1), "f")
    with kvlane.Node() as node:
        table = node.declare_table("t", 1)
        node.save(tmp_path)
        table.push([1], row)
        since = pickle.loads(pickle.dumps(table.changes().step))
        assert not table.changes(since).afresh
    with kvlane.Node() as node:
        table = node.declare_table("t", 1)
        node.restore(tmp_path)
        table.push([2], row)
        changes = table.changes(since)
        assert changes.step == since
        assert changes.afresh
        assert changes.ids.tolist() == [2]
