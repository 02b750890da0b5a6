"""The maximum mean discrepancy between two samples."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otflow_ext._utils.arrays import (
    convert_to_table,
    convert_to_tensor,
    has_named_columns,
    make_positional_names,
    reorder_columns,
)
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.logger import logger
from otflow_ext._utils.validation import check_number

_SUBSAMPLE_ROWS = 500  # from each sample, for the default bandwidth
_CPU_CHUNK_ROWS, _GPU_CHUNK_ROWS = 512, 4096  # 2 MB and 134 MB of the kernel matrix


@torch.no_grad()
def mmd(x: Any, y: Any, bandwidth: float | None = None) -> float:
    """Estimate the squared maximum mean discrepancy (Gretton et al. 2012) between two samples.

    The kernel is exp(−|a − b|² / (2 bandwidth²)), computed in float64 and in chunks: the time is
    quadratic in the row count, and the extra memory does not grow with it.

    Args:
        x, y: Tensors, arrays or data frames of shape (rows, columns), with at least two rows each.
            They are converted as for `fit`, and two data frames are matched by column name.
        bandwidth: By default the median distance between unequal rows, in a fixed subsample of up
            to 500 rows from each sample. Pass one value to compare several models on one scale.

    Returns:
        The unbiased estimate. For two samples of one distribution its mean is zero, so it can be
        slightly negative.
    """
    (x, x_names), (y, y_names) = _convert_sample("x", x), _convert_sample("y", y)
    y = _align_columns(y, y_names, x_names)
    if x.shape[1] != y.shape[1]:
        raise InputValueError(f"x has {x.shape[1]} columns but y has {y.shape[1]}")
    if x.device != y.device:
        raise InputValueError(f"x is on device {x.device} but y is on {y.device}")
    subsample = torch.cat([_subsample_rows(x), _subsample_rows(y)])
    # Distances come from inner products, which lose precision far from the origin.
    center = subsample.median(0).values
    if bandwidth is None:
        # If few rows differ from the rest, the subsample can miss all of them.
        median_distance = _compute_median_distance(subsample - center)
        bandwidth = median_distance or _compute_max_distance(x, y, center) or 1.0
    elif check_number("bandwidth", bandwidth) <= 0:
        raise InputValueError(f"bandwidth must be positive; got {bandwidth}")

    within_samples = sum(_compute_mean_kernel(rows, None, center, bandwidth) for rows in (x, y))
    estimate = within_samples - 2 * _compute_mean_kernel(x, y, center, bandwidth)
    if not math.isfinite(estimate + bandwidth):
        raise InputValueError(
            "the squared distances between rows overflow float64; rescale x and y"
        )
    return estimate


def _convert_sample(name: str, sample: Any) -> tuple[Tensor, list[str]]:
    """Return the argument `name` as a finite matrix, and its column names if it has any."""
    column_names: list[str] = []
    if has_named_columns(sample):
        table = convert_to_table(sample, name)
        sample, column_names = table.values, table.names
        for note in table.notes:
            logger.warning("%s: %s", name, note)
    rows = convert_to_tensor(sample, name)
    rows = rows[:, None] if rows.ndim == 1 else rows
    if rows.ndim != 2 or len(rows) < 2 or not rows.shape[1]:
        raise InputValueError(
            f"{name} must have shape (rows, columns), with at least two rows; "
            f"got {tuple(rows.shape)}"
        )
    if invalid_count := sum(int((~chunk.isfinite()).any(1).sum()) for chunk in _iter_chunks(rows)):
        raise InputValueError(
            f"{name} has NaN or infinite values in {invalid_count} of its {len(rows)} rows"
        )
    return rows, column_names


def _align_columns(y: Tensor, y_names: list[str], x_names: list[str]) -> Tensor:
    """Return `y` in the column order of `x_names`, or unchanged if they match by position."""
    is_positional = make_positional_names(y.shape[1]) in (x_names, y_names)
    if set(x_names).isdisjoint(y_names) or (is_positional and set(x_names) != set(y_names)):
        return y
    return reorder_columns(y, y_names, x_names, "x and y")


def _iter_chunks(rows: Tensor, start: int = 0) -> Iterator[Tensor]:
    size = _CPU_CHUNK_ROWS if rows.is_cpu else _GPU_CHUNK_ROWS
    return (rows[index : index + size].double() for index in range(start, len(rows), size))


def _subsample_rows(rows: Tensor) -> Tensor:
    """Select rows with a fixed seed. A fixed stride could alias with a period in `rows`."""
    row_count = min(len(rows), _SUBSAMPLE_ROWS)
    indices = np.random.default_rng(0).choice(len(rows), row_count, replace=False)
    return rows[torch.from_numpy(indices)].double()


def _compute_median_distance(rows: Tensor) -> float:
    """Return the median distance between unequal `rows`, or 0 if all are equal."""
    distances = torch.pdist(rows)
    positive = distances[distances > 0]
    return float(positive.quantile(0.5)) if len(positive) else 0.0


def _compute_max_distance(x: Tensor, y: Tensor, center: Tensor) -> float:
    chunks = (chunk for rows in (x, y) for chunk in _iter_chunks(rows))
    return max(float((chunk - center).norm(dim=1).max()) for chunk in chunks)


def _compute_mean_kernel(x: Tensor, y: Tensor | None, center: Tensor, bandwidth: float) -> float:
    """Average the kernel over `x` × `y`, or over the pairs of distinct rows of `x` without `y`."""
    total, end_index = center.new_zeros(()), 0
    for chunk in _iter_chunks(x):
        left = (chunk - center) / bandwidth
        end_index += len(left)
        if y is None:
            total += compute_gaussian_kernel(left, left).triu_(1).sum()
        for right in _iter_chunks(x, end_index) if y is None else _iter_chunks(y):
            total += compute_gaussian_kernel(left, (right - center) / bandwidth).sum()
    return float(total) / (math.comb(len(x), 2) if y is None else len(x) * len(y))


def compute_gaussian_kernel(left: Tensor, right: Tensor) -> Tensor:
    """Return exp(−|a − b|² / 2) for each row a of `left` and b of `right`."""
    exponent = (left @ right.T).sub_(left.square().sum(1, keepdim=True) / 2)
    return exponent.sub_(right.square().sum(1) / 2).clamp_(max=0).exp_()
