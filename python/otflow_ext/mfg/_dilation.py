"""A unit of length that follows the width of a diffusing density, and a matching unit of time."""

import math
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor


class Dilation(NamedTuple):
    """The factor r(t) of the unit of length, and the phase s(t) = ∫dt / r², from 0 to 1.

    r² is proportional to (1 + q t)(1 + (q + δ) t), which is the variance of a Gaussian bridge. The
    diffusion has the same coefficient in (x / r, s) as in (x, t). Steps that are equal in s are
    short where the density is narrow and so changes quickly. With δ = 0, r is 1 and s is t.
    Times and phases are numbers or tensors.
    """

    contraction: float = 0.0  # q, which is above −1
    spreading: float = 0.0  # δ = 2ν / (the initial variance)

    @classmethod
    def from_gaussian_game(
        cls, variance: float, diffusion: float, stiffness: float, kl_weight: float
    ) -> Self:
        """Return the optimal dilation of a Gaussian of `variance`, for a transport weight of 1.

        The terminal cost is (stiffness − 1) x² / 2 plus `kl_weight` · log ρ.
        """
        spreading = 2 * diffusion / variance
        # z = 1 + q is the positive root of stiffness · z² + linear · z = constant.
        linear, constant = stiffness * spreading - 1, spreading + kl_weight / variance
        root = math.sqrt(linear**2 + 4 * stiffness * constant)
        z = 2 * constant / (root + linear) if linear > 0 else (root - linear) / (2 * stiffness)
        return cls(z - 1, spreading)

    @property
    def log_range(self) -> float:
        """k, such that s = log(1 + δt / (1 + qt)) / k. It also gives r³r″ = −k² / 4."""
        return math.log1p(self.spreading / (1 + self.contraction))

    @property
    def growth(self) -> float:
        """1 / r(0): the typical width, relative to the initial one."""
        return math.sqrt(self.spreading / self.log_range) if self.spreading else 1.0

    def compute_factor(self, t: Any) -> Any:
        """Return r(t)."""
        q, p = self.contraction, self.contraction + self.spreading
        return ((1 + q * t) * (1 + p * t)) ** 0.5 / self.growth

    def compute_rate(self, t: Any) -> Any:
        """Return r(t) r′(t)."""
        q, p = self.contraction, self.contraction + self.spreading
        return (p + q + 2 * p * q * t) / (2 * self.growth**2)

    def to_phase(self, t: Any) -> Any:
        if not self.spreading:
            return t
        ratio = self.spreading * t / (1 + self.contraction * t)
        return (torch if isinstance(t, Tensor) else math).log1p(ratio) / self.log_range

    def to_time(self, phase: Any) -> Any:
        if not self.spreading:
            return phase
        ratio = (torch if isinstance(phase, Tensor) else math).expm1(self.log_range * phase)
        t = ratio / (self.spreading - self.contraction * ratio)
        # Rounding can exceed 1, where a user's cost such as √(1 − t) is undefined.
        return t.clamp(max=1) if isinstance(t, Tensor) else min(t, 1.0)

    def split_interval(self, t0: float, t1: float, steps: int) -> list[float]:
        """Return times from `t0` to `t1`, with equal phase steps of at most 1 / `steps`."""
        start, end = self.to_phase(t0), self.to_phase(t1)
        count = math.ceil(round(steps * (end - start), 4))
        inner = [self.to_time(start + (end - start) * index / count) for index in range(1, count)]
        return [t0, *inner, t1] if count else [t0]
