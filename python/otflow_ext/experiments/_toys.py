"""Trains a flow on a 2-D toy distribution, and evaluates it for plotting."""

import copy
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._models.flow import OTFlow
from otflow_ext._training.loop import TrainingLoop
from otflow_ext._training.optimizer import step_optimizer
from otflow_ext._training.soap import Soap
from otflow_ext._training.step_control import evaluate_step_doubling
from otflow_ext.experiments._presets import TOY_ITERATIONS
from otflow_ext.experiments._toy_data import sample_toy, toy
from otflow_ext.experiments._training import RunOptions

EXTENT = 4.4
_TEST_ROWS, _GRID_SIDE = 20_000, 140
_STEP_CHECK_INTERVAL = 25
_MAX_BIAS = 0.05  # in nats


class ToyResult(NamedTuple):
    """The flow and the tensors are on the CPU."""

    name: str
    flow: OTFlow
    iterations: int
    training_seconds: float
    test_nll: float
    data: Tensor
    samples: Tensor
    density: Tensor  # over ±EXTENT, indexed by (y, x)


def run_toy_experiment(name: str, options: RunOptions) -> ToyResult:
    """Train a flow on the toy `name`, and compute its test NLL, samples and density."""
    loop = TrainingLoop(options.get_budget(TOY_ITERATIONS), name)
    flow, data = _train_flow(name, loop, options), toy(name, _TEST_ROWS)
    edges = torch.linspace(-EXTENT, EXTENT, _GRID_SIDE + 1, device=options.device)
    centers = (edges[1:] + edges[:-1]) / 2
    points = torch.stack(torch.meshgrid(centers, centers, indexing="xy"), -1)
    with torch.no_grad():
        nll = -flow.log_prob(data.to(options.device)).mean().item()
        density, samples = flow.log_prob(points).exp().cpu(), flow.sample((_TEST_ROWS,)).cpu()
    return ToyResult(
        name, flow.cpu(), loop.iteration, loop.elapsed_seconds, nll, data, samples, density
    )


def _train_flow(name: str, loop: TrainingLoop, options: RunOptions) -> OTFlow:
    """Train a flow on the toy `name` until `loop` ends.

    With a small HJB weight, a model can overfit the discretization error of one step count. So the
    count cycles, and training rolls back when the error exceeds `_MAX_BIAS`.
    """
    torch.manual_seed(options.seed)
    flow = OTFlow(2, hidden=32, layers=4, backend=options.backend).to(options.device)
    optimizer = Soap([{"params": flow.parameters()}], weight_decay=0.02)
    min_steps, base_lr = 5, 0.02
    last_valid_state = copy.deepcopy(flow.state_dict())
    for iteration in loop:
        # `iteration` is positive, so no batch has the test rows' seed, 0.
        batch = sample_toy(name, count=384, seed=options.seed << 32 | iteration).to(options.device)
        steps = min_steps + iteration % 4
        loss = flow.loss(batch, steps=steps, likelihood_weight=100, hjb_weight=2)
        step_optimizer(optimizer, loss, base_lr * loop.learning_rate_factor, max_gradient_norm=300)
        if iteration % _STEP_CHECK_INTERVAL:
            continue
        if _compute_discretization_bias(flow, batch, steps) < _MAX_BIAS:
            last_valid_state = copy.deepcopy(flow.state_dict())
        else:
            flow.load_state_dict(last_valid_state)
            min_steps, base_lr = min_steps + 1, base_lr * 0.9
    return flow


@torch.no_grad()
def _compute_discretization_bias(flow: OTFlow, x: Tensor, steps: int) -> float:
    """Return the decrease of the mean log-likelihood of `x` when `steps` is doubled."""
    coarse, fine = evaluate_step_doubling(lambda count: flow.log_prob(x, steps=count), steps)
    return (coarse - fine).mean().item()
