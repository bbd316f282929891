"""Reads MNIST, or any data set in its format, with NumPy alone."""

from __future__ import annotations

import gzip
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

DEFAULT_FOLDER = "/usr/share/datasets/fashion-mnist"
SIDE = 28
CLASSES = 10

GZIP_MAGIC = b"\x1f\x8b"
# The magic number is this plus the number of dimensions, whose sizes follow it.
MAGIC_OF_BYTES = 0x800
MOST_BYTES = 2**31 - 1

Bytes = NDArray[np.uint8]


class DataError(Exception):
    """A file is missing or damaged; the message names it."""


def load(folder: str | os.PathLike[str], part: str) -> tuple[Bytes, Bytes]:
    """The images, of shape (n, 28, 28), and the n labels of the part "train" or "t10k"."""
    images_path = _find(Path(folder) / f"{part}-images-idx3-ubyte")
    labels_path = _find(Path(folder) / f"{part}-labels-idx1-ubyte")
    images = _read(images_path, dimensions=3)
    labels = _read(labels_path, dimensions=1)

    count, height, width = images.shape
    if (height, width) != (SIDE, SIDE):
        raise DataError(f"{images_path}: its images are {height}x{width}, not {SIDE}x{SIDE}")
    if len(labels) != count:
        raise DataError(
            f"{labels_path}: {len(labels)} labels for the {count} images of {images_path}"
        )
    worst = labels.argmax()
    if labels[worst] >= CLASSES:
        raise DataError(
            f"{labels_path}: label {worst} is {labels[worst]}; it must be below {CLASSES}"
        )
    return images, labels


def _find(plain: Path) -> Path:
    for path in plain, plain.with_name(plain.name + ".gz"):
        if os.path.exists(path):
            return path
    raise DataError(
        f"{plain}: no such file, with or without .gz\n"
        "Give --data the folder of MNIST's four files, or for the default install "
        "Debian's dataset-fashion-mnist."
    )


def _read(path: Path, dimensions: int) -> Bytes:
    header = struct.Struct(f">{1 + dimensions}I")
    try:
        # Browsers unpack a download and keep its name, so the name proves nothing.
        with path.open("rb") as file:
            packed = file.read(len(GZIP_MAGIC)) == GZIP_MAGIC
        with gzip.open(path) if packed else path.open("rb") as stream:
            start = stream.read(header.size)
            if len(start) < header.size:
                raise DataError(f"{path}: truncated in its header")
            magic, *shape = header.unpack(start)
            if magic != MAGIC_OF_BYTES + dimensions:
                raise DataError(
                    f"{path}: the magic number is {magic:#010x}, "
                    f"not {MAGIC_OF_BYTES + dimensions:#010x}"
                )
            size = math.prod(shape)
            if not 0 < size <= MOST_BYTES:
                raise DataError(
                    f"{path}: its header describes {'2 GiB or more' if size else 'no data'}"
                )
            # Reading on to the end also makes gzip compare its checksum.
            data = stream.read(size + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', None) or error}") from None

    if len(data) < size:
        raise DataError(f"{path}: truncated after {len(data)} of {size} bytes of data")
    if len(data) > size:
        raise DataError(f"{path}: longer than its header says")
    return np.frombuffer(data, np.uint8).reshape(shape).copy()
