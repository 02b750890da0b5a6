"""Wraps a user's embedding, to give it checked inputs and standardized outputs."""

import copy
import math
from typing import Any

import torch
from torch import Tensor, nn

from otflow_ext._utils.arrays import convert_to_tensor, is_frame
from otflow_ext._utils.errors import InputTypeError, InputValueError


def copy_module(module: Any) -> nn.Module:
    """Returns a copy of the argument `embedding`, in evaluation mode."""
    if not isinstance(module, nn.Module):
        raise InputTypeError(f"embedding must be a torch.nn.Module; got {type(module).__name__}")
    for name, value in module.state_dict().items():
        if not isinstance(value, Tensor):
            raise InputTypeError(
                f"a model file holds only tensors, but the embedding's state has {name!r} of type "
                f"{type(value).__name__}"
            )
    try:
        return copy.deepcopy(module).eval()
    except RuntimeError as error:
        raise InputValueError(f"embedding must support copy.deepcopy: {error}") from error


def convert_context(context: Any) -> Tensor:
    if is_frame(context):
        raise InputTypeError(
            "an embedding takes its context by position, not by column name; pass a tensor or an "
            "array, such as frame[columns].to_numpy()"
        )
    return convert_to_tensor(context, "context")


def run_module(module: nn.Module, rows: Tensor) -> Tensor:
    """Returns the outputs for the batch `rows`, as a matrix.

    The rows get the dtype of the module's weights, except integers for a lookup table.
    """
    has_lookup = any(isinstance(m, nn.Embedding | nn.EmbeddingBag) for m in module.modules())
    if has_lookup and not rows.is_floating_point():
        dtype = torch.int64
    else:
        dtypes = (weight.dtype for weight in module.parameters() if weight.is_floating_point())
        dtype = next(dtypes, torch.promote_types(rows.dtype, torch.float32))
    outputs = module(rows.to(dtype, copy=True))  # The module may modify its argument.
    if not isinstance(outputs, Tensor) or outputs.shape[:1] != rows.shape[:1]:
        actual = tuple(outputs.shape) if isinstance(outputs, Tensor) else type(outputs).__name__
        raise InputValueError(
            f"embedding must map a context of shape {tuple(rows.shape)} to a tensor of shape "
            f"({len(rows)}, ...); got {actual}"
        )
    return outputs.reshape(len(rows), outputs.shape[1:].numel())


class ContextEmbedding(nn.Module):
    """Maps a context of shape (..., *`input_shape`) to (..., `width`), through `module`."""

    shift: Tensor
    scale: Tensor

    def __init__(self, module: nn.Module, input_shape: list[int], width: int) -> None:
        super().__init__()
        self.module, self.input_shape, self.width = module, input_shape, width
        self.register_buffer("shift", torch.zeros(width, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(width, dtype=torch.float64))

    def forward(self, context: Any) -> Tensor:
        expected = f"(..., {', '.join(map(str, self.input_shape))})"
        if context is None:
            raise InputValueError(f"the model is conditional: pass context of shape {expected}")
        device = context.device if isinstance(context, Tensor) else self.shift.device
        if device != self.shift.device:
            raise InputValueError(
                f"context is on device {device} but the model is on {self.shift.device}"
            )
        context = convert_context(context).to(device)
        batch_shape = context.shape[: max(0, context.ndim - len(self.input_shape))]
        if [*context.shape[len(batch_shape) :]] != self.input_shape:
            raise InputValueError(f"context must have shape {expected}; got {tuple(context.shape)}")
        if not batch_shape.numel():  # Many modules fail on an empty batch.
            return self.shift.expand(*batch_shape, -1)
        outputs = run_module(self.module, context.reshape(batch_shape.numel(), *self.input_shape))
        if outputs.shape[1] != self.width:
            raise InputValueError(
                f"embedding must give {self.width} values for each row; got {outputs.shape[1]}"
            )
        # The flow would replace NaN, as a blank. For an infinite context its results are NaN.
        outputs = torch.where(outputs.isnan(), math.inf, (outputs - self.shift) / self.scale)
        return outputs.reshape(*batch_shape, self.width)
