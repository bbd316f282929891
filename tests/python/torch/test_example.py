"""examples/train_mnist.py and predict_mnist.py; in this process, where one worker will do."""

import gzip
import re
import shutil
import struct
import sys
from pathlib import Path

import mnist_data
import mnist_networks
import numpy as np
import pytest
import torch
from torch.testing import assert_close

ROOT = Path(__file__).parents[3]
TRAIN, PREDICT = (ROOT / "examples" / f"{name}_mnist.py" for name in ("train", "predict"))
MNIST = ROOT.parent / "shared" / "mnist"
IMAGES, LABELS = "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte"


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


def write_part(folder, part, images, labels):
    (folder / f"{part}-images-idx3-ubyte").write_bytes(idx(images))
    (folder / f"{part}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(labels)))


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """Noise with a bright bar, whose height gives the label. No count is whole batches."""
    folder = tmp_path_factory.mktemp("digits")
    generator = np.random.default_rng(1)
    for part, count in ("train", 700), ("t10k", 250):
        labels = generator.integers(10, size=count, dtype=np.uint8)
        images = generator.integers(100, size=(count, 28, 28), dtype=np.uint8)
        images[np.arange(count), 4 + 2 * labels] = 255
        write_part(folder, part, images, labels)
    return folder


@pytest.fixture
def three_workers(start, tmp_path):
    def run(*arguments):
        return start("kvlane", "run", "-n", 3, sys.executable, TRAIN, *arguments, folder=tmp_path)

    return run


def accuracies(output):
    return [float(each) for each in re.findall(r"accuracy (\d\.\d{4})", output)]


def test_the_short_form_of_the_reference_run(three_workers, here, tmp_path):
    """One epoch of a tenth of the training images."""
    if not MNIST.is_dir():
        pytest.skip(f"MNIST's files aren't in {MNIST}")
    images, labels = mnist_data.load(MNIST, "train")
    write_part(tmp_path, "train", images[:6000], labels[:6000])
    write_part(tmp_path, "t10k", *mnist_data.load(MNIST, "t10k"))
    flags = "--network=lenet", "--kv-store=dist_sync", "--num-epochs=1", "--model-prefix=lenet"
    (accuracy,) = accuracies(three_workers(*flags, "--data=.").output())
    assert accuracy >= 0.95
    assert accuracies(here(PREDICT, "lenet-0001.pt", "--data", MNIST)) == [accuracy]


@pytest.mark.parametrize(
    ("network", "store"), [("lenet", "dist_device_sync"), ("mlp", "dist_async")]
)
def test_three_workers_train_and_save(three_workers, here, digits, network, store):
    flags = "--network", network, "--kv-store", store, "--data", digits, "--num-epochs=3"
    results = accuracies(three_workers(*flags, "--model-prefix=new folder/m.v1").output())
    assert len(results) == 3
    assert results[-1] >= 0.95
    for epoch, accuracy in enumerate(results, 1):
        output = here(PREDICT, f"new folder/m.v1-000{epoch}.pt", "--data", digits)
        assert accuracies(output) == [accuracy]
    assert re.match(r"image 0 is (\d) \(\d+\.\d%\), labelled \1\n", output)
    alone = here(
        TRAIN, *flags, "--kv-store=local", "--model-prefix=new folder/m.v1", "--load-epoch=2"
    )
    assert accuracies(alone)[0] >= 0.95


def test_a_resumed_run_ends_with_the_same_bits(here, digits):
    """Across the drop of the learning rate."""
    flags = "--data", digits, "--model-prefix=m", "--num-epochs=12"
    whole = accuracies(here(TRAIN, *flags))
    expected = torch.load("m-0012.pt")["weights"]
    for epoch in 9, 11:
        Path("m-0012.pt").unlink()
        output = here(TRAIN, *flags, "--kv-store=device", "--load-epoch", epoch)
        assert accuracies(output) == whole[epoch:]
        assert_close(torch.load("m-0012.pt")["weights"], expected, rtol=0, atol=0)

    with pytest.raises(SystemExit, match="its network is mlp, but --network is lenet"):
        here(TRAIN, *flags, "--load-epoch=1", "--network=lenet")
    shutil.rmtree("m-0001.state")
    with pytest.raises(SystemExit, match=r"m-0001\.state"):
        here(TRAIN, *flags, "--load-epoch=1")


def test_a_local_store_refuses_several_workers(start, digits, tmp_path):
    launcher = "kvlane", "run", "-n", 2, "-s", 0
    job = start(*launcher, sys.executable, TRAIN, "--data", digits, folder=tmp_path).finish()
    assert job.returncode == 1
    assert "--kv-store local is for one process" in job.err
    assert "Traceback" not in job.err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--load-epoch=1"], "needs --model-prefix"),
        (["--load-epoch=11", "--model-prefix=m"], "nothing is left to train"),
        (["--num-epochs=0"], "0 is not 1 or more"),
    ],
)
def test_bad_flags(here, capsys, flags, message):
    with pytest.raises(SystemExit, match="2"):
        here(TRAIN, *flags)
    assert message in capsys.readouterr().err


def flip_a_bit(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        (IMAGES, lambda data: b"", "truncated in its header"),
        (IMAGES, lambda data: data[:-1], "truncated after 195999 of 196000"),
        (IMAGES, lambda data: data + b"\n", "longer than its header says"),
        (IMAGES, lambda data: b"<html>" + data, "magic number is 0x3c68746d, not 0x00000803"),
        (IMAGES, lambda data: data[:4] + b"\xff" * 12, "2 GiB or more"),
        (IMAGES, lambda data: data[:4] + bytes(12), "no data"),
        (IMAGES, lambda data: idx(np.zeros((250, 9, 8), np.uint8)), "9x8, not 28x28"),
        (IMAGES, lambda data: gzip.compress(data)[:-9], "ended before"),
        (IMAGES, lambda data: flip_a_bit(gzip.compress(data, 0)), "CRC check failed"),
        (LABELS, lambda data: idx(np.zeros(3, np.uint8)), "3 labels for the 250 images"),
        (LABELS, lambda data: idx(np.arange(250, dtype=np.uint8)), "label 249 is 249"),
    ],
)
def test_a_bad_idx_file(here, digits, name, damage, message):
    shutil.copytree(digits, "data")
    Path("data", name).write_bytes(damage((digits / IMAGES).read_bytes()))
    with pytest.raises(SystemExit, match=f"^train_mnist.py: data/{name}: .*{message}"):
        here(TRAIN, "--data=data")


def test_missing_data_and_a_misleading_suffix(here, digits):
    with pytest.raises(SystemExit, match="nowhere/train-images-idx3-ubyte: no such file"):
        here(TRAIN, "--data=nowhere")
    shutil.copytree(digits, "data")
    Path("data", IMAGES).rename(f"data/{IMAGES}.gz")
    assert_close(mnist_data.load("data", "t10k"), mnist_data.load(digits, "t10k"))


def test_a_bad_model_file(here, digits):
    path = Path("m.pt")

    def refuses(message):
        with pytest.raises(SystemExit, match=f"^predict_mnist.py: m.pt: {message}"):
            here(PREDICT, path, "--data", digits)

    refuses("No such file")
    mnist_networks.save_model(path, "mlp", mnist_networks.build("mlp"))
    sound = path.read_bytes()
    for data in b"", b"weights\n", sound[:-30], flip_a_bit(sound):
        path.write_bytes(data)
        refuses("damaged")
    for other in torch.ones(2), {"network": "lenet", "weights": {}}, torch.nn.ReLU():
        torch.save(other, path)
        refuses(r"damaged, or not a model of train_mnist\.py")
