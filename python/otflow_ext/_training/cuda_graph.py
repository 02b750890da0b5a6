"""Captures a function in a CUDA graph, or calls it eagerly if it cannot be captured."""

import contextlib
import re
import threading
import warnings
from collections.abc import Callable, Hashable, Iterator

import torch
from torch import Tensor

from otflow_ext._utils.logger import logger
from otflow_ext._utils.torch_compat import release_capture_pool

_SYNC_WARNING = "called a synchronizing CUDA operation"
# A process can run one capture at a time, and has one synchronization debug mode.
_capture_lock = threading.Lock()
# After a failed capture, torch's allocators can keep a pointer to its graph.
_failed_graphs: list[torch.cuda.CUDAGraph] = []


class GraphedCall:
    """Makes two eager calls for each key, and replays a graph from the third call on.

    The first call fills caches, which may synchronize. The second detects any synchronization
    that remains, which would invalidate a capture. After that or a failed capture, calls are eager.
    """

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._key: Hashable = None
        self._call_count, self._is_capturable = 0, True
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None  # and its output

    def run(self, function: Callable[[], Tensor], key: Hashable) -> Tensor:
        """Has the effect of one call of `function`, which must be the same for equal `key`s."""
        if key != self._key:
            self._key, self._call_count, self._captured = key, 0, None
        self._call_count += 1
        if self._is_capturable and self._call_count <= 2:
            with self._use_capture_stream():
                return function() if self._call_count == 1 else self._probe_function(function)
        if self._is_capturable and self._captured is None:
            self._capture_function(function)
        if self._captured is None:
            return function()
        graph, output = self._captured
        graph.replay()
        return output.clone()

    @contextlib.contextmanager
    def _use_capture_stream(self) -> Iterator[None]:
        """Switches streams in order. Libraries such as cuBLAS allocate a workspace for each."""
        caller_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(caller_stream)
        try:
            with torch.cuda.stream(self._stream):
                yield
        finally:
            caller_stream.wait_stream(self._stream)

    def _probe_function(self, function: Callable[[], Tensor]) -> Tensor:
        # The mode applies to all threads, so "error" could fail unrelated code.
        with _capture_lock, warnings.catch_warnings(record=True) as caught:
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            warnings.filterwarnings("always", _SYNC_WARNING)
            previous_mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode(previous_mode or "warn")
            try:
                result = function()
            finally:
                torch.cuda.set_sync_debug_mode(previous_mode)
        for warning in caught:
            if not re.match(_SYNC_WARNING, str(warning.message)):
                warnings.warn(warning.message, stacklevel=1)
            elif self._is_capturable:
                self._disable_capture(f"{warning.filename}:{warning.lineno} synchronizes")
        return result

    def _capture_function(self, function: Callable[[], Tensor]) -> None:
        """A capture runs no kernel, so a failure leaves every tensor unchanged."""
        with _capture_lock:
            try:
                self._captured = self._record_graph(function)
            except Exception as error:  # The eager call raises an error that is not the capture's.
                self._disable_capture(f"its capture failed: {error.__context__ or error}")
                # In torch 2.11 the default generator is now unusable until a capture succeeds.
                with contextlib.suppress(RuntimeError):
                    self._record_graph(torch.empty((), device=self._device).zero_)

    def _record_graph(self, function: Callable[[], Tensor]) -> tuple[torch.cuda.CUDAGraph, Tensor]:
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        # "thread_local" lets other threads use the device during the capture.
        capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        try:
            # In torch 2.11, `capture` does not restore the current stream after an error.
            with self._use_capture_stream(), capture:
                output = function()
        except BaseException:
            _failed_graphs.append(graph)
            with contextlib.suppress(RuntimeError):  # Releasing must not hide the first error.
                graph.reset()
            release_capture_pool(self._stream.device_index, pool)
            raise
        return graph, output

    def _disable_capture(self, reason: str) -> None:
        self._is_capturable = False
        logger.warning("training runs without a CUDA graph, and slower, because %s", reason)
