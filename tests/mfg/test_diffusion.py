"""Games with diffusion: the costs of a random network, noisy paths, and trained solutions."""

import functools
import math

import pytest
import torch

import otflow_ext as of
from bench.suites.mfg_diffusion import DIFFUSION, GAIN, build_control_case
from games import make_normal, make_solution, make_time_varying_network
from otflow_ext import mfg
from otflow_ext._ops.quadrature import get_gauss_rule
from otflow_ext.mfg import _diffusion, _evaluation, _solution
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._dilation import Dilation
from otflow_ext.mfg._rollout import simulate_agents
from support import make_random_tensor

solve = functools.partial(mfg.solve, progress=False, hidden=8, layers=2, steps=2)
INITIAL = make_normal([0.0, 1.0], 0.8)


@pytest.fixture(scope="module", autouse=True)
def small_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_diffusion, "_SIMULATED_VALUES", 1)
        patch.setattr(_diffusion, "_GAP_ROWS", 256)
        patch.setattr(_evaluation, "_PILOT_ROWS", 1024)
        patch.setattr(_evaluation, "_TARGET_STANDARD_ERROR", 1e-3)
        yield


@pytest.fixture(scope="module")
def control_solution():
    return solve(build_control_case(2)[0], iterations=500, batch=512)


def test_objective_matches_closed_form(control_solution):
    assert control_solution.converged
    assert control_solution.objective == pytest.approx(build_control_case(2)[1], rel=5e-3)


def test_simulated_objective_matches_closed_form(control_solution):
    assert 0 < control_solution.simulated_standard_error < 0.01
    assert control_solution.simulated_objective == pytest.approx(build_control_case(2)[1], abs=0.02)


def sample_optimal_density(t):
    """Return the control problem's density at `t`, its samples, and 1 + g (1 − t)."""
    remaining = 1 + GAIN * (1 - t)
    mean = remaining / (1 + GAIN)
    std = math.sqrt(0.25 * mean**2 + 2 * DIFFUSION * t * mean)
    density = torch.distributions.Normal(torch.full((2,), mean), std)
    return density, density.sample((500,)), remaining


def test_control_matches_closed_form(control_solution):
    squared_errors = []
    for t in (0.1, 0.3, 0.5, 0.7, 0.9):
        _, x, remaining = sample_optimal_density(t)
        squared_errors.append((control_solution.velocity(x, t) + GAIN / remaining * x).square())
    # ½∫E|error|² dt is the control's excess cost.
    assert torch.cat(squared_errors).sum(1).mean() / 2 < 5e-3 * control_solution.objective


@pytest.mark.parametrize("t", [0.1, 0.5, 0.9])
def test_value_and_density_match_closed_form(control_solution, t):
    density, x, remaining = sample_optimal_density(t)
    value = GAIN / remaining * x.square().sum(1) / 2 + 2 * DIFFUSION * math.log(remaining)
    assert (control_solution.value(x, t) - value).abs().mean() < 0.05 * value.mean()
    assert (control_solution.log_density(x, t) - density.log_prob(x).sum(1)).abs().mean() < 0.1


def test_noisy_paths_have_the_closed_form_covariance(control_solution):
    # Given X(0), the final position has the mean X(0) / (1 + g) and the variance 2ν / (1 + g).
    paths = control_solution.sample_paths(torch.ones(4000, 2), [0.0, 1.0], steps=16)
    assert torch.equal(paths[:, 0], torch.ones(4000, 2))
    assert paths[:, 1].mean().item() == pytest.approx(1 / (1 + GAIN), abs=0.03)
    assert paths[:, 1].var().item() == pytest.approx(2 * DIFFUSION / (1 + GAIN), abs=0.03)


def test_undertrained_solution_fails_the_simulation_check(monkeypatch):
    monkeypatch.setattr(_evaluation, "_TARGET_STANDARD_ERROR", 0.02)
    with pytest.warns(of.ConvergenceWarning) as caught:
        solution = solve(build_control_case(2)[0], iterations=1)
    assert any("noisy paths under the control cost" in str(warning.message) for warning in caught)
    assert solution.converged is False


def test_objective_with_every_cost_matches_the_grid_solver():
    target = torch.distributions.Normal(torch.ones(2), 0.7)
    costs = mfg.KL(target, 1) + mfg.L2(target, 8) + mfg.Entropy(0.3)
    costs += mfg.Preference(lambda x, t: 10 + t * x[:, 0]) + mfg.TerminalPreference(
        lambda x: x[:, 1]
    )
    problem = mfg.Problem(torch.distributions.Normal(torch.zeros(2), 0.5), costs, 2, diffusion=0.2)
    solution, grid = solve(problem, iterations=250), mfg.solve_on_grid(problem)
    assert solution.converged
    assert solution.objective == pytest.approx(grid.objective, abs=0.025)
    assert solution.parts == pytest.approx(grid.parts, abs=0.05)


def test_cost_plus_fisher_gap_is_the_cost_of_the_exact_control(monkeypatch):
    monkeypatch.setattr(_diffusion, "_GAP_ROWS", 1024)
    network = make_time_varying_network(0.3).requires_grad_(False)
    problem = mfg.Problem(INITIAL, mfg.Entropy(0.3), 2, diffusion=0.3)
    sobol = torch.quasirandom.SobolEngine(2, scramble=True, seed=0)
    problem.sample_positions = lambda count: INITIAL.icdf(sobol.draw(count, dtype=torch.float64))
    solution, agents = make_solution(problem.initial, network=network), problem.sample_agents(1024)
    with torch.no_grad():
        costs = simulate_agents(problem, network, agents, 8).costs
    gap, _ = _diffusion.measure_fisher_gap(problem, network, 4, Deadline())

    transport, entropy = 0, 0
    nodes, weights = get_gauss_rule(4)
    for t, weight in zip(nodes, weights, strict=True):
        x = solution.push_forward(agents.x, t)[0].requires_grad_()
        (score,) = torch.autograd.grad((log_density := solution.log_density(x, t)).sum(), x)
        error = score - network.density_network.compute_gradient(x, t)
        transport += weight * (solution.velocity(x, t) + 0.3 * error).square().sum(1).mean().item()
        entropy += weight * 0.3 * log_density.mean().item()
    assert costs["transport"].mean().item() + gap == pytest.approx(transport, rel=5e-3)
    assert costs["entropy"].mean().item() == pytest.approx(entropy, abs=1e-3)


@pytest.mark.parametrize(
    ("gap", "excess", "expected_objective", "is_warned"),
    [
        (0.02, 0.03, 10.02, False),
        (2.0, 0.01, 10.01, False),  # The simulation confirms the training cost.
        (2.0, 1.0, 12.0, True),
        (0.02, 1.0, 10.02, True),
        (0.02, -1.0, 10.02, True),
        (0.02, math.nan, 10.02, True),
    ],
)
def test_objective_and_warning_follow_from_gap_and_simulation(
    gap, excess, expected_objective, is_warned, monkeypatch
):
    bound = _evaluation.Estimate(10.0, 0.001, {"transport": 7.0, "kl": 3.0}, 0.0)
    monkeypatch.setattr(_evaluation, "_estimate_objective", lambda *_: (bound, None, None))
    monkeypatch.setattr(_evaluation, "measure_fisher_gap", lambda *_: (gap, 1e-6))
    monkeypatch.setattr(_evaluation, "measure_simulated_excess", lambda *_: (excess, 1e-6))
    network = make_time_varying_network(0.3)
    result = _evaluation._estimate_with_diffusion(None, network, 4, Deadline())
    assert result.estimate.objective == pytest.approx(expected_objective)
    assert sum(result.estimate.parts.values()) == pytest.approx(expected_objective)
    assert bool(result.simulation_warning) == is_warned


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_time_of_the_final_phase_does_not_exceed_one(dtype):
    phase = torch.ones((), dtype=dtype)
    times = torch.stack([Dilation(-0.5, index / 4).to_time(phase) for index in range(1, 40)])
    assert times.max() == 1 and times.min() > 1 - 1e-6


def test_generator_determines_noisy_paths():
    solution, x = make_solution(network=make_time_varying_network(0.3)), make_random_tensor(3, 4, 2)
    first, second, third = (
        solution.sample_paths(x, [0.5, 1], steps=4, generator=torch.Generator().manual_seed(seed))
        for seed in (0, 0, 1)
    )
    assert first.shape == (3, 4, 2, 2)
    assert torch.equal(first, second) and not torch.equal(first, third)


@pytest.mark.parametrize("network", [None, make_time_varying_network(0.0)])
def test_paths_without_diffusion_are_the_trajectories(network):
    solution, x, times = make_solution(network=network), make_random_tensor(5, 2), [0.3, 0.3, 1.0]
    expected = solution.trajectories(x, times).positions
    torch.testing.assert_close(solution.sample_paths(x, times), expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("times", "steps", "message"),
    [([0.5, 0.2], 4, "ascending order"), ([], 4, "one or more"), ([1.0], 0, "steps must be")],
)
def test_sample_paths_rejects_invalid_arguments(times, steps, message):
    with pytest.raises(ValueError, match=message):
        make_solution().sample_paths(torch.zeros(2), times, steps=steps)


def test_time_varying_flow_is_differentiable_and_isolates_nan_rows():
    solution, x = make_solution(network=make_time_varying_network(0.3)), make_random_tensor(2, 2)
    push_forward = functools.partial(solution.push_forward, t=0.2)
    assert torch.autograd.gradcheck(push_forward, x.clone().requires_grad_(), fast_mode=True)
    z, logdet = push_forward(torch.cat([x, x * math.nan]))
    torch.testing.assert_close((z[:2], logdet[:2]), push_forward(x))
    assert z[2:].isnan().all() and logdet[2:].isnan().all()


def test_time_varying_flow_warns_at_max_steps(monkeypatch):
    monkeypatch.setattr(_solution, "_MAX_STEPS", 4)
    solution = make_solution(network=make_time_varying_network(0.3))
    with pytest.warns(of.ConvergenceWarning, match="3 rows did not converge within 4 steps"):
        assert solution.log_density(make_random_tensor(3, 2), 1.0).isnan().all()
