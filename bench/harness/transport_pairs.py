"""Pairs of distributions whose optimal map is known."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import celu, linear


class BenchmarkPair:
    """A Gaussian mixture, and its image under the gradient of a sum of two convex networks.

    The weights are those of Korotin et al., "Do Neural Optimal Transport Solvers Work?" (2021).
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.tensors = {name: torch.tensor(array).float() for name, array in arrays.items()}

    def sample_source(self, row_count: int, generator: torch.Generator) -> Tensor:
        centers, factors = self.tensors["centers"], self.tensors["factors"]
        components = torch.randint(len(centers), (row_count,), generator=generator)
        rows = torch.randn(row_count, centers.shape[1], generator=generator)
        for index, (center, factor) in enumerate(zip(centers, factors, strict=True)):
            rows[components == index] = linear(rows[components == index], factor, center)
        return rows

    @torch.enable_grad()
    def apply_map(self, x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        potential = self._evaluate_network("v1", x) + self._evaluate_network("v2", x)
        (gradient,) = torch.autograd.grad(potential.sum(), x)
        return self.tensors["scale"] * (gradient - self.tensors["shift"])

    def _evaluate_network(self, name: str, x: Tensor) -> Tensor:
        def get_weight(key: str) -> Tensor:
            return self.tensors[f"{name}/{key}"]

        def apply_quadratic(layer: int) -> Tensor:
            prefix = f"quadratic_layers.{layer}"
            squares = (x @ get_weight(f"{prefix}.quadratic_decomposed")[:, 0]).square()
            return squares + linear(x, get_weight(f"{prefix}.weight"), get_weight(f"{prefix}.bias"))

        state = apply_quadratic(0)
        for layer in range(2):
            weight = get_weight(f"convex_layers.{layer}.weight")
            state = celu(linear(state, weight) + apply_quadratic(layer + 1))
        return linear(state, get_weight("final_layer.weight"))[:, 0] + 0.005 * x.square().sum(1)


class RidgePair:
    """A correlated Gaussian, and its image under the gradient of a random convex function."""

    def __init__(self, features: int) -> None:
        generator = torch.Generator().manual_seed(features)
        self.factor, self.directions = (
            torch.randn(features, features, generator=generator) / features**0.5 for _ in range(2)
        )

    def sample_source(self, row_count: int, generator: torch.Generator) -> Tensor:
        noise = torch.randn(row_count, len(self.factor), generator=generator)
        return noise + noise @ self.factor / 2

    def apply_map(self, x: Tensor) -> Tensor:
        return x / 4 + linear(x, 4 * self.directions).tanh() @ self.directions


def load_pair(data_directory: Path | None, features: int) -> BenchmarkPair | RidgePair:
    """Returns the benchmark's pair if `data_directory` has one of this dimension."""
    if data_directory and (path := data_directory / "w2_benchmark" / f"d{features}.npz").exists():
        with np.load(path) as arrays:
            return BenchmarkPair(arrays)
    return RidgePair(features)
