"""The route that `mfg.solve` takes on a GPU, on a simulated one."""

import math
from unittest import mock

import pytest
import torch
from torch import distributions
from torch.distributions import Gamma, Normal

from games import make_gaussian_problem, make_solution
from otflow_ext import mfg
from otflow_ext._utils.errors import InputError
from otflow_ext.mfg import _trainer, _transfer
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._deferred_checks import defer_checks
from otflow_ext.mfg._densities import compute_log_density, to_vector_distribution
from otflow_ext.mfg._dilation import Dilation
from otflow_ext.mfg._errors import SolverError
from otflow_ext.mfg._normalization import Normalization
from otflow_ext.mfg._problem import Agents
from otflow_ext.mfg._route_search import Routes
from otflow_ext.mfg._route_targets import RouteTargets
from otflow_ext.mfg._sine_paths import MODE_COUNT, SinePaths
from otflow_ext.mfg._value_network import ValueNetwork
from simulated_gpu import HostTensorDetector, SimulatedGpu, SyncDetector
from support import make_flow

CPU, META = torch.device("cpu"), torch.device("meta")


def make_problem(function=lambda x, t: t * x[:, 0].sin(), diffusion=0.0):
    """Has every kind of term, a bounded target, and distributions that validate by default."""
    zeros = torch.zeros(2, dtype=torch.float64)
    costs = mfg.KL(Normal(zeros + 1, 1.0)) + mfg.L2(Gamma(zeros + 3, 2.0)) + mfg.Entropy(0.1)
    costs += mfg.Preference(function) + mfg.TerminalPreference(lambda x: x[:, 1])
    return mfg.Problem(Normal(zeros, 1.0), costs, diffusion=diffusion)


def make_diffusion_problem():
    return make_problem(diffusion=0.3)


def make_trainer(problem, iterations, max_steps=2):
    torch.manual_seed(0)
    origin = torch.zeros(2, dtype=problem.dtype)
    dilation = Dilation(-0.5, 2 * problem.diffusion) if problem.diffusion else Dilation()
    normalization = Normalization(origin, 1.0, 1.0, origin, origin + 0.5, dilation)
    problem = _transfer.copy_problem(problem, CPU)
    network = ValueNetwork.create(problem, 4, 2, normalization, "fused")
    settings = _trainer.TrainingSettings("stochastic", iterations, 16, 2, max_steps, 1.0, 1.0)
    return _trainer.Trainer(problem, network, settings, Deadline(), mock.Mock())


def train_weights(problem, iterations):
    trainer = make_trainer(problem, iterations)
    trainer._run_soap()
    assert trainer.iteration == iterations
    return trainer.network.state_dict()


def test_updates_equal_those_of_the_cpu_route(monkeypatch):
    # Identity bases, because SOAP's eigenvectors amplify rounding differences.
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda a: mock.Mock(eigenvectors=torch.eye(len(a), dtype=a.dtype))
    )
    monkeypatch.setattr(_trainer, "MAX_CHUNK_VALUES", 1)  # The routes then draw the same agents.
    expected = train_weights(make_problem(), 8)
    SimulatedGpu(monkeypatch)
    torch.testing.assert_close(train_weights(make_problem(), 8), expected, atol=1e-9, rtol=0)


@pytest.mark.parametrize(
    "make", [make_problem, make_diffusion_problem, make_gaussian_problem, mfg.crowd_motion]
)
def test_replay_equals_eager(monkeypatch, make):
    gpu = SimulatedGpu(monkeypatch)
    expected = train_weights(make(), 12)
    gpu.use_graphs = True
    torch.testing.assert_close(train_weights(make(), 12), expected, atol=0, rtol=0)
    assert gpu.get_replay_counts() == [10]


def test_replay_with_route_targets_equals_eager(monkeypatch):
    gpu, results = SimulatedGpu(monkeypatch), []
    for use_graphs in (False, True):
        gpu.use_graphs = use_graphs
        trainer = make_trainer(make_problem(), 6)
        paths = SinePaths.from_positions(torch.randn(4, MODE_COUNT + 2, 2, dtype=torch.float64))
        trainer.route_targets = RouteTargets(trainer.problem, Routes(paths, 0.0, 1.0))
        trainer._run_soap()
        results.append(trainer.network.state_dict())
    torch.testing.assert_close(*results, atol=0, rtol=0)
    assert gpu.get_replay_counts() == [4]


def test_cost_that_synchronizes_trains_without_a_graph(monkeypatch, caplog):
    gpu, problem = SimulatedGpu(monkeypatch), make_problem(lambda x, t: x[:, 0] * t.max().item())
    expected = train_weights(problem, 4)
    gpu.use_graphs = True
    torch.testing.assert_close(train_weights(problem, 4), expected, atol=0, rtol=0)
    assert not gpu.graphs and "without a CUDA graph" in caplog.text


@pytest.mark.parametrize("make", [make_problem, make_diffusion_problem])
def test_iteration_uses_no_host_tensor(make):
    trainer = make_trainer(make(), 2)
    problem, agents = (
        trainer.problem,
        Agents(*(t.to(META) for t in trainer.problem.sample_agents(8))),
    )
    problem.terminal_terms = _transfer.copy_to_device(problem.terminal_terms, META)
    trainer.parameters = list(trainer.network.to(META).parameters())
    run, scalar = _trainer._SoapRun(trainer.network, 0), torch.ones((), device=META).double()
    with SyncDetector(report=mock.Mock()):  # The first iteration fills caches from the host.
        trainer._update_on_device(run, scalar, scalar, scalar, *agents)
    with HostTensorDetector():
        assert trainer._update_on_device(run, scalar, scalar, scalar, *agents).is_meta


def test_first_invalid_cost_stops_the_updates_and_is_named(monkeypatch):
    SimulatedGpu(monkeypatch).use_graphs = True
    trainer = make_trainer(make_problem(lambda x, t: (100 - x[:, 0]).sqrt()), 8)
    batches = trainer._sample_batches()
    expected = make_trainer(trainer.problem, 8)
    expected._sample_batches = lambda: batches[:4]
    run = _trainer._SoapRun(expected.network, 0)
    expected._queue_soap_iterations(expected.device_loop, run, 0.0)
    batches[4].x[0, 0], trainer._sample_batches = 200, lambda: batches
    with pytest.raises(InputError, match=r"Preference\(<lambda>\) returned NaN at x = \[200"):
        trainer.train()
    assert trainer.iteration == 4
    torch.testing.assert_close(trainer.network.state_dict(), expected.network.state_dict())


def test_divergence_adds_steps_and_never_reaches_a_cost(monkeypatch):
    SimulatedGpu(monkeypatch)
    cost = mock.Mock(side_effect=lambda x, t: x[:, 0], __name__="cost")
    trainer = make_trainer(make_problem(cost), 2, max_steps=4)
    trainer.network.potential.A.data.fill_(math.nan)
    trainer.last_valid_state = trainer.network.state_dict()
    with pytest.raises(SolverError, match="max_steps=4: the paths diverge with steps=4"):
        trainer.train()
    assert all(call.args[0].isfinite().all() for call in cost.call_args_list)


def test_deferred_log_density_equals_the_checked_one():
    density = to_vector_distribution("density", Gamma(torch.tensor([2.0, 3.0]), 1.0))
    x = torch.tensor([[-1.0, 1.0], [0.5, 2.0], [1.0, -3.0]], requires_grad=True)
    expected = compute_log_density(density, x)
    with defer_checks():
        actual = compute_log_density(density, x)
    gradients = (torch.autograd.grad(values.exp().sum(), x) for values in (actual, expected))
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(*gradients)


def make_transformed_normal():
    transform = distributions.AffineTransform(torch.ones(2), torch.full((2,), 2.0)).inv
    return distributions.TransformedDistribution(Normal(torch.zeros(2), 1.0), [transform])


@pytest.mark.parametrize(
    "make_density",
    [
        lambda: mfg.mixture_transport().initial,
        lambda: make_gaussian_problem().initial,
        lambda: make_flow(2, dtype=torch.float32).distribution(steps=1),
        make_transformed_normal,
    ],
)
def test_copy_of_a_distribution_is_on_the_device_and_equal(make_density):
    density, x = make_density(), torch.rand(3, 2)
    expected, on_meta = density.log_prob(x), _transfer.copy_to_device(density, META)
    points = x.to(META)
    with HostTensorDetector():
        assert on_meta.log_prob(points).shape == expected.shape
    assert torch.equal(_transfer.copy_to_device(density, CPU).log_prob(x), expected)
    assert torch.equal(density.log_prob(x), expected)


def test_problem_that_cannot_move_names_the_device():
    with pytest.raises(InputError, match="does not run on device=meta; create the tensors"):
        _transfer.copy_problem(make_problem(), META)


def test_moved_solution_keeps_its_results():
    solution, x = make_solution(status=(False, ["not optimal"])), torch.rand(3, 2)
    moved = solution.to("cpu")
    assert (repr(moved), moved.warnings) == (repr(solution), solution.warnings)
    assert torch.equal(moved.log_density(x, 0.5), solution.log_density(x, 0.5))
    with pytest.raises(InputError, match="device must be cpu or cuda"):
        solution.to("tpu")
