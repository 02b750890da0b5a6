"""`fit_transport`: validates the arguments, and fits a segment between each two sets."""

import itertools
import math
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._ops.backend import check_backend
from otflow_ext._training.budget import TrainingBudget
from otflow_ext._training.loop import TrainingLoop
from otflow_ext._training.optimizer import enable_training_modes
from otflow_ext._transport.point_cloud import PointCloud
from otflow_ext._transport.sample_sets import convert_sets, convert_times
from otflow_ext._transport.segment_fit import SegmentFit
from otflow_ext._transport.trainer import TrainingSettings
from otflow_ext._transport.transport import Transport
from otflow_ext._transport.transport_file import TransportRecord
from otflow_ext._utils.devices import resolve_device
from otflow_ext._utils.logger import logger
from otflow_ext._utils.seeding import check_seed, seed_global_generators
from otflow_ext._utils.validation import MAX_LAYERS, check_count, check_positive

_MAX_HIDDEN = 2048  # The mean of five folds' potentials is five times as wide.


def fit_transport(
    source: Any,
    target: Any,
    *later: Any,
    times: Sequence[float] | None = None,
    weights: Sequence[Any] | None = None,
    seconds: float | None = None,
    seed: int = 0,
    iterations: int | None = None,
    hidden: int | None = None,
    layers: int = 3,
    batch_size: int | None = None,
    learning_rate: float = 0.015,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    progress: bool | None = None,
) -> Transport:
    """Fit the optimal map between sample sets, for the squared Euclidean distance in their units.

    The result is the linear map between Gaussian fits, unless held-out rows show that a network is
    better. If it does not match the target, there is a `ConvergenceWarning`. Ctrl-C ends training
    and returns the best maps so far.

    Args:
        source, target: Tensors, arrays or data frames of shape (rows, columns), with at least 20
            rows. Named columns are matched, and text columns are left out.
        later: Further snapshots, which the path visits in order.
        times: An increasing time for each set; by default 0, 1, 2, …
        weights: For each set, a vector of non-negative row weights or None.
        seconds: A limit on the wall time of the whole fit.
        seed: From 0 to 2**64 - 1. Without `seconds`, it determines the result.
        iterations: A limit for each pair of sets. Without either limit, it is 400 to 6000,
            depending on the row count. Training also stops when held-out rows stop improving.
        hidden, layers: The potential's width and depth. The width depends on the sets' shape.
        batch_size: Rows of each set in an iteration; 128 to 512, depending on the row count.
        learning_rate: The peak learning rate.
        device: Where to train and to leave the result.
        backend: That of `OTFlow`.
        progress: Whether to draw a progress bar; by default only on a terminal or in a notebook.

    >>> source = torch.randn(5000, 2, generator=torch.Generator().manual_seed(0))
    >>> transport = fit_transport(source, 2 * source + 5, iterations=20)
    >>> transport.push_forward([[1.0, -1.0]], t=0.5).round(decimals=3)
    tensor([[4., 1.]], dtype=torch.float64)
    """
    start_time = time.monotonic()
    budget, seed = TrainingBudget.from_arguments(iterations, seconds), check_seed(seed)
    hidden = None if hidden is None else check_count("hidden", hidden, 1, _MAX_HIDDEN)
    layers = check_count("layers", layers, 2, MAX_LAYERS)
    if batch_size is not None:
        batch_size = check_count("batch_size", batch_size, 1, 2**31 - 1)
    learning_rate, device = check_positive("learning_rate", learning_rate), resolve_device(device)
    check_backend(backend)
    sets = [source, target, *later]
    times = convert_times(times, len(sets))
    names = [f"the set at time {t:.15g}" for t in times] if later else ["source", "target"]
    segments, is_interrupted = [], False
    with enable_training_modes(device), seed_global_generators(seed, device):
        clouds, columns, notes = convert_sets(sets, names, weights)
        for note in notes:
            logger.warning("%s", note)
        for index, pair in enumerate(itertools.pairwise(clouds)):
            row_count = min(cloud.effective_row_count for cloud in pair)
            settings = TrainingSettings(
                hidden or _choose_hidden(row_count, len(columns)),
                layers,
                batch_size or _choose_batch_size(row_count),
                learning_rate,
                backend,
            )
            segment_budget = (
                budget if budget.has_limit else TrainingBudget(_choose_iterations(row_count))
            )
            now = time.monotonic()
            if budget.seconds is not None:
                remaining_seconds = max(start_time + budget.seconds - now, 1e-9)
                segment_budget = budget._replace(
                    seconds=remaining_seconds / (len(sets) - 1 - index)
                )
            loop = TrainingLoop(segment_budget, "fitting", start_time=now, show_progress=progress)
            first, second = (PointCloud(*(tensor.to(device) for tensor in cloud)) for cloud in pair)
            segment_fit = SegmentFit(first, second, settings)
            try:
                if not is_interrupted:
                    segment_fit.train(loop)
            except KeyboardInterrupt:
                is_interrupted = True
                warnings.warn(
                    "fit_transport was interrupted; the maps are the best so far", stacklevel=2
                )
            segments.append(segment_fit.create_segment(loop.iteration))
    for start, end, segment in zip(names, names[1:], segments, strict=False):
        for problem in segment.report.list_problems(columns):
            notes.append(f"the map from {start} to {end} {problem}")
            warnings.warn(notes[-1], ConvergenceWarning, stacklevel=2)
    return Transport(TransportRecord(segments, times, columns, notes))


def _choose_hidden(row_count: float, column_count: int) -> int:
    return 32 * math.ceil(min(max(32 if row_count < 5000 else 64, 2 * column_count), 256) / 32)


def _choose_batch_size(row_count: float) -> int:
    return 128 if row_count < 2000 else 256 if row_count < 50_000 else 512


def _choose_iterations(row_count: float) -> int:
    return round(min(max(400, 13 * math.sqrt(row_count)), 6000))
