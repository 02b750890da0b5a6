"""Streams and graphs on CUDA devices, and the self-test at first use."""

from unittest import mock

import pytest
import torch

from otflow_ext._ops import backend
from otflow_ext._ops.cuda_self_test import run_self_test
from otflow_ext._ops.extension import TARGETS, kernels
from support import make_flow, make_random_tensor

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def flow_and_rows():
    flow = make_flow(6, 40, dtype=torch.float32, backend="fused").cuda()
    return flow, make_random_tensor(300, 6, dtype=torch.float32).cuda()


def run_training_step(flow, x):
    loss = flow.loss(x, steps=3, trace="gauss")
    return [loss.detach(), *torch.autograd.grad(loss, flow.potential.get_weights())]


@needs_gpu
@pytest.mark.filterwarnings("error:otflow_ext")
def test_auto_chooses_the_kernels():
    assert backend.should_use_fused("auto", torch.zeros(1, device="cuda"))
    assert backend.get_cuda_status(0).failure is None


@needs_gpu
def test_cuda_graph_captures_a_training_step(flow_and_rows):
    flow, x = flow_and_rows
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_training_step(flow, x)
    with torch.cuda.graph(graph, stream=stream):
        replayed = run_training_step(flow, x)
    x.mul_(0.5)
    flow.potential.A.data.mul_(2)
    graph.replay()
    assert all(map(torch.equal, replayed, run_training_step(flow, x)))


@needs_gpu
def test_kernels_follow_the_current_stream(flow_and_rows):
    flow, x = flow_and_rows
    expected, delayed_x = run_training_step(flow, x), torch.zeros_like(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        actual = run_training_step(flow, delayed_x.copy_(x))
    torch.cuda.synchronize()
    assert all(map(torch.equal, actual, expected))


@needs_gpu
def test_error_control_matches_the_cpu(flow_and_rows):
    flow, x = flow_and_rows
    scores = flow.log_prob(x)
    scores.sum().backward()
    assert flow.potential.A.grad.isfinite().all()
    torch.testing.assert_close(scores.cpu(), flow.cpu().log_prob(x.cpu()), atol=0.01, rtol=0)


@needs_gpu
@torch.no_grad()
def test_compile_with_cuda_graphs(flow_and_rows):
    flow, x = flow_and_rows
    compiled = torch.compile(lambda x: flow.log_prob(x, steps=11), mode="reduce-overhead")
    scores = [compiled(x).clone() for _ in range(3)]
    assert torch.equal(scores[-1], flow.log_prob(x, steps=11))


def solve_incorrectly(*arguments, solve=kernels.solve):
    result = solve(*arguments)
    result["logdet"][-1] += 0.1
    return result


def solve_adjoint_incorrectly(*arguments, solve_adjoint=kernels.solve_adjoint):
    result = solve_adjoint(*arguments)
    result["weight_gradients"][-2][0, 0] = torch.nan
    return result


def fail_launch(*_, **__):
    raise RuntimeError("no kernel image is available")


@pytest.fixture
def self_test_on_cpu(monkeypatch):
    """Stands in for an sm_90 device with both CUDA builds, by running the CPU's kernels."""
    monkeypatch.setattr(backend, "_cuda_statuses", {})
    monkeypatch.setattr(
        backend, "run_self_test", lambda *_: run_self_test(torch.device("cpu"), "baseline")
    )
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    monkeypatch.setitem(TARGETS, "cuda", None)
    monkeypatch.setitem(TARGETS, "cuda_mma", None)


@pytest.mark.usefixtures("self_test_on_cpu")
@pytest.mark.parametrize(("capability", "expected"), [((7, 5), "cuda"), ((8, 0), "cuda_mma")])
def test_device_gets_the_fastest_build_that_it_supports(monkeypatch, capability, expected):
    monkeypatch.setattr(backend, "run_self_test", lambda *_: None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert backend.get_cuda_status(0) == (expected, None)


@pytest.mark.usefixtures("self_test_on_cpu")
@pytest.mark.parametrize("outcome", ["differ", RuntimeError("too many resources requested")])
def test_faulty_tensor_core_kernels_fall_back_to_the_scalar_ones(monkeypatch, outcome):
    monkeypatch.setattr(backend, "run_self_test", mock.Mock(side_effect=[None, outcome]))
    with pytest.warns(RuntimeWarning, match="scalar kernels .* the tensor-core kernels") as caught:
        assert [backend.get_cuda_target_name(0) for _ in range(2)] == ["cuda", "cuda"]
    assert backend.is_cuda_backend_usable(0)
    assert len(caught) == 1


@pytest.mark.usefixtures("self_test_on_cpu")
def test_first_call_inside_a_capture_asks_for_a_warm_up(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    with pytest.raises(ValueError, match="warm-up call"):
        backend.get_cuda_target_name(0)


@pytest.mark.usefixtures("self_test_on_cpu")
@pytest.mark.parametrize(
    ("name", "replacement", "message"),
    [
        ("solve", solve_incorrectly, "differ from the reference"),
        ("solve_adjoint", solve_adjoint_incorrectly, "differ from the reference"),
        ("solve", fail_launch, "no kernel image"),
    ],
)
def test_faulty_kernels_are_disabled_with_one_warning(monkeypatch, name, replacement, message):
    monkeypatch.setattr(kernels, name, replacement)
    with pytest.warns(RuntimeWarning, match=message) as caught, torch.inference_mode():
        assert [backend.is_cuda_backend_usable(0) for _ in range(2)] == [False, False]
    assert len(caught) == 1


@pytest.mark.usefixtures("self_test_on_cpu")
@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory"),
        RuntimeError("CUDA failed while launching a kernel: out of memory"),
        RuntimeError("CUDA-capable device(s) is/are busy or unavailable"),
        MemoryError(),
    ],
)
def test_self_test_is_retried_after_a_temporary_error(error):
    with (
        mock.patch.object(kernels, "solve", side_effect=error),
        pytest.warns(RuntimeWarning, match="will be retried"),
    ):
        assert not backend.is_cuda_backend_usable(0)
    assert backend.is_cuda_backend_usable(0)
