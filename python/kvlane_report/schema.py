"""The fields of kvlane-bench's JSON. What has passed these checks can be used with no others.

A field that 0.1.0 didn't write is optional, and one that isn't listed is ignored.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Row = dict[str, Any]
Check = Callable[[Any], None]

LINK_RATES = "up", "down", "write", "both", "incast_total"
MAX_NUMBER = 1e15


class Invalid(Exception):
    """Its message begins with the path to the value, to which each enclosing check prepends."""


def _demand(holds: bool, what: str) -> None:
    if not holds:
        raise Invalid(f" must be {what}")


def _text(value: Any) -> None:
    _demand(isinstance(value, str), "a string")


def _flag(value: Any) -> None:
    _demand(isinstance(value, bool), "true or false")


def _number(low: float) -> Check:
    what = f"a number from {low:g} to {MAX_NUMBER:g}"
    return lambda value: _demand(type(value) in (int, float) and low <= value <= MAX_NUMBER, what)


def _one_of(choices: str) -> Check:
    allowed = choices.split()
    return lambda value: _demand(value in allowed, f"one of {choices}")


def _list_of(check: Check) -> Check:
    def check_list(value: Any) -> None:
        _demand(isinstance(value, list), "a list")
        for index, item in enumerate(value):
            try:
                check(item)
            except Invalid as error:
                raise Invalid(f"[{index}]{error}") from None

    return check_list


def _texts(value: Any) -> None:
    good = isinstance(value, dict) and all(isinstance(each, str) for each in value.values())
    _demand(good, "an object of strings")


def _object(required: dict[str, Check], **optional: Check) -> Check:
    """An optional field may be absent or null."""
    fields = {**optional, **required}

    def check_object(value: Any) -> None:
        _demand(isinstance(value, dict), "an object")
        for name, check in fields.items():
            try:
                if name in required and name not in value:
                    raise Invalid(" is missing")
                if name in required or value.get(name) is not None:
                    check(value[name])
            except Invalid as error:
                raise Invalid(f".{name}{error}") from None

    return check_object


_amount = _number(0)
_figure = _number(1e-9)  # it may be a divisor, or go on a logarithmic axis
_count = _number(1)
_transport = _one_of("rdma shm tcp rdma+shm rdma+tcp shm+tcp rdma+shm+tcp none")

_ORIGIN = {"label": _text, "commit": _text, "emulated": _flag}
_op = _one_of("pushpull push pull")
_JOB = {"op": _op, "transport": _transport, "workers": _count, "verified": _flag}
_ROUND = {"size": _figure, "median_us": _figure, "p99_us": _figure}
_DETAILS = {
    **_ORIGIN,
    **dict.fromkeys(["dtype", "memory", "path", "busiest_port"], _text),
    **dict.fromkeys(["rounds", "bus_bytes_per_second", "link_gigabits_per_second"], _amount),
    **dict.fromkeys(["line_rate_share", "messages_per_second"], _amount),
    "algorithm_bytes_per_second": _figure,
    "whole_job": _flag,
}


def _transfer(**more: Check) -> Check:
    required = {**_JOB, **_ROUND, "keys": _count, "servers": _amount, "bytes_per_second": _figure}
    return _object({**required, **more}, mode=_text, straggle_us=_amount, **_DETAILS)


_collective = _object(
    {
        **_JOB,
        **_ROUND,
        "op": _one_of("allreduce reduce-scatter allgather broadcast alltoall"),
        "calls": _count,
        "style": _text,
        "algorithm_bytes_per_second": _figure,
        "bus_bytes_per_second": _amount,
    },
    **_DETAILS,
)

_table = _object(
    {**_JOB, "servers": _amount, "rows_per_second": _figure}
    | dict.fromkeys(["rows", "width", "batch"], _count),
    **_DETAILS,
)

_objects = _object(
    {**_JOB, "op": _one_of("get put new stat"), "servers": _amount, "op_us": _figure}
    | dict.fromkeys(["objects", "size", "batch"], _count),
    memory=_text,
    rounds=_amount,
    **_ORIGIN,
)

_kernel = _object(
    {"dtype": _text, "isa": _text, "size": _figure, "inputs": _figure}
    | {"bytes_per_second": _figure, "verified": _flag},
    read_bytes_per_second=_figure,
    rounds=_amount,
    update=_text,
    update_median_us=_figure,
    **_ORIGIN,
)

_link_end = _object(
    {"host": _text},
    **dict.fromkeys(["device", "firmware", "driver", "gid"], _text),
    **dict.fromkeys(["megabits_per_second", "mtu", "retries", "incast_retries"], _amount),
)

_link = _object(
    dict.fromkeys(["worker", "server", "lane"], _amount)
    | dict.fromkeys(["median_us", "up_bytes_per_second", "down_bytes_per_second"], _figure)
    | {"transport": _transport, "worker_end": _link_end, "lane_end": _link_end, "verified": _flag},
    round_trips=_amount,
    messages_per_second=_figure,
    incast_rounds=_amount,
    **{f"{rate}_bytes_per_second": _figure for rate in LINK_RATES},
    **{f"{rate}_{name}": _amount for rate in LINK_RATES for name in ("line_rate_share", "rounds")},
    **_ORIGIN,
)

_OUTCOME = {"unit": _one_of("us B/s count"), "ours": _figure, "theirs": _figure, "ratio": _figure}
_comparison_heading = _object(
    dict.fromkeys(["link", "work", "peer"], _text),
    **dict.fromkeys(["id", "peer_settings", "skipped"], _text),
    **dict.fromkeys(["ratio_low", "ratio_high", "target"], _figure),
    **dict.fromkeys(["passes", "rounds"], _amount),
    **dict.fromkeys(["failed", "met"], _flag),
    **_ORIGIN,
)
_comparison_outcome = _object(_OUTCOME)


def _comparison(value: Any) -> None:
    _comparison_heading(value)
    if not value.get("skipped"):
        _comparison_outcome(value)


# The scripts of bench/training each have a time, and what else says what they ran.
TRAINING_TIMES = {"median_us": 1, "median_ms": 1000, "step_ms": 1000}
_training_fields = _object(
    {"workers": _count},
    **dict.fromkeys(TRAINING_TIMES, _figure),
    **dict.fromkeys(["model", "store", "backend", "network", "method", "transport"], _text),
    **dict.fromkeys(["size", "servers", "batch", "rounds"], _amount),
    verified=_flag,
    **_ORIGIN,
)


def _training(value: Any) -> None:
    _training_fields(value)
    _demand(any(value.get(name) for name in TRAINING_TIMES), "an object with a time")


# The lists of a run that hold measurements.
PARTS = {
    "comparisons": _comparison,
    "links": _link,
    "collectives": _collective,
    "sizes": _transfer(),
    "job": _transfer(),
    "workers": _transfer(),
    "lanes": _transfer(lanes=_count),
    "kernels": _kernel,
    "rows": _table,
    "objects": _objects,
    "training": _training,
}

_port = _object(
    {"device": _text, "fabric": _text, "usable": _flag, "emulated": _flag}
    | dict.fromkeys(["port", "gigabits", "mtu"], _amount),
    **dict.fromkeys(["firmware", "driver", "gid"], _text),
)

_finding = _object(
    {"status": _one_of("ok note warning failure"), "check": _text, "message": _text}, remedy=_text
)

_host = _object(
    dict.fromkeys(["name", "cpu", "isa"], _text)
    | {"cpus": _amount, "allowed_cpus": _amount, "emulated": _flag, "versions": _texts}
    | {"numa": _list_of(_object({"cpus": _amount, "bytes": _amount}))}
    | {"interfaces": _list_of(_object({"name": _text, "mtu": _amount})), "rdma": _list_of(_port)},
    load=_amount,
    findings=_list_of(_finding),
)

_remarks = _list_of(_object({"what": _text, "reason": _text}))
_ALWAYS = "sizes", "job", "workers", "lanes", "kernels", "comparisons"

check_runs = _list_of(
    _object(
        {"started": _text, "seconds": _amount, "quick": _flag, "options": _texts}
        | {"hosts": _list_of(_host), "peer_versions": _texts}
        | {"omissions": _remarks, "failures": _remarks}
        | {part: _list_of(PARTS[part]) for part in _ALWAYS},
        label=_text,
        commit=_text,
        **{part: _list_of(check) for part, check in PARTS.items() if part not in _ALWAYS},
    )
)


def empty_run() -> Row:
    lists: Row = {name: [] for name in (*PARTS, "hosts", "omissions", "failures")}
    return dict(started="", seconds=0, quick=False, options={}, peer_versions={}, **lists)


def rows_of(run: Row, part: str) -> list[Row]:
    return run.get(part) or []


def is_faulty(row: Row) -> bool:
    return row.get("verified") is False or row.get("failed") is True


def count_faults(run: Row) -> int:
    """The measurements that failed or gave wrong data."""
    rows = (row for part in PARTS for row in rows_of(run, part))
    return len(run["failures"]) + sum(map(is_faulty, rows))
