"""The safetensors container of every file that the package saves; see docs/file-formats.md."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Mapping
from typing import IO, Any, NamedTuple

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from otflow_ext._utils.atomic_write import AnyPath, write_atomically
from otflow_ext._utils.errors import InputValueError

VERSION = 2

_READABLE_VERSIONS = [str(version) for version in range(1, VERSION + 1)]
_LENGTH_BYTES = 8  # The file starts with the length of its JSON header.
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit
_FLOAT_TAG = "$float"
_RESERVED_KEYS = ("format", "version", "checksum")


class Container(NamedTuple):
    version: int
    metadata: dict[str, Any]  # decoded from JSON
    tensors: dict[str, Tensor]  # on the CPU


def write_container(
    path: AnyPath,
    format_name: str,
    metadata: Mapping[str, Any],
    tensors: Mapping[str, Tensor],
    mode_source: AnyPath | None = None,
) -> None:
    """Write `path` atomically, with a checksum. Each value of `metadata` becomes strict JSON.

    A new file gets the permissions of `mode_source`, if that exists.
    """
    copies = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, t in tensors.items()
    }
    entries = {
        key: json.dumps(_tag_non_finite(value), allow_nan=False) for key, value in metadata.items()
    }
    entries |= {"format": format_name, "version": str(VERSION)}
    entries["checksum"] = _compute_checksum(entries, copies)
    write_atomically(path, safetensors.torch.save(copies, entries), mode_source)


def read_container(
    path: AnyPath, format_name: str, description: str, *, allow_unlabelled: bool = False
) -> Container:
    """Read a file of `format_name` and verify its checksum, which version 1 does not have.

    Args:
        description: Completes the error "it is not …" for a file of another format.
        allow_unlabelled: Whether a safetensors file without metadata counts as version 1.
    """
    # One descriptor for header and tensors, because a running fit may replace `path` meanwhile.
    with open(path, "rb") as file:
        entries = _read_entries(file, description)
        if allow_unlabelled and not entries:
            entries = {"format": format_name, "version": "1"}
        if entries.get("format") != format_name:
            raise InputValueError(f"it is a safetensors file, but not {description}")
        version = entries.get("version")
        if version not in _READABLE_VERSIONS:
            raise InputValueError(
                f"it has format version {version} and this release reads 1 to {VERSION}; "
                "a newer file needs a newer otflow_ext"
            )
        file.seek(0)
        try:
            # This checks every size in the header against the length of the file.
            tensors = safetensors.torch.load(file.read())
        except (safetensors.SafetensorError, KeyError) as error:  # KeyError: an unknown dtype
            raise InputValueError(f"it is truncated or damaged ({error})") from error
    checksum = entries.pop("checksum", None)
    if (version != "1" or checksum) and checksum != _compute_checksum(entries, tensors):
        raise InputValueError("it is damaged: its content does not match its checksum")
    metadata = {
        key: _parse_json(text) for key, text in entries.items() if key not in _RESERVED_KEYS
    }
    # The clones own aligned, resizable memory.
    return Container(int(version), metadata, {name: t.clone() for name, t in tensors.items()})


def read_format_name(path: AnyPath) -> str | None:
    """Return the `format_name` of the container `path`, or None for any other file."""
    with open(path, "rb") as file, contextlib.suppress(InputValueError):
        return _read_entries(file, "a container").get("format")
    return None


def has_container_header(start: bytes) -> bool:
    """Return whether a file whose first 9 or more bytes are `start` can be a safetensors file."""
    return start[_LENGTH_BYTES : _LENGTH_BYTES + 1] == b"{"


def _read_entries(file: IO[bytes], description: str) -> dict[str, str]:
    """Return the header's metadata, which safetensors can read only from a path."""
    start = file.read(_LENGTH_BYTES + 1)
    if not has_container_header(start):
        raise InputValueError(f"it is not {description}, or it is truncated")
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > min(_MAX_HEADER_BYTES, os.fstat(file.fileno()).st_size):
        raise InputValueError(f"it is truncated or damaged: its header claims {length} bytes")
    file.seek(_LENGTH_BYTES)
    entries = _parse_json(file.read(length)).get("__metadata__")
    return entries if isinstance(entries, dict) else {}


def _parse_json(text: str | bytes) -> Any:
    try:
        return json.loads(text, object_hook=_untag_non_finite)
    except (ValueError, RecursionError) as error:
        raise InputValueError(
            f"it is truncated or damaged: its header is not JSON ({error})"
        ) from error


def _compute_checksum(entries: Mapping[str, str], tensors: Mapping[str, Tensor]) -> str:
    layout = {
        name: [str(tensor.dtype).removeprefix("torch."), list(tensor.shape)]
        for name, tensor in tensors.items()
    }
    digest = hashlib.sha256(json.dumps([entries, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            digest.update(tensors[name].flatten().view(torch.uint8).numpy().data)
    return f"sha256:{digest.hexdigest()}"


def _tag_non_finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, by objects such as {"$float": "nan"}."""
    if isinstance(value, dict):
        return {key: _tag_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_tag_non_finite(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {_FLOAT_TAG: str(float(value))}
    return value


def _untag_non_finite(fields: dict[str, Any]) -> Any:
    return float(fields[_FLOAT_TAG]) if isinstance(fields.get(_FLOAT_TAG), str) else fields
