"""Data-parallel training. Each process holds all the rows and computes one shard of every batch,
so the gradients equal those of a single process, up to rounding."""

import atexit
import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import cast

import torch
from torch import Tensor, nn
from torch import distributed as dist

from otflow_ext._utils.errors import InputValueError


def is_main_process() -> bool:
    """Whether this process is rank 0, which writes files and prints."""
    if _has_process_group():
        return dist.get_rank() == 0
    return not _is_torchrun_worker() or os.environ["RANK"] == "0"


class DistributedContext:
    """Collective operations on the default process group, or on this process alone."""

    def __init__(self, device: torch.device, use_process_group: bool) -> None:
        self.device = device
        self.rank = dist.get_rank() if use_process_group else 0
        self.world_size = dist.get_world_size() if use_process_group else 1

    def get_shard(self, rows: Tensor) -> Tensor:
        """Returns a view of the `rows` that this rank computes."""
        return rows[self.rank :: self.world_size]

    def all_reduce_sum(self, values: Tensor) -> Tensor:
        """Returns the sum of `values` over the ranks, on the CPU. It may overwrite `values`."""
        if self.world_size > 1:
            values = values.to(self.device)
            self.all_reduce_in_place(values)
        return values.cpu()

    def all_reduce_in_place(self, values: Tensor) -> None:
        """Sums `values`, which is on `device`, over the ranks. NCCL does not block the host."""
        if self.world_size > 1:
            dist.all_reduce(values)

    def broadcast_elapsed_time(self, seconds: float) -> float:
        """Returns rank 0's `seconds`, so that a time limit ends all ranks at one iteration."""
        contribution = torch.tensor(0.0 if self.rank else seconds, dtype=torch.float64)
        return float(self.all_reduce_sum(contribution))

    def all_gather[T](self, value: T) -> list[T]:
        """Returns each rank's `value`. Pickling keeps a tensor's device, so use CPU tensors."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_result[T](self, function: Callable[[], T]) -> T:
        """Calls `function` on rank 0. Every rank returns its result, or raises its input error."""
        try:
            outcome: object = None if self.rank else function()
        except (OSError, ValueError) as error:
            outcome = error
        outcomes = self.all_gather(outcome)
        # Rank 0 keeps the original object, because pickling drops an error's traceback.
        outcome = outcomes[0] if self.rank else outcome
        if isinstance(outcome, Exception):
            raise outcome
        return cast(T, outcome)

    def wrap_module(self, module: nn.Module) -> nn.Module:
        """Returns `module`, in `DistributedDataParallel` if there are several ranks."""
        if self.world_size == 1:
            return module
        wrapper = nn.parallel.DistributedDataParallel(module)
        # The buffers are constant. The constructor's keyword differs between torch 2.11 and 2.16.
        wrapper.broadcast_buffers = False
        return wrapper


@contextlib.contextmanager
def open_distributed_context(
    device: torch.device, distributed: bool
) -> Iterator[DistributedContext]:
    """Selects this rank's `device` and, if `distributed`, uses the default process group.

    Under `torchrun`, it initializes that group if the caller has not.
    """
    is_worker = _is_torchrun_worker()
    with contextlib.ExitStack() as stack:
        if device.type == "cuda":
            if device.index is None:
                index = os.environ["LOCAL_RANK"] if is_worker else torch.cuda.current_device()
                device = torch.device("cuda", int(index))
            stack.enter_context(torch.cuda.device(device))
        if distributed and is_worker and not dist.is_initialized():
            _init_process_group(device)
        context = DistributedContext(device, distributed and _has_process_group())
        if context.world_size > 1:
            _check_group_supports_device(device)
        yield context


def _is_torchrun_worker() -> bool:
    return dist.is_available() and dist.is_torchelastic_launched()


def _has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def _init_process_group(device: torch.device) -> None:
    # If torch imports this module later, its default arguments keep a reference to the group.
    # Gloo's threads then outlive the interpreter, and can abort the process at exit.
    importlib.import_module("torch.distributed.nn")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    # One launch cannot initialize the group twice, so it is kept for later training runs.
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _check_group_supports_device(device: torch.device) -> None:
    backends = dist.get_backend_config()  # such as "cpu:gloo,cuda:nccl"
    device_types = [entry.partition(":")[0] for entry in backends.split(",")]
    if device.type not in device_types:
        raise InputValueError(
            f"training would run on {device.type}, but the default process group has only the "
            f"backend {backends!r}; pass device={device_types[0]!r}, or distributed=False to train "
            "in each process alone, or create the group with backend='cpu:gloo,cuda:nccl'"
        )
