"""The fixed, column-wise map from a table's units to unbounded values of unit scale."""

from typing import Any

import torch
from torch import Tensor

from otflow_ext._serialization.schema import saved_as
from otflow_ext._tabular.transforms.base import Float64Module, clamp_columns, sum_columns

UNBOUNDED = 1e300  # the magnitude of an absent bound in `Standardizer.bounds`


class Standardizer(Float64Module):
    """Shifts and scales each column, maps its bounds to ±∞, and compresses its tails."""

    shift: Tensor
    scale: Tensor
    bounds: Tensor  # low and high, after the shift and scale
    tail_thresholds: Tensor = saved_as("fences")  # low and high; the map is logarithmic outside

    def __init__(self, column_count: int, is_bounded: bool = False) -> None:
        super().__init__()
        self.is_bounded = is_bounded
        vector, pair = (column_count,), (2, column_count)
        self.register_zero_buffers(shift=vector, scale=vector, bounds=pair, fences=pair)

    def is_out_of_bounds(self, x: Tensor) -> Tensor:
        """Return a mask of the rows of `x` that have a value on or beyond a bound."""
        u = (x - self.shift) / self.scale
        low, high = self.bounds.unbind()
        return ((u <= low) | (u >= high)).any(-1)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the standardized `x`, and each row's log-determinant over the columns `mask`."""
        y, log_slopes = self.transform_columns(x)
        return y, sum_columns(log_slopes, mask)

    def transform_columns(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardized `x`, and the logarithm of the derivative at each entry."""
        u, slope = (x - self.shift) / self.scale, 1 / self.scale
        if self.is_bounded:
            # Far from the bounds this is the identity, so the Gaussian fit stays a good start.
            low, high = self.bounds.unbind()
            low_gap, high_gap = 1 - (low - u).exp(), 1 - (u - high).exp()
            u, slope = u + low_gap.log() - high_gap.log(), slope * (1 / low_gap + 1 / high_gap - 1)
        clamped, tail_sign = self._split_tails(u)
        compression = 1 + tail_sign * (u - clamped)
        return clamped + tail_sign * compression.log(), (slope / compression).log()

    def inverse(self, y: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return `y` in the table's units, and the log-determinants as `forward` sums them."""
        clamped, tail_sign = self._split_tails(y)
        excess = tail_sign * (y - clamped)
        u, logdet = clamped + tail_sign * (excess.exp() - 1), excess + self.scale.log()
        if self.is_bounded:
            low, high = self.bounds.unbind()
            low_excess, high_excess = _softplus(low - u), _softplus(u - high)
            logdet = logdet - low_excess - high_excess + (1 - (low - high).exp()).log()
            u = u + low_excess - high_excess
        return u * self.scale + self.shift, sum_columns(logdet, mask)

    def _split_tails(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Return `u` clamped to `tail_thresholds`, and −1, 0 or 1 for the tail that it is in."""
        clamped = clamp_columns(u, *self.tail_thresholds.unbind())
        return clamped, (u - clamped).sign()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Also derive `is_bounded`, which is not in the state dict, from the loaded `bounds`."""
        super()._load_from_state_dict(state_dict, prefix, *arguments)
        if f"{prefix}bounds" in state_dict and not self.bounds.is_meta:
            self.is_bounded = bool((self.bounds.abs() < UNBOUNDED).any())


def _softplus(x: Tensor) -> Tensor:
    return torch.where(x > 0, x, 0) + (1 + (-x.abs()).exp()).log()
