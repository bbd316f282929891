"""An MXNet program that knows nothing of kvlane. Usage: same_script.py FOLDER CASE...

Each worker trains from its own seed on its own data, and leaves its weights in FOLDER.
"""

import sys

import mxnet as mx
import numpy as np

STEPS, BATCH, CLASSES = 12, 8, 4
SHAPE = (BATCH, 1, 12, 12)
# With the 200 inputs of its layer, this is over the million elements at which MXNet splits a key.
WIDE = 5100


def batches(rank):
    random = np.random.RandomState(rank)
    for _ in range(STEPS):
        yield mx.nd.array(random.randn(*SHAPE)), mx.nd.array(random.randint(CLASSES, size=BATCH))


def gluon(store, optimizer, settings, **options):
    devices = [mx.cpu(0), mx.cpu(1)]
    nn = mx.gluon.nn
    net = nn.HybridSequential(prefix="net_")
    with net.name_scope():
        net.add(nn.Conv2D(8, 3, activation="tanh"), nn.MaxPool2D())
        net.add(nn.Dense(WIDE, activation="tanh"), nn.Dense(CLASSES))
    net.initialize(mx.init.Xavier(), ctx=devices)
    net.hybridize()
    trainer = mx.gluon.Trainer(net.collect_params(), optimizer, settings, kvstore=store, **options)
    loss = mx.gluon.loss.SoftmaxCrossEntropyLoss()
    for batch in batches(store.rank):
        images, labels = (mx.gluon.utils.split_and_load(part, devices) for part in batch)
        with mx.autograd.record():
            losses = [loss(net(x), y) for x, y in zip(images, labels)]
        mx.autograd.backward(losses)
        trainer.step(BATCH * store.num_workers)
        # Inference lets oneDNN keep weights in a layout of its own.
        net(images[0])
    return {name: parameter.data(devices[1]) for name, parameter in net.collect_params().items()}


def gluon_sgd(store):
    schedule = mx.lr_scheduler.FactorScheduler(step=4, factor=0.5, base_lr=0.02)
    settings = {"lr_scheduler": schedule, "momentum": 0.9, "wd": 0.01, "clip_gradient": 0.05}
    return gluon(store, "sgd", settings)


def gluon_nag_on_workers(store):
    return gluon(store, "nag", {"learning_rate": 0.002, "momentum": 0.9}, update_on_kvstore=False)


def gluon_sparse(store):
    """A row_sparse weight is pulled before the next layer has a shape."""
    net = mx.gluon.nn.Sequential(prefix="net_")
    with net.name_scope():
        net.add(*(mx.gluon.contrib.nn.SparseEmbedding(200, 4) for _ in range(2)))
        net.add(mx.gluon.nn.Dense(CLASSES))
    net[2].initialize(mx.init.Constant(0.1))  # Its first forward is each worker's own.
    net[:2].initialize(mx.init.Normal(1))
    settings = {"learning_rate": 0.05, "wd": 0.1, "epsilon": 0.01}
    # MXNet's servers get the optimizer at the first forward, so step can't rescale.
    trainer = mx.gluon.Trainer(net.collect_params(), "adam", settings, kvstore=store)
    loss, random = mx.gluon.loss.SoftmaxCrossEntropyLoss(), np.random.RandomState(store.rank)
    for _, labels in batches(store.rank):
        ids = mx.nd.array(random.randint(200, size=(BATCH, 3)))
        with mx.autograd.record():
            mean = loss(net[2](net[0](ids) * net[1](ids)), labels).mean()
        mean.backward()
        trainer.step(1)
    return {name: parameter._reduce() for name, parameter in net.collect_params().items()}


def module_adam(store):
    weight = mx.sym.Variable("conv_weight", lr_mult=0.5, wd_mult=3)
    net = mx.sym.Convolution(
        mx.sym.Variable("data"), weight, kernel=(3, 3), num_filter=8, name="conv"
    )
    net = mx.sym.FullyConnected(mx.sym.tanh(net), num_hidden=CLASSES, name="dense")
    module = mx.mod.Module(mx.sym.SoftmaxOutput(net, name="softmax"))
    images, labels = (mx.nd.concat(*part, dim=0) for part in zip(*batches(store.rank)))
    schedule = mx.lr_scheduler.MultiFactorScheduler([5, 15], factor=0.3)
    module.fit(
        mx.io.NDArrayIter(images, labels, BATCH),
        kvstore=store,
        optimizer="adam",
        # Adam's step hides the gradient's scale, unless epsilon is large.
        optimizer_params={
            "learning_rate": 0.01,
            "lr_scheduler": schedule,
            "wd": 0.1,
            "epsilon": 0.01,
        },
        initializer=mx.init.Xavier(),
        num_epoch=2,
    )
    return module.get_params()[0]


folder, *cases = sys.argv[1:]
for case in cases:
    store = mx.kv.create("dist_sync")
    mx.random.seed(store.rank)
    weights = {name: value.asnumpy() for name, value in globals()[case](store).items()}
    np.savez(f"{folder}/{case}-{store.rank}.npz", **weights)
