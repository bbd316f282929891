"""Makes one job of the ranks of PyTorch's default process group. It never imports PyTorch.

The group acts as one more launcher, for those that describe no job in the environment:
torch.multiprocessing.spawn, and Lightning's own. Its ranks meet in the group's store.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import ipaddress
import json
import logging
import math
import os
import secrets
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from ._errors import JobError, UsageError

if TYPE_CHECKING:
    from ._node import Node

_Options = Mapping[str, object]

# Each of these says who this process is, or how many there are, so the group has no say.
_JOB_OPTIONS = ("role", "rank", "workers", "job_name", "task_index", "ps_hosts", "worker_hosts")
_JOB_VARIABLES = ("DMLC_ROLE", "DMLC_NUM_WORKER", "DMLC_PS_ROOT_URI", "DMLC_WORKER_ID", "TF_CONFIG")
# With these the group gives only the ranks. Servers of their own need a known scheduler too.
_PLACE_OPTIONS = ("scheduler", "rendezvous", "servers")
# The variables for size and rank, in the order in which the library tries them.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("PMI_SIZE", "PMI_RANK"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID"),
)
_SIOCGIFADDR = 0x8915


def default_group() -> Any:
    """PyTorch's default process group, or None. A forked child is no rank of its parent's."""
    dist, data = sys.modules.get("torch.distributed"), sys.modules.get("torch.utils.data")
    if not hasattr(dist, "is_initialized") or (data and data.get_worker_info()):
        return None
    group = dist.group.WORLD  # type: ignore[union-attr]
    return None if group is None or group in _inherited else group


def check_job_is_group(node: Node) -> None:
    """Refuses a node that would train alone while its process group has other ranks.

    It needs no other rank, and is cheap enough for every step. A job of several workers always
    passes, since it may have observers or latecomers that the group lacks.
    """
    group = default_group()
    if group is not None and node.num_workers == 1 < group.size() and node.num_members == 1:
        raise UsageError(
            f"this node is a job of one worker, but PyTorch's process group has {group.size()} "
            "ranks, so each would train alone. Open the node after init_process_group (in "
            "Lightning: in setup or configure_model), with no settings that describe another job"
        )


@contextlib.contextmanager
def job_options(options: _Options) -> Iterator[_Options]:
    """The options for a node that opens within the block: these, and what the group adds."""
    group = default_group()
    if _is_described(options, group):
        yield options
        return
    if group is None:
        _check_group_is_not_due()
        yield options
        return
    ranks = {"workers": group.size(), "rank": group.rank()}
    if any(_option(options, name) not in ("", "0") for name in _PLACE_OPTIONS):
        yield {**options, **ranks}
        return
    store = sys.modules["torch.distributed"].distributed_c10d._get_default_store()
    with contextlib.ExitStack() as reserved:
        meeting = _Meeting(store, group.rank(), group.size(), options, "open a node")
        yield {**options, **ranks, **meeting.find_scheduler(reserved, _launchers_port())}


@contextlib.contextmanager
def own_job_options(store: Any, rank: int, size: int, options: _Options) -> Iterator[_Options]:
    """Likewise for the ranks that share a store, whatever job the environment describes."""
    own = {"role": "worker", "rank": rank, "workers": size, "servers": 0, "observer": False}
    if _variable("KVLANE_MAX_WORKERS"):
        own["max_workers"] = size
    with contextlib.ExitStack() as reserved:
        meeting = _Meeting(store, rank, size, options, "make that group")
        yield {**options, **own, **meeting.find_scheduler(reserved, _open_ports())}


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _option(options: _Options, name: str) -> str:
    return str(options[name]).strip() if name in options else _variable(f"KVLANE_{name.upper()}")


def _is_described(options: _Options, group: Any) -> bool:
    """Whether the library needs no help. Every rank of a group must get the same answer."""
    if any(_option(options, name) for name in _JOB_OPTIONS) or any(map(_variable, _JOB_VARIABLES)):
        return True
    size, rank = next((pair for pair in _LAUNCHERS if all(map(_variable, pair))), ("", ""))
    if group is None:
        return bool(size)
    if group.size() == 1:
        return True
    if size == "WORLD_SIZE" and not _variable("TORCHELASTIC_RUN_ID"):
        # This RANK may be the host's, inherited by all of its ranks. One of one asks to be alone.
        return (_variable(size), _variable(rank)) == ("1", "0")
    # With another size, the launcher started the parents of the ranks.
    return bool(size) and _variable(size) == str(group.size())


def _check_group_is_not_due() -> None:
    size = _variable("WORLD_SIZE")
    if size not in ("", "1") and _variable("LOCAL_RANK") and _variable("NODE_RANK"):
        raise UsageError(
            f"WORLD_SIZE says that this process is one of {size}, but it has neither a RANK nor a "
            "process group yet. Open the node after init_process_group (in Lightning: in setup or "
            "configure_model)"
        )


class _Meeting:
    """For one node of each rank: all say where they are, and rank 0 says where to connect.

    A store may hold the keys of earlier groups and of ranks that were restarted. So each rank draws
    a number, and believes only what is addressed to that.
    """

    def __init__(self, store: Any, rank: int, size: int, options: _Options, duty: str) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._options, self._duty = options, duty
        self._number = secrets.token_hex(8)
        self._call = ""  # rank 0's number
        self._start = time.monotonic()
        self._timeout = self._seconds("start_timeout", 300)
        self._warning = self._seconds("stall_warning", 10)

    def find_scheduler(self, reserved: contextlib.ExitStack, ports: Sequence[int]) -> _Options:
        if self._rank == 0:
            self._put("call", self._number)
            return self._lead(reserved, ports)
        while not self._has(self._number):
            self._answer_call()
            self._pause()
        return self._get(self._number)  # type: ignore[no-any-return]

    def _lead(self, reserved: contextlib.ExitStack, ports: Sequence[int]) -> _Options:
        self._answer_call()
        places = []
        for rank in range(self._size):
            while not self._has(f"{self._call}/{rank}"):
                self._pause()
            places.append(self._get(f"{self._call}/{rank}"))
        if all(place["host"] == places[0]["host"] for place in places):
            found = _on_this_host(reserved)
        else:
            # The store's hosts come first: the ranks are known to reach them.
            names = [place["names"][kind] for kind in range(2) for place in places]
            found = _on_the_network(reserved, self._options, names, ports)
        for place in places[1:]:
            self._put(place["number"], found)
        return found

    def _answer_call(self) -> None:
        if self._has("call") and (call := self._get("call")) != self._call:
            self._call = call
            place = {"number": self._number, "host": _host_identity(), "names": self._known_hosts()}
            self._put(f"{call}/{self._rank}", place)

    def _known_hosts(self) -> tuple[str, str]:
        store = self._store
        while hasattr(store, "underlying_store"):
            store = store.underlying_store
        return getattr(store, "host", ""), socket.gethostname()

    def _seconds(self, name: str, default: float) -> float:
        try:
            return float(_option(self._options, name) or default) or math.inf
        except ValueError:
            return default  # The library reports it, when the node opens.

    def _put(self, key: str, value: object) -> None:
        self._store.set(f"kvlane/{key}", json.dumps(value))

    def _has(self, key: str) -> bool:
        return bool(self._store.check([f"kvlane/{key}"]))

    def _get(self, key: str) -> Any:
        return json.loads(self._store.get(f"kvlane/{key}"))

    def _pause(self) -> None:
        """Ranks poll, since the store's own wait has another time limit, and ignores Ctrl-C."""
        waited = time.monotonic() - self._start
        if waited >= self._timeout:
            raise JobError(self._complaint(waited) + " (start_timeout)", errno.ETIMEDOUT)
        if waited >= self._warning:
            logging.getLogger("kvlane").warning("kvlane: %s", self._complaint(waited))
            self._warning *= 2
        time.sleep(min(0.001 + waited / 10, 0.25))

    def _complaint(self, waited: float) -> str:
        ranks = range(self._size)
        absent = next((rank for rank in ranks if not self._has(f"{self._call}/{rank}")), 0)
        return (
            f"every rank of PyTorch's process group must {self._duty}, but rank {absent} of "
            f"{self._size} hasn't, in {waited:.3g} s"
        )


def _host_identity() -> list[object]:
    """Equal for processes that share loopback and their temporary files."""
    with open("/proc/sys/kernel/random/boot_id") as boot:
        spaces = [os.readlink(f"/proc/self/ns/{kind}") for kind in ("net", "mnt")]
        return [boot.read(), *spaces, os.geteuid()]


def _on_this_host(reserved: contextlib.ExitStack) -> _Options:
    """A private rendezvous file, so that the token isn't in a store that anyone may read."""
    folder = reserved.enter_context(tempfile.TemporaryDirectory(prefix="kvlane-"))
    scheduler = _reserve(reserved, "127.0.0.1", ())
    return {"rendezvous": os.path.join(folder, "rendezvous"), "scheduler": scheduler}


def _on_the_network(
    reserved: contextlib.ExitStack, options: _Options, names: list[str], ports: Sequence[int]
) -> _Options:
    interface = _option(options, "interface") or _variable("GLOO_SOCKET_IFNAME").split(",")[0]
    host = _address_of(interface) or next(filter(None, map(_address_towards, names)), None)
    if host is None:
        raise UsageError(
            "PyTorch's process group has several hosts, but rank 0 can't tell at which address "
            "the others reach it: set KVLANE_INTERFACE"
        )
    scheduler = _reserve(reserved, host, ports)
    if file := _option(options, "rendezvous"):  # That is another job's, but on a shared disk.
        return {"scheduler": scheduler, "rendezvous": f"{file}.{secrets.token_hex(8)}"}
    if (
        _option(options, "token")
        or _option(options, "token_file")
        or os.path.exists(os.path.expanduser("~/.config/kvlane/token"))
    ):
        return {"scheduler": scheduler}
    return {"scheduler": scheduler, "token": secrets.token_hex(32)}


def _launchers_port() -> Sequence[int]:
    """torchrun's jobs have this port too, so a firewall may be open for it."""
    port = _variable("MASTER_PORT")
    return [20000 + int(port) % 9000] if port.isdecimal() else []


def _open_ports() -> Sequence[int]:
    """Those of the option `ports`, from the end, since lanes take them from the start."""
    first, _, last = _variable("KVLANE_PORTS").partition("-")
    return range(int(last), int(first), -1) if first.isdecimal() and last.isdecimal() else []


def _reserve(reserved: contextlib.ExitStack, host: str, ports: Sequence[int]) -> str:
    """A socket that is bound but doesn't listen keeps one of the ports, or any other."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    holder = reserved.enter_context(socket.socket(family))
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for port in ports:
        with contextlib.suppress(OSError, OverflowError):
            holder.bind((host, port))
            break
    else:
        holder.bind((host, 0))
    return f"{f'[{host}]' if ':' in host else host}:{holder.getsockname()[1]}"


def _address_of(interface: str) -> str | None:
    with contextlib.suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        request = fcntl.ioctl(probe, _SIOCGIFADDR, os.fsencode(interface).ljust(40, b"\0"))
        return socket.inet_ntoa(request[20:24])
    return None


def _address_towards(name: str) -> str | None:
    """This host's address on the route there, unless that is loopback. Nothing is sent."""
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(name or None, 9, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(address)
            own: str = probe.getsockname()[0]
        return None if ipaddress.ip_address(own).is_loopback else own
    return None


def _disown_group() -> None:
    if (group := default_group()) is not None:
        _inherited.add(group)


_inherited: weakref.WeakSet[Any] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_group)
