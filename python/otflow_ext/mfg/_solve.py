"""Solves a mean field game."""

import math
import warnings

import torch
from tqdm import tqdm

from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._ops.backend import check_backend
from otflow_ext._training.optimizer import enable_training_modes
from otflow_ext._utils.devices import is_asynchronous, resolve_device
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.seeding import check_seed, seed_global_generators
from otflow_ext._utils.torch_compat import import_compiler
from otflow_ext._utils.validation import check_count, check_positive
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._densities import has_bounded_support
from otflow_ext.mfg._evaluation import MAX_EVALUATION_STEPS, Residuals, evaluate_network
from otflow_ext.mfg._normalization import estimate_normalization
from otflow_ext.mfg._problem import Problem, check_problem
from otflow_ext.mfg._solution import Solution
from otflow_ext.mfg._solution_file import SolutionState, Status
from otflow_ext.mfg._trainer import Trainer, TrainingSettings
from otflow_ext.mfg._transfer import copy_problem
from otflow_ext.mfg._value_network import ValueNetwork

_METHODS = ("stochastic", "quasi_newton")
MAX_BATCH_VALUES = 1 << 22  # batch · (d + 1), which is stored for each stage of each step
MAX_HIDDEN = 1024
# The defaults for a network with a `TimeQuadratic`, which needs fewer but slower iterations.
_TIME_VARYING_ITERATIONS, _TIME_VARYING_BATCH = 1500, 128
MAX_TRAINING_STEPS = MAX_EVALUATION_STEPS // 4
# The estimate is usually within a factor of 5 of the true gap. The built-in games end under 2%.
_MAX_RELATIVE_GAP = 0.05
_MAX_ROUTE_SAVING = 0.01
_MAX_RELATIVE_EXCESS = 0.014  # for `Routes.excess`; it separates true excesses of 1% and 2%


def solve(
    problem: Problem,
    seconds: float | None = None,
    seed: int = 0,
    *,
    method: str = "stochastic",
    iterations: int | None = None,
    batch: int | None = None,
    hidden: int = 32,
    layers: int = 3,
    steps: int = 4,
    max_steps: int = 64,
    hjb_weight: float = 1.0,
    terminal_hjb_weight: float = 1.0,
    progress: bool = True,
    device: str | torch.device | None = None,
    backend: str = "auto",
) -> Solution:
    """Train a value function for `problem`, and then estimate its objective.

    Args:
        problem: A `Problem`.
        seconds: A time limit for the whole call. Training and the final evaluation both shrink to
            fit it, which can raise `standard_error`.
        seed: The seed of all random numbers. torch's global generators are left unchanged.
        method: "stochastic" runs SOAP on a new batch for each iteration. "quasi_newton" runs
            L-BFGS on a fixed sample, which it replaces every 20 iterations, and cannot solve a
            problem with diffusion.
        iterations, batch: By default 3000 and 256; 1500 and 128 with diffusion or strong
            congestion; or 800 and 2048 + 256 d for "quasi_newton".
        hidden, layers: The sizes of the `Potential`.
        steps, max_steps: The initial and the maximum number of RK4 steps in training. The count
            rises whenever doubling it changes the objective by more than a tolerance.
        hjb_weight, terminal_hjb_weight: The penalties on the residuals of the HJB equation and of
            its terminal condition. Both residuals are zero at the optimum.
        progress: Whether to show a progress bar.
        device: Where to train and leave the solution; by default that of `problem`. The problem's
            distributions and modules are copied there, but not tensors that a function captures.
        backend: "fused", "reference", or "auto" for the kernels wherever they can run. The
            solution's methods use it too.

    Returns:
        The solution. If it is not near the optimum, its `converged` is False and a
        `ConvergenceWarning` gives the reason.

    Raises:
        RuntimeError: Training or the evaluation diverges at the maximum number of steps.
    """
    deadline = Deadline(math.inf if seconds is None else check_positive("seconds", seconds))
    check_backend(backend)
    check_problem(problem)
    device = problem.device if device is None else resolve_device(device)
    if method not in _METHODS:
        raise InputValueError(f"method must be one of {_METHODS}; got {method!r}")
    if problem.diffusion:
        _check_diffusion_settings(problem, method)
    seed, hidden = check_seed(seed), check_count("hidden", hidden, 1, MAX_HIDDEN)
    max_steps = check_count("max_steps", max_steps, 1, MAX_TRAINING_STEPS)
    max_batch = MAX_BATCH_VALUES // (problem.features + 1)
    default_iterations, default_batch = 3000, 256
    if method == "quasi_newton":
        # A fixed sample must grow with the number of weights, or they overfit it.
        default_iterations, default_batch = 800, min(2048 + 256 * problem.features, max_batch)
    settings = TrainingSettings(
        method=method,
        iterations=check_count(
            "iterations", default_iterations if iterations is None else iterations, 1, 10**9
        ),
        batch_size=check_count("batch", default_batch if batch is None else batch, 2, max_batch),
        steps=min(check_count("steps", steps, 1, MAX_TRAINING_STEPS), max_steps),
        max_steps=max_steps,
        hjb_weight=check_positive("hjb_weight", hjb_weight, True),
        terminal_hjb_weight=check_positive("terminal_hjb_weight", terminal_hjb_weight, True),
    )

    # This lazy import of torch's optimizers takes a second, which would distort the measured rates.
    import_compiler()
    if device != problem.device or is_asynchronous(device):
        with seed_global_generators(seed, device), enable_training_modes(device):
            problem = copy_problem(problem, device)
    with seed_global_generators(seed, device), enable_training_modes(device):
        normalization = estimate_normalization(problem, deadline.shorten(0.2))
        network = ValueNetwork.create(problem, hidden, layers, normalization, backend)
        if network.time_quadratic is not None and method == "stochastic":
            settings = settings._replace(
                iterations=settings.iterations if iterations else _TIME_VARYING_ITERATIONS,
                batch_size=settings.batch_size if batch else _TIME_VARYING_BATCH,
            )
        with tqdm(total=settings.iterations, desc="training", disable=not progress) as progress_bar:
            trainer = Trainer(problem, network, settings, deadline, progress_bar)
            step_warning = trainer.train()
        # After rerouting, the search continues at any saving in order to measure `Routes.excess`.
        min_saving = _MAX_ROUTE_SAVING if trainer.route_targets is None else 0.0
        routes = trainer.search_routes(min_saving, deadline.shorten(0.3))
        steps = trainer.step_controller.steps
        evaluation = evaluate_network(problem, network, steps, deadline)

    estimate, residuals, error_warning, simulation, simulation_warning = evaluation
    length_scale, gap_warning = normalization.initial_scale, None
    gap = _estimate_relative_gap(problem, network, estimate.parts, residuals, length_scale)
    if routes is not None and routes.excess is not None:
        # The residuals are large between two routes even near the optimum, so `gap` is too high.
        if routes.excess > _MAX_RELATIVE_EXCESS * routes.cost_scale:
            gap_warning = (
                f"the control is probably not optimal: its objective is {estimate.objective:.4g}, "
                f"and a direct optimization of the agents' paths saves {routes.excess:.2g} after "
                f"{trainer.iteration} iterations; raise seconds, iterations or hidden"
            )
    elif not gap <= _MAX_RELATIVE_GAP:
        gap_warning = (
            f"the control is probably not optimal: its objective is {estimate.objective:.4g}, with "
            f"residuals of {residuals.running:.3g} in the HJB equation and "
            f"{residuals.terminal:.3g} in the terminal condition after {trainer.iteration} "
            "iterations; raise seconds, iterations or hidden"
        )
    route_warning = None
    if routes is not None and routes.relative_saving >= _MAX_ROUTE_SAVING:
        route_warning = (
            f"the control is probably a local minimum: its objective is {estimate.objective:.4g}, "
            f"and other routes between the same endpoints cost {routes.saving:.2g} less after "
            f"{trainer.iteration} iterations; raise seconds, iterations or hidden"
        )
    failures = [*filter(None, (step_warning, gap_warning, route_warning, simulation_warning))]
    messages = [*failures, error_warning] if error_warning else failures
    for message in messages:
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    status = Status(converged=not failures, warnings=messages)
    return Solution(
        SolutionState(network, problem.initial, estimate, trainer.step_checks, status, simulation)
    )


def _check_diffusion_settings(problem: Problem, method: str) -> None:
    if method != "stochastic":
        raise InputValueError(
            f"diffusion={problem.diffusion} needs method='stochastic', because training then "
            f"finds a saddle point; got method={method!r}"
        )
    if has_bounded_support(problem.initial):
        raise InputValueError(
            f"diffusion={problem.diffusion} needs an initial density that is positive everywhere, "
            f"because a flow cannot enlarge its support; got {problem.initial.support}. "
            "Use a smooth approximation, or solve_on_grid"
        )


def _estimate_relative_gap(
    problem: Problem,
    network: ValueNetwork,
    parts: dict[str, float],
    residuals: Residuals,
    length_scale: float,
) -> float:
    """Return the excess cost as a fraction of the `parts` that have no arbitrary constant.

    Residuals that vary by r over a length l leave an unbalanced force r / l, and removing it would
    save (r / l)² / (2 transport_weight). Like the objective, this is quadratic in the velocity's
    error, so the ratio stays large when that error inflates the denominator.
    """
    gap = (sum(residuals) / length_scale) ** 2 / (2 * problem.transport_weight)
    divergence_names = {term.name for term in problem.target_terms}
    cost_scale = parts["transport"] + sum(abs(parts[name]) for name in divergence_names)
    # An entropy's zero depends on the unit of length, so it counts as one nat for each coordinate.
    entropy_weight = problem.entropy_weight + problem.transport_weight * problem.diffusion
    cost_scale += problem.features * entropy_weight
    # The last term keeps the denominator positive for a game whose optimal cost is zero.
    return gap / (cost_scale + network.cost_unit / 10)
