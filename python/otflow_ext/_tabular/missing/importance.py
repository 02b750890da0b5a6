"""Marginal densities and imputations, from candidates that the model weights."""

import math
import warnings
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._tabular.chunks import map_checkpointed_chunks
from otflow_ext._tabular.discrete.networks import invert_cdf
from otflow_ext._tabular.missing.proposal import (
    Points,
    blank_unseen_values,
    compute_log_mean,
    create_points,
    get_candidate_count,
    get_point_width,
    propose_candidates,
)
from otflow_ext._tabular.table_schema import report_unseen_codes
from otflow_ext._tabular.transforms.encoder import TableEncoder
from otflow_ext._tabular.transforms.mixed_encoder import MixedEncoder

_CHUNK_CANDIDATE_COUNT, _CHUNK_VALUE_COUNT = 8192, 1 << 24
_FENCE_WIDTH = 3  # interquartile ranges


class ImportanceSampler(NamedTuple):
    """Takes float64 matrices of rows and of their context."""

    encoder: TableEncoder
    # The log-density of rows that need no candidates, and NaN for other rows.
    score_rows: Callable[[Tensor, Tensor], Tensor]

    def find_incomplete_rows(self, x: Tensor, context: Tensor) -> Tensor:
        """Returns a mask of the rows with blanks or unseen values, and reports the unseen ones."""
        encoder = self.encoder
        is_unseen = blank_unseen_values(encoder, x)[0].isnan() & x.isfinite()
        for index in is_unseen.any(0).nonzero()[:, 0].tolist():
            column, values = encoder.schema.columns[index], x[is_unseen[:, index], index].unique()
            report_unseen_codes(column, values.tolist())
        return needs_candidates(encoder, x, context)

    def estimate_log_prob(self, x: Tensor, context: Tensor, unseen_log_prob: float) -> Tensor:
        """Returns the density of the observed values. An unseen one adds `unseen_log_prob`."""
        count = get_candidate_count(self.encoder)
        points = create_points(self.encoder, count)

        def estimate_chunk(x: Tensor, context: Tensor) -> tuple[Tensor]:
            incomplete_x, _ = blank_unseen_values(self.encoder, x)
            _, log_weights = self._weight_candidates(incomplete_x, context, points, False)
            return (average_weights(self.encoder, x, log_weights, unseen_log_prob),)

        chunk_size = get_chunk_size(self.encoder, count)
        return map_checkpointed_chunks(estimate_chunk, chunk_size, x, context)[0]

    def draw_rows(
        self, x: Tensor, context: Tensor, count: int, generator: torch.Generator | None
    ) -> Tensor:
        """Returns one of `count` candidates for each row, chosen in proportion to its weight."""
        shape = len(x), get_point_width(self.encoder) + 1
        uniforms = torch.rand(shape, generator=generator, dtype=x.dtype, device=x.device)

        def draw_chunk(x: Tensor, context: Tensor, uniforms: Tensor) -> tuple[Tensor]:
            points = create_points(self.encoder, count, uniforms[:, 1:])
            candidates, log_weights = self._weight_completions(x, context, points)
            indices = invert_cdf(log_weights.softmax(-1), uniforms[:, 0]).long()
            rows = candidates[torch.arange(len(x), device=x.device), indices]
            return (self.encoder.finish_samples(rows, context),)

        chunk_size = get_chunk_size(self.encoder, count)
        return map_checkpointed_chunks(draw_chunk, chunk_size, x, context, uniforms)[0]

    def estimate_means(self, x: Tensor, context: Tensor, count: int, is_nominal: Tensor) -> Tensor:
        """Returns conditional means, and the most probable level in the columns `is_nominal`."""
        points = create_points(self.encoder, count)

        def estimate_chunk(x: Tensor, context: Tensor) -> tuple[Tensor]:
            candidates, log_weights = self._weight_completions(x, context, points)
            # Capping the largest weights keeps a single candidate from deciding the mean.
            cap = log_weights.topk(max(1, math.isqrt(count) // 2)).values[:, -1:]
            cap = torch.where(cap > -math.inf, cap, math.inf)
            weights = log_weights.minimum(cap).softmax(-1)
            expanded_context = context[:, None].expand(-1, count, -1)
            candidates = _clamp_outliers(self.encoder, candidates)
            candidates = self.encoder.finish_samples(candidates, expanded_context)
            means = (weights[..., None] * candidates.nan_to_num(0, 0, 0)).sum(1)
            if isinstance(self.encoder, MixedEncoder):
                modes = _find_modes(self.encoder, candidates, log_weights.softmax(-1))
                means = torch.where(is_nominal, modes, means)
            return (means,)

        return map_checkpointed_chunks(
            estimate_chunk, get_chunk_size(self.encoder, count), x, context
        )[0]

    def _weight_completions(
        self, x: Tensor, context: Tensor, points: Points
    ) -> tuple[Tensor, Tensor]:
        """Weights complete rows. If the observed values have no density, the weights are equal."""
        x, _ = blank_unseen_values(self.encoder, x)
        candidates, log_weights = self._weight_candidates(x, context, points, True)
        if (selection := self.encoder.column_selection).has_dependent_columns():
            # Rounding and mirroring can break a formula whose result is given.
            contexts = context[:, None].expand(*candidates.shape[:2], -1)
            finished = self.encoder.finish_samples(candidates, contexts)
            finished = torch.where(x.isnan()[:, None], finished, x[:, None])
            is_invalid = selection.violates_formulas(finished, contexts)
            is_invalid |= selection.violates_dependent_signs(finished)
            valid_weights = log_weights.masked_fill(is_invalid, -math.inf)
            log_weights = valid_weights.where(valid_weights.isfinite().any(-1, True), log_weights)
        return candidates, torch.where(log_weights.isfinite().any(-1, True), log_weights, 0)

    def _weight_candidates(
        self, x: Tensor, context: Tensor, points: Points, fills_all: bool
    ) -> tuple[Tensor, Tensor]:
        """Returns the candidates, and the logarithm of their density over that of the proposal."""
        encoder = self.encoder
        with torch.no_grad():
            coefficients = encoder.get_coefficients(x)
            candidates = propose_candidates(encoder, coefficients, x, context, points, fills_all)
        # The proposal has no gradient, so the observed values get theirs from `x`.
        rows = torch.where(candidates.x == x[:, None], x[:, None], candidates.x)
        # A candidate far in the proposal's tails may not converge, but has no weight either.
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            log_prob = self.score_rows(rows, context[:, None].expand(*rows.shape[:2], -1))
        return rows, compute_log_weights(log_prob, candidates.log_density)


def get_chunk_size(encoder: TableEncoder, count: int) -> int:
    """Returns how many rows, with `count` candidates each, to process at once."""
    width = len(encoder.columns)
    if isinstance(encoder, MixedEncoder):
        width = (
            width * encoder.discrete.layout.count_coupled_coordinates()
            + encoder.discrete.feature_count
        )
    return max(1, min(_CHUNK_CANDIDATE_COUNT, _CHUNK_VALUE_COUNT // width) // count)


def needs_candidates(encoder: TableEncoder, x: Tensor, context: Tensor) -> Tensor:
    """Returns a mask of the rows that have a blank or an unseen value, and no infinite one."""
    is_blank = blank_unseen_values(encoder, x)[0].isnan()
    return is_blank.any(-1) & ~(torch.cat([x, context], -1).abs() == math.inf).any(-1)


def compute_log_weights(log_prob: Tensor, proposal_log_density: Tensor) -> Tensor:
    """A candidate whose `log_prob` is NaN has no weight, unless that holds for the whole row."""
    log_weights = log_prob - proposal_log_density
    has_weights = (~log_weights.isnan()).any(-1, True)
    return torch.where(log_weights.isnan() & has_weights, -math.inf, log_weights)


def average_weights(
    encoder: TableEncoder, x: Tensor, log_weights: Tensor, unseen_log_prob: float
) -> Tensor:
    """Returns the log-density of the rows `x`, from the `log_weights` of their candidates."""
    low, high = encoder.column_selection.bounds.unbind()
    incomplete_x, unseen_counts = blank_unseen_values(encoder, x)
    log_prob = compute_log_mean(log_weights) + unseen_log_prob * unseen_counts
    if isinstance(encoder, MixedEncoder):
        distances = encoder.discrete.layout.measure_integer_distances(
            encoder.column_selection.select_columns(x)
        )
        log_prob = log_prob - math.log(2) * distances
    is_out_of_bounds = (((x < low) | (x > high)) & incomplete_x.isnan()).any(-1)
    return torch.where(is_out_of_bounds, -math.inf, log_prob)


def _clamp_outliers(encoder: TableEncoder, candidates: Tensor) -> Tensor:
    """Clamps the values that are far from both the other candidates and the training rows.

    The logarithmic tails of the standardizer would otherwise let one candidate decide a mean.
    """
    knots, standardizer = encoder.learned_transform.marginal.knots, encoder.standardizer
    ends, _ = standardizer.inverse(knots[:, [0, -1]].T)
    columns = encoder.column_selection.selected_indices
    is_free = torch.ones_like(columns, dtype=torch.bool)
    if isinstance(encoder, MixedEncoder):
        layout, (codes, _) = encoder.discrete.layout, encoder.encode_codes(candidates)
        columns, is_free = layout.select_coordinates(columns), layout.find_free_coordinates(codes)
    values = candidates[..., columns]
    lower, upper = values.quantile(
        values.new_tensor([0.25, 0.75]), 1, True, interpolation="nearest"
    )
    low = ends[0].minimum(lower - _FENCE_WIDTH * (upper - lower))
    high = ends[1].maximum(upper + _FENCE_WIDTH * (upper - lower))
    return candidates.index_copy(-1, columns, torch.where(is_free, values.clamp(low, high), values))


def _find_modes(encoder: MixedEncoder, candidates: Tensor, weights: Tensor) -> Tensor:
    """Returns rows in which each field has the level with the largest sum of `weights`."""
    layout, (codes, _) = encoder.discrete.layout, encoder.encode_codes(candidates)
    modes = codes[:, 0].clone()
    for index in layout.value_indices:
        totals = weights.new_zeros(len(weights), layout.fields[index].level_count)
        totals.scatter_add_(1, codes[..., index].long().clamp(min=0), weights)
        modes[:, index] = totals.argmax(1)
    selected = layout.decode_columns(modes, modes.new_zeros(len(modes), layout.coordinate_count))
    x = candidates[:, 0]
    return x.index_copy(1, encoder.column_selection.selected_indices, selected)
