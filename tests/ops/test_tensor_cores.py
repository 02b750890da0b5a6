"""The tensor-core kernels against the float64 reference, on the emulator and on real devices."""

import copy
import math

import pytest
import torch

import otflow_ext as of
from otflow_ext._ops.cuda_self_test import run_self_test
from parity import TRACES, compute_integral
from support import (
    compute_relative_error,
    compute_values_and_gradients,
    make_flow,
    make_potential,
    make_random_tensor,
    make_rows,
)

# Limits on the relative error of each tensor, from the rounding of the operands.
SPLIT_ERROR = 2.0**-18  # 16 times that of a split float16
HALF_ERROR = 2.0**-11  # float16
GRADIENT_ERROR = 2.0**-8  # bfloat16, in the factors of the traces' weight gradient

pytestmark = pytest.mark.usefixtures("use_two_blocks_without_cache")


def assert_errors_within(actual, expected, value_count, value_error, gradient_error=GRADIENT_ERROR):
    errors = [compute_relative_error(a, e) for a, e in zip(actual, expected, strict=True)]
    assert all(error <= value_error for error in errors[:value_count]), errors
    assert all(error <= gradient_error for error in errors[value_count:]), errors


def compute_pair(flow, device, call, x, context=None):
    """Returns the values and gradients of call(flow, x, context): fused in float32, then exact."""
    results = []
    for target, dtype, backend in (
        (device, torch.float32, "fused"),
        ("cpu", torch.float64, "reference"),
    ):
        model = copy.deepcopy(flow).float().to(target, dtype)
        model.backend = backend
        inputs = [None if t is None else t.float().to(target, dtype) for t in (x, context)]
        results.append(
            compute_values_and_gradients(lambda *a, model=model: call(model, *a), model, *inputs)
        )
    return results


def score_one_step(flow, x, context):
    return flow(x, context, steps=1)


@pytest.mark.parametrize("trace", TRACES)
def test_every_trace_with_context_and_depth(mma_device, trace):
    potential = make_potential(3, 7, 3, 2)
    keywords = {"steps": 1, "trace": trace, "t0": 0.9, "t1": 0.1}
    expected = compute_integral(potential, 11, "reference", **keywords)
    actual = compute_integral(potential.float().to(mma_device), 11, "fused", **keywords)
    if trace:
        assert_errors_within(actual, expected, 4, SPLIT_ERROR)
    else:
        assert_errors_within(actual, expected, 3, SPLIT_ERROR, gradient_error=2.0**-15)


@pytest.mark.parametrize(
    ("sizes", "row_count", "tolerance"),
    [
        ((1, 1, 2, 0), 1, 1e-3),
        ((2, 32, 2, 0), 250, 1e-2),  # eight teams, and two row tiles in a task
        ((9, 17, 5, 40), 21, 1e-3),
        ((19, 70, 4, 3), 37, 1e-2),  # idle warps, and several flushes of the queues
        ((9, 130, 2, 0), 7, 1e-2),
        ((9, 270, 2, 0), 3, 1e-2),  # four tiles for each warp
    ],
    ids=str,
)
def test_warp_layouts(mma_device, sizes, row_count, tolerance):
    flow = make_flow(*sizes, tolerance=tolerance)
    has_half_traces = tolerance == 1e-2 and flow.features >= 8
    results = compute_pair(flow, mma_device, score_one_step, *make_rows(flow.potential, row_count))
    assert_errors_within(*results, 2, HALF_ERROR if has_half_traces else SPLIT_ERROR)


@pytest.mark.parametrize("sizes", [(8, 512, 2), (128, 128, 2)], ids=str)
def test_largest_width_and_dimension(mma_device, sizes):
    def compute_derivatives(flow, x, _):
        return flow.potential.derivatives(x, 0.3, backend=flow.backend)

    flow = make_flow(*sizes)
    results = compute_pair(flow, mma_device, compute_derivatives, *make_rows(flow.potential, 3))
    assert_errors_within(*results, 2, SPLIT_ERROR)


def test_full_quadratic_and_the_loss_in_little_shared_memory(mma_device, monkeypatch):
    monkeypatch.setenv("OTFLOW_EMULATED_SHARED_BYTES", str(99 * 1024))  # sm_86 and sm_89
    flow = make_flow(9, 66, 2, 1)
    flow.potential = make_potential(9, 66, 2, 1, quadratic="full")
    results = compute_pair(
        flow,
        mma_device,
        lambda model, x, context: model.loss(x, context, 1, trace="gauss"),
        *make_rows(flow.potential, 70),
    )
    assert_errors_within(*results, 1, HALF_ERROR)


@pytest.mark.parametrize(
    ("method", "sizes"), [("log_prob", (8, 64, 2, 1)), ("generate", (3, 9, 3))]
)
def test_error_control(mma_device, method, sizes):
    flow = make_flow(*sizes)
    actual, expected = compute_pair(
        flow,
        mma_device,
        lambda model, x, context: getattr(model, method)(x, context),
        *make_rows(flow.potential, 18),
    )
    assert_errors_within(actual, expected, 1, HALF_ERROR if method == "log_prob" else SPLIT_ERROR)


def make_switched_flow(device):
    """Returns a flow whose traces have large terms at context 0, and small ones at context 1."""
    flow = make_flow(8, 20, 2, 1, dtype=torch.float32, backend="fused")
    first_layer, second_layer = get_layers(flow)
    with torch.no_grad():
        # Two equal residual units have large terms that cancel, unless the context saturates them.
        flow.potential.w.weight[0, :2] = torch.tensor([1000, -1000])
        first_layer.weight[:2] = 0
        first_layer.weight[0, -1] = 20
        second_layer.weight[0, 0], second_layer.bias[:2] = 1, 0
        second_layer.weight[1] = second_layer.weight[0]
    return flow.to(device)


@pytest.mark.parametrize("steps", [1, None])
@torch.no_grad()
def test_only_rows_with_large_terms_get_split_traces(mma_device, steps):
    flow = make_switched_flow(mma_device)
    x = make_rows(flow.potential, 4)[0] / 10
    context = x.new_tensor([[0], [1], [1], [0]])
    _, actual = flow(x, context, steps=steps)
    assert torch.equal(flow(x[1:3], context[1:3], steps=steps)[1], actual[1:3])
    assert torch.equal(flow(x[3:], context[3:], steps=steps)[1], actual[3:])
    flow.tolerance = math.nextafter(0.01, 0)  # All traces are split, and the steps are the same.
    assert (flow(x, context, steps=steps)[1] == actual).tolist() == [True, False, False, True]


@pytest.mark.parametrize("gain", [10, 100])
def test_weights_that_cancel_get_split_traces(mma_device, gain):
    flow = make_flow(8, 20)
    first_layer, second_layer = get_layers(flow)
    with torch.no_grad():
        first_layer.weight[1] = first_layer.weight[0] + make_random_tensor(9) * 0.4 / gain
        first_layer.bias[1] = first_layer.bias[0]
        second_layer.weight[:, 0] = gain * make_random_tensor(20, seed=5)
        second_layer.weight[:, 1] = -second_layer.weight[:, 0]
    results = compute_pair(flow, mma_device, score_one_step, *make_rows(flow.potential, 16))
    assert_errors_within(*results, 2, gain * SPLIT_ERROR)


@pytest.mark.parametrize(("sizes", "tolerance"), [((3, 9), 9e-4), ((2, 4, 17), 1e-2)], ids=str)
def test_tight_tolerance_or_unsupported_size_selects_float32(mma_device, sizes, tolerance):
    flow = make_flow(*sizes, tolerance=tolerance)
    results = compute_pair(flow, mma_device, score_one_step, *make_rows(flow.potential, 5))
    assert_errors_within(*results, 2, SPLIT_ERROR, gradient_error=SPLIT_ERROR)


def get_layers(flow):
    return flow.potential.N.layers


def scale_context(flow, x, context):
    """One context column is huge and the other tiny, and their weights compensate."""
    scales = torch.tensor([1e15, 1e-15], dtype=x.dtype)
    context *= scales
    get_layers(flow)[0].weight[:, -2:] /= scales
    flow.potential.A[:, -2:] /= scales


def shrink_input_layer(flow, x, context):
    """The Jacobians are far below float16's range, and the output weight far above it."""
    for parameter in get_layers(flow)[0].parameters():
        parameter *= 1e-6
    flow.potential.w.weight *= 1e12
    flow.potential.A.zero_()


def enlarge_residual_layers(flow, x, context):
    get_layers(flow)[1].weight[:3] *= 1e7
    flow.potential.w.weight[:, :3] *= 1e-7


def enlarge_rows(flow, x, context):
    x[::2] *= 1e9


@pytest.mark.parametrize(
    "modify", [scale_context, shrink_input_layer, enlarge_residual_layers, enlarge_rows]
)
def test_values_beyond_the_range_of_float16(mma_device, modify):
    def compute_derivatives(flow, x, context):
        return flow.potential.derivatives(x, 0.3, context, backend=flow.backend)

    flow = make_flow(5, 20, 3, 2)
    x, context = make_rows(flow.potential, 6)
    with torch.no_grad():
        modify(flow, x, context)
    actual, expected = compute_pair(flow, mma_device, compute_derivatives, x, context)
    assert_errors_within(actual, expected, 2, SPLIT_ERROR)
    for row in range(len(x)):
        assert_errors_within([actual[0][row]], [expected[0][row]], 1, SPLIT_ERROR)


def test_each_row_keeps_its_precision_with_any_cotangent(mma_device):
    flow = make_flow(8, 64, dtype=torch.float32, backend="fused").to(mma_device)
    x = make_rows(flow.potential, 5)[0].requires_grad_()
    log_prob = flow.log_prob(x, steps=1)
    cotangents = x.new_tensor([1, 2.0**-70, 2.0**70, 0, 2.0**-20])
    (expected,) = torch.autograd.grad(log_prob.sum(), x, retain_graph=True)
    actual, *weight_gradients = torch.autograd.grad(
        log_prob, [x, *flow.potential.get_weights()], cotangents
    )
    assert torch.equal(actual, expected * cotangents[:, None])
    assert all(gradient.isfinite().all() for gradient in weight_gradients)


@pytest.mark.parametrize("value", [math.nan, math.inf, 3e38])
def test_row_is_independent_of_a_nonfinite_neighbor(mma_device, value):
    flow = make_flow(8, 64, dtype=torch.float32, backend="fused").to(mma_device)
    x, _ = make_rows(flow.potential, 6)
    with torch.no_grad():
        expected = flow.log_prob(x[1:], steps=1)
    x[0] = value
    actual = flow.log_prob(x, steps=1)
    assert not actual[0].isfinite()
    assert torch.equal(actual[1:], expected)
    gradients = torch.autograd.grad(actual[1:].sum(), flow.potential.get_weights())
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_zero_weights_give_the_identity(mma_device):
    flow = of.OTFlow(3, 8, backend="fused").to(mma_device)
    for parameter in flow.parameters():
        torch.nn.init.zeros_(parameter)
    x = make_random_tensor(4, 3, dtype=torch.float32).to(mma_device)
    z, logdet = flow(x, steps=1)
    assert torch.equal(z, x)
    assert not logdet.any()


@pytest.mark.not_emulated
def test_self_test_accepts_correct_kernels(mma_device, request):
    assert run_self_test(mma_device, request.node.callspec.params["mma_device"]) is None
