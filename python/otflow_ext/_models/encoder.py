"""The interface of a map between a flow's data and the inputs of its potential.

A plain `OTFlow` has no encoder. `_tabular.transforms.encoder` has the one for tables.
"""

import math
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributions.constraints import Constraint


class EncodedRows(NamedTuple):
    x: Tensor  # (..., potential.features)
    context: Tensor | None  # (..., potential.context)
    logdet: Tensor  # float64; −∞ for a row outside the support, NaN for a non-finite row


class Encoder(Protocol):
    """What sampling, distributions and step control need from an encoder."""

    columns: list[str]
    context_columns: list[str]

    def encode(self, x: Any, context: Any, dtype: torch.dtype) -> EncodedRows:
        """Map the user's `x` and `context` to inputs of the potential."""

    def convert_context(self, context: Any) -> Tensor | None:
        """Validate the user's `context` and return it as a float64 tensor, in the data's units."""

    def round_samples(self, x: Tensor, context: Any) -> Tensor:
        """Round the quantized columns of the samples `x` to their grids."""

    def make_support(self) -> Constraint:
        """Return the constraint that the data satisfies."""


def add_encoder_logdet(value: Tensor, encoder_logdet: Tensor) -> Tensor:
    """Return the sum, or −∞ for a row outside the support, whose `value` is NaN."""
    return torch.where(encoder_logdet == -math.inf, encoder_logdet, encoder_logdet + value)
