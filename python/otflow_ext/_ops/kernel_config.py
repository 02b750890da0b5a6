"""Tells a function of the extension where to run."""

import functools
from typing import Any

import torch
from torch import Tensor

from otflow_ext._ops import extension
from otflow_ext._ops.fork_safety import has_stale_pool
from otflow_ext._ops.quadrature import get_rule_tensor
from otflow_ext._ops.types import KernelConfig


def _compute_qr(input_layer: Tensor, features: int) -> Any:
    """Return Eᵀ = QR for E = `input_layer[:, :features]`, or None where that would be slow.

    The Laplacian depends on E only through EEᵀ = RᵀR, and R has at most m rows, whose leading zeros
    the kernels skip. On CUDA the factorization's latency would exceed the time that it saves.
    """
    if not input_layer.is_cpu or has_stale_pool():
        return None
    return torch.linalg.qr(input_layer.detach()[:, :features].T)


@functools.lru_cache(maxsize=256)
def get_config(
    target_name: str, thread_count: int, device_index: int = 0, stream: int = 0
) -> KernelConfig:
    """Return the config of a call on the build `target_name`."""
    device = (
        torch.device("cuda", device_index)
        if target_name.startswith("cuda")
        else torch.device("cpu")
    )
    # A cache whose keys have no `torch.device` is faster than that of `get_rule_tensor`.
    get_rule = functools.cache(functools.partial(get_rule_tensor, device=device))
    target = extension.TARGETS[target_name]
    return KernelConfig(target, thread_count, device_index, stream, get_rule, _compute_qr)
