"""The discrete part of a model: the probability of a row's codes, and their effect on the rest."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from otflow_ext._tabular.discrete.fields import ABSENT, Field, FieldLayout
from otflow_ext._tabular.discrete.networks import (
    EMBEDDING_WIDTH,
    Conditioner,
    OneHotEncoder,
    StateNetwork,
    invert_cdf,
)
from otflow_ext._tabular.table_schema import TableDescription
from otflow_ext._tabular.transforms.context_network import ContextNetwork

_UNIFORM_FRACTION = 0.5  # of a proposal, since later variables can favor an improbable level


class LatentSizes(NamedTuple):
    """The arguments of the `Potential` of a table."""

    features: int
    context: int
    masked: bool


def get_latent_sizes(table: TableDescription, selected_count: int) -> LatentSizes:
    """The context is the numeric context, then any network's embedding, then any mask."""
    if not table.fields:
        embedding_width = table.has_context_network * EMBEDDING_WIDTH
        return LatentSizes(selected_count, len(table.context_schema.names) + embedding_width, False)
    layout, context_fields = FieldLayout(table.fields), table.context_fields
    is_masked, features = bool(layout.maskable_coordinates), layout.coordinate_count
    context_count = count_numeric_fields(context_fields) + EMBEDDING_WIDTH + is_masked * features
    return LatentSizes(features, context_count, is_masked)


def count_numeric_fields(fields: list[Field]) -> int:
    return sum(field.kind == "continuous" for field in fields)


class DiscreteModel(nn.Module):
    """The probability of the blanks given the context, and of the observed levels given both.

    `context_features` are the standardized numeric context, then the context's one-hot variables.
    `features` are a row's one-hot variables, then those.
    """

    def __init__(self, table: TableDescription) -> None:
        super().__init__()
        fields, context_fields = table.fields, table.context_fields
        self.layout, self.context_layout = FieldLayout(fields), FieldLayout(context_fields)
        self.context_one_hot = OneHotEncoder(self.context_layout.level_counts)
        self.numeric_context_count = count_numeric_fields(context_fields)
        context_width = self.numeric_context_count + sum(self.context_layout.level_counts)
        self.variable_count = len(self.layout.level_counts)
        self.feature_count = sum(self.layout.level_counts) + context_width
        level_counts = self.layout.level_counts
        self.network = StateNetwork(level_counts, context_width) if level_counts else None
        sizes, width = (self.feature_count, self.layout.coordinate_count), table.network_width
        self.conditioner = ContextNetwork(*sizes, width) if width else Conditioner(*sizes)

    def compute_features(self, codes: Tensor, context_features: Tensor) -> Tensor:
        if self.network is None:
            return context_features
        one_hot = self.network.one_hot(self.layout.to_variables(codes))
        return torch.cat([one_hot, context_features], -1) if context_features.shape[-1] else one_hot

    def compute_log_probs(self, codes: Tensor, features: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the log-probability of the blanks, and that of the levels given the blanks."""
        if self.network is None:
            return (torch.zeros_like(codes[..., 0]),) * 2
        terms = self.network.compute_log_probs(self.layout.to_variables(codes), features)
        blank_terms, level_terms = terms.tensor_split([len(self.layout.indicator_indices)], -1)
        return blank_terms.sum(-1), level_terms.sum(-1)

    def compute_noise(self, codes: Tensor, features: Tensor) -> Tensor:
        """Returns noise that `generate_codes` maps to `codes`."""
        if self.network is None:
            return codes[..., :0]
        quantiles = self.network.compute_quantiles(self.layout.to_variables(codes), features)
        return torch.special.ndtri(quantiles.detach())

    def generate_codes(self, noise: Tensor, context_features: Tensor) -> Tensor:
        """Maps standard normal `noise`, with a column for each variable, to the fields' codes."""
        layout = self.layout
        if self.network is None:
            return layout.to_codes(noise.double())
        quantiles = ((1 + (noise * 0.5**0.5).erf()) / 2).double()
        indicator_positions = {field: i for i, field in enumerate(layout.indicator_indices)}
        positions: list[int | None] = [None] * len(indicator_positions)
        positions += [indicator_positions.get(field) for field in layout.value_indices]

        def choose_code(index: int, probabilities: Tensor, earlier: list[Tensor]) -> Tensor:
            code, position = invert_cdf(probabilities, quantiles[..., index]), positions[index]
            return code if position is None else torch.where(earlier[position] == 1, ABSENT, code)

        return layout.to_codes(self.network.draw_variables(context_features, choose_code))

    def propose_codes(
        self, codes: Tensor, is_drawn: Tensor, quantiles: Tensor, context_features: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Returns `codes` with the absent fields `is_drawn` filled, and the draw's log-probability.

        The arguments have a candidate axis before the last. `quantiles` has a column for each
        variable, and the others have only one candidate.
        """
        layout, log_prob = self.layout, torch.zeros_like(codes[..., 0])
        codes = torch.where(is_drawn, 0, codes)
        if self.network is None or not layout.value_indices:
            return codes, log_prob
        variables, first_value = layout.to_variables(codes), len(layout.indicator_indices)
        log_probs = [log_prob]

        def choose_code(index: int, probabilities: Tensor, _: list[Tensor]) -> Tensor:
            if index < first_value:
                return variables[..., index]
            count = probabilities.shape[-1]
            probabilities = (1 - _UNIFORM_FRACTION) * probabilities + _UNIFORM_FRACTION / count
            # Multiples of 1 / candidates equal each level's share of the evenly spaced quantiles.
            resolution = max(quantiles.shape[-2], 2 * count)
            edges = (probabilities.cumsum(-1) * resolution).round() / resolution
            probabilities = edges - nn.functional.pad(edges[..., :-1], (1, 0))
            code = invert_cdf(probabilities, quantiles[..., index])
            is_chosen = code[..., None] == torch.arange(count, device=code.device)
            is_used = is_drawn[..., layout.value_indices[index - first_value]]
            log_probs.append(torch.where(is_used, (probabilities * is_chosen).sum(-1).log(), 0))
            return torch.where(is_used, code, variables[..., index])

        drawn = self.network.draw_variables(context_features, choose_code)
        return layout.to_codes(drawn), sum(log_probs[1:], log_probs[0])
