"""The schema of `torch.ops.otflow_ext.*`. Exported programs store it, so it must not change.

It has no argument for `masked`. Each operator is registered a second time for that, with a suffix.
"""

from collections.abc import Mapping, Sequence
from typing import Any

_INPUTS = "Tensor x, Tensor? context, Tensor? times, Tensor[] weights"
# Every operator takes all of these. It gets the default for those that it does not use.
_OPTION_DEFAULTS = {
    "factored": True,
    "steps": 1,
    "t0": 0.0,
    "t1": 1.0,
    "trace": "none",
    "nodes": 0,
    "add_normal": False,
    "costs": False,
    "record": False,
    "traces": False,
    "tolerance": 0.0,
    "likelihood_weight": 0.0,
    "hjb_weight": 0.0,
}
_OPTIONS = ", ".join(f"{type(value).__name__} {name}" for name, value in _OPTION_DEFAULTS.items())

MASKED_SUFFIX = "_masked"
FORWARD_SCHEMA = f"({_INPUTS}, int keep, {_OPTIONS}) -> Tensor[]"
BACKWARD_SCHEMA = f"({_INPUTS}, Tensor?[] tape, Tensor?[] cotangents, {_OPTIONS}) -> Tensor[]"


def encode_options(options: Any, schema_fields: Mapping[str, str]) -> list[Any]:
    """Convert `options` to operator arguments. `schema_fields` maps argument names to fields."""
    return [
        getattr(options, schema_fields[name]) if name in schema_fields else default
        for name, default in _OPTION_DEFAULTS.items()
    ]


def decode_options(arguments: Sequence[Any], schema_fields: Mapping[str, str]) -> dict[str, Any]:
    """Return the fields of the options that `encode_options` converted to `arguments`."""
    values = dict(zip(_OPTION_DEFAULTS, arguments, strict=True))
    return {field: values[name] for name, field in schema_fields.items()}
