"""Paths with fixed endpoints, as a straight line plus a sine series."""

import math
from collections.abc import Iterable
from typing import NamedTuple, Self

import torch
from torch import Tensor

MODE_COUNT = 32


class SinePaths(NamedTuple):
    """x(t) = start + t · displacement + Σₖ aₖ √2 sin(kπt) / (kπ), for each row.

    In this basis, ∫|x′|² dt = |displacement|² + Σₖ|aₖ|².
    """

    start: Tensor  # (rows, d)
    displacement: Tensor  # (rows, d)
    coefficients: Tensor  # the aₖ, (rows, MODE_COUNT, d)

    @classmethod
    def from_positions(cls, positions: Tensor) -> Self:
        """Interpolate `positions`, of shape (rows, MODE_COUNT + 2, d), at equally spaced times."""
        start, displacement = positions[:, 0], positions[:, -1] - positions[:, 0]
        times = torch.linspace(0, 1, MODE_COUNT + 2, dtype=start.dtype, device=start.device)
        deviations = positions - start[:, None] - times[:, None] * displacement[:, None]
        frequencies = _build_frequencies(times)[:, None]
        transform = math.sqrt(2) / (MODE_COUNT + 1) * frequencies * (frequencies * times).sin()
        return cls(start, displacement, transform @ deviations)

    @classmethod
    def concatenate(cls, chunks: Iterable[Self]) -> Self:
        return cls(*map(torch.cat, zip(*chunks, strict=True)))

    def select_rows(self, index: Tensor | slice) -> Self:
        return type(self)(*(tensor[index] for tensor in self))

    def compute_positions(self, times: Tensor) -> Tensor:
        """Return x, of shape (rows, count, d), at `times`, of shape (count,) or (rows, count)."""
        frequencies = _build_frequencies(times)
        basis = math.sqrt(2) * (times[..., None] * frequencies).sin() / frequencies
        line = self.start[:, None] + times[..., None] * self.displacement[:, None]
        return line + basis @ self.coefficients

    def compute_velocities(self, times: Tensor) -> Tensor:
        """Return x′, with the shapes of `compute_positions`."""
        basis = math.sqrt(2) * (times[..., None] * _build_frequencies(times)).cos()
        return self.displacement[:, None] + basis @ self.coefficients

    def sample_times(self, count: int) -> Tensor:
        """Return equally spaced times with a random offset, on which a mean is unbiased."""
        return (torch.arange(count).to(self.start) + self.start.new_empty(()).uniform_()) / count


def _build_frequencies(like: Tensor) -> Tensor:
    return math.pi * torch.arange(1, MODE_COUNT + 1).to(like)
