import copy
import math

import pytest
import torch

from otflow_ext._training.optimizer import enable_training_modes, step_optimizer, update_ema


@pytest.mark.parametrize(("max_gradient_norm", "expected"), [(math.inf, 1.0), (1.0, 0.2)])
def test_step_clips_the_joint_norm_of_all_groups(max_gradient_norm, expected):
    first, second = (torch.zeros((), requires_grad=True) for _ in range(2))
    first.grad = torch.tensor(100.0)  # A stale gradient must not accumulate.
    optimizer = torch.optim.SGD([{"params": [first]}, {"params": [second]}])
    assert step_optimizer(optimizer, 3 * first + 4 * second, 0.5, max_gradient_norm)
    assert (first.item(), second.item()) == pytest.approx((-1.5 * expected, -2 * expected))


@pytest.mark.parametrize("factor", [math.nan, math.inf])
def test_non_finite_gradient_changes_neither_weights_nor_optimizer_state(factor):
    weight = torch.ones(3, requires_grad=True)
    optimizer = torch.optim.Adam([weight])
    step_optimizer(optimizer, weight.sum(), 0.1)
    expected = copy.deepcopy((weight, optimizer.state_dict()["state"]))
    assert not step_optimizer(optimizer, factor * weight.sum(), 0.1, max_gradient_norm=1)
    torch.testing.assert_close((weight, optimizer.state_dict()["state"]), expected, atol=0, rtol=0)


@pytest.mark.parametrize(("iteration", "expected"), [(1, 1.0), (21, 0.5), (141, 0.1)])
def test_ema_window_grows_with_the_iteration(iteration, expected):
    average = torch.zeros((), requires_grad=True)
    update_ema([average], [torch.ones((), requires_grad=True)], iteration)
    assert average.item() == pytest.approx(expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_training_modes_override_the_callers_modes(mode):
    with mode(), torch.autocast("cpu"), enable_training_modes(torch.device("cpu")):
        weight = torch.ones(2, 2, requires_grad=True)
        product = weight @ weight
    assert product.requires_grad and product.dtype == torch.float32
