"""The training loop of `fit`. docs/fitting.md describes its rules."""

import contextlib
import copy
import dataclasses
import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from otflow_ext._tabular.batches import EMBEDDING_STREAM, Batch, BatchSampler, Dataset
from otflow_ext._tabular.checkpoint import Checkpoint
from otflow_ext._tabular.device_batches import select_batch_source
from otflow_ext._tabular.embedding.training import copy_buffers
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.history import ValidationRecord
from otflow_ext._tabular.objective import (
    Objective,
    compute_initial_nll,
    compute_outlier_nll,
    compute_step_error,
    compute_validation_nll,
)
from otflow_ext._tabular.parameter_groups import (
    count_inputs,
    create_optimizer,
    get_trained_parameters,
)
from otflow_ext._tabular.training_state import TrainingProgress, TrainingState
from otflow_ext._tabular.transforms.context_network import choose_dropout_rate
from otflow_ext._training.budget import TrainingBudget
from otflow_ext._training.clock import TrainingClock
from otflow_ext._training.device_loop import DeviceLoop
from otflow_ext._training.distributed import DistributedContext
from otflow_ext._training.optimizer import (
    apply_gradients_on_device,
    compute_ema_weight,
    step_optimizer,
    update_ema,
    update_ema_on_device,
)
from otflow_ext._training.schedule import compute_decay_factor, compute_warmup_factor
from otflow_ext._training.step_controller import STEP_CHECK_INTERVAL, STEP_CHECK_ROW_COUNT
from otflow_ext._utils.devices import is_asynchronous
from otflow_ext._utils.seeding import seed_global_generators

_MAX_VALIDATION_STEP_ERROR = 0.03  # nats, between the fixed-step and error-controlled scores
_FIXED_STEP_ROW_COUNT = 512  # of the validation rows, which estimate that difference
_MAX_GRADIENT_NORM = 3.0
_MIN_IMPROVEMENT = 0.003  # nats
_LR_REDUCTION_FACTOR, _MAX_LR_REDUCTIONS = 0.3, 2
_MAX_CONSECUTIVE_SKIPS = 10
CHECKPOINT_SECONDS = 5.0


class Trainer:
    """Trains `model`, a copy of `best_model`, and validates its moving average `ema_model`.

    `best_model` starts as the Gaussian fit, whose zero potential has no gradient, so `model` starts
    from `initial_weights`. `best_model` receives the history and the best validated weights.

    On a GPU, `device_loop` queues the iterations, and the host reads their results only at step
    checks, validations and checkpoints.
    """

    def __init__(
        self,
        best_model: FittedFlow,
        initial_weights: dict[str, Tensor],
        sampler: BatchSampler,
        learning_rate: float,
        distributed: DistributedContext,
    ) -> None:
        self.best_model, self.sampler = best_model, sampler
        self.learning_rate, self.distributed = learning_rate, distributed
        self.model, self.ema_model = copy.deepcopy(best_model), copy.deepcopy(best_model)
        self.model.load_state_dict(self.model.state_dict() | initial_weights)
        embedded = sampler.table.embedded_context
        self.embedded = embedded and embedded.move_rows(distributed.device)
        dropout_rate = choose_dropout_rate(
            sampler.effective_training_count, count_inputs(self.model)
        )
        self.objective = distributed.wrap_module(Objective(self.model, dropout_rate, self.embedded))
        self.parameters = get_trained_parameters(self.model)
        self.ema_parameters = get_trained_parameters(self.ema_model)
        self.optimizer = create_optimizer(self.model, self.sampler)
        self.batch_source = select_batch_source(sampler, distributed.device)
        self.device_loop: DeviceLoop | None = None
        if is_asynchronous(distributed.device):
            # A replay would skip the host code of DistributedDataParallel and of an embedding.
            use_graph = distributed.world_size == 1 and embedded is None
            self.device_loop = DeviceLoop(distributed.device, use_graph)
        self.progress = TrainingProgress()
        self.best_state: tuple[int, dict[str, Tensor]] | None = None  # record index and weights
        self.initial_nll = compute_initial_nll(
            best_model, self._embed_rows(best_model, sampler.validation_set), distributed.device
        )
        nll = float(self.initial_nll.mean())
        self._append_record(nll, fixed_step_nll=nll)

    def copy_state(self) -> TrainingState:
        """Returns a snapshot that shares no memory with the trainer."""
        self._record_queued_iterations()
        return TrainingState(
            progress=dataclasses.replace(self.progress),
            history=copy.deepcopy(self.best_model.history),
            initial_nll=self.initial_nll.clone(),
            optimizer_state=_copy_to_cpu(self.optimizer.state_dict()),
            best_weights=_copy_to_cpu(self.best_model.state_dict()),
            model_weights=_copy_to_cpu(self.model.state_dict()),
            ema_weights=_copy_to_cpu(self.ema_model.state_dict()),
        )

    def load_state(self, state: TrainingState) -> None:
        """Continues from `state`, whose progress and history the trainer then modifies."""
        self.progress, self.initial_nll = state.progress, state.initial_nll
        self.best_model.history = state.history
        self.best_model.training_steps = state.progress.steps
        self.optimizer.load_state_dict(state.optimizer_state)
        self.best_model.load_state_dict(state.best_weights)
        self.model.load_state_dict(state.model_weights)
        self.ema_model.load_state_dict(state.ema_weights)

    def train_model(
        self,
        budget: TrainingBudget,
        start_time: float,
        report_progress: Callable[[float], None],
        checkpoint: Checkpoint | None,
    ) -> str:
        """Trains until `budget` is spent or the score converges, and returns `History.stopped`.

        Args:
            budget: Its limits include the iterations and seconds of a loaded state.
            start_time: The `time.monotonic` from which this run's time counts.
            report_progress: Called with the spent fraction of `budget`.
            checkpoint: Written every `CHECKPOINT_SECONDS`. Its `state` is also updated after
                each validation.
        """
        progress = self.progress
        resumed_seconds = checkpoint_seconds = progress.elapsed_seconds

        is_time_shared = budget.seconds is not None and self.distributed.world_size > 1
        clock = TrainingClock(
            lambda: resumed_seconds + time.monotonic() - start_time,
            self.distributed if is_time_shared else None,
        )

        while progress.lr_reduction_count <= _MAX_LR_REDUCTIONS:
            read_clock = (
                clock.measure_seconds if self._can_read_device() else clock.estimate_seconds
            )
            progress.elapsed_seconds = read_clock(progress.iteration)
            # The time limit must also cover the final validation.
            committed_seconds = progress.elapsed_seconds + 1.2 * progress.validation_seconds
            spent_fraction = budget.compute_spent_fraction(progress.iteration, committed_seconds)
            report_progress(spent_fraction)
            should_validate = self._is_validation_due(budget, spent_fraction)
            if should_validate:
                self._record_queued_iterations()
                progress.elapsed_seconds = start = clock.measure_seconds(progress.iteration)
                self._run_validation()
                progress.elapsed_seconds = clock.measure_seconds(progress.iteration)
                progress.validation_seconds = progress.elapsed_seconds - start
            elif spent_fraction < 1:
                with self._seed_embedding():
                    self._train_iteration(spent_fraction)
                if self._can_read_device():
                    self._check_skipped_iterations()
                if progress.iteration % STEP_CHECK_INTERVAL == 0:
                    progress.update_steps(self._measure_step_error())
            self.best_model.training_steps = progress.steps
            if spent_fraction == 1:
                has_iterations_left = progress.iteration < (budget.iterations or math.inf)
                return "seconds" if has_iterations_left else "iterations"
            should_write = progress.elapsed_seconds - checkpoint_seconds >= CHECKPOINT_SECONDS
            if checkpoint and (should_write or should_validate):
                checkpoint.state = self.copy_state()
                if should_write:
                    checkpoint_seconds = progress.elapsed_seconds
                    checkpoint.write_files(self.best_model)
        return "converged"

    def apply_best_state(self) -> None:
        """Copies `best_state` into `best_model`. It is safe to repeat after Ctrl-C."""
        if self.best_state is not None:
            self.best_model.history.best, weights = self.best_state
            self.best_model.load_state_dict(weights)

    def _embed_rows(self, model: FittedFlow, rows: Dataset) -> Dataset:
        if self.embedded is None:
            return rows
        return rows._replace(context=self.embedded.fill_placeholder(model.embedding, rows.context))

    def _seed_embedding(self) -> contextlib.AbstractContextManager[None]:
        """Makes the random layers of an embedding depend only on the seed, iteration and rank."""
        if self.embedded is None:
            return contextlib.nullcontext()
        seed = self.sampler.derive_seed(EMBEDDING_STREAM, self.progress.iteration)
        return seed_global_generators(seed ^ self.distributed.rank, self.distributed.device)

    def _can_read_device(self) -> bool:
        """Whether a read is free, or shares the synchronization of a step check."""
        return self.device_loop is None or self.progress.iteration % STEP_CHECK_INTERVAL == 0

    def _train_iteration(self, spent_fraction: float) -> None:
        progress, optimizer = self.progress, self.optimizer
        batch = self.batch_source.get_batch(progress.iteration)
        shard = Batch(*map(self.distributed.get_shard, batch))
        progress.iteration += 1
        learning_rate = (
            self.learning_rate
            * compute_warmup_factor(progress.iteration)
            * compute_decay_factor(spent_fraction)
            * _LR_REDUCTION_FACTOR**progress.lr_reduction_count
        )
        if self.device_loop is not None:
            scalars = (
                learning_rate,
                optimizer.get_bias_correction(),
                compute_ema_weight(progress.iteration),
            )
            key = progress.steps, optimizer
            self.device_loop.queue_iteration(self._update_on_device, key, *scalars, *shard)
            optimizer.finish_step()
            return
        loss, nll_sum = self._compute_loss(shard)
        if is_finite := step_optimizer(optimizer, loss, learning_rate, _MAX_GRADIENT_NORM):
            update_ema(self.ema_parameters, self.parameters, progress.iteration)
        self._record_iteration(is_finite, float(nll_sum))

    def _compute_loss(self, shard: Batch) -> tuple[Tensor, Tensor]:
        """Returns this rank's loss, and the sum of the NLL over the whole batch."""
        loss_sum, nll_sum = self.objective(*shard, self.progress.steps)
        self.distributed.all_reduce_in_place(nll_sum)
        # DistributedDataParallel divides the gradient by `world_size`.
        return loss_sum * (self.distributed.world_size / self.sampler.batch_size), nll_sum

    def _update_on_device(
        self, learning_rate: Tensor, bias_correction: Tensor, ema_weight: Tensor, *shard: Tensor
    ) -> Tensor:
        """Updates the weights, and returns the arguments of `_record_iteration` as a vector."""
        self.optimizer.zero_grad()
        loss, nll_sum = self._compute_loss(Batch(*shard))
        loss.backward()
        is_finite = apply_gradients_on_device(
            self.optimizer, learning_rate, bias_correction, _MAX_GRADIENT_NORM
        )
        update_ema_on_device(self.ema_parameters, self.parameters, ema_weight * is_finite)
        return torch.stack([is_finite.to(nll_sum.dtype), nll_sum])

    def _record_iteration(self, is_finite: bool, nll_sum: float) -> None:
        progress = self.progress
        if is_finite:
            progress.consecutive_skip_count = 0
            progress.training_nll_sum += nll_sum
            progress.training_row_count += self.sampler.batch_size
        else:
            self.best_model.history.skipped_steps += 1
            progress.consecutive_skip_count += 1

    def _record_queued_iterations(self) -> None:
        """Waits for the device. It uses no collective operation, so one rank alone may call it."""
        for is_finite, nll_sum in self.device_loop.read_results() if self.device_loop else ():
            self._record_iteration(bool(is_finite), nll_sum)

    def _check_skipped_iterations(self) -> None:
        self._record_queued_iterations()
        if self.progress.consecutive_skip_count >= _MAX_CONSECUTIVE_SKIPS:
            self._rollback_and_reduce_lr()

    def _measure_step_error(self) -> float:
        """Returns the step-doubling error on the first rows of the next batch."""
        batch = self.batch_source.get_batch(self.progress.iteration)
        rows = Dataset(batch.x[:STEP_CHECK_ROW_COUNT], batch.context[:STEP_CHECK_ROW_COUNT])
        rows = self._embed_rows(self.model, rows)
        return compute_step_error(self.model, rows, self.progress.steps, self.distributed)

    def _is_validation_due(self, budget: TrainingBudget, spent_fraction: float) -> bool:
        progress, last_record = self.progress, self.best_model.history.records[-1]
        iteration_gap = progress.iteration - last_record.iteration
        if iteration_gap == 0 or spent_fraction == 1:
            return iteration_gap > 0
        is_due = iteration_gap >= min(max(25, last_record.iteration // 3), 500)
        if budget.seconds is None:
            return is_due
        # With slow iterations, validate by time too, but not just before the final validation.
        max_time_gap = max(budget.seconds / 8, 10 * progress.validation_seconds)
        is_due |= progress.elapsed_seconds - last_record.seconds > max_time_gap
        return is_due and (1 - spent_fraction) * budget.seconds > 3 * progress.validation_seconds

    def _run_validation(self) -> None:
        """Scores `ema_model`, and updates the best weights, the steps and the learning rate."""
        if self.embedded is not None:
            copy_buffers(self.model.embedding, self.ema_model.embedding, self.distributed)
        progress = self.progress
        rows = self._embed_rows(self.ema_model, self.sampler.validation_set)
        nll = compute_validation_nll(self.ema_model, rows, None, self.distributed)
        # A row's two NLLs are strongly correlated, so few rows estimate their mean difference.
        subset = slice(_FIXED_STEP_ROW_COUNT)
        fixed_step_nll = nll.clone()
        fixed_step_nll[subset] = compute_validation_nll(
            self.ema_model,
            Dataset(rows.x[subset], rows.context[subset]),
            progress.steps,
            self.distributed,
        )
        bias = (fixed_step_nll - nll)[subset].mean()
        self._append_record(float(nll.mean()), float(nll.mean() + bias))

        nll, fixed_step_nll = self._cap_outliers(nll), self._cap_outliers(fixed_step_nll)
        score, gains = float(nll.mean()), self._cap_outliers(self.initial_nll) - nll
        row_count = self.sampler.effective_validation_count
        beats_gaussian = row_count > 1 and gains.mean() > gains.std() / math.sqrt(row_count)
        if score < progress.best_score and beats_gaussian:
            progress.best_score = score
            record_index = len(self.best_model.history.records) - 1
            self.best_state = record_index, copy.deepcopy(self.ema_model.state_dict())
            self.apply_best_state()
        if not (fixed_step_nll - nll)[subset].mean().abs() <= _MAX_VALIDATION_STEP_ERROR:
            progress.increase_steps()
        if score < progress.plateau_score - _MIN_IMPROVEMENT:
            progress.plateau_score, progress.plateau_start = score, progress.iteration
        elif progress.iteration - progress.plateau_start >= max(100, 0.4 * progress.plateau_start):
            self._rollback_and_reduce_lr()

    def _append_record(self, validation_nll: float, fixed_step_nll: float) -> None:
        progress = self.progress
        record = ValidationRecord(
            iteration=progress.iteration,
            seconds=progress.elapsed_seconds,
            training_nll=progress.training_nll_sum / (progress.training_row_count or math.nan),
            validation_nll=validation_nll,
            fixed_step_nll=fixed_step_nll,
            steps=progress.steps,
        )
        self.best_model.history.records.append(record)
        progress.training_nll_sum, progress.training_row_count = 0.0, 0

    def _cap_outliers(self, nll: Tensor) -> Tensor:
        """Caps the validation rows' `nll`, so that a few outliers cannot select the model.

        NaN is capped only in rows that are outliers under the Gaussian fit.
        """
        cap = self.initial_nll.median() + compute_outlier_nll(self.model.potential.features)
        return torch.where(self.initial_nll < cap, nll.minimum(cap), nll.fmin(cap))

    def _rollback_and_reduce_lr(self) -> None:
        """Restarts the optimizer at a lower rate, from the best trained weights, if any."""
        progress = self.progress
        progress.lr_reduction_count += 1
        progress.consecutive_skip_count, progress.plateau_start = 0, progress.iteration
        if self.best_model.history.best:
            self.model.load_state_dict(self.best_model.state_dict())
            self.ema_model.load_state_dict(self.best_model.state_dict())
        self.optimizer = create_optimizer(self.model, self.sampler)


def _copy_to_cpu(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _copy_to_cpu(item) for key, item in tree.items()}
    if isinstance(tree, list):
        return [_copy_to_cpu(item) for item in tree]
    return tree.detach().to("cpu", copy=True) if isinstance(tree, Tensor) else tree
