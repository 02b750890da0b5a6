"""ONNX export. The submodules import onnx, so they are loaded on first use."""

import importlib.util

from torch import Tensor

from otflow_ext._models.flow import OTFlow
from otflow_ext._tabular.embedding.flow import EmbeddedFlow
from otflow_ext._utils.atomic_write import AnyPath, write_atomically
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.validation import MAX_STEPS, check_count

_METHODS = ("log_prob", "sample")
_MIN_ADAPTIVE_STEPS = 8  # Error control also solves with a half and a quarter of the steps.


def export_onnx(
    flow: OTFlow,
    path: AnyPath,
    rows: Tensor | None = None,
    context: Tensor | None = None,
    *,
    method: str = "log_prob",
    steps: int | None = None,
) -> int:
    """Write scoring or sampling as a float32 ONNX model with a dynamic batch.

    Without `steps`, the model doubles each row's step count until the row meets `flow.tolerance`,
    and returns NaN for a row that has not met it once the count reaches `flow.max_steps`.
    A model from `fit` works in the data's units, so its `x` and `context` are float64. They
    hold codes for text and NaN for blanks, and the file's metadata has the labels.

    Args:
        flow: The model.
        path: The file to write.
        rows, context: Typical data, on which the initial step count is calibrated.
        method: "log_prob" maps the input `x` to `log_prob`. "sample" maps standard normal `noise`
            to `x`. A conditional flow also takes `context`, with one row for each input row.
        steps: A fixed step count for every row, with no error control.

    Returns:
        The fixed or initial step count, which is also in the file's metadata.
    """
    if not all(map(importlib.util.find_spec, ("onnx", "onnxscript"))):
        raise ImportError("ONNX export needs the packages onnx and onnxscript")
    if isinstance(flow, EmbeddedFlow):
        raise InputTypeError(
            "export flow.conditional_flow, whose context is flow.embed(context); an embedding "
            "needs its own torch.onnx.export"
        )
    if not isinstance(flow, OTFlow):
        raise InputTypeError(f"flow must be an OTFlow; got {type(flow).__name__}")
    if method not in _METHODS:
        raise InputValueError(f"method must be one of {_METHODS}; got {method!r}")
    if rows is not None and steps is not None:
        raise InputValueError(
            "pass either rows, to calibrate the step count on, or steps, but not both"
        )
    from otflow_ext._io.onnx_export.model import build_model

    is_adaptive, is_sampling = steps is None, method == "sample"
    if steps is None:
        steps = 1 if rows is None else flow.calibrate_steps(rows, context, sampling=is_sampling)
        steps = max(steps, _MIN_ADAPTIVE_STEPS)
    steps = check_count("steps", steps, 1, MAX_STEPS)
    write_atomically(path, build_model(flow, steps, is_adaptive, is_sampling).SerializeToString())
    return steps
