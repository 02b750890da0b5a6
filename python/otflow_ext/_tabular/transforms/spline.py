"""Monotone quadratic splines, one for each column."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from otflow_ext._serialization.schema import saved_as
from otflow_ext._tabular.transforms.base import Float64Module, sum_columns


class SplineCoefficients(NamedTuple):
    """The splines at given weights.

    The slope is linear between the knots and constant outside them, so densities are continuous
    and the inverse needs only a square root.
    """

    interior_knots: Tensor  # (columns, knots - 2)
    interior_heights: Tensor  # the values at `interior_knots`
    segments: Tensor  # (5, columns · segments): left knot, left height, width, both slopes
    segment_offsets: Tensor  # the index of each column's first segment

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the values at `x`, and each row's log-determinant over the columns in `mask`."""
        knot, height, width, left_slope, right_slope = self._find_segments(self.interior_knots, x)
        fraction = ((x - knot) / width).clamp(0, 1)
        slope, run = left_slope + fraction * (right_slope - left_slope), fraction * width
        y = height + run * (left_slope + slope) / 2 + (x - knot - run) * slope
        return y, sum_columns(slope.log(), mask)

    def inverse(self, y: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the points whose values are `y`, and log-determinants as `forward` sums them."""
        knot, height, width, left_slope, right_slope = self._find_segments(self.interior_heights, y)
        segment_rise = width * (left_slope + right_slope) / 2
        fraction = ((y - height) / segment_rise).clamp(0, 1)
        slope = torch.sqrt(
            left_slope * left_slope
            + fraction * (right_slope * right_slope - left_slope * left_slope)
        )
        rise = fraction * segment_rise
        x = knot + 2 * rise / (left_slope + slope) + (y - height - rise) / slope
        return x, -sum_columns(slope.log(), mask)

    def _find_segments(self, edges: Tensor, values: Tensor) -> tuple[Tensor, ...]:
        """Return the five entries of `segments` for the interval of `edges` around each value."""
        if torch.compiler.is_exporting():  # ONNX has no binary search.
            index = (values[..., None] >= edges).sum(-1)
        else:
            columns = values.detach().reshape(-1, len(edges)).T.contiguous()
            index = torch.searchsorted(edges, columns, right=True).T.reshape(values.shape)
        index = (self.segment_offsets + index).reshape(1, -1).expand(5, -1)
        return self.segments.gather(1, index).reshape(5, *values.shape).unbind()


class MonotoneSplines(Float64Module):
    """Splines that are the identity at zero weights, and always fix the knot at `anchor_index`."""

    knots: Tensor
    raw_log_slopes: Tensor = saved_as("bends")
    learning_rate_scales: Tensor = saved_as("gains")  # multiply each column's `raw_log_slopes`
    smoothing: Tensor  # mixes the `raw_log_slopes` of neighboring knots

    def __init__(self, column_count: int, knot_count: int, anchor_index: int) -> None:
        super().__init__()
        self.anchor_index = anchor_index
        self.register_zero_buffers(
            knots=(column_count, knot_count), gains=(column_count, 1), smoothing=(knot_count,) * 2
        )
        self.bends = nn.Parameter(torch.zeros(self.knots.shape, dtype=torch.float64))

    def initialize_knots(self, values: Tensor, learning_rate_scales: Tensor) -> None:
        """Set the knots to quantiles of the columns of `values`.

        The quantile levels are the mean of a uniform and a normal spacing, which resolve the
        center and the tails respectively.
        """
        knot_count = self.knots.shape[1]
        ramp = torch.linspace(-1, 1, knot_count, dtype=torch.float64)
        levels = (torch.special.ndtr(3 * ramp) + (1 + 0.998 * ramp) / 2) / 2
        sorted_values = np.sort(values.numpy(), 0)  # faster than one selection for each knot
        quantiles = torch.from_numpy(np.quantile(sorted_values, levels.numpy(), axis=0))
        # The ramp keeps the knots distinct where values repeat.
        self.knots = (quantiles.T + 1e-4 * (1 + ramp)).contiguous()
        self.learning_rate_scales = learning_rate_scales[:, None]
        kernel = (-4 * (ramp[:, None] - ramp).abs()).exp()
        self.smoothing = 0.7 * kernel / kernel.norm(dim=0) + 0.5 * torch.eye(knot_count)

    @torch.no_grad()
    def set_log_slopes(self, log_slopes: Tensor) -> None:
        """Set the weights so that the logarithms of the slopes at the knots are `log_slopes`."""
        smoothed = log_slopes / self.learning_rate_scales
        self.raw_log_slopes.copy_(torch.linalg.solve(self.smoothing, smoothed, left=False))

    def compute_coefficients(self, raw_log_slopes: Tensor) -> SplineCoefficients:
        knots, widths = self.knots, self.knots.diff()
        slopes = (raw_log_slopes @ self.smoothing * self.learning_rate_scales).exp()
        left_slopes, right_slopes = slopes[:, :-1], slopes[:, 1:]
        heights = nn.functional.pad(((right_slopes + left_slopes) / 2 * widths).cumsum(1), (1, 0))
        heights = heights + (knots - heights)[:, self.anchor_index, None]
        segments = torch.stack([knots[:, :-1], heights[:, :-1], widths, left_slopes, right_slopes])
        return SplineCoefficients(
            knots[:, 1:-1].contiguous(),
            heights.detach()[:, 1:-1].contiguous(),
            segments.flatten(1),
            torch.arange(0, widths.numel(), widths.shape[1], device=knots.device),
        )
