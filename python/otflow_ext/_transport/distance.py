"""The squared Wasserstein distance, estimated by the value of the Kantorovich dual.

A gain on the fitted rows is too high, and one on held-out rows is too low by about as much, so the
estimate uses their mean.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from otflow_ext._transport.coordinates import BalancedCoordinates, balance_coordinates
from otflow_ext._transport.marginals import estimate_marginal_distance
from otflow_ext._transport.point_cloud import Estimate, PointCloud

_Z_SCORE = 2

type Clouds = tuple[PointCloud, PointCloud]
# For each set and each of several gains: row indices, and the gain's terms there.
type GainTerms = tuple[list[tuple[Tensor, Tensor]], list[tuple[Tensor, Tensor]]]


def estimate_distance(
    clouds: Clouds, coordinates: BalancedCoordinates, gain_terms: GainTerms
) -> Estimate:
    """Returns the linear map's dual value, plus the mean of the gains in `gain_terms`.

    The bias of the first is inversely proportional to the row count, so halves of the sets show it.
    If the columns' marginals prove that the distance is larger, the result is their bound.
    """

    def compute_linear_value(source: PointCloud, target: PointCloud) -> float:
        unshrunk = balance_coordinates(source, target, may_shrink=False)
        return _sum_means((source, target), unshrunk.compute_cost_terms(source, target))

    orders = [cloud.shuffle_indices() for cloud in clouds]
    halves = [[c.select_rows(o[i::2]) for c, o in zip(clouds, orders, strict=True)] for i in (0, 1)]
    linear = 2 * compute_linear_value(*clouds) - sum(compute_linear_value(*h) for h in halves) / 2
    linear_terms = coordinates.compute_cost_terms(*clouds)
    total = _sum_terms(clouds, linear_terms, gain_terms, coordinates.potential_unit)
    mean = linear + total.mean - _sum_means(clouds, linear_terms)
    bound = estimate_marginal_distance(*clouds)
    if bound.mean - mean > _Z_SCORE * math.sqrt(bound.variance + total.variance):
        return bound
    return Estimate(mean, total.variance)


def _sum_means(clouds: Clouds, terms: Sequence[Tensor]) -> float:
    return sum(float(c.probabilities @ values) for c, values in zip(clouds, terms, strict=True))


def _sum_terms(
    clouds: Clouds, linear_terms: Sequence[Tensor], gain_terms: GainTerms, gain_unit: float
) -> Estimate:
    mean, variance = 0.0, 0.0
    for cloud, terms, gains in zip(clouds, linear_terms, gain_terms, strict=True):
        parts: list[tuple[Tensor | slice, Tensor]] = [(slice(None), terms)]
        unit = gain_unit / max(1, len(gains))
        parts += [(indices, values.double() * unit) for indices, values in gains]
        influences = torch.zeros_like(terms)  # of each row on the estimate
        for indices, values in parts:
            probabilities = cloud.weights[indices] / cloud.weights[indices].sum()
            mean += (part_mean := float(probabilities @ values))
            influences[indices] += probabilities * (values - part_mean)
        variance += float(influences.square().sum())
    return Estimate(mean, variance)
