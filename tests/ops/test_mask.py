"""With a mask, the kernels match the float64 reference, in values and in gradients."""

import copy
import math

import pytest
import torch

import otflow_ext as of
import parity
from otflow_ext._ops import memory_policy
from otflow_ext._ops.fixed_step import fixed_step_operator
from otflow_ext._ops.types import FixedStepOptions
from otflow_ext._utils.errors import InputValueError
from support import (
    AWKWARD_SIZES,
    assert_all_close,
    compute_values_and_gradients,
    make_potential,
    make_random_tensor,
    make_rows,
)

use_large_launch_plan = pytest.mark.usefixtures("use_two_blocks_without_cache")


def make_masked_rows(potential, row_count):
    """Row 1 is fully held, row 2 is not held, and entries other than 0 have random values."""
    x, context = make_rows(potential, row_count)
    is_moving = make_random_tensor(row_count, potential.features, seed=11) > -0.3
    is_moving[0, 0], is_moving[1:2], is_moving[2:3] = True, False, True
    context[:, -potential.features :] *= is_moving.to(context)
    return x, context


def make_masked_potential(features, hidden, layers=2, context=0, **keywords):
    return make_potential(features, hidden, layers, context + features, masked=True, **keywords)


def make_masked_flow(*sizes, **settings):
    return of.OTFlow.from_potential(make_masked_potential(*sizes), **settings)


@pytest.fixture(autouse=True)
def use_masked_rows(monkeypatch):
    monkeypatch.setattr(parity, "make_rows", make_masked_rows)


@pytest.mark.not_emulated
@pytest.mark.parametrize("sizes", AWKWARD_SIZES, ids=str)
class TestAwkwardSizes:
    @pytest.mark.parametrize("trace", ["gauss", "rk4", None])
    def test_integrate(self, device, sizes, trace):
        parity.assert_matches(make_masked_potential(*sizes[:4]), sizes[4], device, trace=trace)

    def test_loss(self, device, sizes):
        parity.assert_loss_matches(make_masked_flow(*sizes[:4]), sizes[4], device)

    def test_derivatives(self, device, sizes):
        parity.assert_derivatives_match(make_masked_potential(*sizes[:4]), sizes[4], device)

    def test_error_control(self, device, sizes):
        parity.assert_error_control_matches(make_masked_flow(*sizes[:4]), sizes[4], device)


@pytest.mark.not_emulated
@pytest.mark.parametrize("sizes", AWKWARD_SIZES[1:], ids=str)
def test_float32_rounds_like_the_reference(device, sizes):
    """The first size has a single coordinate, which moves."""
    parity.assert_matches_in_float32(make_masked_potential(*sizes[:4]), sizes[4], device)


@pytest.mark.not_emulated
@pytest.mark.parametrize("method", ["log_prob", "forward", "inverse", "generate"])
def test_error_control_with_mixed_step_counts(device, method):
    flow = make_masked_flow(3, 10, 2, 1, tolerance=1e-4)
    flow.potential.w.weight.data *= 4
    parity.assert_error_control_matches(flow, 12, device, method)


@pytest.mark.not_emulated
def test_large_batch_uses_no_qr_factor(device, monkeypatch):
    monkeypatch.setattr(memory_policy, "MAX_CACHE_BYTES", 0)
    with parity.record_result_fields("solve_adjoint") as fields:
        parity.assert_matches(make_masked_potential(50, 18, 3), 400, device)
    assert "position_gradient" in fields and "qr_factor_gradient" not in fields


@use_large_launch_plan
@pytest.mark.parametrize("trace", ["gauss", "rk4"])
def test_returned_stages_with_a_full_quadratic(device, trace):
    parity.assert_stages_match(make_masked_potential(4, 6, 3, quadratic="full"), 7, device, trace)


@use_large_launch_plan
def test_loss_with_several_passes_of_directions(device):
    parity.assert_loss_matches(make_masked_flow(9, 7, 4, 2), 40, device, trace="rk4")


@use_large_launch_plan
def test_error_control_on_two_blocks(device):
    parity.assert_error_control_matches(make_masked_flow(3, 7, 3, 1), 11, device)


@use_large_launch_plan
@pytest.mark.parametrize(
    ("sizes", "row_count", "steps"),
    [((9, 17, 5, 1), 21, 1), ((5, 270, 2), 3, 1), ((3, 9, 3), 19, None)],
    ids=str,
)
def test_tensor_cores(mma_device, sizes, row_count, steps):
    """The limits are those of split traces in test_tensor_cores.py."""
    flow = make_masked_flow(*sizes, backend="reference")
    fused = copy.deepcopy(flow).to(mma_device, torch.float32)
    fused.backend = "fused"
    actual, expected = (
        compute_values_and_gradients(
            lambda x, context, model=model: model.log_prob(x, context, steps),
            model,
            *make_masked_rows(model.potential, row_count),
        )
        for model in (fused, flow)
    )
    assert_all_close(actual[:1], expected[:1], 2.0**-18)
    assert_all_close(actual[1:], expected[1:], 2.0**-8)


@pytest.mark.parametrize("steps", [None, 2])
def test_nonfinite_mask_affects_only_its_row(device, steps):
    flow = make_masked_flow(3, 6).to(device)
    x, context = make_masked_rows(flow.potential, 5)
    context[3, -1] = math.nan
    log_prob = flow.log_prob(x, context, steps)
    assert log_prob.isnan().nonzero().tolist() == [[3]]
    gradients = torch.autograd.grad(log_prob.nansum(), flow.potential.get_weights())
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_kernels_reject_a_context_that_is_narrower_than_the_mask():
    potential = make_potential(3, context=2)
    inputs, _ = potential.prepare_inputs(*make_rows(potential, 4))
    with pytest.raises(InputValueError, match="at least features=3 context columns; got 2"):
        fixed_step_operator.apply(inputs, FixedStepOptions(True, masked=True))
