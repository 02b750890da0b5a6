"""Proposes values for the blanks of rows, with their density. It exports to ONNX.

Categories come from the discrete model, and numbers from the Gaussian that the learned transform
whitens, conditioned on the row's other values.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._tabular.discrete.fields import ABSENT
from otflow_ext._tabular.transforms.encoder import TableEncoder
from otflow_ext._tabular.transforms.learned_transform import TransformCoefficients
from otflow_ext._tabular.transforms.masked_whitening import MaskedSpan
from otflow_ext._tabular.transforms.mixed_encoder import MixedEncoder

_MIN_CANDIDATE_COUNT = 128
# Each of these multiplies the Gaussian's deviations in one block of candidates. The wider block
# bounds the weights where the flow has longer tails.
_WIDTH_FACTORS = (1.0, 2.0)


class Points(NamedTuple):
    """The randomness of a proposal. Each tensor has the shape (rows or 1, candidates, ·)."""

    quantiles: Tensor  # for each discrete variable
    noise: Tensor  # for each coordinate, standard normal times the width factor


class Candidates(NamedTuple):
    x: Tensor  # (rows, candidates, columns)
    log_density: Tensor  # (rows, candidates), of the proposed values


def create_points(encoder: TableEncoder, count: int, offsets: Tensor | None = None) -> Points:
    """Returns a fixed Sobol set, or for each row of `offsets` that set shifted modulo 1."""
    device, coordinate_count = encoder.standardizer.shift.device, len(encoder.standardizer.shift)
    engine = torch.quasirandom.SobolEngine(get_point_width(encoder), scramble=True, seed=0)
    uniforms = engine.draw(count, dtype=torch.float64).to(device)[None]
    # The set, and each block, has one point in each of its equal intervals. At their centers, one
    # blank number gets the midpoint rule, and one blank category an exact sum.
    interval_counts = torch.full_like(uniforms[0, 0], count)
    interval_counts[:coordinate_count] = max(1, count // len(_WIDTH_FACTORS))
    uniforms = ((uniforms * interval_counts).floor() + 0.5) / interval_counts
    if offsets is not None:
        uniforms = (uniforms + offsets[:, None]) % 1
    normals, quantiles = uniforms.tensor_split([coordinate_count], -1)
    factors = [_WIDTH_FACTORS[i * len(_WIDTH_FACTORS) // count] for i in range(count)]
    noise = torch.special.ndtri(normals.clamp(1e-12, 1 - 1e-12))
    return Points(quantiles, noise * noise.new_tensor(factors)[:, None])


def get_candidate_count(encoder: TableEncoder) -> int:
    """Returns a power of two that gives each level of a blank category a candidate."""
    level_counts = encoder.discrete.layout.level_counts if isinstance(encoder, MixedEncoder) else []
    return max(_MIN_CANDIDATE_COUNT, 2 << (max(level_counts, default=1) - 1).bit_length())


def get_point_width(encoder: TableEncoder) -> int:
    variable_count = encoder.discrete.variable_count if isinstance(encoder, MixedEncoder) else 0
    return len(encoder.standardizer.shift) + variable_count


def blank_unseen_values(encoder: TableEncoder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns `x` with NaN for unseen categories, and their number in each row."""
    if not isinstance(encoder, MixedEncoder):
        return x, torch.zeros_like(x[..., 0])
    selection, (_, is_unseen) = encoder.column_selection, encoder.encode_codes(x)
    is_unseen_column = is_unseen.index_select(-1, encoder.discrete.layout.column_fields)
    return torch.where(selection.expand_mask(is_unseen_column), math.nan, x), is_unseen.sum(-1)


def propose_candidates(
    encoder: TableEncoder,
    coefficients: TransformCoefficients,
    x: Tensor,
    context: Tensor,
    points: Points,
    fills_all: bool,
) -> Candidates:
    """Fills the blanks of the float64 matrix `x`: all, or those that have no exact density."""
    selection = encoder.column_selection
    x, context = selection.fill_single_blanks(x, context)[:, None], context[:, None]
    selected = selection.select_columns(x)
    if isinstance(encoder, MixedEncoder):
        layout, (codes, _) = encoder.discrete.layout, encoder.encode_codes(x)
        is_drawn = codes == ABSENT if fills_all else layout.find_inexact_fields(selected, codes)
        is_left_blank = (~is_drawn).index_select(-1, layout.column_fields) & selected.isnan()
        context_features = encoder.compute_context_features(context)
        codes, code_log_prob = encoder.discrete.propose_codes(
            codes, is_drawn, points.quantiles, context_features
        )
        context_features = context_features.expand(*codes.shape[:-1], -1)
        state = encoder.compute_state(codes, context_features, coefficients)
        gaussian = _Gaussian(encoder, coefficients, state.shift, state.log_scale.exp())
        is_drawn = is_drawn.index_select(-1, layout.coordinate_fields) & state.is_free
        is_masked = ~state.is_free if layout.maskable_coordinates else None
    else:
        shift, log_scale = encoder.compute_context_affine(context)
        shift = shift + coefficients.compute_shift(encoder.standardize_context(context))
        gaussian = _Gaussian(encoder, coefficients, shift, log_scale.exp())
        is_drawn, is_masked = selected.isnan(), None
        is_left_blank = torch.zeros_like(is_drawn)

    def select_coordinates(columns: Tensor) -> Tensor:
        return layout.select_coordinates(columns) if isinstance(encoder, MixedEncoder) else columns

    is_given = None
    if selection.has_dependent_columns():
        # A formula whose result is given determines the last of its drawn terms.
        is_given, is_term = selection.find_open_formula(x, selection.expand_mask(is_left_blank))
        is_drawn_term = select_coordinates(selection.select_columns(is_term)) & is_drawn
        counts = is_drawn_term.double().cumsum(-1)
        is_solved = is_drawn_term & (counts == counts[..., -1:])
        is_drawn = is_drawn & ~is_solved
        is_masked = is_solved if is_masked is None else is_masked | is_solved
    coordinates, log_density = gaussian.draw_coordinates(
        select_coordinates(selected), is_drawn, is_masked, points
    )
    if isinstance(encoder, MixedEncoder):
        known, coordinates = selected, layout.decode_columns(codes, coordinates)
        # A one-hot group can be blank although some of its columns are known to be 0.
        is_excluded = (layout.is_one_hot & (known == 0) & (coordinates == 1)).any(-1)
        log_density = torch.where(is_excluded, math.inf, log_density + code_log_prob)
    candidates = selection.restore_incomplete_columns(coordinates, context)
    if is_given is None:
        return Candidates(torch.where(x.isnan(), candidates, x), log_density)
    is_kept = is_given | ~selection.solve_formulas(x, context).isnan()
    candidates = selection.fill_single_blanks(torch.where(is_kept, x, candidates), context)
    return Candidates(selection.fill_single_blanks(candidates, context), log_density)


class _Gaussian(NamedTuple):
    """The normal distribution that (marginals @ matrix + `shift`) * `scale` whitens."""

    encoder: TableEncoder
    coefficients: TransformCoefficients
    shift: Tensor
    scale: Tensor

    def draw_coordinates(
        self, values: Tensor, is_drawn: Tensor, is_masked: Tensor | None, points: Points
    ) -> tuple[Tensor, Tensor]:
        """Returns `values` with draws where `is_drawn`, and their log-density given the others.

        The coordinates `is_masked` are neither drawn nor given.
        """
        standardizer, splines = self.encoder.standardizer, self.coefficients.marginal
        is_unknown = is_drawn if is_masked is None else is_drawn | is_masked
        u, _ = standardizer(torch.where(is_unknown, standardizer.shift, values))
        marginals, _ = splines.forward(u)
        whitened, span = self._whiten(marginals), self._create_span(is_unknown)
        known_distance = span.project(whitened).square().sum(-1, keepdim=True)
        # As in a Student's t distribution, the known values also tell the scale of the others.
        known_count = (~is_unknown).double().sum(-1, keepdim=True)
        width = ((1 + known_distance) / (1 + known_count)).sqrt()
        marginals = marginals + span.draw_offsets(whitened, width * points.noise)

        whitened, logdet = self._whiten(marginals), span.compute_logdet()
        if is_masked is not None:
            masked_span = self._create_span(is_masked)
            whitened, logdet = masked_span.project(whitened), logdet - masked_span.compute_logdet()
        distance = whitened.square().sum(-1, keepdim=True) - known_distance
        variances = (width * width.new_tensor(_WIDTH_FACTORS)).square()
        drawn_count = is_drawn.double().sum(-1, keepdim=True)
        terms = -(distance / variances + drawn_count * (2 * math.pi * variances).log()) / 2
        u, spline_logdet = splines.inverse(marginals, is_drawn)
        drawn, scale_logdet = standardizer.inverse(u, is_drawn)
        log_density = compute_log_mean(terms) + logdet - spline_logdet - scale_logdet
        return torch.where(is_drawn, drawn, values), log_density

    def _whiten(self, marginals: Tensor) -> Tensor:
        return (marginals @ self.coefficients.matrix + self.shift) * self.scale

    def _create_span(self, is_masked: Tensor) -> MaskedSpan:
        return self.coefficients.create_span(self.scale, is_masked, range(is_masked.shape[-1]))


def compute_log_mean(log_values: Tensor) -> Tensor:
    """Returns the logarithm of the mean of exp(`log_values`) along the last axis."""
    return log_values.logsumexp(-1) - math.log(log_values.shape[-1])
