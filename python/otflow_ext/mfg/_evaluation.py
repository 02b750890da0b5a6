"""Estimates a value network's objective from new samples, at a converged step count."""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext.mfg._costs import L2
from otflow_ext.mfg._deadline import MAX_CHUNK_VALUES, Deadline
from otflow_ext.mfg._densities import sample_density
from otflow_ext.mfg._diffusion import measure_fisher_gap, measure_simulated_excess
from otflow_ext.mfg._errors import DivergenceError, SolverError
from otflow_ext.mfg._problem import Agents, Problem
from otflow_ext.mfg._rollout import build_stage_rule, compute_flow_log_density, simulate_agents
from otflow_ext.mfg._value_network import ValueNetwork

MAX_EVALUATION_STEPS = 512
# Fractions of the objective. Doubling the steps removes 15/16 of RK4's error.
_STEP_TOLERANCE = 1e-3
_TARGET_STANDARD_ERROR, _MAX_STANDARD_ERROR = 5e-4, 1e-3
_PILOT_ROWS = 4096
# Limits on paths × steps. Above `_TARGET_PATH_STEPS`, the target is `_MAX_STANDARD_ERROR`.
_TARGET_PATH_STEPS, _MAX_PATH_STEPS = 1 << 21, 1 << 24
_MAX_POINTS = 1 << 24
# With diffusion, two estimates agree within this fraction plus this many standard errors.
_MAX_RELATIVE_DIFFERENCE, _MAX_STANDARD_ERRORS = 5e-3, 3


class Estimate(NamedTuple):
    """The attributes of the same names in `Solution`."""

    objective: float
    standard_error: float
    parts: dict[str, float]
    hjb_residual: float


class SimulatedObjective(NamedTuple):
    objective: float
    standard_error: float


class Residuals(NamedTuple):
    """Mean absolute residuals, centered on their means over the agents at each time."""

    running: float  # of the HJB equation, integrated along the path
    terminal: float  # of Φ(·, 1) = δG/δρ


class Evaluation(NamedTuple):
    estimate: Estimate
    residuals: Residuals
    warning: str | None  # about the standard error
    simulation: SimulatedObjective | None = None  # None without diffusion
    simulation_warning: str | None = None


class CostSample:
    """New agents, whose costs can be computed at several step counts.

    With `exact_costs`, it also samples the target of each `L2` term.
    """

    def __init__(self, problem: Problem, row_count: int, exact_costs: bool) -> None:
        self.problem, self.exact_costs = problem, exact_costs
        self.agents = problem.sample_agents(row_count)
        self.target_samples = [
            (term, sample_density(term.label, term.target, row_count).to(self.agents.x))
            for term in problem.terms
            if exact_costs and isinstance(term, L2)
        ]

    @torch.no_grad()
    def compute_costs(self, network: ValueNetwork, steps: int) -> dict[str, Tensor]:
        """Return each agent's cost by term name, in float64 and in bounded memory."""
        problem, (x, log_initial) = self.problem, self.agents
        size = max(64, MAX_CHUNK_VALUES // (4 * steps * (problem.features + 1)))
        chunks = [
            simulate_agents(problem, network, agents, steps, self.exact_costs).costs
            for agents in map(Agents, x.split(size), log_initial.split(size))
        ]
        costs = {name: torch.cat([chunk[name] for chunk in chunks]).double() for name in chunks[0]}
        for term, points in self.target_samples:
            field = term.evaluate_field(points, torch.ones_like(log_initial))
            log_density = compute_flow_log_density(problem, network, points, 1, steps)
            costs[term.name] += term.weight * term.compute_exact_cost(field, log_density)
        return costs

    def compute_total_costs(self, network: ValueNetwork, steps: int) -> Tensor:
        """Return each agent's total cost, or NaN for all if the paths diverge."""
        try:
            return torch.stack([*self.compute_costs(network, steps).values()]).sum(0)
        except DivergenceError:
            return torch.full_like(self.agents.log_density, math.nan)


class _RunningMoments:
    """The mean and covariance of vectors, accumulated about the first chunk's mean."""

    count = 0
    total = outer_total = torch.zeros((), dtype=torch.float64, device="cpu")

    def update(self, columns: list[Tensor]) -> None:
        rows = torch.stack([column.to("cpu", torch.float64) for column in columns], 1)
        if not self.count:
            self.origin = rows.mean(0)
        rows = rows - self.origin
        self.count += len(rows)
        self.total = self.total + rows.sum(0)
        self.outer_total = self.outer_total + rows.T @ rows
        self.mean = self.origin + self.total / self.count
        scatter = self.outer_total - self.total.outer(self.total) / self.count
        self.covariance = scatter / (self.count - 1)

    def compute_variance_of_mean(self, weights: Tensor) -> float:
        """Return the sampling variance of `weights @ mean`."""
        return max(0.0, float(weights @ self.covariance @ weights)) / self.count


@torch.no_grad()
def evaluate_network(
    problem: Problem, network: ValueNetwork, steps: int, deadline: Deadline
) -> Evaluation:
    """Set the offset of `network` and estimate its objective, with at least 2 · `steps` steps.

    `deadline` reduces the sample sizes, and so raises the standard error, but never the step error.
    """
    while 2 * steps <= MAX_EVALUATION_STEPS:
        if _has_converged(problem, network, steps, deadline.shorten(0.15)):
            # An agent outside the pilot sample may need more steps.
            with contextlib.suppress(DivergenceError):
                estimate = _estimate_with_diffusion if problem.diffusion else _estimate_objective
                return estimate(problem, network, 2 * steps, deadline)
        steps *= 2
    raise SolverError(
        f"the objective does not converge within {MAX_EVALUATION_STEPS} steps: the trained velocity"
        " is too stiff; raise max_steps or hjb_weight, and check that the problem has a minimum"
    )


def _has_converged(problem: Problem, network: ValueNetwork, steps: int, deadline: Deadline) -> bool:
    """Return whether doubling `steps` changes the agents' costs by at most `_STEP_TOLERANCE`."""
    chunks = []
    for row_count in deadline.iterate_chunk_sizes(_PILOT_ROWS, problem.features):
        sample = CostSample(problem, row_count, exact_costs=True)
        chunks.append(torch.stack([sample.compute_total_costs(network, n * steps) for n in (1, 2)]))
        if chunks[-1].isnan().any():
            return False
    coarse, fine = torch.cat(chunks, 1)
    tolerance = _STEP_TOLERANCE * network.get_error_scale(float(fine.mean()))
    return bool((fine - coarse).abs().mean() <= tolerance)


def _estimate_objective(
    problem: Problem, network: ValueNetwork, steps: int, deadline: Deadline
) -> Evaluation:
    """Sample agents until the standard error reaches its target, a size limit or `deadline`.

    Near the optimum an agent's cost is Φ(x, 0) plus a constant, and Φ is far cheaper than a path.
    So Φ is a control variate, whose mean comes from a second and larger sample, of points.
    """
    hjb_residual, residuals = _remove_mean_residuals(problem, network, steps, deadline.shorten(0.2))
    paths, points = _RunningMoments(), _RunningMoments()
    extra_paths, extra_points = _PILOT_ROWS, 8 * _PILOT_ROWS
    values_per_row = 8 * (problem.features + network.potential.hidden)
    max_paths = _MAX_PATH_STEPS // steps // (4 if problem.diffusion else 1)  # Ψ slows each step.
    while True:
        for row_count in deadline.shorten(0.5).iterate_chunk_sizes(extra_paths, values_per_row):
            sample = CostSample(problem, row_count, exact_costs=True)
            costs = sample.compute_costs(network, steps)
            paths.update([network.compute_control_value(sample.agents.x, 0.0), *costs.values()])
        for row_count in deadline.shorten(0.5).iterate_chunk_sizes(extra_points, values_per_row):
            x = problem.sample_positions(row_count)
            points.update([network.compute_control_value(x, 0.0)])

        # Column 0 of `paths` is Φ(x, 0). Regress each of the other columns on it.
        slopes = paths.covariance[0, 1:] / paths.covariance[0, 0].clamp(min=1e-300)
        parts = paths.mean[1:] + slopes * (points.mean - paths.mean[0])
        slope = slopes.sum(0, keepdim=True)
        path_variance = paths.compute_variance_of_mean(torch.cat([-slope, torch.ones_like(slopes)]))
        point_variance = points.compute_variance_of_mean(slope)
        objective, error = float(parts.sum()), math.sqrt(path_variance + point_variance)
        if not math.isfinite(objective + error):
            raise SolverError(f"the costs overflow {problem.dtype}: they are {parts.tolist()}")

        scale = network.get_error_scale(objective)
        is_low_cost = paths.count * steps < _TARGET_PATH_STEPS
        target = scale * (_TARGET_STANDARD_ERROR if is_low_cost else 0.95 * _MAX_STANDARD_ERROR)
        extra_paths = _count_extra_rows(paths, path_variance, target, max_paths)
        extra_points = _count_extra_rows(points, point_variance, target, _MAX_POINTS)
        is_exhausted = not (extra_paths or extra_points)
        if error <= target or is_exhausted or not deadline.remaining_seconds:
            break
    warning = None
    if is_exhausted and error > _MAX_STANDARD_ERROR * scale:
        warning = (
            f"the objective, {objective:.4g}, still has a standard error of {error:.2g} "
            f"after {paths.count} paths"
        )
    named_parts = dict(zip(costs, parts.tolist(), strict=True))
    return Evaluation(Estimate(objective, error, named_parts, hjb_residual), residuals, warning)


def _estimate_with_diffusion(
    problem: Problem, network: ValueNetwork, steps: int, deadline: Deadline
) -> Evaluation:
    """Add the cost that training omits to `_estimate_objective`, and check it by simulation."""
    gap, gap_variance = measure_fisher_gap(problem, network, steps, deadline.shorten(0.2))
    bound, residuals, warning, *_ = _estimate_objective(
        problem, network, steps, deadline.shorten(0.65)
    )
    excess, variance = measure_simulated_excess(problem, network, steps, deadline)
    margin = _MAX_STANDARD_ERRORS * math.sqrt(variance)
    tolerance = margin + _MAX_RELATIVE_DIFFERENCE * network.get_error_scale(bound.objective)
    if abs(excess) <= tolerance and gap > excess + margin:
        # A flow that merges modes leaves thin ripples in its density. They dominate the gap, but
        # the noise removes them, and the simulation confirms that the control does not pay it.
        gap, gap_variance = excess, variance
    estimate = bound._replace(
        objective=bound.objective + gap,
        standard_error=math.sqrt(bound.standard_error**2 + gap_variance),
        parts=bound.parts | {"transport": bound.parts["transport"] + gap},
    )
    simulation = SimulatedObjective(
        bound.objective + excess, math.sqrt(bound.standard_error**2 + variance)
    )
    simulation_warning = None
    if not abs(excess - gap) <= tolerance:
        simulation_warning = (
            f"the objective is {estimate.objective:.4g}, but noisy paths under the control cost "
            f"{simulation.objective:.4g} ± {simulation.standard_error:.2g}, so the control does "
            "not produce the solution's density; raise seconds, iterations or hidden"
        )
    return Evaluation(estimate, residuals, warning, simulation, simulation_warning)


def _count_extra_rows(sample: _RunningMoments, variance: float, target: float, limit: int) -> int:
    """Return the rows that bring `variance` to `target`² / 2, at most doubling the sample."""
    if variance <= target**2 / 2:
        return 0
    required_count = math.ceil(sample.count * min(2.2 * variance / target**2, 2))
    return max(0, min(required_count, limit) - sample.count)


def _remove_mean_residuals(
    problem: Problem, network: ValueNetwork, steps: int, deadline: Deadline
) -> tuple[float, Residuals]:
    """Offset Φ so that both residuals have mean zero. Return `hjb_residual` and the residuals."""
    sums, slope_sums, total_rows = [], [], 0
    for row_count in deadline.iterate_chunk_sizes(_PILOT_ROWS, 4 * steps * (problem.features + 1)):
        agents = problem.sample_agents(row_count)
        rollout = simulate_agents(problem, network, agents, steps, center_residual=True)
        terminal = rollout.compute_terminal_residual(network)
        columns = [terminal, rollout.mean_residual, rollout.running_residual]
        columns += rollout.centered_residual, (terminal - terminal.mean()).abs()
        sums.append(row_count * torch.stack([column.mean() for column in columns]))
        slope_sums.append(row_count * rollout.mean_residual)
        total_rows += row_count
    offset, time_slope, hjb_residual, running, terminal = torch.stack(sums).sum(0) / total_rows
    if network.time_quadratic is None:
        network.add_offset(offset, time_slope)
    else:
        times = network.dilation.to_time(build_stage_rule(steps, offset.dtype, offset.device).times)
        network.fit_offset(times, torch.stack(slope_sums).sum(0) / total_rows, differentiate=True)
        network.add_offset(offset, torch.zeros_like(offset))
    return float(hjb_residual), Residuals(float(running), float(terminal))
