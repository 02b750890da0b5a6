"""Chooses the bounded columns whose map to the real line should be linear almost up to the bounds.

The bound transform of a `Standardizer` is nonlinear within a few times its `scale` of each bound.
At the column's own scale that is the whole interval, which distorts a tight linear relation to the
context. A column with *sharp bounds* has a fraction of its residual deviation as its scale.
"""

import math

import numpy as np
import torch
from torch import Tensor

from otflow_ext._tabular.initialization.gaussian import (
    Gaussian,
    factor_covariance,
    regress_on_context,
)
from otflow_ext._tabular.initialization.transforms import fit_standardizer, select_quantile_rows
from otflow_ext._tabular.preprocessing.columns import Table
from otflow_ext._tabular.transforms.spline import MonotoneSplines
from otflow_ext._tabular.transforms.standardizer import Standardizer

_SCALE_PER_DEVIATION = 0.25
_MIN_GAIN = 0.1  # in nats, of one column's conditional Gaussian fit
# In the column's own scale. A wider interval admits outliers, which need logarithmic tails.
_MAX_INTERVAL_WIDTH = 10.0
_END_KNOT_DISTANCE = 2.0  # from a bound, in standardized units
_INITIAL_END_SLOPE = 3.0


def find_sharp_bound_columns(table: Table, x: Tensor, context: Tensor) -> list[int]:
    """Returns the columns of the shuffled rows `x` whose likelihood gains from sharp bounds."""
    description, bounds = table.description, np.stack([table.low, table.high])
    is_supported = description.has_context_network and not (
        description.fields or table.embedded_context
    )
    if not (is_supported and np.isfinite(bounds).all(0).any()):
        return []
    subset = select_quantile_rows(x, context)
    x, context = x[subset], _normalize_columns(context[subset])
    standardizer = Standardizer(x.shape[1], is_bounded=True)

    def compute_column_nll(max_scales: Tensor | None) -> Tensor:
        fit_standardizer(standardizer, x, bounds, max_scales)
        scaled_x, log_slopes = standardizer.transform_columns(x)
        return _compute_residual_deviations(scaled_x, context).log() - log_slopes.mean(0)

    default_nll = compute_column_nll(None)
    is_narrow = standardizer.bounds.diff(dim=0)[0] <= _MAX_INTERVAL_WIDTH
    sharp_nll = compute_column_nll(compute_max_scales(x, context, [*range(x.shape[1])]))
    return (is_narrow & (default_nll - sharp_nll > _MIN_GAIN)).nonzero()[:, 0].tolist()


def compute_max_scales(x: Tensor, context: Tensor, columns: list[int]) -> Tensor:
    """Returns the `max_scales` of `fit_standardizer` that give `columns` of `x` sharp bounds."""
    max_scales = torch.full_like(x[0], torch.inf)
    if columns:
        deviations = _compute_residual_deviations(x[:, columns], _normalize_columns(context))
        max_scales[columns] = _SCALE_PER_DEVIATION * deviations
    return max_scales


def compute_bound_projection(gaussian: Gaussian, bounds: Tensor, columns: list[int]) -> Tensor:
    """Returns `ContextNetwork.bound_projection`. `bounds` are in the units of `gaussian`."""
    deviations = torch.linalg.inv(gaussian.whitening).norm(dim=0)
    low_excess = torch.cat([-gaussian.regression, (bounds[0] - gaussian.mean)[None]])
    high_excess = torch.cat([gaussian.regression, (gaussian.mean - bounds[1])[None]])
    return torch.cat([(excess / deviations).T[columns] for excess in (low_excess, high_excess)])


def steepen_end_segments(splines: MonotoneSplines, bounds: Tensor, columns: list[int]) -> None:
    """Makes the slopes of the splines of `columns` rise across each bound's nonlinear range.

    There the standardized rows have a shorter tail than the Gaussian fit. With a slope of 1, the
    excess mass would become a narrow peak at the bound.
    """
    knots, offsets = splines.knots, bounds.new_tensor([-_END_KNOT_DISTANCE, _END_KNOT_DISTANCE])
    low_knots, high_knots = bounds[:, columns, None] + offsets
    knots[columns, :2] = knots[columns, :2].minimum(low_knots)
    knots[columns, -2:] = knots[columns, -2:].maximum(high_knots)
    log_slopes = torch.zeros_like(knots)
    log_slopes[columns, 0] = log_slopes[columns, -1] = math.log(_INITIAL_END_SLOPE)
    splines.set_log_slopes(log_slopes)


def _normalize_columns(rows: Tensor) -> Tensor:
    """`regress_on_context` would ignore a column whose units are much smaller than another's."""
    deviations = rows.std(0)
    return (rows - rows.mean(0)) / torch.where(deviations > 0, deviations, 1)


def _compute_residual_deviations(x: Tensor, context: Tensor) -> Tensor:
    _, residual_factor = regress_on_context(factor_covariance(x, context), context.shape[1])
    return residual_factor.norm(dim=0)
