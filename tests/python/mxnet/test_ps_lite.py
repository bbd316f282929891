"""One script under MXNet's own dist_sync, which is ps-lite, and under the plug-in."""

from pathlib import Path

import numpy as np
import pytest

SCRIPT = Path(__file__).with_name("same_script.py")
CASES = ["gluon_sgd", "gluon_nag_on_workers", "gluon_sparse", "module_adam"]


@pytest.fixture(scope="module")
def ours(launch, tmp_path_factory):
    folder = tmp_path_factory.mktemp("kvlane")
    job = launch("-m", "kvlane.mxnet", SCRIPT, folder, *CASES, flags=["-s", "2", "--all-roles"])
    assert job.returncode == 0, job.stdout
    return folder


@pytest.mark.parametrize("case", CASES)
def test_weights_match(launch, ours, tmp_path, case):
    # ps-lite's servers have one set of keys and one optimizer, so each case is a job.
    job = launch(SCRIPT, tmp_path, case, flags=["-s", "1", "--all-roles"])
    assert job.returncode == 0, job.stdout

    expected = np.load(tmp_path / f"{case}-0.npz")
    first, second = (np.load(ours / f"{case}-{rank}.npz") for rank in range(2))
    assert len(expected.files) >= 4
    assert first.files == expected.files
    for name in expected.files:
        np.testing.assert_array_equal(first[name], second[name], err_msg=name)
        np.testing.assert_allclose(first[name], expected[name], rtol=0, atol=1e-6, err_msg=name)


def test_importing_mxnet_first_is_explained(launch):
    """The scheduler and the server never get past `import mxnet`, which runs ps-lite's."""
    program = "import mxnet, kvlane.mxnet; mxnet.kv.create('dist_sync')"
    job = launch("-c", program, flags=["-s", "1", "--all-roles"])
    assert job.returncode == 1, job.stdout
    assert "import kvlane.mxnet before mxnet" in job.stdout
