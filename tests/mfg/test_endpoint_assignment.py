"""The game on a sample of agents that exchange endpoints, and its paths through waypoints."""

import math

import pytest
import torch
from torch.distributions import Normal

from bench.harness.obstacle_layouts import build_obstacle_problem
from otflow_ext import mfg
from otflow_ext.mfg import _endpoint_assignment
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._endpoint_assignment import EndpointAssignment, Endpoints
from otflow_ext.mfg._path_costs import PathCosts, SearchAbortedError
from otflow_ext.mfg._roadmap import find_roadmap_paths
from otflow_ext.mfg._sine_paths import MODE_COUNT, SinePaths

NORMAL = Normal(torch.zeros(1), 1.0)
QUANTILES = NORMAL.icdf((torch.arange(64.0)[:, None] + 0.5) / 64)


@pytest.fixture(autouse=True)
def use_few_detours(monkeypatch):
    monkeypatch.setattr(_endpoint_assignment, "_DETOUR_COUNT", 2)


def measure_saving(terminal_cost, endpoints, seconds=math.inf):
    """Return the saving over straight paths from `QUANTILES` to a permutation of them."""
    problem = mfg.Problem(NORMAL, mfg.Preference(lambda x, t: 0 * x[:, 0]) + terminal_cost)
    costs = PathCosts(problem, Deadline(seconds))
    costs.radius = 0.5
    paths = SinePaths(QUANTILES, endpoints - QUANTILES, torch.zeros(64, MODE_COUNT, 1))
    own_endpoints = Endpoints(endpoints, NORMAL.log_prob(endpoints)[:, 0], torch.zeros(64))
    return EndpointAssignment(problem, costs, paths, own_endpoints).optimize_paths(
        paths, cost_scale=1.0
    )[1]


@pytest.mark.parametrize(
    ("terminal_cost", "expected"),
    [
        (mfg.KL(NORMAL), 0.0),
        # The cost ½m² + ½(1 − m)² of a shift by m falls from ½ to ¼.
        (mfg.KL(Normal(torch.ones(1), 1.0)), 0.25),
        (mfg.TerminalPreference(lambda x: x[:, 0] ** 2 / 2), 0.25),
    ],
    ids=["optimal", "shifted target", "terminal preference"],
)
def test_saving_matches_the_excess_over_the_optimum(terminal_cost, expected):
    actual = measure_saving(terminal_cost, QUANTILES)
    assert actual == pytest.approx(expected, rel=0.05, abs=0.02)


def test_agents_on_crossing_paths_exchange_endpoints(monkeypatch):
    # The agents' own paths are poor templates for the identity map, so the detours supply them.
    monkeypatch.setattr(_endpoint_assignment, "_DETOUR_COUNT", 32)
    expected = 2 * QUANTILES.square().mean().item()
    assert measure_saving(mfg.L2(NORMAL), -QUANTILES) == pytest.approx(expected, rel=0.05)


def test_assignment_aborts_if_a_terminal_cost_raises():
    cost = mfg.TerminalPreference(lambda x: x[:, 0] + torch.zeros(5)[x[:, 0].abs().long()])
    with pytest.raises(SearchAbortedError):
        measure_saving(cost, QUANTILES + 10)


def test_assignment_aborts_at_the_deadline():
    with pytest.raises(SearchAbortedError):
        measure_saving(mfg.KL(NORMAL), QUANTILES, seconds=0.0)


def test_roadmap_finds_a_route_with_two_turns():
    problem = build_obstacle_problem([(-50, 0.5, 0.8, 1.6), (-0.5, 50, -1.6, -0.8)])
    costs, starts = PathCosts(problem, Deadline()), torch.tensor([[0.0, 3.0]] * 8)
    costs.radius = 4.0
    paths = costs.minimize_costs(find_roadmap_paths(costs, starts, -starts))
    # The straight path costs 58, and a path through one of the two walls over 30.
    assert costs.compute_costs(paths, paths.sample_times(256)).median() < 28
