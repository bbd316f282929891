"""Checks of row_sparse weights and gradients, which checks.py runs on two workers."""

import gc
import itertools
import sys
from pathlib import Path

import kvlane.mxnet

# isort: split
import mxnet as mx
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scripts import WORKERS, Run, noise

FOLDER = Path(sys.argv[1])
job = mx.kv.create("dist_sync")
RANK = job.rank
HEIGHT, WIDTH = SHAPE = (20, 3)
EVERY_ROW = mx.nd.arange(HEIGHT)


def some_ids(*seed, count=4):
    """The last rows are never among them."""
    return np.random.default_rng(seed).integers(HEIGHT - 3, size=count)


def gradient(step, rank, dtype="float32"):
    """Worker 1 has no rows in step 1, and nobody has in step 2."""
    if step == 2 or step == rank == 1:
        return mx.nd.sparse.zeros("row_sparse", SHAPE, dtype=dtype)
    ids = np.unique(some_ids(step, rank))
    rows = noise(step, rank, shape=(len(ids), WIDTH))
    return mx.nd.sparse.row_sparse_array((rows, ids), SHAPE).astype(dtype)


def pulled(store, key, stype="row_sparse", dtype="float32"):
    out = mx.nd.zeros(SHAPE, stype=stype, dtype=dtype)
    if stype == "default":
        store.pull(key, out)
    else:
        store.row_sparse_pull(key, out, row_ids=EVERY_ROW)
    return out.asnumpy()


def same_on_all_workers(value):
    first = mx.nd.empty(value.shape)
    mx.kv.create("dist_sync").broadcast(0, mx.nd.array(value), first)
    return np.array_equal(first.asnumpy(), value)


class Counting(mx.optimizer.Optimizer):
    """A user's own, which changes every row, needs the gradient sparse, and has an odd state."""

    def create_state(self, index, weight):
        return mx.nd.ones(1)

    def update(self, index, weight, grad, state):
        state += grad.indices.size
        weight[:] = weight.tostype("default") * 0.9 - grad.tostype("default") / state


OPTIMIZERS = (
    ("sgd", {"wd": 0.1}),
    ("sgd", {"wd": 0.1, "momentum": 0.9}),
    ("sgd", {"wd": 0.1, "momentum": 0.9, "lazy_update": False}),
    ("nag", {"wd": 0.1}),
    ("nag", {"wd": 0.1, "momentum": 0.9}),
    ("adam", {"wd": 0.1, "epsilon": 0.01}),
    ("adam", {"wd": 0.1, "epsilon": 0.01, "lazy_update": False}),
    ("adagrad", {}),
    ("ftrl", {"wd": 0.1, "lamda1": 0.1}),
    ("groupadagrad", {}),
    ("rmsprop", {"wd": 0.1}),
    (Counting, {}),
)


def make(kind, settings):
    settings = {"learning_rate": 0.1, "clip_gradient": 1.5, "rescale_grad": 2, **settings}
    return mx.optimizer.create(kind, **settings) if isinstance(kind, str) else kind(**settings)


class Pair:
    """A key in a store of ours, and a weight that plain MXNet trains on all the gradients."""

    def __init__(self, stype, name="dist_sync"):
        self.store, self.weight = mx.kv.create(name), noise(0, shape=SHAPE).tostype(stype)
        self.store.init(0, noise(RANK, shape=SHAPE).tostype(stype))
        self.ranks = range(WORKERS) if name == "dist_sync" else [RANK]

    def use(self, kind, settings):
        self.store.set_optimizer(make(kind, settings))
        self.updater = mx.optimizer.get_updater(make(kind, settings))

    def train(self, steps, stype="row_sparse", note=""):
        for step in steps:
            # The store gets halves, as if from two devices.
            self.store.push(0, [(gradient(step, RANK) / 2).tostype(stype)] * 2)
            total = mx.nd.add_n(*(gradient(step, rank) for rank in self.ranks))
            self.updater(0, total.tostype(stype), self.weight)
            ours, expected = pulled(self.store, 0, self.weight.stype), self.weight.asnumpy()
            assert np.isfinite(expected).all()
            assert_allclose(ours, expected, 1e-5, 1e-5, err_msg=f"{note} {self.weight} {step}")


# ---- The store itself


def sparse_keys_match_mxnets_optimizers():
    for (kind, settings), stype in itertools.product(OPTIMIZERS, ("row_sparse", "default")):
        pair = Pair(stype)
        pair.use(kind, settings)
        pair.train(range(5), note=f"{kind} {settings}")

    store = mx.kv.create("dist_sync")
    store.init(0, mx.nd.ones(SHAPE, dtype="float16").tostype("row_sparse"))
    row = mx.nd.sparse.row_sparse_array(([[1] * WIDTH], [RANK]), SHAPE, dtype="float16")
    store.set_optimizer(mx.optimizer.SGD(learning_rate=2**-13, multi_precision=True))
    for _ in range(16):  # each alone would be rounded away
        store.push(0, row)
    assert_array_equal(pulled(store, 0)[:3, 0], [1 - 2**-9, 1 - 2**-9, 1])


def optimizers_change_on_a_key():
    """A dense key moves to a table with its state, and values move to the workers and back."""
    for stype, first in ("default", "adam"), ("default", "rmsprop"), ("row_sparse", "sgd"):
        pair = Pair(stype)
        for kind in first, "signum", "adagrad", "rmsprop", "sgd":
            pair.use(kind, {})
            if kind == first:
                pair.train([0, 3], "default", kind)
            pair.train([0, 3], note=kind)

    for kind in "sgd", "test":
        store = mx.kv.create("dist_sync")
        store.set_optimizer(make(kind, {}))
        for value in mx.nd.ones(SHAPE).tostype("row_sparse"), gradient(0, 0):
            store.init(0, value * (1 + RANK))
            assert_array_equal(pulled(store, 0), value.asnumpy())
            store.push(0, gradient(3, RANK))


def a_sparse_sum_replaces_the_value():
    for stype in "row_sparse", "default":
        store = mx.kv.create("dist_sync")
        store.init(0, mx.nd.ones(SHAPE).tostype(stype))
        for step in range(4):
            store.push(0, gradient(step, RANK))
            total = sum(gradient(step, rank).asnumpy() for rank in range(WORKERS))
            for out in "row_sparse", "default":
                assert_array_equal(pulled(store, 0, out), total)


def forms_of_row_sparse_pull():
    value, store = noise(0, shape=SHAPE), mx.kv.create("dist_sync")
    store.init(["table", "dense"], [value.tostype("row_sparse"), value])
    store.init("flat", mx.nd.arange(5).tostype("row_sparse"))

    def outs(count):
        return [mx.nd.ones(SHAPE, mx.cpu(i)).tostype("row_sparse") for i in range(count)]

    def check(out, ids):
        assert out.indices.asnumpy().tolist() == ids if ids else not out.indices.size
        assert_array_equal(out.asnumpy(), value.asnumpy() * np.isin(range(HEIGHT), ids)[:, None])

    for key, dtype in itertools.product(("table", "dense"), ("float16", "float32", "int64")):
        both = outs(2)
        store.row_sparse_pull(key, both, row_ids=mx.nd.array([[7, 0], [19, 7]], dtype=dtype))
        for out in both:
            check(out, [0, 7, 19])
        store.row_sparse_pull(key, both, row_ids=[mx.nd.array([RANK]), mx.nd.array([])])
        check(both[0], [RANK])
        check(both[1], [])
    both = outs(2)
    store.row_sparse_pull(["table", "dense"], both, row_ids=[mx.nd.array([1]), mx.nd.array([2])])
    store.pull("table", both[0])
    check(both[0], [1])
    check(both[1], [2])
    store.pull("table", both[0], ignore_sparse=False)
    check(both[0], list(range(HEIGHT)))
    flat = mx.nd.sparse.zeros("row_sparse", (5,))
    store.row_sparse_pull("flat", flat, row_ids=mx.nd.array([3, 0]))
    assert_array_equal(flat.asnumpy(), [0, 0, 0, 3, 0])


def a_table_costs_only_its_rows():
    """As a dense array, this weight would take 4 GiB."""
    store, shape, ids = mx.kv.create("dist_sync"), (1 << 24, 64), np.array([5, (1 << 24) - 1])
    store.init(0, out := mx.nd.sparse.zeros("row_sparse", shape))
    store.set_optimizer(mx.optimizer.SGD(learning_rate=1, momentum=0.5))
    for _ in range(2):
        store.push(0, mx.nd.sparse.row_sparse_array((np.ones((2, 64), "f"), ids), shape))
    store.row_sparse_pull(0, out, row_ids=mx.nd.array(ids, dtype="int64"))
    assert_array_equal(out.data.asnumpy(), np.full((2, 64), -2.5 * WORKERS))
    assert_array_equal(store._slots[0].key.ids(), ids)


def random_optimizers_leave_the_workers_together():
    mx.random.seed(RANK)
    for stype, pushed in itertools.product(("row_sparse", "default"), repeat=2):
        store = mx.kv.create("dist_sync")
        store.init(0, mx.nd.ones(SHAPE).tostype(stype))
        store.set_optimizer(mx.optimizer.SGLD())
        for step in range(3):
            store.push(0, gradient(step, RANK).tostype(pushed))
            value = pulled(store, 0)
            assert (value != 1).all() and same_on_all_workers(value)


def settings_that_differ_once_leave_the_workers_together():
    """The momentum of row 1 then differs, and moves it in steps that have no gradient for it."""
    for rows in ([1], [1], [2]), ([1], [], [2]):
        store, optimizer = mx.kv.create("dist_sync"), mx.optimizer.NAG(momentum=0.5)
        store.init(0, mx.nd.ones(SHAPE).tostype("row_sparse"))
        store.set_optimizer(optimizer)
        for ids, rate in zip(rows, (0.125, 0.125 * (1 + RANK), 0.125)):
            optimizer.set_learning_rate(rate)
            dense = np.zeros(SHAPE, "float32")
            dense[ids] = 1
            store.push(0, mx.nd.array(dense).tostype("row_sparse"))
            assert same_on_all_workers(pulled(store, 0)), rows


def the_nodes_checkpoints_have_the_workers_values():
    """An optimizer on the workers keeps the value there, where the servers wouldn't look."""
    for stype in "row_sparse", "default":
        pair, folder = Pair(stype), FOLDER / f"node-{stype}"
        pair.use("signum", {"momentum": 0})
        pair.train([0, 3], stype)
        job.node.save(folder)
        saved = pair.weight.copy()
        pair.train([4], stype)
        job.node.restore(folder, key=pair.store._slots[0].key)
        pair.weight = saved
        assert_array_equal(pulled(pair.store, 0, stype), saved.asnumpy())
        pair.train([5], stype)


def a_restore_reaches_the_weights_and_keeps_the_settings():
    """Each step takes a fifth off every weight, or with half the rate a tenth."""

    def gluon(kind, **options):
        net = mx.gluon.nn.Embedding(1, 1, **options)
        net.initialize(mx.init.One())
        trainer = mx.gluon.Trainer(net.collect_params(), kind, kvstore="dist_sync")

        def step(rate):
            with mx.autograd.record():
                loss = net(mx.nd.zeros(1)) ** 2
            loss.backward()
            trainer.set_learning_rate(rate)
            trainer.step(WORKERS)

        return step, lambda: net.weight.data().asscalar(), trainer

    def module():
        weight = mx.sym.var("one_weight", shape=(1, 1))
        net = mx.mod.Module(mx.sym.MakeLoss((mx.sym.var("data") * weight) ** 2), label_names=())
        net.bind([("data", (1, 1))])
        net.init_params(mx.init.One())
        net.init_optimizer("dist_sync")

        def step(rate):
            net._optimizer.lr = rate
            net.forward_backward(mx.io.DataBatch([mx.nd.ones((1, 1))]))
            net.update()

        return step, lambda: net.get_params()[0]["one_weight"].asscalar(), net

    class OnTheWorkers(mx.optimizer.SGD):
        pass

    gc.collect()  # so that earlier keys are freed at once, and no checkpoint here has them
    models = gluon("sgd"), gluon("sgd", sparse_grad=True), gluon(OnTheWorkers()), module()
    for number, (step, read, owner) in enumerate(models):
        step(0.1)
        job.node.save(FOLDER / f"roll-back-{number}")
        step(0.05)
        assert_allclose(read(), 0.72, 1e-6)
        (slot,) = owner._kvstore._slots.values()
        job.node.restore(FOLDER / f"roll-back-{number}", key=slot.key)
        assert_allclose(read(), 0.8, 1e-6)
        step(0.05)
        assert_allclose(read(), 0.72, 1e-6)

    net, trainers = mx.gluon.nn.Embedding(1, 1), []
    net.initialize(mx.init.Zero())
    for _ in range(8):  # They all live on, each with a key that has the weight as it left it.
        trainers.append(mx.gluon.Trainer(net.collect_params(), "sgd", kvstore="dist_sync"))
        with mx.autograd.record():
            loss = net(mx.nd.zeros(1))
        loss.backward()
        trainers[-1].step(WORKERS)
    job.node.save(FOLDER / "trainers")
    job.node.restore(FOLDER / "trainers")
    assert_allclose(net.weight.data().asscalar(), -0.08, 1e-6)

    if RANK == 1:
        net.weight.set_data(mx.nd.full((1, 1), 5))
    job.node.save(FOLDER / "trainers")
    net.weight.set_data(mx.nd.full((1, 1), 6))
    job.node.restore(FOLDER / "trainers")
    assert net.weight.data().asscalar() == 5
    net.weight.set_data(mx.nd.full((1, 1), 7))
    job.node.restore(FOLDER / "roll-back-3")  # which lacks this net
    assert net.weight.data().asscalar() == 7


def a_sparse_weight_steps_in_the_trainers_order():
    """Nadam's schedule moves on with each parameter."""
    results = []
    for store, ids in ("dist_sync", [RANK]), (None, range(WORKERS)):
        net = mx.gluon.nn.Sequential()
        net.add(mx.gluon.contrib.nn.SparseEmbedding(2, 1, prefix="z_"))
        net.add(mx.gluon.nn.Dense(1, in_units=1, prefix="a_"))
        net.initialize(mx.init.One())
        trainer = mx.gluon.Trainer(net.collect_params(), "nadam", kvstore=store)
        with mx.autograd.record():
            loss = net(mx.nd.array(ids))
        loss.backward()
        trainer.step(WORKERS)
        results.append([each._reduce().asnumpy().ravel() for each in net.collect_params().values()])
    assert_allclose(*map(np.concatenate, results), atol=1e-6)


def a_sparse_weight_never_starts_from_the_rows_last_pulled():
    table = mx.gluon.contrib.nn.SparseEmbedding(4, 1)
    table.initialize(mx.init.One())
    mx.gluon.Trainer(table.collect_params(), "sgd", kvstore="dist_sync")
    table(mx.nd.array([RANK]))
    table.weight._trainer = None
    mx.gluon.Trainer(table.collect_params(), "sgd", kvstore="dist_sync")
    with pytest.raises(kvlane.UsageError, match="only the rows"):
        table(mx.nd.array([3]))
    table.weight.set_data(mx.nd.full((4, 1), 7).tostype("row_sparse"))
    assert table(mx.nd.array([3])).asscalar() == 7


def sparse_mistakes_are_named():
    store, unordered = mx.kv.create("dist_sync"), mx.kv.create("dist_async")
    out, dense = gradient(0, 0), mx.nd.ones(SHAPE)
    store.init([0, 1], [dense.tostype("row_sparse")] * 2)
    unordered.init(0, dense)
    unordered.set_optimizer(mx.optimizer.Adam())

    def pull(*ids, key=0, into=out):
        store.row_sparse_pull(key, into, row_ids=[mx.nd.array(each) for each in ids])

    beyond = mx.nd.sparse.row_sparse_array(([[1] * WIDTH], [HEIGHT]), SHAPE)
    for message, mistake in {
        "rows 0 to 19, and no row 20": lambda: pull([1, 20]),
        "no row -1": lambda: pull([-1]),
        "no row 0.5": lambda: pull([0.5]),
        "no row nan": lambda: pull([np.nan]),
        "no row 20": lambda: store.push(0, beyond),
        "both 0 and '0'": lambda: store.init("0", dense),
        "key 2 needs an init": lambda: pull([0], key=2),
        "key 'absent' needs an init": lambda: store.pull("absent", out, ignore_sparse=False),
        "a dense out": lambda: pull([0], into=dense),
        "3 outs, but 2 arrays": lambda: pull([0], [1], into=[out] * 3),
        r"has \(2, 3\)": lambda: pull([0], into=dense[:2].tostype("row_sparse")),
        "Init it with a row_sparse value": lambda: unordered.push(0, out),
    }.items():
        with pytest.raises(mx.MXNetError, match=message) as caught:
            mistake()
        assert isinstance(caught.value, kvlane.UsageError)
    with pytest.raises(kvlane.UsageError, match="another isn't"):
        store.push(RANK, out)
    store.set_optimizer(mx.optimizer.AdaGrad())
    with pytest.raises(kvlane.CheckpointError, match="no states of row_sparse parameters"):
        store.load_optimizer_states(Path(__file__).with_name("fixtures") / "unnamed/keys.states")
    assert_array_equal(out.asnumpy(), gradient(0, 0).asnumpy())
    assert_array_equal(pulled(store, 0), 1)

    module = made_module(Run(FOLDER, RANK, "dist_sync"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MXNET_UPDATE_ON_KVSTORE", "0")
        with pytest.raises(kvlane.UsageError, match="leave MXNET_UPDATE_ON_KVSTORE unset"):
            module.init_optimizer("dist_sync")


# ---- Gluon and Module


class Net(mx.gluon.Block):
    def __init__(self, devices):
        super().__init__()
        self.devices = [mx.cpu(i) for i in range(devices)]
        self.table = mx.gluon.contrib.nn.SparseEmbedding(*SHAPE)
        self.dense = mx.gluon.nn.Embedding(*SHAPE, sparse_grad=True)
        self.late = mx.gluon.nn.Dense(1)
        self.late.initialize(mx.init.Constant(0.5), self.devices)
        for seed, layer in enumerate((self.table, self.dense)):
            layer.initialize(mx.init.Constant(noise(seed, shape=SHAPE)), self.devices)

    def forward(self, ids):
        return self.late(self.table(ids) * self.dense(ids)).square().sum()

    def start(self, run, kind, settings):
        self.ranks = run.ranks
        self.trainer = mx.gluon.Trainer(
            self.collect_params(), make(kind, settings), kvstore=run.kvstore
        )
        return self

    def train(self, *steps):
        for step in steps:
            batch = np.concatenate([some_ids(step, rank) for rank in self.ranks])
            with mx.autograd.record():
                parts = mx.gluon.utils.split_and_load(batch, self.devices)
                losses = [self(part) for part in parts]
            mx.autograd.backward(losses)
            self.trainer.step(8)

    def weights(self):
        layers = self.table, self.dense, self.late
        return np.concatenate([each.weight._reduce().asnumpy() for each in layers])


def gluon_stops_and_resumes(run, kind, settings):
    net = Net(devices=2 if run.kvstore else 1).start(run, kind, settings)
    net.train(0, 1, 2)
    if run.is_first:
        net.save_parameters(f"{run.file}.params")
        net.trainer.save_states(f"{run.file}.states")
    net.train(3)  # which the others can't finish before the files are there
    ends = [net.weights()]

    resumed = Net(devices=1)
    resumed.load_parameters(f"{run.file}.params")
    resumed.start(run, kind, settings).trainer.load_states(f"{run.file}.states")
    resumed.train(3)
    assert_allclose(resumed.weights(), ends[0], atol=1e-6)
    resumed.train(4)
    if run.kvstore:  # MXNet's local store would forget the optimizer at these loads.
        net.load_parameters(f"{run.file}.params")
        net.trainer.load_states(f"{run.file}.states")
        net.train(3, 4)
        assert_allclose(net.weights(), resumed.weights(), atol=1e-6)
    return np.concatenate([*ends, resumed.weights()])


def made_module(run):
    ids = mx.sym.Variable("data")
    table = mx.sym.Variable("table_weight", stype="row_sparse")
    sizes = {"input_dim": HEIGHT, "output_dim": WIDTH, "sparse_grad": True}
    rows = mx.sym.Embedding(ids, table, **sizes) * mx.sym.Embedding(ids, name="dense", **sizes)
    module = mx.mod.Module(mx.sym.MakeLoss(rows.square()), label_names=None)
    module.bind([("data", (4 * len(run.ranks),))])
    first = noise(run.ranks[0], shape=SHAPE)
    module.set_params({"table_weight": first.tostype("row_sparse"), "dense_weight": first + 1}, {})
    return module


def fit(module, run, epochs, **options):
    ids = np.concatenate([some_ids(step, rank) for step in range(3) for rank in run.ranks])
    module.update_metric = lambda *_, **__: None  # which would need labels
    module.fit(
        mx.io.NDArrayIter(ids.astype("float32"), batch_size=4 * len(run.ranks)),
        kvstore=run.kvstore,
        num_epoch=epochs,
        sparse_row_id_fn=run.kvstore and (lambda batch: {"table_weight": batch.data[0]}),
        **options,
    )
    return np.concatenate([each.asnumpy() for _, each in sorted(module.get_params()[0].items())])


def module_stops_and_resumes(run, kind, settings):
    module = made_module(run)
    fit(module, run, 2, optimizer=make(kind, {**settings, "rescale_grad": 1 / 8}))
    if run.is_first:
        module.save_checkpoint(run.file, 2, save_optimizer_states=True)
    end = fit(module, run, 1)

    resumed = mx.mod.Module.load(run.file, 2, load_optimizer_states=True, label_names=None)
    resumed.bind(module.data_shapes)
    optimizer = make(kind, {**settings, "rescale_grad": 1 / 8, "begin_num_update": 6})
    assert_allclose(fit(resumed, run, 1, optimizer=optimizer), end, atol=1e-6)
    return end


def sparse_scripts_end_as_without_a_store():
    chosen = (each for each in OPTIMIZERS if each[0] in ("adam", "ftrl", "rmsprop"))
    scripts = gluon_stops_and_resumes, module_stops_and_resumes
    for number, (script, (kind, settings)) in enumerate(itertools.product(scripts, chosen)):
        folder = FOLDER / f"sparse-{number}"
        folder.mkdir(exist_ok=True)
        ours = script(Run(folder, RANK, "dist_sync"), kind, settings)
        expected = script(Run(folder, RANK), kind, settings)
        assert np.isfinite(expected).all()
        assert_allclose(ours, expected, 1e-4, 1e-5, err_msg=f"{script.__name__} {kind}")


def a_first_batch_may_skip_a_table():
    """A pull starts the Trainer, so the workers start it with different layers still deferred."""

    def train(kvstore, ranks):
        tables = [mx.gluon.contrib.nn.SparseEmbedding(*SHAPE) for _ in range(2)]
        net = mx.gluon.nn.Sequential()
        net.add(*tables, *(mx.gluon.nn.Dense(WIDTH) for _ in tables))
        net.initialize(mx.init.Constant(0.5))
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", kvstore=kvstore)
        for step in range(2):
            losses = []
            with mx.autograd.record():
                for rank in ranks:
                    ids, value = mx.nd.array(some_ids(step)), mx.nd.ones((4, WIDTH))
                    for table, dense in zip(tables, net[2:]):
                        value = dense(value * table(ids) if step or rank == 0 else value)
                    losses.append(value.sum())
                loss = mx.nd.add_n(*losses)
            loss.backward()
            trainer.step(8, ignore_stale_grad=True)
        return np.concatenate([layer.weight._reduce().asnumpy() for layer in net])

    assert_allclose(train("dist_sync", [RANK]), train(None, range(WORKERS)), atol=1e-6)


def a_float16_table_rolls_back_with_its_master_copy():
    weight = mx.gluon.Parameter("half", "write", SHAPE, "float16", stype="row_sparse")
    weight.initialize(mx.init.One(), default_init=mx.init.One())
    settings = {"learning_rate": 1.6e-4, "multi_precision": True}
    trainer = mx.gluon.Trainer([weight], "sgd", settings, kvstore="dist_sync")

    def train(count):
        for _ in range(count):
            rows = weight.row_sparse_data(EVERY_ROW)
            weight.grad()[:], rows._fresh_grad = 1, True
            trainer.step(1)
            yield weight.row_sparse_data(EVERY_ROW).copy()

    (saved,) = train(1)
    trainer.save_states(states := FOLDER / f"half-{RANK}")
    expected = [each.asnumpy() for each in train(4)]
    weight.set_data(saved)
    trainer.load_states(states)
    assert_array_equal([each.asnumpy() for each in train(4)], expected)


def an_edit_of_a_sparse_weight_waits_for_the_step():
    """Were it written at once, the slower worker would halve what the faster one had halved."""
    for kind in "sgd", "rmsprop":
        net = Net(devices=1).start(Run(FOLDER, RANK, "dist_sync"), kind, {"learning_rate": 0})
        weight, expected = net.table.weight, noise(0, shape=SHAPE).asnumpy()
        net.train(0)
        for turn in range(WORKERS):
            if turn == RANK:
                weight.set_data(weight.row_sparse_data(EVERY_ROW) / 2)
            job._barrier()
        for step in 1, 2:
            assert_array_equal(net.weights()[:HEIGHT], expected / 2)
            net.train(step)

        if RANK == 1:
            weight.initialize(mx.init.Zero(), force_reinit=True)
        net.train(3)
        assert_array_equal(net.weights()[:HEIGHT], 0)
        weight.set_data(mx.nd.full(SHAPE, 1 + RANK))
        with pytest.raises(kvlane.UsageError, match=r'"table\.weight" to different values'):
            net.train(4)

        module = made_module(run := Run(FOLDER, RANK, "dist_sync"))
        fit(module, run, 1, optimizer=kind, optimizer_params={"learning_rate": 0})
        for fill, allow_missing in (2, False), (3, True):
            edited = {**module.get_params()[0], "table_weight": mx.nd.full(SHAPE, fill)}
            if RANK == 0:
                module.set_params(edited, {}, allow_missing)
            assert_array_equal(fit(module, run, 1)[HEIGHT:], fill)


def sparse_states_pass_to_mxnet_and_back():
    for kind, settings in OPTIMIZERS:
        pair = Pair("row_sparse")
        pair.use(kind, settings)
        pair.train([0, 3])
        ours, its = (FOLDER / f"sparse-{whose}-{RANK}" for whose in ("ours", "its"))
        pair.store.save_optimizer_states(ours, dump_optimizer=True)
        its.write_bytes(pair.updater.get_states(dump_optimizer=True))
        pair.train([4])
        pair.store.load_optimizer_states(its)
        pair.updater.set_states(ours.read_bytes())
        pair.train([5, 6], note=f"{kind} {settings}")


def async_sparse_module_keeps_the_others_steps():
    """At the end of an epoch, fit reads the weights and writes them back."""
    run = Run(FOLDER, RANK, "dist_async")
    module = made_module(run)
    module.init_optimizer("dist_async", "sgd", {"learning_rate": 0.1})
    before = fit(module, run, 1) if RANK == 0 else None
    job._barrier()
    if RANK == 1:
        np.save(FOLDER / "async.npy", fit(module, run, 1))
    job._barrier()
    if RANK == 0:
        trained = np.load(FOLDER / "async.npy")
        assert not np.array_equal(trained[HEIGHT:], before[HEIGHT:])
        module._optimizer.lr = 0
        assert_array_equal(fit(module, run, 1)[HEIGHT:], trained[HEIGHT:])
    job._barrier()
