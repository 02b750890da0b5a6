"""The training loss, against a plain statement of it."""

import math

import numpy as np
import pytest
import torch

from otflow_ext._ops import reference
from otflow_ext._ops.types import FixedStepOptions
from otflow_ext._ops.weight_layout import randomize_weights
from otflow_ext._tabular.batches import BatchSampler
from otflow_ext._tabular.initialization.flow import create_initial_flow
from otflow_ext._tabular.objective import Objective
from otflow_ext._tabular.preprocessing.columns import preprocess_table

STEPS = 3


def make_flow_and_batch(context_count):
    rows = np.random.default_rng(0).normal(size=(200, 3 + context_count))
    table = preprocess_table(rows[:, :3], rows[:, 3:] if context_count else None, None)
    sampler = BatchSampler(table, seed=0, batch_size=20, validation_row_count=10)
    flow, _ = create_initial_flow(sampler, hidden=8, layers=3)
    randomize_weights(flow.potential.named_parameters())
    return flow.double(), sampler.get_batch(0)


def compute_expected_loss(flow, batch):
    """Returns the sums of the loss and of the NLL, and the row weights."""
    encoded = flow.encoder.encode_selected(batch.x, batch.context, torch.float64)
    inputs, _ = flow.potential.prepare_inputs(encoded.x, encoded.context)
    options = FixedStepOptions(
        flow.potential.factored, STEPS, trace="random", nodes=2, return_costs=True
    )
    solution = reference.solve(inputs._replace(times=batch.node_fractions), options)
    latent_nll = solution.z.square().sum(1) / 2 - solution.logdet
    nll = latent_nll + 1.5 * math.log(2 * math.pi) - encoded.logdet
    row_weights = 39 / latent_nll.detach().clamp(min=39)
    losses = nll + 0.01 * (solution.transport + solution.hjb)
    return (row_weights * losses).sum(), nll.sum(), row_weights


@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("context_count", [0, 2])
@pytest.mark.parametrize(
    ("outlier", "weight_range"), [(0.0, (0.99, 1.01)), (1e4, (0.01, 0.9)), (1e100, (0, 0.01))]
)
def test_loss_and_gradients_match_the_definition(backend, context_count, outlier, weight_range):
    flow, batch = make_flow_and_batch(context_count)
    flow.backend = backend
    batch.x[[3, 11], 0] = outlier
    expected_loss, expected_nll, row_weights = compute_expected_loss(flow, batch)
    assert weight_range[0] < row_weights.min() < weight_range[1]
    loss, nll = Objective(flow)(*batch, STEPS)
    torch.testing.assert_close((loss, nll), (expected_loss, expected_nll))
    torch.testing.assert_close(
        torch.autograd.grad(0.3 * loss, list(flow.parameters())),
        torch.autograd.grad(0.3 * expected_loss, list(flow.parameters())),
    )
