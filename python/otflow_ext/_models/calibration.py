"""Finds the fixed step count that meets a flow's tolerance on given rows."""

import copy
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from otflow_ext._ops.reference import apply_mask
from otflow_ext._utils.bisection import find_smallest_accepted
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.validation import MAX_STEPS

if TYPE_CHECKING:
    from otflow_ext._models.flow import OTFlow


@torch.no_grad()
def find_fixed_steps(flow: "OTFlow", x: Tensor, context: Tensor | None, is_sampling: bool) -> int:
    """Implement `OTFlow.calibrate_steps` for a flow without an encoder."""
    accurate_flow = copy.copy(flow)  # shares the potential
    accurate_flow.tolerance = flow.tolerance / 10
    accurate_flow.max_steps = min(2 * flow.max_steps, MAX_STEPS)
    solve: Callable[..., Tensor]
    if is_sampling:
        start, _ = accurate_flow._solve(x, context, None, to_noise=True)
        solve, tolerance = accurate_flow.generate, flow.tolerance / 10
    else:
        start, solve, tolerance = x, accurate_flow.log_prob, flow.tolerance
    expected = solve(start, context)
    if not expected.numel() or not expected.isfinite().all():
        raise InputValueError("calibration needs at least one row, and a finite result for each")

    mask = flow.potential.get_mask(context)

    def compute_magnitude(values: Tensor) -> Tensor:
        return apply_mask(values, mask).norm(dim=-1) if is_sampling else values.abs()

    rounding_error = 16 * torch.finfo(expected.dtype).eps * compute_magnitude(expected)
    # A tenth of the tolerance is reserved for the error of `expected`.
    allowed_error = 0.9 * rounding_error.clamp(min=tolerance)

    def is_accurate(steps: int) -> bool:
        error = compute_magnitude(solve(start, context, steps) - expected)
        return bool((error <= allowed_error).all())

    rejected_steps, steps = 0, 1
    while not is_accurate(steps):
        if steps == flow.max_steps:
            raise InputValueError(
                f"the error on these rows exceeds tolerance={flow.tolerance} at max_steps={steps}"
            )
        rejected_steps, steps = steps, min(2 * steps, flow.max_steps)
    return find_smallest_accepted(is_accurate, rejected_steps, steps)
