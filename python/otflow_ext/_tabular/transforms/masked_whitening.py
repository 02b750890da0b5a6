"""The whitening of a Gaussian's marginal, for a different set of coordinates in each row.

Let w = (u W + b) ⊙ s whiten a complete row u. A change to a masked coordinate j moves w along
B_j = W_j ⊙ s. Removing those directions from w leaves a vector whose norm is the Mahalanobis
distance of the free coordinates. A reflection then maps the span of the B_j to the masked axes, and
moves the other axes as little as possible. For k masked coordinates this costs O(k² d) per row.

An *isolated* coordinate has only its diagonal entry in W, so it needs no slot.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from otflow_ext._utils.devices import is_asynchronous
from otflow_ext._utils.torch_compat import can_read_values, is_traced

_MIN_DYNAMIC_SLOTS = 2  # torch.export cannot trace a size that may be 1.
_exports_linalg = False


@contextlib.contextmanager
def export_linalg_operators() -> Iterator[None]:
    """Makes exports use torch's factorizations, on as many slots as each batch needs.

    The caller must translate these operators. By default they are unrolled over every maskable
    coordinate, since ONNX has none.
    """
    global _exports_linalg
    previous, _exports_linalg = _exports_linalg, True
    try:
        yield
    finally:
        _exports_linalg = previous


class MaskedSpan(NamedTuple):
    """The masked directions of each row, in k slots. An unused slot has zero rows."""

    axes: Tensor  # (..., k, d): E, the unit vectors of the masked coordinates
    basis: Tensor  # (..., k, d): Q = L⁻¹B, with orthonormal rows
    factor: Tensor  # (..., k, k): L, with L Lᵀ = B Bᵀ, their conditional precision
    is_isolated: Tensor | None  # (..., d): whether a coordinate is both masked and isolated
    diagonal: Tensor  # (..., d): that of W ⊙ s

    @classmethod
    def create(
        cls,
        matrix: Tensor,
        scale: Tensor,
        is_masked: Tensor,
        maskable: list[int],
        is_isolated: Tensor | None = None,
    ) -> Self:
        """`is_masked`, of shape (..., d), is true only where `maskable` or `is_isolated` say."""
        if is_isolated is not None:
            is_masked, is_isolated = is_masked & ~is_isolated, is_masked & is_isolated
        identity = torch.eye(len(matrix), dtype=matrix.dtype, device=matrix.device)
        if _exports_linalg and len(maskable) > _MIN_DYNAMIC_SLOTS and is_traced(is_masked):
            is_used, indices = _export_slots(is_masked)
            axes, rows = identity[indices], matrix[indices]
        elif not can_read_freely(is_masked):
            is_used = torch.stack([is_masked[..., index] for index in maskable], -1)
            axes, rows = (torch.stack([t[i] for i in maskable]) for t in (identity, matrix))
        else:
            slot_count = max(1, int(is_masked.sum(-1).max()) if is_masked.numel() else 0)
            is_used, indices = (
                t[..., :slot_count] for t in is_masked.sort(stable=True, descending=True)
            )
            axes, rows = identity[indices], torch.nn.functional.embedding(indices, matrix)
        usage = is_used[..., None].to(matrix.dtype)
        directions = rows * (usage * scale[..., None, :])
        padding = _make_identity(is_used.shape[-1], matrix) * (1 - usage)
        factor = _factorize(directions @ directions.mT + padding)
        basis = _solve_triangular(factor, directions, upper=False)
        return cls(axes * usage, basis, factor, is_isolated, matrix.diagonal() * scale)

    def compute_logdet(self) -> Tensor:
        """Returns log det L, by which the marginal's log-determinant is below the complete one."""
        logdet = self.factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
        if self.is_isolated is None:
            return logdet
        return logdet + torch.where(self.is_isolated, self.diagonal.abs().log(), 0).sum(-1)

    def project(self, w: Tensor) -> Tensor:
        """Removes the masked directions from `w`."""
        w = w - _combine_rows(self.basis, _dot_rows(self.basis, w))
        return w if self.is_isolated is None else torch.where(self.is_isolated, 0, w)

    def reflect(self, projected: Tensor) -> Tensor:
        """Maps a result of `project` to a vector of the same norm that is zero where masked."""
        return self._reflect(projected, self.axes, self.basis)

    def unreflect(self, y: Tensor) -> Tensor:
        """Inverts `reflect`."""
        return self._reflect(y, self.basis, self.axes)

    def draw_offsets(self, w: Tensor, noise: Tensor) -> Tensor:
        """Returns the change to the masked coordinates that draws them given the free ones.

        `noise`, of shape (..., d), is standard normal for a draw from the Gaussian.
        """
        residuals = _dot_rows(self.axes, noise) - _dot_rows(self.basis, w)
        inverse = _solve_triangular(self.factor.mT, _make_identity(residuals.shape[-1], w), True)
        offsets = _combine_rows(self.axes, _dot_rows(inverse, residuals))
        if self.is_isolated is None:
            return offsets
        return torch.where(self.is_isolated, (noise - w) / self.diagonal, offsets)

    def _reflect(self, vector: Tensor, target: Tensor, source: Tensor) -> Tensor:
        """The block reflection that makes `vector`, orthogonal to `source`, so to `target`."""
        system = _make_identity(source.shape[-2], vector) + target @ source.mT
        # The normal equations avoid torch's batched LU, which fails on several threads with MKL.
        factor = _factorize(system.mT @ system)
        right = _combine_rows(system, _dot_rows(target, vector))[..., None]
        coefficients = _solve_triangular(factor.mT, _solve_triangular(factor, right, False), True)
        return vector - _combine_rows(source + target, coefficients[..., 0])


def can_read_freely(tensor: Tensor) -> bool:
    """Whether Python can branch on the values of `tensor` without stalling a device."""
    return can_read_values(tensor) and not is_asynchronous(tensor.device)


def _export_slots(is_masked: Tensor) -> tuple[Tensor, Tensor]:
    """Returns whether each slot is used, and its coordinate, with a data-dependent slot count."""
    counts = torch.nn.functional.pad(is_masked.sum(-1).flatten(), (0, 1), value=_MIN_DYNAMIC_SLOTS)
    slot_count: Any = counts.max().item()
    torch._check(slot_count >= _MIN_DYNAMIC_SLOTS)
    # ONNX has no stable sort, so the keys are distinct. They are positive where masked.
    coordinate_count = is_masked.shape[-1]
    keys, indices = (is_masked * coordinate_count - torch.arange(coordinate_count)).topk(slot_count)
    return keys > 0, indices


def _should_unroll() -> bool:
    return torch.compiler.is_exporting() and not _exports_linalg


def _make_identity(size: int, like: Tensor) -> Tensor:
    return torch.eye(size, dtype=like.dtype, device=like.device)


def _dot_rows(matrix: Tensor, vector: Tensor) -> Tensor:
    return torch.einsum("...kd,...d->...k", matrix, vector)


def _combine_rows(matrix: Tensor, coefficients: Tensor) -> Tensor:
    return torch.einsum("...kd,...k->...d", matrix, coefficients)


def _factorize(matrix: Tensor) -> Tensor:
    """Returns the Cholesky factor."""
    if not _should_unroll():
        return torch.linalg.cholesky_ex(matrix).L
    columns = []
    for index in range(matrix.shape[-1]):
        columns.append(matrix[..., index] / matrix[..., index, index, None].sqrt())
        matrix = matrix - columns[-1][..., None] * columns[-1][..., None, :]
    return torch.stack(columns, -1).tril()


def _solve_triangular(matrix: Tensor, right: Tensor, upper: bool) -> Tensor:
    if not _should_unroll():
        return torch.linalg.solve_triangular(matrix, right, upper=upper)
    identity = _make_identity(matrix.shape[-1], matrix)
    for index in sorted(range(len(identity)), reverse=upper):
        multipliers = (matrix[..., index] - identity[index]) / matrix[..., index, index, None]
        right = right - multipliers[..., None] * right[..., index, None, :]
    return right
