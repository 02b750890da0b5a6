"""A global search for cheaper routes than those of the network's agents.

A wall has no gradient along its length, so training does not find a distant door. A path with the
same endpoints leaves the terminal costs unchanged. Without `Entropy` and diffusion, its saving in
the transport and `Preference` costs is therefore a lower bound on the excess over the minimum.
In few dimensions, `EndpointAssignment` then lets the agents change their endpoints.
"""

import contextlib
import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext.mfg._costs import KL, Preference
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._densities import compute_log_density, sample_density
from otflow_ext.mfg._endpoint_assignment import EndpointAssignment, Endpoints
from otflow_ext.mfg._path_costs import (
    COMPARISON_NODES,
    SEARCH_NODES,
    PathCosts,
    SearchAbortedError,
)
from otflow_ext.mfg._problem import Problem, compute_gradient
from otflow_ext.mfg._rollout import compute_flow_log_density
from otflow_ext.mfg._sine_paths import MODE_COUNT, SinePaths
from otflow_ext.mfg._value_network import ValueNetwork

_PILOT_ROWS, _SAMPLE_ROWS = 32, 512
_RANDOM_CANDIDATES = 96  # for each row of the pilot sample
_RANDOM_MODE_COUNT, _MAX_DIRECTIONS = 4, 4
_MAX_CANDIDATE_NORM = 1.5  # a multiple of `PathCosts.radius`
_TEMPERATURE_MARGIN = 3
_MIN_LOG_RATIO = -20.0  # of ρ to the target, which keeps log ρ finite
# Above this dimension, the sample's endpoints are too far apart for agents to exchange them.
_MAX_ASSIGNMENT_FEATURES = 4
# `EndpointAssignment` omits `Entropy` and diffusion, so they must be negligible.
_MAX_ASSIGNMENT_MARGIN = 0.005  # a fraction of `Routes.cost_scale`


class Routes(NamedTuple):
    paths: SinePaths  # the cheapest path found for each agent of a new sample
    saving: float  # the mean saving at fixed endpoints, over the local minima nearest to the paths
    cost_scale: float  # the mean cost of the agents' own paths, without its arbitrary constant
    excess: float | None = None  # the mean saving of `EndpointAssignment`, if that ran

    @property
    def relative_saving(self) -> float:
        return self.saving / self.cost_scale


def compute_saving_margin(problem: Problem) -> float:
    """Return the saving up to which an agent's route counts as optimal.

    `Entropy` and diffusion spread the agents over routes of unequal cost, with weights of about
    exp(−cost / temperature).
    """
    temperature = problem.entropy_weight + 2 * problem.transport_weight * problem.diffusion
    return _TEMPERATURE_MARGIN * temperature


def find_cheaper_routes(
    problem: Problem, network: ValueNetwork, steps: int, min_saving: float, deadline: Deadline
) -> Routes | None:
    """Return routes whose `relative_saving` is at least `min_saving`, or None.

    The result is also None if the search cannot finish before `deadline`.
    """
    if not any(isinstance(term, Preference) for term in problem.terms):
        return None
    try:
        return _RouteSearch(problem, network, steps, deadline).find_routes(min_saving)
    except SearchAbortedError:
        return None


class _RouteSearch:
    """Random starts for a pilot sample, whose best routes then start the paths of a larger one."""

    def __init__(
        self, problem: Problem, network: ValueNetwork, steps: int, deadline: Deadline
    ) -> None:
        self.problem, self.network, self.steps, self.deadline = problem, network, steps, deadline
        self.costs, self.margin = PathCosts(problem, deadline), compute_saving_margin(problem)

    @torch.no_grad()
    def find_routes(self, min_saving: float) -> Routes | None:
        costs, weight = self.costs, self.problem.transport_weight
        pilot, _ = self._trace_agents(_PILOT_ROWS)
        times = pilot.sample_times(SEARCH_NODES)
        positions = pilot.compute_positions(times)
        costs.evaluate_field(positions[:1], times)  # sets `seconds_per_point`
        min_field = costs.evaluate_field(positions, times).min()
        path_cost = float(costs.compute_costs(pilot, times).mean() - min_field)
        avoidable_cost = path_cost - weight / 2 * float(pilot.displacement.square().sum(1).mean())
        if not 0 < avoidable_cost < math.inf:
            return None
        costs.radius = math.sqrt(2 * avoidable_cost / weight)
        # The last term keeps the scale positive for agents that neither move nor pay a cost.
        cost_scale = path_cost + self.network.cost_unit / 10

        directions = self._estimate_directions(pilot)
        candidates = (
            self._sample_coefficients(directions[: 2 + index % (_MAX_DIRECTIONS - 1)])
            for index in range(_RANDOM_CANDIDATES)
        )
        detours = costs.minimize_costs(costs.select_cheapest(pilot, candidates))
        pilot, savings = self._improve_paths(pilot, detours.coefficients)
        if savings.mean() < min_saving * cost_scale:
            return None
        sizes = self.deadline.shorten(0.8).iterate_chunk_sizes(
            _SAMPLE_ROWS, COMPARISON_NODES * self.problem.features
        )
        chunks = []
        for row_count in sizes:
            own_paths, log_density = self._trace_agents(row_count)
            chunks.append(
                (own_paths, log_density, *self._improve_paths(own_paths, pilot.coefficients))
            )
        own_chunks, log_densities, path_chunks, saving_chunks = zip(*chunks, strict=True)
        paths, saving = SinePaths.concatenate(path_chunks), float(torch.cat(saving_chunks).mean())
        routes = Routes(paths, saving, cost_scale)
        if routes.relative_saving < min_saving:
            return None
        is_low_dimensional = self.problem.features <= _MAX_ASSIGNMENT_FEATURES
        if is_low_dimensional and self.margin <= _MAX_ASSIGNMENT_MARGIN * cost_scale:
            with contextlib.suppress(SearchAbortedError):
                own_paths = SinePaths.concatenate(own_chunks)
                endpoints = self._sample_endpoints(own_paths, torch.cat(log_densities))
                assignment = EndpointAssignment(self.problem, costs, own_paths, endpoints)
                paths, excess = assignment.optimize_paths(paths, cost_scale)
                routes = routes._replace(paths=paths, excess=excess)
        return routes

    def _trace_agents(self, row_count: int) -> tuple[SinePaths, Tensor]:
        """Return the paths of new agents under the network, and log ρ at their endpoints."""
        self.costs.check_deadline(0.0)
        network, (x, log_density) = self.network, self.problem.sample_agents(row_count)
        positions, y, interval_count = [x], network.normalize_position(x, 0), MODE_COUNT + 1
        for t0, t1 in itertools.pairwise(k / interval_count for k in range(interval_count + 1)):
            phase = network.dilation.to_phase(t1) - network.dilation.to_phase(t0)
            path = network.solve_path(y, math.ceil(2 * self.steps * phase), t0, t1, False, False)
            y, log_density = path.z, log_density - path.logdet
            positions.append(network.denormalize_position(y, t1))
        return SinePaths.from_positions(torch.stack(positions, 1)), log_density

    def _sample_endpoints(self, paths: SinePaths, log_density: Tensor) -> Endpoints:
        """Return the endpoints of `paths`, and samples of the `KL` target, which ρ may not cover.

        An `L2` cost excludes those samples, because its linearization is invalid where ρ is zero.
        """
        x, terms = paths.start + paths.displacement, self.problem.target_terms
        own_endpoints = Endpoints(x, log_density, torch.zeros_like(log_density))
        if not terms or not all(isinstance(term, KL) for term in terms):
            return own_endpoints
        try:
            extra_x = sample_density(terms[0].label, terms[0].target, len(x) // 2).to(x)
        except TypeError:  # The target of KL need not implement `sample`.
            return own_endpoints
        self.costs.check_deadline(0.0)
        extra = compute_flow_log_density(self.problem, self.network, extra_x, 1, 2 * self.steps)
        x = torch.cat([x, extra_x])
        log_target = compute_log_density(terms[0].target, x)
        log_density = torch.cat([log_density, extra]).maximum(log_target + _MIN_LOG_RATIO)
        log_weights = log_density - log_density.logaddexp(log_target - math.log(2))
        return Endpoints(x, log_density, log_weights.log_softmax(0) + math.log(len(paths.start)))

    def _improve_paths(self, paths: SinePaths, routes: Tensor) -> tuple[SinePaths, Tensor]:
        """Start each row from the best coefficients in `routes`. Return its path and its saving."""
        costs = self.costs
        local = costs.minimize_costs(paths)
        rerouted = costs.minimize_costs(costs.select_cheapest(paths, routes))
        times = paths.sample_times(COMPARISON_NODES)
        savings = costs.compute_costs(local, times) - costs.compute_costs(rerouted, times)
        savings = savings.nan_to_num(0, 0, 0) - self.margin
        is_cheaper = savings[:, None, None] > 0
        coefficients = torch.where(is_cheaper, rerouted.coefficients, local.coefficients)
        return paths._replace(coefficients=coefficients), savings.clamp(min=0)

    def _estimate_directions(self, paths: SinePaths) -> Tensor:
        """Return orthonormal rows along which the costs vary most around `paths`, in that order.

        A detour in a random direction of a large space would miss the few that lead to a door.
        """
        times = paths.sample_times(SEARCH_NODES)
        x = paths.compute_positions(times)
        x = (x + self.costs.radius / math.pi * torch.randn_like(x)).requires_grad_()
        with torch.enable_grad():
            gradients = compute_gradient(self.costs.evaluate_field(x, times), x).nan_to_num(0, 0, 0)
        gradients = gradients.flatten(0, 1) / gradients.abs().max().clamp(min=1e-30)
        return torch.svd_lowrank(gradients, min(_MAX_DIRECTIONS, self.problem.features))[2].T

    def _sample_coefficients(self, directions: Tensor) -> Tensor:
        """Return a smooth random detour in the span of `directions`, for each pilot row."""
        modes = torch.arange(1, _RANDOM_MODE_COUNT + 1).to(directions)[:, None]
        weights = directions.new_empty(_PILOT_ROWS, len(modes), len(directions)).normal_() / modes
        norms = _MAX_CANDIDATE_NORM * self.costs.radius * torch.rand_like(weights[:, :1, :1])
        weights = weights * norms / weights.norm(dim=(1, 2), keepdim=True)
        return torch.nn.functional.pad(weights @ directions, (0, 0, 0, MODE_COUNT - len(modes)))
