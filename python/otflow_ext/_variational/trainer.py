"""The training of `fit_log_density`. docs/variational.md describes its rules."""

import copy
import math
import time
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._tabular.history import ValidationRecord
from otflow_ext._training.loop import TrainingLoop
from otflow_ext._training.optimizer import apply_gradients_on_device, update_ema
from otflow_ext._training.soap import Soap
from otflow_ext._training.step_control import StepPolicy
from otflow_ext._training.step_controller import (
    MAX_TRAINING_STEPS,
    STEP_CHECK_INTERVAL,
    STEP_CHECK_ROW_COUNT,
    compute_step_errors,
)
from otflow_ext._variational.flow import VariationalFlow
from otflow_ext._variational.gaussians import TargetSamples
from otflow_ext._variational.objective import Objective
from otflow_ext._variational.report import VariationalReport
from otflow_ext._variational.target import OUTSIDE_PENALTY, Target, compute_elbo

_MIN_STEPS = 2
_MIN_STEP_TOLERANCE, _MAX_STEP_TOLERANCE = 0.003, 0.05  # nats
_SCHEDULE_POWER = 2  # The final error is mostly gradient noise, so the rate decays quadratically.
_MAX_GRADIENT_NORM = 3.0
_MAX_FACTOR_SIZE = 512  # of SOAP
_WARM_START_KL, _MAX_WARM_START_FRACTION = 0.2, 0.3  # Either ends the warm start.
_TAIL_NOISE_SCALE = 1.5
_VALIDATION_ROW_COUNT, _VALIDATION_COUNT = 512, 10
_MAX_VALIDATION_DEVIATION = 20.0  # nats below the median log weight
_CONVERGED_DEVIATION = 0.005  # of the log weights; the KL divergence is about half its square
_ROLLBACK_LOSS, _LR_REDUCTION_FACTOR = 1.0, 0.3


@torch.no_grad()
def compute_log_weights(flow: VariationalFlow, target: Target, noise: Tensor) -> Tensor:
    """Returns log p − log q at the samples of `noise`, or −∞ where that is not finite."""
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        x, logdet = flow.inverse(noise)
    log_weights = target.evaluate(x.double()) + logdet - compute_normal_log_prob(noise.double())
    return log_weights.nan_to_num(-math.inf, -math.inf, -math.inf)


class _Score(NamedTuple):
    """The validation ELBO, with outliers clipped and a penalty for samples outside the support."""

    value: float = -math.inf
    standard_error: float = 0.0

    @classmethod
    def from_log_weights(cls, log_weights: Tensor) -> "_Score":
        is_inside = log_weights.isfinite()
        minimum = log_weights[is_inside].median() - _MAX_VALIDATION_DEVIATION
        clipped = torch.where(is_inside, log_weights.clamp(min=minimum), log_weights)
        error = VariationalReport.from_log_weights(clipped).elbo_standard_error
        return cls(float(compute_elbo(clipped, OUTSIDE_PENALTY)), error)

    def compute_deficit(self, best: "_Score") -> float:
        """Returns how far this score is below `best`, beyond three standard errors."""
        if not math.isfinite(self.standard_error):
            return math.inf
        return best.value - self.value - 3 * math.hypot(self.standard_error, best.standard_error)


class Trainer:
    """Trains `model`, a copy of `flow`, and validates its moving average `ema_model`.

    On a GPU, the host reads the device only at step checks and validations.

    Args:
        flow: Its potential has random weights, which `model` starts from. They are set to zero, so
            that `flow` is a Gaussian until `apply_best_state`. It also receives the history.
        warm_start: If given, training first maximizes the likelihood of these samples, so that
            the flow has mass on each of their modes.
    """

    def __init__(
        self,
        flow: VariationalFlow,
        target: Target,
        warm_start: TargetSamples | None,
        batch_size: int,
        learning_rate: float,
    ) -> None:
        self.flow, self.target = flow, target
        self.batch_size, self.learning_rate = batch_size, learning_rate
        self.model, self._rollback_weights = copy.deepcopy(flow), copy.deepcopy(flow.state_dict())
        for parameter in flow.potential.parameters():
            parameter.detach().zero_()
        self.ema_model = copy.deepcopy(flow)
        self.parameters = _get_trained_parameters(self.model)
        self.ema_parameters = _get_trained_parameters(self.ema_model)
        self.objective, self.optimizer = Objective(self.model, target), self._create_optimizer()
        self.policy = StepPolicy(_MIN_STEPS, _MIN_STEPS, MAX_TRAINING_STEPS)
        self._warm_start = None if warm_start is None else self.objective.whiten_samples(warm_start)
        self._warm_start_kl: Tensor | float = math.inf  # on the last batch
        self._validation_noise = self.sample_noise(_VALIDATION_ROW_COUNT)
        self._best_score = _Score()
        self._best_state: tuple[int, dict[str, Tensor]] | None = None  # record index and weights
        self._skip_count = torch.zeros((), dtype=torch.int64, device=flow.potential.A.device)

    def sample_noise(self, row_count: int) -> Tensor:
        weight = self.flow.potential.A
        return torch.randn(row_count, self.flow.features, dtype=weight.dtype, device=weight.device)

    def train_model(self, loop: TrainingLoop, report_row_count: int) -> str:
        """Trains until the budget is spent or the flow matches, and returns `History.stopped`."""
        history = self.flow.history
        is_converged = self._run_validation(loop, report_row_count)
        history.gaussian_nll, validated_count = history.validation_nll, 0
        if is_converged:
            return "converged"
        for iteration in loop:
            self.train_iteration(loop)
            if iteration % STEP_CHECK_INTERVAL == 0:
                self._check_steps()
                if self._warm_start_kl < _WARM_START_KL:
                    self._warm_start = None
            due_count = int(_VALIDATION_COUNT * loop.spent_fraction)
            if validated_count < due_count < _VALIDATION_COUNT:
                validated_count = due_count
                if self._run_validation(loop, report_row_count):
                    return "converged"
        if loop.iteration > history.records[-1].iteration:
            self._run_validation(loop, report_row_count)
        return "iterations" if loop.iteration == loop.budget.iterations else "seconds"

    def train_iteration(self, loop: TrainingLoop) -> None:
        objective, steps = self.objective, self.policy.steps
        self.optimizer.zero_grad()
        if loop.spent_fraction > _MAX_WARM_START_FRACTION:
            self._warm_start = None
        if self._warm_start is not None:
            batch = self._warm_start.sample_batch(self.batch_size)
            self._warm_start_kl = objective.backpropagate_forward_kl(batch, steps)
        else:
            # Most of the final error is in the tails, so about one coordinate a row is widened.
            noise = self.sample_noise(self.batch_size)
            is_widened = torch.rand_like(noise) < 1 / max(2, noise.shape[1])
            noise = torch.where(is_widened, _TAIL_NOISE_SCALE * noise, noise)
            objective.backpropagate_reverse_kl(noise, steps)
        rate = self.learning_rate * loop.learning_rate_factor**_SCHEDULE_POWER
        scalars = rate, self.optimizer.get_bias_correction(), _MAX_GRADIENT_NORM
        self._skip_count += ~apply_gradients_on_device(self.optimizer, *scalars)
        self.optimizer.finish_step()
        update_ema(self.ema_parameters, self.parameters, loop.iteration)

    def apply_best_state(self) -> None:
        """Copies the best validated weights into `flow`. It is safe to call after Ctrl-C."""
        history = self.flow.history
        history.skipped_steps = int(self._skip_count)
        if self._best_state is not None:
            history.best, weights = self._best_state
            self.flow.load_state_dict(weights)
        self.flow.training_steps = history.records[history.best].steps

    def _create_optimizer(self) -> Soap:
        return Soap([{"params": self.parameters}], 0, max_factor_size=_MAX_FACTOR_SIZE)

    @torch.no_grad()
    def _check_steps(self) -> None:
        latent_flow, steps = self.model.latent_flow, self.policy.steps
        rows = latent_flow.generate(self.sample_noise(STEP_CHECK_ROW_COUNT), steps=steps)
        self.policy.update_steps(float(compute_step_errors(latent_flow, rows, None, steps).mean()))

    def _run_validation(self, loop: TrainingLoop, report_row_count: int) -> bool:
        """Scores `ema_model`, and updates the best weights. Returns whether it has converged."""
        start_time, records = time.monotonic(), self.flow.history.records
        log_weights = compute_log_weights(self.ema_model, self.target, self._validation_noise)
        elbo, score = float(compute_elbo(log_weights)), _Score.from_log_weights(log_weights)
        # The time limit must also cover the final validation and the report.
        row_seconds = (time.monotonic() - start_time) / _VALIDATION_ROW_COUNT
        loop.reserved_seconds = row_seconds * (_VALIDATION_ROW_COUNT + report_row_count)
        loop.status_text = f"iteration {loop.iteration}, ELBO {elbo:.3f}"
        record = ValidationRecord(
            iteration=loop.iteration,
            seconds=loop.measure_seconds(),
            training_nll=math.nan,
            validation_nll=-elbo,
            fixed_step_nll=math.nan,
            steps=self.policy.steps,
        )
        records.append(record)
        # Keep the step error well below the spread of the log weights, which it adds to.
        tolerance = score.standard_error * math.sqrt(_VALIDATION_ROW_COUNT) / 4
        self.policy.tolerance = min(max(tolerance, _MIN_STEP_TOLERANCE), _MAX_STEP_TOLERANCE)
        # A later average is usually better, so only a significant deficit rejects it.
        if (deficit := score.compute_deficit(self._best_score)) <= 0:
            self._best_score = max(score, self._best_score)
            self._best_state = len(records) - 1, copy.deepcopy(self.ema_model.state_dict())
            if loop.iteration:  # The Gaussian's zero potential has no gradient.
                _, self._rollback_weights = self._best_state
        elif deficit > _ROLLBACK_LOSS and self._warm_start is None:
            self._rollback_and_reduce_lr()
        return deficit <= 0 and bool(log_weights.std() < _CONVERGED_DEVIATION)

    def _rollback_and_reduce_lr(self) -> None:
        self.model.load_state_dict(self._rollback_weights)
        self.ema_model.load_state_dict(self._rollback_weights)
        self.learning_rate *= _LR_REDUCTION_FACTOR
        self.optimizer = self._create_optimizer()


def _get_trained_parameters(flow: VariationalFlow) -> list[Tensor]:
    return [*flow.potential.parameters(), *flow.couplings.parameters()]
