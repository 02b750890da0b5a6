"""Synthetic distributions with sharp features, and two simulators for conditional models."""

import functools
import math
from collections.abc import Callable

import numpy as np
import torch
from numpy.random import Generator, default_rng
from torch import Tensor

from otflow_ext.experiments import toy

type Sampler = Callable[[Generator, int], np.ndarray]  # (generator, row_count) to rows
type Simulator = Callable[[Generator, int], tuple[np.ndarray, np.ndarray]]


def _sample_mixture(generator: Generator, row_count: int, features: int, std: float) -> np.ndarray:
    """Samples five Gaussians, whose standard deviations range from `std` to 4 `std`."""
    means = default_rng(features).permuted(np.tile(np.linspace(-2, 2, 5), (features, 1)), axis=1).T
    component = generator.integers(5, size=row_count)
    noise = generator.normal(size=(row_count, features))
    return means[component] + std * np.geomspace(1, 4, 5)[component, None] * noise


def _sample_intervals(generator: Generator, row_count: int) -> np.ndarray:
    """Samples a 1-D density that is uniform on each of three disjoint intervals."""
    bounds = np.array([[-2.5, -1.5], [-0.2, 0.0], [1.0, 3.0]])
    return generator.uniform(*bounds[generator.integers(3, size=row_count)].T)[:, None]


def _sample_shells(generator: Generator, row_count: int, features: int) -> np.ndarray:
    directions = generator.normal(size=(row_count, features))
    radii = generator.normal(generator.choice([1.0, 2.5], row_count), 0.06)
    return directions * (radii / np.linalg.norm(directions, axis=1))[:, None]


def _sample_helix(generator: Generator, row_count: int) -> np.ndarray:
    angle = generator.uniform(-2 * math.pi, 2 * math.pi, row_count)
    curve = np.stack([1.5 * np.cos(angle), 1.5 * np.sin(angle), angle / 3], axis=1)
    return generator.normal(curve, 0.05)


def _sample_manifold(
    generator: Generator, row_count: int, features: int, dimension: int
) -> np.ndarray:
    """Samples within about 0.02 of a curved manifold of `dimension`."""
    frequencies = default_rng(features).normal(0, 1.5, (dimension, features))
    phases = generator.uniform(-1, 1, (row_count, dimension)) @ frequencies + np.arange(features)
    return generator.normal(1.5 * np.sin(phases), 0.02)


def _sample_funnel(generator: Generator, row_count: int, features: int) -> np.ndarray:
    """Samples Neal's funnel: the first column sets the log-scale of the others."""
    rows = generator.normal(size=(row_count, features))
    rows[:, 1:] *= 0.5 * np.exp(1.2 * rows[:, :1])
    return rows


SAMPLERS: dict[str, Sampler] = {
    "intervals": _sample_intervals,
    "helix": _sample_helix,
    **{
        f"mixture-{d}d": functools.partial(_sample_mixture, features=d, std=0.03) for d in (1, 2, 3)
    },
    **{f"shells-{d}d": functools.partial(_sample_shells, features=d) for d in (2, 3)},
    **{f"funnel-{d}d": functools.partial(_sample_funnel, features=d) for d in (3, 10)},
    **{
        f"manifold-{d}d": functools.partial(_sample_manifold, features=d, dimension=dimension)
        for d, dimension in ((5, 1), (7, 2), (13, 2), (20, 3))
    },
}


def sample_rows(name: str, row_count: int, seed: int) -> Tensor:
    """Returns float32 rows of `name`, which is one of `SAMPLERS` or of the package's 2-D toys."""
    if name not in SAMPLERS:
        return toy(name, row_count, seed)
    return torch.from_numpy(SAMPLERS[name](default_rng(seed), row_count)).float()


# Two tasks of Lueckmann et al., "Benchmarking Simulation-Based Inference" (2021).
def _simulate_two_moons(generator: Generator, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    parameters = generator.uniform(-1, 1, (row_count, 2))
    angle = generator.uniform(-math.pi / 2, math.pi / 2, row_count)
    radius, (first, second) = generator.normal(0.1, 0.01, row_count), parameters.T / math.sqrt(2)
    horizontal = radius * np.cos(angle) + 0.25 - np.abs(first + second)
    return parameters, np.stack([horizontal, radius * np.sin(angle) + second - first], axis=1)


def _simulate_slcp(generator: Generator, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    parameters = generator.uniform(-3, 3, (row_count, 5))
    correlation = np.tanh(parameters[:, 4:])
    noise = generator.normal(size=(row_count, 4, 2))
    noise[..., 1] = correlation * noise[..., 0] + np.sqrt(1 - correlation**2) * noise[..., 1]
    points = parameters[:, None, :2] + parameters[:, None, 2:4] ** 2 * noise
    return parameters, points.reshape(row_count, 8)


# Each returns parameters from the prior, and an observation for each.
SIMULATORS: dict[str, Simulator] = {"two-moons": _simulate_two_moons, "slcp": _simulate_slcp}
