"""The transforms on the CPU kernels of csrc/transforms. The plain-torch modules are the reference.

The kernels process the columns and the radius of each row, and torch computes the matrix product
between the two. All rows and contexts here are matrices.
"""

import copy
import functools
import operator
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from otflow_ext._ops.extension import kernels
from otflow_ext._ops.fork_safety import get_thread_count
from otflow_ext._ops.registration import needs_reference_backward
from otflow_ext._tabular.chunks import RowResults, get_chunk_row_count, map_chunks
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._tabular.transforms.learned_transform import (
    MIXING_LEARNING_RATE_SCALE,
    LearnedTransform,
    TransformCoefficients,
)
from otflow_ext._tabular.transforms.standardizer import Standardizer
from otflow_ext._utils.autograd import recompute_gradients
from otflow_ext._utils.torch_compat import (
    get_own_buffers,
    get_submodules,
    is_traced,
    requires_gradient,
)

# A function of x, the context and the weights of the learned transform.
type Reference = Callable[[Tensor, Tensor, Sequence[Tensor]], RowResults]


class _ModuleCache[Value]:
    """One value for each module, which is rebuilt when the tensors that it depends on change.

    An entry is replaced, never updated, so other threads and pending backward passes keep theirs.
    For the same reason a value must share no memory with those tensors.
    """

    def __init__(self) -> None:
        self._entries = weakref.WeakKeyDictionary[nn.Module, tuple[Any, Any, Value]]()

    def get(
        self, module: nn.Module, tensors: list[Tensor], key: Any, build: Callable[[], Value]
    ) -> Value:
        """Return `build()`, or the last value for `module` if `tensors` and `key` are unchanged."""
        if entry := self._entries.get(module):
            snapshot, last_key, value = entry
            if last_key == key and snapshot.matches(tensors):
                return value
        with torch.no_grad():
            snapshot, value = kernels.TensorSnapshot(tensors), build()
        self._entries[module] = snapshot, key, value
        return value


class _AffineBasis:
    """The affine map at zero weights, `initial`, and the matrix that multiplies `mixing`."""

    def __init__(self, transform: LearnedTransform) -> None:
        whitening = transform.whitening
        shifts = -torch.cat([transform.regression, transform.mean[None]]) @ whitening
        self.initial = torch.cat([whitening, shifts])
        basis = torch.block_diag(whitening, whitening.new_ones(len(shifts)).diag())
        basis[:, : len(whitening)] = self.initial
        self.scaled = MIXING_LEARNING_RATE_SCALE * basis


class FusedCoefficients:
    """A `LearnedTransform` at given `weights`. Its affine map is `features @ affine`."""

    def __init__(
        self, transform: LearnedTransform, weights: Sequence[Tensor], basis: _AffineBasis
    ) -> None:
        marginal_weights, radial_weights, mixing = weights
        self.marginal = kernels.Splines(transform.marginal, marginal_weights)
        self.radial = kernels.Splines(transform.radial, radial_weights)
        self.affine = torch.addmm(basis.initial, basis.scaled, mixing)
        self._basis, self._matrix = basis, self.affine[: mixing.shape[1]]
        self.matrix_logdet = torch.linalg.slogdet(self._matrix).logabsdet.item()

    @functools.cached_property
    def inverse_matrix(self) -> Tensor:
        return torch.linalg.inv(self._matrix)

    def compute_mixing_gradient(self, affine_gradient: Tensor, logdet_gradient: float) -> Tensor:
        """The adjoint of `affine` and `matrix_logdet`. Overwrites `affine_gradient`."""
        matrix_gradient = affine_gradient[: affine_gradient.shape[1]]
        matrix_gradient.add_(self.inverse_matrix.T, alpha=logdet_gradient)
        return self._basis.scaled.T.mm(affine_gradient)


_columns_cache = _ModuleCache[kernels.Columns]()
_basis_cache = _ModuleCache[_AffineBasis]()
_coefficient_cache = _ModuleCache[FusedCoefficients]()
_reference_cache = _ModuleCache[TransformCoefficients]()


def get_columns(
    selection: ColumnSelection, standardizer: Standardizer, context_standardizer: Standardizer
) -> kernels.Columns:
    """Return the kernels' copy of the fixed transforms."""
    tensors = [selection.bounds, selection.grids]
    if selection.has_dependent_columns():
        tensors += selection.selected_indices.double(), selection.slopes
        tensors += selection.offsets, selection.tolerances
    tensors += *get_own_buffers(standardizer), *get_own_buffers(context_standardizer)
    return _columns_cache.get(
        standardizer,
        tensors,
        (standardizer.is_bounded, context_standardizer.is_bounded),
        lambda: kernels.Columns(selection, standardizer, context_standardizer),
    )


def get_coefficients(transform: LearnedTransform, weights: Sequence[Tensor]) -> FusedCoefficients:
    """Return the coefficients at `weights`. They are cached because they cost O(columns³)."""
    tensors = [*get_own_buffers(transform)]
    basis = _basis_cache.get(transform, tensors, None, lambda: _AffineBasis(transform))
    tensors = [*weights, *_list_spline_buffers(transform)]
    return _coefficient_cache.get(
        transform, tensors, basis, lambda: FusedCoefficients(transform, weights, basis)
    )


def get_constant_coefficients(transform: LearnedTransform) -> TransformCoefficients:
    """Return the plain-torch coefficients without a graph, from a cache."""
    tensors = [
        *transform.get_weights(),
        *get_own_buffers(transform),
        *_list_spline_buffers(transform),
    ]
    return _reference_cache.get(
        transform,
        tensors,
        torch.is_inference_mode_enabled(),
        lambda: copy.deepcopy(transform.compute_coefficients()),
    )


def _list_spline_buffers(transform: LearnedTransform) -> list[Tensor]:
    return [t for splines in get_submodules(transform).values() for t in get_own_buffers(splines)]


class _Tape(NamedTuple):
    """The encoder's intermediate results for one chunk of rows."""

    features: Tensor
    whitened: Tensor
    column_logdet: Tensor
    log_indicator: Tensor


class FusedEncoder(NamedTuple):
    """Computes `EncodedRows` in `dtype`. With `is_selected`, rows are as for `encode_selected`."""

    columns: kernels.Columns
    coefficients: FusedCoefficients
    dtype: torch.dtype
    is_selected: bool

    def forward(self, x: Tensor, context: Tensor) -> tuple[RowResults, _Tape | None]:
        """Return the results, and a tape unless its size would grow with the row count."""
        if x.shape[0] <= get_chunk_row_count(x.shape[1] + context.shape[1]):
            tape = self._compute_tape(x, context)
            return self._compute_results(tape), tape
        return map_chunks(
            lambda *r: self._compute_results(self._compute_tape(*r)), x, context
        ), None

    def backward(
        self,
        x: Tensor,
        context: Tensor,
        tape: _Tape | None,
        cotangents: Sequence[Tensor | None],
        needs_gradients: Sequence[bool],
    ) -> RowResults:
        """Return the gradients of `x`, `context` and the three weights."""
        coefficients, thread_count = self.coefficients, get_thread_count()
        needs_rows, needs_weights = any(needs_gradients[:2]), any(needs_gradients[2:])
        weight_terms: list[Any] = []

        def compute_chunk_gradients(
            x: Tensor,
            context: Tensor,
            y_cotangent: Tensor | None,
            context_cotangent: Tensor | None,
            logdet_cotangent: Tensor | None,
        ) -> RowResults:
            features, whitened, _, log_indicator = tape or self._compute_tape(x, context)
            if logdet_cotangent is None:
                logdet_cotangent = torch.zeros_like(log_indicator)
            whitened_gradient, logdet_gradient, radial_gradient = kernels.encode_radius_adjoint(
                coefficients.radial,
                whitened,
                log_indicator,
                torch.zeros_like(whitened) if y_cotangent is None else y_cotangent.double(),
                logdet_cotangent,
                thread_count,
            )
            feature_gradient = nn.functional.linear(whitened_gradient, coefficients.affine)
            if needs_rows and context_cotangent is not None:
                feature_gradient[:, whitened.shape[1] : -1] += context_cotangent
            *row_gradients, marginal_gradient = kernels.encode_columns_adjoint(
                self.columns,
                coefficients.marginal,
                x.double(),
                context,
                self.is_selected,
                log_indicator,
                feature_gradient,
                logdet_cotangent,
                needs_rows,
                thread_count,
            )
            if needs_weights:
                affine_gradient = features.T.mm(whitened_gradient)
                terms = [marginal_gradient, radial_gradient, affine_gradient, logdet_gradient]
                weight_terms[:] = map(operator.add, weight_terms, terms) if weight_terms else terms
            return tuple(row_gradients)

        rows: list[Any] = [x, context, *cotangents]
        row_gradients = (
            compute_chunk_gradients(*rows) if tape else map_chunks(compute_chunk_gradients, *rows)
        )
        if not needs_weights:
            return *row_gradients, None, None, None
        marginal_gradient, radial_gradient, affine_gradient, logdet_gradient = weight_terms
        mixing_gradient = coefficients.compute_mixing_gradient(affine_gradient, logdet_gradient)
        return *row_gradients, marginal_gradient, radial_gradient, mixing_gradient

    def _compute_tape(self, x: Tensor, context: Tensor) -> _Tape:
        columns, coefficients, _, is_selected = self
        features, logdet, log_indicator = kernels.encode_columns(
            columns,
            coefficients.marginal,
            x.double(),
            context,
            is_selected,
            get_thread_count(),
        )
        return _Tape(features, features.mm(coefficients.affine), logdet, log_indicator)

    def _compute_results(self, tape: _Tape) -> RowResults:
        coefficients = self.coefficients
        y, logdet = kernels.encode_radius(
            coefficients.radial,
            tape.whitened,
            tape.column_logdet,
            coefficients.matrix_logdet,
            tape.log_indicator,
            get_thread_count(),
        )
        context = None
        if tape.features.shape[1] > (width := y.shape[1]) + 1:
            context = tape.features[:, width:-1].to(self.dtype, copy=True)
        return y.to(self.dtype), context, logdet


class FusedDecoder(NamedTuple):
    """Computes rows and their log-determinants. It has no adjoint kernel."""

    columns: kernels.Columns
    coefficients: FusedCoefficients

    def forward(self, y: Tensor, context: Tensor) -> tuple[RowResults, None]:
        return map_chunks(self._decode_chunk, y, context), None

    def _decode_chunk(self, y: Tensor, context: Tensor) -> RowResults:
        (columns, coefficients), thread_count = self, get_thread_count()
        whitened, logdet = kernels.decode_radius(
            coefficients.radial, y.double(), -coefficients.matrix_logdet, thread_count
        )
        whitened.sub_(coefficients.affine[-1])
        if context.shape[1]:
            scaled_context = kernels.standardize_context(columns, context, thread_count)
            whitened.addmm_(scaled_context, coefficients.affine[y.shape[1] : -1], alpha=-1)
        marginals = whitened.mm(coefficients.inverse_matrix)
        return kernels.decode_columns(
            columns, coefficients.marginal, marginals, context, logdet, thread_count
        )


def apply_fused(
    fused: FusedEncoder | FusedDecoder,
    reference: Reference,
    x: Tensor,
    context: Tensor,
    weights: Sequence[Tensor],
) -> RowResults:
    """Return `reference(x, context, weights)` as `fused` computes it, for any batch shape."""
    if x.ndim != 2:
        rows = flatten_rows(x), flatten_rows(context)
        results = apply_fused(fused, reference, *rows, weights)
        return tuple(t if t is None else t.view(x.shape[:-1] + t.shape[1:]) for t in results)
    if requires_gradient((x, context, *weights)):
        return _FusedFunction.apply(fused, reference, x, context, *weights)
    results, _ = fused.forward(x, context)
    return results


def flatten_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


class _FusedFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, fused: FusedEncoder | FusedDecoder, reference: Reference, *tensors: Tensor
    ) -> RowResults:
        ctx.fused, ctx.reference = fused, reference
        ctx.save_for_backward(*(t.clone() if t.is_inference() else t for t in tensors))
        ctx.set_materialize_grads(False)
        results, ctx.tape = fused.forward(*tensors[:2])
        return results

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> RowResults:
        tensors = ctx.saved_tensors
        if (
            isinstance(ctx.fused, FusedDecoder)
            or any(t is not None and is_traced(t) for t in cotangents)
            or needs_reference_backward(cotangents)
        ):
            gradients = recompute_gradients(
                lambda views: ctx.reference(*views[:2], views[2:]), tensors, cotangents
            )
        else:
            needs_gradients = ctx.needs_input_grad[2:]
            gradients = ctx.fused.backward(*tensors[:2], ctx.tape, cotangents, needs_gradients)
        return None, None, *gradients
