"""Integrates the flow of a `Potential` plus a `TimeQuadratic`.

The path kernels take constant weights. Here each RK4 stage is one call of the derivative kernel,
with the `TimeQuadratic` at that time added to the potential's quadratic and linear weights.
"""

import math
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from otflow_ext._models.potential import Potential
from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._ops.backend import should_use_fused
from otflow_ext._ops.derivatives import derivative_operator
from otflow_ext._ops.reference import RK4_OFFSETS, RK4_WEIGHTS
from otflow_ext._ops.types import DerivativeOptions, Inputs, Solution
from otflow_ext._utils.torch_compat import multiply_matrices
from otflow_ext.mfg._time_quadratic import TimeQuadratic

_INITIAL_STEPS = 4


def solve_time_varying_path(
    potential: Potential,
    time_quadratic: TimeQuadratic,
    y: Tensor,
    steps: int,
    tau0: float,
    tau1: float,
    backend: str,
    return_stages: bool,
) -> Solution:
    """Return `z` and `logdet` for the rows `y`, and with `return_stages` the fields of the stages.

    They are as in `solve_fixed_step` with `trace="rk4"`. The result has no `hjb`.
    """
    quadratic, linear, *other_weights = potential.prepare_inputs(y, None)[0].weights
    fused, options = should_use_fused(backend, y), DerivativeOptions(potential.factored)
    matrices = pad(time_quadratic.get_symmetric_matrices(), (0, 1, 0, 1)).flatten(1)
    node_times = torch.linspace(tau0, tau1, 2 * steps + 1, dtype=y.dtype, device=y.device)
    basis = time_quadratic.evaluate_basis(node_times)
    linears = linear + multiply_matrices(basis, pad(time_quadratic.vectors, (0, 1)))

    dt, logdet, weights_node = (tau1 - tau0) / steps, torch.zeros_like(y[:, 0]), -1
    stages: list[tuple[Tensor, Tensor, Tensor, Tensor]] = []
    for step in range(steps):
        start = slope = y
        for offset, weight in zip(RK4_OFFSETS, RK4_WEIGHTS, strict=True):
            if (node := 2 * step + round(2 * offset)) != weights_node:
                matrix = quadratic + multiply_matrices(basis[node], matrices).view_as(quadratic)
                weights, weights_node = [matrix, linears[node, None], *other_weights], node
            position = start.add(slope, alpha=-offset * dt) if offset else start
            inputs = Inputs(position, None, node_times[node].expand(len(y)), weights)
            gradient, laplacian, _ = derivative_operator.apply(inputs, options, fused)
            slope = gradient[:, :-1]
            y, logdet = y.add(slope, alpha=-weight * dt), logdet.add(laplacian, alpha=-weight * dt)
            if return_stages:
                stages.append((position, gradient, laplacian, node_times[node]))
    if not return_stages:
        return Solution(y, logdet)

    positions, gradients, laplacians, times = (
        torch.stack(column, min(1, column[0].ndim)) for column in zip(*stages, strict=True)
    )
    rates = time_quadratic(positions, times, differentiate=True)
    gradients = gradients + pad(rates[..., None], (potential.features, 0))
    positions = torch.cat([positions, y[:, None]], 1)
    return Solution(y, logdet, positions=positions, gradients=gradients, laplacians=laplacians)


def solve_with_step_doubling(
    solve: Callable[[Tensor, int], Any], y: Tensor, tolerance: float, max_steps: int
) -> tuple[Tensor, Tensor]:
    """Return `z` and `logdet` of `solve(rows, steps)`, with the steps of each row doubled in turn.

    A row ends when its `logdet` changes by at most `tolerance`, and its `z` by a tenth of that. It
    is NaN if it is not finite, or if that takes over `max_steps`.
    """
    rows = y.reshape(-1, y.shape[-1])
    z, logdet = math.nan + rows, math.nan + rows[:, 0]
    pending, steps = rows.isfinite().all(1).nonzero()[:, 0], _INITIAL_STEPS
    previous = torch.cat([z, logdet[:, None]], 1).detach()[pending]
    while len(pending) and steps <= max_steps:
        with torch.no_grad():
            path = solve(rows[pending], steps)
        current = torch.cat([10 * path.z, path.logdet[:, None]], 1)
        rounding_error = 64 * torch.finfo(y.dtype).eps * current.abs()
        is_converged = ((current - previous).abs() - rounding_error <= tolerance).all(1)
        if len(index := pending[is_converged]):
            end, change = path.z[is_converged], path.logdet[is_converged]
            if torch.is_grad_enabled() and y.requires_grad:  # Keep only the accepted solve's graph.
                end, change, *_ = solve(rows[index], steps)
            z, logdet = z.index_put((index,), end), logdet.index_put((index,), change)
        pending, previous, steps = pending[~is_converged], current[~is_converged], 2 * steps
    if len(pending):
        message = f"{len(pending)} rows did not converge within {max_steps} steps, and are NaN"
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return z.reshape(y.shape), logdet.reshape(y.shape[:-1])
