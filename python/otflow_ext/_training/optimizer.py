"""Training modes, parameter updates and weight averaging."""

import contextlib
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer

from otflow_ext._training.soap import Soap
from otflow_ext._utils.torch_compat import lerp_tensors, scale_tensors


@contextlib.contextmanager
def enable_training_modes(device: torch.device) -> Iterator[None]:
    """Overrides the caller's `inference_mode`, `no_grad` and autocast on `device`."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def get_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for parameter in parameters if (gradient := parameter.grad) is not None]


def compute_gradient_norm(gradients: list[Tensor]) -> Tensor:
    """Returns the joint 2-norm, with less overhead than `torch.nn.utils.get_total_norm`."""
    return torch.linalg.vector_norm(torch.cat([tensor.flatten() for tensor in gradients]))


def clip_gradients(gradients: list[Tensor], norm: float, max_norm: float) -> None:
    """Scales `gradients`, whose joint norm is `norm`, in place to at most `max_norm`."""
    if norm > max_norm:
        scale_tensors(gradients, max_norm / norm)


def clip_or_zero_gradients(
    gradients: list[Tensor], norm: Tensor, max_norm: Tensor | float, is_valid: Tensor
) -> None:
    """`clip_gradients` without a read on the host. Unless `is_valid`, it zeros `gradients`."""
    scale, is_invalid = torch.where(norm > max_norm, max_norm / norm, 1), ~is_valid
    for gradient in gradients:
        gradient.mul_(scale).masked_fill_(is_invalid, 0)


def step_optimizer(
    optimizer: Optimizer | Soap,
    loss: Tensor,
    learning_rate: float,
    max_gradient_norm: float = math.inf,
) -> bool:
    """Backpropagates `loss`, clips the gradient to `max_gradient_norm`, and updates the weights.

    Returns False if the gradient is not finite. The weights and the state of `optimizer` are then
    unchanged.
    """
    optimizer.zero_grad()
    loss.backward()
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    gradients = get_gradients(parameters)
    if not math.isfinite(norm := float(compute_gradient_norm(gradients))):
        return False
    clip_gradients(gradients, norm, max_gradient_norm)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate
    optimizer.step()
    return True


def apply_gradients_on_device(
    optimizer: Soap,
    learning_rate: Tensor | float,
    bias_correction: Tensor | float,
    max_gradient_norm: float,
) -> Tensor:
    """`step_optimizer` after the backward pass and before `finish_step`, without a host read.

    A non-finite gradient changes no weight, and enters the optimizer's averages as zero.
    """
    gradients = get_gradients(p for group in optimizer.param_groups for p in group["params"])
    norm = compute_gradient_norm(gradients)
    is_finite = norm.isfinite()
    clip_or_zero_gradients(gradients, norm, max_gradient_norm, is_finite)
    for group in optimizer.param_groups:
        group["lr"] = learning_rate * is_finite
    optimizer.update_parameters(bias_correction)
    return is_finite


def compute_ema_weight(iteration: int) -> float:
    """Gives a window of about a fifteenth of `iteration`, which is 1 for the first update."""
    return min(1, 15 / (iteration + 9))


@torch.no_grad()
def update_ema(ema_parameters: list[Tensor], parameters: list[Tensor], iteration: int) -> None:
    """Moves the moving averages `ema_parameters` towards `parameters`, in place."""
    lerp_tensors(ema_parameters, parameters, compute_ema_weight(iteration))


@torch.no_grad()
def update_ema_on_device(
    ema_parameters: list[Tensor], parameters: list[Tensor], weight: Tensor
) -> None:
    """`update_ema`, with the result of `compute_ema_weight` in a tensor."""
    weights = {dtype: weight.to(dtype) for dtype in {tensor.dtype for tensor in parameters}}
    for average, parameter in zip(ema_parameters, parameters, strict=True):
        average.lerp_(parameter, weights[parameter.dtype])
