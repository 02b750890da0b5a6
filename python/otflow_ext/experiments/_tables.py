"""Trains and tests a flow on a density benchmark, with the published settings."""

import copy
import math
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from otflow_ext._io.load_model import load_flow
from otflow_ext._models.flow import OTFlow
from otflow_ext._models.mmd import mmd
from otflow_ext._training.budget import TrainingBudget
from otflow_ext._training.loop import TrainingLoop
from otflow_ext._training.optimizer import step_optimizer
from otflow_ext._utils.errors import InputValueError
from otflow_ext.experiments._presets import PRESETS
from otflow_ext.experiments._table_data import Splits
from otflow_ext.experiments._training import RunOptions, iterate_batches

_MAX_WEIGHT = 1.5
_MAX_LR_REDUCTIONS = 3
_VALIDATION_ROWS, _MMD_ROWS, _CHUNK_ROWS = 5000, 10_000, 10_000


class TableResult(NamedTuple):
    test_row_count: int
    nll: float
    standard_error: float
    inverse_error: float
    mmd: float
    parameter_count: int
    scoring_seconds: float  # for `nll` alone
    iterations: int | None = None  # None for a saved flow
    training_seconds: float | None = None


def train_and_evaluate(
    name: str, splits: Splits, model_path: Path, options: RunOptions, test_row_count: int | None
) -> TableResult:
    """Train with the preset `name`, and test on at most `test_row_count` rows.

    From the first validation on, `model_path` holds the flow with the lowest validation loss.
    """
    preset = PRESETS[name]
    budget = TrainingBudget(options.iterations or preset.max_iterations, options.seconds)
    loop = TrainingLoop(budget, name)
    torch.manual_seed(options.seed)
    flow = OTFlow(splits.train.shape[1], preset.hidden, backend=options.backend).to(options.device)
    optimizer = torch.optim.Adam(flow.parameters())
    loss_weights = preset.likelihood_weight, preset.hjb_weight
    validation = subsample_rows(splits.validation, _VALIDATION_ROWS).to(options.device)
    best_flow, best_loss, stall_count, reduction_count = None, math.inf, 0, 0

    @torch.no_grad()
    def save_if_improved() -> bool:
        nonlocal best_flow, best_loss
        loss = flow.loss(validation, None, preset.validation_steps, *loss_weights, trace="gauss")
        if has_improved := loss.item() < best_loss:
            best_flow, best_loss = copy.deepcopy(flow), loss.item()
            best_flow.save(model_path)
            loop.status_text = f"validation loss {best_loss:.5g}"
        return has_improved

    batches = iterate_batches(splits.train.to(options.device), preset.batch_size)
    for iteration in loop:
        loss = flow.loss(next(batches), None, preset.steps, *loss_weights)
        step_optimizer(optimizer, loss, preset.learning_rate / preset.lr_divisor**reduction_count)
        for weight in flow.parameters():
            weight.detach().clamp_(-_MAX_WEIGHT, _MAX_WEIGHT)
        if not iteration % preset.validation_interval:
            stall_count = 0 if save_if_improved() else stall_count + 1
        if stall_count > preset.max_stalled_validations:
            stall_count, reduction_count = 0, reduction_count + 1
            if reduction_count > _MAX_LR_REDUCTIONS:
                break
    if loop.iteration % preset.validation_interval:
        save_if_improved()
    if best_flow is None:
        raise InputValueError("the validation loss was never finite; standardize the columns")
    result = _evaluate_flow(best_flow, splits.test, test_row_count, preset.test_steps)
    return result._replace(iterations=loop.iteration, training_seconds=loop.elapsed_seconds)


def evaluate_saved_flow(
    name: str, splits: Splits, model_path: Path, options: RunOptions, test_row_count: int | None
) -> TableResult:
    """Test the flow in `model_path` as `train_and_evaluate` tests a trained one."""
    torch.manual_seed(options.seed)
    flow, width = load_flow(model_path).to(options.device), splits.test.shape[1]
    flow.backend = options.backend
    if flow.features != width or flow.potential.context:
        raise InputValueError(f"{model_path} is not a model of {width} columns without context")
    return _evaluate_flow(flow, splits.test, test_row_count, PRESETS[name].test_steps)


def subsample_rows(rows: Tensor, max_count: int | None) -> Tensor:
    """Return at most `max_count` of `rows`. The choice does not depend on the global seed."""
    if max_count is None or len(rows) <= max_count:
        return rows
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))[:max_count]]


@torch.no_grad()
def _evaluate_flow(flow: OTFlow, rows: Tensor, max_rows: int | None, steps: int) -> TableResult:
    """Test `flow` on `rows`. Only the inverse error uses `steps`; the rest has error control."""
    rows = subsample_rows(rows, max_rows).to(flow.potential.A)
    log_probs, inverse_errors, seconds = [], [], 0.0
    for x in tqdm(rows.split(_CHUNK_ROWS), "testing", leave=False, disable=None):
        start = time.monotonic()
        log_probs.append(flow.log_prob(x).cpu())
        seconds += time.monotonic() - start
        z, _ = flow(x, steps=steps)
        inverse_errors.append((flow.generate(z, steps=steps) - x).norm(dim=1))
    nll, mmd_rows = -torch.cat(log_probs).double(), subsample_rows(rows, _MMD_ROWS)
    samples = flow.sample((len(mmd_rows),))
    return TableResult(
        test_row_count=len(rows),
        nll=nll.mean().item(),
        standard_error=nll.std().item() / math.sqrt(len(nll)),
        inverse_error=torch.cat(inverse_errors).mean().item(),
        # `sample` has warned of any NaN. `mmd` would raise, and the other results would be lost.
        mmd=mmd(mmd_rows, samples) if samples.isfinite().all() else math.nan,
        parameter_count=sum(weight.numel() for weight in flow.parameters()),
        scoring_seconds=seconds,
    )
