"""A solved game: its value function, and the flow and the density that follow from it."""

import copy
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from otflow_ext._ops.backend import check_backend
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.devices import resolve_device
from otflow_ext._utils.errors import InputValueError, wrap_file_errors
from otflow_ext._utils.torch_compat import is_functorch_active
from otflow_ext._utils.validation import (
    FLOAT_TYPES,
    MAX_STEPS,
    check_count,
    check_number,
    check_tensor,
)
from otflow_ext.mfg._densities import compute_log_density, to_vector_distribution
from otflow_ext.mfg._diffusion import count_noisy_steps, iterate_noisy_steps
from otflow_ext.mfg._solution_file import SolutionState, Status, read_solution, write_solution
from otflow_ext.mfg._transfer import copy_to_device
from otflow_ext.mfg._value_network import ValueNetwork

_TOLERANCE = 1e-3  # in nats; positions get a tenth of it, in normalized units
_MAX_STEPS = 4096
# Rows times hidden units. `value` is plain torch, and its activations should stay in the cache.
_MAX_CHUNK_ACTIVATIONS = 1 << 17


class Trajectories(NamedTuple):
    positions: Tensor  # (..., times, d)
    log_density: Tensor  # (..., times)


class Solution:
    """The result of `solve` and of `load`.

    Points have shape (..., d), in either float dtype and on the solution's device, and results have
    their dtype. Paths are integrated with error control. Every method is differentiable in the
    points. With diffusion, `push_forward`, `pull_back` and `trajectories` follow the deterministic
    flow that has the agents' density, and `sample_paths` simulates the agents.

    Attributes:
        converged: Whether training passed the checks of optimality and of the step error. It is
            None for a file of format version 1, which does not record it.
        warnings: The message of each `ConvergenceWarning` that `solve` issued.
        objective, standard_error: The cost of this velocity, estimated from new samples at a
            converged step count, and the standard error of that estimate.
        simulated_objective, simulated_standard_error: A second estimate, from noisy paths under
            `velocity`. They are None without diffusion.
        diffusion: That of the problem.
        parts: The weighted costs that sum to `objective`, by name.
        hjb_residual: The mean over agents of the HJB equation's absolute residual along the path.
            It is in the objective's units, and zero at the optimum.
        audits: The step checks during training, as (iteration, steps, coarse, fine).
        initial, features: The initial density, or None if the file lacks it, and its dimension d.
    """

    def __init__(self, state: SolutionState) -> None:
        state.network.zero_grad()
        self._network = network = state.network.requires_grad_(False)
        self._networks_by_dtype = {dtype: copy.deepcopy(network).to(dtype) for dtype in FLOAT_TYPES}
        self._estimate, self.initial, self.audits = state.estimate, state.initial, state.step_checks
        self.objective, self.standard_error, self.parts, self.hjb_residual = state.estimate
        self.converged, self.warnings = state.status
        self.features, self.diffusion = network.potential.features, network.diffusion
        self._simulation = simulation = state.simulation
        self.simulated_objective = simulation.objective if simulation else None
        self.simulated_standard_error = simulation.standard_error if simulation else None

    def value(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Return Φ(x, t), of shape (...). `t` is a number, or a tensor that broadcasts to it."""
        network, t = self._get_network(x), _check_time(t, x.dtype)
        chunk_size = max(256, _MAX_CHUNK_ACTIVATIONS // network.potential.hidden)
        if x.shape[:-1].numel() <= chunk_size:
            return network.compute_control_value(x, t)
        t = torch.as_tensor(t, dtype=x.dtype, device=x.device)
        inputs, batch_shape = network.potential.prepare_inputs(x, None, t)
        assert inputs.times is not None
        chunks = inputs.x.split(chunk_size), inputs.times.split(chunk_size)
        values = map(network.compute_control_value, *chunks)
        return torch.cat([*values]).reshape(batch_shape)

    def velocity(self, x: Tensor, t: Tensor | float) -> Tensor:
        """Return the control −∇Φ(x, t) / transport_weight, (..., d). `t` is as in `value`."""
        return self._get_network(x).compute_control(x, _check_time(t, x.dtype))

    def push_forward(self, x: Tensor, t: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the position z at time `t` of the agents that start at `x`, and log det ∂z/∂x.

        A density ρ pulls back to log ρ(z) + logdet at `x`.
        """
        return self._transport(x, 0.0, _check_time(check_number("t", t)))

    def pull_back(self, z: Tensor, t: float = 1.0) -> tuple[Tensor, Tensor]:
        """Return the start x of the agents that are at `z` at time `t`, and log det ∂x/∂z."""
        return self._transport(z, _check_time(check_number("t", t)), 0.0)

    def log_density(self, x: Tensor, t: float) -> Tensor:
        """Return log ρ(x, t), of shape (...), where ρ is the push-forward of `initial`."""
        start, logdet = self.pull_back(x, t)
        return self._compute_initial_log_density(start) + logdet

    def trajectories(self, x: Tensor, times: Sequence[float] | Tensor) -> Trajectories:
        """Return the positions at `times` of the agents that start at `x`, and log ρ there."""
        self._get_network(x)
        intervals = _split_into_intervals(times)
        positions, log_densities = [x], [self._compute_initial_log_density(x)]
        for t0, t1 in intervals:
            z, logdet = self._transport(positions[-1], t0, t1)
            positions.append(z)
            log_densities.append(log_densities[-1] - logdet)
        return Trajectories(torch.stack(positions[1:], -2), torch.stack(log_densities[1:], -1))

    def sample_paths(
        self,
        x: Tensor,
        times: Sequence[float] | Tensor,
        *,
        steps: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Simulate dX = v dt + √(2 diffusion) dW from `x`, and return X, of shape (..., times, d).

        Args:
            x: The positions at t = 0.
            times: Times in ascending order.
            steps: Steps of Heun's method from t = 0 to 1. By default 8 for each RK4 step of
                training, and at least 64.
            generator: The source of the noise, on the device of `x`; by default the global one.
        """
        network, intervals = self._get_network(x), _split_into_intervals(times)
        if any(t1 < t0 for t0, t1 in intervals):
            raise InputValueError(f"times must be in ascending order; got {times!r}")
        if steps is None:
            steps = count_noisy_steps(2 * self.audits[-1].steps)
        steps, positions = check_count("steps", steps, 1, MAX_STEPS), []
        for t0, t1 in intervals:
            step_times = network.dilation.split_interval(t0, t1, steps)
            for step in iterate_noisy_steps(network, x, step_times, generator):
                x = step.end
            positions.append(x)
        return torch.stack(positions, -2)

    def save(self, path: AnyPath) -> None:
        """Write a safetensors file for `mfg.load`, atomically. Warn if it cannot hold `initial`."""
        write_solution(path, self._get_state())

    def to(self, device: str | torch.device) -> "Solution":
        """Return a copy of the solution, including `initial`, on `device`."""
        device, state = resolve_device(device), self._get_state()
        network, initial = (copy_to_device(part, device) for part in (state.network, state.initial))
        return Solution(state._replace(network=network, initial=initial))

    def __repr__(self) -> str:
        parts = ", ".join(f"{name} {value:.5g}" for name, value in self.parts.items())
        parts += "; not converged" if self.converged is False else ""
        return f"Solution(objective={self.objective:.5g} ± {self.standard_error:.2g}: {parts})"

    def _get_state(self) -> SolutionState:
        status = Status(self.converged, self.warnings)
        return SolutionState(
            self._network, self.initial, self._estimate, self.audits, status, self._simulation
        )

    def _get_network(self, x: Any) -> ValueNetwork:
        """Validate `x`, and return the copy of the network that has its dtype."""
        network = self._networks_by_dtype.get(getattr(x, "dtype", None), self._network)  # type: ignore[arg-type]
        check_tensor("x", x, self.features, network.center)
        return network

    def _transport(self, x: Tensor, t0: float, t1: float) -> tuple[Tensor, Tensor]:
        network = self._get_network(x)
        if t0 == t1:
            return x.clone(), 0 * x.sum(-1)
        y = network.normalize_position(x, t0)
        y, logdet = network.solve_with_error_control(y, t0, t1, _TOLERANCE, _MAX_STEPS)
        return network.denormalize_position(y, t1), logdet

    def _compute_initial_log_density(self, x: Tensor) -> Tensor:
        if self.initial is None:
            raise InputValueError(
                "the file does not hold the initial density; pass it as load(path, initial=...)"
            )
        return compute_log_density(self.initial, x.to(self._network.center)).to(x)


def load(path: AnyPath, initial: Distribution | None = None, *, backend: str = "auto") -> Solution:
    """Read a solution onto the CPU, whichever device saved it. No code in the file is run.

    Args:
        path: A file written by `Solution.save`.
        initial: The initial density, for `log_density` and `trajectories`, if `save` warned that
            the file cannot hold it.
        backend: As in `solve`.
    """
    check_backend(backend)
    if initial is not None:
        initial = copy_to_device(to_vector_distribution("initial", initial), torch.device("cpu"))
    with wrap_file_errors("load", path, TypeError, ValueError):
        try:
            state = read_solution(path)
        except KeyError as error:
            raise InputValueError(f"its header lacks {error}") from error
        initial, center = state.initial if initial is None else initial, state.network.center
        if initial is not None and initial.event_shape != center.shape:
            raise InputValueError(
                f"it has dimension {len(center)}, but initial has {initial.event_shape[0]}"
            )
    state.network.set_backend(backend)
    return Solution(state._replace(initial=initial))


def _split_into_intervals(times: Sequence[float] | Tensor) -> list[tuple[float, float]]:
    """Check `times`, and return the interval that ends at each. The first starts at 0."""
    time_vector = torch.as_tensor(times, dtype=torch.float64)
    if time_vector.ndim != 1 or not len(time_vector):
        raise InputValueError(f"times must be a sequence of one or more numbers; got {times!r}")
    return list(itertools.pairwise([0.0, *_check_time(time_vector).tolist()]))


def _check_time(t: Any, dtype: torch.dtype = torch.float64) -> Any:
    """Check that `t` lies in [0, 1], where the network was trained. Convert a tensor to `dtype`."""
    if isinstance(t, Tensor):
        if not is_functorch_active() and ((t < 0) | (t > 1)).any():
            raise InputValueError(f"times must lie in [0, 1]; got {t.min():g} to {t.max():g}")
        return t.to(dtype)
    if not 0 <= check_number("t", t) <= 1:
        raise InputValueError(f"t must lie in [0, 1]; got {t}")
    return t
