"""Weighted sample sets: and their moments."""

import math
from typing import NamedTuple, Self

import torch
from torch import Tensor


class Estimate(NamedTuple):
    mean: float
    variance: float  # of `mean`

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.variance)


class PointCloud(NamedTuple):
    rows: Tensor  # (row_count, d)
    weights: Tensor  # (row_count,), positive and in float64; their sum is arbitrary

    def select_rows(self, index: Tensor | slice) -> Self:
        return type(self)(self.rows[index], self.weights[index])

    def shuffle_indices(self) -> Tensor:
        return torch.randperm(len(self.rows), device=self.rows.device)

    @property
    def probabilities(self) -> Tensor:
        return self.weights / self.weights.sum()

    @property
    def effective_row_count(self) -> float:
        return float(1 / self.probabilities.square().sum())

    def compute_deviations(self) -> tuple[Tensor, Tensor]:
        """Returns the mean, and each row's offset from it times the root of its probability.

        The offsets in a constant column are exactly 0.
        """
        probabilities, offsets = self.probabilities, self.rows - self.rows[0]
        mean_offset = probabilities @ offsets
        return self.rows[0] + mean_offset, offsets.sub_(mean_offset).mul_(
            probabilities.sqrt()[:, None]
        )

    def compute_moments(self) -> tuple[Tensor, Tensor]:
        """Returns the mean and the covariance."""
        mean, deviations = self.compute_deviations()
        return mean, deviations.T @ deviations


def concatenate_clouds(clouds: list[PointCloud]) -> PointCloud:
    return PointCloud(*map(torch.cat, zip(*clouds, strict=True)))
