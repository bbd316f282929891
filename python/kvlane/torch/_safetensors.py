"""safetensors' layout: the length of a header, that header in JSON, and the tensors end to end.

The package of that name makes and takes only whole copies, so it can't be used in place.

What the layout can't say is in the metadata's entry "kvlane", a JSON object of:
    tied    for a name that has no bytes of its own, the one whose tensor it shares
    dtypes  for a tensor of a type that safetensors lacks, that type; it is U8 with one more axis
    json    the names of the metadata whose values aren't strings, and so are in JSON
    added   the names of the metadata that the publisher didn't give
"""

from __future__ import annotations

import errno
import json
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import CheckpointError, OpenObject, UsageError

_METADATA, _OURS = "__metadata__", "kvlane"
_EXPECTED = {"format": "pt"}  # in the metadata, by the loaders of Hugging Face
_LENGTH_BYTES = 8
_LONGEST_HEADER = 100_000_000  # as in safetensors
_FIRST_READ = 64 << 10
_MOST_AXES = 64


def _known(names: Mapping[str, str]) -> dict[str, torch.dtype]:
    return {code: getattr(torch, name) for code, name in names.items() if hasattr(torch, name)}


_DTYPES = _known(
    {
        "BOOL": "bool",
        **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
        **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
        **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
        "BF16": "bfloat16",
        "C64": "complex64",
        "F8_E4M3": "float8_e4m3fn",
        "F8_E5M2": "float8_e5m2",
        "F8_E4M3FNUZ": "float8_e4m3fnuz",
        "F8_E5M2FNUZ": "float8_e5m2fnuz",
    }
)
_AS_BYTES = _known(
    {name: name for name in ("complex32", "complex128", "float8_e8m0fnu", "float4_e2m1fn_x2")}
)
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_NAMES_AS_BYTES = {dtype: name for name, dtype in _AS_BYTES.items()}


class Entry(NamedTuple):
    """A tensor of the object. Tied names have the same entry."""

    #: Within the object.
    offset: int
    nbytes: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    #: The one that the header lists it under.
    name: str


class Header(NamedTuple):
    entries: dict[str, Entry]
    metadata: dict[str, Any]


def encode(
    tensors: Mapping[str, Tensor], tied: Mapping[str, str], metadata: Mapping[str, Any]
) -> tuple[bytes, list[str]]:
    """The bytes before the tensors, and the order in which those follow, each aligned."""
    order = sorted(tensors, key=lambda name: -tensors[name].itemsize)
    fields: dict[str, Any] = dict.fromkeys(tensors)
    dtypes, end = {}, 0
    for name in order:
        tensor, shape = tensors[name], list(tensors[name].shape)
        if tensor.dtype in _NAMES_AS_BYTES:
            dtypes[name] = _NAMES_AS_BYTES[tensor.dtype]
            shape.append(tensor.itemsize)
        elif tensor.dtype not in _CODES:
            raise UsageError(f'"{name}" is of {tensor.dtype}, which safetensors can\'t hold')
        start, end = end, end + tensor.numel() * tensor.itemsize
        code = _CODES.get(tensor.dtype, "U8")
        fields[name] = {"dtype": code, "shape": shape, "data_offsets": [start, end]}
    if _METADATA in tensors or _METADATA in tied:
        raise UsageError(f'safetensors keeps the name "{_METADATA}" for itself')

    texts = {name: _as_text(name, value) for name, value in metadata.items()}
    in_json = [name for name, value in metadata.items() if not isinstance(value, str)]
    added = {name: text for name, text in _EXPECTED.items() if name not in texts}
    ours = {"tied": dict(tied), "dtypes": dtypes, "json": in_json, "added": list(added)}
    texts |= added | {_OURS: _as_json({name: each for name, each in ours.items() if each})}
    try:
        header = _as_json({_METADATA: texts, **fields}).encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"a name or the metadata can't be written as UTF-8: {error}") from None
    header += b" " * (-len(header) % 8)
    if len(header) > _LONGEST_HEADER:
        raise UsageError(
            f"the names and the metadata take {len(header)} bytes, and safetensors allows "
            f"{_LONGEST_HEADER}"
        )
    return len(header).to_bytes(_LENGTH_BYTES, "little") + header, order


def read_header(source: OpenObject) -> Header:
    """Anyone may have put the object. The entries that this gives cover exactly the rest of it."""
    first = source.read(nbytes=_FIRST_READ)
    start = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES], "little")
    if start > min(source.nbytes, _LENGTH_BYTES + _LONGEST_HEADER):
        raise _malformed(source, "it doesn't begin with the length of a header")
    if start > len(first):
        first += source.read(offset=len(first), nbytes=start - len(first))
    try:
        return _parse(first[_LENGTH_BYTES:start].decode(), start, source.nbytes)
    except (ValueError, RecursionError) as error:
        raise _malformed(source, str(error)) from None


def _as_json(value: object) -> str:
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False)


def _as_text(name: object, value: object) -> str:
    if not isinstance(name, str) or name == _OURS:
        raise UsageError(
            f'a name in the metadata is {name!r}, but must be a str, and not "{_OURS}"'
        )
    try:
        return value if isinstance(value, str) else json.dumps(value, default=_as_numbers)
    except (TypeError, ValueError) as error:
        raise UsageError(f'the metadata "{name}" can\'t be written as JSON: {error}') from None


def _as_numbers(value: Any) -> Any:
    """A loss or a step is often a tensor, or a scalar of NumPy's."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"it has a {type(value).__name__}")
    return value.tolist()


def _malformed(source: OpenObject, fault: str) -> CheckpointError:
    what = f'version {source.version} of object "{source.name}"'
    return CheckpointError(f"{what} is not in safetensors' layout: {fault}", errno.EBADMSG)


def _parse(text: str, start: int, size: int) -> Header:
    fields = _parse_object(text, "its header")
    metadata = fields.pop(_METADATA, None)
    metadata = _texts({} if metadata is None else metadata, "its metadata")
    ours = _parse_object(metadata.pop(_OURS, "{}"), f'its metadata "{_OURS}"')
    dtypes = _texts(ours.get("dtypes", {}), "its list of types")
    entries = {name: _entry(name, each, dtypes.get(name), start) for name, each in fields.items()}

    end = start
    for entry in sorted(entries.values(), key=lambda each: each[:2]):
        if entry.offset != end:
            raise ValueError(f"{entry.name!r:.200} doesn't begin where the tensor before it ends")
        end += entry.nbytes
    if end != size:
        raise ValueError(f"its header describes {end} bytes, but it has {size}")

    for name, owner in _texts(ours.get("tied", {}), "its list of tied names").items():
        if name in fields or owner not in fields:
            raise ValueError(f"{name!r:.200} can't be tied to {owner!r:.200}")
        entries[name] = entries[owner]
    in_json, added = (_names_in(metadata, ours, field) for field in ("json", "added"))
    given = {
        name: json.loads(text) if name in in_json else text
        for name, text in metadata.items()
        if name not in added
    }
    return Header(entries, given)


def _names_in(metadata: Mapping[str, str], ours: Mapping[str, Any], field: str) -> set[str]:
    names = ours.get(field, [])
    if isinstance(names, list) and all(type(each) is str and each in metadata for each in names):
        return set(names)
    raise ValueError(f'its list "{field}" has something other than names of the metadata')


def _parse_object(text: str, what: str) -> dict[str, Any]:
    try:
        value = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise ValueError(f"{what} isn't JSON: {error}") from None
    if not isinstance(value, dict):
        raise ValueError(f"{what} isn't a JSON object")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = {}
    for name, value in pairs:
        if name in fields:
            raise ValueError(f"its header has {name!r:.200} twice")
        fields[name] = value
    return fields


def _texts(value: Any, what: str) -> dict[str, Any]:
    if not isinstance(value, dict) or not all(isinstance(each, str) for each in value.values()):
        raise ValueError(f"{what} doesn't map names to strings")
    return value


def _sizes(value: Any, most: int) -> bool:
    if not isinstance(value, list) or len(value) > most:
        return False
    return all(type(each) is int and 0 <= each < 2**63 for each in value)


def _entry(name: str, fields: Any, true_dtype: str | None, start: int) -> Entry:
    what = f"{name!r:.200}"
    if not isinstance(fields, dict):
        raise ValueError(f"{what} has no dtype, shape and data_offsets")
    code = fields.get("dtype")
    shape, offsets = fields.get("shape", ()), fields.get("data_offsets", ())
    dtype = _DTYPES.get(code) if isinstance(code, str) else None
    if dtype is None:
        raise ValueError(f"{what} has the dtype {code!r:.40}, which kvlane or this PyTorch lacks")
    # PyTorch's strides must fit, even where there is no element.
    if not _sizes(shape, _MOST_AXES) or math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:
        raise ValueError(f"{what} has no valid shape")
    nbytes = math.prod(shape) * dtype.itemsize
    if not _sizes(offsets, 2) or len(offsets) != 2 or offsets[1] - offsets[0] != nbytes:
        raise ValueError(f"{what} has no data_offsets that span its {nbytes} bytes")
    if true_dtype is not None:
        dtype = _AS_BYTES.get(true_dtype)
        if dtype is None or code != "U8" or shape[-1:] != [dtype.itemsize]:
            raise ValueError(f"{what} can't be read as {true_dtype!r:.40}")
        shape = shape[:-1]
    return Entry(start + offsets[0], nbytes, dtype, tuple(shape), name)
