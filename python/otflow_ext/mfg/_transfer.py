"""Copies distributions and problems to another device."""

import copy
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution, Transform
from torch.distributions.constraints import Constraint

from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.torch_compat import disable_validation
from otflow_ext.mfg._costs import Cost
from otflow_ext.mfg._problem import Problem


def copy_to_device(value: Any, device: torch.device) -> Any:
    """Return `value` with its tensors and modules on `device`. `value` is not modified.

    Distributions in the result do not validate their arguments, which would synchronize with a
    GPU; `compute_log_density` handles points outside their support.
    """
    copies: dict[int, Any] = {}  # by id; a transform and its inverse refer to each other

    def copy_value(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.detach().to(device)
        if isinstance(value, nn.Module):
            tensors = itertools.chain(value.parameters(), value.buffers())
            is_on_device = all(tensor.device == device for tensor in tensors)
            return value if is_on_device else copy.deepcopy(value).to(device)
        if type(value) in (list, tuple):
            return type(value)(map(copy_value, value))
        if isinstance(value, weakref.ref):  # In torch 2.11, a transform's cached inverse.
            return None
        # Constraints without attributes are singletons, which are compared by identity.
        if not isinstance(value, Cost | Distribution | Transform | Constraint) or not vars(value):
            return value
        if id(value) not in copies:
            # `copy.copy` would drop the transform that an inverse transform wraps.
            copies[id(value)] = result = object.__new__(type(value))
            vars(result).update({key: copy_value(item) for key, item in vars(value).items()})
            if isinstance(result, Distribution):
                disable_validation(result)
        return copies[id(value)]

    return copy_value(value)


def copy_problem(problem: Problem, device: torch.device) -> Problem:
    """Return `problem` on `device`, which must have an index if it is a GPU."""
    initial, costs = copy_to_device((problem.initial, problem.costs), device)
    try:
        result = Problem(initial, costs, problem.transport_weight, diffusion=problem.diffusion)
    except (RuntimeError, InputValueError) as error:
        raise InputValueError(
            f"the problem does not run on device={device}; create the tensors that its functions "
            f"and distributions use on that device: {error}"
        ) from error
    if result.device != device:
        raise InputValueError(f"device is {device}, but initial samples on {result.device}")
    return result
