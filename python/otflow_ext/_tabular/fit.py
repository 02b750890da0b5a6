"""`fit`, which trains a flow on a raw table."""

import functools
import math
import time
import warnings
from typing import Any

import torch
from torch import nn

from otflow_ext._ops.backend import check_backend
from otflow_ext._tabular.batches import MAX_VALIDATION_ROW_COUNT, BatchSampler
from otflow_ext._tabular.checkpoint import (
    Checkpoint,
    Grids,
    compute_fingerprint,
    read_saved_settings,
)
from otflow_ext._tabular.default_sizes import choose_default_sizes
from otflow_ext._tabular.embedding.flow import wrap_flow
from otflow_ext._tabular.embedding.training import EmbeddedContext
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.initialization.flow import create_initial_flow, reset_to_gaussian
from otflow_ext._tabular.preprocessing.bounds import Bounds
from otflow_ext._tabular.preprocessing.column_types import ColumnTypes
from otflow_ext._tabular.preprocessing.columns import Table, preprocess_table
from otflow_ext._tabular.trainer import Trainer
from otflow_ext._training.budget import TrainingBudget
from otflow_ext._training.distributed import open_distributed_context
from otflow_ext._training.optimizer import enable_training_modes
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.devices import parse_device
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.logger import logger
from otflow_ext._utils.seeding import check_seed
from otflow_ext._utils.validation import MAX_LAYERS, MAX_WIDTH, check_count, check_positive

INTERRUPT_WARNING = "fit was interrupted; the model is the best so far"


def fit(
    data: Any,
    context: Any = None,
    seconds: float | None = None,
    seed: int = 0,
    *,
    weights: Any = None,
    embedding: nn.Module | None = None,
    context_network: bool = True,
    iterations: int | None = None,
    bounds: Bounds | None = None,
    column_types: ColumnTypes | None = None,
    numeric_only: bool = False,
    hidden: int | None = None,
    layers: int = 3,
    batch_size: int | None = None,
    learning_rate: float = 0.02,
    validation_rows: int | None = None,
    checkpoint: AnyPath | None = None,
    resume: bool = True,
    device: str | torch.device | None = None,
    backend: str = "auto",
    distributed: bool = True,
    progress: bool | None = None,
) -> FittedFlow:
    """Fit a density to a table in its raw units.

    The model covers numbers, categories, point masses and blanks. Its choices for the rows and
    columns are logged as warnings to the logger "otflow_ext", and listed in `flow.notes`. Ctrl-C
    ends training and returns the best model so far.

    Args:
        data: An array, tensor or data frame with one row for each observation.
        context: The same, with the columns to condition on. Rows are paired by position.
        seconds, iterations: Limits on the wall time and on the optimizer's iterations, including
            those before a resume. Training also stops when the validation NLL stops improving.
        seed: From 0 to 2**64 - 1. Without `seconds`, it determines the result.
        weights: A non-negative number for each row, paired by position. The model is fitted to the
            weighted distribution. Integers count repeated rows; other weights have no scale.
        embedding: A module that maps a batch of `context`, which may then have any shape, to
            features. A copy of it is trained with the flow, and the result is an `EmbeddedFlow`.
        context_network: Whether a network of the context shifts, scales and conditions the flow.
            Resuming a fit without one implies False.
        bounds: Inclusive limits by column name or position, such as `{"price": (0, None)}`;
            one `(low, high)` for all columns; or a sequence with a pair or None for each.
        column_types: "category", "continuous" or "ignore" by column name, where the default is
            not the right one.
        numeric_only: Whether to model only the numeric columns of the complete rows, all as
            continuous. Resuming such a fit implies it.
        hidden, layers: The potential's width and depth. The default width is that of a resumed
            checkpoint, or 64 on the CPU, or 128 on a GPU unless the table is small.
        batch_size: Rows in each iteration, summed over all processes. The default is that of a
            resumed checkpoint, or 256 on the CPU, or up to 16 for each multiprocessor of a GPU.
        learning_rate: The peak learning rate.
        validation_rows: The number of held-out rows. By default a tenth of the rows, but at most
            2000, and up to a fifth to reach 200. With `weights`, these are effective sample sizes.
        checkpoint: A model file that is rewritten every few seconds. The training state is
            written to the same path with ".training-state" appended.
        resume: Whether to continue from `checkpoint` if it exists, or to replace it once there is
            a trained model.
        device: Where to train and leave the model; by default a tensor's device, or the CPU.
        backend: That of `OTFlow`, for training and for the returned model.
        distributed: Whether to train with the other processes of `torchrun` or of the default
            process group. Each must pass the same arguments.
        progress: Whether to draw a progress bar; by default only on a terminal or in a notebook.

    Returns:
        The model with the best validation NLL. Its `history` describes the training.

    >>> flow = fit(1e6 + torch.randn(500, 2, dtype=torch.float64), iterations=20)
    >>> flow.sample((3,)).round(decimals=-2).unique().item()
    1000000.0
    """
    start_time = time.monotonic()
    budget = TrainingBudget.from_arguments(iterations, seconds)
    seed = check_seed(seed)
    hidden = None if hidden is None else check_count("hidden", hidden, 1, MAX_WIDTH)
    layers = check_count("layers", layers, 2, MAX_LAYERS)
    if batch_size is not None:
        batch_size = check_count("batch_size", batch_size, 1, 2**63 - 1)
    learning_rate = check_positive("learning_rate", learning_rate)
    if device is None:
        device = data.device if torch.is_tensor(data) else torch.device("cpu")
    else:
        device = parse_device(device)
    check_backend(backend)

    with enable_training_modes(device), open_distributed_context(device, distributed) as group:
        saved = group.broadcast_result(
            lambda: read_saved_settings(checkpoint) if checkpoint and resume else None
        )
        if embedding is not None:
            context = EmbeddedContext.create(embedding, context, weights, seed, group.device)
        preprocess = functools.partial(
            preprocess_table,
            data,
            context,
            bounds,
            is_text=saved.version_1_columns.is_text if saved and saved.version_1_columns else None,
            column_types=column_types,
            numeric_only=bool(numeric_only or (saved and saved.numeric_only)),
            weights=weights,
            context_network=bool(context_network and (not saved or saved.has_context_network)),
        )
        table = preprocess()
        validation_rows = _resolve_validation_rows(validation_rows, table)
        if hidden is None or batch_size is None:
            training_row_count = (
                (len(table.x) - validation_rows) * table.effective_row_count // len(table.x)
            )
            defaults = group.broadcast_result(
                lambda: (
                    (saved and saved.sizes)
                    or choose_default_sizes(group.device, training_row_count, group.world_size)
                )
            )
            hidden, batch_size = hidden or defaults.hidden, batch_size or defaults.batch_size
        fingerprint = compute_fingerprint(
            table, seed, hidden, layers, batch_size, learning_rate, validation_rows
        )
        if len(set(group.all_gather(fingerprint))) > 1:
            raise InputValueError(
                "every process must pass fit the same rows and settings, or distributed=False"
            )
        files = group.broadcast_result(
            lambda: (
                None
                if checkpoint is None
                else Checkpoint(checkpoint, fingerprint, batch_size, resume)
            )
        )
        if files and files.version_1_grids is not None:
            if group.rank == 0:
                _warn_of_changed_grids(table, files.version_1_grids)
            table = preprocess(files.version_1_grids)
        sampler = BatchSampler(table, seed, batch_size, validation_rows)
        if min(sampler.batch_size, validation_rows) < group.world_size:
            raise InputValueError(
                "batch_size and validation_rows must be at least the number of processes, "
                f"{group.world_size}; got {sampler.batch_size} and {validation_rows}"
            )
        sharp_bound_columns = saved.sharp_bound_columns if saved else None
        flow, initial_weights = create_initial_flow(sampler, hidden, layers, sharp_bound_columns)
        flow.backend = backend
        trainer = Trainer(flow.to(group.device), initial_weights, sampler, learning_rate, group)
        # Starting from rank 0's state removes rounding differences between machines.
        trainer.load_state((files and files.state) or group.broadcast_result(trainer.copy_state))
        if group.rank == 0:
            for note in table.notes:
                logger.warning("%s", note)
        _run_training(trainer, budget, start_time, None if group.rank else files, progress)
    return flow if embedding is None else wrap_flow(flow)


def _resolve_validation_rows(requested_count: int | None, table: Table) -> int:
    row_count = len(table.x)
    max_count = row_count - table.x.shape[1] - len(table.context_names) - 2
    if requested_count is not None:
        return check_count("validation_rows", requested_count, 1, max_count)
    effective_count = table.effective_row_count
    count = max(effective_count // 10, min(effective_count // 5, 200), 1)
    count = min(count, MAX_VALIDATION_ROW_COUNT) * row_count // effective_count
    return min(count, max(row_count // 5, 1), max_count)


def _warn_of_changed_grids(table: Table, saved_grids: Grids) -> None:
    for name, (step, _) in table.selection.get_grids(table.names).items():
        saved_step, _ = saved_grids[name]
        if not math.isclose(step, saved_step):
            logger.warning(
                "the checkpoint dequantises %r by a step of %g, and resuming keeps that; "
                "a new fit would use %s",
                name,
                saved_step,
                f"{step:g}" if step else "no grid",
            )


def _run_training(
    trainer: Trainer,
    budget: TrainingBudget,
    start_time: float,
    checkpoint: Checkpoint | None,
    show_progress: bool | None,
) -> None:
    """Runs `trainer` with a progress bar, handles Ctrl-C, and writes `checkpoint`."""
    from tqdm.auto import tqdm

    flow, history, progress = trainer.best_model, trainer.best_model.history, trainer.progress

    def report_progress(spent_fraction: float) -> None:
        status = f"iteration {progress.iteration}, validation NLL {history.validation_nll:.3f}"
        bar.set_postfix_str(status, refresh=False)
        bar.update((spent_fraction if budget.has_limit else progress.iteration) - bar.n)

    percentage = "{percentage:3.0f}%|{bar}| " if budget.has_limit else ""
    is_bar_disabled = None if show_progress is None else not show_progress
    history.stopped = "running"
    if checkpoint:
        checkpoint.state = trainer.copy_state()
    try:
        with tqdm(
            total=1 if budget.has_limit else None,
            bar_format="fitting " + percentage + "{elapsed}{postfix}",
            disable=trainer.distributed.rank > 0 or is_bar_disabled,
        ) as bar:
            history.stopped = trainer.train_model(budget, start_time, report_progress, checkpoint)
    except KeyboardInterrupt:
        trainer.apply_best_state()
        history.stopped = "interrupted"
        message = INTERRUPT_WARNING
        # The interrupt may have left the optimizer partly updated, so save the last snapshot.
        if checkpoint and not checkpoint.write_files(flow):
            message += f", which is the untrained Gaussian, so {checkpoint.path} was not replaced"
        warnings.warn(message, stacklevel=3)
        return
    if progress.iteration == 0 and trainer.distributed.rank == 0:
        logger.warning(
            "preparing took all of seconds=%g, so the model is only the Gaussian fit",
            budget.seconds,
        )
    if checkpoint:
        checkpoint.state = trainer.copy_state()
    if not history.best:
        # No validation beat the Gaussian fit, so refit it with the validation rows included.
        reset_to_gaussian(flow.cpu(), trainer.sampler.table, trainer.sampler.get_whole_set())
        flow.to(trainer.distributed.device)
    update_count = progress.iteration - history.skipped_steps
    if checkpoint and not checkpoint.write_files(flow, is_finished=update_count > 0):
        raise InputValueError(
            f"{checkpoint.path} was not replaced, because training stopped ({history.stopped}) "
            f"after {update_count} updates with the untrained Gaussian; raise seconds or iterations"
        )
