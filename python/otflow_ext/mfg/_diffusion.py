"""Noisy paths, and two measurements of the cost that training with diffusion omits."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops.quadrature import get_gauss_rule
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._errors import DivergenceError
from otflow_ext.mfg._problem import Agents, Problem, compute_gradient
from otflow_ext.mfg._rollout import compute_flow_log_density, simulate_agents
from otflow_ext.mfg._value_network import ValueNetwork

_GAP_NODES, _GAP_ROWS = 8, 1024  # Gauss nodes in time, and the agents at each
_MIN_NOISY_STEPS = 64
# The simulation's rows. The relative variance of an agent's cost falls with the dimension.
_MIN_SIMULATED_ROWS, _SIMULATED_VALUES = 2048, 16_384


class NoisyStep(NamedTuple):
    t: float  # the time at the start of the step
    dt: float
    start: Tensor
    velocity: Tensor  # at `start`
    noise: Tensor  # √(2ν) ΔW
    end: Tensor


def count_noisy_steps(rk4_steps: int) -> int:
    """Return the steps of Heun's method for a flow that has converged at `rk4_steps`."""
    return max(_MIN_NOISY_STEPS, 4 * rk4_steps)


def iterate_noisy_steps(
    network: ValueNetwork, x: Tensor, times: list[float], generator: torch.Generator | None = None
) -> Iterator[NoisyStep]:
    """Simulate dX = v dt + √(2ν) dW by Heun's method, which has weak order 2 for this noise."""
    for t0, t1 in itertools.pairwise(times):
        dt, noise = t1 - t0, x.new_empty(x.shape).normal_(generator=generator)
        noise *= math.sqrt(2 * network.diffusion * dt)
        velocity = network.compute_control(x, t0)
        next_velocity = network.compute_control(x + dt * velocity + noise, t1)
        end = x + dt / 2 * (velocity + next_velocity) + noise
        yield NoisyStep(t0, dt, x, velocity, noise, end)
        x = end


@torch.no_grad()
def measure_fisher_gap(
    problem: Problem, network: ValueNetwork, steps: int, deadline: Deadline
) -> tuple[float, float]:
    """Return ½ transport_weight ν² ∫E|∇Ψ − ∇log ρ|² dt and its variance, and set the offset of Ψ.

    ∇log ρ is exact, by differentiating the backward flow. The training cost plus this gap is
    therefore the cost of a feasible density, whatever Ψ is, and it cannot lie below the minimum.
    """
    density_network, dilation = network.density_network, network.dilation
    assert density_network is not None
    phases, weights = get_gauss_rule(_GAP_NODES)
    times, gaps, offsets = [*map(dilation.to_time, phases)], [], []
    values_per_row = steps * (problem.features + network.potential.hidden)
    for row_count in deadline.iterate_chunk_sizes(_GAP_ROWS, values_per_row):
        y = network.normalize_position(problem.sample_positions(row_count), 0)
        gap, offset, previous = torch.zeros_like(y[:, 0]), [], 0.0
        for t, phase, weight in zip(times, phases, weights, strict=True):
            count = math.ceil(steps * (phase - dilation.to_phase(previous)))
            y, previous = network.solve_path(y, count, previous, t, False, False).z, t
            x, count = network.denormalize_position(y, t).requires_grad_(), math.ceil(steps * phase)
            with torch.enable_grad():
                log_density = compute_flow_log_density(problem, network, x, t, count)
                score = compute_gradient(log_density, x)
            error = density_network.compute_gradient(x, t) - score
            gap += weight * dilation.compute_factor(t) ** 2 * error.square().sum(1)
            offset.append(log_density - density_network(x, t))
        gaps.append(gap)
        offsets.append(torch.stack(offset, 1))
    if not (mean_offsets := torch.cat(offsets).mean(0)).isfinite().all():
        raise DivergenceError(f"the backward paths diverge with steps={steps}")
    density_network.fit_offset(y.new_tensor(times), mean_offsets)
    values = problem.transport_weight * problem.diffusion**2 / 2 * torch.cat(gaps).double()
    return float(values.mean()), float(values.var()) / len(values)


@torch.no_grad()
def measure_simulated_excess(
    problem: Problem, network: ValueNetwork, steps: int, deadline: Deadline
) -> tuple[float, float]:
    """Return the cost of noisy paths under the control minus the training cost, and its variance.

    The density of those paths is unknown, so the costs are linearized at the flow's density. Each
    path is paired with the deterministic path from the same start.
    """
    max_rows = max(_MIN_SIMULATED_ROWS, _SIMULATED_VALUES // max(2, problem.features))
    chunks = []
    for row_count in deadline.iterate_chunk_sizes(max_rows, 4 * steps * (problem.features + 1)):
        agents = problem.sample_agents(row_count)
        noisy_cost = _compute_noisy_cost(problem, network, agents.x, steps)
        chunks.append(noisy_cost - _compute_flow_cost(problem, network, agents, steps))
    differences = torch.cat(chunks).double()
    return float(differences.mean()), float(differences.var()) / len(differences)


def _compute_flow_cost(
    problem: Problem, network: ValueNetwork, agents: Agents, steps: int
) -> Tensor:
    """Return the cost of each deterministic path, with δG/δρ for its terminal cost."""
    rollout = simulate_agents(problem, network, agents, steps)
    names = dict.fromkeys(["transport", *(term.name for term in problem.running_terms)])
    end = network.denormalize_position(rollout.endpoints, 1)
    terminal_cost = _compute_terminal_derivative(problem, network, end, steps)
    return sum((rollout.costs[name] for name in names), terminal_cost)


def _compute_noisy_cost(problem: Problem, network: ValueNetwork, x: Tensor, steps: int) -> Tensor:
    """Return the cost of a noisy path from each row of `x`, with δG/δρ for its terminal cost."""
    times = network.dilation.split_interval(0.0, 1.0, count_noisy_steps(steps))
    density_network = network.density_network
    assert density_network is not None

    def compute_cost_rate(x: Tensor, t: float, velocity: Tensor) -> Tensor:
        rate = problem.transport_weight / 2 * velocity.square().sum(1)
        log_density = density_network(x, t) if problem.entropy_weight else torch.zeros_like(rate)
        for term in problem.running_terms:
            field = term.evaluate_field(x, torch.full_like(rate, t))
            rate = rate + term.weight * term.compute_cost(field, log_density).value
        return rate

    cost, previous_dt = torch.zeros_like(x[:, 0]), 0.0
    for step in iterate_noisy_steps(network, x, times):
        if not step.end.isfinite().all():
            return cost + math.nan
        trapezoid_weight = (previous_dt + step.dt) / 2
        cost += trapezoid_weight * compute_cost_rate(step.start, step.t, step.velocity)
        # A control variate: it has mean zero, and cancels the noise in the cost to first order.
        cost += problem.transport_weight * (step.velocity * step.noise).sum(1)
        x, previous_dt = step.end, step.dt
    cost += previous_dt / 2 * compute_cost_rate(x, 1.0, network.compute_control(x, 1.0))
    return cost + _compute_terminal_derivative(problem, network, x, steps)


def _compute_terminal_derivative(
    problem: Problem, network: ValueNetwork, x: Tensor, steps: int
) -> Tensor:
    """Return δG/δρ at `x`, for the flow's density."""
    total = log_density = torch.zeros_like(x[:, 0])
    if problem.target_terms:
        log_density = compute_flow_log_density(problem, network, x, 1, steps)
    for term in problem.terminal_terms:
        field = term.evaluate_field(x, torch.ones_like(total))
        total = total + term.weight * term.compute_cost(field, log_density).derivative
    return total
