"""One-dimensional transport of each column, which stays informative when there are many columns."""

import math

import torch
from torch import Tensor

from otflow_ext._transport.point_cloud import Estimate, PointCloud

_MAX_ROWS, _GROUP_COUNT = 10_000, 8
_MIN_COLUMN_MISMATCH = 0.05  # in standard deviations; a smaller one is negligible
_NOISE_FACTOR = 3


def _couple_quantiles(first: PointCloud, second: PointCloud) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the pieces of each column's monotone coupling: their masses and their two values."""
    values, orders = zip(*(c.rows.T.contiguous().sort() for c in (first, second)), strict=True)
    levels = [c.probabilities[o].cumsum(1) for c, o in zip((first, second), orders, strict=True)]
    ends = torch.cat(levels, 1).sort().values
    masses = ends.diff(dim=1, prepend=torch.zeros_like(ends[:, :1]))
    first_values, second_values = (
        value.gather(1, torch.searchsorted(level, ends - masses / 2).clamp(max=level.shape[1] - 1))
        for value, level in zip(values, levels, strict=True)
    )
    return masses, first_values, second_values


def find_mismatched_columns(mapped: PointCloud, target: PointCloud) -> list[int]:
    """Returns the columns whose 1-Wasserstein distance is neither negligible nor noise."""
    masses, mapped_values, target_values = _couple_quantiles(mapped, target)
    distances = (masses * (mapped_values - target_values).abs()).sum(1)
    # For equal distributions, the expected distance is below ∫√(F(1 − F)) dx · √(1/n + 1/m).
    levels = masses.cumsum(1)[:, :-1]
    spreads = (levels * (1 - levels)).clamp(min=0).sqrt()
    noise = (spreads * (mapped_values + target_values).diff(dim=1) / 2).sum(1)
    noise *= math.sqrt(1 / mapped.effective_row_count + 1 / target.effective_row_count)
    deviations = target.compute_moments()[1].diag().sqrt()
    limits = _MIN_COLUMN_MISMATCH * deviations + _NOISE_FACTOR * noise
    return ((distances > limits) & (deviations > 0)).nonzero()[:, 0].tolist()


def estimate_marginal_distance(source: PointCloud, target: PointCloud) -> Estimate:
    """Returns the sum of the columns' squared distances, which is a lower bound of W₂².

    Disjoint groups of rows give its variance, and its bias, which falls with the row count.
    """

    def compute_sum(first: PointCloud, second: PointCloud) -> Tensor:
        masses, first_values, second_values = _couple_quantiles(first, second)
        return (masses * (first_values - second_values).square()).sum()

    source, target = (c.select_rows(c.shuffle_indices()[:_MAX_ROWS]) for c in (source, target))
    groups = [slice(start, None, _GROUP_COUNT) for start in range(_GROUP_COUNT)]
    sums = torch.stack([compute_sum(source.select_rows(g), target.select_rows(g)) for g in groups])
    total = compute_sum(source, target)
    # For discrete columns, the bias falls only with the square root of the row count.
    bias = (sums.mean() - total).clamp(min=0) / (math.sqrt(_GROUP_COUNT) - 1)
    return Estimate(float(total - bias), float(sums.var()) / _GROUP_COUNT)
