"""Sinkhorn's iteration along a chain of time slices, at one temperature ε (`epsilon`).

Agents diffuse between the slices, which makes the discrete problem strictly convex. Slice k costs
γₖ∫ρₖ log ρₖ + ∫Vₖρₖ and has ρₖ = exp(pₖ + uₖ + qₖ): p is the forward message, q is the backward
message, and u is the dual variable. Densities in this module are the masses of cells.

The last slice may also cost ½κ∫ρ². With ε = 2 · transport_weight · ν, the chain's own diffusion is
exactly that of the game.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from otflow_ext.mfg._errors import SolverError
from otflow_ext.mfg._grid.blur import LogBlur

_OVER_RELAXATION = 1.6
_SWEEPS_PER_CHECK = 5
_MAX_SWEEPS = 5000
_NEWTON_ITERATIONS = 6


class _PlaneBlur:
    """A `LogBlur` along each of the two `axes`."""

    def __init__(self, axes: list[Tensor], variance: float) -> None:
        self.blur_x, self.blur_y = (LogBlur(axis, variance) for axis in axes)

    def __call__(self, f: Tensor) -> Tensor:
        return self.blur_y(self.blur_x(f.T).T)


class SinkhornChain:
    """Slices 0 to N. `gammas` (γ) has shape (N + 1,), and `fields` (V) has (N + 1, nx, ny).

    `game_epsilon` is the part of ε that is the game's diffusion, and `kappa` is κ.
    """

    def __init__(
        self,
        axes: list[Tensor],
        log_initial: Tensor,
        gammas: Tensor,
        fields: Tensor,
        transport_weight: float,
        epsilon: float,
        game_epsilon: float,
        kappa: float,
    ) -> None:
        self.log_initial, self.fields, self.epsilon = log_initial, fields, epsilon
        self.interval_count = len(fields) - 1
        self.gammas = gammas.tolist()
        self.excess_epsilon, self.kappa = epsilon - game_epsilon, kappa
        # The excess ε adds (ε/2)(H(ρ_N) − H(ρ_0)) to the transport cost, to first order.
        self.gammas[-1] -= self.excess_epsilon / 2
        variance = epsilon / transport_weight / self.interval_count
        self._blur, self._half_blur = _PlaneBlur(axes, variance), _PlaneBlur(axes, variance / 2)
        self.u = -fields / (epsilon + fields.new_tensor(self.gammas)[:, None, None])
        self.q = torch.zeros_like(fields)

    def _update_backward_messages(self) -> None:
        for k in range(self.interval_count, 0, -1):
            self.q[k - 1] = self._blur(self.q[k] + self.u[k])

    def _run_sweep(self, relaxation: float) -> None:
        u, q = self.u, self.q
        p = u[0].lerp_(self.log_initial - q[0], relaxation)
        for k in range(1, self.interval_count + 1):
            p, gamma = self._blur(p), self.gammas[k]
            optimal_u = -(self.fields[k] + gamma * (p + q[k])) / (self.epsilon + gamma)
            if self.kappa and k == self.interval_count:
                optimal_u = self._solve_quadratic_slice(p, optimal_u)
            optimal_u -= (p + q[k] + optimal_u).logsumexp((0, 1))
            p += u[k].lerp_(optimal_u, relaxation if k == self.interval_count else 1.0)
        self._update_backward_messages()

    def _solve_quadratic_slice(self, p: Tensor, linear_u: Tensor) -> Tensor:
        """Return the last slice's best u, given `linear_u`, which is the best for κ = 0.

        It solves u + r exp(p + u) = linear_u + c, with r = κ / (ε + γ). The constant c is that of
        the current u, on average, and so it conserves the mass at the fixed point.
        """
        ratio, log_mass = self.kappa / (self.epsilon + self.gammas[-1]), _normalize(p + self.u[-1])
        mass = log_mass.exp()
        constant = (mass * (log_mass - p + ratio * mass - linear_u)).sum()
        # Newton's method for y + eʸ = z converges monotonically from above.
        z = p + linear_u + constant + math.log(ratio)
        y = torch.where(z < 1, z, z.clamp(min=1).log())
        for _ in range(_NEWTON_ITERATIONS):
            y -= (y + y.exp() - z) / (1 + y.exp())
        return y - p - math.log(ratio)

    def compute_log_masses(self) -> Tensor:
        """Return log ρ in every slice for the current u, with slice 0 equal to `log_initial`."""
        slices, p = [self.log_initial], self.log_initial - self.q[0]
        for k in range(1, self.interval_count + 1):
            p = self._blur(p) + self.u[k]
            slices.append(p + self.q[k])
        return torch.stack(slices)

    def iterate_midpoint_masses(self) -> Iterator[Tensor]:
        """Yield ρ at the middle of each interval, where the agents follow Brownian bridges."""
        p = self.log_initial - self.q[0]
        for k in range(1, self.interval_count + 1):
            yield _normalize(self._half_blur(p) + self._half_blur(self.q[k] + self.u[k])).exp()
            p = self._blur(p) + self.u[k]

    def _compute_duality_gap(self) -> float:
        """Return the γ-weighted sum of each slice's KL divergence from its best response to u."""
        gap = 0.0
        for k, log_mass in enumerate(self.compute_log_masses()):
            if self.kappa and k == self.interval_count:
                # A bound from the linearized cost, because the problem is ε-strongly convex.
                mass = log_mass.exp()
                slope = self.fields[k] + self.gammas[k] * log_mass + self.kappa * mass
                residual = self.u[k] + slope / self.epsilon
                residual -= (mass * residual).sum()
                gap += self.epsilon * float((log_mass - residual).logsumexp((0, 1)))
            elif k and self.gammas[k]:
                response = -(self.epsilon * self.u[k] + self.fields[k]) / self.gammas[k]
                log_ratio = log_mass - response + response.logsumexp((0, 1))
                gap += self.gammas[k] * float((log_mass.exp() * log_ratio).sum())
        return gap

    def solve(self, tolerance: float) -> None:
        """Update u until the duality gap is below `tolerance`."""
        self._update_backward_messages()
        relaxation, previous_gap = 1.0, torch.inf
        for _ in range(_MAX_SWEEPS // _SWEEPS_PER_CHECK):
            for _ in range(_SWEEPS_PER_CHECK):
                self._run_sweep(relaxation)
            if (gap := self._compute_duality_gap()) < tolerance:
                return
            # Over-relaxation converges only near the solution.
            relaxation, previous_gap = _OVER_RELAXATION if gap < previous_gap else 1.0, gap
        raise SolverError(f"the grid solver's duality gap is {gap:.1e} after {_MAX_SWEEPS} sweeps")

    def compute_transport_cost(self, log_masses: Tensor) -> float:
        masses = log_masses.exp()
        relative_entropy = (masses[1:] * self.u[1:]).sum() - (masses[0] * self.q[0]).sum()
        entropies = (masses * log_masses).sum((1, 2))
        entropy_change = self.excess_epsilon / self.epsilon * (entropies[-1] - entropies[0])
        return self.epsilon * float(relative_entropy - entropy_change / 2)

    def compute_values(self, log_masses: Tensor) -> Tensor:
        """Return Φ up to a constant, in every slice but the last."""
        slice_costs = -self.epsilon / 2 * self.u[:-1]
        slice_costs[0] = self.fields[0] + self.gammas[0] * self.log_initial
        entropy_terms = self.excess_epsilon / self.epsilon * log_masses[:-1] / 2
        return self.epsilon * (entropy_terms - self.q[:-1]) + slice_costs


def _normalize(log_mass: Tensor) -> Tensor:
    return log_mass - log_mass.logsumexp((0, 1))
