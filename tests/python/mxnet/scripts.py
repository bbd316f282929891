"""Ordinary MXNet scripts, which must end with the same weights with a store as without one.

Each takes a Run. With a store it is one worker, and without one it does the work of them all.
"""

import copy

import mxnet as mx
import numpy as np
from mxnet import gluon
from mxnet.contrib.amp import amp
from mxnet.contrib.amp.loss_scaler import LossScaler

WIDTH, BATCH, WORKERS = 3, 2, 2
# With a small epsilon, Adam would hide the gradient's scale.
ADAM = {"learning_rate": 0.1, "epsilon": 0.01}
MOMENTUM = {"learning_rate": 0.1, "momentum": 0.9}


class Net(gluon.Block):
    """Its layers have one shape, and Gluon's numbers for them depend on `order`."""

    def __init__(self, order="abc"):
        super().__init__()
        for name in order:
            setattr(self, name, gluon.nn.Dense(WIDTH, in_units=WIDTH))
        self.initialize()
        for seed, parameter in enumerate(self.by_path()):
            parameter.set_data(noise(seed, shape=parameter.shape))

    def by_path(self):
        return [each for _, each in sorted(self._collect_params_with_prefix().items())]

    def forward(self, x, skips):
        x = self.b(self.a(x).tanh())
        return x if skips else self.c(x.tanh())


def noise(*seed, shape=(BATCH, WIDTH)):
    return mx.nd.array(np.random.default_rng(seed).normal(size=shape))


class Run:
    def __init__(self, folder, rank, kvstore=None, **options):
        self.kvstore, self.options = kvstore, options
        self.ranks = [rank] if kvstore else range(WORKERS)
        self.is_first = self.ranks[0] == 0
        #: The starts of file names: this process's own, and those that the workers share.
        self.own = f"{folder}/worker{rank}"
        self.file = f"{folder}/all" if kvstore else self.own

    def start(self, optimizer, settings, order="abc"):
        # The second worker makes its layers, and so lists its parameters, in the other order.
        self.net = Net(order if self.is_first else order[::-1])
        self.new_trainer(optimizer, settings)

    def new_trainer(self, optimizer, settings):
        listed = list(self.net.collect_params().values())
        self.trainer = gluon.Trainer(
            listed, optimizer, dict(settings), self.kvstore, **self.options
        )

    def backward(self, step, skips=lambda rank: False, factor=lambda rank: 1):
        with mx.autograd.record():
            losses = [
                self.net(noise(9, step, r), skips(r)).square().sum() * factor(r) for r in self.ranks
            ]
            loss = mx.nd.add_n(*losses)
        loss.backward()

    def train(self, *steps, batch=BATCH * WORKERS):
        for step in steps:
            self.backward(step)
            self.trainer.step(batch)

    def weights(self):
        return np.concatenate([each.data().asnumpy().ravel() for each in self.net.by_path()])


def edits_of_weights(run):
    run.start("sgd", MOMENTUM)
    net = run.net
    run.train(0)
    net.save_parameters(f"{run.own}.params")
    net.a.weight.data()[:] = 0.5
    run.train(1)
    net.b.weight.data()[1, 2] = -1
    net.c.bias.set_data(noise(1, shape=WIDTH))
    run.train(2)
    net.load_parameters(f"{run.own}.params")
    run.train(3)
    net.b.initialize(mx.init.Constant(0.25), force_reinit=True)
    for step in range(4, 7):
        run.train(step)
        for each in net.by_path():
            mx.nd.clip(each.data(), -0.6, 0.6, out=each.data())
    run.backward(7)
    net.a.bias.data().__imul__(2)
    run.trainer.step(1)
    return run.weights()


def edits_of_settings(run):
    run.start("sgd", MOMENTUM)
    optimizer = run.trainer.optimizer
    for step, (name, value) in enumerate(
        {"wd": 0.1, "momentum": 0.5, "clip_gradient": 0.2, "lr": 0.3}.items()
    ):
        run.train(step, batch=1 + step)
        setattr(optimizer, name, value)
    run.net.b.collect_params().setattr("lr_mult", 0.1)
    run.train(4)
    return run.weights()


def adams_counts(run):
    run.start("adam", {**ADAM, "begin_num_update": 5})
    run.train(0, 1)
    run.trainer.optimizer.begin_num_update = 0
    run.trainer.optimizer._index_update_count.clear()
    run.train(2, 3)
    return run.weights()


def fresh_starts(run):
    run.start("adam", ADAM)
    run.train(0, 1)
    run.trainer._init_optimizer("adam", dict(ADAM))
    run.train(2, 3)
    earlier = run.trainer
    run.new_trainer("sgd", MOMENTUM)
    run.train(4)
    run.trainer = earlier
    run.train(5)
    return run.weights()


def freezing(run):
    run.start("adam", ADAM)
    for step, request in enumerate(("null", "write", "null", "write")):
        run.net.a.collect_params().setattr("grad_req", request)
        run.train(2 * step, 2 * step + 1)
    return run.weights()


def a_layer_that_some_skip(run):
    run.start("adam", {**ADAM, "wd": 0.1})
    for step in range(6):
        run.backward(step, skips=lambda rank, step=step: rank < step % 3)
        run.trainer.step(1, ignore_stale_grad=True)
    run.backward(6, skips=lambda rank: True)
    try:
        run.trainer.step(1)
    except UserWarning:
        return run.weights()
    raise AssertionError("the stale gradient passed")


def accumulation(run):
    run.start("sgd", MOMENTUM)
    run.net.collect_params().setattr("grad_req", "add")
    for step in range(6):
        run.backward(step)
        if step % 2:
            run.trainer.step(8)
            run.net.collect_params().zero_grad()
    return run.weights()


def an_overflow_on_one_worker(run):
    run.start("sgd", MOMENTUM)
    # As amp.init_trainer, which needs an amp.init that would change every operator for good.
    scaler = run.trainer._amp_loss_scaler = LossScaler()
    run.trainer._amp_original_scale = 1
    for step in range(5):
        with amp.scale_loss(1, run.trainer) as scale:
            run.backward(step, factor=lambda r, s=step, x=scale: np.inf if s == r == 1 else x)
        run.trainer.step(BATCH * WORKERS)
    assert scaler.loss_scale == 2**15
    return run.weights()


def a_copy_of_the_net_trains_on(run):
    run.start("sgd", MOMENTUM)
    run.train(0, 1)
    first, run.net = run.net, copy.deepcopy(run.net)
    for each in run.net.by_path():
        each.set_data(each.data() / 2)
        each._init_grad()  # which MXNet leaves out of a copy
    run.new_trainer("sgd", MOMENTUM)
    run.train(2, 3)
    return np.append(run.weights(), first.a.weight.data().asnumpy())


def stop_and_resume(run):
    """With a store, the resumed layers are made in another order. Without, that would mix them."""
    schedule = {"lr_scheduler": mx.lr_scheduler.FactorScheduler(2, 0.5, base_lr=0.1)}
    run.start("adam", {**ADAM, **schedule})
    run.net.c.collect_params().setattr("grad_req", "null")
    run.train(0)
    run.net.c.collect_params().setattr("grad_req", "write")
    run.train(1, 2)
    if run.is_first:
        run.net.save_parameters(f"{run.file}.params")
        run.trainer.save_states(f"{run.file}.states")
    run.train(3)  # which the others can't finish before the files are there

    run.start("adam", {}, "bca" if run.kvstore else "abc")
    run.trainer.load_states(f"{run.file}.states")
    run.net.load_parameters(f"{run.file}.params")
    run.train(3, 4, 5)
    return run.weights()


def module_edits_and_resume(run):
    def made(order):
        data = mx.sym.Variable("data")
        layers = [mx.sym.FullyConnected(data, num_hidden=WIDTH, name=name) for name in order]
        total = mx.sym.add_n(*(each.tanh() * (1 + "ab".index(each.name)) for each in layers))
        module = mx.mod.Module(mx.sym.MakeLoss(total.square()), label_names=None)
        module.bind([("data", (BATCH * len(run.ranks), WIDTH))])
        module.init_params(mx.init.Constant(0.1))
        module.init_optimizer(run.kvstore, "adam", ADAM)
        return module

    def train(module, *steps):
        for step in steps:
            data = mx.nd.concat(*(noise(step, rank) for rank in run.ranks), dim=0)
            module.forward_backward(mx.io.DataBatch([data]))
            module.update()

    first = made("ab" if run.is_first else "ba")
    train(first, 0, 1)
    first.set_params({"a_bias": noise(1, shape=WIDTH)}, {}, allow_missing=True)
    train(first, 2)
    weights = {name: each.copy() for name, each in first.get_params()[0].items()}
    if run.is_first:
        first.save_optimizer_states(f"{run.file}.module")
    train(first, 3)
    first.get_params()

    second = made("ba" if run.kvstore else "ab")
    second.load_optimizer_states(f"{run.file}.module")
    second.set_params(weights, {})
    train(second, 3, 4)
    train(first, 4)
    ends = (each.get_params()[0] for each in (first, second))
    return np.concatenate([end[name].asnumpy().ravel() for end in ends for name in sorted(end)])


SCRIPTS = (
    edits_of_weights,
    edits_of_settings,
    adams_counts,
    fresh_starts,
    freezing,
    a_layer_that_some_skip,
    accumulation,
    an_overflow_on_one_worker,
    a_copy_of_the_net_trains_on,
    stop_and_resume,
    module_edits_and_resume,
)
