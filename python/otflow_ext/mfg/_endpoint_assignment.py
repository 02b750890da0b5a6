"""Solves the game on a sample of agents, which may exchange their endpoints.

At fixed endpoints, a wrong split of the crowd between two routes can be a local minimum, because
each route delivers its agents to the nearer part of the target. So this module minimizes

    Σᵢⱼ πᵢⱼ cᵢⱼ + Σⱼ [mⱼ gⱼ + λⱼ (mⱼ log(mⱼ / bⱼ) − mⱼ + bⱼ)],   with mⱼ = Σᵢ πᵢⱼ,

over the probabilities πᵢⱼ that agent i moves to endpoint j. Here cᵢⱼ is the cost of the best known
path between them, bⱼ is the network's mass at that endpoint, gⱼ is δG/δρ there, and λⱼ is
∂gⱼ/∂log ρ. The second sum is the terminal cost G of the masses m, up to a constant, and is exact
for `KL`. The agents' own paths are the solution if the network is optimal.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext.mfg._path_costs import (
    COMPARISON_NODES,
    SEARCH_NODES,
    PathCosts,
    SearchAbortedError,
    abort_on_cost_errors,
)
from otflow_ext.mfg._problem import Problem, compute_gradient
from otflow_ext.mfg._roadmap import find_roadmap_paths
from otflow_ext.mfg._sine_paths import MODE_COUNT, SinePaths

_ROUND_COUNT = 3
_DETOUR_COUNT = 32  # extra templates between random pairs, for routes that no agent uses
_TEMPLATE_COUNT, _TEMPLATE_CHUNK_SIZE = 64, 8
_BLEND_DURATIONS = (0.125, 0.25, 0.5)  # at most ½, so that the two ends of a path are independent
_SINKHORN_ITERATIONS = 150
_INITIAL_TEMPERATURE, _FINAL_TEMPERATURE = 0.03, 1e-3  # fractions of the paths' cost


class Endpoints(NamedTuple):
    """Terminal positions. The first rows are the agents' own, in the order of the agents."""

    x: Tensor
    log_density: Tensor  # log ρ(x, 1)
    log_masses: Tensor  # log b, where b sums to the number of agents


class EndpointAssignment:
    """The problem above, for agents that follow `own_paths` under the network."""

    def __init__(
        self, problem: Problem, costs: PathCosts, own_paths: SinePaths, endpoints: Endpoints
    ) -> None:
        self.costs, self.own_paths = costs, own_paths
        self.starts, (self.endpoints, log_density, self.log_masses) = own_paths.start, endpoints
        leaf, derivatives = log_density.clone().requires_grad_(), torch.zeros_like(log_density)
        with torch.enable_grad(), abort_on_cost_errors():
            for term in problem.terminal_terms:
                field = term.evaluate_field(self.endpoints, torch.ones_like(log_density))
                derivatives = derivatives + term.weight * term.compute_cost(field, leaf).derivative
            self.stiffness = compute_gradient(derivatives, leaf)  # λ
        self.derivatives = (derivatives - derivatives[: len(self.starts)].mean()).detach()  # g

    def optimize_paths(self, paths: SinePaths, cost_scale: float) -> tuple[SinePaths, float]:
        """Return the agents' best paths, and their mean saving over `own_paths`.

        `paths` are the best known ones to the agents' own endpoints.
        """
        rows = columns = torch.arange(len(self.starts), device=self.starts.device)
        times = paths.sample_times(COMPARISON_NODES)
        path_costs = self.costs.compute_costs(paths, times)
        known_costs = path_costs.new_full((len(rows), len(self.endpoints)), math.inf)
        order = torch.rand_like(path_costs).argsort()[:_DETOUR_COUNT]
        detours = find_roadmap_paths(self.costs, self.starts[: len(order)], self.endpoints[order])
        detours = self.costs.minimize_costs(detours)
        for _ in range(_ROUND_COUNT):
            known_costs[rows, columns] = path_costs
            order = torch.rand_like(path_costs).argsort()[:_TEMPLATE_COUNT]
            templates = SinePaths.concatenate([detours, paths.select_rows(order)])
            blends = _TemplateBlends(self.costs, templates, self.starts, self.endpoints, times)
            matrix = blends.compute_cost_matrix().minimum(known_costs)
            plan, duals = self._solve_transport(matrix, cost_scale)
            columns = plan.multinomial(1)[:, 0]
            paths = self.costs.minimize_costs(blends.build_paths(columns))
            path_costs = self.costs.compute_costs(paths, times)

        # `duals` is a control variate for the sampling of `columns`.
        masses = plan.sum(0)
        divergences = masses.xlogy(masses) - masses * (self.log_masses + 1) + self.log_masses.exp()
        terminal_costs = self.stiffness * divergences + masses * (self.derivatives - duals)
        total_costs = path_costs + duals[columns] + terminal_costs.sum() / len(rows)
        saving = float((self.costs.compute_costs(self.own_paths, times) - total_costs).mean())
        if not math.isfinite(saving):
            raise SearchAbortedError
        return paths, saving

    def _solve_transport(self, matrix: Tensor, cost_scale: float) -> tuple[Tensor, Tensor]:
        """Return π and δG/δρ, from Sinkhorn's iteration at a decreasing temperature."""
        unit_mass_duals = self.derivatives - self.stiffness * self.log_masses
        duals, ratio = unit_mass_duals, _FINAL_TEMPERATURE / _INITIAL_TEMPERATURE
        for iteration in range(_SINKHORN_ITERATIONS):
            self.costs.check_deadline(0.0)
            fraction = min(1.0, 1.25 * iteration / _SINKHORN_ITERATIONS)
            temperature = cost_scale * _INITIAL_TEMPERATURE * ratio**fraction
            plan = ((matrix + duals) / -temperature).softmax(1)
            log_masses = plan.sum(0).clamp(min=1e-30).log()
            residuals = unit_mass_duals + self.stiffness * log_masses - duals
            duals = duals + temperature / (temperature + self.stiffness) * residuals
        if not plan.isfinite().all():
            raise SearchAbortedError
        return plan, duals


class _TemplateBlends:
    """Paths from any of `starts` to any of `endpoints`, which follow a template between them.

    The offset from each end of the template falls linearly to zero over one of `_BLEND_DURATIONS`.
    The cost is then a sum of one term for the start and one for the endpoint.
    """

    def __init__(
        self,
        costs: PathCosts,
        templates: SinePaths,
        starts: Tensor,
        endpoints: Tensor,
        times: Tensor,
    ) -> None:
        self.costs, self.templates = costs, templates
        self.starts, self.endpoints = starts, endpoints
        # Each has the shape (templates, agents).
        self.start_costs, self.start_durations = self._minimize_blend_costs(starts, 0.0)
        self.end_costs, self.end_durations = self._minimize_blend_costs(endpoints, 1.0)
        self.start_costs += costs.compute_costs(templates, times)[:, None]

    def compute_cost_matrix(self) -> Tensor:
        """Return the cost of the cheapest blend for each start and each endpoint."""
        matrix = self.start_costs.new_full((), math.inf)
        for start_costs, end_costs in zip(self.start_costs, self.end_costs, strict=True):
            matrix = matrix.minimum(start_costs[:, None] + end_costs)
        return matrix

    def build_paths(self, columns: Tensor) -> SinePaths:
        """Return the cheapest blend from each start i to the endpoint `columns[i]`."""
        indices = (self.start_costs + self.end_costs[:, columns]).argmin(0)
        times = torch.linspace(0, 1, MODE_COUNT + 2).to(self.starts)
        x = self.templates.select_rows(indices).compute_positions(times)
        start_weights = 1 - times / self.start_durations.gather(0, indices[None]).T
        end_weights = 1 - (1 - times) / self.end_durations[indices, columns, None]
        return SinePaths.from_positions(
            x
            + start_weights.clamp(min=0)[..., None] * (self.starts - x[:, 0])[:, None]
            + end_weights.clamp(min=0)[..., None] * (self.endpoints[columns] - x[:, -1])[:, None]
        )

    def _minimize_blend_costs(self, points: Tensor, end_time: float) -> tuple[Tensor, Tensor]:
        """Return the least extra cost of passing `points` at `end_time`, and its duration."""
        extra_costs = [self._compute_blend_costs(points, end_time, s) for s in _BLEND_DURATIONS]
        min_costs, indices = torch.stack(extra_costs).nan_to_num(math.inf, math.inf).min(0)
        return min_costs, points.new_tensor(_BLEND_DURATIONS)[indices]

    def _compute_blend_costs(self, points: Tensor, end_time: float, duration: float) -> Tensor:
        node_count, inner_time = round(SEARCH_NODES * duration), abs(end_time - duration)
        weights = (torch.arange(node_count).to(points) + 0.5) / node_count
        times = inner_time + (end_time - inner_time) * weights
        ends = self.templates.compute_positions(points.new_tensor([inner_time, end_time]))
        offsets, chords = points - ends[:, 1:], ends.diff(dim=1)
        transport = (offsets * (offsets / 2 + chords)).sum(-1) / duration
        x = self.templates.compute_positions(times)
        chunks = zip(
            x.split(_TEMPLATE_CHUNK_SIZE), offsets.split(_TEMPLATE_CHUNK_SIZE), strict=True
        )
        blends = (base[:, None] + weights[:, None] * shift[:, :, None] for base, shift in chunks)
        fields = [self.costs.evaluate_field(blend.flatten(0, 1), times).mean(1) for blend in blends]
        extra_field = torch.cat(fields).view_as(transport)
        extra_field -= self.costs.evaluate_field(x, times).mean(1, keepdim=True)
        return self.costs.transport_weight * transport + duration * extra_field
