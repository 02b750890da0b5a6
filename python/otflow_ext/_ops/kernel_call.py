"""Runs a function of the extension on the device of its inputs."""

from collections.abc import Callable
from typing import Any

import torch

from otflow_ext._ops import extension
from otflow_ext._ops.backend import get_cuda_target_name
from otflow_ext._ops.fork_safety import get_thread_count
from otflow_ext._ops.kernel_config import get_config
from otflow_ext._ops.types import AdjointResult, Inputs
from otflow_ext._ops.weight_layout import INPUT_LAYER_INDEX
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.torch_compat import multiply_matrices


def call_kernel[Result](kernel: Callable[..., Result], inputs: Inputs, *arguments: Any) -> Result:
    """Return `kernel(config, inputs, *arguments)`, with the config for the device of `inputs`."""
    x = inputs.x
    if x.is_cpu:
        config = get_config(extension.get_cpu_target_name(), get_thread_count())
        return kernel(config, inputs, *arguments)
    if not x.is_cuda or "cuda" not in extension.TARGETS:
        raise InputValueError(f"no fused kernels were built for {x.device}; use backend='auto'")
    with torch.cuda.device(x.device):
        stream = torch.cuda.current_stream().cuda_stream
        config = get_config(get_cuda_target_name(x.device.index), 1, x.device.index, stream)
        return kernel(config, inputs, *arguments)


def call_adjoint_kernel(
    kernel: Callable[..., dict[str, Any]], inputs: Inputs, *arguments: Any
) -> AdjointResult:
    """Call an adjoint `kernel`, and add the gradient of the QR factor to the input layer's."""
    result = AdjointResult(**call_kernel(kernel, inputs, *arguments))
    if result.qr_basis is not None and result.qr_factor_gradient is not None:
        # R = QᵀEᵀ. Q can be held constant, because rotating it leaves the Laplacian unchanged.
        gradient = multiply_matrices(result.qr_factor_gradient.T, result.qr_basis.T)
        result.weight_gradients[INPUT_LAYER_INDEX][:, : gradient.shape[1]] += gradient
    return result
