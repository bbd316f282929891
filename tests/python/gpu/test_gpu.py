"""Everything that needs a GPU: `pytest -rsP tests/python/gpu`.

It needs kvlane, pytest and PyTorch, and uses only loopback. With $CUDA_STAND_IN it runs on that
stand-in for the driver. $CUDA_CASES may name the program of C cases, build/tests/cuda/cases.
"""

import functools
import json
import os
import re
import shutil
import struct
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
STAND_IN = os.environ.get("CUDA_STAND_IN")
HANG_LIMIT = 600  # seconds
ENVIRONMENT = {
    **{name: to for name, to in os.environ.items() if not name.startswith(("KVLANE_", "DMLC_"))},
    "GLOO_SOCKET_IFNAME": "lo",
    "PYTHONFAULTHANDLER": "1",
    **({"OMP_NUM_THREADS": "1"} if STAND_IN else {}),
}
# The device for a script that knows nothing of the stand-in.
SIMULATION = [HERE / "simulated_cuda.py"] if STAND_IN else []


def run(*command, folder=None):
    """Its status, and all that it printed."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(command, cwd=folder, env=ENVIRONMENT, text=True, **pipes) as process:
        try:
            output = process.communicate(timeout=HANG_LIMIT)[0]
        except BaseException:
            process.terminate()  # which a launcher passes on
            print(process.communicate()[0])
            raise
    return process.returncode, output


def job(*script, folder, transport="shm"):
    kvlane = shutil.which("kvlane", path=sysconfig.get_path("scripts")) or "kvlane"
    launcher = kvlane, "run", "-n", "2", "-s", "1", "--transport", transport
    return run(*launcher, sys.executable, *script, folder=folder)


@functools.cache
def why_no_gpu(for_pytorch=False):
    if STAND_IN:
        return None
    if problem := run(sys.executable, HERE / "driver.py")[1].strip():
        return f"there is no GPU: {problem}"
    if for_pytorch and run(sys.executable, "-c", "import torch; torch.ones(1).cuda()")[0]:
        return "PyTorch is missing, or its build can't use this GPU"
    return None


def need_gpu(for_pytorch=False):
    if reason := why_no_gpu(for_pytorch):
        pytest.skip(reason)


def checks_of(program):
    return re.findall(r"^def (check_\w+)", (HERE / program).read_text(), re.MULTILINE)


@pytest.fixture(scope="module")
def expect_to_pass(tmp_path_factory):
    """One job runs all of a program's checks. Those that a failure kept it from run alone."""

    @functools.cache
    def outcome(program, transport, *only):
        folder = tmp_path_factory.mktemp("job")
        return job(HERE / program, *only, folder=folder, transport=transport)

    def expect(program, transport, check):
        status, output = outcome(program, transport)
        if f"began {check}\n" not in output:
            status, output = outcome(program, transport, check)
        assert output.count(f"passed {check}\n") == 2, output
        assert status == 0 or output.count(" began ") > output.count(" passed "), output

    return expect


@pytest.mark.parametrize("check", checks_of("array_checks.py"))
@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_arrays(expect_to_pass, transport, check):
    need_gpu()
    expect_to_pass("array_checks.py", transport, check)


@pytest.mark.parametrize("check", checks_of("torch_checks.py"))
def test_pytorch(expect_to_pass, check):
    need_gpu(for_pytorch=True)
    expect_to_pass("torch_checks.py", "shm", check)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_the_c_cases(transport):
    need_gpu()
    if not (cases := os.environ.get("CUDA_CASES")):
        pytest.skip("$CUDA_CASES doesn't name the program build/tests/cuda/cases")
    status, output = run(cases, transport)
    assert status == 0, output


def test_the_example_learns(tmp_path):
    need_gpu(for_pytorch=True)
    random = np.random.default_rng(1)
    for part in "train", "t10k":  # noise with a bright bar, whose height gives the label
        labels = random.integers(10, size=640, dtype=np.uint8)
        images = random.integers(100, size=(640, 28, 28), dtype=np.uint8)
        images[np.arange(640), 4 + 2 * labels] = 255
        for name, array in ("images-idx3", images), ("labels-idx1", labels):
            head = struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape)
            (tmp_path / f"{part}-{name}-ubyte").write_bytes(head + array.tobytes())
    script = *SIMULATION, ROOT / "examples/train_mnist.py", "--gpus=0", "--kv-store=dist_sync"
    status, output = job(*script, "--data=.", "--num-epochs=3", "--model-prefix=m", folder=tmp_path)
    assert status == 0, output
    assert float(re.findall(r"accuracy (\S+)", output)[-1]) > 0.9


def test_the_benchmark(tmp_path):
    """It checks its sums, and judges no time. The stand-in's figures mean nothing."""
    need_gpu(for_pytorch=True)
    script = *SIMULATION, ROOT / "bench/training/torch_gpu.py", "--store=store"
    short = ("--mebibytes=1", "--turns=1") if STAND_IN else ()
    status, output = job(*script, *short, folder=tmp_path)
    assert status == 0, output
    lines = re.findall(r'\{"op".*\}', output)
    assert {json.loads(line)["op"] for line in lines} == {"push", "pull", "all_reduce"}
    if not STAND_IN:
        print(*lines, sep="\n")
