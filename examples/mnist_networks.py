"""The networks of train_mnist.py and predict_mnist.py, and their model files."""

# mypy: allow-untyped-calls, allow-untyped-decorators

import os
import zipfile
from collections.abc import Callable
from pathlib import Path

import mnist_data
import torch
from mnist_data import CLASSES, SIDE, DataError
from torch import Tensor, nn

PREDICTION_BATCH = 200


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        nn.Linear(SIDE * SIDE, 128),
        nn.ReLU(),
        nn.Linear(128, 64),
        nn.ReLU(),
        nn.Linear(64, CLASSES),
    )


def lenet() -> nn.Module:
    # tanh is increasing, so pooling first gives the same function for a quarter of the calls.
    return nn.Sequential(
        nn.Conv2d(1, 20, 5),
        nn.MaxPool2d(2),
        nn.Tanh(),
        nn.Conv2d(20, 50, 5),
        nn.MaxPool2d(2),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(50 * 4 * 4, 500),
        nn.Tanh(),
        nn.Linear(500, CLASSES),
    )


NETWORKS: dict[str, Callable[[], nn.Module]] = {"mlp": mlp, "lenet": lenet}


def build(network: str) -> nn.Module:
    """The network with He's initial weights, in the layout that CPUs convolve fastest."""
    model = NETWORKS[network]()
    for layer in model.modules():
        if isinstance(layer, (nn.Conv2d, nn.Linear)):
            nn.init.kaiming_normal_(layer.weight)
            if layer.bias is not None:
                nn.init.zeros_(layer.bias)
        if isinstance(layer, nn.Conv2d):
            layer.weight.data = layer.weight.data.to(memory_format=torch.channels_last)
    return model


def load_data(folder: str, part: str) -> tuple[Tensor, Tensor]:
    images, labels = mnist_data.load(folder, part)
    return torch.from_numpy(images), torch.from_numpy(labels).long()


def as_input(images: Tensor) -> Tensor:
    return images.unsqueeze(1) / 255


@torch.no_grad()
def predict(model: nn.Module, images: Tensor) -> Tensor:
    """Each image's probability of each class."""
    scores = [model(as_input(batch)) for batch in images.split(PREDICTION_BATCH)]
    return torch.cat(scores).softmax(dim=1)


def accuracy(probabilities: Tensor, labels: Tensor) -> float:
    return int((probabilities.argmax(dim=1) == labels).sum()) / len(labels)


def model_path(prefix: str, epoch: int) -> Path:
    return Path(f"{prefix}-{epoch:04}.pt")


def save_model(path: Path, network: str, model: nn.Module) -> None:
    """Replaces the file only once the new one is whole."""
    draft = path.with_suffix(".draft")
    with draft.open("wb") as file:
        torch.save({"network": network, "weights": model.state_dict()}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def load_model(path: Path) -> tuple[str, nn.Module]:
    """The network's name, and the network."""
    try:
        # torch.load compares no checksums, so it would take damaged weights.
        with zipfile.ZipFile(path) as archive:
            if damaged := archive.testzip():
                raise ValueError(f"{damaged} has a wrong checksum")
        saved = dict(torch.load(path, weights_only=True, map_location="cpu"))
        model = build(saved["network"])
        model.load_state_dict(saved["weights"])
    except OSError as error:
        raise DataError(f"{path}: {error.strerror or error}") from None
    except Exception as error:  # A file of anything else can make a parser raise anything.
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        raise DataError(f"{path}: damaged, or not a model of train_mnist.py ({cause})") from None
    return saved["network"], model
