"""A convex Eulerian solver in two dimensions, as a reference for the network's solution."""

import dataclasses
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.distributions import Distribution

from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._training.optimizer import enable_training_modes
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.seeding import seed_global_generators
from otflow_ext._utils.validation import check_count, check_positive
from otflow_ext.mfg._costs import KL, L2, Entropy, Preference, Term
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._densities import compute_log_density, sample_density
from otflow_ext.mfg._errors import SolverError
from otflow_ext.mfg._grid.sinkhorn import SinkhornChain
from otflow_ext.mfg._normalization import estimate_endpoints
from otflow_ext.mfg._problem import Problem, check_problem

MAX_CELLS = 1 << 24  # over all slices
MAX_SIDE = 4096
_SAMPLE_ROWS, _ENDPOINT_ROWS, _FISHER_GRID_SIDE = 100_000, 1024, 256
_MARGINS = (0.12, 0.4, 1.0)  # fractions of the samples' range, tried in order
_DIFFUSION_RANGE = 10  # standard deviations of the noise, which are added to that range
_MAX_BORDER_MASS = 1e-5
# temperature · Fisher information / transport_weight. The bias is proportional to its square.
_RELATIVE_TEMPERATURE = 0.3
_MIN_LOG_MASS = -300.0
_INITIAL_SLICES = 16
# A limit on `_DiscreteProblem.measure_quadrature_error`, as a fraction of the transport cost. The
# objective's error is under half of it.
_QUADRATURE_TOLERANCE = 0.006


class _GridSizeError(InputValueError):
    """The grid would exceed `MAX_SIDE` or `MAX_CELLS`."""


@dataclasses.dataclass(frozen=True)
class GridSolution:
    """The result of `solve_on_grid`. Tensors are float64, on the CPU.

    Attributes:
        objective, parts: As in `Solution`, extrapolated to zero temperature and time step.
        points: The cells' centers, (nx, ny, 2).
        times: The slices' times, (slices + 1,).
        density: ρ, (slices + 1, nx, ny).
        value: Φ, of the same shape, with mean zero under each slice's density.
    """

    objective: float
    parts: dict[str, float]
    points: Tensor = dataclasses.field(repr=False)
    times: Tensor = dataclasses.field(repr=False)
    density: Tensor = dataclasses.field(repr=False)
    value: Tensor = dataclasses.field(repr=False)


@torch.no_grad()
def solve_on_grid(
    problem: Problem, *, slices: int | None = None, temperature: float | None = None
) -> GridSolution:
    """Solve `problem` on a grid whose bounds and cell size are chosen from its densities.

    Args:
        problem: A `Problem` of dimension 2 that has a `KL` cost, diffusion, or both.
        slices: The number of time intervals, which must be even. By default it is doubled from 16
            until the slices resolve the `Preference` costs along the agents' paths, and a
            `ConvergenceWarning` is issued if that would exceed the limits on the grid's size.
        temperature: The entropic regularization, at most half of the `KL` weight. By default it
            suits the narrowest density. A lower value reduces the error and the cell area. It
            is in addition to the problem's diffusion, and by default zero if that suffices.

    Returns:
        The objective, and the density and the value function on the grid.
    """
    check_problem(problem)
    if problem.features != 2:
        raise InputValueError(f"the grid solver needs dimension 2; got {problem.features}")
    kl_weight = problem.kl_weight
    if not (kl_weight or problem.diffusion):
        raise InputValueError(f"the grid solver needs a KL cost or diffusion; got {problem.costs}")
    if slices is not None and check_count("slices", slices, 2, 1024) % 2:
        raise InputValueError(f"slices must be even; got {slices}")

    densities = {"initial": problem.initial}
    densities |= {term.label: term.target for term in problem.target_terms}
    with seed_global_generators(0, problem.device):
        samples = [sample_density(*item, _SAMPLE_ROWS).cpu() for item in densities.items()]
        extent = torch.cat(samples).double()
        if not kl_weight:  # No target shows where the agents go.
            with enable_training_modes(problem.device):
                x = problem.sample_positions(_ENDPOINT_ROWS)
                extent = torch.cat([extent, estimate_endpoints(problem, x, Deadline()).cpu()])
    fisher = max(
        _estimate_fisher_information(problem, density, x)
        for density, x in zip(densities.values(), samples, strict=True)
    )
    default_epsilon = _RELATIVE_TEMPERATURE * problem.transport_weight / fisher
    if temperature is None:
        missing_square = max(0.0, default_epsilon**2 - _compute_epsilon(problem, 0) ** 2)
        temperature = min(math.sqrt(missing_square), kl_weight / 4)
    elif check_positive("temperature", temperature) > kl_weight / 2:
        raise InputValueError(f"temperature must be at most half of KL's weight; got {temperature}")

    # A cell must resolve both the diffusion between slices and the narrowest density.
    # Strong diffusion at most doubles the cells' size, since they must also resolve the costs.
    epsilon = min(_compute_epsilon(problem, temperature), max(temperature, 4 * default_epsilon))
    low, high = extent.aminmax(dim=0)
    width = (high - low).max() + _DIFFUSION_RANGE * math.sqrt(2 * problem.diffusion)

    def solve_with_slices(slice_count: int) -> tuple[GridSolution, float]:
        cell_size = min(epsilon / problem.transport_weight / slice_count, 1 / fisher) ** 0.5
        for margin in _MARGINS:
            padding = margin * width
            grid = _DiscreteProblem(problem, low - padding, high + padding, cell_size, slice_count)
            solution, quadrature_error = _solve_discrete_problem(grid, temperature, kl_weight)
            interior_mass = solution.density[:, 2:-2, 2:-2].sum((1, 2)) * cell_size**2
            if interior_mass.min() > 1 - _MAX_BORDER_MASS:
                return solution, quadrature_error
        raise SolverError(f"over {_MAX_BORDER_MASS} of the mass reaches the largest grid's border")

    if slices is not None:
        return solve_with_slices(slices)[0]
    return _refine_slices(solve_with_slices, min_cost=problem.transport_weight / fisher)


def _refine_slices(
    solve_with_slices: Callable[[int], tuple[GridSolution, float]], min_cost: float
) -> GridSolution:
    """Double the slices until the quadrature error is small, or warn at the largest grid.

    The tolerance is relative to the transport cost, or to `min_cost` if that is larger.
    """
    slices = _INITIAL_SLICES
    solution, error = solve_with_slices(slices)
    while error > _QUADRATURE_TOLERANCE * max(solution.parts["transport"], min_cost):
        try:
            solution, error = solve_with_slices(2 * slices)
        except _GridSizeError:
            message = (
                f"the objective, {solution.objective:.4g}, is inaccurate: with slices={slices}, "
                f"the Preference cost changes by {error:.2g} between the slices, and a grid with "
                f"slices={2 * slices} is too large; raise temperature"
            )
            warnings.warn(message, ConvergenceWarning, stacklevel=4)  # skips `torch.no_grad`
            break
        slices *= 2
    return solution


def _compute_epsilon(problem: Problem, temperature: float) -> float:
    """Return the chain's ε. The bias is proportional to the excess of ε² over the game's own."""
    return math.hypot(2 * problem.transport_weight * problem.diffusion, temperature)


def _estimate_fisher_information(problem: Problem, density: Distribution, x: Tensor) -> float:
    """Return 4∫|∇√ρ|² over the range of `x`. Finite differences allow a discontinuous ρ."""
    low, high = x.aminmax(dim=0)
    bounds = torch.stack([low.lerp(high, -0.05), low.lerp(high, 1.05)], 1).tolist()
    axes = [torch.linspace(start, end, _FISHER_GRID_SIDE) for start, end in bounds]
    points = torch.cartesian_prod(*axes).to(problem.device, problem.dtype)
    root = compute_log_density(density, points).softmax(0).sqrt().view(_FISHER_GRID_SIDE, -1)
    spacings = [float(axis[1] - axis[0]) for axis in axes]
    return 4 * sum(float(root.diff(dim=i).square().sum()) / spacings[i] ** 2 for i in range(2))


class _DiscreteProblem:
    """The initial density and the cost fields of `problem`, on cells from `low` to `high`."""

    def __init__(
        self, problem: Problem, low: Tensor, high: Tensor, cell_size: float, slices: int
    ) -> None:
        nx, ny = (math.ceil(width / cell_size) + 1 for width in (high - low).tolist())
        if max(nx, ny) > MAX_SIDE or nx * ny * (slices + 1) > MAX_CELLS:
            raise _GridSizeError(
                f"the grid would have {nx} × {ny} × {slices + 1} cells, and the limits are "
                f"{MAX_SIDE} a side and {MAX_CELLS} in total; raise temperature or diffusion, or "
                "lower slices"
            )
        self.problem, self.cell_size, self.slices = problem, cell_size, slices
        self.axes = [low[i] + cell_size * torch.arange(n).double() for i, n in enumerate((nx, ny))]
        self.points = torch.cartesian_prod(*self.axes).view(nx, ny, 2)
        self.times = torch.linspace(0, 1, slices + 1, dtype=torch.float64)
        self.log_area = 2 * math.log(self.axes[0][1] - self.axes[0][0])
        self.x = self.points.flatten(0, 1).to(problem.device, problem.dtype)
        log_density = self._to_grid(compute_log_density(problem.initial, self.x))
        self.log_initial = (log_density - log_density.logsumexp((0, 1))).clamp(min=_MIN_LOG_MASS)
        self.term_fields = []
        for term in problem.terms:
            times = self.times.tolist() if term.is_running else [1.0]
            fields = [self._evaluate_field(term, t) for t in times]
            self.term_fields.append((term, torch.stack(fields).expand(slices + 1, -1, -1)))

    def _to_grid(self, values: Tensor) -> Tensor:
        return values.expand(len(self.x)).to("cpu", torch.float64).reshape(self.points.shape[:2])

    def _evaluate_field(self, term: Term, t: float) -> Tensor:
        return self._to_grid(term.evaluate_field(self.x, torch.full_like(self.x[:, 0], t)))

    def _discretize_terms(self, interval_count: int) -> list[tuple[Term, Tensor, Tensor]]:
        """Return each term with its quadrature weights and field at interval_count + 1 slices."""
        trapezoid = torch.full((interval_count + 1,), 1 / interval_count, dtype=torch.float64)
        trapezoid[[0, -1]] /= 2
        stride = self.slices // interval_count
        terminal = (self.times[::stride] == 1).double()
        return [
            (term, term.weight * (trapezoid if term.is_running else terminal), field[::stride])
            for term, field in self.term_fields
        ]

    def build_chain(self, interval_count: int, epsilon: float) -> SinkhornChain:
        gammas = self.times.new_zeros(interval_count + 1)
        fields = self.log_initial.new_zeros(interval_count + 1, *self.log_initial.shape)
        for term, weights, field in self._discretize_terms(interval_count):
            if isinstance(term, Entropy | KL):
                gammas += weights
            fields += weights[:, None, None] * term.compute_cost(field, field.new_zeros(())).value
        problem = self.problem
        l2_weight = sum(term.weight for term in problem.terms if isinstance(term, L2))
        return SinkhornChain(
            self.axes,
            self.log_initial,
            gammas,
            fields,
            problem.transport_weight,
            epsilon,
            game_epsilon=_compute_epsilon(problem, 0),
            kappa=l2_weight / self.cell_size**2,
        )

    def compute_parts(self, chain: SinkhornChain) -> dict[str, float]:
        log_masses = chain.compute_log_masses()
        parts = {"transport": chain.compute_transport_cost(log_masses)}
        for term, weights, field in self._discretize_terms(chain.interval_count):
            values = term.compute_cost(field, log_masses - self.log_area).value
            cost = float((values * log_masses.exp()).sum((1, 2)) @ weights)
            if isinstance(term, L2):  # the constant that `compute_cost` omits
                cost += term.weight * self.cell_size**2 * float(field[-1].square().sum()) / 2
            parts[term.name] = parts.get(term.name, 0.0) + cost
        return parts

    def measure_quadrature_error(self, chain: SinkhornChain, parts: dict[str, float]) -> float:
        """Return the change of the `Preference` cost in `parts` under the midpoint rule in time.

        It is large if agents cross an obstacle between two slices, where the chain has no cost.
        """
        terms = [term for term in self.problem.terms if isinstance(term, Preference)]
        if not terms:
            return 0.0
        cost, count = 0.0, chain.interval_count
        for k, masses in enumerate(chain.iterate_midpoint_masses()):
            fields = (term.weight * self._evaluate_field(term, (k + 0.5) / count) for term in terms)
            cost += sum(float((masses * field).sum()) for field in fields) / count
        return abs(cost - parts[Preference.name])

    def compute_terminal_value(self, log_mass: Tensor) -> Tensor:
        derivatives = (
            term.weight * term.compute_cost(field[-1], log_mass - self.log_area).derivative
            for term, field in self.term_fields
            if not term.is_running
        )
        return sum(derivatives, torch.zeros_like(log_mass))


def _solve_discrete_problem(
    grid: _DiscreteProblem, temperature: float, max_temperature: float
) -> tuple[GridSolution, float]:
    """Solve `grid` at temperatures halved down to `temperature`, and extrapolate the last two.

    Also return the result of `measure_quadrature_error`.
    """
    # Without running costs, the intermediate slices do not affect the objective.
    running_terms = grid.problem.running_terms
    results, terminal_dual = [], None
    for factor in (8, 4, 2, 1):
        if temperature * factor > max_temperature:
            continue
        epsilon = _compute_epsilon(grid.problem, temperature * factor)
        chain = grid.build_chain(grid.slices // min(factor, 2) if running_terms else 1, epsilon)
        if terminal_dual is not None:
            chain.u[-1] = terminal_dual / epsilon
        chain.solve(epsilon * (1e-5 if factor <= 2 else 1e-2))
        terminal_dual = epsilon * chain.u[-1]
        results.append(grid.compute_parts(chain))
    # Richardson extrapolation: errors are quadratic in the temperature and in the time step.
    coarse, fine = results[-2:]
    parts = {name: (4 * fine[name] - coarse[name]) / 3 for name in fine}

    if not running_terms:
        terminal_u, chain = chain.u[-1], grid.build_chain(grid.slices, chain.epsilon)
        chain.u[-1] = terminal_u
        chain.solve(chain.epsilon * 1e-4)
    log_masses = chain.compute_log_masses()
    terminal_value = grid.compute_terminal_value(log_masses[-1])
    value = torch.cat([chain.compute_values(log_masses), terminal_value[None]])
    value -= (value * log_masses.exp()).sum((1, 2), keepdim=True)
    density = log_masses.exp() / grid.cell_size**2
    solution = GridSolution(sum(parts.values()), parts, grid.points, grid.times, density, value)
    return solution, grid.measure_quadrature_error(chain, fine)
