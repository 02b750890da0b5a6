"""Cases that together cover every tiling and memory placement of the CUDA kernels.

The emulator runs them as well as real devices.
"""

import math

import pytest
import torch

import otflow_ext as of
from otflow_ext._ops import memory_policy
from otflow_ext._ops.cuda_self_test import run_self_test
from parity import (
    TRACES,
    assert_derivatives_match,
    assert_error_control_matches,
    assert_loss_matches,
    assert_matches,
    assert_matches_in_float32,
    assert_stages_match,
)
from support import assert_all_close, make_flow, make_potential, make_rows

pytestmark = pytest.mark.usefixtures("use_two_blocks_without_cache")


@pytest.mark.parametrize("trace", TRACES)
def test_every_trace_with_context_and_depth(device, trace):
    assert_matches(make_potential(3, 7, 3, 2), 11, device, trace=trace, t0=0.9, t1=0.1)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 2, 0, 1),
        (2, 32, 2, 0, 600),
        (6, 128, 2, 0, 250),
        (9, 250, 2, 0, 120),
        (4, 33, 2, 40, 50),
    ],
    ids=str,
)
def test_register_tilings(device, sizes):
    assert_matches_in_float32(make_potential(*sizes[:4]), sizes[4], device, steps=1)


@pytest.mark.parametrize(
    "sizes", [(16, 9, 2, 1, 40), (5, 64, 2, 0, 250), (3, 250, 2, 0, 60)], ids=str
)
def test_register_tilings_in_float64(device, sizes):
    assert_matches(make_potential(*sizes[:4]), sizes[4], device, steps=1)


@pytest.mark.parametrize("sizes", [(63, 512, 2, 0, 2), (128, 128, 2, 0, 3)], ids=str)
def test_published_large_models_on_a_full_device(device, sizes, monkeypatch):
    monkeypatch.delenv("OTFLOW_CUDA_BLOCKS")
    assert_matches_in_float32(make_potential(*sizes[:4]), sizes[4], device, steps=1)


def test_batch_of_300_on_a_full_device(device, monkeypatch):
    monkeypatch.delenv("OTFLOW_CUDA_BLOCKS")
    potential = make_potential(2, 5)
    x, _ = make_rows(potential, 300)
    with torch.no_grad():
        expected = potential.derivatives(x, 0.5, backend="reference")
        actual = potential.to(device).derivatives(x.to(device), 0.5, backend="fused")
    assert_all_close([part.cpu() for part in actual], expected)


@pytest.mark.parametrize("kibibytes", [48, 64, 99])  # the minimum, sm_75's and sm_86's
def test_device_with_little_shared_memory(device, kibibytes, monkeypatch):
    monkeypatch.setenv("OTFLOW_EMULATED_SHARED_BYTES", str(kibibytes * 1024))
    assert_matches(make_potential(5, 40, 2, 1), 40, device, steps=1)


def test_backward_pass_recomputes_positions(device, monkeypatch):
    monkeypatch.setattr(memory_policy, "MAX_POSITION_BYTES", 0)
    assert_matches(make_potential(3, 6), 5, device, steps=1)


@pytest.mark.parametrize("trace", ["random", "rk4"])
def test_loss_in_one_call(device, trace):
    assert_loss_matches(make_flow(3, 7, 3, 2), 11, device, trace=trace)


@pytest.mark.parametrize(
    ("method", "sizes", "row_count", "tolerance"),
    [
        ("log_prob", (3, 7, 3, 2), 40, 0.01),
        ("inverse", (2, 5, 2, 0), 4, 1e-6),  # two panels
        ("generate", (9, 33, 2, 1), 5, 1e-4),
    ],
    ids=str,
)
def test_error_control(device, method, sizes, row_count, tolerance):
    assert_error_control_matches(make_flow(*sizes, tolerance=tolerance), row_count, device, method)


def test_error_control_refills_slots_from_further_tiles(device, monkeypatch):
    monkeypatch.setenv("OTFLOW_CUDA_BLOCKS", "1")
    flow = make_flow(2, 5, 2, 1)
    flow.potential.w.weight.data *= 4
    assert_error_control_matches(flow, 130, device, "generate")  # A tile has at most 128.


def test_returned_stages_with_a_full_quadratic(device):
    assert_stages_match(make_potential(4, 6, 2, 1, quadratic="full"), 5, device, "rk4")


@pytest.mark.parametrize("sizes", [(7, 17, 4, 3, 45), (2, 4, 35, 0, 1)], ids=str)
def test_derivatives(device, sizes):
    assert_derivatives_match(make_potential(*sizes[:4]), sizes[4], device)


@pytest.mark.parametrize("max_cache_bytes", [0, 1 << 30])
def test_nonfinite_row_is_isolated(device, max_cache_bytes, monkeypatch):
    monkeypatch.setattr(memory_policy, "MAX_CACHE_BYTES", max_cache_bytes)
    potential = make_potential(3, 6).to(device)
    x, _ = make_rows(potential, 6)
    x[2, 1] = math.inf
    logdet = of.integrate(potential, x, 1, backend="fused").logdet
    assert logdet.isnan().nonzero().tolist() == [[2]]
    gradients = torch.autograd.grad(logdet.nansum(), potential.get_weights())
    assert all(gradient.isfinite().all() for gradient in gradients)


@pytest.mark.not_emulated
def test_self_test_accepts_correct_kernels(device, request):
    assert run_self_test(device, request.node.callspec.params["device"]) is None
