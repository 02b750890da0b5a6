"""The grid solver, on problems whose optima are known."""

import pytest
import torch
from torch.distributions import Normal, Uniform

from bench.harness.exact_solutions import CONGESTION_OPTIMUM, compute_bridge_optimum
from bench.suites.mfg_diffusion import build_control_case
from games import (
    FINAL_MEAN,
    GAUSSIAN_OPTIMUM,
    INITIAL_MEAN,
    MAP_MATRIX,
    make_congestion_problem,
    make_gaussian_problem,
)
from otflow_ext import ConvergenceWarning, mfg
from otflow_ext.mfg._errors import SolverError
from otflow_ext.mfg._grid import sinkhorn, solver
from otflow_ext.mfg._grid.blur import LogBlur


@pytest.mark.parametrize(
    ("make_problem", "optimum"),
    [
        (mfg.mixture_transport, 10.686),
        (mfg.crowd_motion, 19.692),
        (make_gaussian_problem, GAUSSIAN_OPTIMUM),
    ],
)
def test_objective_matches_optimum(make_problem, optimum):
    grid = mfg.solve_on_grid(make_problem())
    assert grid.objective == pytest.approx(optimum, abs=0.005)
    assert len(grid.times) == 17  # Smooth costs need no more slices.


def test_objective_with_strong_congestion_matches_closed_form():
    grid = mfg.solve_on_grid(make_congestion_problem(2), slices=8)
    assert grid.objective == pytest.approx(2 * CONGESTION_OPTIMUM, abs=0.005)


def test_value_gradient_matches_closed_form_velocity():
    grid, identity = mfg.solve_on_grid(make_gaussian_problem(), slices=4), torch.eye(2)
    points, spacing = grid.points.float(), float(grid.points[1, 0, 0] - grid.points[0, 0, 0])
    for t, density, value in zip(grid.times.tolist(), grid.density, grid.value, strict=True):
        offset = (points - INITIAL_MEAN.lerp(FINAL_MEAN, t)) @ identity.lerp(
            MAP_MATRIX, t
        ).inverse()
        expected = FINAL_MEAN - INITIAL_MEAN + offset @ (MAP_MATRIX - identity)
        velocity = -torch.stack(torch.gradient(value, spacing=spacing), -1) / 2
        assert ((velocity - expected).norm(dim=-1) * density).sum() * spacing**2 < 0.01


@pytest.mark.parametrize("diffusion", [0.005, 0.5])
def test_objective_with_diffusion_matches_gaussian_bridge(diffusion):
    initial, target = Normal(torch.zeros(2), 0.7), Normal(torch.ones(2), torch.tensor([1.0, 0.6]))
    problem = mfg.Problem(initial, mfg.KL(target, 10), 2, diffusion=diffusion)
    expected = 2 * compute_bridge_optimum(initial, target, 5, diffusion)
    assert mfg.solve_on_grid(problem, slices=2).objective == pytest.approx(expected, rel=1e-4)


def test_diffusion_without_kl_matches_closed_form_objective_and_value():
    problem, optimum = build_control_case(2)
    grid = mfg.solve_on_grid(problem, slices=2)
    assert grid.objective == pytest.approx(optimum, rel=1e-3)
    masses = grid.density[1] / grid.density[1].sum()
    error = grid.value[1] - grid.points.square().sum(-1) / 2
    assert ((error - (error * masses).sum()).abs() * masses).sum() < 1e-3


def test_diffusion_accepts_a_bounded_initial_density():
    # Every agent has the velocity (−1, 0), so the mean of x₀ ends at −1.
    cost = mfg.TerminalPreference(lambda x: x[:, 0])
    problem = mfg.Problem(Uniform(-torch.ones(2), 1.0), cost, diffusion=0.2)
    grid = mfg.solve_on_grid(problem, slices=2)
    assert grid.parts == pytest.approx({"transport": 0.5, "terminal_preference": -1}, abs=0.03)


def test_l2_cost_is_zero_when_diffusion_alone_reaches_the_target():
    cost = mfg.L2(Normal(torch.zeros(2), 1.25**0.5), 20)
    problem = mfg.Problem(Normal(torch.zeros(2), 0.5), cost, diffusion=0.5)
    assert mfg.solve_on_grid(problem, slices=2).objective == pytest.approx(0, abs=1e-4)


def solve_thin_wall(**settings):
    def compute_wall_cost(x, t):
        return 20 * torch.exp(-((x[:, 0] / 0.15) ** 2))

    mean = torch.tensor([2.0, 0.0])
    costs = mfg.Preference(compute_wall_cost) + mfg.KL(Normal(mean, 0.5), 5)
    return mfg.solve_on_grid(mfg.Problem(Normal(-mean, 0.5), costs), temperature=0.6, **settings)


def test_default_slices_resolve_a_thin_wall():
    coarse, refined = solve_thin_wall(slices=16), solve_thin_wall()
    assert len(coarse.times) == 17 and len(refined.times) > 17
    expected = 8.7487  # with slices=128
    assert refined.objective == pytest.approx(expected, rel=1e-3)
    assert coarse.objective < 0.995 * expected


def test_unresolved_wall_at_the_size_limit_warns(monkeypatch):
    monkeypatch.setattr(solver, "MAX_CELLS", 100_000)
    with pytest.warns(ConvergenceWarning, match="slices=32 is too large") as caught:
        assert len(solve_thin_wall().times) == 17
    assert caught[0].filename == __file__


def test_sweep_limit_raises_solver_error(monkeypatch):
    monkeypatch.setattr(sinkhorn, "_MAX_SWEEPS", 5)
    with pytest.raises(SolverError, match=r"duality gap is .* after 5 sweeps"):
        mfg.solve_on_grid(make_gaussian_problem(), slices=2)


def test_blur_is_accurate_beyond_float64_range():
    axis = torch.linspace(-5, 5, 101, dtype=torch.float64)
    blur, f = LogBlur(axis, 0.01), torch.stack([-300 * axis.square(), 400 * axis])
    torch.testing.assert_close(blur(f), (f[:, :, None] + blur.log_kernel).logsumexp(1))
