"""The networks that depend on the discrete variables of a row."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import linear, silu

from otflow_ext._tabular.discrete.fields import ABSENT
from otflow_ext._tabular.transforms.base import ConstantsModule, Float64Module

EMBEDDING_WIDTH = 16
_STATE_WIDTH, _CONDITIONER_WIDTH = 128, 64
_MAX_DIRECT_LEVELS = 1024  # The direct connections grow with the square of the level count.
_INITIAL_GAIN = 4.0  # of random weights, which offsets the factors below
_MAX_LOGIT, _MAX_LOG_SCALE = 30.0, 5.0
# A layer's weights are multiplied by one of these, which scales their learning rate.
_CONDITIONER_RATE_SCALE, _AFFINE_RATE_SCALE = 0.25, 0.1
_STATE_RATE_SCALE, _DIRECT_RATE_SCALE = 0.5, 1.0


class OneHotEncoder(Float64Module):
    """Maps variables to indicators minus their frequencies. An absent variable gives zeros."""

    frequencies: Tensor  # of each level, given that its variable is present
    gains: Tensor  # 1 for each level, or 0 if its variable is independent of all others
    level_variables: Tensor
    level_codes: Tensor

    def __init__(self, level_counts: list[int]) -> None:
        super().__init__()
        self.register_zero_buffers(frequencies=(sum(level_counts),), gains=(sum(level_counts),))
        variables = np.repeat(np.arange(len(level_counts)), level_counts)
        self.register_constants(np.int64, level_variables=variables)
        codes = [code for count in level_counts for code in range(count)]
        self.register_constants(np.float64, level_codes=codes)

    def fit_frequencies(self, variables: Tensor, mean_copy_count: float = 1.0) -> None:
        """Counts the levels of `variables`, with half a row more for each.

        `mean_copy_count` rows of a resample count as one row.
        """
        frequencies = [self.frequencies[:0]]
        for column, size in zip(variables.T, self.level_variables.bincount(), strict=True):
            counts = column[column != ABSENT].long().bincount(minlength=size).double()
            counts += 0.5 * mean_copy_count
            frequencies.append(counts / counts.sum())
        self.frequencies = torch.cat(frequencies)
        self.gains = torch.ones_like(self.frequencies)

    def get_indicators(self, variables: Tensor) -> Tensor:
        return variables.index_select(-1, self.level_variables) == self.level_codes

    def forward(self, variables: Tensor) -> Tensor:
        return self.encode_codes(variables.index_select(-1, self.level_variables), slice(None))

    def encode_codes(self, codes: Tensor, levels: slice) -> Tensor:
        """Returns the features of `levels`, given the `codes` of their variables."""
        centered = (codes == self.level_codes[levels]).double() - self.frequencies[levels]
        return torch.where(codes == ABSENT, 0, centered * self.gains[levels])


def _make_weight(output_count: int, input_count: int, *, is_zero: bool = False) -> nn.Parameter:
    weight = torch.zeros(output_count, input_count, dtype=torch.float32)
    if not (is_zero or weight.is_meta):
        weight.normal_(std=_INITIAL_GAIN / max(16, input_count) ** 0.5)
    return nn.Parameter(weight)


def append_one(x: Tensor) -> Tensor:
    """Appends the input of a layer's bias."""
    return nn.functional.pad(x, (0, 1), value=1.0)


class StateNetwork(ConstantsModule):
    """The distribution of each variable given the earlier ones and the context.

    It is a masked autoencoder (MADE; Germain et al., 2015) with a residual layer and direct
    connections. At zero output weights the variables are independent, with the frequencies of
    `one_hot`. An absent variable has no term, and no effect on the later ones.
    """

    input_mask: Tensor
    hidden_mask: Tensor
    output_mask: Tensor
    direct_mask: Tensor
    membership: Tensor

    def __init__(self, level_counts: list[int], context_width: int) -> None:
        super().__init__()
        self.one_hot, self.level_counts = OneHotEncoder(level_counts), level_counts
        level_count = sum(level_counts)
        # A unit of degree g depends on the variables before g, and on the context.
        levels, fixed = self.one_hot.level_variables.numpy(), np.full(context_width + 1, -1)
        first_degree = int(not context_width and len(level_counts) > 1)
        units = np.linspace(first_degree, len(level_counts), _STATE_WIDTH, endpoint=False) // 1
        inputs = np.concatenate([levels, fixed])
        self.direct_start = 0 if level_count <= _MAX_DIRECT_LEVELS else level_count
        masks = {
            "input_mask": _STATE_RATE_SCALE * (units[:, None] > inputs),
            "hidden_mask": _STATE_RATE_SCALE * (units[:, None] >= units),
            "output_mask": _STATE_RATE_SCALE * (levels[:, None] >= units),
            "direct_mask": _DIRECT_RATE_SCALE * (levels[:, None] > inputs[self.direct_start :]),
        }
        self.register_constants(
            np.float32,
            membership=levels[:, None] == np.arange(len(level_counts)),
            **masks,
        )
        self.input = _make_weight(*self.input_mask.shape)
        self.hidden = _make_weight(*self.hidden_mask.shape)
        self.output = _make_weight(*self.output_mask.shape, is_zero=True)
        self.direct = _make_weight(*self.direct_mask.shape, is_zero=True)

    def compute_weights(self, features: Tensor) -> Tensor:
        """Returns the unnormalized probability of each level. `features` is (one-hot, context)."""
        inputs = append_one(features.to(self.input.dtype))
        preactivations = linear(inputs, self.input * self.input_mask)
        direct = linear(inputs[..., self.direct_start :], self.direct * self.direct_mask)
        return self._finish_weights(preactivations, direct, slice(None))

    def compute_log_probs(self, variables: Tensor, features: Tensor) -> Tensor:
        """Returns the log-probability of each variable, or 0 if it is absent."""
        weights = self.compute_weights(features)
        chosen = (weights * self.one_hot.get_indicators(variables)) @ self.membership
        totals = weights @ self.membership
        return torch.where(variables == ABSENT, 1, chosen / totals).log().double()

    def compute_quantiles(self, variables: Tensor, features: Tensor) -> Tensor:
        """Returns the center of the interval of uniform noise that gives each variable."""
        weights, encoder = self.compute_weights(features).double(), self.one_hot
        differences = variables.index_select(-1, encoder.level_variables) - encoder.level_codes
        membership = self.membership.double()
        below = (weights * (differences.sign() + 1) / 2) @ membership
        return torch.where(variables == ABSENT, 0.5, below / (weights @ membership))

    def draw_variables(
        self, context: Tensor, choose_code: Callable[[int, Tensor, list[Tensor]], Tensor]
    ) -> Tensor:
        """Returns variables that are chosen in order, given the context's features `context`.

        `choose_code(index, probabilities, earlier)` returns the code of variable `index`.
        """
        level_count, dtype = sum(self.level_counts), self.input.dtype
        input_weight, direct_weight = self.input * self.input_mask, self.direct * self.direct_mask
        fixed = append_one(context.to(dtype))
        preactivations = linear(fixed, input_weight[:, level_count:])
        direct = linear(fixed, direct_weight[:, level_count - self.direct_start :])
        codes: list[Tensor] = []
        start = 0
        for index, count in enumerate(self.level_counts):
            levels, start = slice(start, start + count), start + count
            weights = self._finish_weights(preactivations, direct[..., :count], levels).double()
            codes.append(choose_code(index, weights / weights.sum(-1, keepdim=True), codes))
            inputs = self.one_hot.encode_codes(codes[-1][..., None], levels).to(dtype)
            preactivations = preactivations + linear(inputs, input_weight[:, levels])
            direct = direct[..., count:]
            if not self.direct_start and start < level_count:
                direct = direct + linear(inputs, direct_weight[start:, levels])
        return torch.stack(torch.broadcast_tensors(*codes), -1)

    def _finish_weights(self, preactivations: Tensor, direct: Tensor, levels: slice) -> Tensor:
        hidden = silu(preactivations)
        hidden = hidden + silu(linear(hidden, self.hidden * self.hidden_mask))
        logits = direct + linear(hidden, self.output[levels] * self.output_mask[levels])
        # With bounded logits, sums of exponentials need no shift, and no level has probability 0.
        logits = (_MAX_LOGIT * self.one_hot.gains[levels]).to(logits) * (logits / _MAX_LOGIT).tanh()
        return logits.exp() * self.one_hot.frequencies[levels].to(logits.dtype)


def invert_cdf(probabilities: Tensor, quantiles: Tensor) -> Tensor:
    """Returns the float64 index of the level whose interval contains each of `quantiles`."""
    return (probabilities.cumsum(-1)[..., :-1] < quantiles[..., None]).double().sum(-1)


class Conditioner(nn.Module):
    """Maps a row's features to a shift and log-scale of each coordinate, and to an embedding."""

    def __init__(self, feature_count: int, coordinate_count: int) -> None:
        super().__init__()
        self.input = _make_weight(_CONDITIONER_WIDTH, feature_count + 1)
        self.affine = _make_weight(2 * coordinate_count, _CONDITIONER_WIDTH, is_zero=True)
        self.embedding = _make_weight(EMBEDDING_WIDTH, _CONDITIONER_WIDTH)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        weight = _CONDITIONER_RATE_SCALE * self.input
        # An average row gets zeros. Otherwise these weights would also shift and scale all rows,
        # too quickly for a density with a narrow peak.
        hidden = silu(linear(append_one(features.to(weight.dtype)), weight)) - silu(weight[:, -1])
        shift, log_scale = (_AFFINE_RATE_SCALE * linear(hidden, self.affine)).double().chunk(2, -1)
        embedding = _CONDITIONER_RATE_SCALE * linear(hidden, self.embedding)
        return shift, limit_log_scale(log_scale), embedding


def limit_log_scale(log_scale: Tensor) -> Tensor:
    return _MAX_LOG_SCALE * (log_scale / _MAX_LOG_SCALE).tanh()
