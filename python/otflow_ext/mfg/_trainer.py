"""Stochastic and quasi-Newton training of a value network, with control of the RK4 step count."""

import contextlib
import copy
import functools
import math
import time
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from otflow_ext._training.budget import TrainingBudget
from otflow_ext._training.device_loop import DeviceLoop
from otflow_ext._training.optimizer import (
    clip_gradients,
    clip_or_zero_gradients,
    compute_gradient_norm,
    get_gradients,
)
from otflow_ext._training.schedule import compute_trapezoid_factor
from otflow_ext._training.soap import Soap
from otflow_ext._training.step_control import StepPolicy, evaluate_step_doubling
from otflow_ext._utils.devices import is_asynchronous
from otflow_ext._utils.seeding import seed_global_generators
from otflow_ext.mfg._deadline import MAX_CHUNK_VALUES, MIN_ROWS, Deadline
from otflow_ext.mfg._deferred_checks import defer_checks
from otflow_ext.mfg._errors import DivergenceError, SolverError
from otflow_ext.mfg._evaluation import CostSample
from otflow_ext.mfg._problem import MAX_FEATURES, Agents, Problem
from otflow_ext.mfg._rollout import simulate_agents
from otflow_ext.mfg._route_search import Routes, find_cheaper_routes
from otflow_ext.mfg._route_targets import RouteTargets
from otflow_ext.mfg._value_network import ValueNetwork

_STEP_CHECK_ROWS = 512
# Limits on the step error: the relative change of the cost when the steps are doubled.
_INITIAL_STEP_TOLERANCE, _FINAL_STEP_TOLERANCE = 1e-2, 5e-4
_REROUTED_FINAL_STEP_TOLERANCE = 5e-3  # The penalty of `RouteTargets` limits the overfitting.
_ROLLBACK_THRESHOLD = 0.05

# The final evaluation costs about as much as a step check on this many rows.
_RESERVED_ROWS = 40 * _STEP_CHECK_ROWS
_MIN_LOSS_EVALUATIONS = 20  # Under a deadline, the batch shrinks until this many fit.
_TERMINAL_RAMP_FRACTION = 0.4

_LEARNING_RATE = 0.015
# Noise in the weights accumulates over the inputs, so beyond these input counts the learning rate
# falls in proportion. The quadratic term is most sensitive: its noise grows with distance.
_QUADRATIC_FULL_RATE_INPUTS, _FULL_RATE_INPUTS = 5, 51
_STOCHASTIC_CHECK_INTERVAL, _QUASI_NEWTON_CHECK_INTERVAL = 50, 20

# A route search follows the first step check after each of these fractions of training, if enough
# iterations remain to remove the error of the regression on its paths.
_SEARCH_FRACTIONS, _MIN_REROUTED_ITERATIONS = (0.05, 0.1, 0.2, 0.4, 0.6), 150
_MIN_REROUTING_SAVING = 0.003
_SEARCH_TIME_FRACTION = 0.2  # of the remaining time, for a search and again for the regression
_REGRESSION_ITERATIONS = 1000
_MIN_REROUTED_STEPS = 8  # With fewer, a wall can lie between two stages and add no cost.
# At the full rate, gradient noise moves the split between two routes by tens of percent.
_REROUTED_LEARNING_RATE = 0.3 * _LEARNING_RATE


class TrainingSettings(NamedTuple):
    """Validated arguments of `solve`."""

    method: str
    iterations: int
    batch_size: int
    steps: int
    max_steps: int
    hjb_weight: float
    terminal_hjb_weight: float


class StepCheck(NamedTuple):
    """The mean training cost of new agents, in `steps` steps (`coarse`) and twice as many."""

    iteration: int
    steps: int
    coarse: float
    fine: float


class _SoapRun:
    """The state of stochastic training until the weights are rolled back or rerouted."""

    def __init__(
        self, network: ValueNetwork, first_iteration: int, learning_rate: float = _LEARNING_RATE
    ) -> None:
        potential, groups = network.potential, []
        for name, weight in network.named_parameters():
            is_quadratic = name.endswith((".A", ".matrices"))
            max_inputs = _QUADRATIC_FULL_RATE_INPUTS if is_quadratic else _FULL_RATE_INPUTS
            base_lr = learning_rate * min(1.0, max_inputs / len(potential.A))
            groups.append({"params": [weight], "base_lr": base_lr})
        self.optimizer = Soap(
            groups,
            weight_decay=0.0,
            precondition_frequency=10,
            precondition_1d=True,
            max_factor_size=MAX_FEATURES + 1,
        )
        self.first_iteration = first_iteration
        self.mean_norm = potential.A.new_zeros((), dtype=torch.float64)
        self.is_valid = potential.A.new_ones((), dtype=torch.bool)  # on a GPU: no check has failed

    def compute_lr_factor(self, iteration: int, spent_fraction: float) -> float:
        return compute_trapezoid_factor(iteration - self.first_iteration + 1, spent_fraction)

    def set_lr_factor(self, factor: Tensor | float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = group["base_lr"] * factor

    def update_max_norm(self, norm: Tensor) -> Tensor:
        """Return the limit for a gradient of `norm`, and add the clipped norm to `mean_norm`.

        The gradient of one agent between two routes can exceed that of the whole batch.
        """
        norm, mean, has_mean = norm.double(), self.mean_norm, self.mean_norm > 0
        max_norm = torch.where(has_mean, 2 * mean, norm)
        mean.add_(torch.where(has_mean, 0.05 * (norm.minimum(max_norm) - mean), norm))
        return max_norm


def _compute_terminal_ramp(spent_fraction: float) -> float:
    """Return the factor of the terminal penalty.

    That penalty is not smooth at zero, which makes a local minimum of any velocity that satisfies
    it, such as zero when the target is the initial density.
    """
    return min(1, spent_fraction / _TERMINAL_RAMP_FRACTION)


class Trainer:
    """Trains `network` in place, until `settings.iterations` or shortly before `deadline`."""

    def __init__(
        self,
        problem: Problem,
        network: ValueNetwork,
        settings: TrainingSettings,
        deadline: Deadline,
        progress_bar: "tqdm[Any]",
    ) -> None:
        self.problem, self.network, self.settings = problem, network, settings
        self.parameters: list[torch.Tensor] = list(network.parameters())
        self.deadline, self.progress_bar = deadline, progress_bar
        self.step_controller = StepPolicy(settings.steps, settings.steps, settings.max_steps)
        self.step_checks: list[StepCheck] = []
        self.search_fractions = list(_SEARCH_FRACTIONS)  # those that are still pending
        self.route_targets: RouteTargets | None = None  # None until a search finds cheaper routes
        self.last_valid_state = copy.deepcopy(network.state_dict())
        self.iteration, self.reserved_seconds, self.loss_seconds = 0, 0.0, 0.0
        self.batch_size, self.check_row_count = settings.batch_size, _STEP_CHECK_ROWS
        self.device_loop = DeviceLoop(problem.device) if is_asynchronous(problem.device) else None
        if deadline.end < math.inf:
            self._fit_sizes_to_deadline()
        self.start_time = time.monotonic()

    def train(self) -> str | None:
        """Train, and return a warning message if the final step error exceeds its tolerance."""
        while self._get_spent_fraction() < 1:
            try:
                (self._run_soap if self.settings.method == "stochastic" else self._run_lbfgs)()
            except DivergenceError as error:
                if not self.step_controller.multiply_steps(2):
                    message = f"training failed with max_steps={self.settings.max_steps}: {error}"
                    raise SolverError(message) from None
                self.network.load_state_dict(self.last_valid_state)
        if self._measure_step_error() <= _INITIAL_STEP_TOLERANCE:
            return None
        check = self.step_checks[-1]
        return (
            f"the training cost is {check.coarse:.4g} with steps={check.steps} but "
            f"{check.fine:.4g} with steps={2 * check.steps}. The reported objective is accurate, "
            "but it may be far from the minimum; raise max_steps, hjb_weight, seconds or iterations"
        )

    def search_routes(self, min_saving: float, deadline: Deadline) -> Routes | None:
        """Run `find_cheaper_routes`, without advancing the random generators."""
        problem, steps = self.problem, self.step_controller.steps
        with seed_global_generators(torch.initial_seed() ^ self.iteration, problem.device):
            return find_cheaper_routes(problem, self.network, steps, min_saving, deadline)

    def _fit_sizes_to_deadline(self) -> None:
        """Time the loss on `MIN_ROWS` rows, without advancing the random generators."""
        with seed_global_generators(0, self.problem.device), contextlib.suppress(DivergenceError):
            if self.device_loop is not None:  # A GPU's first call loads and tests its kernels.
                self._compute_gradient(self.problem.sample_agents(MIN_ROWS), 0.0)
            start = time.monotonic()
            self._compute_gradient(self.problem.sample_agents(MIN_ROWS), 0.0)
            row_seconds = max((time.monotonic() - start) / MIN_ROWS, 1e-9)
            seconds_per_loss = self.deadline.remaining_seconds / _MIN_LOSS_EVALUATIONS
            max_rows = max(MIN_ROWS, int(seconds_per_loss / row_seconds))
            self.batch_size = min(self.batch_size, max_rows)
            self.check_row_count = min(_STEP_CHECK_ROWS, max_rows)
            self.loss_seconds = row_seconds * self.batch_size
            self.reserved_seconds = _RESERVED_ROWS * row_seconds

    def _get_training_seconds(self) -> float:
        """Return the time for all of training, which leaves up to a third for the evaluation."""
        seconds = max(self.deadline.end - self.start_time, 1e-9)
        return seconds - min(self.reserved_seconds, seconds / 3)

    def _get_remaining_seconds(self) -> float:
        return max(0.0, self.start_time + self._get_training_seconds() - time.monotonic())

    def _get_spent_fraction(self) -> float:
        budget = TrainingBudget(self.settings.iterations, self._get_training_seconds())
        elapsed_seconds = time.monotonic() - self.start_time if self.iteration else 0.0
        return budget.compute_spent_fraction(self.iteration, elapsed_seconds)

    def _advance_iteration_count(self, count: int) -> None:
        if not self.iteration:  # The first iteration includes one-time set-up.
            self.start_time = time.monotonic()
        self.iteration += count
        self.progress_bar.update(count)

    def _backpropagate_loss(self, agents: Agents, ramp: Tensor | float) -> tuple[Tensor, Tensor]:
        """Set the parameters' gradients. Return the loss and the norm of its gradient."""
        network, settings = self.network, self.settings
        network.zero_grad()
        rollout = simulate_agents(self.problem, network, agents, self.step_controller.steps)
        terminal_weight = settings.terminal_hjb_weight and ramp * settings.terminal_hjb_weight
        loss = rollout.compute_loss(network, settings.hjb_weight, terminal_weight)
        if self.route_targets is not None:
            loss = loss + self.route_targets.compute_penalty(network)
        loss = loss / network.cost_unit
        density_parameters = []
        if network.density_network is not None and rollout.density_loss is not None:
            density_parameters = list(network.density_network.parameters())
            rollout.density_loss.backward(inputs=density_parameters, retain_graph=True)
        # Without `inputs`, the weights of a user's flow or cost would accumulate gradients.
        excluded = set(density_parameters)
        loss.backward(inputs=[weight for weight in self.parameters if weight not in excluded])
        return loss.detach(), compute_gradient_norm(get_gradients(self.parameters))

    def _compute_gradient(self, agents: Agents, spent_fraction: float) -> tuple[float, Tensor]:
        """Run and time `_backpropagate_loss`, and raise if a result is not finite."""
        start = time.monotonic()
        loss, norm = self._backpropagate_loss(agents, _compute_terminal_ramp(spent_fraction))
        if not math.isfinite(norm.item() + loss.item()):
            message = f"the loss or its gradient is NaN or infinite for {self.problem.costs}"
            raise DivergenceError(message)
        self.loss_seconds = time.monotonic() - start
        return loss.item(), norm

    def _measure_step_error(self) -> float:
        """Record a `StepCheck`, and return its step error, or NaN if the paths diverge."""
        start, steps = time.monotonic(), self.step_controller.steps
        sample = CostSample(self.problem, self.check_row_count, exact_costs=False)
        coarse, fine = evaluate_step_doubling(
            lambda count: float(sample.compute_total_costs(self.network, count).mean()), steps
        )
        self.step_checks.append(StepCheck(self.iteration, steps, coarse, fine))
        self.progress_bar.set_postfix(cost=f"{fine:.4g}", steps=steps, refresh=False)
        self.reserved_seconds = _RESERVED_ROWS * (time.monotonic() - start) / self.check_row_count
        return abs(fine - coarse) / self.network.get_error_scale(fine)

    def _check_step_error(self) -> None:
        """Save the weights, add steps or request a rollback, depending on the step error."""
        step_error, remaining_fraction = self._measure_step_error(), 1 - self._get_spent_fraction()
        is_rerouted = self.route_targets is not None
        final_tolerance = _REROUTED_FINAL_STEP_TOLERANCE if is_rerouted else _FINAL_STEP_TOLERANCE
        if step_error <= final_tolerance + _INITIAL_STEP_TOLERANCE * remaining_fraction**2:
            self.last_valid_state = copy.deepcopy(self.network.state_dict())
        elif step_error <= _ROLLBACK_THRESHOLD:
            self.step_controller.multiply_steps(1.5)
        elif self.step_controller.steps < self.settings.max_steps:
            # These weights would also overfit a larger step count, so `train` rolls them back.
            raise DivergenceError(f"doubling the steps changes the cost by {step_error:.0%}")

    def _reroute_agents(self) -> bool:
        """Search for routes if that is due, and return whether `route_targets` changed."""
        spent_fraction, pending = self._get_spent_fraction(), self.search_fractions
        self.search_fractions = [fraction for fraction in pending if fraction > spent_fraction]
        if self.search_fractions == pending:
            return False
        if self.iteration * (1 / spent_fraction - 1) < _MIN_REROUTED_ITERATIONS:
            return False
        seconds = _SEARCH_TIME_FRACTION * self._get_remaining_seconds()
        # Existing targets are replaced at any saving, because the agents' endpoints have moved.
        min_saving = _MIN_REROUTING_SAVING if self.route_targets is None else 0.0
        if (routes := self.search_routes(min_saving, Deadline(seconds))) is None:
            return False
        self.route_targets = RouteTargets(self.problem, routes)
        if routes.relative_saving >= _MIN_REROUTING_SAVING:
            self._fit_velocity(self.route_targets, TrainingBudget(_REGRESSION_ITERATIONS, seconds))
            self.last_valid_state = copy.deepcopy(self.network.state_dict())
        if (steps := self.step_controller.steps) < _MIN_REROUTED_STEPS:
            self.step_controller.multiply_steps(_MIN_REROUTED_STEPS / steps)
        return True

    def _fit_velocity(self, targets: RouteTargets, budget: TrainingBudget) -> None:
        """Regress the flow's velocity on `targets`."""
        run = _SoapRun(self.network, 0)
        start, iteration, spent_fraction = time.monotonic(), 0, 0.0
        while spent_fraction < 1:
            self.network.zero_grad()
            targets.compute_regression_loss(self.network).backward()
            run.set_lr_factor(run.compute_lr_factor(iteration, spent_fraction))
            run.optimizer.step()
            iteration += 1
            spent_fraction = budget.compute_spent_fraction(iteration, time.monotonic() - start)

    def _run_soap(self) -> None:
        """Run SOAP on a new batch for each iteration. Return early after rerouting."""
        learning_rate = _LEARNING_RATE if self.route_targets is None else _REROUTED_LEARNING_RATE
        run = _SoapRun(self.network, self.iteration, learning_rate)
        while (spent_fraction := self._get_spent_fraction()) < 1:
            if self.device_loop is None:
                self._run_soap_iteration(run, spent_fraction)
            else:
                self._queue_soap_iterations(self.device_loop, run, spent_fraction)
            if self.iteration % _STOCHASTIC_CHECK_INTERVAL == 0:
                self._check_step_error()
                if self._reroute_agents():
                    return

    def _run_soap_iteration(self, run: _SoapRun, spent_fraction: float) -> None:
        agents = self.problem.sample_agents(self.batch_size)
        _, norm = self._compute_gradient(agents, spent_fraction)
        clip_gradients(
            get_gradients(self.parameters), norm.item(), run.update_max_norm(norm).item()
        )
        run.set_lr_factor(run.compute_lr_factor(self.iteration, spent_fraction))
        run.optimizer.step()
        self._advance_iteration_count(1)

    def _queue_soap_iterations(
        self, loop: DeviceLoop, run: _SoapRun, spent_fraction: float
    ) -> None:
        """Run iterations up to the next step check, and raise the error of the first that fails."""
        first_iteration, batches = self.iteration, self._sample_batches()
        update = functools.partial(self._update_on_device, run)
        for agents in batches:
            scalars = (
                run.compute_lr_factor(self.iteration, spent_fraction),
                run.optimizer.get_bias_correction(),
                _compute_terminal_ramp(spent_fraction),
            )
            loop.queue_iteration(update, (self.step_controller.steps, run), *scalars, *agents)
            run.optimizer.finish_step()
            self._advance_iteration_count(1)
            if (spent_fraction := self._get_spent_fraction()) == 1:
                break
        for index, (is_valid,) in enumerate(loop.read_results()):
            if not is_valid:
                self._advance_iteration_count(first_iteration + index - self.iteration)
                # The weights are still those of that iteration, so this repeats it with its checks.
                self._compute_gradient(batches[index], spent_fraction)
                raise DivergenceError(f"the costs {self.problem.costs} overflow")

    def _sample_batches(self) -> list[Agents]:
        """Sample up to the next step check at once, because a distribution may synchronize."""
        count = min(
            _STOCHASTIC_CHECK_INTERVAL - self.iteration % _STOCHASTIC_CHECK_INTERVAL,
            MAX_CHUNK_VALUES // (self.batch_size * self.problem.features),
            self._get_remaining_seconds() / max(self.loss_seconds, 1e-9),
        )
        agents = self.problem.sample_agents(max(1, int(count)) * self.batch_size)
        return list(map(Agents, *(tensor.split(self.batch_size) for tensor in agents)))

    def _update_on_device(
        self,
        run: _SoapRun,
        lr_factor: Tensor,
        bias_correction: Tensor,
        ramp: Tensor,
        *agents: Tensor,
    ) -> Tensor:
        """Update the weights unless this or an earlier iteration failed. Return [`is_valid`]."""
        with defer_checks() as conditions:
            loss, norm = self._backpropagate_loss(Agents(*agents), ramp)
        run.is_valid.logical_and_(torch.stack([*conditions, (loss + norm).isfinite()]).all())
        gradients = get_gradients(self.parameters)
        clip_or_zero_gradients(gradients, norm, run.update_max_norm(norm), run.is_valid)
        run.set_lr_factor(lr_factor * run.is_valid)
        run.optimizer.update_parameters(bias_correction)
        return run.is_valid[None].clone()

    def _run_lbfgs(self) -> None:
        """Run L-BFGS, on a new sample after each step check so that it cannot overfit one."""
        optimizer = torch.optim.LBFGS(
            self.parameters, history_size=100, line_search_fn="strong_wolfe"
        )
        while self._get_spent_fraction() < 1:
            self._minimize_on_sample(optimizer)
            self._check_step_error()
            if self._reroute_agents():
                return
            # The history carries over, but the next curvature pair would subtract the gradients
            # of two samples. L-BFGS discards a pair whose step length `t` is zero.
            for state in optimizer.state.values():
                state["t"] = 0.0

    def _minimize_on_sample(self, optimizer: torch.optim.LBFGS) -> None:
        agents = self.problem.sample_agents(self.batch_size)
        spent_fraction = self._get_spent_fraction()
        losses: list[float] = []

        def compute_loss() -> float:
            try:
                loss, _ = self._compute_gradient(agents, spent_fraction)
            except DivergenceError:
                if not losses:
                    raise
                # The line search shortens its step after a high loss, but not after NaN.
                self.network.zero_grad()
                return losses[0] + 10 * (1 + abs(losses[0]))
            losses.append(loss)
            return loss

        evaluations_in_time = 1 + self._get_remaining_seconds() / max(self.loss_seconds, 1e-9)
        remaining_count = self.settings.iterations - self.iteration
        count = int(min(_QUASI_NEWTON_CHECK_INTERVAL, remaining_count, evaluations_in_time))
        max_eval = int(min(3 * count + 25, 1 + evaluations_in_time))
        optimizer.param_groups[0].update(max_iter=count, max_eval=max_eval)
        optimizer.step(compute_loss)
        self._advance_iteration_count(count)
