"""Queued iterations and their graphs, on a simulated GPU and on a real one."""

import warnings
from unittest import mock

import pytest
import torch

from otflow_ext._training import cuda_graph, device_loop
from otflow_ext._training.device_loop import DeviceLoop
from simulated_gpu import SimulatedGpu, needs_gpu


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def loop(request, monkeypatch):
    if request.param == "cpu":
        SimulatedGpu(monkeypatch).use_graphs = True
    return DeviceLoop(torch.empty(0, device=request.param).device)


def accumulate_values(loop, keys, transform=lambda value: value):
    """Adds i · (1, 2) to a total in iteration i. Returns the totals, and the count of calls."""
    total = torch.zeros(2, dtype=torch.float64, device=loop.device)
    function = mock.Mock(side_effect=lambda i, row: transform(total.add_(i * row)).clone())
    for index, key in enumerate(keys):
        loop.queue_iteration(function, key, float(index), torch.tensor([1.0, 2.0]))
    return loop.read_results(), function.call_count


def compute_expected_totals(count):
    return [[i * (i + 1) / 2, i * (i + 1)] for i in range(count)]


def test_each_key_has_two_eager_calls_and_one_capture(loop):
    assert accumulate_values(loop, "aaaaabbbbb") == (compute_expected_totals(10), 6)
    assert loop.read_results() == []


def test_synchronizing_function_runs_eagerly_with_one_warning(loop, caplog):
    actual = accumulate_values(loop, "aaaabbbb", lambda total: total + 0 * total.sum().item())
    assert actual == (compute_expected_totals(8), 8)
    assert len(caplog.messages) == 1 and "synchronizes" in caplog.messages[0]


def test_failed_capture_leaves_the_state_and_the_device_usable(loop, caplog):
    call_indices = iter(range(100))

    def synchronize_in_capture(total):
        return total + 0 * total.sum().item() if next(call_indices) == 2 else total

    failed_count = len(cuda_graph._failed_graphs)
    actual = accumulate_values(loop, "aaaaaa", synchronize_in_capture)
    assert actual == (compute_expected_totals(6), 7)
    assert len(caplog.messages) == 1 and "capture failed" in caplog.messages[0]
    assert len(cuda_graph._failed_graphs) == failed_count + 1
    assert torch.rand(100, device=loop.device).std() > 0
    assert accumulate_values(DeviceLoop(loop.device), "aaaaa") == (compute_expected_totals(5), 3)


def test_other_warnings_of_the_second_call_are_not_lost(loop):
    def issue_warning(total):
        warnings.warn("from the function", FutureWarning, stacklevel=1)
        return total

    with pytest.warns(FutureWarning, match="from the function") as caught:
        accumulate_values(loop, "aa", issue_warning)
    assert len(caught) == 2


def test_host_waits_for_all_but_the_last_iterations(monkeypatch):
    events = [mock.Mock() for _ in range(5)]
    stream = mock.Mock(record_event=iter(events).__next__)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: stream)
    loop = DeviceLoop(torch.device("cuda"), use_graph=False)
    for _ in events:
        loop.queue_iteration(lambda: torch.zeros(1), None)
    queued_count = device_loop._MAX_QUEUED_ITERATIONS
    expected = [1] * (len(events) - queued_count) + [0] * queued_count
    assert [event.synchronize.call_count for event in events] == expected
