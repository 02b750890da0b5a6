"""How far mapped rows are from the target's: a relative maximum mean discrepancy, with weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from otflow_ext._models.mmd import compute_gaussian_kernel
from otflow_ext._transport.point_cloud import Estimate, PointCloud

MAX_COMPARED_ROWS = 2000  # of each set in each fold
_BANDWIDTH_QUANTILE = 0.05  # of the distances between target rows
_BANDWIDTH_ROWS = 500
_MAX_Z_SCORE = 1e4  # Distances come from inner products, which lose precision beyond it.


class MismatchEstimator:
    """Estimates ‖ρ − τ‖² / ‖τ‖², where ρ and τ are two sets' densities after Gaussian smoothing.

    Only rows of one fold are compared, because its map was fitted to the rows of the other folds.

    Args:
        target: Samples of τ. They set the bandwidth of each column, so that small columns count.
        target_folds: The held-out samples of τ in each fold, in random order.
    """

    def __init__(self, target: PointCloud, target_folds: Sequence[PointCloud]) -> None:
        self._mean, covariance = target.compute_moments()
        deviations = covariance.diag().sqrt()
        self._bandwidths = torch.where(deviations > 0, deviations, torch.inf)
        distances = torch.pdist(
            self._standardize(target.select_rows(target.shuffle_indices()[:_BANDWIDTH_ROWS])).rows
        )
        if (is_positive := distances > 0).any():
            self._bandwidths *= distances[is_positive].quantile(_BANDWIDTH_QUANTILE)
        self._targets = list(map(self._standardize, target_folds))
        self._target_norm, self._kernel_variance = 0.0, 0.0
        for fold in self._targets:
            kernel, probabilities = (
                compute_gaussian_kernel(fold.rows, fold.rows),
                fold.probabilities,
            )
            self._target_norm += _average_distinct_pairs(kernel, probabilities)
            row_means = kernel @ probabilities
            kernel.sub_(row_means).sub_(row_means[:, None]).add_(row_means @ probabilities)
            self._kernel_variance += _average_distinct_pairs(kernel.square_(), probabilities) / len(
                target_folds
            )

    def estimate(self, mapped_folds: Sequence[PointCloud]) -> Estimate:
        """Returns the estimate for these samples of ρ, and its variance if ρ were τ."""
        total, variance = self._target_norm, 0.0
        for mapped, target in zip(map(self._standardize, mapped_folds), self._targets, strict=True):
            rows, probabilities = mapped.rows, mapped.probabilities
            total += _average_distinct_pairs(compute_gaussian_kernel(rows, rows), probabilities)
            total -= 2 * float(
                probabilities @ compute_gaussian_kernel(rows, target.rows) @ target.probabilities
            )
            inverse_count = 1 / mapped.effective_row_count + 1 / target.effective_row_count
            variance += 2 * inverse_count**2 * self._kernel_variance
        # A few rows can all be far apart, although 5% of all pairs are within one bandwidth.
        norm = max(self._target_norm, len(self._targets) * _BANDWIDTH_QUANTILE / 2)
        return Estimate(total / norm, variance / norm**2)

    def _standardize(self, cloud: PointCloud) -> PointCloud:
        rows, weights = cloud.select_rows(slice(MAX_COMPARED_ROWS))
        return PointCloud(
            ((rows - self._mean) / self._bandwidths).clamp(-_MAX_Z_SCORE, _MAX_Z_SCORE), weights
        )


def _average_distinct_pairs(kernel: Tensor, probabilities: Tensor) -> float:
    pair_weights = torch.outer(probabilities, probabilities).fill_diagonal_(0)
    return float(pair_weights.flatten() @ kernel.flatten() / pair_weights.sum().clamp(min=1e-300))
