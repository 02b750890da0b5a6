"""Reads and writes the file of a `Transport`; see docs/file-formats.md."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops.types import Shape
from otflow_ext._ops.weight_layout import get_weight_name, get_weight_shapes
from otflow_ext._serialization.container import read_container, write_container
from otflow_ext._transport.coordinates import AffineCoordinates
from otflow_ext._transport.dual_potential import DualPotential
from otflow_ext._transport.report import REPORT_SCHEMA
from otflow_ext._transport.segment import Segment
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.errors import InputValueError

FORMAT = "otflow_ext.Transport"

_COORDINATE_KEYS = ("mean", "encoder", "decoder")  # in the order of `AffineCoordinates`


class TransportRecord(NamedTuple):
    segments: Sequence[Segment]
    times: Sequence[float]
    columns: Sequence[str]
    notes: Sequence[str]


def write_transport(path: AnyPath, record: TransportRecord) -> None:
    tensors: dict[str, Tensor] = {}
    descriptions = []
    for index, segment in enumerate(record.segments):
        named = {
            f"{side}.{key}": tensor
            for side, coordinates in (("source", segment.source), ("target", segment.target))
            for key, tensor in zip(_COORDINATE_KEYS, coordinates, strict=True)
        }
        weights = segment.potential.weights if segment.potential else []
        named |= {get_weight_name(i): weight for i, weight in enumerate(weights)}
        named |= {"scales": segment.potential.scales} if segment.potential else {}
        tensors |= {f"{index}.{key}": tensor for key, tensor in named.items()}
        descriptions.append(
            {"reversed": segment.is_reversed, "report": REPORT_SCHEMA.to_dict(segment.report)}
        )
    metadata = {"times": record.times, "columns": record.columns, "notes": record.notes}
    write_container(path, FORMAT, metadata | {"segments": descriptions}, tensors)


def read_transport(path: AnyPath) -> TransportRecord:
    """Checks the shape and dtype of every tensor."""
    _, metadata, tensors = read_container(path, FORMAT, "a transport map")
    times, columns, notes, descriptions = (
        metadata.get(key, []) for key in ("times", "columns", "notes", "segments")
    )
    is_increasing = all(start < end for start, end in itertools.pairwise(times))
    if not (descriptions and len(times) == len(descriptions) + 1 and is_increasing):
        raise InputValueError(
            f"times must be increasing, with one more than the segments; got {times}"
        )
    segments = [
        _unpack_segment(description, tensors, f"{index}.", len(columns))
        for index, description in enumerate(descriptions)
    ]
    return TransportRecord(segments, times, columns, notes)


def _unpack_segment(
    description: dict[str, Any], tensors: Mapping[str, Tensor], prefix: str, d: int
) -> Segment:
    def get_tensor(key: str, shape: Shape, dtype: torch.dtype = torch.float32) -> Tensor:
        tensor = tensors.get(prefix + key)
        if tensor is None or (tensor.shape, tensor.dtype) != (shape, dtype):
            raise InputValueError(f"{prefix}{key} must be {dtype} of shape {shape}")
        return tensor

    def get_coordinates(side: str) -> AffineCoordinates:
        keys = zip(_COORDINATE_KEYS, [(d,), (d, d), (d, d)], strict=True)
        return AffineCoordinates(*(get_tensor(f"{side}.{k}", s, torch.float64) for k, s in keys))

    report, potential = REPORT_SCHEMA.from_dict(description.get("report", {})), None
    if not report.is_linear:
        hidden = tensors.get(f"{prefix}w.weight", torch.empty(0)).numel()
        layers = sum(key.startswith(prefix) and key.endswith(".bias") for key in tensors)
        shapes = enumerate(get_weight_shapes(d + 1, hidden, max(2, layers), d + 1))
        weights = [get_tensor(get_weight_name(index), shape) for index, shape in shapes]
        potential = DualPotential(weights, get_tensor("scales", (d,)), "auto")
    is_reversed = bool(description.get("reversed"))
    return Segment(
        get_coordinates("source"), get_coordinates("target"), potential, is_reversed, report
    )
