"""The optimizer of `fit`: its parameter groups and their weight decay."""

import math
from typing import Any

from torch import Tensor, nn

from otflow_ext._tabular.batches import BatchSampler
from otflow_ext._tabular.discrete.networks import EMBEDDING_WIDTH
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.mixed_flow import MixedFlow
from otflow_ext._training.soap import Soap

_MAX_FACTOR_SIZE = 512  # of SOAP, since a table can have thousands of levels
# A rule that no row breaks needs large logits, which the flow's decay would prevent.
_STATE_SCALES = {"decay_scale": 0.15}
_CONTEXT_NETWORK_SCALES = {"decay_scale": 0.5}
# An ordinary layer needs a lower rate than the potential.
_EMBEDDING_SCALES = {"lr_scale": 0.15, "decay_scale": 0.25}


def get_trained_parameters(flow: FittedFlow) -> list[Tensor]:
    """Omits Φ's constant, which has no gradient. Saved optimizer states use this order."""
    return [p for p in flow.parameters() if p.requires_grad and p is not flow.potential.c.bias]


def create_optimizer(flow: FittedFlow, sampler: BatchSampler) -> Soap:
    # The decay is fixed per epoch, so a small table gets more per iteration. Few columns leave
    # little to overfit, and get less.
    epoch_decay = min(7, count_inputs(flow) ** 2 / 12)
    weight_decay = min(1, epoch_decay * sampler.batch_size / sampler.effective_training_count)
    networks: list[tuple[nn.Module | None, dict[str, float]]] = [
        (flow.discrete.network if isinstance(flow, MixedFlow) else None, _STATE_SCALES),
        (flow._get_context_network(), _CONTEXT_NETWORK_SCALES),
        (flow.embedding, _EMBEDDING_SCALES),
    ]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in network.parameters() if p.requires_grad], **scales}
        for network, scales in networks
        if network is not None
    ]
    grouped = {parameter for group in groups for parameter in group["params"]}
    others = {"params": [p for p in get_trained_parameters(flow) if p not in grouped]}
    has_wide_layers = isinstance(flow, MixedFlow) or flow.embedding is not None
    max_factor_size = _MAX_FACTOR_SIZE if has_wide_layers else math.inf
    return Soap([others, *groups], weight_decay, max_factor_size=max_factor_size)


def count_inputs(flow: FittedFlow) -> int:
    """Returns the number of the potential's inputs, without those that repeat a numeric context."""
    input_count = flow.potential.features + flow.potential.context
    is_repeated = flow.description.has_context_network and not isinstance(flow, MixedFlow)
    return input_count - is_repeated * EMBEDDING_WIDTH
