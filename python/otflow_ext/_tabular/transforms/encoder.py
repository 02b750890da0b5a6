"""Chains the transforms between the rows of a table and the inputs of a potential."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint

from otflow_ext._models.distributions import make_box_constraint
from otflow_ext._models.encoder import EncodedRows
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.fork_safety import get_thread_count
from otflow_ext._tabular.chunks import RowResults, map_chunks
from otflow_ext._tabular.table_schema import TableSchema
from otflow_ext._tabular.transforms import fused
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._tabular.transforms.learned_transform import LearnedTransform, TransformCoefficients
from otflow_ext._tabular.transforms.standardizer import Standardizer
from otflow_ext._utils.arrays import convert_model_input
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.torch_compat import is_traced, needs_reference, requires_gradient

type RowDecoder = Callable[[Tensor], tuple[Tensor, ...]]  # returns rows and log-determinants


def _apply_reference(function: Callable[..., RowResults], x: Tensor, context: Tensor) -> RowResults:
    """Return `function(x, context)`; in eager inference, by chunks, which bounds its memory."""
    if torch.is_grad_enabled() or x.ndim != 2 or is_traced(x) or needs_reference():
        return function(x, context)
    return map_chunks(function, x, context)


@dataclasses.dataclass(eq=False)
class TableEncoder:
    """Column selection, standardization and the learned transform. It implements `Encoder`.

    A `context` of type `Tensor` is float64, has the batch shape of the rows, and has no columns if
    the model is unconditional. `dtype` is that of the potential. The methods run on the kernels
    of `fused` where they can, and otherwise on the plain-torch reference.
    """

    columns: list[str]
    context_columns: list[str]
    column_selection: ColumnSelection
    standardizer: Standardizer
    context_standardizer: Standardizer
    learned_transform: LearnedTransform
    backend: str
    schema: TableSchema
    context_schema: TableSchema
    numeric_only: bool  # If true, a blank in the context is not replaced by the column's median.

    def convert_rows(
        self, rows: Any, context: Any, name: str, width: int, columns: Sequence[str] = ()
    ) -> tuple[Tensor, Tensor]:
        """Convert the argument `name`, of `width` columns, and `context` to one batch shape."""
        device, schema = self.standardizer.shift.device, self.schema
        replace_labels = schema.frame_converter if columns else None
        rows = convert_model_input(rows, name, width, columns, device, replace_labels)
        if (context := self.convert_context(context)) is None:
            return rows, rows.new_empty((*rows.shape[:-1], 0), dtype=torch.float64)
        try:
            # torch.broadcast_shapes takes half a second to import its dependencies.
            column, _ = torch.broadcast_tensors(rows[..., :1], context[..., :1])
        except RuntimeError:
            raise InputValueError(
                f"the shapes of the rows, {tuple(rows.shape)}, and of the context, "
                f"{tuple(context.shape)}, do not broadcast"
            ) from None
        return rows.expand(*column.shape[:-1], -1), context.expand(*column.shape[:-1], -1)

    def convert_context(self, context: Any) -> Tensor | None:
        names = self.context_columns
        if context is None and not names:
            return None
        if context is None:
            raise InputValueError(
                f"the model is conditional: pass context with the columns {names}"
            )
        if not names:
            raise InputValueError("context was given, but the model was fitted without one")
        device, replace_labels = self.standardizer.shift.device, self.context_schema.frame_converter
        context = convert_model_input(context, "context", len(names), names, device, replace_labels)
        return self.fill_context(context.double())

    def fill_context(self, context: Tensor) -> Tensor:
        """Replace the blanks of `context` that the model has no input for."""
        if self.numeric_only:
            return context
        return torch.where(context.isnan(), self.context_standardizer.shift, context)

    def standardize_context(self, context: Tensor) -> Tensor:
        if (
            not context.shape[-1]
            or requires_gradient([context])
            or not self._should_use_fused(context)
        ):
            return self._standardize_context(context)
        rows, thread_count = fused.flatten_rows(context), get_thread_count()
        return kernels.standardize_context(self._get_columns(), rows, thread_count).view_as(context)

    def compute_latent_context(self, context: Tensor, dtype: torch.dtype) -> Tensor | None:
        """Return the potential's context."""
        return self.standardize_context(context).to(dtype) if self.context_columns else None

    def compute_context_affine(self, context: Tensor) -> tuple[Tensor, Tensor]:
        """Return the shift and the log-scale that follow the learned transform."""
        return (torch.zeros_like(self.standardizer.shift),) * 2

    def encode(self, x: Any, context: Any, dtype: torch.dtype) -> EncodedRows:
        """Encode the user's `x` and `context`."""
        return self.encode_rows(*self.convert_data(x, context), dtype)

    def convert_data(self, x: Any, context: Any) -> tuple[Tensor, Tensor]:
        return self.convert_rows(x, context, "x", len(self.columns), self.columns)

    def encode_rows(self, x: Tensor, context: Tensor, dtype: torch.dtype) -> EncodedRows:
        """Encode the results of `convert_data`."""
        return self._encode(x, context, dtype, is_selected=False)

    def encode_selected(self, x: Tensor, context: Tensor, dtype: torch.dtype) -> EncodedRows:
        """Encode finite rows that have only the selected columns and are within the bounds."""
        return self._encode(x, context, dtype, is_selected=True)

    def decode(self, y: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        """Return the float64 rows that encode to `y`, and the log-determinant of each."""
        transform = self.learned_transform

        def reference(y: Tensor, context: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, ...]:
            return self._decode_rows(y, context, transform.compute_coefficients(weights))

        weights = transform.get_weights()
        if not self._should_use_fused(y, context):
            decode = functools.partial(
                self._decode_rows, coefficients=transform.compute_coefficients(weights)
            )
            return _apply_reference(decode, y, context)
        decoder = fused.FusedDecoder(
            self._get_columns(), fused.get_coefficients(transform, weights)
        )
        return fused.apply_fused(decoder, reference, y, context, weights)

    def prepare_decode(
        self, context: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor | None, RowDecoder]:
        """Return `compute_latent_context`, and `decode` at `context`, sharing their work."""
        return self.compute_latent_context(context, dtype), lambda y: self.decode(y, context)

    def round_samples(self, x: Tensor, context: Any) -> Tensor:
        selection = self.column_selection
        if not (selection.has_dependent_columns() or selection.has_grids()):
            return selection.reflect_into_limits(x).to(x.dtype)
        x, context = self.convert_rows(x, context, "x", x.shape[-1])
        if not self._should_use_fused(x, context):
            return self.finish_samples(x.double(), context).to(x.dtype)
        columns, thread_count = self._get_columns(), get_thread_count()

        def round_chunk(rows: Tensor, context: Tensor) -> tuple[Tensor]:
            rows = selection.reflect_into_limits(rows.double())
            return (kernels.round_to_grids(columns, rows, context, thread_count).to(x.dtype),)

        (rounded,) = map_chunks(round_chunk, fused.flatten_rows(x), fused.flatten_rows(context))
        return rounded.view_as(x)

    def finish_samples(self, x: Tensor, context: Tensor) -> Tensor:
        """`round_samples` in plain torch, for float64 rows and a converted `context`."""
        selection = self.column_selection
        return selection.round_to_grids(selection.reflect_into_limits(x), context)

    def make_support(self) -> Constraint:
        return make_box_constraint(*self.column_selection.bounds.unbind())

    @torch.no_grad()
    def freeze_encode(self) -> Callable[[Tensor, Tensor], EncodedRows]:
        """Return `encode_rows` in float32 at constant weights, in a form that exports to ONNX."""
        coefficients = self.learned_transform.compute_coefficients()
        return lambda x, context: self._encode_rows(x, context, coefficients, torch.float32)

    @torch.no_grad()
    def freeze_decode(self) -> Callable[[Tensor, Tensor], Tensor]:
        """Likewise for `decode` and `finish_samples`."""
        coefficients = self.learned_transform.compute_coefficients()
        coefficients.get_inverse_matrix()  # Cache it now, because ONNX cannot invert a matrix.

        def decode(y: Tensor, context: Tensor) -> Tensor:
            x, _ = self._decode_rows(y, context, coefficients)
            return self.finish_samples(x, context)

        return decode

    def get_coefficients(self, rows: Tensor) -> TransformCoefficients:
        """Return those of the learned transform, which eager inference on the CPU caches."""
        if torch.is_grad_enabled() or not self._can_use_kernels(rows):
            return self.learned_transform.compute_coefficients()
        return fused.get_constant_coefficients(self.learned_transform)

    def _should_use_fused(self, *tensors: Tensor) -> bool:
        return self._can_use_kernels(*tensors)

    def _can_use_kernels(self, *tensors: Tensor) -> bool:
        return (
            self.backend != "reference"
            and tensors[0].is_cpu
            and not any(map(is_traced, tensors))
            and not needs_reference()
        )

    def _get_columns(self) -> kernels.Columns:
        return fused.get_columns(
            self.column_selection, self.standardizer, self.context_standardizer
        )

    def _encode(
        self, x: Tensor, context: Tensor, dtype: torch.dtype, is_selected: bool
    ) -> EncodedRows:
        transform = self.learned_transform

        encode = self._encode_selected_rows if is_selected else self._encode_rows

        def reference(x: Tensor, context: Tensor, weights: Sequence[Tensor]) -> EncodedRows:
            return encode(x, context, transform.compute_coefficients(weights), dtype)

        weights = transform.get_weights()
        if not self._should_use_fused(x, context):
            bound = functools.partial(
                encode, coefficients=transform.compute_coefficients(weights), dtype=dtype
            )
            return EncodedRows(*_apply_reference(bound, x, context))
        coefficients = fused.get_coefficients(transform, weights)
        encoder = fused.FusedEncoder(self._get_columns(), coefficients, dtype, is_selected)
        return EncodedRows(*fused.apply_fused(encoder, reference, x, context, weights))

    def _standardize_context(self, context: Tensor) -> Tensor:
        if context.shape[-1]:
            context, _ = self.context_standardizer(context)
        return context

    def _encode_selected_rows(
        self, x: Tensor, context: Tensor, coefficients: TransformCoefficients, dtype: torch.dtype
    ) -> EncodedRows:
        u, scale_logdet = self.standardizer(x)
        context = self._standardize_context(context)
        y, transform_logdet = coefficients.forward(u, context)
        latent_context = context.to(dtype) if context.shape[-1] else None
        return EncodedRows(y.to(dtype), latent_context, scale_logdet + transform_logdet)

    def _encode_rows(
        self, x: Tensor, context: Tensor, coefficients: TransformCoefficients, dtype: torch.dtype
    ) -> EncodedRows:
        """Encode rows with all columns. A row without a density is encoded as NaN."""
        selection, standardizer, x = self.column_selection, self.standardizer, x.double()
        is_finite = is_valid = (torch.cat([x, context], -1).abs() < math.inf).all(-1)
        selected = selection.select_columns(x)
        if selection.has_dependent_columns():
            is_valid = is_valid & ~selection.violates_formulas(x, context)
        if standardizer.is_bounded:
            is_valid = is_valid & ~standardizer.is_out_of_bounds(selected)
        # Replace invalid rows by the column medians, to keep NaN out of the weights' gradients.
        row_mask = is_valid[..., None]
        selected = torch.where(row_mask, selected, standardizer.shift)
        if context.shape[-1]:
            context = torch.where(row_mask, context, self.context_standardizer.shift)
        encoded = self._encode_selected_rows(selected, context, coefficients, dtype)
        logdet = torch.where(is_finite, torch.where(is_valid, encoded.logdet, -math.inf), math.nan)
        return EncodedRows(torch.where(row_mask, encoded.x, math.nan), encoded.context, logdet)

    def _decode_rows(
        self, y: Tensor, context: Tensor, coefficients: TransformCoefficients
    ) -> tuple[Tensor, Tensor]:
        u, transform_logdet = coefficients.inverse(y.double(), self._standardize_context(context))
        x, scale_logdet = self.standardizer.inverse(u)
        return self.column_selection.restore_columns(x, context), transform_logdet + scale_logdet
