"""Validation of a `device` argument, and how the host interacts with a device."""

import torch

from otflow_ext._utils.errors import InputValueError

_SYNCHRONOUS_DEVICE_TYPES = ("cpu",)


def is_asynchronous(device: torch.device) -> bool:
    """Whether operations on `device` are queued, so that reading a result stalls the device."""
    return device.type not in _SYNCHRONOUS_DEVICE_TYPES


def parse_device(device: str | torch.device) -> torch.device:
    """Returns `device` as a `torch.device`. Raises unless it is the CPU or an available GPU."""
    if str(device).partition(":")[0] not in ("cpu", "cuda"):
        raise InputValueError(f"device must be cpu or cuda; got {device!r}")
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise InputValueError(f"device must have an integer index; got {device!r}") from error
    if parsed.type == "cuda" and (parsed.index or 0) >= torch.cuda.device_count():
        raise InputValueError(
            f"device is {device}, but torch finds {torch.cuda.device_count()} GPUs"
        )
    return parsed


def resolve_device(device: str | torch.device) -> torch.device:
    """Like `parse_device`, but equal to the `device` of a tensor there: a GPU has an index."""
    return torch.empty(0, device=parse_device(device)).device
