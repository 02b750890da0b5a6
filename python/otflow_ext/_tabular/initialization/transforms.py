"""Fits the buffers of the standardizers and of the learned transform."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from otflow_ext._tabular.chunks import map_chunks
from otflow_ext._tabular.initialization.gaussian import (
    Gaussian,
)
from otflow_ext._tabular.preprocessing.columns import Table
from otflow_ext._tabular.preprocessing.quantization import compute_central_range
from otflow_ext._tabular.transforms.encoder import TableEncoder
from otflow_ext._tabular.transforms.standardizer import UNBOUNDED, Standardizer
from otflow_ext._utils.arrays import Matrix

_NO_BOUNDS = np.array([[-math.inf], [math.inf]])
_QUANTILE_ROW_COUNT = 10_000
_NORMAL_CENTRAL_RANGE = 3.29  # of the central 90% of a standard normal
_TAIL_FRACTIONS = (0.0, 0.05)  # candidates for the rows at each end that tail thresholds ignore
_MIN_OUTLIER_DISTANCE = math.log1p(30)  # 30 scale units beyond a threshold, after the logarithm
_DISTANT_ROW_WEIGHT, _MIN_DISTANT_ROW_COUNT = 0.01, 3
_MIN_MODE_FRACTION = 0.96  # of the rows; below it, the others get three knots without oversampling
_MARGINAL_LR_SCALE, _RADIAL_LR_SCALE = 3.0, 2.0  # relative to the potential's learning rate


def select_quantile_rows(x: Tensor, context: Tensor) -> Tensor:
    """Quantiles need only a subset of the shuffled rows, provided that it has the extremes."""
    extremes = [end.indices for part in (x, context) for end in (part.min(0), part.max(0))]
    return torch.cat([torch.arange(min(len(x), _QUANTILE_ROW_COUNT)), *extremes]).unique()


def fit_standardizers(
    encoder: TableEncoder,
    table: Table,
    x: Tensor,
    context: Tensor,
    compute_nll: Callable[[], float],
    max_scales: Tensor | None = None,
) -> None:
    """Fits both standardizers to complete rows.

    `compute_nll` returns the NLL of a Gaussian fit after the standardizers, up to a constant.
    A finite entry of `max_scales` limits the scale of that column of `x`, and disables its tails.
    """
    standardizer, context_standardizer = encoder.standardizer, encoder.context_standardizer
    x_candidates = fit_standardizer(standardizer, x, np.stack([table.low, table.high]), max_scales)
    context_candidates = fit_standardizer(context_standardizer, context, _NO_BOUNDS)

    def compute_candidate_nll(thresholds: tuple[Tensor, Tensor]) -> float:
        standardizer.tail_thresholds, context_standardizer.tail_thresholds = thresholds
        return compute_nll()

    # Logarithmic tails help a column with outliers, but distort a tight linear relation between
    # long-tailed columns, so the likelihood selects the thresholds.
    standardizer.tail_thresholds, context_standardizer.tail_thresholds = min(
        zip(x_candidates, context_candidates, strict=True), key=compute_candidate_nll
    )


def reset_learned_transform(
    encoder: TableEncoder, table: Table, gaussian: Gaussian, scaled_x: Tensor, radii: Tensor
) -> None:
    """Sets the whitening, and the knots for the rows `scaled_x` and the whitened norms `radii`."""
    transform, thresholds = encoder.learned_transform, encoder.standardizer.tail_thresholds
    transform.mean, transform.regression, transform.whitening = gaussian
    # Whitening amplifies any change to a column that the others predict well.
    amplifications = (gaussian.whitening * scaled_x.std(0)).norm(dim=0)
    knot_values = _oversample_distant_rows(scaled_x, thresholds, table.x)
    transform.marginal.initialize_knots(knot_values, _MARGINAL_LR_SCALE / amplifications)
    transform.radial.initialize_knots(radii[:, None], radii.new_tensor([_RADIAL_LR_SCALE]))
    transform.radial.knots[0, 0] = 0


def fit_standardizer(
    standardizer: Standardizer, x: Tensor, bounds: Matrix, max_scales: Tensor | None = None
) -> list[Tensor]:
    """Sets the shift, scale and bounds, and returns tail thresholds for each tail fraction."""
    if not x.shape[1]:
        return [standardizer.tail_thresholds] * len(_TAIL_FRACTIONS)
    # Order statistics are much faster on sorted input.
    columns = np.sort(np.ascontiguousarray(x.numpy().T))
    standardizer.shift = torch.from_numpy(np.median(columns, axis=1))
    standardizer.scale = x.new_tensor(
        [compute_central_range(column) / _NORMAL_CENTRAL_RANGE for column in columns]
    )
    if max_scales is not None:
        standardizer.scale = standardizer.scale.minimum(max_scales)
    scaled_bounds = (torch.from_numpy(bounds) - standardizer.shift) / standardizer.scale
    standardizer.bounds = scaled_bounds.clamp(-UNBOUNDED, UNBOUNDED)
    standardizer.tail_thresholds = x.new_tensor(_NO_BOUNDS)
    sorted_x = torch.from_numpy(columns.T)
    scaled_x, _ = map_chunks(lambda rows, _: standardizer(rows), sorted_x, x[:, :0])
    levels = [[fraction, 1 - fraction] for fraction in _TAIL_FRACTIONS]
    intervals = torch.from_numpy(np.quantile(scaled_x.numpy(), levels, axis=0))
    signs = x.new_tensor([[-1], [1]])
    candidates = [interval + signs * interval.diff(dim=0).clamp(min=1) for interval in intervals]
    if max_scales is None:
        return candidates
    # The inverse of a logarithmic tail grows by a factor of e for each unit of the small scale.
    return [torch.where(max_scales.isfinite(), signs * UNBOUNDED, pair) for pair in candidates]


def _oversample_distant_rows(scaled_x: Tensor, thresholds: Tensor, raw_x: Matrix) -> Tensor:
    """Returns the values whose quantiles are the knots, up to half of them from distant rows.

    If a column of `raw_x` is 99% one value, its other rows can lie far beyond `thresholds`, all in
    the spline's last segment. That segment's small slope would continue past them, where the
    inverse of the logarithm gives samples of 1e15. Other columns of `scaled_x` are unchanged.
    """
    columns = scaled_x.numpy().T.copy()
    for column, raw_column, (low, high) in zip(
        columns, raw_x.T, thresholds.T.tolist(), strict=True
    ):
        distances = np.maximum(low - column, column - high)
        count = int((distances > 0).sum())
        if (
            count < _MIN_DISTANT_ROW_COUNT
            or np.median(distances[distances > 0]) < _MIN_OUTLIER_DISTANCE
            or (raw_column == np.median(raw_column)).mean() < _MIN_MODE_FRACTION
        ):
            continue
        order, fraction = column.argsort(), min(0.5, count * _DISTANT_ROW_WEIGHT)
        weights = np.where(
            distances[order] > 0, fraction / count, (1 - fraction) / (len(column) - count)
        )
        ranks = weights.cumsum() - weights / 2
        column[:] = np.interp(np.linspace(0, 1, len(column)), ranks, column[order])
    return torch.from_numpy(columns.T)
