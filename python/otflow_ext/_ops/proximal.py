"""The proximal point of a potential: the x that minimizes ½|x − y|² + Φ(x, t), for each row y.

Each row runs its own L-BFGS from x = y. `search_with_reference` specifies csrc/kernels/proximal.h.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops import reference
from otflow_ext._ops.derivatives import concatenate_points
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.kernel_call import call_kernel
from otflow_ext._ops.types import DerivativeOptions, Inputs

_LBFGS_MEMORY = 3
_MAX_STEP_SCALE = 100
_VALUE_NOISE = {torch.float32: 1e-4, torch.float64: 1e-12}  # relative


class StoppingRule(NamedTuple):
    """A row stops when |gradient / scales| ≤ tolerance · max(√d, |y / scales|)."""

    scales: Tensor  # (d,)
    tolerance: float
    max_iterations: int


class ProximalPoints(NamedTuple):
    offset: Tensor  # (rows, d): x − y
    value: Tensor  # (rows,): the minimum, without the constant term of Φ
    residual: Tensor  # (rows,): the squared ratio of the two sides of the `StoppingRule`


@torch.no_grad()
def solve_proximal(
    inputs: Inputs, options: DerivativeOptions, rule: StoppingRule, fused: bool
) -> ProximalPoints:
    """Find the proximal point of each row of `inputs.x`. The result is not differentiable.

    If Φ + ½|x|² is not convex, the minimum can be a local one. A non-finite row has a NaN value.
    """
    if not fused:
        return search_with_reference(inputs, options, rule)
    points = concatenate_points(inputs)
    return ProximalPoints(**call_kernel(kernels.solve_proximal, inputs, options, points, *rule))


def search_with_reference(
    inputs: Inputs, options: DerivativeOptions, rule: StoppingRule
) -> ProximalPoints:
    """`solve_proximal` in plain torch. A scalar of each row has the shape (rows, 1)."""

    def evaluate_objective(offset: Tensor) -> tuple[Tensor, Tensor]:
        value, gradient = reference.compute_value(inputs._replace(x=inputs.x + offset), options)
        return value[:, None] + _dot(offset, offset) / 2, gradient[:, :-1] + offset

    def compute_residual(gradient: Tensor) -> Tensor:
        return (gradient / rule.scales).square().sum(1, keepdim=True) / max_residual

    squared_norm = (inputs.x / rule.scales).square().sum(1, keepdim=True)
    max_residual = rule.tolerance**2 * squared_norm.clamp(min=len(rule.scales))
    offset = torch.zeros_like(inputs.x)
    value, gradient = evaluate_objective(offset)
    radius, step_scale = _dot(gradient, gradient).sqrt(), torch.full_like(value, 0.5)
    history: list[tuple[Tensor, Tensor, Tensor]] = []
    for _ in range(rule.max_iterations):
        if not (is_active := compute_residual(gradient) > 1).any():
            break
        step = _apply_inverse_hessian(-gradient, history, step_scale)
        length = _dot(step, step).sqrt()
        step, length = step * (radius / length).clamp(max=1), torch.minimum(length, radius)
        trial_value, trial_gradient = evaluate_objective(offset + step)
        change, increase = trial_gradient - gradient, trial_value - value
        curvature, squared_change = _dot(step, change), _dot(change, change)
        # If rounding hides the change of the value, the trapezoid rule estimates it from slopes.
        is_hidden = increase < _VALUE_NOISE[value.dtype] * (1 + value.abs())
        is_descent = 2 * _dot(gradient, step) + curvature < 0
        is_accepted = is_active & ((increase < 0) | (is_hidden & is_descent))
        is_convex = curvature > 1e-6 * length * squared_change.sqrt()
        history = [*history, (step, change, torch.where(is_convex, 1 / curvature, 0))]
        history = history[-_LBFGS_MEMORY:]
        step_scale = torch.where(is_convex, curvature / squared_change, 2 * step_scale)
        step_scale = step_scale.clamp(max=_MAX_STEP_SCALE)
        radius = torch.where(is_accepted, torch.maximum(radius, 4 * length), length / 2)
        offset = torch.where(is_accepted, offset + step, offset)
        value = torch.where(is_accepted, trial_value, value)
        gradient = torch.where(is_accepted, trial_gradient, gradient)
    return ProximalPoints(offset, value[:, 0], compute_residual(gradient)[:, 0])


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1, keepdim=True)


def _apply_inverse_hessian(
    vector: Tensor, history: list[tuple[Tensor, Tensor, Tensor]], step_scale: Tensor
) -> Tensor:
    """The two-loop recursion. `history` has each step, change of gradient and 1 / their product."""
    coefficients = []
    for step, change, inverse_curvature in reversed(history):
        coefficients.append(_dot(step, vector) * inverse_curvature)
        vector = vector - coefficients[-1] * change
    vector = vector * step_scale
    for step, change, inverse_curvature in history:
        vector = vector + (coefficients.pop() - _dot(change, vector) * inverse_curvature) * step
    return vector
