"""Shrinks a sample covariance S to c ((1 − λ) S + λ T), where T is diagonal.

With few rows for each column, S is much too small in some directions. The intensity λ, the
inflation c and the target T minimise the leave-one-out NLL, which has a closed form. The family
contains the Ledoit-Wolf estimate, whose λ minimises a Frobenius norm instead.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._tabular.chunks import get_chunk_row_count
from otflow_ext._tabular.objective import compute_outlier_nll
from otflow_ext._tabular.preprocessing.weights import get_mean_copy_count

_MIN_GAIN = 0.002  # nats per row, below which the sample covariance is kept
_MAX_DEVIATION_RATIO = 1000  # between columns, above which no common variance is tried


class _LeaveOneOutMeans(NamedTuple):
    """Means over the rows, each under the Gaussian of the other rows, for each intensity."""

    logdets: Tensor
    distances: Tensor  # squared Mahalanobis distances
    capped_distances: Tensor  # so that one outlier cannot inflate the covariance


def shrink_covariance(
    x: Tensor, context: Tensor, factor: Tensor, units: Tensor, copy_counts: Tensor | None
) -> Tensor:
    """Returns a factor of the estimate with the lowest leave-one-out NLL of `x` given `context`.

    Args:
        factor: R with RᵀR = S, the covariance of the columns of (context, x).
        units: The scale by which each of those columns was divided.
        copy_counts: For resampled rows, the result of `count_copies`. The copies of a row are left
            out together.
    """
    row_count, column_count = len(x) / get_mean_copy_count(copy_counts), len(factor)
    # The expected excess NLL of the sample covariance is about d (d + 1) / 4n.
    if column_count * (column_count + 1) / (4 * row_count) < _MIN_GAIN:
        return factor
    intensities = torch.cat(
        [
            torch.logspace(-14, -3, 23, dtype=x.dtype),
            torch.linspace(-6, 6, 145, dtype=x.dtype).sigmoid(),
            x.new_ones(1),
        ]
    )
    best_target, best_nll = None, math.nan
    for target, optimism in _propose_targets(x, factor, units, row_count):
        logdets, uncapped_distances, distances = _compute_leave_one_out(
            x, context, factor, target, intensities, copy_counts
        )
        if math.isnan(best_nll):
            best_nll = float(logdets[0] + distances[0]) / 2 - _MIN_GAIN
        # Capping alone must not narrow the Gaussian of a heavy-tailed table.
        inflations = distances.maximum(uncapped_distances.clamp(max=x.shape[1])) / x.shape[1]
        nlls = (logdets + x.shape[1] * inflations.log() + distances / inflations) / 2
        nlls += intensities * optimism
        if nlls[index := int(nlls.argmin())] < best_nll:
            best_target, best_nll = target, float(nlls[index])
            intensity, inflation = float(intensities[index]), float(inflations[index])
    if best_target is None:
        return factor
    parts = [math.sqrt(1 - intensity) * factor, math.sqrt(intensity) * best_target.diag()]
    return math.sqrt(inflation) * torch.linalg.qr(torch.cat(parts), "r").R


def _propose_targets(
    x: Tensor, factor: Tensor, units: Tensor, row_count: float
) -> Iterator[tuple[Tensor, float]]:
    """Yields the square root of each target's diagonal, and its optimism in nats per row.

    The targets are estimated with the left-out row. By Takeuchi's criterion, each variance so
    estimated lowers the NLL by (kurtosis − 1) / 2n.
    """
    deviations = factor.norm(dim=0)
    mean, x_deviations = x.mean(0), deviations[-x.shape[1] :]
    chunks = x.split(get_chunk_row_count(x.shape[1]))
    kurtoses = sum(
        ((chunk - mean) / x_deviations).square_().square_().sum(0) for chunk in chunks
    ) / len(x)
    optimisms = (torch.as_tensor(kurtoses).nan_to_num(1) - 1) / (2 * row_count)
    # A context column can be constant.
    yield torch.where(deviations > 0, deviations, 1), float(optimisms.sum())
    units = units / units.max()
    raw_deviations = (deviations * units)[deviations > 0]
    if raw_deviations.max() < _MAX_DEVIATION_RATIO * raw_deviations.min():
        common_deviation = raw_deviations.square().mean().sqrt()
        yield torch.where(deviations > 0, common_deviation / units, 1), float(optimisms.mean())


def _compute_leave_one_out(
    x: Tensor,
    context: Tensor,
    factor: Tensor,
    target: Tensor,
    intensities: Tensor,
    copy_counts: Tensor | None,
) -> _LeaveOneOutMeans:
    """Scores `x` given `context`, with `factor` shrunk towards `target` by each intensity."""
    context_count = context.shape[1]
    score_joint = _make_row_scorer(factor, target, intensities, len(x))
    score_context = _make_row_scorer(
        factor[:, :context_count], target[:context_count], intensities, len(x)
    )
    mean = torch.cat([context.mean(0), x.mean(0)])
    sums = intensities.new_zeros(3, len(intensities))
    chunk_size = get_chunk_row_count(len(target) + len(intensities))
    for start in range(0, len(x), chunk_size):
        rows = slice(start, start + chunk_size)
        centered = torch.cat([context[rows], x[rows]], 1) - mean
        copies = x.new_ones(1) if copy_counts is None else copy_counts[rows, None]
        copies = copies.clamp(max=len(x) - 1)
        terms = score_joint(centered, copies)
        if context_count:
            terms -= score_context(centered[:, :context_count], copies)
        _, distances = terms
        capped_sums = distances.clamp(max=2 * compute_outlier_nll(x.shape[1])).sum(0, keepdim=True)
        sums += torch.cat([terms.sum(1), capped_sums])
    return _LeaveOneOutMeans(*sums / len(x))


def _make_row_scorer(
    factor: Tensor, target: Tensor, intensities: Tensor, row_count: int
) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a map from centred rows and their copy counts to their (logdets, distances).

    The result has the shape (2, rows, intensities). Leaving out the copies of the row z changes the
    shrunk covariance A to a multiple of A − b z zᵀ, so both follow from zᵀA⁻¹z by the
    Sherman-Morrison formula.
    """
    correction = row_count / (row_count - 1)
    _, singular_values, axes = torch.linalg.svd(factor / target, full_matrices=False)
    eigenvalues = (1 - intensities) * correction * singular_values[:, None] ** 2 + intensities
    logdets = eigenvalues.log().sum(0) + 2 * target.log().sum()
    downdates = (1 - intensities) * correction / (row_count - 1)
    projection, precisions = (axes / target).T, 1 / eigenvalues

    def score_rows(centered: Tensor, copies: Tensor) -> Tensor:
        distances = (centered @ projection).square() @ precisions
        scales = 1 + (copies - 1) / (row_count - copies)
        determinant_ratios = (1 - downdates * (copies * scales) * distances).clamp(min=1e-15)
        row_logdets = logdets + len(target) * scales.log() + determinant_ratios.log()
        return torch.stack([row_logdets, correction**2 * scales * distances / determinant_ratios])

    return score_rows
