"""Reads and writes model files; see docs/file-formats.md."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otflow_ext._models.potential import Potential
from otflow_ext._serialization.container import write_container
from otflow_ext._serialization.published_checkpoint import (
    PUBLISHED_VERSION,
    read_container_or_checkpoint,
)
from otflow_ext._serialization.schema import Schema
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.validation import check_number

FORMAT = "otflow_ext.OTFlow"

_FIT_PREFIX = "fit."  # of the tensors that do not belong to the potential


class SolverSettings(NamedTuple):
    tolerance: float
    max_steps: int


class _Architecture(NamedTuple):
    """The arguments of `Potential` that do not follow from the shapes of its weights."""

    context: int
    quadratic: str
    masked: bool = False

    def build_potential(self, weights: Mapping[str, Tensor]) -> Potential:
        return Potential.from_published(weights, **self._asdict())


_SETTINGS_SCHEMA = Schema(SolverSettings, {"tolerance": "tolerance", "max_steps": "max_steps"})
_ARCHITECTURE_SCHEMA = Schema(_Architecture, {"context": "context", "quadratic": "quadratic"})
# Only a masked potential has the third key, so that every release reads the files of the others.
_MASKED_SCHEMA = Schema(_Architecture, {**_ARCHITECTURE_SCHEMA.field_names, "masked": "masked"})


class ModelRecord(NamedTuple):
    """The content of a model file. Only a fitted flow has the last three fields."""

    potential: Potential
    settings: SolverSettings | None  # None in a published checkpoint
    fit_metadata: dict[str, Any] | None = None
    fit_tensors: Mapping[str, Tensor] = {}
    run_id: str | None = None  # pairs a checkpoint with its training state file


def write_model(path: AnyPath, record: ModelRecord) -> None:
    """Write `record` atomically, or raise if `read_model` would reject its potential."""
    potential = record.potential
    architecture = _Architecture(potential.context, potential.quadratic, potential.masked)
    schema = _MASKED_SCHEMA if potential.masked else _ARCHITECTURE_SCHEMA
    tensors = {name: tensor.cpu() for name, tensor in potential.get_published_weights().items()}
    architecture.build_potential(tensors)
    tensors |= {_FIT_PREFIX + name: tensor for name, tensor in record.fit_tensors.items()}
    metadata = {
        "potential": schema.to_dict(architecture),
        "settings": record.settings and _SETTINGS_SCHEMA.to_dict(record.settings),
        "fit": record.fit_metadata,
        "run_id": record.run_id,
    }
    write_container(path, FORMAT, {k: v for k, v in metadata.items() if v is not None}, tensors)


def read_model(path: AnyPath) -> ModelRecord:
    """Read a model file, or a checkpoint written by the OT-Flow authors' code."""
    version, metadata, tensors = read_container_or_checkpoint(
        path, FORMAT, "an otflow model or an OT-Flow checkpoint", checkpoint_key="state_dict"
    )
    if version == PUBLISHED_VERSION:
        return ModelRecord(_convert_published_weights(tensors, metadata["args"]), None)
    fit_keys = [key for key in tensors if key.startswith(_FIT_PREFIX) and "fit" in metadata]
    fit_tensors = {key.removeprefix(_FIT_PREFIX): tensors.pop(key) for key in fit_keys}
    saved = metadata.get("potential", {})
    is_masked_schema = isinstance(saved, Mapping) and "masked" in saved
    schema = _MASKED_SCHEMA if is_masked_schema else _ARCHITECTURE_SCHEMA
    return ModelRecord(
        schema.from_dict(saved).build_potential(tensors),
        _SETTINGS_SCHEMA.from_dict(metadata.get("settings", {})),
        metadata.get("fit"),
        fit_tensors,
        metadata.get("run_id"),
    )


def _convert_published_weights(weights: Mapping[str, Tensor], arguments: Any) -> Potential:
    """Return Φ / `arguments.alph[0]`, because the authors' velocity is −∇Φ / alph[0]."""
    alph = getattr(arguments, "alph", None)
    if not isinstance(alph, list | tuple) or not alph or check_number("alph[0]", alph[0]) <= 0:
        raise InputValueError(
            f"args.alph must start with a positive transport weight; got {alph!r}"
        )
    potential = Potential.from_published(weights)
    with torch.no_grad():
        potential.A.div_(math.sqrt(alph[0]))
        for parameter in (*potential.w.parameters(), *potential.c.parameters()):
            parameter.div_(alph[0])
    return potential
