"""Arguments and errors, in a job of one process."""

import errno
import pickle

import numpy as np
import pytest

import kvlane
from kvlane import Updater, UsageError


def test_options_are_keywords(tmp_path):
    settings = {"observer": False, "stall_warning": 1e-05, "lanes": 2, "token_file": None}
    with kvlane.Node(rendezvous=tmp_path / "job", workers=1, rank=0, **settings) as node:
        assert {link.lane for link in node.counters()} == {0, 1}
    with pytest.raises(UsageError, match="lanez"):
        kvlane.Node(lanez=2)
    with pytest.raises(ValueError, match="null"):
        kvlane.Node(token="half\0lost")
    with pytest.raises(kvlane.JobError) as raised:
        kvlane.Node(rendezvous=tmp_path / "job", workers=2, rank=0, start_timeout=0.05)
    assert raised.value.errno == errno.ETIMEDOUT


def test_a_bad_declaration_is_named(node):
    node.declare("key", 4)
    for complaint, arguments in {
        "dtype is 'complex64'": {"dtype": "complex64"},
        "mode is 'lazy', but must be one of: sync, async": {"mode": "lazy"},
        "update is 'sgd'": {"update": "sgd"},
        "staleness is -1": {"staleness": -1},
        "negative size": {"shape": (-2, -2)},
        "the number of elements": {"shape": (2**32, 2**32)},
        '"key"': {"shape": 5},
    }.items():
        with pytest.raises(UsageError, match=complaint):
            node.declare("key", **({"shape": 4} | arguments))


def test_the_settings_of_a_key_arrive(node):
    packed = node.declare("packed", 3, compression="2bit", threshold=2)
    packed.push(np.array([-5, 1, 3], np.float32))
    assert packed.pull().tolist() == [-2, 0, 2]

    half = node.declare("half", 1, "float16", update="add", master_copy=True)
    for value in 2048, 1, 1:
        half.push(np.array([value], np.float16))
    assert half.pull()[0] == 2050

    late = node.declare("late", 1, mode="async", staleness=1)
    with pytest.raises(UsageError, match="staleness"):
        node.declare(late.name, 1, mode="async", staleness=2)


def test_every_setting_of_an_updater_arrives(node):
    key = node.declare("key", 2, "float64")
    value, mean, square = np.array([1.0, -2.0]), 0, 0
    key.set(value)
    settings = {"weight_decay": 0.1, "beta2": 0.7, "epsilon": 0.01, "rescale": 0.5, "clip": 3}
    for step, beta1 in enumerate((0.6, 0.6, 0), 1):  # in C, 0 would be the default
        key.set_updater(Updater("adamw", 0.2, beta1=beta1, **settings))
        pushed = np.array([step, -10.0])
        key.push(pushed)
        gradient = np.clip(pushed * 0.5, -3, 3)
        mean = beta1 * mean + (1 - beta1) * gradient
        square = 0.7 * square + 0.3 * gradient**2
        change = mean / (1 - beta1**step) / (np.sqrt(square / (1 - 0.7**step)) + 0.01)
        value = value * (1 - 0.2 * 0.1) - 0.2 * change
        np.testing.assert_allclose(key.pull(), value, rtol=1e-9)

    with pytest.raises(UsageError, match="adam has no momentum"):
        key.set_updater(Updater("adam", momentum=0.9))
    with pytest.raises(kvlane.Error, match="lion") as raised:
        key.set_updater(Updater("custom", name="lion"))
    assert raised.value.errno == errno.ENOENT


def test_each_declaration_is_undone_once(node):
    first, second = node.declare("key", 1), node.declare("key", 1)
    first.undeclare()
    for call in first.pull, first.undeclare, lambda: first.set_updater(Updater("add")):
        with pytest.raises(UsageError, match='key "key" was undeclared'):
            call()
    assert second.pull().tolist() == [0]
    second.undeclare()
    assert node.declare("key", 2).pull().shape == (2,)


def test_a_closed_node_refuses_every_call(tmp_path):
    node = kvlane.Node()
    key, values = node.declare("key", 1), np.zeros(1, np.float32)
    future = key.start_push(values)
    node.close()
    node.close()
    node.abort("too late to matter")
    assert node.closed
    assert future.result() == 1
    for call, *arguments in [
        (key.pull,),
        (key.broadcast, values),
        (key.start_push, values),
        (key.set_updater, Updater("add")),
        (key.undeclare,),
        (node.declare, "other", 1),
        (node.zeros, 1),
        (node.register, values),
        (node.unregister, values),
        (node.barrier,),
        (node.counters,),
        (node.transport,),
        (node.serve,),
        (node.save, tmp_path),
        (node.restore, tmp_path),
    ]:
        with pytest.raises(UsageError, match="the node was closed"):
            call(*arguments)


def test_checkpoint_errors(node, tmp_path):
    node.declare("key", 1000)
    (tmp_path / "file").touch()
    with pytest.raises(kvlane.CheckpointError, match="file"):
        node.save(tmp_path / "file" / "below")
    node.save(tmp_path / "saved")
    assert node.restore(tmp_path / "saved") == b""

    (values,) = tmp_path.glob("saved/*/*.safetensors")
    for damage in lambda: values.write_bytes(b"short"), values.unlink:
        damage()
        with pytest.raises(kvlane.CheckpointError, match=values.name) as raised:
            node.restore(tmp_path / "saved")
        assert not isinstance(raised.value, kvlane.NoCheckpointError)


def test_an_error_can_travel_between_processes(node):
    node.abort("a reason with \udcff in it")
    with pytest.raises(kvlane.JobError, match="a reason with") as raised:
        node.barrier()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), str(copy)) == (kvlane.JobError, str(raised.value))
    assert copy.errno == errno.ECANCELED
