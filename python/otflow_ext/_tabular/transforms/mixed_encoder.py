"""The encoder of a table whose rows have a discrete part."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otflow_ext._models.encoder import EncodedRows
from otflow_ext._tabular.chunks import map_checkpointed_chunks
from otflow_ext._tabular.discrete.model import DiscreteModel
from otflow_ext._tabular.transforms.encoder import TableEncoder
from otflow_ext._tabular.transforms.learned_transform import TransformCoefficients, map_radius
from otflow_ext._tabular.transforms.masked_whitening import MaskedSpan, can_read_freely

_CHUNK_VALUE_COUNT = 1 << 20
# The entries of a full mask sum to at most this. Entries of 1 would multiply the learning rate of
# the potential's first bias, which makes the flow of a wide table stiff.
_MAX_MASK_SUM = 3


class RowState(NamedTuple):
    """What the continuous part of a row depends on."""

    codes: Tensor  # of the fields
    is_free: Tensor  # for each coordinate
    features: Tensor  # see `DiscreteModel`
    shift: Tensor  # The whitening of the row is (u @ matrix + shift) * exp(log_scale).
    log_scale: Tensor
    latent_context: Tensor


@dataclasses.dataclass(eq=False)
class MixedEncoder(TableEncoder):
    """Encodes the free coordinates of a row, given its codes, in plain torch.

    The other coordinates become 0, and the potential's context ends with the mask. A
    log-determinant includes the log-probability of the row's levels, given its blanks. The rows of
    `encode_selected` are coordinates, their context ends with the codes, and their log-determinant
    also includes the log-probability of the blanks. Decoding needs the row's state, so
    `decode_state` replaces `decode`.
    """

    discrete: DiscreteModel = dataclasses.field(kw_only=True)

    def fill_context(self, context: Tensor) -> Tensor:
        return context

    def compute_context_features(self, context: Tensor) -> Tensor:
        """Returns the `context_features` of `DiscreteModel`. A blank gives the column's median."""
        if not self.context_columns:
            return context
        layout, parts = self.discrete.context_layout, []
        if layout.has_coordinates:
            numbers = layout.select_coordinates(context)
            numbers = torch.where(numbers.isfinite(), numbers, self.context_standardizer.shift)
            parts.append(self.context_standardizer(numbers)[0])
        if layout.level_counts:
            codes, _ = layout.encode_columns(context)
            parts.append(self.discrete.context_one_hot(layout.to_variables(codes)))
        return torch.cat(parts, -1)

    def compute_state(
        self, codes: Tensor, context_features: Tensor, coefficients: TransformCoefficients
    ) -> RowState:
        discrete = self.discrete
        features = discrete.compute_features(codes, context_features)
        is_free = discrete.layout.find_free_coordinates(codes)
        shift, log_scale, embedding = discrete.conditioner(features)
        parts = [embedding]
        if discrete.numeric_context_count:
            parts.insert(0, context_features[..., : discrete.numeric_context_count].to(embedding))
        if discrete.layout.maskable_coordinates:
            parts.append(min(1, _MAX_MASK_SUM / is_free.shape[-1]) * is_free.to(embedding))
        shift = shift + coefficients.compute_shift(features)
        return RowState(codes, is_free, features, shift, log_scale, torch.cat(parts, -1))

    def encode_codes(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `FieldLayout.encode_columns` of rows with all columns."""
        return self.discrete.layout.encode_columns(self.column_selection.select_columns(x.double()))

    def generate_state(
        self, noise: Tensor, context: Tensor, coefficients: TransformCoefficients
    ) -> RowState:
        """Returns the state that `noise`, with a column for each discrete variable, maps to."""
        context_features = self.compute_context_features(context)
        with torch.no_grad():
            codes = self.discrete.generate_codes(noise, context_features)
        return self.compute_state(codes, context_features, coefficients)

    def decode_state(
        self, y: Tensor, context: Tensor, state: RowState, coefficients: TransformCoefficients
    ) -> tuple[Tensor, Tensor]:
        """Returns the rows that encode to `y` in `state`, and the log-determinants of `y` → x."""
        is_free, scale = state.is_free, state.log_scale.exp()
        span, whitening_logdet = self._create_span(state, coefficients)
        dimensions = is_free.double().sum(-1)
        whitened, radial_logdet = map_radius(coefficients.radial.inverse, y.double(), dimensions)
        whitened = whitened if span is None else span.unreflect(whitened)
        marginals = (whitened / scale - state.shift) @ coefficients.get_inverse_matrix()
        u, marginal_logdet = coefficients.marginal.inverse(marginals, is_free)
        coordinates, scale_logdet = self.standardizer.inverse(torch.where(is_free, u, 0), is_free)
        selected = self.discrete.layout.decode_columns(state.codes, coordinates)
        x = self.column_selection.restore_incomplete_columns(selected, context)
        return x, radial_logdet - whitening_logdet + marginal_logdet + scale_logdet

    def round_samples(self, x: Tensor, context: Any) -> Tensor:
        x, context = self.convert_rows(x, context, "x", x.shape[-1])
        (rounded,) = self.map_rows(lambda x, c: (self.finish_samples(x.double(), c),), x, context)
        return rounded.to(x.dtype)

    def finish_samples(self, x: Tensor, context: Tensor) -> Tensor:
        selection, layout = self.column_selection, self.discrete.layout
        codes, _ = self.encode_codes(x)
        rounded = selection.round_selected(selection.reflect_into_limits(x))
        selected = layout.decode_columns(codes, layout.select_coordinates(rounded))
        return selection.restore_incomplete_columns(selected, context)

    def map_rows(self, function: Callable[..., Any], *tensors: Tensor) -> Any:
        """Returns `function(*tensors)`, in chunks of rows that bound its intermediate memory."""
        layout = self.discrete.layout
        row_size = 128 + self.discrete.feature_count
        row_size += layout.coordinate_count * layout.count_coupled_coordinates()
        return map_checkpointed_chunks(function, max(256, _CHUNK_VALUE_COUNT // row_size), *tensors)

    def _should_use_fused(self, *tensors: Tensor) -> bool:
        return False

    def _encode(
        self, x: Tensor, context: Tensor, dtype: torch.dtype, is_selected: bool
    ) -> EncodedRows:
        encode = self._encode_selected_rows if is_selected else self._encode_rows
        coefficients = self.get_coefficients(x)
        bound = functools.partial(encode, coefficients=coefficients, dtype=dtype)
        if is_selected and torch.is_grad_enabled():  # A batch is not worth recomputing.
            return bound(x, context)
        return EncodedRows(*self.map_rows(bound, x, context))

    def _encode_selected_rows(
        self, x: Tensor, context: Tensor, coefficients: TransformCoefficients, dtype: torch.dtype
    ) -> EncodedRows:
        context, codes = context.tensor_split([len(self.context_columns)], -1)
        state = self.compute_state(codes, self.compute_context_features(context), coefficients)
        y, logdet = self._encode_coordinates(x, state, coefficients)
        log_probs = self.discrete.compute_log_probs(codes, state.features)
        return EncodedRows(y.to(dtype), state.latent_context.to(dtype), sum(log_probs, logdet))

    def _encode_rows(
        self, x: Tensor, context: Tensor, coefficients: TransformCoefficients, dtype: torch.dtype
    ) -> EncodedRows:
        """A row is encoded as NaN if it has no density, or needs `missing` to compute it."""
        selection, standardizer = self.column_selection, self.standardizer
        layout, is_infinite = self.discrete.layout, torch.cat([x, context], -1).abs() == math.inf
        x = selection.solve_formulas(x.double(), context)
        codes, is_unseen = layout.encode_columns(selected := selection.select_columns(x))
        is_inexact = is_unseen | layout.find_inexact_fields(selected, codes)
        is_known = is_valid = ~(is_infinite.any(-1) | is_inexact.any(-1))
        if selection.has_dependent_columns():
            is_valid = is_valid & ~selection.violates_formulas(x, context)
        state = self.compute_state(codes, self.compute_context_features(context), coefficients)
        coordinates = layout.select_coordinates(selected)
        if standardizer.is_bounded:
            free_values = torch.where(state.is_free, coordinates, standardizer.shift)
            is_valid = is_valid & ~standardizer.is_out_of_bounds(free_values)
        # Replace invalid rows by the column medians, to keep NaN out of the weights' gradients.
        coordinates = torch.where(is_valid[..., None], coordinates, standardizer.shift)
        y, logdet = self._encode_coordinates(coordinates, state, coefficients)
        logdet = logdet + self.discrete.compute_log_probs(codes, state.features)[1]
        logdet = torch.where(is_known, torch.where(is_valid, logdet, -math.inf), math.nan)
        y = torch.where(is_valid[..., None], y, math.nan)
        return EncodedRows(y.to(dtype), state.latent_context.to(dtype), logdet)

    def _encode_coordinates(
        self, coordinates: Tensor, state: RowState, coefficients: TransformCoefficients
    ) -> tuple[Tensor, Tensor]:
        is_free, standardizer = state.is_free, self.standardizer
        u, scale_logdet = standardizer(
            torch.where(is_free, coordinates, standardizer.shift), is_free
        )
        marginals, marginal_logdet = coefficients.marginal.forward(u, is_free)
        whitened = (marginals @ coefficients.matrix + state.shift) * state.log_scale.exp()
        span, whitening_logdet = self._create_span(state, coefficients)
        if span is not None:
            whitened = torch.where(is_free, span.reflect(span.project(whitened)), 0)
        dimensions = is_free.double().sum(-1)
        y, radial_logdet = map_radius(coefficients.radial.forward, whitened, dimensions)
        return y, scale_logdet + marginal_logdet + whitening_logdet + radial_logdet

    def _create_span(
        self, state: RowState, coefficients: TransformCoefficients
    ) -> tuple[MaskedSpan | None, Tensor]:
        """Returns the masked directions, if any, and the log-determinant of the whitening."""
        logdet = coefficients.matrix_logdet + state.log_scale.sum(-1)
        maskable, is_free = self.discrete.layout.maskable_coordinates, state.is_free
        if not maskable or (can_read_freely(is_free) and is_free.all()):
            return None, logdet
        span = coefficients.create_span(state.log_scale.exp(), ~state.is_free, maskable)
        return span, logdet - span.compute_logdet()
