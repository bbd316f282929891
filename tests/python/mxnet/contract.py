"""What MXNet's own dist_sync does, in code that knows nothing of kvlane. checks.py runs it on ours.

MXNet's servers keep their keys and their optimizer for a job, so on its store each case is a job:

    kvlane run -n 2 -s 1 --all-roles python contract.py CASE
"""

import functools
import sys

import mxnet as mx
import numpy as np
import pytest
from numpy.testing import assert_array_equal

# MXNet splits a key of over a million elements among its servers.
SHAPES = (4, 3), (1013, 1001)
RATE = 2


def rank_sum(store):
    return sum(range(1, store.num_workers + 1))


def adding(store, multi_precision=False):
    """The "test" optimizer adds the rescaled gradient."""
    optimizer = mx.optimizer.create("test", rescale_grad=RATE, multi_precision=multi_precision)
    store.set_optimizer(optimizer)


def pushes_and_pulls(store, multi_precision=False):
    keys = {
        (dtype, shape, stype): f"{dtype}-{shape[0]}-{stype}"
        for dtype in ("float32", "float16")
        for shape in SHAPES
        for stype in ("default", "row_sparse")
    }
    for (dtype, shape, stype), key in keys.items():
        store.init(key, mx.nd.ones(shape, dtype=dtype).tostype(stype))
    adding(store, multi_precision)
    for (dtype, shape, stype), key in keys.items():
        (dense_key if stype == "default" else sparse_key)(store, key, shape, dtype)


def dense_key(store, key, shape, dtype):
    value = mx.nd.empty(shape, dtype=dtype)
    for step in 1, 2:
        store.push(key, mx.nd.full(shape, store.rank + 1, dtype=dtype))
        store.pull(key, value)
        assert_array_equal(value.asnumpy(), 1 + step * RATE * rank_sum(store))


def sparse_key(store, key, shape, dtype):
    expected, random = np.ones(shape, dtype), np.random.default_rng(store.rank)
    # No row, then one that is each worker's own, and then a half that they share.
    for rows_of in (lambda _: []), (lambda rank: [rank]), (lambda _: range(1, shape[0], 2)):
        gradient = np.zeros(shape, dtype)
        gradient[rows_of(store.rank)] = store.rank + 1
        store.push(key, mx.nd.array(gradient, dtype=dtype).tostype("row_sparse"))
        for rank in range(store.num_workers):
            expected[rows_of(rank)] += RATE * (rank + 1)

        out = mx.nd.sparse.zeros("row_sparse", shape, dtype=dtype)
        for ids in random.integers(shape[0], size=(shape[0] // 2, 2)), [1], []:
            store.row_sparse_pull(key, out, row_ids=mx.nd.array(ids))
            assert_array_equal(out.asnumpy(), expected * np.isin(range(shape[0]), ids)[:, None])


def compression(store):
    store.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    for key, shape in enumerate(SHAPES):
        store.init(key, mx.nd.full(shape, 0.125))  # which isn't compressed
    adding(store)
    for key, shape in enumerate(SHAPES):
        value, expected = mx.nd.empty(shape), 0.125
        for pushed, sent in (0.375, 0), (0.125, 0.5), (0, 0), (-1, -0.5), (0, -0.5):
            store.push(key, mx.nd.full(shape, pushed))
            store.pull(key, value)
            expected += RATE * store.num_workers * sent
            assert_array_equal(value.asnumpy(), expected)


def first_values(store):
    for key, shape in enumerate(SHAPES * 2):
        value = mx.nd.full(shape, key + 10 * store.rank, dtype=("float32", "float16")[key // 2])
        store.init(key, [value])
        store.pull(key, value)
        assert_array_equal(value.asnumpy(), key)
    with pytest.raises(mx.MXNetError):
        store.pull("absent", value.tostype("row_sparse"), ignore_sparse=False)


def trainer_of(store, stype, grad_stype, update_on_kvstore=None):
    weight = mx.gluon.Parameter("weight", shape=(6, 2), stype=stype, grad_stype=grad_stype)
    weight.initialize(mx.init.One())
    settings = {"learning_rate": 1}
    return weight, mx.gluon.Trainer([weight], "sgd", settings, store, None, update_on_kvstore)


def where_trainers_update(store):
    for stypes in ("default",) * 2, ("default", "row_sparse"), ("row_sparse",) * 2:
        for asked in None, True, False:
            _, trainer = trainer_of(store, *stypes, asked)
            if asked is False and "row_sparse" in stypes:
                with pytest.raises(ValueError, match="update_on_kvstore=False"):
                    trainer._init_kvstore()
            else:
                trainer._init_kvstore()
                assert trainer._update_on_kvstore == (asked is not False)


def a_step(store, stype):
    weight, trainer = trainer_of(store, stype, stype)
    every_row = functools.partial(weight.row_sparse_data, mx.nd.arange(6))
    read = weight.data if stype == "default" else every_row
    with mx.autograd.record():
        loss = read() * (store.rank + 1)
    loss.backward()
    trainer.step(1)
    assert_array_equal(read().asnumpy(), 1 - rank_sum(store))


CASES = {
    "pushes_and_pulls": pushes_and_pulls,
    "multi_precision": functools.partial(pushes_and_pulls, multi_precision=True),
    "compression": compression,
    "first_values": first_values,
    "where_trainers_update": where_trainers_update,
    "dense_step": functools.partial(a_step, stype="default"),
    "sparse_step": functools.partial(a_step, stype="row_sparse"),
}

if __name__ == "__main__":
    CASES[sys.argv[1]](mx.kv.create("dist_sync"))
