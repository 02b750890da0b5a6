"""The search for cheaper routes, and its use in `mfg.solve`."""

import functools
import math
import time
import warnings

import pytest
import torch

import otflow_ext as of
from bench.harness.obstacle_layouts import GRID_OPTIMA, TUNING_LAYOUTS, build_obstacle_problem
from otflow_ext import mfg
from otflow_ext.mfg import _endpoint_assignment, _evaluation, _route_search, _trainer
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._route_targets import RouteTargets
from otflow_ext.mfg._sine_paths import MODE_COUNT, SinePaths
from otflow_ext.mfg._value_network import ValueNetwork
from support import make_random_tensor

DOOR = TUNING_LAYOUTS["off-center door"]
DOOR_PROBLEM = build_obstacle_problem(DOOR)
compute_wall_cost = DOOR_PROBLEM.running_terms[0].function
solve = functools.partial(mfg.solve, progress=False, hidden=16, layers=2, batch=128, max_steps=16)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(_route_search, "_SAMPLE_ROWS", 128)
    monkeypatch.setattr(_route_search, "_MAX_ASSIGNMENT_FEATURES", 0)
    monkeypatch.setattr(_endpoint_assignment, "_DETOUR_COUNT", 4)
    monkeypatch.setattr(_endpoint_assignment, "_ROUND_COUNT", 1)
    monkeypatch.setattr(_trainer, "_REGRESSION_ITERATIONS", 300)
    monkeypatch.setattr(_evaluation, "_PILOT_ROWS", 512)
    monkeypatch.setattr(_evaluation, "_TARGET_STANDARD_ERROR", 5e-3)


def make_straight_flow(d=2):
    """Return a network that moves each agent by −6 e₂ at a constant velocity."""
    network = ValueNetwork(of.Potential(d, 4, quadratic="full"), torch.zeros(d), 1.0, 1.0, 1.0)
    network.potential.w.weight.data.zero_()
    network.potential.c.weight.data[0, 1] = 6
    return network


def search_straight_flow(costs, d=2, seconds=math.inf, diffusion=0.0):
    problem = mfg.Problem(build_obstacle_problem(DOOR, d).initial, costs, diffusion=diffusion)
    network = make_straight_flow(d)
    return _route_search.find_cheaper_routes(problem, network, 1, 0.01, Deadline(seconds))


def test_sine_paths_interpolate_positions():
    positions = make_random_tensor(3, MODE_COUNT + 2, 2)
    times = torch.linspace(0, 1, MODE_COUNT + 2, dtype=positions.dtype)
    actual = SinePaths.from_positions(positions).compute_positions(times)
    torch.testing.assert_close(actual, positions)


def test_sine_path_velocity_is_the_derivative_of_position():
    paths = SinePaths.from_positions(make_random_tensor(3, MODE_COUNT + 2, 2))
    times = paths.sample_times(5)
    difference = paths.compute_positions(times + 1e-7) - paths.compute_positions(times - 1e-7)
    torch.testing.assert_close(paths.compute_velocities(times), difference / 2e-7)


@pytest.mark.parametrize("d", [2, 30])
def test_search_finds_the_door(d):
    routes = search_straight_flow(mfg.Preference(compute_wall_cost), d)
    x = routes.paths.compute_positions(torch.linspace(0, 1, 200))
    crossings = x[..., 0].take_along_dim(x[..., 1].abs().argmin(1, keepdim=True), 1)[:, 0]
    is_near_door = routes.paths.start[:, 0] > 0.3
    assert ((crossings - 2.2).abs() < 0.6)[is_near_door].all()
    assert 1 < routes.saving < 4


def test_excess_counts_a_target_that_no_agent_reaches(monkeypatch):
    monkeypatch.setattr(_route_search, "_MAX_ASSIGNMENT_FEATURES", 2)
    target = torch.distributions.Normal(torch.tensor([2.0, -3.0]), 0.5)
    costs = mfg.Preference(lambda x, t: 1e-2 * x[:, 0] ** 2) + mfg.KL(target, 5)
    problem = mfg.Problem(DOOR_PROBLEM.initial, costs)
    routes = _route_search.find_cheaper_routes(problem, make_straight_flow(), 1, 0.0, Deadline())
    # The flow costs 18 + 40, and the best shift towards the target costs 20 · 20 / 21.
    assert routes.excess == pytest.approx(58 - 400 / 21, rel=0.05)


def test_convex_cost_that_varies_in_time_has_no_cheaper_route():
    assert search_straight_flow(mfg.Preference(lambda x, t: 5 * x[:, 0] ** 2 + 1000 * t)) is None


@pytest.mark.parametrize(("entropy_weight", "diffusion"), [(4, 0), (0, 2)])
def test_saving_that_congestion_or_noise_explains_is_ignored(entropy_weight, diffusion):
    costs = mfg.Preference(compute_wall_cost) + mfg.Entropy(entropy_weight)
    assert search_straight_flow(costs, diffusion=diffusion) is None


def test_search_avoids_positions_where_the_cost_is_nan():
    cost = mfg.Preference(lambda x, t: compute_wall_cost(x, t) + 0 * (x[:, 0] + 3).sqrt())
    assert 1 < search_straight_flow(cost).saving < 4


def test_search_ends_if_the_cost_raises_outside_its_domain():
    def compute_bounded_cost(x, t):
        if x[:, 0].abs().max() > 2.5:
            raise IndexError("x is outside the table")
        return compute_wall_cost(x, t)

    assert search_straight_flow(mfg.Preference(compute_bounded_cost)) is None


@pytest.mark.parametrize(("seconds", "is_found"), [(0.1, False), (5, False), (150, True)])
def test_search_holds_the_deadline_with_a_slow_cost(seconds, is_found, monkeypatch):
    row_counts = []

    def compute_slow_cost(x, t):
        row_counts.append(len(x))
        return compute_wall_cost(x, t)

    monkeypatch.setattr(time, "monotonic", lambda: 1e-4 * sum(row_counts[1:]))
    routes = search_straight_flow(mfg.Preference(compute_slow_cost), seconds=seconds)
    assert time.monotonic() <= seconds and (routes is not None) == is_found


@pytest.mark.parametrize(
    ("lateral_speed", "excess", "expected"),
    [(1.0, None, 0.0), (8.0, None, 15 * 10 * (8 - 2)), (8.0, 0.0, 15 * 10 * (8 - 1))],
)
def test_penalty_counts_only_errors_above_the_tolerance(lateral_speed, excess, expected):
    displacement = torch.tensor([[lateral_speed, -6.0]])
    paths = SinePaths(torch.zeros(1, 2), displacement, torch.zeros(1, MODE_COUNT, 2))
    routes = _route_search.Routes(paths, saving=0.0, cost_scale=1.0, excess=excess)
    penalty = RouteTargets(DOOR_PROBLEM, routes).compute_penalty(make_straight_flow())
    assert penalty.item() == pytest.approx(expected)


@pytest.mark.filterwarnings("ignore::otflow_ext.ConvergenceWarning")
def test_solve_finds_the_door(monkeypatch):
    monkeypatch.setattr(_route_search, "_MAX_ASSIGNMENT_FEATURES", 2)
    monkeypatch.setattr(_trainer, "_SEARCH_FRACTIONS", (0.05, 0.4))
    # The local minimum, in which every agent crosses the wall, is 12% above the optimum.
    assert solve(DOOR_PROBLEM, iterations=400).objective < 1.07 * GRID_OPTIMA["off-center door"]


@pytest.mark.parametrize(("excess", "is_converged"), [(0.01, True), (0.02, False)])
def test_measured_excess_replaces_the_residual_criterion(excess, is_converged, monkeypatch):
    routes = _route_search.Routes(None, saving=0.0, cost_scale=1.0, excess=excess)
    monkeypatch.setattr(_trainer, "find_cheaper_routes", lambda *_: routes)
    with warnings.catch_warnings(action="ignore"):
        solution = solve(mfg.crowd_motion(), iterations=1, hidden=4)  # The residuals are large.
    assert solution.converged is is_converged
    assert is_converged or "the agents' paths saves 0.02" in solution.warnings[0]


def test_solve_warns_about_a_local_minimum(monkeypatch):
    monkeypatch.setattr(_trainer, "_SEARCH_FRACTIONS", ())
    with pytest.warns(of.ConvergenceWarning) as caught:
        solution = solve(DOOR_PROBLEM, iterations=150)
    assert any("probably a local minimum" in str(warning.message) for warning in caught)
    assert solution.converged is False


@pytest.mark.filterwarnings("ignore::otflow_ext.ConvergenceWarning")
def test_search_without_a_cheaper_route_does_not_change_the_result(monkeypatch):
    actual = solve(mfg.crowd_motion(), iterations=200, hidden=4).objective
    monkeypatch.setattr(_trainer, "find_cheaper_routes", lambda *_: None)
    assert actual == solve(mfg.crowd_motion(), iterations=200, hidden=4).objective
