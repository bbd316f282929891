#!/usr/bin/env python3
"""Scores text files by an export of train_ngrams.py's checkpoint, with no job and no PyTorch."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path

import ngram_text
import numpy as np
from ngram_text import Text, TextError
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

import kvlane


class Model:
    """The head is in memory. The tables' rows stay in the file until they are looked up."""

    def __init__(self, path: Path, stack: ExitStack) -> None:
        self.tables = {
            name: stack.enter_context(kvlane.ExportedTable(path, name))
            for name in ngram_text.LENGTHS
        }
        with safe_open(path, "numpy") as arrays:
            self.weight = arrays.get_tensor("head/weight")
            self.bias = arrays.get_tensor("head/bias")

    def bits(self, text: Text, positions: NDArray[np.int64]) -> float:
        bags = [
            self.tables[name].pull(ids.ravel()).reshape(*ids.shape, -1).sum(axis=1)
            for name, ids in text.ids(positions).items()
        ]
        scores = np.hstack(bags) @ self.weight.T + self.bias
        scores -= scores.max(axis=1, keepdims=True)
        right = scores[np.arange(len(positions)), text.at(positions)]
        return float((np.log(np.exp(scores).sum(axis=1)) - right).sum() / np.log(2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", metavar="MODEL", type=Path, help="what kvlane export wrote")
    ngram_text.add_arguments(parser)
    args = parser.parse_args()
    with ExitStack() as stack:
        model = Model(args.model, stack)
        for path in args.files:
            text = Text(ngram_text.read([path], args.encoding))
            bits = sum(model.bits(text, positions) for positions in text.pages())
            print(f"{path}: {bits / len(text):.4f} bits per byte" if text else f"{path}: empty")


if __name__ == "__main__":
    try:
        main()
    except (TextError, SafetensorError, kvlane.Error, OSError) as error:
        sys.exit(f"predict_ngrams.py: {error}")
