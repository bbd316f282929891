"""One job over real verbs, in the Soft-RoCE guest. As a script, this is its worker."""

import os
import pathlib
import subprocess
import sys

import numpy as np

import kvlane


def test_a_job_over_rdma():
    guest = pathlib.Path(__file__).parents[2] / "soft-roce" / "run"
    job = ["kvlane", "run", "-n", "2", "-s", "1", "--transport", "rdma", sys.executable, __file__]
    output = subprocess.run([guest, *job], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert sorted(output.splitlines()) == [f"[worker {rank}] done over rdma" for rank in (0, 1)]


def worker():
    count = 200_001
    ramp = np.arange(count, dtype=np.float32)
    with kvlane.Node() as node:
        key = node.declare("key", count)
        registered, allocated = np.empty_like(ramp), node.zeros(count)
        node.register(registered)
        for array in np.empty_like(ramp), registered, allocated:
            # The card must go on seeing the parent's pages, not those left to the child.
            if not os.fork():
                os._exit(0)
            array[:] = ramp * (node.rank + 1)
            os.wait()
            assert key.start_pushpull(array).result() == 2
            assert (array == ramp * 3).all()

        table = node.declare_table("table", 4)
        table.set_updater(kvlane.Updater("sgd", learning_rate=0.5))
        table.push([9, node.rank], np.ones((2, 4), np.float32))
        assert table.pull([9, 0, 5])[:, 0].tolist() == [-1, -0.5, 0]
        transport = node.transport()
    assert (allocated == ramp * 3).all()
    print("done over", transport)


if __name__ == "__main__":
    worker()
