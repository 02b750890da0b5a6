"""Balanced coordinates, in which the linear optimal map between two sets is the identity.

The optimal map maximizes E[xᵀy], so it is unchanged by p = Lx and q = L⁻ᵀy. One choice of L gives
both sets the same diagonal covariance; see "Method" in docs/transport.md.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._transport.point_cloud import PointCloud

_NULL_VARIANCE = 1e-9  # an eigenvalue of the correlation matrix
_MIN_ROWS_PER_COLUMN = 3  # Below it, the correlations are shrunk.
# Smaller variances are raised, which changes the cost by at most this fraction of the largest.
_MIN_VARIANCE_RATIO = 1e-6
# Beyond this range of the columns' variances, the SVD loses the small ones. They then get weights
# that narrow the largest gaps, which changes the cost by about the ratio across such a gap.
_MAX_VARIANCE_RANGE = 1e12


class AffineCoordinates(NamedTuple):
    """The map between one set's units and the balanced coordinates, in float64."""

    mean: Tensor  # (d,)
    encoder: Tensor  # (d, d)
    decoder: Tensor  # (d, d), the inverse of `encoder`

    def encode(self, x: Tensor) -> Tensor:
        return (x - self.mean) @ self.encoder

    def decode(self, p: Tensor) -> Tensor:
        return torch.addmm(self.mean, p, self.decoder)


class BalancedCoordinates(NamedTuple):
    source: AffineCoordinates
    target: AffineCoordinates
    scales: Tensor  # (d,): the standard deviations, descending, with a mean square near 1
    cost_weights: Tensor  # (d,): (x − x̄)ᵀ(y − ȳ) is the sum of cost_weights · p · q
    column_weights: Tensor  # (d,): those of the columns in that product; see `_MAX_VARIANCE_RANGE`
    potential_unit: float  # the size, in squared distance, of 1 in a potential

    def compute_column_directions(self, of_target: bool) -> Tensor:
        """Returns a unit vector for each of a set's columns, from the largest to the smallest.

        Its product with p / scales is the standardized column.
        """
        source, target = (c.decoder.T * self.scales for c in (self.source, self.target))
        order = (source.norm(dim=1) * target.norm(dim=1)).argsort(descending=True)
        directions = (target if of_target else source)[order]
        return directions / directions.norm(dim=1, keepdim=True)

    def compute_cost_terms(self, source: PointCloud, target: PointCloud) -> tuple[Tensor, Tensor]:
        """Returns the linear map's Kantorovich potentials f and g at the rows of the two sets.

        f(x) + g(y) ≤ |x − y|², with equality where y is the image of x.
        """
        shift, terms = self.source.mean - self.target.mean, []
        for cloud, coordinates, sign in ((source, self.source, 1), (target, self.target, -1)):
            offsets = cloud.rows - coordinates.mean
            quadratic = (
                offsets.square() @ self.column_weights
                - (offsets @ coordinates.encoder).square() @ self.cost_weights
            )
            terms.append(quadratic + 2 * sign * (offsets @ shift) + shift.square().sum() / 2)
        return terms[0], terms[1]


def needs_shrinkage(cloud: PointCloud) -> bool:
    return cloud.effective_row_count < _MIN_ROWS_PER_COLUMN * cloud.rows.shape[1]


def balance_coordinates(
    source: PointCloud, target: PointCloud, may_shrink: bool = True
) -> BalancedCoordinates:
    source_mean, source_covariance = source.compute_moments()
    target_mean, target_covariance = target.compute_moments()
    source_factor, source_inverse = _factor_covariance(
        source, source_mean, source_covariance, target_covariance, may_shrink
    )
    target_factor, target_inverse = _factor_covariance(
        target, target_mean, target_covariance, source_covariance, may_shrink
    )
    column_weights = _compute_column_weights(source_factor.norm(dim=0) * target_factor.norm(dim=0))
    left, variances, right = torch.linalg.svd(source_factor * column_weights @ target_factor.T)
    scales = (variances.clamp(min=_MIN_VARIANCE_RATIO * variances[0]) / variances.mean()).sqrt()

    def rotate(mean: Tensor, factor: Tensor, inverse: Tensor, basis: Tensor) -> AffineCoordinates:
        return AffineCoordinates(mean, inverse @ basis * scales, (basis / scales).T @ factor)

    return BalancedCoordinates(
        rotate(source_mean, source_factor, source_inverse, left),
        rotate(target_mean, target_factor, target_inverse, right.T),
        scales,
        variances / scales.square(),
        column_weights,
        2 * float(variances.mean()),
    )


def _compute_column_weights(variances: Tensor) -> Tensor:
    """Returns weights that keep the order of `variances`, and limit their range."""
    logs, order = variances.log().sort(descending=True)
    gaps, limit = -logs.diff(), math.log(_MAX_VARIANCE_RANGE)
    weights = torch.ones_like(variances)
    if gaps.sum() > limit:
        caps = torch.linspace(0, limit, 1000).to(gaps)
        cap = caps[gaps.clamp(max=caps[:, None]).sum(1) <= limit][-1]
        weights[order[1:]] = (gaps - cap).relu().cumsum(0).exp()
    return weights


def _factor_covariance(
    cloud: PointCloud, mean: Tensor, covariance: Tensor, other_covariance: Tensor, may_shrink: bool
) -> tuple[Tensor, Tensor]:
    """Returns R and R⁻¹, where RᵀR is `covariance`, made regular.

    A direction without variance gets that of `other_covariance`. The linear map then translates a
    new row along it, where a small ridge would multiply it by a large number.
    """
    units = torch.where(covariance.diag() > 0, covariance.diag(), other_covariance.diag()).sqrt()
    units = torch.where(units > 0, units, units[units > 0].min() if units.any() else 1)
    correlation, other = (
        matrix / units / units[:, None] for matrix in (covariance, other_covariance)
    )
    if may_shrink and needs_shrinkage(cloud):
        correlation = _shrink_correlation(correlation, (cloud.rows - mean) / units, cloud)
    variances, basis = torch.linalg.eigh(correlation)
    other_variances = (basis * (other @ basis)).sum(0).clamp(min=_NULL_VARIANCE)
    deviations = torch.where(variances > _NULL_VARIANCE, variances, other_variances).sqrt()
    return (basis * deviations).T * units, basis / deviations / units[:, None]


def _shrink_correlation(correlation: Tensor, z_scores: Tensor, cloud: PointCloud) -> Tensor:
    """Shrinks towards the diagonal, with the intensity of Ledoit and Wolf (2004)."""
    diagonal = correlation.diag().diag()
    squared_errors = (
        z_scores.square().sum(1).square()
        - 2 * (z_scores * (z_scores @ correlation)).sum(1)
        + correlation.square().sum()
    )
    noise = cloud.probabilities.square() @ squared_errors
    intensity = (noise / (correlation - diagonal).square().sum()).nan_to_num(1).clamp(0, 1)
    return correlation.lerp(diagonal, intensity)
