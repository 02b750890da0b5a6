"""Test rows for a trained model, and their converged solutions from float64 fixed steps.

Also the optimal objectives of mean field games with Gaussian solutions.
"""

import copy
import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Normal

import otflow_ext as of
from bench.baselines.otflow_eager import compute_normal_log_prob
from bench.harness.options import Options
from bench.harness.trained_models import Rows, load_latent_flow
from otflow_ext._utils.atomic_write import open_atomic

INITIAL_STEPS, MAX_STEPS = 16, 8192
LOG_PROB_TOLERANCE, END_POINT_TOLERANCE, RELATIVE_TOLERANCE = 1e-4, 1e-5, 1e-8
# By the most features that they apply to: the inliers, which are also the noise rows, and the
# RK4 steps for each Gauss node. A trace costs about as much as `features` / 4 steps.
SIZE_CLASSES = {16: (1000, 2), 32: (300, 2), 64: (200, 4), math.inf: (100, 4)}
# For each coordinate of N(0, 0.3 I), with the costs Entropy(1) + KL(N(0, 0.3 I), 5). The standard
# deviation s solves s″ = −1 / s, with s′ + 5 (s / 0.3 − 1 / s) = 0 at t = 1.
CONGESTION_OPTIMUM = -0.93354121


class ExactSolution(NamedTuple):
    """A solve of `start` in one direction. Rows that did not converge are NaN."""

    start: Tensor  # float32, like `context`
    context: Tensor | None
    is_inlier: Tensor
    end: Tensor  # float64, like `logdet`
    logdet: Tensor
    steps: Tensor  # the last count of each row


def _get_size_class(features: int) -> tuple[int, int]:
    return next(value for limit, value in SIZE_CLASSES.items() if features <= limit)


@torch.no_grad()
def solve_exactly(flow: of.OTFlow, rows: Rows, is_inlier: Tensor, to_noise: bool) -> ExactSolution:
    """Doubles the steps of each row until two successive doublings are within the tolerances."""
    potential, row_count = copy.deepcopy(flow.potential).double(), len(rows.x)
    _, steps_per_node = _get_size_class(flow.features)
    end = torch.full(rows.x.shape, math.nan, dtype=torch.float64)
    logdet, last_steps = end[:, 0].clone(), torch.zeros(row_count, dtype=torch.int64)
    was_close = torch.zeros(row_count, dtype=torch.bool)
    pending, steps = torch.arange(row_count), INITIAL_STEPS
    while len(pending) and steps <= MAX_STEPS:
        new_end, new_logdet, _, _ = of.integrate(
            potential,
            rows.x[pending].double(),
            steps,
            *((0, 1) if to_noise else (1, 0)),
            context=None if rows.context is None else rows.context[pending].double(),
            nodes=steps // steps_per_node,
        )
        change, magnitude = (new_logdet - logdet[pending]).abs(), new_logdet.abs()
        if to_noise:
            base_log_prob = compute_normal_log_prob(new_end)
            change += (base_log_prob - compute_normal_log_prob(end[pending])).abs()
            magnitude += base_log_prob.abs()
        max_distance = (RELATIVE_TOLERANCE * new_end.norm(dim=1)).clamp(min=END_POINT_TOLERANCE)
        is_close = (new_end - end[pending]).norm(dim=1) < max_distance
        is_close &= change < (RELATIVE_TOLERANCE * magnitude).clamp(min=LOG_PROB_TOLERANCE)
        is_converged = is_close & was_close[pending]
        end[pending], logdet[pending] = new_end, new_logdet
        was_close[pending], last_steps[pending] = is_close, steps
        pending, steps = pending[~is_converged], 2 * steps
    end[pending], logdet[pending] = math.nan, math.nan
    return ExactSolution(*rows, is_inlier, end, logdet, last_steps)


def make_outliers(x: Tensor, row_count: int, generator: torch.Generator) -> Tensor:
    """Returns three blocks of `row_count` rows.

    They are uniform in the bounding box of `x`, uniform in that box enlarged 3 times, and the
    first rows of `x` multiplied by 2 to 100.
    """
    low, high = x.aminmax(dim=0)
    offsets = (torch.rand(2, row_count, x.shape[1], generator=generator) - 0.5) * (high - low)
    factors = torch.logspace(math.log10(2), 2, row_count)[:, None]
    center = (low + high) / 2
    return torch.cat([center + offsets[0], center + 3 * offsets[1], factors * x[:row_count]])


def _compute_solutions(flow: of.OTFlow, test_rows: Rows) -> dict[str, ExactSolution]:
    x, context = test_rows
    row_count = min(len(x), _get_size_class(flow.features)[0])
    generator = torch.Generator().manual_seed(1)
    x = torch.cat([x[:row_count], make_outliers(x, row_count // 2, generator)])
    noise = torch.randn(row_count, flow.features, generator=generator)
    is_standard_noise = torch.arange(row_count) < 0.8 * row_count
    noise[~is_standard_noise] *= 2
    solutions = {}
    for direction, start, is_inlier in (
        ("forward", x, torch.arange(len(x)) < row_count),
        ("inverse", noise, is_standard_noise),
    ):
        rows = Rows(
            start, None if context is None else context[torch.arange(len(start)) % row_count]
        )
        solutions[direction] = solve_exactly(flow, rows, is_inlier, direction == "forward")
    return solutions


def load_solutions(name: str, options: Options) -> tuple[of.OTFlow, dict[str, ExactSolution]]:
    """Returns the plain flow of the model `name`, and its "forward" and "inverse" solutions."""
    flow, test_rows = load_latent_flow(name, options)
    path = options.cache_directory / f"{name}.exact.pt"
    if not path.exists():
        solutions = _compute_solutions(flow, test_rows)
        with open_atomic(path) as file:
            torch.save({key: value._asdict() for key, value in solutions.items()}, file)
    return flow, {key: ExactSolution(**value) for key, value in torch.load(path).items()}


def compute_control_optimum(initial: Normal, gain: float, diffusion: float) -> float:
    """Returns the minimum of a game with the terminal cost gain · |x|² / 2."""
    second_moments = initial.mean.double().square() + initial.variance
    return float((gain / (2 + 2 * gain) * second_moments + diffusion * math.log1p(gain)).sum())


def compute_bridge_optimum(
    initial: Normal, target: Normal, kl_weight: float, diffusion: float
) -> float:
    """Returns the minimum of a game with the cost `KL(target, kl_weight)`.

    The final density is Gaussian. For each coordinate, the transport cost is that of the
    Schrödinger bridge, 2ν KL(coupling | Brownian coupling). With the initial variance a, the
    covariance c of the optimal coupling and the final variance b, c² + 2νc = ab, and
    1 + kl_weight / (the target's variance) = a / c + kl_weight / b: a quadratic equation in c.
    """
    a, target_variance = initial.variance.double(), target.variance.double()
    epsilon, stiffness = 2 * diffusion, 1 + kl_weight / target_variance
    linear = stiffness * epsilon - a
    discriminant = linear.square() + 4 * stiffness * a * (epsilon + kl_weight)
    c = (discriminant.sqrt() - linear) / (2 * stiffness)
    b = c * (c + epsilon) / a
    transport = (a + b - 2 * c - epsilon - epsilon * (c / a).log()) / 2
    kl = (b / target_variance - 1 - (b / target_variance).log()) / 2
    mean_cost = (target.mean - initial.mean).double().square() * (1 - 1 / stiffness) / 2
    return float((transport + kl_weight * kl + mean_cost).sum())
