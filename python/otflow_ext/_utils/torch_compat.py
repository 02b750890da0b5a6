"""Queries and controls for torch's modes. No other module uses torch's private names."""

import contextlib
import importlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad

TORCH_EXTENSION = torch._C
disable_functorch = torch._C._DisableFuncTorch
has_storage = torch._C._has_storage
is_functorch_active = torch._C._are_functorch_transforms_active

# Elementwise operations on lists of tensors. The first three modify their first argument.
add_to_tensors = torch._foreach_add_
lerp_tensors = torch._foreach_lerp_
scale_tensors = torch._foreach_mul_
divide_tensors = torch._foreach_div
multiply_tensors = torch._foreach_mul
sqrt_tensors = torch._foreach_sqrt

_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_PLAIN_TENSOR_TYPES = (Tensor, nn.Parameter)


def constant_while_compiling[Function: Callable[..., Any]](function: Function) -> Function:
    """Apply `torch.compiler.assume_constant_result`, without its one-second import of dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def import_compiler() -> None:
    """Import dynamo, which the first optimizer step would otherwise spend a second on."""
    importlib.import_module("torch._dynamo")


@constant_while_compiling
def _is_exporting_onnx() -> bool:
    # Dynamo replaces a traced call of this function with False.
    return torch.onnx.is_in_onnx_export()


def needs_reference() -> bool:
    """Return whether `torch.func`, forward mode, `torch.jit.trace` or ONNX export is active."""
    if is_functorch_active() or forward_ad._current_level >= 0:
        return True
    return _is_exporting_onnx() if torch.compiler.is_compiling() else torch._C._is_tracing()


def is_traced(x: Tensor) -> bool:
    """Return whether a compiler, a dispatch mode or the type of `x` must observe each operator."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        or type(x) not in _PLAIN_TENSOR_TYPES
    )


def is_capturing_graph() -> bool:
    """Return whether a tracer is recording a graph, which must not depend on tensor values."""
    return (
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_capturing_stream(like: Tensor) -> bool:
    """Return whether a CUDA graph is recording the operations on `like`."""
    return like.is_cuda and torch.cuda.is_current_stream_capturing()


def can_read_values(x: Tensor) -> bool:
    """Return whether Python may branch on the values of `x`."""
    return not (is_traced(x) or needs_reference() or is_capturing_stream(x))


def release_capture_pool(device_index: int, pool: tuple[int, int]) -> None:
    """Stop allocating from the `pool` of a failed CUDA graph capture, if torch has not."""
    with contextlib.suppress(RuntimeError):  # The first call raises if the pool is not in use.
        torch._C._cuda_endAllocateToPool(device_index, pool)
        torch._C._cuda_releasePool(device_index, pool)


def disable_validation(distribution: torch.distributions.Distribution) -> None:
    """Give `distribution` the behavior of `validate_args=False`."""
    distribution._validate_args = False


def requires_gradient(tensors: Iterable[Tensor | None]) -> bool:
    """Return whether autograd would record an operation on `tensors`."""
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def call_outside_modes[Result](function: Callable[[], Result]) -> Result:
    """Call `function` on a new thread, outside no_grad, autocast, tracing and CUDA graph pools."""
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def disable_autocast(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Suspend autocast on the device of `like`; half precision shifts log-densities by 0.1 nats."""
    device_type = like.device.type
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.autocast(device_type, enabled=False)
    return contextlib.nullcontext()


@constant_while_compiling
def _allows_reduced_precision(device_type: str) -> bool:
    # `fp32_precision` reflects the legacy flags too, and is the only getter that never raises when
    # a program has set both kinds.
    backends: Any = torch.backends
    backend = {"cpu": backends.mkldnn, "cuda": backends.cuda}.get(device_type)
    return (
        backend is not None
        and backend.matmul.fp32_precision not in ("none", "ieee")
        and not torch.onnx.is_in_onnx_export()
    )


def get_matmul_dtype(like: Tensor) -> torch.dtype:
    """Return the dtype of `like`, or float64 if torch may round its products to TF32 or bfloat16.

    Clearing torch's flags instead would affect other threads, and not the backward pass.
    """
    if like.dtype == torch.float32 and _allows_reduced_precision(like.device.type):
        return torch.float64
    return like.dtype


def multiply_matrices(left: Tensor, right: Tensor) -> Tensor:
    """Return `left @ right` in at least the operands' precision, whatever torch's flags allow."""
    dtype = get_matmul_dtype(left)
    return (left.to(dtype) @ right.to(dtype)).to(left.dtype)


def get_submodules(module: nn.Module) -> dict[str, Any]:
    """Return the children of `module` by name, without the 0.5 µs of `nn.Module.__getattr__`."""
    return module._modules


def get_own_buffers(module: nn.Module) -> Iterable[Any]:
    """Return `module.buffers(recurse=False)`, whose traversal is a tenth of a one-row call."""
    return module._buffers.values()


def get_parameter(module: nn.Module, name: str) -> Tensor:
    """Return the value that the attribute `name` would have in a call of `module`."""
    parameter = module._parameters.get(name)
    if parameter is not None:
        return parameter
    # Pruning and the older weight normalizations recompute a weight in a forward pre-hook.
    for hook in module._forward_pre_hooks.values():
        hook(module, ())
    return getattr(module, name)


def record_metadata(state_dict: Any, prefix: str, **fields: Any) -> None:
    """Add `fields` to the metadata that `_load_from_state_dict` receives, without adding keys."""
    if hasattr(state_dict, "_metadata"):
        state_dict._metadata.setdefault(prefix[:-1], {}).update(fields)
