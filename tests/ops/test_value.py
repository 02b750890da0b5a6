"""The fused value and gradient, and the proximal point, against the float64 reference."""

import copy
import math

import pytest
import torch

from otflow_ext._ops.derivatives import ValueOperator
from otflow_ext._ops.proximal import StoppingRule, solve_proximal
from otflow_ext._ops.schema import encode_options
from otflow_ext._ops.types import DerivativeOptions, Inputs
from support import (
    AWKWARD_SIZES,
    assert_all_close,
    compute_values_and_gradients,
    make_potential,
    make_random_tensor,
    make_rows,
)

pytestmark = pytest.mark.usefixtures("use_two_blocks_without_cache")

WIDE_SIZES = [(3, 391, 3, 0, 1), (370, 371, 2, 0, 2)]  # read without packing


def compute_results(potential, row_count, backend, outputs=slice(None)):
    def function(x, context, t):
        return potential.value_and_gradient(x, t, context, backend=backend)[outputs]

    t = make_random_tensor(row_count, seed=9).to(potential.A)
    return compute_values_and_gradients(function, potential, *make_rows(potential, row_count), t)


def assert_value_matches(potential, row_count, device, dtype=torch.float64, outputs=slice(None)):
    expected = compute_results(potential, row_count, "reference", outputs)
    actual = compute_results(
        copy.deepcopy(potential).to(device, dtype), row_count, "fused", outputs
    )
    assert_all_close(actual, expected, 1e-11 if dtype == torch.float64 else 2.0**-17)


@pytest.mark.not_emulated
@pytest.mark.parametrize("quadratic", ["low_rank", "full"])
@pytest.mark.parametrize("sizes", [*AWKWARD_SIZES, *WIDE_SIZES], ids=str)
def test_value_and_gradient(device, sizes, quadratic):
    assert_value_matches(make_potential(*sizes[:4], quadratic=quadratic), sizes[4], device)


@pytest.mark.parametrize("outputs", [slice(1), slice(1, 2), slice(2)], ids=str)
def test_each_cotangent_over_several_tiles(device, outputs):
    potential = make_potential(3, 7, 3, quadratic="full")
    assert_value_matches(potential, 330, device, torch.float32, outputs)


@pytest.mark.parametrize("quadratic", ["low_rank", "full"])
def test_value_on_tensor_cores(mma_device, quadratic):
    potential = make_potential(5, 19, 3, quadratic=quadratic)
    expected = compute_results(potential, 37, "reference")
    actual = compute_results(potential.to(mma_device, torch.float32), 37, "fused")
    assert_all_close(actual[:2], expected[:2], 2.0**-18)
    assert_all_close(actual[2:], expected[2:], 2.0**-8)


def test_results_equal_forward_and_masked_derivatives():
    potential = make_potential(3, 9, 3, 5, masked=True)
    x, context = make_random_tensor(2, 4, 3), make_random_tensor(4, 5).relu()
    expected = potential(x, 0.3, context), potential.derivatives(x, 0.3, context)[0]
    assert_all_close(potential.value_and_gradient(x, 0.3, context), expected)


def test_non_finite_row_is_nan_and_leaves_gradients_finite(device):
    potential, x = make_potential(3).to(device), make_random_tensor(4, 3).to(device)
    x[1, 0] = math.inf
    value, gradient = potential.value_and_gradient(x, 0.0, backend="fused")
    assert value.isnan().tolist() == gradient.isnan().all(1).tolist() == [False, True, False, False]
    (value.sum() + gradient.sum()).backward()
    assert all(weight.grad.isfinite().all() for weight in potential.parameters())


def test_opcheck():
    potential, x = make_potential(3, 6), make_random_tensor(4, 3).requires_grad_()
    options = encode_options(DerivativeOptions(True), ValueOperator.schema_fields)
    arguments = x, None, make_random_tensor(4), potential.get_weights(), 0, *options
    outcome = torch.library.opcheck(torch.ops.otflow_ext.value.default, arguments)
    assert set(outcome.values()) == {"SUCCESS"}


def search_proximal(potential, y, fused, tolerance, max_iterations):
    y = y.to(potential.A)
    inputs = Inputs(y, None, torch.full_like(y[:, 0], 0.3), potential.get_weights())
    rule = StoppingRule(torch.linspace(0.5, 2, y.shape[1]).to(y), tolerance, max_iterations)
    result = solve_proximal(inputs, DerivativeOptions(potential.factored), rule, fused)
    return [tensor.cpu() for tensor in result]


@pytest.mark.parametrize("max_iterations", [0, 6])
@pytest.mark.parametrize("sizes", [(1, 5, 2, 3), (8, 17, 3, 61)], ids=str)
def test_proximal_search_takes_the_steps_of_the_reference(device, sizes, max_iterations):
    potential, y = make_potential(*sizes[:3]), 2 * make_random_tensor(sizes[3], sizes[0])
    potential.w.weight.data *= 4  # Some steps are then rejected.
    expected = search_proximal(potential, y, False, 0.01, max_iterations)
    actual = search_proximal(potential.to(device), y, True, 0.01, max_iterations)
    assert_all_close(actual, expected, 1e-9)


def assert_stationary(device):
    potential, y = make_potential(5, 19, 3, quadratic="full"), make_random_tensor(21, 5)
    float32_potential = copy.deepcopy(potential).to(device, torch.float32)
    offset, value, residual = search_proximal(float32_potential, y, True, 1e-5, 200)
    exact_value, gradient = potential.value_and_gradient(y + offset, 0.3, backend="reference")
    assert residual.max() <= 1
    assert (gradient[:, :-1] + offset).abs().max() < 1e-4
    assert_all_close([value], [exact_value - potential.c.bias + offset.square().sum(1) / 2], 1e-5)


def test_proximal_point_is_stationary_in_float32(device):
    assert_stationary(device)


def test_proximal_point_is_stationary_on_tensor_cores(mma_device):
    assert_stationary(mma_device)


def test_proximal_search_isolates_a_non_finite_row(device):
    potential, y = make_potential(3).to(device), make_random_tensor(4, 3)
    expected = search_proximal(potential, y, True, 1e-6, 100)
    y[0, 1] = math.nan
    actual = search_proximal(potential, y, True, 1e-6, 100)
    assert actual[1][0].isnan()
    assert_all_close([part[1:] for part in actual[:2]], [part[1:] for part in expected[:2]])
