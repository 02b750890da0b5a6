"""A fitted potential φ in balanced coordinates: the map p + ∇φ(p), and its inverse."""

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._ops.backend import should_use_fused
from otflow_ext._ops.derivatives import value_operator
from otflow_ext._ops.proximal import ProximalPoints, StoppingRule, solve_proximal
from otflow_ext._ops.types import DerivativeOptions, Inputs

_OPTIONS = DerivativeOptions(factored=False)
_VALIDATION_RULE = 0.002, 200  # a tolerance in standard deviations, and an iteration limit
_INVERSE_TOLERANCE, _MAX_INVERSE_ITERATIONS = 1e-5, 500
_ROUND_TRIP_RULE, _MAX_ROUND_TRIP_ERROR = (5e-4, 60), 0.1  # in standard deviations
_MAX_SILENT_RESIDUAL = 1e6  # a gradient of 1000 times the tolerance
_GRADIENT_TOLERANCE = 1e-5  # relative


class DualPotential(NamedTuple):
    weights: Sequence[Tensor]  # of a `Potential` with a full quadratic term, evaluated at t = 0
    scales: Tensor  # the standard deviation of each coordinate
    backend: str

    def evaluate(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """Returns φ(p) and ∇φ(p)."""
        fused = should_use_fused(self.backend, p)
        value, gradient = value_operator.apply(self._make_inputs(p), _OPTIONS, fused)
        return value, gradient[:, :-1]

    def minimize(self, q: Tensor, tolerance: float, max_iterations: int) -> ProximalPoints:
        """Minimizes ½|p − q|² + φ(p) for each row of `q`. The minimum is the c-transform."""
        rule = StoppingRule(self.scales, tolerance, max_iterations)
        return solve_proximal(
            self._make_inputs(q), _OPTIONS, rule, should_use_fused(self.backend, q)
        )

    def compute_gain_terms(self, p: Tensor, q: Tensor) -> tuple[Tensor, Tensor]:
        """Returns −φ(p) and the c-transform at `q`, whose means add up to the dual objective."""
        values, minima = self.evaluate(p)[0], self.minimize(q, *_VALIDATION_RULE).value
        # A constant in φ cancels in the sum, but would add to the variance of pooled terms.
        constant = torch.cat([values, minima]).median()
        return constant - values, minima - constant

    def compute_offset(self, rows: Tensor, is_inverse: bool) -> Tensor:
        """Returns the displacement of `rows` under p + ∇φ(p), or under its inverse.

        It is differentiable in `rows`; that of the inverse, only once.
        """
        return _InverseOffset.apply(rows, self) if is_inverse else self.evaluate(rows)[1]

    def estimate_offset(self, rows: Tensor, is_inverse: bool) -> Tensor:
        """`compute_offset` for validation, with its tolerance and without a warning."""
        return (
            self.minimize(rows, *_VALIDATION_RULE).offset if is_inverse else self.evaluate(rows)[1]
        )

    @torch.no_grad()
    def compute_round_trip_errors(self, p: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the inverse of each row's image minus the row, and whether that is large."""
        gradient = self.evaluate(p)[1]
        errors = gradient + self.minimize(p + gradient, *_ROUND_TRIP_RULE).offset
        return errors, (errors / self.scales).abs().amax(1) > _MAX_ROUND_TRIP_ERROR

    def _make_inputs(self, p: Tensor) -> Inputs:
        return Inputs(p, None, p.new_zeros(len(p)), self.weights)


class _InverseOffset(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, potential: DualPotential) -> Tensor:
        result = potential.minimize(q, _INVERSE_TOLERANCE, _MAX_INVERSE_ITERATIONS)
        if failure_count := int((result.residual > _MAX_SILENT_RESIDUAL).sum()):
            warnings.warn(
                f"the inverse map has not converged in {failure_count} of {len(q)} rows after "
                f"{_MAX_INVERSE_ITERATIONS} iterations; they may be far from the fitted rows",
                ConvergenceWarning,
                stacklevel=2,
            )
        offset = torch.where(result.value.isfinite()[:, None], result.offset, torch.nan)
        ctx.potential, ctx.points = potential, q.detach() + offset
        return offset

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        """By the implicit function theorem, dp = (I + ∇²φ(p))⁻¹ dq."""
        return _solve_hessian_system(ctx.potential, ctx.points, cotangent) - cotangent, None


def _solve_hessian_system(potential: DualPotential, p: Tensor, right_side: Tensor) -> Tensor:
    """Solves (I + ∇²φ(p)) v = `right_side` for each row, by conjugate gradients."""
    with torch.enable_grad():
        p = p.detach().requires_grad_()
        _, gradient = potential.evaluate(p)
    # The normalization keeps squares within the range of float32.
    norm = right_side.abs().amax(1, keepdim=True).clamp(min=torch.finfo(p.dtype).tiny)
    solution, residual = torch.zeros_like(right_side), right_side / norm
    direction, squared_norm = residual, residual.square().sum(1, keepdim=True)
    for _ in range(4 * p.shape[1] + 10):
        if not (is_active := squared_norm > _GRADIENT_TOLERANCE**2).any():
            break
        product = direction + torch.autograd.grad(gradient, p, direction, retain_graph=True)[0]
        step = torch.where(is_active, squared_norm / (direction * product).sum(1, keepdim=True), 0)
        solution, residual = solution + step * direction, residual - step * product
        previous_norm, squared_norm = squared_norm, residual.square().sum(1, keepdim=True)
        direction = residual + torch.where(is_active, squared_norm / previous_norm, 0) * direction
    return solution * norm
