"""The trainable parameters of a dual potential, and the weights that they give.

Columns in raw units can differ by orders of magnitude. An isotropic network would then leave errors
of the largest column's size in all of them. So the coordinates are grouped by variance, each hidden
unit belongs to one group, and a weight between two groups is scaled to the smaller of them.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from otflow_ext._ops.weight_layout import unpack_weights
from otflow_ext._utils.torch_compat import multiply_tensors

_GROUP_RATIO = 30  # between the variances within one group and their mean
# Q = P + P² / this. The eigenvalues of I + Q are then above 0.02, so every c-transform is finite.
_QUADRATIC_DIVISOR = 3.9
_COLUMN_GAIN = 2
_MEAN_ACTIVATION = 1.2  # at initialization


class PotentialParameters:
    """Starts from φ = 0, which is the linear map.

    Args:
        scales: The standard deviation of each coordinate.
        columns: The result of `compute_column_directions`.
    """

    def __init__(self, scales: Tensor, columns: Tensor, hidden: int, layers: int) -> None:
        d = len(scales)
        self._factors, magnitudes = zip(*_list_factors(scales, hidden, layers), strict=True)
        self._gradient_factors = [1 / magnitude for magnitude in magnitudes]
        self.tensors = [torch.zeros_like(factor) for factor in self._factors]
        network = unpack_weights(self.tensors)
        network.layer_weights[0][:, :d].normal_(std=1 / math.sqrt(d))
        network.layer_biases[0].normal_()
        # Half of the units, or one for each column, start as functions of a single column.
        units = torch.arange(0, hidden, 2 if hidden >= 2 * d else 1, device=scales.device)
        directions = columns * _compute_group_variances(scales.square()).sqrt() / scales
        network.layer_weights[0][units, :d] = _COLUMN_GAIN * directions[units * d // hidden]
        for weight, bias in zip(network.layer_weights[1:], network.layer_biases[1:], strict=True):
            weight.normal_(std=1 / math.sqrt(3 * hidden))
            bias.copy_(-_MEAN_ACTIVATION * (weight * self._factors[-2]).sum(1))
        for tensor in self.tensors:
            tensor.requires_grad_()

    def compute_weights(self, tensors: list[Tensor]) -> list[Tensor]:
        """Returns the weights of φ for `self.tensors`, or for their moving averages."""
        quadratic, *others = multiply_tensors(tensors, self._factors)
        symmetric = (quadratic + quadratic.T) / 2
        return [torch.addmm(symmetric, symmetric, symmetric, alpha=1 / _QUADRATIC_DIVISOR), *others]

    def normalize_gradients(self) -> None:
        """Gives the gradients of all groups the same order of magnitude."""
        for tensor, factor in zip(self.tensors, self._gradient_factors, strict=True):
            assert tensor.grad is not None
            tensor.grad.mul_(factor)


def _list_factors(scales: Tensor, hidden: int, layers: int) -> list[tuple[Tensor, Tensor]]:
    """Returns, for each weight, its ratio to its parameter, and the magnitude of the gradient."""
    groups = _compute_group_variances(scales.square())
    units = groups[torch.arange(hidden, device=scales.device) * len(scales) // hidden]
    inputs = torch.cat([groups, groups[-1:]])  # The last input is the time, which is always 0.

    def connect(sources: Tensor) -> Tensor:
        """Returns the factors from standardized `sources` to the units."""
        ratios = sources / units[:, None]
        # A unit of a smaller group cannot correct a larger one, and would drift in the attempt.
        return torch.minimum(ratios, (_GROUP_RATIO / ratios).sqrt()).clamp(max=1)

    smaller_inputs = inputs.minimum(inputs[:, None])
    bias = torch.ones_like(units), units
    return [
        (smaller_inputs / (inputs * inputs[:, None]).sqrt(), smaller_inputs),
        (inputs.sqrt()[None], inputs[None]),
        (units[None], units[None]),
        (connect(inputs) / inputs.sqrt(), inputs.minimum(units[:, None])),
        bias,
        *[(connect(units), units.minimum(units[:, None])), bias] * (layers - 1),
    ]


def _compute_group_variances(variances: Tensor) -> Tensor:
    """Returns the mean of each entry's group. `variances` is descending."""
    size = int((variances * _GROUP_RATIO >= variances.mean()).sum())
    means = variances[:size].mean().expand(size)
    if size == len(variances):
        return means
    return torch.cat([means, _compute_group_variances(variances[size:])])


def average_potentials(weight_lists: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Returns the weights of one wider network that is the mean of the given ones."""
    quadratics, linears, outputs, input_weights, input_biases, *layers = zip(
        *weight_lists, strict=True
    )
    weights = [
        torch.stack(quadratics).mean(0),
        torch.stack(linears).mean(0),
        torch.cat(outputs, 1) / len(outputs),
        torch.cat(input_weights),
        torch.cat(input_biases),
    ]
    for matrices, biases in zip(layers[::2], layers[1::2], strict=True):
        weights += [torch.block_diag(*matrices), torch.cat(biases)]
    return weights
