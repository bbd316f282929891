#!/usr/bin/env python3
"""Classifies the test images with a model that train_mnist.py saved. It joins no job."""

import argparse
import sys
from pathlib import Path

import mnist_data
import mnist_networks

SHOWN_IMAGES = 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a file such as PREFIX-0011.pt")
    parser.add_argument(
        "--data", metavar="DIR", default=mnist_data.DEFAULT_FOLDER, help="the IDX files' folder"
    )
    args = parser.parse_args()

    _, model = mnist_networks.load_model(args.model)
    images, labels = mnist_networks.load_data(args.data, "t10k")
    probabilities = mnist_networks.predict(model, images)
    for index, row in enumerate(probabilities[:SHOWN_IMAGES]):
        print(f"image {index} is {row.argmax()} ({row.max():.1%}), labelled {labels[index]}")
    print(f"accuracy {mnist_networks.accuracy(probabilities, labels):.4f}")


if __name__ == "__main__":
    try:
        main()
    except mnist_data.DataError as error:
        sys.exit(f"predict_mnist.py: {error}")
