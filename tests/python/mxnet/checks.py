"""The workers' side of the tests. Usage: checks.py FOLDER CHECK...

Importing MXNet is slow, so one job of two workers runs many checks. Each leaves a file in FOLDER,
which is empty if it passed.
"""

import copy
import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import kvlane.mxnet

# isort: split
import contract
import mxnet as mx
import numpy as np
import pytest
import scripts
import sparse_checks
from fixtures.make import CASES
from numpy.testing import assert_allclose, assert_array_equal

FOLDER = Path(sys.argv[1])
FIXTURES = Path(__file__).with_name("fixtures")
job = mx.kv.create("dist_sync")
RANK, WORKERS = job.rank, job.num_workers
SIZE = 50
STEPS = 8


def noise(*seed, dtype="float32"):
    return mx.nd.array(np.random.default_rng(seed).normal(size=SIZE), dtype=dtype)


def parameters(rank, dtype="float32"):
    made = [
        mx.gluon.Parameter("plain", shape=SIZE, dtype=dtype),
        mx.gluon.Parameter("scaled", shape=SIZE, dtype=dtype, lr_mult=0.25, wd_mult=4),
        mx.gluon.Parameter("frozen", shape=SIZE, dtype=dtype, grad_req="null"),
    ]
    for index, parameter in enumerate(made):
        parameter.initialize(mx.init.Constant(noise(rank, index, dtype=dtype)))
    return made


def step(trainer, made, number, ranks):
    """One step on the sum of these workers' gradients."""
    for index, parameter in enumerate(made[:2]):
        gradient = sum(noise(rank, index, number, dtype=parameter.dtype) for rank in ranks)
        with mx.autograd.record():
            loss = parameter.data() * gradient
        loss.backward()
    trainer.step(4)


def weights(made):
    return np.stack([parameter.data().asnumpy() for parameter in made])


class Twins:
    """A model on the servers, and one that plain MXNet trains on all the workers' gradients."""

    def __init__(self, optimizer, settings, dtype="float32", kvstore="dist_sync"):
        self.shared, self.local = parameters(RANK, dtype), parameters(0, dtype)
        self.trainer = mx.gluon.Trainer(self.shared, optimizer, settings(), kvstore=kvstore)
        self.reference = mx.gluon.Trainer(self.local, optimizer, settings(), kvstore=None)

    def train(self, numbers):
        for number in numbers:
            step(self.trainer, self.shared, number, [RANK])
            step(self.reference, self.local, number, range(WORKERS))

    def compare(self, tolerance=1e-5):
        assert_allclose(weights(self.shared), weights(self.local), rtol=tolerance, atol=tolerance)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never came"
        time.sleep(0.01)


# ---- Saved states


def scheduled():
    schedule = mx.lr_scheduler.FactorScheduler(step=3, factor=0.5, base_lr=0.1)
    return {"learning_rate": 0.1, "lr_scheduler": schedule}


def save_and_roll_back():
    twins = Twins("adam", scheduled)
    twins.train(range(4))
    twins.trainer.save_states(FOLDER / "states")
    twins.reference.save_states(FOLDER / f"reference-{RANK}")
    mx.nd.save(str(FOLDER / f"weights-{RANK}"), [p.data() for p in twins.shared])
    twins.train(range(4, STEPS))
    np.save(FOLDER / f"uninterrupted-{RANK}", weights(twins.shared))

    with pytest.raises(kvlane.NoCheckpointError, match="nowhere"):
        twins.trainer.load_states(FOLDER / "nowhere")
    # As in MXNet, the states and the schedule go back, and the weights don't.
    twins.trainer.load_states(FOLDER / "states")
    twins.reference.load_states(FOLDER / f"reference-{RANK}")
    twins.train(range(STEPS, 2 * STEPS))
    twins.compare()


def resume_in_a_new_job():
    made = parameters(RANK)
    for parameter, saved in zip(made, mx.nd.load(str(FOLDER / f"weights-{RANK}"))):
        parameter.set_data(saved)
    store = mx.kv.create("dist_sync")
    trainer = mx.gluon.Trainer(made, "adam", scheduled(), kvstore=store)
    trainer.load_states(FOLDER / "states")
    for number in range(4, STEPS):
        step(trainer, made, number, [RANK])
    assert_array_equal(weights(made), np.load(FOLDER / f"uninterrupted-{RANK}.npy"))

    store.set_optimizer(mx.optimizer.SGD())
    with pytest.raises(kvlane.CheckpointError, match="holds the state of adam, not of sgd"):
        store.load_optimizer_states(FOLDER / "states")
    store.node.save(FOLDER / "foreign", b"[1]")
    with pytest.raises(kvlane.CheckpointError, match="foreign wasn't saved by"):
        store.load_optimizer_states(FOLDER / "foreign")


def linear_module():
    net = mx.sym.FullyConnected(mx.sym.Variable("data"), num_hidden=3, name="dense")
    return mx.mod.Module(mx.sym.SoftmaxOutput(net, name="softmax"))


def rows():
    return mx.io.NDArrayIter(noise(RANK).reshape(10, 5), mx.nd.arange(10) % 3, batch_size=5)


def module_states():
    mx.random.seed(RANK)
    module, store = linear_module(), mx.kv.create("dist_sync")
    module.fit(rows(), kvstore=store, optimizer="adam", num_epoch=1)
    module.save_optimizer_states(FOLDER / "module")
    saved = {name: value.copy() for name, value in module.get_params()[0].items()}
    module.fit(rows(), num_epoch=1)

    resumed = linear_module()
    resumed.bind(rows().provide_data, rows().provide_label)
    resumed.set_params(saved, {})
    resumed.init_optimizer(store, "adam", {"learning_rate": 0.01, "begin_num_update": 2})
    resumed.load_optimizer_states(FOLDER / "module")
    resumed.fit(rows(), num_epoch=1)
    for name, value in module.get_params()[0].items():
        assert_array_equal(resumed.get_params()[0][name].asnumpy(), value.asnumpy())


def fixtures_resume():
    """On more workers than wrote them. The first store reads in place."""
    for release in FIXTURES / "unnamed", FIXTURES / "named-1":
        for case, make in CASES.items():
            # A file of MXNet's own has nothing to tell its parameters apart by.
            nameless = (release.name, case) == ("unnamed", "on_workers")
            for order in ("ab",) if nameless else ("ab", "ba"):
                model = make(share=1 / WORKERS, order=order)
                model.set(mx.nd.load(f"{release}/{case}.params"))
                model.load(f"{release}/{case}.states")
                for number in range(3, 6):
                    model.step(number)
                for name, end in mx.nd.load(f"{release}/{case}.final").items():
                    got = model.get()[name].asnumpy()
                    assert_allclose(got, end.asnumpy(), 1e-6, err_msg=f"{release} {case} {order}")
                del model
                gc.collect()


def a_folder_is_saved_over_and_kept():
    folder = FOLDER / f"old-{RANK}"
    shutil.copytree(FIXTURES / "unnamed/trainer.states", folder)
    model = CASES["trainer"]()
    model.step(0)
    model.save(folder)
    model.step(1)
    model.load(folder)
    assert model.trainer.optimizer.num_update == 1
    assert (folder / "checkpoint-000001/manifest.json").exists()


def mxnet_reads_our_states_and_we_read_its():
    halves = ((name, "float16") for name in ("adam", "sgd", "adagrad", "nag", "ftrl", "rmsprop"))
    for name, dtype in ("adam", "float32"), ("ftrl", "float32"), ("rmsprop", "float32"), *halves:
        own = {"momentum": 0.9} if name in ("sgd", "nag") else {}
        twins = Twins(name, {"learning_rate": 0.1, "multi_precision": True, **own}.copy, dtype)
        twins.train(range(3))
        ours, its = (FOLDER / f"{whose}-{RANK}" for whose in ("ours", "its"))
        twins.trainer.save_states(ours)
        twins.reference.save_states(its)
        twins.trainer.load_states(its)
        twins.reference.load_states(ours)
        twins.train(range(3, 6))
        twins.compare(1e-5 if dtype == "float32" else 1e-2)


def a_schedule_that_pickle_refuses():
    class Local(mx.lr_scheduler.FactorScheduler):
        pass

    twins = Twins("sgd", lambda: {"lr_scheduler": Local(1, 0.5, base_lr=1)})
    twins.train(range(2))
    twins.trainer.save_states(FOLDER / "local")
    twins.train(range(2))
    twins.trainer.load_states(FOLDER / "local")
    assert twins.trainer.learning_rate == 0.5


def wrong_states_are_refused_and_change_nothing():
    def saved(name, optimizer, **shapes):
        made = [mx.gluon.Parameter(each, shape=shape) for each, shape in shapes.items()]
        for each in made:
            each.initialize()
        mx.gluon.Trainer(made, optimizer, kvstore="dist_sync").save_states(FOLDER / name)

    same = {"plain": SIZE, "scaled": SIZE, "frozen": SIZE}
    saved("kind", "adagrad", **same)
    saved("shape", "adam", **{**same, "plain": (SIZE, 1)})
    saved("name", "adam", plain=SIZE, other=SIZE, frozen=SIZE)
    saved("one-0", "adam", **same)
    (FOLDER / f"cut-{RANK}").write_bytes((FOLDER / "one-0").read_bytes()[:-9])
    twins = Twins("adam", dict)
    twins.train(range(2))
    for name, message in {
        "kind": "holds the state of adagrad, not of adam",
        "shape": r'"plain" of shape \(50, 1\)',
        "name": '"scaled".*"other"',
        f"cut-{RANK}": "can't read",
        f"one-{RANK}": "no states at .*one-1",
    }.items():
        with pytest.raises(kvlane.CheckpointError, match=message):
            twins.trainer.load_states(FOLDER / name)
    with pytest.raises(kvlane.CheckpointError, match="can't write"):
        twins.trainer.save_states(FOLDER / "kind" / "below")
    twins.train(range(2, 4))
    twins.compare()


# ---- One script, with a store and without


def scripts_end_as_without_a_store():
    for script in scripts.SCRIPTS:
        for on_servers in True, False:
            folder = FOLDER / f"{script.__name__}-{on_servers}"
            folder.mkdir(exist_ok=True)
            with pytest.MonkeyPatch.context() as patch:
                patch.setenv("MXNET_UPDATE_ON_KVSTORE", str(int(on_servers)))
                ours = script(scripts.Run(folder, RANK, mx.kv.create("dist_sync")))
            expected = script(scripts.Run(folder, RANK))
            assert np.isfinite(expected).all()
            assert_allclose(ours, expected, rtol=1e-4, atol=1e-5, err_msg=folder.name)


def one_workers_edit_holds_for_all():
    for kvstore in "dist_sync", "dist_async":
        made = parameters(RANK)
        trainer = mx.gluon.Trainer(made, "sgd", {"learning_rate": 0}, kvstore)
        step(trainer, made, 0, [RANK])
        made[RANK].data()[:] = 5 + RANK
        for number in 1, 2:
            step(trainer, made, number, [RANK])
            weights(made)
            job._barrier()
        assert_array_equal(weights(made)[:2], [[5] * SIZE, [6] * SIZE])


def one_workers_edit_holds_with_the_optimizer_on_the_workers():
    made = parameters(RANK)
    trainer = mx.gluon.Trainer(made, "nag", {"learning_rate": 0}, "dist_sync", None, False)
    step(trainer, made, 0, [RANK])
    made[RANK].set_data(mx.nd.full(SIZE, 5 + RANK))
    step(trainer, made, 1, [RANK])
    assert_array_equal(weights(made)[:2], [[5] * SIZE, [6] * SIZE])

    trainer.save_states(FOLDER / f"own-{RANK}")
    if RANK == 0:
        trainer.load_states(FOLDER / "own-0")
    with pytest.raises(kvlane.UsageError, match="step and load the same"):
        step(trainer, made, 2, [RANK])
    if RANK == 1:
        trainer.load_states(FOLDER / "own-1")
    step(trainer, made, 2, [RANK])

    made[0].data()[:] = RANK
    with pytest.raises(kvlane.UsageError, match='changed the parameter "plain" to different'):
        step(trainer, made, 3, [RANK])


def edits_that_cant_hold_are_refused():
    twins = Twins("adam", dict)
    twins.train([0])
    before = twins.shared[1].data().copy()
    twins.shared[1].data()[:] = RANK
    with pytest.raises(kvlane.UsageError, match='changed the parameter "scaled" to different'):
        step(twins.trainer, twins.shared, 1, [RANK])
    twins.shared[1].set_data(before)
    with pytest.raises(kvlane.UsageError, match="states are in its store"):
        twins.trainer._updaters[0].states.clear()
    with pytest.raises(kvlane.UsageError, match="states are in its store"):
        twins.trainer._updaters[0].states = {}
    with pytest.raises(kvlane.UsageError, match="copy of a Trainer"):
        copy.deepcopy(twins.trainer).step(1)
    with pytest.raises(kvlane.UsageError, match="another isn't"):
        if RANK == 0:
            twins.trainer.load_states(FOLDER / "states")
        else:
            step(twins.trainer, twins.shared, 1, [RANK])
    twins.train([1, 2])
    twins.compare()


def parameters_that_could_be_confused_are_refused():
    def start(*described):
        made = [mx.gluon.Parameter(name, shape=shape) for name, shape in described]
        for each in made:
            each.initialize(mx.init.Constant(RANK))
        mx.gluon.Trainer(made, "sgd", kvstore="dist_sync").step(1, ignore_stale_grad=True)
        return made

    for message, described in {
        r'"w" of shape \(3, 2\)': [("w", (3, 2) if RANK else (2, 3))],
        '"b".*lacks': [("a", 1), ("b", 1)][: 1 + RANK],
        'two parameters are "a"': [("a", 1), ("a", 1)],
        '"dense2_w".*"dense0_w"': [(f"dense{RANK + i}_w", 1) for i in range(2)],
    }.items():
        with pytest.raises(kvlane.UsageError, match=message):
            start(*described)
    # Where only MXNet's numbers differ, the shapes can settle it.
    made = start(*((f"dense{RANK + i}_w", 1 + i) for i in range(2)))
    assert not any(each.data().asnumpy().any() for each in made)

    twins = [mx.gluon.nn.Dense(1, in_units=1, prefix=f"twin{i}_") for i in range(2)]
    for net in twins:
        net.initialize()
    trainers = [mx.gluon.Trainer(net.collect_params(), "sgd", None, "dist_sync") for net in twins]
    with pytest.raises(kvlane.UsageError, match="start their Trainers in the same order"):
        trainers[RANK].step(1, ignore_stale_grad=True)


def workers_in_different_buckets():
    def symbol(bucket):
        data = mx.sym.Variable("data")
        terms = [mx.sym.Variable(name, shape=(1, 1)) * data for name in bucket]
        return mx.sym.MakeLoss(mx.sym.add_n(*terms)), ["data"], None

    module, shapes = mx.mod.BucketingModule(symbol, "abc"), [("data", (1, 1))]
    module.bind(shapes)
    module.set_params({name: mx.nd.zeros((1, 1)) for name in "abc"}, {})
    module.init_optimizer("dist_sync", "sgd", {"learning_rate": 1, "rescale_grad": 1})
    for bucket in ("ab", "b")[RANK], ("c", "ba")[RANK], "a":
        module.forward_backward(
            mx.io.DataBatch([mx.nd.ones((1, 1))], bucket_key=bucket, provide_data=shapes)
        )
        module.update()
    module.switch_bucket("abc", shapes)
    assert [module.get_params()[0][name].asscalar() for name in "abc"] == [-4, -3, -1]


def clipping_with_a_layer_that_some_skip():
    def train(run):
        run.start("sgd", scripts.MOMENTUM)
        for number in range(6):
            run.backward(number, skips=lambda rank, number=number: rank < number % 3)
            run.trainer.allreduce_grads()
            mx.gluon.utils.clip_global_norm([each.grad() for each in run.net.by_path()], 1)
            run.trainer.update(1, ignore_stale_grad=True)
        return run.weights()

    ours = train(scripts.Run(FOLDER, RANK, "dist_sync", update_on_kvstore=False))
    assert_allclose(ours, train(scripts.Run(FOLDER, RANK)), atol=1e-5)


def keys_go_with_their_trainer():
    made = parameters(RANK)
    keys = []
    for number in range(3):
        gc.collect()
        trainer = mx.gluon.Trainer(made, "sgd", kvstore="dist_sync")
        step(trainer, made, number, [RANK])
        keys.append(trainer._kvstore._slots[0].key)
    with pytest.raises(kvlane.UsageError, match="undeclared"):
        keys[0].pull()
    assert_array_equal(weights(made)[0], keys[2].pull())


# ---- Optimizers


def optimizers_match_mxnets():
    common = {"learning_rate": 0.1, "wd": 0.05, "rescale_grad": 2, "clip_gradient": 0.6}
    for name, own in (
        ("sgd", {}),
        ("sgd", {"momentum": 0.9}),
        ("adam", {"beta1": 0.8, "beta2": 0.9, "epsilon": 0.01}),
        ("adam", {"beta1": 0}),
        ("adagrad", {"eps": 0.1}),
        ("ftrl", {"lamda1": 0.3, "beta": 0.5}),
    ):
        twins = Twins(name, {**common, **own}.copy)
        twins.train(range(STEPS))
        twins.compare()
        assert twins.trainer._kvstore._slots[0].key.steps() == STEPS


def async_nag_runs_on_the_servers():
    """Worker 0 alone steps, so the result is known. With wd, MXNet's kernel has its own formula."""
    for stype, own in (
        ("default", {"momentum": 0.9}),
        ("row_sparse", {"momentum": 0.9}),
        (
            "row_sparse",
            {"wd": 0.1},
        ),
    ):
        pair = sparse_checks.Pair(stype, "dist_async")
        pair.use("nag", own)
        if RANK == 0:
            pair.train(range(4))
        job._barrier()


def learning_rates_arrive():
    twins = Twins("sgd", {"learning_rate": 0.1, "momentum": 0.9}.copy)
    for number, rate in enumerate((0.1, 0.5, 0.5, 0, 0.01)):
        for trainer, made in (twins.trainer, twins.shared), (twins.reference, twins.local):
            trainer.set_learning_rate(rate)
            made[1].lr_mult = number
        twins.train([number])
    twins.compare()

    def cosine():
        return {"lr_scheduler": mx.lr_scheduler.CosineScheduler(STEPS, 0.5, warmup_steps=3)}

    twins = Twins("sgd", cosine)
    twins.train(range(STEPS))
    twins.compare()


def multi_precision_keeps_small_steps():
    store = mx.kv.create("dist_sync")
    weight = mx.nd.ones(SIZE, dtype="float16")
    store.init("weight", weight)
    store.set_optimizer(mx.optimizer.SGD(learning_rate=2**-14, multi_precision=True))
    for _ in range(32):  # each alone would be rounded away
        store.pushpull("weight", mx.nd.ones_like(weight), weight)
    assert_array_equal(weight.asnumpy(), 1 - 32 * WORKERS * 2**-14)

    settings = {"learning_rate": 0.1, "momentum": 0.9, "multi_precision": True}
    twins = Twins("sgd", settings.copy, dtype="float16")
    twins.train(range(STEPS))
    twins.compare(tolerance=2e-3)


def a_new_optimizer_starts_afresh():
    store, value = mx.kv.create("dist_sync"), mx.nd.zeros(1)
    store.init(0, value)
    first, second = (mx.optimizer.SGD(learning_rate=1, momentum=0.5) for _ in range(2))
    for optimizer, expected in (first, -1), (first, -2.5), (second, -3.5):
        store.set_optimizer(optimizer)
        store.pushpull(0, mx.nd.ones(1) / WORKERS, value)
        assert value.asscalar() == expected


class Doubled(mx.optimizer.SGD):
    def update_multi_precision(self, index, weight, grad, state):
        super().update_multi_precision(index, weight, [each * 2 for each in grad], state)


def other_optimizers_run_on_the_workers():
    names = set(mx.optimizer.Optimizer.opt_registry) - {"sgld", "groupadagrad"}
    assert {"rmsprop", "lamb", "test"} < names
    for name in sorted(names):
        twins = Twins(name, {"learning_rate": 0.1, "wd": 0.01}.copy)
        twins.train(range(3))
        twins.compare()

    shared, local = parameters(RANK), parameters(0)
    trainer = mx.gluon.Trainer(shared, Doubled(momentum=0.9), kvstore="dist_sync")
    reference = mx.gluon.Trainer(local, Doubled(momentum=0.9), kvstore=None)
    for number in range(4):
        step(trainer, shared, number, [RANK])
        step(reference, local, number, range(WORKERS))
        for each in local, shared if RANK == 1 else []:
            for parameter in each[:1]:
                parameter.data()[number] = 7
    step(trainer, shared, 4, [RANK])
    step(reference, local, 4, range(WORKERS))
    assert_allclose(weights(shared), weights(local), atol=1e-5)

    with pytest.raises(kvlane.UsageError, match=r"not Doubled\. With 'dist_sync'"):
        mx.kv.create("dist_async").set_optimizer(Doubled())


def modules_that_update_themselves_stay_together():
    mx.random.seed(RANK)
    module = linear_module()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MXNET_UPDATE_ON_KVSTORE", "0")
        module.fit(rows(), kvstore="dist_device_sync", optimizer="rmsprop", num_epoch=2)
    if RANK == 1:
        module.init_params(mx.init.Constant(5), force_init=True)
    module.fit(rows(), num_epoch=1)
    mine = module.get_params()[0]["dense_weight"]
    firsts = mx.nd.empty(mine.shape)
    mx.kv.create("dist_sync").broadcast(0, mine, firsts)
    assert_array_equal(mine.asnumpy(), firsts.asnumpy())
    assert_allclose(mine.asnumpy(), 5, atol=0.5)


# ---- The store itself


def lists_of_keys_and_devices():
    store, devices = mx.kv.create("dist_sync"), [mx.cpu(i) for i in range(3)]
    for dtype in "float32", "float64", "int32":
        keys = [f"{dtype}-a", f"{dtype}-b"]

        def filled(number, dtype=dtype):
            return [mx.nd.full((2, 3), number, device, dtype) for device in devices]

        outs = [filled(0), filled(0)]
        store.broadcast(keys, [filled(RANK + 1)[0], filled(RANK + 5)[0]], outs)
        assert_array_equal([[out.asnumpy()[1, 2] for out in o] for o in outs], [[1] * 3, [5] * 3])

        store.push(keys, [filled(RANK + 1), filled(10)])
        store.pull(keys[::-1], outs)
        assert_array_equal([[out.asnumpy()[1, 2] for out in o] for o in outs], [[60] * 3, [9] * 3])

        store.pushpull(keys[0], outs[1])
        assert_array_equal([out.asnumpy() for out in outs[1]], 54)


def numpy_arrays():
    with mx.util.np_shape(), mx.util.np_array():
        net = mx.gluon.nn.Dense(1, use_bias=False)
        net.initialize(mx.init.Constant(RANK + 1))
        trainer = mx.gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 1}, "dist_sync")
        with mx.autograd.record():
            loss = net(mx.np.ones((1, 2)))
        loss.backward()
        trainer.step(1)
        assert_array_equal(net.weight.data().asnumpy(), [[1 - WORKERS] * 2])


def requests_are_in_flight_together():
    """Worker 1 pushes nothing until worker 0 has issued everything, and takes the other order."""
    store, keys = mx.kv.create("dist_sync"), list(range(20))
    values = [mx.nd.full(1000, key) for key in keys]
    store.init(keys, values)
    if RANK == 1:
        wait_for(FOLDER / "issued")
    for key in keys[::-1] if RANK else keys:
        store.pushpull(key, values[key], priority=-key)
        values[key] += 1
        store.pushpull(key, values[key], priority=-key)
    (FOLDER / "issued").touch()
    for key in keys:
        assert_array_equal(values[key].asnumpy(), (key * WORKERS + 1) * WORKERS)


def the_contract_of_mxnets_store_holds():
    for case in contract.CASES.values():
        case(mx.kv.create("dist_sync"))


def the_store_is_one_of_mxnets():
    assert isinstance(job, mx.kv.KVStore)
    inherited = {name for name in vars(mx.kv.KVStore) if name not in vars(type(job))}
    assert not inherited, "these would use a handle that the store lacks"

    store, value = mx.kv.create("dist_sync"), mx.nd.ones(2)
    store.init("key", value)
    store._set_updater(lambda key, total, stored: stored.__iadd__(total * len(key)))
    store.pushpull("key", value)
    assert_array_equal(value.asnumpy(), 1 + 3 * WORKERS)


def ctrl_c_ends_a_wait():
    """Worker 1 joins the round only when all of worker 0's waits for it have been interrupted."""

    def interrupt_the_wait():
        # Anywhere else, Python would see the signal with no help.
        frames = sys._current_frames
        while frames()[main].f_code.co_name != "interruptible":
            time.sleep(0.001)
        signal.pthread_kill(main, signal.SIGINT)

    store, value = mx.kv.create("dist_sync"), mx.nd.ones(3)
    store.init(0, value)
    if RANK == 1:
        wait_for(FOLDER / "interrupted")
    store.pushpull(0, value)
    main, before = threading.get_ident(), signal.signal(signal.SIGINT, signal.default_int_handler)
    waits = (
        lambda: (value + 1).asnumpy(),
        value.wait_to_read,
        mx.nd.waitall,
        lambda: mx.nd.save(str(FOLDER / "never"), [value]),
    )
    for wait in waits if RANK == 0 else ():
        sender = threading.Thread(target=interrupt_the_wait, daemon=True)
        sender.start()
        with pytest.raises(KeyboardInterrupt):
            wait()
        sender.join()
    signal.signal(signal.SIGINT, before)
    (FOLDER / "interrupted").touch()
    assert_array_equal(value.asnumpy(), WORKERS)


def forking_with_requests_pending():
    store, value = mx.kv.create("dist_sync"), mx.nd.ones(1 << 20)
    store.init(0, value)
    for _ in range(5):
        store.pushpull(0, value)
        child = os.fork()
        if child == 0:
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    store.pushpull(0, value)
    subprocess.run(["true"], user=os.getuid(), check=True)
    assert not kvlane.mxnet._engine._scheduled and not kvlane.mxnet._engine._starting
    store.pushpull(0, value)
    loader = mx.gluon.data.DataLoader(np.arange(8), batch_size=4, num_workers=1)
    assert [batch.sum().asscalar() for batch in loader] == [6, 22]
    assert_array_equal(value.asnumpy(), WORKERS**7)


def two_bit_compression():
    made, threshold = parameters(RANK), 0.75
    compression = {"type": "2bit", "threshold": threshold}
    trainer = mx.gluon.Trainer(made, "sgd", {"learning_rate": 4}, "dist_sync", compression)
    expected, residuals = noise(0, 0).asnumpy(), np.zeros((WORKERS, SIZE), np.float32)
    for number in range(STEPS):
        step(trainer, made, number, [RANK])
        residuals += [noise(rank, 0, number).asnumpy() for rank in range(WORKERS)]
        sent = np.sign(residuals) * threshold * (abs(residuals) >= threshold)
        residuals -= sent
        expected -= sent.sum(axis=0)
    assert_allclose(weights(made)[0], expected, atol=1e-5)


def bf16_compression():
    store, value = mx.kv.create("dist_sync"), mx.nd.full(SIZE, 1.5 + 2**-10)
    store.set_gradient_compression({"type": "bf16"})
    store.broadcast(0, value, value)
    assert_array_equal(value.asnumpy(), 1.5 + 2**-10)
    store.pushpull(0, value)
    assert_array_equal(value.asnumpy(), 1.5 * WORKERS)


def async_workers_dont_wait():
    """Worker 1 starts only when worker 0 is done, and goes on from its weights."""
    made, local = parameters(RANK), parameters(0)
    store = mx.kv.create("dist_async")
    trainer = mx.gluon.Trainer(made, "sgd", {"momentum": 0.9}, kvstore=store)
    reference = mx.gluon.Trainer(local, "sgd", {"momentum": 0.9}, kvstore=None)
    trainer.optimizer.rescale_grad = 1 / 4
    trainer._init_kvstore()
    trainer._init_params()
    assert_array_equal(weights(made), weights(local))
    store._barrier()
    for turn in range(WORKERS):
        for number in range(STEPS):
            for each in trainer, reference:
                each.set_learning_rate(0.1 / (1 + number))
            step(reference, local, number, [turn])
            if turn == RANK:
                step(trainer, made, number, [RANK])
        if turn == RANK:
            assert_allclose(weights(made), weights(local), atol=1e-5)
        store._barrier()


def async_module_learns():
    module = linear_module()
    settings = {"learning_rate": 0.5}
    data = mx.io.NDArrayIter(mx.nd.eye(6, 6), mx.nd.arange(6) % 3, batch_size=3)
    module.fit(data, kvstore="dist_async", optimizer_params=settings, num_epoch=10)
    assert module.score(data, "acc") == [("accuracy", 1)]


def no_worker_trains_alone():
    alone = pytest.raises(kvlane.UsageError, match=r"2 workers would train alone.*'dist_sync'")
    for options in {}, *({"kvstore": s} for s in ("local", "kvlane", mx.kv.create("local"))):
        made = parameters(RANK)
        with alone:
            step(mx.gluon.Trainer(made, "sgd", **options), made, 0, [RANK])
    with alone:
        linear_module().fit(rows(), num_epoch=1)
    twins = Twins("sgd", dict, kvstore="DIST_SYNC")
    twins.train(range(2))
    twins.compare()


def mistakes_are_named():
    store, unordered, value = mx.kv.create("dist_sync"), mx.kv.create("dist_async"), mx.nd.ones(3)
    store.init(0, value)
    unordered.init(0, value)
    for message, mistake in {
        "key 1 needs an init": lambda: store.push([0, 1], [value, value]),
        r"shape \(3,\).*has \(4,\)": lambda: store.push(0, mx.nd.ones(4)),
        "float32.*float64": lambda: store.pull(0, value.astype("float64")),
        "list of 2 keys": lambda: store.push([0, 0], [value]),
        "csr array": lambda: store.init(1, mx.nd.zeros((2, 2), stype="csr")),
        "no commands": lambda: store._send_command_to_servers(0, ""),
        "before the first key": lambda: store.set_gradient_compression({"type": "2bit"}),
        "takes a 'type'": lambda: job.set_gradient_compression({"type": "1bit"}),
        "above 0": lambda: job.set_gradient_compression({"type": "2bit", "threshold": 0}),
        "needs the optimizer": lambda: unordered.push(0, value),
        "no states to save": lambda: store.save_optimizer_states(FOLDER / "none"),
        "must be one of": lambda: kvlane.mxnet.KVStore("local"),
    }.items():
        with pytest.raises(kvlane.UsageError, match=message):
            mistake()
    with pytest.raises(TypeError, match="needs an NDArray, not NoneType"):
        store.pull(0)
    store.pushpull(0, value)
    assert_array_equal(value.asnumpy(), WORKERS)


# ---- Failures. Each is the last of its job.


def workers_that_disagree_fail():
    made = parameters(RANK)
    trainer = mx.gluon.Trainer(made, "sgd", {"learning_rate": 1 + RANK}, kvstore="dist_sync")
    with pytest.raises((mx.MXNetError, kvlane.UsageError), match="learning_rate"):
        step(trainer, made, 0, [RANK])
        weights(made)
    with pytest.raises(kvlane.UsageError, match="learning_rate"):
        job.init(0, mx.nd.ones(1))


def a_lost_worker_fails_what_reads_the_weights():
    store, value = mx.kv.create("dist_sync"), mx.nd.ones(3)
    store.init(0, value)
    if RANK == 1:
        wait_for(FOLDER / "pending")
        job.node.abort("out of data")
        return
    store.pushpull(0, value)
    result = value + 1
    (FOLDER / "pending").touch()
    with pytest.raises(mx.MXNetError, match=r"worker 1.*out of data"):
        result.asnumpy()
    with pytest.raises(kvlane.JobError, match="worker 1"):
        store.pushpull(0, value)


def a_step_without_a_worker_that_left_fails():
    twins = Twins("sgd", dict)
    twins.train([0])
    if RANK == 1:
        return
    with pytest.raises(kvlane.Error, match=r"same number of batches.*worker 1"):
        step(twins.trainer, twins.shared, 1, [RANK])
    twins.compare()
    twins.trainer.save_states(FOLDER / "last")


def an_uncaught_error_with_a_round_pending():
    """Worker 1 never joins the round, so worker 0 mustn't wait for it as it exits."""
    store, value = mx.kv.create("dist_sync"), mx.nd.ones(3)
    store.init(0, value)
    if RANK == 0:
        store.pushpull(0, value)
        raise RuntimeError("a bug in the script")
    store._barrier()


for check in sys.argv[2:]:
    try:
        (globals().get(check) or getattr(sparse_checks, check))()
    except BaseException:
        (FOLDER / f"{check}.{RANK}").write_text(traceback.format_exc())
        raise
    (FOLDER / f"{check}.{RANK}").touch()
    if check in ("workers_that_disagree_fail", "a_lost_worker_fails_what_reads_the_weights"):
        # Once one has exited, the launcher ends the other.
        wait_for(FOLDER / f"{check}.{1 - RANK}")
