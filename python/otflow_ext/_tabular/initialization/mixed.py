"""Fits the initial encoder of a table with a discrete part."""

import math

import numpy as np
import torch
from torch import Tensor

from otflow_ext._tabular.batches import Sample
from otflow_ext._tabular.chunks import map_chunks
from otflow_ext._tabular.discrete.model import DiscreteModel
from otflow_ext._tabular.initialization.gaussian import (
    Gaussian,
    fit_masked_gaussian,
)
from otflow_ext._tabular.initialization.transforms import (
    fit_standardizers,
    reset_learned_transform,
    select_quantile_rows,
)
from otflow_ext._tabular.preprocessing.columns import Table
from otflow_ext._tabular.preprocessing.weights import count_copies, get_mean_copy_count
from otflow_ext._tabular.transforms.masked_whitening import MaskedSpan
from otflow_ext._tabular.transforms.mixed_encoder import MixedEncoder
from otflow_ext._utils.arrays import Matrix

_MAX_ROW_COUNT, _MAX_VALUE_COUNT = 20_000, 1 << 24  # for the Gaussian fit
_MIN_ROWS_PER_COLUMN, _TARGET_COORDINATE_COUNT = 40, 500_000
_CANDIDATE_ROW_COUNT, _SCORED_VALUE_COUNT = 2000, 1 << 21  # for the choice of tail thresholds
_NUMERIC_RIDGE, _LEVEL_RIDGE = 1e-6, 1.0  # in rows
_FULL_RATE_ROW_COUNT = 1000  # A column with fewer values learns its spline more slowly.
_MIN_DEPENDENCE_Z_SCORE = 4.0


def reset_mixed_encoder(encoder: MixedEncoder, table: Table, sample: Sample) -> None:
    """Makes the discrete variables independent, and the Gaussian's mean linear in their levels."""
    discrete, standardizer = encoder.discrete, encoder.standardizer
    x, context, source_indices = sample
    context, codes = context.tensor_split([len(table.context_names)], 1)
    mean_copy_count = get_mean_copy_count(count_copies(source_indices))
    _fit_frequencies(discrete, codes, context, mean_copy_count)
    numbers, generator = context[:, :0], torch.Generator().manual_seed(0)
    if (layout := discrete.context_layout).has_coordinates:
        all_numbers = table.context[:, layout.coordinate_columns.numpy()]
        numbers = _fill_blanks(layout.select_coordinates(context), all_numbers, generator)
    x, is_free = _fill_blanks(x, table.x, generator), discrete.layout.find_free_coordinates(codes)
    is_isolated = torch.zeros_like(is_free[0])
    is_isolated[discrete.layout.isolated_coordinates] = True
    row_count = max(_MIN_ROWS_PER_COLUMN * x.shape[1], _TARGET_COORDINATE_COUNT // x.shape[1])
    row_count = min(
        row_count, _MAX_ROW_COUNT, _MAX_VALUE_COUNT // (x.shape[1] + discrete.feature_count)
    )

    def compute_features(rows: slice) -> Tensor:
        return discrete.compute_features(
            codes[rows], encoder.compute_context_features(context[rows])
        )

    def fit_gaussian(count: int) -> tuple[Gaussian, Tensor, Tensor]:
        """Returns the fit to `count` rows, and the radius and the NLL of the first few."""
        features, (scaled_x, logdet) = (
            compute_features(slice(count)),
            standardizer(x[:count], is_free[:count]),
        )
        ridges = torch.full_like(features[0], _LEVEL_RIDGE)
        ridges[sum(discrete.layout.level_counts) :][: numbers.shape[1]] = _NUMERIC_RIDGE
        gaussian = fit_masked_gaussian(
            *(scaled_x, is_free[:count], features, ridges, standardizer.scale, is_isolated),
            *(generator, count_copies(source_indices, slice(count))),
        )
        slot_count = max(1, int((~is_free & ~is_isolated).sum(1).max()))
        rows = slice(min(count, _SCORED_VALUE_COUNT // (x.shape[1] * slot_count)))
        matrix, scale = gaussian.whitening, torch.ones_like(gaussian.mean)
        span = MaskedSpan.create(matrix, scale, ~is_free[rows], [*range(len(scale))], is_isolated)
        radii = span.project(gaussian.whiten(scaled_x[rows], features[rows])).norm(dim=1)
        logdet = logdet[rows] + torch.linalg.slogdet(matrix).logabsdet - span.compute_logdet()
        return gaussian, radii, radii.square() / 2 - logdet

    def compute_nll() -> float:
        return float(fit_gaussian(min(row_count, _CANDIDATE_ROW_COUNT))[2].mean())

    subset, rows = select_quantile_rows(x, numbers), slice(row_count)
    fit_standardizers(encoder, table, x[subset], numbers[subset], compute_nll)
    copy_counts = count_copies(source_indices, rows)
    _detach_random_blanks(
        discrete, compute_features(rows), standardizer(x[rows])[0], is_free[rows], copy_counts
    )
    gaussian, radii, _ = fit_gaussian(row_count)
    reset_learned_transform(encoder, table, gaussian, standardizer(x[subset])[0], radii)
    full_rate_count = _FULL_RATE_ROW_COUNT * mean_copy_count
    rate_scales = (is_free.sum(0) / min(len(x), full_rate_count)).clamp(max=1).sqrt()
    encoder.learned_transform.marginal.learning_rate_scales *= rate_scales[:, None]


def _fit_frequencies(
    discrete: DiscreteModel, codes: Tensor, context: Tensor, mean_copy_count: float
) -> None:
    if discrete.network is not None:
        discrete.network.one_hot.fit_frequencies(
            discrete.layout.to_variables(codes), mean_copy_count
        )
    if (layout := discrete.context_layout).level_counts:
        context_codes, _ = map_chunks(
            lambda c, _: layout.encode_columns(c), context, context[:, :0]
        )
        discrete.context_one_hot.fit_frequencies(
            layout.to_variables(context_codes), mean_copy_count
        )


def _detach_random_blanks(
    discrete: DiscreteModel,
    features: Tensor,
    scaled_x: Tensor,
    is_free: Tensor,
    copy_counts: Tensor | None,
) -> None:
    """Zeros the gains of each blank indicator that correlates with nothing else in the row.

    A random pattern of blanks identifies its row, so the networks could use it to memorize rows.
    """
    level_count = 2 * len(discrete.layout.indicator_indices)
    if discrete.network is None or not level_count:
        return
    values = torch.cat([scaled_x, scaled_x.abs()], 1).clamp(-3, 3)
    values = torch.where(is_free.repeat(1, 2), values, math.nan)
    others = torch.cat([features - features.mean(0), (values - values.nanmean(0)).nan_to_num()], 1)
    indicators = others[:, 1:level_count:2]
    z_scores = indicators.T @ others / (indicators.std(0)[:, None] * others.norm(dim=0) + 1e-12)
    z_scores[:, :level_count].unflatten(1, (-1, 2)).diagonal().zero_()
    z_scores /= math.sqrt(get_mean_copy_count(copy_counts))
    is_dependent = z_scores.abs().amax(1) > _MIN_DEPENDENCE_Z_SCORE
    discrete.network.one_hot.gains[:level_count] = is_dependent.repeat_interleave(2)


def _fill_blanks(x: Tensor, source: Matrix, generator: torch.Generator) -> Tensor:
    """Returns `x` with each NaN replaced by a random value of the same column.

    A column with under two values takes them from `source`, or else from a standard normal.
    """
    x = x.clone()
    for column, source_column in zip(x.T, source.T, strict=True):
        if count := int((is_blank := column.isnan()).sum()):
            values = column[~is_blank]
            if len(values) < 2:
                values = torch.tensor(source_column[~np.isnan(source_column)])
            if not len(values):
                values = torch.randn(count, generator=generator, dtype=x.dtype)
            column[is_blank] = values[torch.randint(len(values), (count,), generator=generator)]
    return x
