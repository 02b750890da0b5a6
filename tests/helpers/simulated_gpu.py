"""Runs the code for a GPU on the CPU, with detection of synchronization and replay of graphs."""

import contextlib
import warnings
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from otflow_ext._training import cuda_graph
from otflow_ext._training.device_loop import DeviceLoop
from otflow_ext._utils import devices

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# Beyond the operators whose tags say so. `lift_fresh` wraps a tensor that is built from host data.
_SYNCHRONIZING_NAMES = {
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_qr"),
    *("lift_fresh", "masked_scatter", "multinomial", "normal"),
}
_SYNCHRONIZING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def is_synchronizing(operator, arguments):
    name = operator.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        return any(index is not None and index.dtype == torch.bool for index in arguments[1])
    return name in _SYNCHRONIZING_NAMES or not _SYNCHRONIZING_TAGS.isdisjoint(operator.tags)


def raise_on_sync(name):
    raise RuntimeError(f"{name} would synchronize with a GPU")


class SyncDetector(TorchDispatchMode):
    """Passes the name of each operator that would synchronize with a GPU to `report`."""

    def __init__(self, report=raise_on_sync):
        super().__init__()
        self.report = report

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if is_synchronizing(operator, arguments):
            self.report(operator.overloadpacket.__name__)
        return operator(*arguments, **keywords or {})


class HostTensorDetector(TorchDispatchMode):
    """Raises if an operator receives or returns a CPU tensor. Use it with meta tensors."""

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        result = operator(*arguments, **keywords or {})
        if any(tensor.is_cpu for tensor in _list_tensors((arguments, keywords, result))):
            raise RuntimeError(f"{operator} uses a tensor on the host")
        return result


def _list_tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


class RecordedGraph(TorchDispatchMode):
    """Like a CUDA graph, it repeats operators with the recorded addresses and Python scalars."""

    def __init__(self):
        super().__init__()
        self.calls, self.overwritten, self.replay_count = [], [], 0

    def __torch_dispatch__(self, operator, types, arguments=(), keywords=None):
        if is_synchronizing(operator, arguments):
            raise_on_sync(operator)
        keywords = keywords or {}
        if operator.is_view or torch.Tag.inplace_view in operator.tags:
            return operator(*arguments, **keywords)
        inputs = tree_map_only(torch.Tensor, torch.Tensor.detach, (arguments, keywords))
        if operator._schema.is_mutable:
            destinations = _list_tensors(inputs[1].get("out", inputs[0][0]))
            self.overwritten += [(tensor, tensor.clone()) for tensor in destinations]
        result = operator(*arguments, **keywords)
        self.calls.append((operator, inputs, [tensor.detach() for tensor in _list_tensors(result)]))
        return result

    @contextlib.contextmanager
    def capture(self, *_, **__):
        """A capture runs no kernel, so this undoes the writes."""
        try:
            with self:
                yield
        finally:
            for tensor, values in reversed(self.overwritten):
                tensor.copy_(values)

    @torch.no_grad()
    def replay(self):
        self.replay_count += 1
        for operator, (arguments, keywords), outputs in self.calls:
            results = _list_tensors(operator(*arguments, **keywords))
            for output, result in zip(outputs, results, strict=True):
                output.copy_(result)

    def reset(self):
        self.calls.clear()


class SimulatedGpu:
    """Makes training treat the CPU as a GPU.

    Attributes:
        use_graphs: Whether a new `DeviceLoop` replays a `RecordedGraph`.
        graphs: Each of those graphs.
        synchronizations: The name of each synchronizing operator that a `DeviceLoop` ran.
    """

    def __init__(self, monkeypatch):
        self.use_graphs, self.graphs, self.synchronizations, self._debug_mode = False, [], [], 0
        monkeypatch.setattr(devices, "_SYNCHRONOUS_DEVICE_TYPES", ())
        monkeypatch.setattr(cuda_graph, "release_capture_pool", mock.Mock())
        monkeypatch.setattr(cuda_graph, "_failed_graphs", [])
        cuda = mock.MagicMock(CUDAGraph=self._create_graph, graph=RecordedGraph.capture)
        cuda.stream = lambda _: contextlib.nullcontext()
        cuda.get_sync_debug_mode = lambda: self._debug_mode
        cuda.set_sync_debug_mode = lambda mode: setattr(self, "_debug_mode", mode)
        monkeypatch.setattr(cuda_graph, "torch", mock.Mock(wraps=torch, cuda=cuda))
        initialize_loop, queue_iteration = DeviceLoop.__init__, DeviceLoop.queue_iteration

        def initialize_simulated_loop(loop, device, use_graph=True):
            initialize_loop(loop, device, use_graph)
            if use_graph and self.use_graphs:
                loop._graphed_call = cuda_graph.GraphedCall(device)

        def queue_checked_iteration(*arguments):
            with SyncDetector(self._report_sync):
                queue_iteration(*arguments)

        monkeypatch.setattr(DeviceLoop, "__init__", initialize_simulated_loop)
        monkeypatch.setattr(DeviceLoop, "queue_iteration", queue_checked_iteration)

    def get_replay_counts(self):
        return [graph.replay_count for graph in self.graphs]

    def _create_graph(self):
        self.graphs.append(RecordedGraph())
        return self.graphs[-1]

    def _report_sync(self, name):
        self.synchronizations.append(name)
        if self._debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)


@contextlib.contextmanager
def forbid_cuda_sync():
    """Makes each synchronizing operator raise, on a real GPU."""
    with warnings.catch_warnings(action="ignore"):  # The mode is a prototype.
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def check_cuda_replays(monkeypatch):
    """Makes a real `DeviceLoop` raise if it synchronizes, after each key's first iteration.

    Returns a mock that counts the replays of graphs.
    """
    previous_key, counter = None, mock.Mock()
    queue_iteration, replay = DeviceLoop.queue_iteration, torch.cuda.CUDAGraph.replay

    def queue_checked_iteration(loop, function, key, *arguments):
        nonlocal previous_key
        with forbid_cuda_sync() if key == previous_key else contextlib.nullcontext():
            queue_iteration(loop, function, key, *arguments)
        previous_key = key

    def replay_graph(graph):
        counter()
        replay(graph)

    monkeypatch.setattr(DeviceLoop, "queue_iteration", queue_checked_iteration)
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", replay_graph)
    return counter
