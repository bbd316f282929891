"""What train_ngrams.py and predict_ngrams.py share: reading text, and hashing its n-grams."""

from __future__ import annotations

import argparse
import gzip
import unicodedata
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

# Each table's bag has the n-grams of these lengths that end just before the byte to predict.
LENGTHS = {"short": (1, 2, 3), "medium": (4, 5, 6), "long": (8, 12, 16, 24)}
CONTEXT = max(map(max, LENGTHS.values()))
PAGE = 8192

FNV_BASIS, FNV_PRIME = np.uint64(0xCBF29CE484222325), np.uint64(0x100000001B3)
GZIP_MAGIC = b"\x1f\x8b"


class TextError(Exception):
    pass


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path, help="text, or gzip of it")
    parser.add_argument("--encoding", default="utf-8", help="of the files (default: utf-8)")


def read_file(path: Path, encoding: str) -> str:
    data = path.read_bytes()
    remedy = "name its encoding, as in --encoding utf-16 or --encoding cp1252"
    try:
        if data.startswith(GZIP_MAGIC):
            data = gzip.decompress(data)
        text = data.decode(encoding)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise TextError(f"{path}: damaged gzip: {error}") from None
    except LookupError:
        raise TextError(f"--encoding {encoding}: no such text encoding") from None
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise TextError(f"{path}: line {line} isn't {encoding}; {remedy}") from None
    if "\0" in text:
        raise TextError(f"{path}: it has NUL characters; if it is text, {remedy}")
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    return unicodedata.normalize("NFC", text)


def read(paths: list[Path], encoding: str) -> bytes:
    """The files' lines in UTF-8, each ended by a line feed."""
    texts = (read_file(path, encoding) for path in paths)
    return b"".join(text.removesuffix("\n").encode() + b"\n" for text in texts if text)


class Text:
    """Bytes to predict. The context of the first ones is line feeds."""

    def __init__(self, data: bytes) -> None:
        self.padded = np.frombuffer(b"\n" * CONTEXT + data, np.uint8)

    def __len__(self) -> int:
        return len(self.padded) - CONTEXT

    def at(self, positions: NDArray[np.int64]) -> NDArray[np.uint8]:
        return self.padded[positions + CONTEXT]

    def ids(self, positions: NDArray[np.int64]) -> dict[str, NDArray[np.int64]]:
        """For each table, a bag for each position. An id is the FNV-1a of an n-gram, backwards."""
        hashes = [np.full(len(positions), FNV_BASIS)]
        for back in range(1, CONTEXT + 1):
            hashes.append((hashes[-1] ^ self.at(positions - back)) * FNV_PRIME)
        return {
            name: np.stack([hashes[length] for length in lengths], axis=1).view(np.int64)
            for name, lengths in LENGTHS.items()
        }

    def pages(self) -> Iterator[NDArray[np.int64]]:
        """All the positions, some at a time."""
        for first in range(0, len(self), PAGE):
            yield np.arange(first, min(first + PAGE, len(self)))
