"""The learned layers before the flow.

They model what a smooth velocity field learns slowly: sharp features of single columns, and a
scale that all columns share.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor, nn

from otflow_ext._tabular.transforms.base import Float64Module
from otflow_ext._tabular.transforms.masked_whitening import MaskedSpan
from otflow_ext._tabular.transforms.spline import MonotoneSplines, SplineCoefficients

MIXING_LEARNING_RATE_SCALE = 0.5  # relative to the potential's weights


@dataclasses.dataclass
class TransformCoefficients:
    """A `LearnedTransform` at given weights. Both directions also return log-determinants."""

    marginal: SplineCoefficients
    matrix: Tensor
    context_matrix: Tensor
    offset: Tensor
    matrix_logdet: Tensor
    radial: SplineCoefficients
    isolated: frozenset[int]  # coordinates that `matrix` does not mix with others
    is_isolated: Tensor | None
    _inverse_matrix: Tensor | None = None

    def create_span(self, scale: Tensor, is_masked: Tensor, maskable: Iterable[int]) -> MaskedSpan:
        coupled = [index for index in maskable if index not in self.isolated]
        return MaskedSpan.create(self.matrix, scale, is_masked, coupled or [0], self.is_isolated)

    def get_inverse_matrix(self) -> Tensor:
        """Return the inverse of `matrix`, computed on first use because only sampling needs it."""
        if self._inverse_matrix is None:
            self._inverse_matrix = torch.linalg.inv(self.matrix)
        return self._inverse_matrix

    def forward(self, u: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        marginals, marginal_logdet = self.marginal.forward(u)
        whitened = marginals @ self.matrix + self.compute_shift(context)
        y, radial_logdet = map_radius(self.radial.forward, whitened, u.shape[-1])
        return y, marginal_logdet + self.matrix_logdet + radial_logdet

    def inverse(self, y: Tensor, context: Tensor) -> tuple[Tensor, Tensor]:
        whitened, radial_logdet = map_radius(self.radial.inverse, y, y.shape[-1])
        marginals = (whitened - self.compute_shift(context)) @ self.get_inverse_matrix()
        u, marginal_logdet = self.marginal.inverse(marginals)
        return u, marginal_logdet - self.matrix_logdet + radial_logdet

    def compute_shift(self, context: Tensor) -> Tensor:
        return context @ self.context_matrix + self.offset if context.shape[-1] else self.offset


def map_radius(
    spline: Callable[[Tensor], tuple[Tensor, Tensor]], y: Tensor, dimensions: Tensor | int
) -> tuple[Tensor, Tensor]:
    """Apply `spline` to the norm of each row of `y`, which varies in `dimensions` coordinates.

    Returns the rows and their log-determinants.
    """
    # The spline is linear near zero, so 1e-24 only prevents 0 / 0. It is a lower limit, because
    # the ONNX optimizer removes the addition of so small a constant.
    radius = (y * y).sum(-1, keepdim=True).clamp(min=1e-24).sqrt()
    new_radius, log_slope = spline(radius)
    ratio = new_radius / radius
    return y * ratio, log_slope + (dimensions - 1) * ratio[..., 0].log()


class LearnedTransform(Float64Module):
    """A spline for each column, an affine map, and a spline for the distance from the origin.

    At zero weights it is the whitening of the Gaussian fit:
    (u − `mean` − context @ `regression`) @ `whitening`.
    """

    mean: Tensor
    regression: Tensor
    whitening: Tensor
    is_isolated: Tensor | None = None

    def __init__(
        self, column_count: int, context_count: int, knot_count: int, isolated: Iterable[int] = ()
    ) -> None:
        super().__init__()
        self.isolated = frozenset(isolated)
        if self.isolated:
            flags = [index in self.isolated for index in range(column_count)]
            self.register_constants(bool, is_isolated=flags)
        self.marginal = MonotoneSplines(column_count, knot_count, anchor_index=knot_count // 2)
        self.radial = MonotoneSplines(1, knot_count, anchor_index=0)
        self.register_zero_buffers(
            mean=(column_count,),
            regression=(context_count, column_count),
            whitening=(column_count, column_count),
        )
        # The rows correct the matrix, the context matrix and the offset.
        mixing_shape = column_count + context_count + 1, column_count
        self.mixing = nn.Parameter(torch.zeros(mixing_shape, dtype=torch.float64))

    def get_weights(self) -> list[Tensor]:
        return [self.marginal.raw_log_slopes, self.radial.raw_log_slopes, self.mixing]

    def compute_coefficients(self, weights: Sequence[Tensor] = ()) -> TransformCoefficients:
        """Return the transform at `weights`, by default at `get_weights()`."""
        marginal_weights, radial_weights, mixing = weights or self.get_weights()
        mixing = MIXING_LEARNING_RATE_SCALE * mixing
        mixing, context_matrix, offset = mixing.tensor_split((len(self.mean), -1))
        matrix = torch.addmm(self.whitening, self.whitening, mixing)
        if self.is_isolated is not None:
            is_cut = self.is_isolated | self.is_isolated[:, None]
            matrix = torch.where(is_cut, matrix.diagonal().diag(), matrix)
        return TransformCoefficients(
            self.marginal.compute_coefficients(marginal_weights),
            matrix,
            context_matrix - self.regression @ matrix,
            offset[0] - self.mean @ matrix,
            torch.linalg.slogdet(matrix).logabsdet,
            self.radial.compute_coefficients(radial_weights),
            self.isolated,
            self.is_isolated,
        )
