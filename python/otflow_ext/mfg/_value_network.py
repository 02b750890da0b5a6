"""The network that represents the value function Φ in normalized coordinates."""

import functools
import math
from typing import Any, Self

import torch
from torch import Tensor, nn

from otflow_ext._models.integrate import solve_fixed_step, solve_flow
from otflow_ext._models.potential import Potential
from otflow_ext._ops.reference import concatenate_inputs, evaluate_potential
from otflow_ext._utils.torch_compat import multiply_matrices
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._dilation import Dilation
from otflow_ext.mfg._normalization import Normalization, estimate_normalization
from otflow_ext.mfg._problem import Problem
from otflow_ext.mfg._time_quadratic import TimeQuadratic
from otflow_ext.mfg._time_varying_paths import solve_time_varying_path, solve_with_step_doubling

_DURATION = 4.0  # gives time as much weight as space in the first layer
# Congestion needs a `TimeQuadratic` above this dimension, if the weight of `Entropy` also exceeds
# this fraction of transport_weight · (the typical length of the initial density)².
_MAX_CONSTANT_FEATURES, _MAX_CONSTANT_CONGESTION = 4, 0.1


class ValueNetwork(nn.Module):
    """Φ(x, t) = cost_unit · potential(y, τ), with y = (x − center) / scale, τ = duration (t − ½).

    With cost_unit = transport_weight · scale² · duration, the flow dy/dτ = −∇potential is that of
    v = −∇Φ / transport_weight. Training is then independent of the origin and the unit of length.

    Attributes:
        time_quadratic: A term that is added to `potential`, or None.
        drift: With `time_quadratic`, the velocity of the origin of y, which is `center` at t = ½.
            About a fixed origin, training would move the density by deforming it.
        diffusion: ν. If it is positive, −∇Φ / transport_weight is the velocity u of the density's
            deterministic flow, and the agents' control is v = u + ν∇log ρ.
        density_network: The estimate Ψ of log ρ, or None without diffusion.
        dilation: With diffusion, y is also divided by its factor r(t), and its phase replaces t
            in τ. `compute_frame_value` is the term of Φ that moves and dilates the coordinates.
    """

    def __init__(
        self,
        potential: Potential,
        center: Tensor,
        scale: float,
        duration: float,
        transport_weight: float,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.potential, self.scale, self.transport_weight = potential, scale, transport_weight
        self.duration, self.cost_unit = duration, transport_weight * scale**2 * duration
        self.backend = backend
        self.center: Tensor = nn.Buffer(center)
        self.time_quadratic: TimeQuadratic | None = None
        self.drift: Tensor | None
        self.register_buffer("drift", None)
        self.density_network: ValueNetwork | None = None
        self.diffusion, self.dilation = 0.0, Dilation()

    @classmethod
    def create(
        cls,
        problem: Problem,
        hidden: int,
        layers: int,
        normalization: Normalization | None = None,
        backend: str = "auto",
    ) -> Self:
        """Return an untrained network for `problem`, whose flow nearly keeps y constant."""
        normalization = normalization or estimate_normalization(problem, Deadline())
        length, weight = normalization.initial_scale, problem.transport_weight
        is_time_varying = problem.diffusion > 0 or (
            problem.features > _MAX_CONSTANT_FEATURES
            and problem.entropy_weight > _MAX_CONSTANT_CONGESTION * weight * length**2
        )
        center = normalization.path_center if is_time_varying else normalization.center

        def create_potential() -> Potential:
            return Potential(problem.features, hidden, layers, quadratic="full").to(center)

        network = cls(create_potential(), center, normalization.scale, _DURATION, weight, backend)
        if is_time_varying:
            network.add_time_terms(normalization.drift)
        if problem.diffusion:
            network.add_diffusion(problem.diffusion, normalization.dilation, create_potential())
        return network

    def add_time_terms(self, drift: Tensor) -> None:
        """Add a `TimeQuadratic` that is zero, and move the origin with the velocity `drift`."""
        self.time_quadratic = TimeQuadratic(len(self.center), self.duration).to(self.center)
        self.drift = drift

    def add_diffusion(
        self, diffusion: float, dilation: Dilation, potential: Potential
    ) -> "ValueNetwork":
        """After `add_time_terms`, add and return Ψ = duration · (`potential` + its own term)."""
        assert self.drift is not None
        self.density_network = ValueNetwork(
            potential, self.center, self.scale, self.duration, self.scale**-2, self.backend
        )
        self.density_network.add_time_terms(self.drift)
        self.diffusion, self.dilation, self.density_network.dilation = diffusion, dilation, dilation
        return self.density_network

    def set_backend(self, backend: str) -> None:
        self.backend = backend
        if self.density_network is not None:
            self.density_network.set_backend(backend)

    def normalize_position(self, x: Tensor, t: Tensor | float) -> Tensor:
        if self.drift is None:
            return (x - self.center) / self.scale
        origin, unit = self._compute_frame(t)
        return (x - origin) / unit

    def denormalize_position(self, y: Tensor, t: Tensor | float) -> Tensor:
        if self.drift is None:
            return torch.add(self.center, y, alpha=self.scale)
        origin, unit = self._compute_frame(t)
        return torch.addcmul(origin, y, unit)

    def normalize_time(self, t: Any) -> Any:
        return self.duration * (self.dilation.to_phase(t) - 0.5)

    def forward(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Return Φ without `compute_frame_value`."""
        y, tau = self.normalize_position(x, t), self.normalize_time(t)
        return self.cost_unit * self._add_time_term(self.potential(y, tau), y, tau)

    def compute_frame_value(self, y: Tensor, t: Tensor | float) -> Tensor:
        """Return the term of Φ whose velocity keeps `y` constant.

        It adds −transport_weight (scale k |y| / r)² / 8 to the HJB residual, where k is
        `dilation.log_range`, and nothing else.
        """
        assert self.drift is not None
        t = _to_tensor(t, y)
        position = self._compute_frame(t)[1] * y + (t[..., None] - 0.5) / 2 * self.drift
        expansion = self.scale**2 / 2 * self.dilation.compute_rate(t) * y.square().sum(-1)
        return -self.transport_weight * (multiply_matrices(position, self.drift) + expansion)

    def compute_terminal_value(self, y: Tensor) -> Tensor:
        """Return Φ at t = 1 for finite normalized positions `y`, without the input checks."""
        tau = self.normalize_time(1)
        s = concatenate_inputs(y, tau, None)
        value = evaluate_potential(self.potential.get_weights(), False, s) + self.potential.c.bias
        value = self.cost_unit * self._add_time_term(value, y, tau)
        return value if self.drift is None else value + self.compute_frame_value(y, 1)

    def compute_derivatives(self, y: Tensor, tau: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the gradient and the Laplacian of Φ / cost_unit in the normalized position `y`."""
        gradient, laplacian = self.potential.derivatives(y, tau, backend=self.backend)
        if self.time_quadratic is None:
            return gradient[..., :-1], laplacian
        extra_gradient, trace = self.time_quadratic.compute_derivatives(y, _to_tensor(tau, y))
        return gradient[..., :-1] + extra_gradient, laplacian + trace

    def compute_gradient(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Return the gradient of `forward` in `x`, for a network that has a `drift`."""
        gradient, _ = self.compute_derivatives(
            self.normalize_position(x, t), self.normalize_time(t)
        )
        return self.cost_unit / self._compute_frame(t)[1] * gradient

    def compute_flow_velocity(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Return the velocity u of the density's deterministic flow."""
        y = self.normalize_position(x, t)
        gradient, _ = self.compute_derivatives(y, self.normalize_time(t))
        velocity = -self.scale * self.duration * gradient
        if self.drift is not None:
            time = _to_tensor(t, y)[..., None]
            velocity = velocity + self.scale * self.dilation.compute_rate(time) * y
            velocity = velocity / self.dilation.compute_factor(time) + self.drift
        return velocity

    def compute_control(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Return the agents' velocity v."""
        velocity = self.compute_flow_velocity(x, t)
        if self.density_network is not None:
            velocity = velocity + self.diffusion * self.density_network.compute_gradient(x, t)
        return velocity

    def compute_control_value(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Return the agents' value function, whose gradient is −transport_weight · v."""
        value = self(x, t)
        if self.drift is not None:
            value = value + self.compute_frame_value(self.normalize_position(x, t), t)
        if self.density_network is not None:
            value = value - self.transport_weight * self.diffusion * self.density_network(x, t)
        return value

    def solve_path(
        self, y: Tensor, steps: int, t0: float, t1: float, return_costs: bool, return_stages: bool
    ) -> Any:
        """Return the `solve_fixed_step` result for rows `y`, with the `logdet` of x.

        With a `TimeQuadratic` it has no `transport` and no `hjb`, which follow from the stages.
        """
        tau0, tau1 = self.normalize_time(t0), self.normalize_time(t1)
        if (quadratic := self.time_quadratic) is not None:
            path = solve_time_varying_path(
                self.potential, quadratic, y, steps, tau0, tau1, self.backend, return_stages
            )
            assert path.logdet is not None
            ratio = self.dilation.compute_factor(t1) / self.dilation.compute_factor(t0)
            return path._replace(logdet=path.logdet + y.shape[1] * math.log(ratio))
        return solve_fixed_step(
            self.potential,
            y,
            steps=steps,
            t0=tau0,
            t1=tau1,
            trace="rk4",
            backend=self.backend,
            return_costs=return_costs,
            return_stages=return_stages,
            return_laplacians=return_stages,
        )

    def solve_with_error_control(
        self, y: Tensor, t0: float, t1: float, tolerance: float, max_steps: int
    ) -> Any:
        """Return the normalized position at `t1` of the flow from `y` at `t0`, and its logdet."""
        if self.time_quadratic is not None:
            solve = functools.partial(
                self.solve_path, t0=t0, t1=t1, return_costs=False, return_stages=False
            )
            return solve_with_step_doubling(solve, y, tolerance, max_steps)
        return solve_flow(
            self.potential,
            y,
            None,
            t0=self.normalize_time(t0),
            t1=self.normalize_time(t1),
            steps=None,
            max_steps=max_steps,
            tolerance=tolerance,
            backend=self.backend,
        )

    @torch.no_grad()
    def add_offset(self, terminal_offset: Tensor, time_slope: Tensor) -> None:
        """Add terminal_offset + time_slope · (t − 1) to Φ. The velocity does not change."""
        self.potential.c.weight[0, -1] += time_slope / self.cost_unit / self.duration
        self.potential.c.bias.add_((terminal_offset - time_slope / 2) / self.cost_unit)

    @torch.no_grad()
    def fit_offset(self, times: Tensor, values: Tensor, differentiate: bool = False) -> None:
        """Add the polynomial in τ that fits `values` at `times` to Φ.

        With `differentiate`, its derivative in the phase fits them, and it is zero at t = 1.
        """
        assert self.time_quadratic is not None
        values = values / self.cost_unit / (self.duration if differentiate else 1)
        constant = self.time_quadratic.fit_offsets(
            self.normalize_time(times), values, differentiate
        )
        self.potential.c.bias.add_(constant)

    def get_error_scale(self, objective: float) -> float:
        """Return the denominator of relative errors: |objective|, bounded away from zero."""
        # Each coordinate's diffusion adds terms of the order of ν, which can cancel.
        diffusion_scale = self.transport_weight * self.diffusion * len(self.center) / 4
        return max(abs(objective), 0.01 * self.transport_weight * self.scale**2, diffusion_scale)

    def _compute_frame(self, t: Tensor | float) -> tuple[Tensor, Tensor]:
        """Return the origin of y at `t`, of shape (..., d), and its unit of length, (..., 1)."""
        assert self.drift is not None
        time = _to_tensor(t, self.center)[..., None]
        origin = self.center + (time - 0.5) * self.drift
        return origin, self.scale * self.dilation.compute_factor(time)

    def _add_time_term(self, value: Tensor, y: Tensor, tau: Tensor | float) -> Tensor:
        if self.time_quadratic is None:
            return value
        return value + self.time_quadratic(y, _to_tensor(tau, y))


def _to_tensor(time: Tensor | float, like: Tensor) -> Tensor:
    return time.to(like) if isinstance(time, Tensor) else like.new_full((), time)
