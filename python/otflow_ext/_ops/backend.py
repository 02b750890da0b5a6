"""Chooses between the fused kernels and the reference, and among the CUDA builds."""

import os
import re
import threading
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops import extension
from otflow_ext._ops.cuda_self_test import run_self_test
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.fork_safety import get_thread_count
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.torch_compat import constant_while_compiling

BACKENDS = ("auto", "fused", "reference")

# CUDA's errors for a build that does not match the device or its driver.
_BUILD_MISMATCH = re.compile("no kernel image|unsupported toolchain|driver version is insufficient")
_TEMPORARY_ERROR = re.compile("out of memory|busy or unavailable")


class CudaStatus(NamedTuple):
    """The result of the self-test on one device."""

    target_name: str | None  # the fastest build that passed
    failure: str | None = None  # why a faster build that suits the device is not used


_cuda_statuses: dict[int, CudaStatus] = {}
_BACKEND_NAMES = {"cuda_mma": "tensor-core kernels", "cuda": "scalar kernels", None: "plain torch"}
_self_test_lock = threading.Lock()


def check_backend(backend: str) -> None:
    """Raise an `InputError` unless `backend` is one of `BACKENDS`."""
    if backend not in BACKENDS:
        raise InputValueError(f"backend must be one of {BACKENDS}; got {backend!r}")


def should_use_fused(backend: str, like: Tensor) -> bool:
    """Return whether `backend` selects the kernels on the device of `like`."""
    if backend == "auto":
        return like.is_cpu or (like.is_cuda and is_cuda_backend_usable(like.device.index))
    check_backend(backend)
    return backend == "fused"


@constant_while_compiling
def is_cuda_backend_usable(device_index: int) -> bool:
    """Return whether any kernels work on CUDA device `device_index`."""
    return _get_status_and_warn(device_index).target_name is not None


def get_cuda_target_name(device_index: int) -> str:
    """Return the build that a fused call uses on CUDA device `device_index`."""
    return _get_status_and_warn(device_index).target_name or "cuda"


def _get_status_and_warn(device_index: int) -> CudaStatus:
    if device_index in _cuda_statuses:
        return _cuda_statuses[device_index]
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise InputValueError(
            f"the first call on cuda:{device_index} runs a self-test, which a CUDA graph cannot "
            "capture; make a warm-up call before the capture"
        )
    status = get_cuda_status(device_index)
    if status.failure:
        message = (
            f"otflow_ext uses the slower {_BACKEND_NAMES[status.target_name]} on "
            f"cuda:{device_index} by default because {status.failure}"
        )
        warnings.warn(message, RuntimeWarning, stacklevel=2)
    return status


def get_cuda_status(device_index: int) -> CudaStatus:
    """Return which kernels CUDA device `device_index` uses.

    The first call runs the self-test. After an error that may be temporary, such as running out
    of memory, the next call runs it again.
    """
    with _self_test_lock:
        if device_index not in _cuda_statuses:
            try:
                _cuda_statuses[device_index] = _test_device(torch.device("cuda", device_index))
            except (RuntimeError, MemoryError) as error:
                failure = f"the kernels' self-test failed to run, and will be retried: {error}"
                return CudaStatus(None, failure)
        return _cuda_statuses[device_index]


def _test_device(device: torch.device) -> CudaStatus:
    def find_failure(target_name: str) -> str | None:
        try:
            failure = run_self_test(device, target_name)
        except RuntimeError as error:
            # Once the scalar kernels have passed, only a temporary error is worth a retry.
            is_permanent = target_name == "cuda_mma" or _BUILD_MISMATCH.search(str(error))
            if not is_permanent or _TEMPORARY_ERROR.search(str(error)):
                raise
            failure = f"failed to run: {error}"
        return failure and f"the {_BACKEND_NAMES[target_name]} {failure}"

    if "cuda" not in extension.TARGETS:
        return CudaStatus(None, "the package was built without nvcc")
    # The tensor-core build needs the scalar kernels too, for float64 and for large networks.
    if failure := find_failure("cuda"):
        return CudaStatus(None, failure)
    if "cuda_mma" not in extension.TARGETS or torch.cuda.get_device_capability(device) < (8, 0):
        return CudaStatus("cuda")
    failure = find_failure("cuda_mma")
    return CudaStatus("cuda" if failure else "cuda_mma", failure)


def describe_backends() -> str:
    """Return a report of the builds of the kernels, and of the backend that each device gets."""
    reason = "the fastest that this processor runs"
    if os.environ.get("OTFLOW_CPU_TARGET"):
        reason = "chosen by OTFLOW_CPU_TARGET"
    threads = f"{get_thread_count()} threads" if kernels.HAS_OPENMP else "1 thread (no OpenMP)"
    builds = [
        f"cuda ({kernels.CUDA_ARCHITECTURES})" if t == "cuda" else t for t in extension.TARGETS
    ]
    lines = [
        f"torch: {torch.__version__}",
        f"built: {', '.join(builds)}",
        f"cpu: fused {extension.get_cpu_target_name()} kernels, {reason}; {threads}",
    ]
    if not torch.cuda.is_available():
        reason = "it finds no driver or device" if torch.version.cuda else "it is a CPU-only build"
        lines.append(f"cuda: torch cannot use it, because {reason}")
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        target_name, failure = get_cuda_status(index)
        outcome = f"because {failure}" if failure else "which passed the self-test"
        device_name = torch.cuda.get_device_name(index)
        lines.append(f"cuda:{index} ({device_name}): {_BACKEND_NAMES[target_name]}, {outcome}")
    lines.append("other devices: plain torch")
    return "\n".join(lines)
