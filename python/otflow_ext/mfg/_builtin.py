"""The two experiments of Ruthotto, Osher, Li, Nurbekyan and Wu Fung (PNAS 117(17), 2020)."""

import math

import torch
from torch import Tensor
from torch.distributions import Categorical, Distribution, Independent, MixtureSameFamily, Normal

from otflow_ext._utils.validation import check_count
from otflow_ext.mfg._costs import KL, Entropy, Preference
from otflow_ext.mfg._problem import MAX_FEATURES, Problem

_VARIANCE = 0.3


def _make_gaussians(planar_means: Tensor, d: int, dtype: torch.dtype) -> Distribution:
    """Return isotropic Gaussians whose means are `planar_means`, padded with zeros to length d."""
    d = check_count("d", d, 2, MAX_FEATURES)
    means = torch.nn.functional.pad(planar_means.to(dtype), (0, d - 2))
    return Independent(Normal(means, math.sqrt(_VARIANCE), validate_args=False), 1, False)


def mixture_transport(
    d: int = 2, dtype: torch.dtype = torch.float32, *, diffusion: float = 0.0
) -> Problem:
    """Return the problem that transports eight Gaussians on a circle to one at the origin.

    `d` is the dimension, from 2 to 2048. `diffusion` is as in `Problem`. Without it, the optimal
    objective is 10.686 for every `d`.
    """
    angles = torch.arange(8, dtype=torch.float64) * math.pi / 4
    components = _make_gaussians(4 * torch.stack([angles.cos(), angles.sin()], 1), d, dtype)
    initial = MixtureSameFamily(Categorical(torch.ones(8, dtype=dtype)), components, False)
    costs = KL(_make_gaussians(torch.zeros(2), d, dtype), 5)
    return Problem(initial, costs, transport_weight=2, diffusion=diffusion)


def _compute_obstacle_cost(x: Tensor, t: Tensor) -> Tensor:
    x0, x1 = x[:, :2].unbind(1)
    return torch.exp(-x0.square() / 2 - x1.square()) * (50 / (math.sqrt(2) * math.pi))


def crowd_motion(
    d: int = 2, dtype: torch.dtype = torch.float32, *, diffusion: float = 0.0
) -> Problem:
    """Return the problem that moves a Gaussian crowd around an obstacle at the origin.

    `d` is the dimension, from 2 to 2048. `diffusion` is as in `Problem`. Without it, the optimal
    objective is 19.692 − 0.00818457 (d − 2).
    """
    initial, target = (_make_gaussians(torch.tensor([0.0, y]), d, dtype) for y in (3.0, -3.0))
    costs = Entropy(0.01) + Preference(_compute_obstacle_cost) + KL(target, 5)
    return Problem(initial, costs, diffusion=diffusion)
