"""One job over real verbs, in the Soft-RoCE guest. As a script, this is the job."""

import os
import pathlib
import socket
import subprocess
import sys

import numpy as np

import kvlane


def test_a_job_over_rdma():
    guest = pathlib.Path(__file__).parents[2] / "soft-roce" / "run"
    job = ["env", "OPENBLAS_NUM_THREADS=1", sys.executable, __file__]
    command = [guest, "--timeout", "1500", *job]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert output.splitlines() == ["done over rdma"] * 2


def work(node):
    count = 200_001
    ramp = np.arange(count, dtype=np.float32)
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

    node.put(f"ramp/{node.rank}", ramp + node.rank)
    other = 1 - node.rank
    node.await_version(f"ramp/{other}")
    assert node.get(f"ramp/{other}") == (ramp + other).tobytes()
    node.get(f"ramp/{other}", registered)
    assert (registered == ramp + other).all()
    transport = node.transport()
    node.close()
    assert (allocated == ramp * 3).all()
    os.write(1, f"done over {transport}\n".encode())


def play(role, settings):
    with kvlane.Node(role=role, **settings) as node:
        if role == "worker":
            work(node)
        else:
            node.serve()


def main():
    """Forks the nodes, since starting Python and NumPy is most of the time under emulation."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        scheduler = f"127.0.0.1:{probe.getsockname()[1]}"
    job = {"scheduler": scheduler, "workers": 2, "servers": 1, "token": os.urandom(16).hex()}
    roles = "scheduler", "server", "worker", "worker"
    for role in roles:
        if not os.fork():
            play(role, job | {"transport": "rdma"})
            os._exit(0)
    assert [os.wait()[1] for _ in roles] == [0] * len(roles)


if __name__ == "__main__":
    main()
