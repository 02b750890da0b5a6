"""The folds of cross-validation: their held-out rows, and batches of their training rows."""

import math

import torch
from torch import Tensor

from otflow_ext._transport.point_cloud import Estimate, PointCloud

_MAX_FOLD_COUNT = 5
_POOLED_VALIDATION_ROWS = 2000  # Folds are added until they hold this many rows together.
_MAX_FOLD_ROWS = 8192
_MIN_DISTINCT_ROWS = 15  # With fewer, equal rows are taken for point masses instead of copies.
_RIDGE = 0.05  # added to whitened covariances, which can be singular


def count_folds(row_count: int) -> int:
    """Returns how many folds are held out in turn, if the smaller set has `row_count` rows."""
    return min(_MAX_FOLD_COUNT, math.ceil(_POOLED_VALIDATION_ROWS / _get_fold_size(row_count)))


def _group_copies(rows: Tensor) -> Tensor:
    """Returns a group number for each row, which equal rows share.

    A group stays in one fold, because validation would otherwise reward memorizing it.
    """
    keys, groups = (rows * torch.randn_like(rows[0])).sum(1).unique(return_inverse=True)
    return (
        groups if len(keys) >= _MIN_DISTINCT_ROWS else torch.arange(len(rows), device=rows.device)
    )


def _split_folds(cloud: PointCloud, groups: Tensor, fold_count: int) -> list[Tensor]:
    """Returns the row indices of `fold_count` disjoint folds, in random order within each."""
    rows, group_count = cloud.rows, int(groups.max()) + 1
    order = cloud.shuffle_indices()
    ranks = torch.randperm(group_count, device=rows.device)[groups[order]]
    folds = ranks // max(1, _get_fold_size(len(rows)) * group_count // len(rows))
    return [order[folds == fold] for fold in range(fold_count)]


def _get_fold_size(row_count: int) -> int:
    preferred_size = min(max(_POOLED_VALIDATION_ROWS, row_count // 20), _MAX_FOLD_ROWS)
    return min(row_count // _MAX_FOLD_COUNT, preferred_size)


class Fold:
    """The rows of `cloud`, split at `held_out_indices`. `scales` are its deviations.

    An affine map gives the training rows the moments of all rows. The identity is then their own
    linear map, so the held-out rows are new both to a potential and to its baseline.
    """

    def __init__(self, cloud: PointCloud, held_out_indices: Tensor, scales: Tensor) -> None:
        whitened = cloud._replace(rows=cloud.rows / scales)
        training = whitened._replace(weights=cloud.weights.index_fill(0, held_out_indices, 0))
        (mean, covariance), (_, expected) = training.compute_moments(), whitened.compute_moments()
        matrix = _compute_power(covariance, -0.5) @ _compute_power(expected, 0.5) * scales
        self._rows = ((whitened.rows - mean) @ matrix).float()
        self._cumulative_weights = training.weights.cumsum(0)
        self.held_out = PointCloud(self._rows, cloud.weights).select_rows(held_out_indices)

    def sample_rows(self, row_count: int) -> Tensor:
        """Draws training rows by weight, with replacement."""
        # Each draw is in (0, total], so it never selects a row of weight 0.
        total = self._cumulative_weights[-1]
        draws = (1 - torch.rand(row_count, dtype=total.dtype, device=total.device)) * total
        return self._rows[torch.searchsorted(self._cumulative_weights, draws)]


def _compute_power(covariance: Tensor, exponent: float) -> Tensor:
    variances, basis = torch.linalg.eigh(covariance)
    return basis * (variances + _RIDGE) ** exponent @ basis.T


class FoldedCloud:
    """A set in balanced coordinates, its folds, and all of their held-out rows."""

    def __init__(self, cloud: PointCloud, fold_count: int, scales: Tensor) -> None:
        groups = _group_copies(cloud.rows)
        indices = _split_folds(cloud, groups, fold_count)
        self.cloud = cloud._replace(rows=cloud.rows.float())
        self.folds = [Fold(cloud, held_out, scales) for held_out in indices]
        self.held_out_indices = torch.cat(indices)
        self.held_out = self.cloud.select_rows(self.held_out_indices)
        self._held_out_groups = groups[self.held_out_indices].unique(return_inverse=True)[1]

    def estimate_held_out_mean(self, values: Tensor) -> Estimate:
        """`values` has one entry for each held-out row. Copies do not count as independent."""
        probabilities, values = self.held_out.probabilities, values.double()
        mean = probabilities @ values
        influences = probabilities * (values - mean)
        sums = torch.zeros_like(values).index_add_(0, self._held_out_groups, influences)
        return Estimate(float(mean), float(sums.square().sum()))
