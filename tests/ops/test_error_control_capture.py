"""`steps=None` in a CUDA graph: its route on the CPU kernels, and real captures on a GPU."""

import contextlib
import math

import pytest
import torch

import otflow_ext as of
from otflow_ext._ops import adaptive_step, memory_policy, registration
from otflow_ext._ops.adaptive_step import solve_adaptive
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.kernel_call import call_kernel
from otflow_ext._ops.tableau import IMPRECISE_ROW_CODE, MAX_PANEL_STEPS
from otflow_ext._ops.types import AdaptiveStepOptions
from simulated_gpu import SyncDetector, forbid_cuda_sync, needs_gpu
from support import assert_all_close, make_flow, make_random_tensor, make_rows

pytestmark = pytest.mark.filterwarnings("ignore::otflow_ext.ConvergenceWarning")


def make_imprecise_case():
    flow = make_flow(1, 24, dtype=torch.float32, tolerance=1e-3)
    flow.potential.w.weight.data *= 10
    x = 1.5 * make_random_tensor(600, 1, dtype=torch.float32)[180:192]
    x[0] = math.nan
    return flow, x, None


def make_long_case(**keywords):
    flow = make_flow(2, 10, 2, 1, tolerance=1e-4, **keywords)
    flow.potential.w.weight.data *= 4
    return flow, *make_rows(flow.potential, 12)


CASES = {
    "imprecise": make_imprecise_case,
    "long": make_long_case,
    "failed": lambda: make_long_case(max_steps=2 * MAX_PANEL_STEPS),
}


@pytest.fixture(params=[1, 2, 8], ids="{} saved panels".format)
def saved_panel_count(request, monkeypatch):
    monkeypatch.setattr(memory_policy, "SAVED_PANEL_COUNT", request.param)
    monkeypatch.setattr(memory_policy, "MAX_POSITION_BYTES", 1 << 18)  # a few rows in each chunk


@contextlib.contextmanager
def simulate_capture():
    with pytest.MonkeyPatch.context() as patch, SyncDetector():
        patch.setattr(adaptive_step, "is_capturing_stream", lambda _: True)
        patch.setattr(registration, "is_traced", lambda _: False)  # exposes the operator's body
        yield


def compute_results(flow, x, context):
    """Returns the scores, the samples, and the gradients of each."""
    leaves = [
        None if tensor is None else tensor.detach().requires_grad_() for tensor in (x, context)
    ]
    variables = [leaf for leaf in leaves if leaf is not None] + flow.potential.get_weights()
    results = []
    for method in (flow.log_prob, flow.generate):
        values = method(*leaves)
        results += [values.detach(), *torch.autograd.grad(values.sum(), variables)]
    return results


def assert_same_results(actual, expected):
    """NaN must be in the same entries. The routes sum the weight gradients in other orders."""
    assert all(torch.equal(a.isnan(), b.isnan()) for a, b in zip(actual, expected, strict=True))
    tolerance = 100 * torch.finfo(expected[0].dtype).eps
    actual, expected = ([tensor.nan_to_num() for tensor in group] for group in (actual, expected))
    assert_all_close(actual, expected, tolerance)


def test_cases_have_each_kind_of_row():
    def get_steps(name):
        flow, x, context = CASES[name]()
        options = AdaptiveStepOptions(True, flow.max_steps, flow.tolerance, 0, 1, "gauss", True)
        inputs, _ = flow.potential.prepare_inputs(x, context)
        first_steps = call_kernel(kernels.solve_adaptive, inputs, options, 0)["steps"]
        return first_steps, solve_adaptive(inputs, options, fused=True).steps

    first_steps, steps = get_steps("imprecise")
    assert (first_steps == IMPRECISE_ROW_CODE).any() and steps[1:].min() > 0
    _, steps = get_steps("long")
    assert steps.min() <= 2 * MAX_PANEL_STEPS < steps.max()
    _, steps = get_steps("failed")
    assert steps.min() < 0 < steps.max()


@pytest.mark.usefixtures("saved_panel_count")
@pytest.mark.parametrize("name", CASES)
def test_capture_route_equals_eager_without_synchronizing(name):
    case = CASES[name]()
    with simulate_capture():
        actual = compute_results(*case)
    assert_same_results(actual, compute_results(*case))


def test_capture_of_the_reference_is_refused():
    flow, x, context = make_long_case()
    scores = flow.log_prob(x, context).sum()
    flow.backend = "reference"
    with simulate_capture():
        with pytest.raises(of.InputError, match=r"CUDA graph of the reference backend.*steps="):
            flow.log_prob(x, context)
        with pytest.raises(of.InputError, match="second derivatives"):
            torch.autograd.grad(scores, flow.potential.A, create_graph=True)


@needs_gpu
@pytest.mark.usefixtures("saved_panel_count")
@pytest.mark.parametrize("name", CASES)
def test_cuda_graph_replays_error_control_on_new_rows(name):
    flow, x, context = (None if item is None else item.cuda() for item in CASES[name]())
    static_x, stream, graph = torch.zeros_like(x), torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        compute_results(flow, static_x, context)
    with torch.cuda.graph(graph, stream=stream), forbid_cuda_sync():
        actual = compute_results(flow, static_x, context)
    with forbid_cuda_sync():
        static_x.copy_(x)
        graph.replay()
    assert_same_results(actual, compute_results(flow, x, context))
