"""Conditional Gaussian fits, to complete rows and to rows with masked coordinates."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor

from otflow_ext._tabular.chunks import compute_triangular_factor
from otflow_ext._tabular.preprocessing.shrinkage import shrink_covariance
from otflow_ext._tabular.preprocessing.weights import get_mean_copy_count

_MAX_SWEEP_COUNT, _MIN_SWEEP_COUNT, _SWEEP_MULTIPLY_ADDS = 30, 3, 2e9
_MIN_SWEEP_GAIN = 0.01  # in the log-determinant of the precision
_MAX_LEVERAGE = 0.9


class Gaussian(NamedTuple):
    """A normal distribution of x with the mean `mean + context @ regression`."""

    mean: Tensor
    regression: Tensor
    whitening: Tensor

    @classmethod
    def fit(
        cls,
        x: Tensor,
        context: Tensor,
        units: Tensor | None = None,
        copy_counts: Tensor | None = None,
    ) -> Self:
        """Returns the maximum-likelihood fit, or given `units` that of `shrink_covariance`."""
        factor = factor_covariance(x, context)
        if units is not None:
            factor = shrink_covariance(x, context, factor, units, copy_counts)
        regression, residual_factor = regress_on_context(factor, context.shape[1])
        _, deviations, axes = torch.linalg.svd(residual_factor)
        whitening = axes.T / deviations.clamp(min=1e-14 * deviations[0]) @ axes
        return cls(x.mean(0) - context.mean(0) @ regression, regression, whitening)

    def whiten(self, x: Tensor, context: Tensor) -> Tensor:
        return (x - self.mean - context @ self.regression) @ self.whitening


def factor_covariance(x: Tensor, context: Tensor) -> Tensor:
    """Returns a triangular R for which RᵀR is the covariance of (context, x)."""
    mean = torch.cat([context.mean(0), x.mean(0)])
    factor = compute_triangular_factor(lambda x, c: torch.cat([c, x], 1) - mean, x, context)
    return factor / math.sqrt(len(x))


def regress_on_context(factor: Tensor, context_count: int) -> tuple[Tensor, Tensor]:
    """Returns the slopes of x in the context, and a triangular factor of the residual covariance.

    `factor` is that of `factor_covariance`.
    """
    context_factor, x_factor = factor.tensor_split([context_count], 1)
    regression = torch.linalg.pinv(context_factor, rtol=1e-6) @ x_factor
    if not context_count:
        return regression, x_factor
    return regression, torch.linalg.qr(x_factor - context_factor @ regression, "r").R


def fit_masked_gaussian(
    x: Tensor,
    is_free: Tensor,
    features: Tensor,
    ridges: Tensor,
    units: Tensor,
    is_isolated: Tensor,
    generator: torch.Generator,
    copy_counts: Tensor | None,
) -> Gaussian:
    """Returns the fit to the entries `is_free` of `x`.

    It is stochastic EM: each iteration refits, then redraws the other entries in one Gibbs sweep.

    Args:
        x: Its other entries are the starting point.
        features, ridges: The regressors, and the ridge penalty of each, in rows.
        units, copy_counts: As for `shrink_covariance`.
        is_isolated: The columns that are modelled as independent of the others.
    """
    x, (row_count, column_count) = x.clone(), x.shape
    mean_copy_count = get_mean_copy_count(copy_counts)
    ridges = ridges * mean_copy_count
    is_used = (features != 0).any(0)
    centered = (features - features.mean(0))[:, is_used]
    solver = torch.linalg.solve(centered.T @ centered + ridges[is_used].diag(), centered.T)
    masked_columns = ((~is_free).any(0) & ~is_isolated).nonzero()[:, 0].tolist()
    counts = is_free.sum(0).clamp(min=1)
    # Otherwise the regression of a column with few values on the others would interpolate them.
    columns_per_value = column_count * mean_copy_count / counts
    inflations = (1 - counts / row_count) * columns_per_value.square().clamp(max=1) + 1e-10
    ridge, logdet = (inflations * x.var(0) + 1e-30).diag(), -math.inf
    cost = row_count * column_count * (column_count + centered.shape[1])
    sweep_count = min(max(int(_SWEEP_MULTIPLY_ADDS / cost), _MIN_SWEEP_COUNT), _MAX_SWEEP_COUNT)
    for _ in range(sweep_count if masked_columns else 0):
        residuals = x - x.mean(0) - centered @ (solver @ x)
        covariance = residuals.T @ residuals / row_count
        precision = torch.linalg.inv(covariance + ridge)
        last_logdet, logdet = logdet, float(torch.linalg.slogdet(precision).logabsdet)
        if logdet - last_logdet < _MIN_SWEEP_GAIN:
            break
        for column in masked_columns:
            rows, own_precision = (~is_free[:, column]).nonzero()[:, 0], precision[column, column]
            noise = torch.randn(len(rows), generator=generator, dtype=x.dtype)
            changes = noise * own_precision.sqrt() - residuals[rows] @ precision[column]
            x[rows, column] += changes / own_precision
            residuals[rows, column] += changes / own_precision
    regression = x.new_zeros(features.shape[1], column_count).index_put((is_used,), solver @ x)
    # A new row's residual is like a leave-one-out residual.
    leverages = (centered * solver.T).sum(1, keepdim=True)
    leverages = leverages if copy_counts is None else leverages * copy_counts[:, None]
    leverages = leverages.clamp(max=_MAX_LEVERAGE)
    residuals = (x - x.mean(0) - centered @ regression[is_used]) / (1 - leverages)
    whitening = residuals.square().mean(0).rsqrt().diag()
    if len(coupled := (~is_isolated).nonzero()[:, 0]):
        fit = Gaussian.fit(residuals[:, coupled], features[:, :0], units[coupled], copy_counts)
        whitening[coupled[:, None], coupled] = fit.whitening
    return Gaussian(x.mean(0) - features.mean(0) @ regression, regression, whitening)
