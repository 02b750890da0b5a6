"""The exact values of `solver_accuracy`, and its counts of wrong rows."""

import math

import pytest
import torch

from bench.baselines import otflow_eager
from bench.harness import exact_solutions
from bench.harness.exact_solutions import ExactSolution, solve_exactly
from bench.harness.shapes import Shape, make_random_flow
from bench.harness.synthetic_data import SAMPLERS, sample_rows
from bench.harness.trained_models import HALVES, RandomFlow, Rows
from bench.suites.solver_accuracy import Output, summarize_errors


@pytest.fixture
def flow():
    return make_random_flow(Shape(features=2, hidden=5))


@pytest.fixture
def rows():
    return Rows(sample_rows("moons", 3, seed=0))


@pytest.mark.parametrize(("to_noise", "times"), [(True, (0, 1)), (False, (1, 0))])
def test_exact_solution_matches_eager_baseline(flow, rows, to_noise, times):
    solution = solve_exactly(flow, rows, torch.ones(3, dtype=torch.bool), to_noise)
    weights = {name: weight.detach().double() for name, weight in flow.potential.named_parameters()}
    expected = otflow_eager.integrate_rk4(weights, rows.x.double(), 64, *times)[:2]
    torch.testing.assert_close((solution.end, solution.logdet), expected, atol=1e-5, rtol=0)


def test_exact_solution_is_nan_without_two_agreeing_doublings(flow, rows, monkeypatch):
    monkeypatch.setattr(exact_solutions, "MAX_STEPS", 2 * exact_solutions.INITIAL_STEPS)
    solution = solve_exactly(flow, rows, torch.ones(3, dtype=torch.bool), to_noise=True)
    assert solution.end.isnan().all()
    assert solution.logdet.isnan().all()


def test_summary_separates_misses_nan_results_and_unconverged_rows():
    # Accurate, inaccurate, NaN, without an exact value, within rounding, and not selected.
    expected = torch.tensor([0, 0, 0, math.nan, 1e8, 0], dtype=torch.float64)
    actual = torch.tensor([0.005, 0.03, math.nan, 0, 1e8 + 8, 5])
    is_inlier, steps = torch.arange(6) < 5, torch.full((6,), 64)
    solution = ExactSolution(actual, None, is_inlier, expected, expected, steps)
    assert summarize_errors(Output(actual, expected, 0.01, expected, solution), is_inlier=True) == {
        "row_count": 5,
        "unconverged_count": 1,
        "nan_count": 1,
        "miss_count": 1,
        "worst_ratio": pytest.approx(3),
        "worst_row": 1,
    }


def test_halves_are_disjoint_and_have_15_trained_models_each():
    tuning, held_out = HALVES.values()
    assert tuning.keys().isdisjoint(held_out)
    assert set(tuning.values()).isdisjoint(held_out.values())
    for recipes in (tuning, held_out):
        assert sum(not isinstance(recipe, RandomFlow) for recipe in recipes.values()) >= 15


@pytest.mark.parametrize("name", SAMPLERS)
def test_seed_determines_synthetic_rows(name):
    first, second, third = (sample_rows(name, 4, seed) for seed in (0, 0, 1))
    assert torch.equal(first, second)
    assert not torch.equal(first, third)
