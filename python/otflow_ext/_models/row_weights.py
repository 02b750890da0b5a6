"""The argument `weights` of a loss or a fit, which has one non-negative number for each row."""

import math
from typing import Any

import torch
from torch import Tensor

from otflow_ext._utils.arrays import convert_to_tensor
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.torch_compat import can_read_values


def convert_row_weights(weights: Any, batch_shape: tuple[int, ...], name: str) -> Tensor:
    """Return the tensor or array-like `weights` as a float64 vector. `name` is for errors.

    Where values cannot be read, as under `torch.compile`, an invalid weight becomes NaN.
    """
    values = convert_to_tensor(weights, name).double()
    if values.shape != batch_shape:
        raise InputValueError(
            f"{name} must have shape {tuple(batch_shape)}, with one value for each row; "
            f"got {tuple(values.shape)}"
        )
    values = values.flatten()
    is_valid = (values >= 0) & (values < math.inf)
    if not can_read_values(values):
        return torch.where(is_valid, values, math.nan)
    if not is_valid.all():
        index = int(is_valid.byte().argmin())
        value = values[index].item()
        requirement = "non-negative" if math.isfinite(value) else "finite"
        raise InputValueError(f"{name} must be {requirement}; got {value:g} at index {index}")
    if not values.any():
        raise InputValueError(f"{name} must have a positive value; all {len(values)} are zero")
    return values


def compute_weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Return the mean of `values`, with the result of `convert_row_weights` or with None."""
    if weights is None:
        return values.mean()
    weights = weights / weights.detach().max()  # The sum could overflow.
    return (values * (weights / weights.sum()).to(values)).sum()


def replace_zero_weight_rows(rows: Tensor, weights: Tensor) -> Tensor:
    """Return the matrix `rows`, with the row of the largest weight for each row of weight 0.

    Multiplying by 0 would not remove a NaN from the loss or from its gradient.
    """
    weights = weights.to(rows.device)
    return torch.where(weights[:, None] > 0, rows, rows.index_select(0, weights.argmax()[None]))
