"""`steps=None` meets the tolerance on every row, or says that it did not."""

import copy
import math

import pytest
import torch

import otflow_ext as of
from otflow_ext._ops import memory_policy
from otflow_ext._ops.adaptive_step import AdaptiveStepOperator, solve_adaptive
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.kernel_call import call_adjoint_kernel, call_kernel
from otflow_ext._ops.schema import encode_options
from otflow_ext._ops.tableau import MAX_PANEL_STEPS
from otflow_ext._ops.types import AdaptiveSolution, AdaptiveStepOptions
from parity import assert_error_control_matches
from support import (
    AWKWARD_SIZES,
    DATA_DIRECTORY,
    assert_all_close,
    compute_values_and_gradients,
    make_flow,
    make_potential,
    make_random_tensor,
    make_rows,
)


def make_stiff_flow(features, layers=2, gain=10, **keywords):
    flow = make_flow(features, 24, layers, dtype=torch.float32, **keywords).requires_grad_(False)
    flow.potential.w.weight.mul_(gain)
    return flow


def compute_exact(flow, x, method="log_prob"):
    exact_flow = copy.deepcopy(flow).double()
    exact_flow.backend = "auto"
    return getattr(exact_flow, method)(x.double(), steps=400)


@pytest.mark.parametrize("tolerance", [0.1, 0.01, 0.001])
@pytest.mark.parametrize(("features", "layers"), [(1, 2), (2, 3), (7, 2)])
def test_every_row_meets_the_tolerance(features, layers, tolerance):
    flow = make_stiff_flow(features, layers, tolerance=tolerance)
    x = 1.5 * make_random_tensor(600, features, dtype=torch.float32)
    exact = compute_exact(flow, x)
    assert (flow.log_prob(x, steps=4) - exact).abs().max() > tolerance
    assert (flow.log_prob(x) - exact).abs().max() <= tolerance


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_row_that_amplifies_rounding_is_solved_in_float64(backend):
    flow = make_stiff_flow(1, tolerance=1e-3, backend=backend)
    x = 1.5 * make_random_tensor(600, 1, dtype=torch.float32)[186:190]
    exact = compute_exact(flow, x)
    assert (flow.log_prob(x, steps=400) - exact).abs().max() > flow.tolerance / 10
    assert (flow.log_prob(x) - exact).abs().max() <= flow.tolerance / 10
    (gradient,) = torch.autograd.grad(flow.log_prob(x.requires_grad_()).sum(), x)
    (expected,) = torch.autograd.grad(compute_exact(flow, x).sum(), x)
    torch.testing.assert_close(gradient, expected, rtol=0.05, atol=0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("tolerance", [1e-5, 1e-9])
def test_tolerance_near_or_below_rounding_converges(tolerance):
    flow = make_stiff_flow(2, gain=2, tolerance=tolerance)
    x = make_random_tensor(50, 2, dtype=torch.float32)
    assert (flow.log_prob(x) - compute_exact(flow, x)).abs().max() <= 5e-5


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_logdet_of_far_outliers_meets_the_tolerance(backend):
    flow = make_stiff_flow(3, gain=30, backend=backend)
    x = 2e4 * make_random_tensor(6, 3, dtype=torch.float32)
    exact_flow = make_stiff_flow(3, gain=30, tolerance=1e-4).double()
    assert (flow(x)[1] - exact_flow(x.double())[1]).abs().max() <= flow.tolerance


def test_inverse_and_samples_meet_the_tolerance():
    flow, z = make_stiff_flow(3), make_random_tensor(400, 3, dtype=torch.float32)
    x, logdet = compute_exact(flow, z, "inverse")
    assert (flow.inverse(z)[1] - logdet).abs().max() <= flow.tolerance
    assert (flow.inverse(z)[0] - x).norm(dim=1).max() <= flow.tolerance / 10
    assert (flow.generate(z) - x).norm(dim=1).max() <= flow.tolerance / 10


def test_rows_far_outside_a_trained_model_meet_the_tolerance():
    flow = of.load(DATA_DIRECTORY / "checkerboard.otflow").double().requires_grad_(False)
    x = make_random_tensor(300, 2) * torch.logspace(0, 2, 300)[:, None]
    assert (flow.log_prob(x) - flow.log_prob(x, steps=2048)).abs().max() <= flow.tolerance


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_far_outliers_are_right_to_rounding(backend):
    flow = make_stiff_flow(3, gain=1, backend=backend)
    x = make_random_tensor(40, 3, dtype=torch.float32) * torch.logspace(1, 18, 40)[:, None]
    torch.testing.assert_close(
        flow.log_prob(x).double(), compute_exact(flow, x), rtol=2e-5, atol=0.01
    )
    assert flow.log_prob(torch.full((3,), 1e30)) == -math.inf


@pytest.mark.parametrize("steps", [None, 64])
def test_sampled_log_prob_agrees_with_log_prob(steps):
    flow = make_stiff_flow(2, gain=4)
    x, log_prob = flow.rsample_and_log_prob((300,), None, steps, torch.Generator().manual_seed(1))
    assert (log_prob - compute_exact(flow, x)).abs().max() <= flow.tolerance
    assert torch.equal(x, flow.sample((300,), None, steps, torch.Generator().manual_seed(1)))


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_row_that_cannot_converge_is_nan_and_reported(backend):
    flow, x = (
        make_stiff_flow(2, gain=30, max_steps=16, backend=backend),
        1.5 * make_random_tensor(300, 2, dtype=torch.float32),
    )
    flow.requires_grad_()
    with pytest.warns(of.ConvergenceWarning, match=r"\d+ of 300 rows.*max_steps=16"):
        scores = flow.log_prob(x)
    is_converged = ~scores.isnan()
    assert 0 < is_converged.sum() < 300
    assert (scores - compute_exact(flow, x))[is_converged].abs().max() <= flow.tolerance
    scores[is_converged].sum().backward()
    assert flow.potential.A.grad.isfinite().all()


@pytest.mark.parametrize("backend", ["fused", "reference"])
def test_nan_weights_terminate(backend):
    flow = make_stiff_flow(2, backend=backend)
    flow.potential.A[0, 0] = math.nan
    with pytest.warns(of.ConvergenceWarning, match="3 of 3 rows"):
        assert flow.sample((3,)).isnan().all()


@pytest.mark.not_emulated
@pytest.mark.parametrize("method", ["log_prob", "forward", "inverse", "generate"])
def test_kernels_match_the_reference_with_mixed_step_counts(device, method):
    flow = make_flow(2, 10, 2, 1, tolerance=1e-4)
    flow.potential.w.weight.data *= 4
    assert_error_control_matches(flow, 12, device, method)


@pytest.mark.not_emulated
@pytest.mark.parametrize("sizes", AWKWARD_SIZES, ids=str)
def test_kernels_match_the_reference_at_awkward_sizes(device, sizes):
    assert_error_control_matches(make_flow(*sizes[:4]), sizes[4], device)


@pytest.mark.not_emulated
def test_kernels_match_the_reference_with_a_full_quadratic(device):
    flow = of.OTFlow.from_potential(make_potential(4, 6, 3, 1, quadratic="full"))
    assert_error_control_matches(flow, 9, device, "forward")


@pytest.mark.not_emulated
def test_kernels_match_the_reference_with_a_qr_factor(device):
    assert_error_control_matches(make_flow(40, 24), 80, device)


@pytest.mark.not_emulated
@pytest.mark.parametrize("method", ["log_prob", "generate"])
def test_kernels_match_the_reference_in_repeated_passes(device, method):
    flow = make_flow(2, 10, 3)
    flow.potential.w.weight.data *= 30
    assert_error_control_matches(flow, 6, device, method, scale=3)


@pytest.mark.parametrize(("name", "value"), [("SAVED_PANEL_COUNT", 2), ("MAX_POSITION_BYTES", 500)])
@pytest.mark.parametrize("create_graph", [False, True])
def test_gradients_of_rows_beyond_the_saved_schedule(name, value, create_graph, monkeypatch):
    flow = make_flow(2, 10, 2, 1, tolerance=1e-4)
    flow.potential.w.weight.data *= 4
    leaves = [tensor.requires_grad_() for tensor in make_rows(flow.potential, 12)]
    options = AdaptiveStepOptions(True, flow.max_steps, flow.tolerance, 0, 1, "gauss", True)
    steps = solve_adaptive(flow.potential.prepare_inputs(*leaves)[0], options, fused=True).steps
    assert steps.min() <= 2 * MAX_PANEL_STEPS < steps.max()

    def compute_gradients(**keywords):
        variables = [*leaves, *flow.potential.get_weights()]
        return torch.autograd.grad(flow.log_prob(*leaves).sum(), variables, **keywords)

    expected = compute_gradients()
    monkeypatch.setattr(memory_policy, name, value)
    assert_all_close(compute_gradients(create_graph=create_graph), expected)


def test_backward_operator_needs_only_the_step_counts():
    potential = make_potential(2)
    inputs, _ = potential.prepare_inputs(*make_rows(potential, 5))
    options = AdaptiveStepOptions(True, 64, 0.01, 0.0, 1.0, "gauss", True)
    arguments = encode_options(options, AdaptiveStepOperator.schema_fields)
    with torch.no_grad():
        _, logdet, *tape = torch.ops.otflow_ext.solve_controlled(*inputs, 1, *arguments)
        backward, cotangents = torch.ops.otflow_ext.solve_controlled_backward, [None, logdet]
        expected, actual = (backward(*inputs, t, cotangents, *arguments) for t in (tape, tape[:1]))
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("method", ["forward", "generate"])
def test_gradients_are_those_of_the_returned_values(method):
    flow = make_flow(2, 10, 3, 1)
    flow.potential.w.weight.data *= 4
    leaves = [tensor.requires_grad_() for tensor in make_rows(flow.potential, 4)]
    assert torch.autograd.gradcheck(getattr(flow, method), leaves, atol=1e-7, rtol=1e-6)


@pytest.mark.parametrize("method", ["log_prob", "generate"])
def test_row_is_independent_of_its_batch(method):
    flow, x = make_stiff_flow(3), 3 * make_random_tensor(100, 3, dtype=torch.float32)
    solve = getattr(flow, method)
    assert torch.equal(solve(x)[::9], torch.stack([solve(row) for row in x[::9]]))


@pytest.mark.parametrize("method", ["log_prob", "generate"])
def test_row_is_independent_of_the_rows_that_preceded_it_in_its_slot(method):
    flow = make_flow(2, 24, 2, 1, dtype=torch.float32, max_steps=16).requires_grad_(False)
    flow.potential.w.weight.mul_(20)
    x, context = make_rows(flow.potential, 700)
    x[::7], x[1::7], context[2::7] = math.nan, 1e20, math.inf
    solve = getattr(flow, method)
    with pytest.warns(of.ConvergenceWarning):
        actual, expected = solve(x, context), solve(x.flip(0), context.flip(0)).flip(0)
    assert 0.2 < actual.isfinite().double().mean() < 5 / 7
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("value", [math.nan, -1, 1e9, 3.5])
def test_corrupt_schedule_stays_in_bounds(value):
    potential = make_potential(2)
    inputs, _ = potential.prepare_inputs(*make_rows(potential, 3))
    options = AdaptiveStepOptions(True, 64, 0.01, 0, 1, "gauss", True)
    tape = AdaptiveSolution(**call_kernel(kernels.solve_adaptive, inputs, options, 2))
    cotangents = AdaptiveSolution(None, torch.ones_like(tape.logdet))
    expected = call_adjoint_kernel(
        kernels.solve_adaptive_adjoint, inputs, options, tape, cotangents
    )
    tape.schedule[0, :, :3] = value
    actual = call_adjoint_kernel(kernels.solve_adaptive_adjoint, inputs, options, tape, cotangents)
    assert torch.equal(actual.position_gradient[1:], expected.position_gradient[1:])


def test_gradients_approach_those_of_the_exact_flow():
    flow = make_flow(3, tolerance=1e-7)
    x, _ = make_rows(flow.potential, 5)
    exact = compute_values_and_gradients(lambda x: flow.log_prob(x, steps=300), flow, x)
    assert_all_close(compute_values_and_gradients(flow.log_prob, flow, x), exact, 1e-6)


def test_reference_solves_rows_beyond_the_first_chunk():
    flow = make_stiff_flow(2, gain=2, backend="reference")
    x = make_random_tensor(6000, 2, dtype=torch.float32)
    x[-57] = math.nan
    torch.testing.assert_close(flow.log_prob(x)[-100:], flow.log_prob(x[-100:]), equal_nan=True)


def test_calibrated_steps_are_sufficient_and_near_minimal():
    flow, x = make_stiff_flow(2, gain=5), make_random_tensor(200, 2, dtype=torch.float32)
    steps, exact = flow.calibrate_steps(x), compute_exact(flow, x)
    assert (flow.log_prob(x, steps=steps) - exact).abs().max() <= flow.tolerance
    assert (flow.log_prob(x, steps=steps * 2 // 3) - exact).abs().max() > flow.tolerance
