"""Runs training iterations on a GPU without reading their results on the host."""

import collections
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from otflow_ext._training.cuda_graph import GraphedCall

# Enough to keep the device busy. The host's clock leads the device by at most this many iterations.
_MAX_QUEUED_ITERATIONS = 2


class DeviceLoop:
    """Queues iterations on `device`, and keeps their results there until `read_results`.

    Args:
        use_graph: Whether to replay the iterations from a CUDA graph.
    """

    def __init__(self, device: torch.device, use_graph: bool = True) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"
        self._graphed_call = GraphedCall(device) if use_graph and self._is_cuda else None
        self._inputs: list[Tensor] = []
        self._results: list[Tensor] = []
        self._events: collections.deque[torch.cuda.Event] = collections.deque()

    def queue_iteration(
        self, function: Callable[..., Tensor], key: Hashable, *arguments: Tensor | float
    ) -> None:
        """Queues `function(*arguments)`, which receives each number as a float64 device tensor.

        A replay skips the Python code of `function`. So that must update tensors only in place,
        and `key` must change whenever another value that it reads does. The shapes of `arguments`
        must be constant.
        """
        inputs = self._write_inputs(arguments)
        if self._graphed_call is None:
            self._results.append(function(*inputs))
        else:
            self._results.append(self._graphed_call.run(lambda: function(*inputs), key))
        if self._is_cuda:
            self._limit_queue()

    def read_results(self) -> list[list[float]]:
        """Waits for the device, and returns the vector that each unread iteration returned."""
        results, self._results = self._results, []
        return torch.stack(results).tolist() if results else []

    def _write_inputs(self, arguments: tuple[Tensor | float, ...]) -> list[Tensor]:
        """Copies `arguments` to tensors whose addresses never change."""
        self._inputs = self._inputs or [
            torch.empty_like(argument, device=self.device)
            if isinstance(argument, Tensor)
            else torch.empty((), dtype=torch.float64, device=self.device)
            for argument in arguments
        ]
        for destination, argument in zip(self._inputs, arguments, strict=True):
            if not isinstance(argument, Tensor):
                destination.fill_(argument)  # The value is a kernel argument, not a transfer.
            elif self._is_cuda and argument.is_cpu:
                # torch does not reuse a pinned buffer until its transfer has finished.
                destination.copy_(argument.pin_memory(), non_blocking=True)
            else:
                destination.copy_(argument)
        return self._inputs

    def _limit_queue(self) -> None:
        self._events.append(torch.cuda.current_stream(self.device).record_event())
        if len(self._events) > _MAX_QUEUED_ITERATIONS:
            self._events.popleft().synchronize()
