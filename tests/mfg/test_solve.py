"""`mfg.solve`, on problems whose optima are known."""

import functools
import itertools
import math
import time
import warnings
from unittest import mock

import pytest
import torch
from torch.distributions import Normal

import otflow_ext as of
from bench.harness.exact_solutions import CONGESTION_OPTIMUM
from games import (
    FINAL_MEAN,
    GAUSSIAN_OPTIMUM,
    INITIAL_MEAN,
    MAP_MATRIX,
    make_congestion_problem,
    make_gaussian_problem,
)
from otflow_ext import mfg
from otflow_ext.mfg import _evaluation, _trainer
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._errors import DivergenceError, SolverError
from otflow_ext.mfg._evaluation import evaluate_network

solve = functools.partial(mfg.solve, progress=False, hidden=16, layers=2, iterations=500)


@pytest.fixture(scope="module", params=["stochastic", "quasi_newton"])
def gaussian_solution(request):
    if request.param == "stochastic":
        return solve(make_gaussian_problem(), iterations=600)
    return solve(make_gaussian_problem(), method="quasi_newton", iterations=200)


@pytest.fixture(scope="module")
def congested_solution():
    return mfg.solve(make_congestion_problem(3), iterations=1000, progress=False)


def test_gaussian_objective_matches_closed_form(gaussian_solution):
    assert gaussian_solution.objective == pytest.approx(GAUSSIAN_OPTIMUM, rel=3e-3)


def test_gaussian_parts_match_closed_form(gaussian_solution):
    expected = {"transport": 6.18044041, "kl": 0.90939876}
    assert gaussian_solution.parts == pytest.approx(expected, abs=0.06)


def test_gaussian_paths_match_closed_form(gaussian_solution):
    x = make_gaussian_problem().initial.sample((500,))
    expected = (x + FINAL_MEAN + (x - INITIAL_MEAN) @ MAP_MATRIX) / 2
    assert (gaussian_solution.push_forward(x, 0.5)[0] - expected).norm(dim=1).mean() < 0.03


def test_relative_standard_error_is_below_limit(gaussian_solution):
    assert 0 < gaussian_solution.standard_error < 1e-3 * gaussian_solution.objective


def test_standard_error_matches_std_of_repeated_estimates(congested_solution):
    network = congested_solution._network
    problem = mfg.Problem(
        make_congestion_problem(3).initial, mfg.TerminalPreference(lambda x: 30 + x[:, 0])
    )
    results = [evaluate_network(problem, network, 1, Deadline()).estimate for _ in range(30)]
    objectives, errors = torch.tensor(
        [(result.objective, result.standard_error) for result in results]
    ).T
    assert 0.65 < objectives.std() / errors.mean() < 1.4


def test_congested_parts_match_closed_form(congested_solution):
    expected = {"transport": 0.08552742, "entropy": -1.02695942, "kl": 0.00789079}
    assert congested_solution.parts == pytest.approx(
        {k: 3 * v for k, v in expected.items()}, abs=0.02
    )
    assert congested_solution.objective == pytest.approx(3 * CONGESTION_OPTIMUM, rel=3e-3)


def test_congested_density_matches_closed_form(congested_solution):
    middle = Normal(torch.zeros(3), 0.73590621)
    x = middle.sample((500,))
    error = congested_solution.log_density(x, 0.5) - middle.log_prob(x).sum(1)
    assert error.abs().mean() < 0.04


def test_congestion_with_fewer_hidden_units_than_dimensions_matches_closed_form():
    solution = solve(make_congestion_problem(6), hidden=2, iterations=300, batch=128)
    assert solution.objective == pytest.approx(6 * CONGESTION_OPTIMUM, rel=5e-3)


def test_initial_value_matches_cost_to_go(congested_solution):
    # δF/δρ and δG/δρ exceed the costs' values by their weights, 1 and 5.
    x = make_congestion_problem(3).initial.sample((100_000,))
    expected = 3 * CONGESTION_OPTIMUM + 1 + 5
    assert congested_solution.value(x, 0.0).mean() == pytest.approx(expected, abs=0.05)


def test_objective_is_invariant_to_unit_and_origin():
    solution = solve(make_gaussian_problem(unit=250.0, origin=-4000.0), iterations=600)
    assert solution.objective == pytest.approx(GAUSSIAN_OPTIMUM, rel=3e-3)
    assert solution.converged


def test_terminal_preference_objective_matches_closed_form():
    # Each agent goes to (x + 3·4) / (1 + 3), at a cost of (3 / 8) (x − 4)².
    solution = solve(make_quadratic_problem(1.0))
    assert solution.converged
    assert solution.objective == pytest.approx(3 / 8 * 17, rel=3e-3)


def solve_without_penalties(**settings):
    """Without the HJB penalties, the network overfits the error of one RK4 step."""
    settings |= {"steps": 1, "hjb_weight": 0, "terminal_hjb_weight": 0}
    return solve(make_gaussian_problem(), **settings)


@pytest.mark.filterwarnings("ignore:the control is probably not optimal")
def test_solve_warns_on_discretization_error():
    with pytest.warns(of.ConvergenceWarning, match="with steps=1 but .* with steps=2"):
        solution = solve_without_penalties(max_steps=1, iterations=300)
    assert solution.converged is False
    assert (
        solution.audits[-1].coarse < 0.9 * GAUSSIAN_OPTIMUM < GAUSSIAN_OPTIMUM < solution.objective
    )


def test_solve_adds_steps_on_discretization_error():
    solution = solve_without_penalties()
    assert solution.converged and solution.audits[-1].steps > 1
    assert solution.objective == pytest.approx(GAUSSIAN_OPTIMUM, rel=3e-3)


def test_divergence_at_max_steps_raises_solver_error(monkeypatch):
    simulate_agents = mock.Mock(side_effect=DivergenceError("the paths diverge"))
    monkeypatch.setattr(_trainer, "simulate_agents", simulate_agents)
    with pytest.raises(RuntimeError, match="max_steps=12: the paths diverge") as caught:
        solve_linear_problem(steps=4, max_steps=12)
    assert caught.type is SolverError
    assert [call.args[-1] for call in simulate_agents.call_args_list] == [4, 8, 12]


def make_quadratic_problem(std, offset=0.0):
    cost = mfg.TerminalPreference(lambda x: (x[:, 0] - 4).square() / 2 + offset, weight=3)
    return mfg.Problem(Normal(0.0, std), cost)


UNDERTRAINED_CASES = {
    "crowd": (mfg.crowd_motion(2), {"iterations": 30, "hidden": 32, "layers": 3}),
    "gaussians": (make_gaussian_problem(), {"iterations": 1}),
    "congestion": (make_congestion_problem(3), {"iterations": 1}),
    "large units": (make_gaussian_problem(unit=250.0), {"iterations": 30}),
    "no penalties": (
        make_gaussian_problem(),
        {"iterations": 30, "hjb_weight": 0, "terminal_hjb_weight": 0},
    ),
    "constant in the cost": (make_quadratic_problem(1.0, offset=1000.0), {"iterations": 20}),
    "narrow density": (make_quadratic_problem(0.02), {"iterations": 30}),
    "quasi_newton": (make_gaussian_problem(), {"iterations": 2, "method": "quasi_newton"}),
}


@pytest.mark.parametrize("name", UNDERTRAINED_CASES)
def test_undertrained_solution_is_not_converged(name):
    problem, settings = UNDERTRAINED_CASES[name]
    with pytest.warns(of.ConvergenceWarning, match="probably not optimal") as caught:
        solution = solve(problem, **settings)
    assert solution.converged is False and "not converged" in repr(solution)
    assert solution.warnings == [str(warning.message) for warning in caught]


def test_solved_games_are_converged(gaussian_solution, congested_solution):
    for solution in (gaussian_solution, congested_solution):
        assert (solution.converged, solution.warnings) == (True, [])


@pytest.mark.filterwarnings("ignore:.*still has a standard error")
def test_game_with_zero_cost_is_converged(monkeypatch):
    # The target of the standard error is unreachable at a cost of zero, so sampling ends here.
    monkeypatch.setattr(_evaluation, "_MAX_PATH_STEPS", 1 << 18)
    density = Normal(torch.zeros(2), 1.0)
    solution = solve(mfg.Problem(density, mfg.KL(density, 5)), iterations=150)
    assert solution.converged and solution.objective == pytest.approx(0, abs=1e-3)


def solve_linear_problem(**settings):
    cost = mfg.TerminalPreference(lambda x: 20 + x[:, 0])
    with warnings.catch_warnings(action="ignore", category=of.ConvergenceWarning):
        return solve(mfg.Problem(Normal(0.0, 1.0), cost), **{"iterations": 5} | settings)


def test_seed_determines_result():
    assert (
        solve_linear_problem(seed=1).objective
        == solve_linear_problem(seed=1).objective
        != solve_linear_problem(seed=2).objective
    )


def test_solve_restores_global_generator():
    before = torch.get_rng_state()
    solve_linear_problem()
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_result_is_independent_of_grad_and_autocast_mode(mode):
    with mode():
        actual = solve_linear_problem().objective
    assert actual == solve_linear_problem().objective


@pytest.mark.parametrize("method", ["stochastic", "quasi_newton"])
def test_time_limit_ends_training(method, monkeypatch):
    monkeypatch.setattr(time, "monotonic", itertools.count().__next__)
    solution = solve_linear_problem(seconds=100, iterations=10**9, method=method, batch=16)
    assert 0 < solution.audits[-1].iteration < 1000


class SlowNormal(Normal):
    """Advances a simulated clock by 0.1 ms for each row, to stand in for a slow density."""

    elapsed_seconds = 0.0

    def sample(self, sample_shape=()):
        SlowNormal.elapsed_seconds += 1e-4 * math.prod(sample_shape)
        return super().sample(sample_shape)

    def log_prob(self, value):
        SlowNormal.elapsed_seconds += 1e-4 * len(value)
        return super().log_prob(value)


@pytest.mark.filterwarnings("ignore:the control is probably not optimal")
@pytest.mark.parametrize(
    "settings",
    [{"iterations": 10}, {"iterations": 10**6}, {"iterations": 10**6, "method": "quasi_newton"}],
)
@pytest.mark.parametrize("cost", [mfg.KL, mfg.L2])
def test_time_limit_holds_with_slow_densities(cost, settings, monkeypatch):
    initial, target = (SlowNormal(torch.full((2,), mean), 1.0) for mean in (0.0, 1.0))
    problem = mfg.Problem(initial, cost(target, 5))
    monkeypatch.setattr(SlowNormal, "elapsed_seconds", 0.0)
    monkeypatch.setattr(time, "monotonic", lambda: SlowNormal.elapsed_seconds)
    solution = solve(problem, seconds=3, **settings)
    assert 2.5 < SlowNormal.elapsed_seconds < 3.05
    assert not any("standard error" in message for message in solution.warnings)
    reference = evaluate_network(problem, solution._network, 4, Deadline(20))
    assert abs(solution.objective - reference.estimate.objective) < 4 * solution.standard_error


def test_unused_seconds_do_not_change_the_result():
    assert solve_linear_problem(seconds=1e9).objective == solve_linear_problem().objective


@pytest.mark.filterwarnings("ignore::otflow_ext.ConvergenceWarning")
def test_reference_backend_never_calls_the_kernels(request, tmp_path):
    offset = mfg.TerminalPreference(lambda x: 100 + 0 * x[:, 0])  # so that few rows are measured
    problem = mfg.Problem(Normal(0.0, 1.0), mfg.L2(Normal(1.0, 1.0)) + mfg.Entropy(1) + offset)
    # SOAP would amplify the backends' rounding differences through its eigendecompositions.
    settings = {"method": "quasi_newton", "iterations": 3, "batch": 64}
    expected = solve(problem, **settings)
    request.getfixturevalue("forbid_kernels")
    solution = solve(problem, backend="reference", **settings)
    assert solution.parts == pytest.approx(expected.parts, abs=1e-3)
    solution.save(tmp_path / "game")
    for result in (solution, mfg.load(tmp_path / "game", backend="reference")):
        x = torch.zeros(3, 1)
        assert result.log_density(x, 0.5).isfinite().all() and result.velocity(x, 0.5).any()


@pytest.mark.filterwarnings("ignore::otflow_ext.ConvergenceWarning")
def test_solve_leaves_no_gradient_on_the_users_weights():
    weight = torch.nn.Parameter(torch.ones(1))
    cost = mfg.TerminalPreference(lambda x: 20 + x @ weight)
    solve(mfg.Problem(Normal(0.0, 1.0), cost), iterations=2)
    assert weight.grad is None


def test_agents_from_a_fitted_flow_are_not_rounded():
    levels = torch.randint(0, 6, (300, 1)).double()
    with pytest.raises(ValueError, match="numeric_only=True"):
        mfg.Problem(of.fit(levels, iterations=1, hidden=4).distribution(), mfg.Entropy())
    flow = of.fit(levels, iterations=1, hidden=4, numeric_only=True)
    problem = mfg.Problem(flow.distribution(), mfg.Entropy())
    assert len(flow.sample((200,)).unique()) <= 6
    assert len(problem.sample_positions(200).unique()) == 200


def test_progress_bar_counts_iterations(capsys):
    solve_linear_problem(progress=True)
    assert "5/5" in capsys.readouterr().err
