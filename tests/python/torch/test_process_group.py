"""A plain Node() joins the ranks of PyTorch's process group."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from group_ranks import CHECKS, RANKS

import kvlane

RANKS_SCRIPT = Path(__file__).with_name("group_ranks.py")
NEW_NETWORK = "unshare", "--map-root-user", "--net"
# Rank 1 gets a second network namespace. It waits there for its end of the cable.
TWO_HOSTS = """
set -e
mkfifo moved wired
unshare --net sh -ec 'echo >moved; read _ <wired
    ip link set lo up; ip address add 10.0.0.2/24 dev far; ip link set far up
    GLOO_SOCKET_IFNAME=far exec "$@" 1' sh "$@" &
read _ <moved
ip link add near type veth peer name far netns $!
ip link set lo up; ip address add 10.0.0.1/24 dev near; ip link set near up
echo >wired
GLOO_SOCKET_IFNAME=near "$@" 0 || kill $!
wait $!
"""


@pytest.fixture(scope="module")
def spawned(start, tmp_path_factory):
    folder = tmp_path_factory.mktemp("spawned")
    (folder / "tmp").mkdir()
    job = start(sys.executable, RANKS_SCRIPT, "spawn", folder=folder, TMPDIR=str(folder / "tmp"))
    job.finish().leftovers = list(folder.glob("tmp/kvlane*"))
    return job


@pytest.mark.parametrize("check", [*CHECKS, "again"])
def test_spawned_ranks(spawned, check):
    for rank in range(RANKS):
        assert f"rank {rank} passed {check}\n" in spawned.out, spawned.err


def test_they_end_well_and_leave_no_file(spawned):
    assert (spawned.returncode, spawned.leftovers) == (0, []), spawned.err


def test_ranks_on_two_hosts(start, tmp_path):
    probe = *NEW_NETWORK, "ip", "link", "add", "type", "veth"
    if not shutil.which("unshare") or subprocess.run(probe, check=False).returncode:
        pytest.skip("this user can't make network namespaces with a veth pair")
    ranks = sys.executable, RANKS_SCRIPT, "host"
    start(
        *NEW_NETWORK, "sh", "-c", TWO_HOSTS, "sh", *ranks, folder=tmp_path, HOME=str(tmp_path)
    ).output()


def test_lightnings_child_must_wait_for_its_group(monkeypatch):
    for name, value in {"WORLD_SIZE": "2", "LOCAL_RANK": "1", "NODE_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(kvlane.UsageError, match="in setup or configure_model"):
        kvlane.Node()


def test_a_node_imports_no_torch(start, tmp_path):
    script = "import sys, kvlane; kvlane.Node().close(); print('torch' in sys.modules)"
    assert start(sys.executable, "-c", script, folder=tmp_path).output() == "False\n"
