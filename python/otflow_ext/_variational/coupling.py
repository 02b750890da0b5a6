"""Affine coupling layers (Dinh et al., 2017, arXiv:1605.08803) between the whitening and the flow.

They model a scale that depends on other coordinates, as in a hierarchical model's posterior. A
gradient field learns that slowly, because it cannot scale x by exp(v) without also moving v.
"""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

_HIDDEN = 32
_INPUT_RANGE = 8.0  # Inputs are compressed logarithmically beyond this magnitude.
_MAX_LOG_SCALE = 8.0  # of one layer
_OUTPUT_GAIN = 0.5  # scales the learning rate of the output weights


def create_masks(features: int) -> Tensor:
    """Returns the fewest masks in which every coordinate conditions every other at least once.

    Each coordinate is a condition in its own subset of half of the layers. No such subset contains
    another (Sperner's theorem), so the result does not depend on an order of the coordinates.
    """
    count = next(n for n in itertools.count() if math.comb(n, n // 2) >= features)
    subsets = [*itertools.combinations(range(count), count // 2)]
    subsets = [subsets[index * len(subsets) // features] for index in range(features)]
    masks = [[layer in subset for subset in subsets] for layer in range(count)]
    return torch.tensor(masks, dtype=torch.float32).reshape(count, features)


class _CouplingLayer(nn.Module):
    """Computes a log-scale and a shift for the coordinates where `mask` is 0, from the others."""

    mask: Tensor

    def __init__(self, mask: Tensor) -> None:
        super().__init__()
        features = len(mask)
        self.register_buffer("mask", mask.clone())
        self.input = nn.Linear(features, _HIDDEN)
        # The output reads the hidden units and the inputs, so a linear dependence is exact.
        self.output = nn.Parameter(torch.zeros(2 * features, _HIDDEN + features))

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        clamped = y.clamp(-_INPUT_RANGE, _INPUT_RANGE)
        inputs = (clamped + torch.asinh(y - clamped)) * self.mask
        outputs = linear(torch.cat([silu(self.input(inputs)), inputs], -1), self.output)
        gains = _OUTPUT_GAIN * (1 - self.mask)
        log_scale, shift = (outputs.unflatten(-1, (2, -1)) * gains).unbind(-2)
        return log_scale.clamp(-_MAX_LOG_SCALE, _MAX_LOG_SCALE), shift


class AffineCouplings(nn.Module):
    """An elementwise affine map and the coupling layers. It starts as the identity."""

    def __init__(self, features: int) -> None:
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(features))
        self.log_scale = nn.Parameter(torch.zeros(features))
        self.layers = nn.ModuleList(map(_CouplingLayer, create_masks(features)))

    def forward(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Maps whitened rows to inputs of the flow. Also returns the log-determinants."""
        y, total = (y - self.shift) * (-self.log_scale).exp(), self.log_scale.expand_as(y)
        for layer in self.layers:
            log_scale, shift = layer(y)
            y, total = (y - shift) / log_scale.exp(), total + log_scale
        return y, -total.sum(-1)

    def inverse(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The inverse of `forward`, and its log-determinants."""
        total = self.log_scale.expand_as(y)
        for layer in reversed([*self.layers]):
            log_scale, shift = layer(y)
            y, total = y * log_scale.exp() + shift, total + log_scale
        return y * self.log_scale.exp() + self.shift, total.sum(-1)
