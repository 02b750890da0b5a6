"""The network that conditions a fitted flow on its context."""

import contextlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, linear, silu, softplus

from otflow_ext._tabular.discrete.networks import EMBEDDING_WIDTH, append_one, limit_log_scale
from otflow_ext._tabular.transforms.base import ConstantsModule

_DEPTH = 4
_MIN_WIDTH, _MAX_WIDTH, _WIDTH_STEP = 16, 64, 8
# A layer's weights are multiplied by one of these, which scales their learning rate.
_HIDDEN_RATE_SCALE, _OUTPUT_RATE_SCALE = 0.25, 0.03
_INITIAL_EMBEDDING_DEVIATION = 0.1
_BOUND_INPUT_SLOPE, _BOUND_INPUT_SCALE = 2.0, 3.0  # before and after the softplus
_DROPOUT_RATE, _DROPOUT_ROW_COUNT, _DROPOUT_COLUMN_COUNT = 0.15, 10_000, 9  # a rate, and its table


def choose_network_width(row_count: int) -> int:
    """A wider network overfits a small table, even with dropout."""
    return min(max(_WIDTH_STEP * round(row_count**0.5 / 2 / _WIDTH_STEP), _MIN_WIDTH), _MAX_WIDTH)


def choose_dropout_rate(row_count: int, column_count: int) -> float:
    """Dropout costs precision, so many rows or few columns get less."""
    column_factor = min(1, (column_count / _DROPOUT_COLUMN_COUNT) ** 2)
    return min(0.3, _DROPOUT_RATE * (_DROPOUT_ROW_COUNT / row_count) ** 0.5 * column_factor)


class ContextNetwork(ConstantsModule):
    """Maps a row's features to a shift and log-scale of each coordinate, and to an embedding.

    Its residual layers are gated (SwiGLU) and normalized. The gates form products of inputs, such
    as the variance of several observations, which an ordinary layer learns slowly.

    Each of `bound_count` bounds adds an input, which vanishes where the Gaussian fit has no mass
    near that bound. So the network can model a truncation without changing the other rows.
    """

    hash_multipliers: Tensor
    # Maps the features, and a 1, to the excess of the Gaussian fit's mean over each bound, in
    # residual standard deviations.
    bound_projection: Tensor

    def __init__(
        self, feature_count: int, coordinate_count: int, width: int, bound_count: int = 0
    ) -> None:
        super().__init__()
        self.bound_count = bound_count
        if bound_count:
            projection = torch.zeros(bound_count, feature_count + 1, dtype=torch.float32)
            self.register_buffer("bound_projection", projection)
        self.output_sizes = [coordinate_count, coordinate_count, EMBEDDING_WIDTH]
        # The last column of each matrix is its bias.
        self.layers = nn.ParameterList(
            torch.empty(2 * width, input_count + 1, dtype=torch.float32)
            for input_count in [feature_count + bound_count] + [width] * (_DEPTH - 1)
        )
        self.output = nn.Parameter(self.layers[0].new_zeros(sum(self.output_sizes), width + 1))
        if not self.output.is_meta:
            for weight in self.layers:
                nn.init.normal_(weight, std=weight.shape[1] ** -0.5 / _HIDDEN_RATE_SCALE)
            deviation = _INITIAL_EMBEDDING_DEVIATION * width**-0.5 / _OUTPUT_RATE_SCALE
            nn.init.normal_(self.output[-EMBEDDING_WIDTH:], std=deviation)
        multipliers = np.random.default_rng(0).integers(2**31, size=(_DEPTH, 1, width))
        self.register_constants(np.int64, hash_multipliers=multipliers)
        self._dropout_masks: Tensor | None = None

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        inputs, hidden = features.to(self.output.dtype), None
        if self.bound_count:
            excess = linear(append_one(inputs), _BOUND_INPUT_SLOPE * self.bound_projection)
            inputs = torch.cat([inputs, _BOUND_INPUT_SCALE * softplus(excess)], -1)
        for index, weight in enumerate(self.layers):
            gate, value = linear(append_one(inputs), _HIDDEN_RATE_SCALE * weight).chunk(2, -1)
            update = silu(gate) * value
            if self._dropout_masks is not None:
                update = update * self._dropout_masks[index]
            hidden = update if hidden is None else hidden + update
            inputs = layer_norm(hidden, hidden.shape[-1:])
        outputs = linear(append_one(inputs), _OUTPUT_RATE_SCALE * self.output)
        shift, log_scale, embedding = outputs.split(self.output_sizes, -1)
        return shift.double(), limit_log_scale(log_scale.double()), embedding

    @contextlib.contextmanager
    def enable_dropout(self, rate: float, row_noise: Tensor) -> Iterator[None]:
        """Applies dropout to a batch that has one random number in [0, 1) for each row.

        A row's mask is a hash of its `row_noise`, so it is the same in any shard and after a
        resume, and no generator is used.
        """
        hashes = ((row_noise[:, None] * 2**31).long() * self.hash_multipliers) & (2**31 - 1)
        self._dropout_masks = (hashes >= int(rate * 2**31)).to(self.output.dtype) / (1 - rate)
        try:
            yield
        finally:
            self._dropout_masks = None
