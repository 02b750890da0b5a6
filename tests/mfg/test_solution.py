"""The methods of `Solution`, with random weights."""

import pytest
import torch
from torch import distributions

from games import SOLUTION_METHODS, make_solution, make_time_varying_network
from otflow_ext.mfg import _solution
from support import make_random_tensor

for_each_method = pytest.mark.parametrize("method", SOLUTION_METHODS.values(), ids=SOLUTION_METHODS)


@pytest.fixture
def solution():
    return make_solution()


@pytest.fixture(params=["constant", "diffusion"])
def any_solution(request):
    return make_solution(
        network=make_time_varying_network(0.3) if request.param == "diffusion" else None
    )


def test_velocity_matches_value_gradient(any_solution):
    x, t = make_random_tensor(6, 2).requires_grad_(), torch.rand(6)
    (gradient,) = torch.autograd.grad(any_solution.value(x, t).sum(), x)
    torch.testing.assert_close(any_solution.velocity(x, t), -gradient / 2)


@pytest.mark.parametrize("t", [0.3, torch.linspace(0, 1, 200)], ids=["number", "tensor"])
def test_chunked_value_matches_unchunked(any_solution, monkeypatch, t):
    x = make_random_tensor(3, 200, 2)
    expected = any_solution.value(x, t)
    monkeypatch.setattr(_solution, "_MAX_CHUNK_ACTIVATIONS", 1)
    torch.testing.assert_close(any_solution.value(x, t), expected)


def test_velocity_is_differentiable(solution):
    assert torch.autograd.gradcheck(
        solution.velocity, (make_random_tensor(3, 2).requires_grad_(), 0.3)
    )


def test_trajectories_follow_the_velocity(solution):
    positions = solution.trajectories(make_random_tensor(5, 2), [0.499, 0.5, 0.501]).positions
    before, middle, after = positions.unbind(1)
    expected = solution.velocity(middle, 0.5)
    torch.testing.assert_close((after - before) / 0.002, expected, atol=1e-5, rtol=0)


def test_pull_back_inverts_push_forward(any_solution):
    x = make_random_tensor(20, 2)
    z, logdet = any_solution.push_forward(x, 0.8)
    torch.testing.assert_close(any_solution.pull_back(z, 0.8), (x, -logdet), atol=1e-3, rtol=0)


def test_trajectory_density_matches_log_density(any_solution):
    positions, log_density = any_solution.trajectories(make_random_tensor(20, 2), [0.3, 0.9])
    expected = any_solution.log_density(positions[:, 1], 0.9)
    torch.testing.assert_close(log_density[:, 1], expected, atol=2e-3, rtol=0)


def test_density_integrates_to_one(solution):
    axis = torch.linspace(-12, 12, 121)
    mass = solution.log_density(torch.cartesian_prod(axis, axis), 1.0).exp().sum() * 0.2**2
    assert mass == pytest.approx(1, abs=1e-3)


def test_density_is_zero_outside_a_bounded_support():
    box = distributions.Independent(distributions.Uniform(torch.zeros(2), 2.0), 1)
    density = make_solution(box).log_density(torch.tensor([[1.0, 1.0], [3.0, 1.0]]), 0.0).exp()
    assert density.tolist() == pytest.approx([0.25, 0])


@for_each_method
def test_results_have_the_dtype_of_the_points(any_solution, method):
    x = make_random_tensor(4, 2)
    actual, expected = method(any_solution, x.float()), method(any_solution, x)
    assert (actual.dtype, expected.dtype) == (torch.float32, torch.float64)
    torch.testing.assert_close(actual, expected.float(), atol=1e-3, rtol=0)


@for_each_method
@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_methods_accept_any_batch_shape(any_solution, method, batch):
    x = make_random_tensor(*batch, 2)
    rows = method(any_solution, x.reshape(-1, 2))
    torch.testing.assert_close(method(any_solution, x), rows.reshape(batch + rows.shape[1:]))


@for_each_method
def test_methods_reject_wrong_dimension(solution, method):
    with pytest.raises(ValueError, match=r"shape \(\.\.\., 2\); got \(4, 3\)"):
        method(solution, make_random_tensor(4, 3))


@pytest.mark.parametrize("t", [1.5, torch.tensor([0.5, -0.1])])
def test_velocity_rejects_time_outside_unit_interval(solution, t):
    with pytest.raises(ValueError, match=r"lie in \[0, 1\]"):
        solution.velocity(make_random_tensor(2, 2), t)
