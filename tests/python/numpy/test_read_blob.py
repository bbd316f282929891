"""Reading a checkpoint's blob without loading its keys."""

import numpy as np
import pytest

import kvlane


def test_a_blob_is_read_with_no_key_declared_or_changed(tmp_path):
    with kvlane.Node() as node:
        with pytest.raises(kvlane.NoCheckpointError):
            node.read_blob(tmp_path)
        node.declare("weight", 1).set(np.ones(1, np.float32))
        node.save(tmp_path, b"epoch 3")
    with kvlane.Node() as node:
        assert node.read_blob(tmp_path) == b"epoch 3"
        weight = node.declare("weight", 1)
        assert node.read_blob(tmp_path) == b"epoch 3"
        assert weight.pull() == 0
        assert node.restore(tmp_path) == b"epoch 3"
        assert weight.pull() == 1
