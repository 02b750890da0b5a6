"""The order, names and shapes of the list of weights that the operators take."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops.types import Shape

LINEAR_INDEX = 1
OUTPUT_INDEX = 2
INPUT_LAYER_INDEX = 3


class NetworkWeights(NamedTuple):
    """The list holds the first three fields, then the weight and the bias of each layer."""

    quadratic: Tensor  # A or Q: (rank, d + 1 + c)
    linear: Tensor  # c: (1, d + 1 + c)
    output: Tensor  # w: (1, m)
    layer_weights: Sequence[Tensor]  # K_0: (m, d + 1 + c), then K_i: (m, m)
    layer_biases: Sequence[Tensor]  # b_i: (m,)


def unpack_weights(weights: Sequence[Tensor]) -> NetworkWeights:
    """Name the entries of the list `weights`."""
    quadratic, linear, output, *layers = weights
    return NetworkWeights(quadratic, linear, output, layers[::2], layers[1::2])


def get_weight_name(index: int) -> str:
    """Return the `state_dict` key of the weight at `index` in the list."""
    if index < INPUT_LAYER_INDEX:
        return ("A", "c.weight", "w.weight")[index]
    layer, is_bias = divmod(index - INPUT_LAYER_INDEX, 2)
    return f"N.layers.{layer}.{'bias' if is_bias else 'weight'}"


def get_weight_shapes(input_count: int, hidden: int, layers: int, rank: int) -> list[Shape]:
    """Return the shape of each weight in the list, for `input_count` = d + 1 + c."""
    shapes: list[Shape] = [(rank, input_count), (1, input_count), (1, hidden)]
    for width in [input_count] + [hidden] * (layers - 1):
        shapes += [(hidden, width), (hidden,)]
    return shapes


@torch.no_grad()
def randomize_weights(named_weights: Iterable[tuple[str, Tensor]], seed: int = 0) -> None:
    """Overwrite weights with values that curve the paths and leave the units unsaturated.

    `named_weights` has a potential's names, as from `named_parameters()`. The values are
    representable in float32, so that both dtypes get the same model.
    """
    weights = dict(named_weights)
    generator = torch.Generator().manual_seed(seed)
    hidden, input_count = weights["N.layers.0.weight"].shape
    scales = {"A": 0.3 / math.sqrt(input_count), "w.weight": math.sqrt(input_count / hidden) / 2}
    for name, weight in weights.items():
        scale = scales.get(name, weight.shape[-1] ** -0.5 if name.endswith("weight") else 0.3)
        values = torch.randn(weight.shape, generator=generator, dtype=torch.float64)
        weight.copy_((values * scale).float())
