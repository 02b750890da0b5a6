"""Mean field games on a CUDA device."""

import time

import pytest
import torch
from torch.distributions import Normal

from command_line import run_otflow
from games import GAUSSIAN_OPTIMUM, SOLUTION_METHODS, make_gaussian_problem, make_solution
from otflow_ext import mfg
from otflow_ext._utils.errors import InputError
from simulated_gpu import check_cuda_replays, needs_gpu

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:otflow_ext")]
SETTINGS = {"device": "cuda", "progress": False, "hidden": 16, "layers": 2}


def test_cuda_solve_replays_without_synchronizing_and_finds_the_optimum(monkeypatch):
    replay, generator_state = check_cuda_replays(monkeypatch), torch.cuda.get_rng_state()
    solution = mfg.solve(make_gaussian_problem(), iterations=600, **SETTINGS)
    assert replay.call_count > 550
    assert solution.objective == pytest.approx(GAUSSIAN_OPTIMUM, rel=3e-3)
    assert torch.equal(torch.cuda.get_rng_state(), generator_state)


def test_cuda_solve_with_a_cost_that_synchronizes(caplog):
    cost = mfg.TerminalPreference(lambda x: 1.5 * (x[:, 0] - 4).square() + 0 * x.max().item())
    solution = mfg.solve(mfg.Problem(Normal(0.0, 1.0), cost), iterations=500, **SETTINGS)
    assert "without a CUDA graph" in caplog.text
    assert solution.objective == pytest.approx(3 / 8 * 17, rel=3e-3)


def test_cuda_solve_names_a_nan_cost():
    costs = mfg.Preference(lambda x, t: x[:, 0].sqrt()) + mfg.KL(Normal(-2.0, 0.1))
    with pytest.raises(InputError, match=r"Preference\(<lambda>\) returned NaN"):
        mfg.solve(mfg.Problem(Normal(2.0, 0.1), costs), **SETTINGS)


def test_cuda_solve_rejects_a_cost_with_a_cpu_tensor():
    weight = torch.ones(1)
    problem = mfg.Problem(Normal(0.0, 1.0), mfg.TerminalPreference(lambda x: x @ weight))
    with pytest.raises(InputError, match="does not run on device=cuda"):
        mfg.solve(problem, **SETTINGS)


@pytest.mark.filterwarnings("ignore::otflow_ext.ConvergenceWarning")
@pytest.mark.parametrize("method", ["stochastic", "quasi_newton"])
def test_cuda_solve_stops_at_seconds(method):
    mfg.solve(mfg.crowd_motion(2), iterations=1, **SETTINGS)
    start = time.monotonic()
    mfg.solve(mfg.crowd_motion(2), 3, method=method, iterations=10**9, **SETTINGS)
    assert 1.5 < time.monotonic() - start < 4


@pytest.mark.parametrize("method", SOLUTION_METHODS.values(), ids=SOLUTION_METHODS)
def test_cuda_solution_matches_its_file_on_the_cpu(method, tmp_path):
    solution, x = make_solution().to("cuda"), torch.randn(5, 2)
    solution.save(tmp_path / "game")
    expected = method(mfg.load(tmp_path / "game"), x)
    torch.testing.assert_close(method(solution, x.cuda()).cpu(), expected, atol=0.01, rtol=0)


@pytest.mark.filterwarnings("ignore::otflow_ext.ConvergenceWarning")
def test_cuda_command_plots_and_saves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_otflow("mfg mixture --device cuda --iterations 60 --save game.otflow")
    assert mfg.load("game.otflow").features == 2 and (tmp_path / "otflow-mfg.png").is_file()
