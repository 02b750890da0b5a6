"""`fit_log_density`: validates the arguments, and runs the stages of a variational fit."""

import time
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._ops.backend import check_backend
from otflow_ext._tabular.preprocessing.bounds import Bounds, resolve_bounds
from otflow_ext._training.budget import TrainingBudget
from otflow_ext._training.loop import TrainingLoop
from otflow_ext._training.optimizer import enable_training_modes
from otflow_ext._utils.arrays import NumericTable, convert_model_input, make_positional_names
from otflow_ext._utils.devices import resolve_device
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.seeding import check_seed, seed_global_generators
from otflow_ext._utils.validation import (
    FLOAT_TYPES,
    MAX_LAYERS,
    MAX_WIDTH,
    check_count,
    check_positive,
)
from otflow_ext._variational.flow import VariationalFlow
from otflow_ext._variational.gaussians import fit_mixture
from otflow_ext._variational.initialization import create_initial_flow
from otflow_ext._variational.report import VariationalReport
from otflow_ext._variational.target import LogDensity, Target
from otflow_ext._variational.trainer import Trainer, compute_log_weights

_DEFAULT_ITERATIONS = 1500
_MAX_SEARCH_FRACTION = 0.5  # of `seconds`
_MIXTURE_ROW_COUNT = 8192
_MAX_RELATIVE_SPACING = 0.1  # of floating-point numbers, in standard deviations


def fit_log_density(
    log_density: LogDensity,
    features: int,
    *,
    bounds: Bounds | None = None,
    seconds: float | None = None,
    seed: int = 0,
    iterations: int | None = None,
    initial: Any = None,
    hidden: int = 32,
    layers: int = 2,
    batch_size: int = 128,
    learning_rate: float = 0.015,
    report_samples: int = 4096,
    dtype: torch.dtype | None = None,
    device: str | torch.device = "cpu",
    backend: str = "auto",
    progress: bool | None = None,
) -> VariationalFlow:
    """Fit a flow to an unnormalized log-density, by variational inference.

    A low effective sample size gives a `ConvergenceWarning`. No diagnostic detects a mode that the
    flow has missed. Ctrl-C ends training and returns the best model so far.

    Args:
        log_density: A differentiable torch function from (rows, features) to (rows,). It may return
            −∞ or NaN outside its support. Tensors that it closes over receive no gradient.
        features: The dimension of the target.
        bounds: One `(low, high)` for all features; a sequence with a pair or None for each; or a
            mapping from indices to pairs. `log_density` is called only strictly within them.
        seconds, iterations: Limits on the wall time and on the optimizer's iterations. Without
            either, `iterations` is 1500. Training also stops when the flow matches the target.
        seed: From 0 to 2**64 - 1. Without `seconds`, it determines the result.
        initial: One or more points, of shape (..., features), around which the search for modes
            starts. The default is the origin, or a point within `bounds`.
        hidden, layers: The potential's width and depth.
        batch_size: Samples in each iteration, and the most rows that `log_density` receives.
        learning_rate: The peak learning rate.
        report_samples: The number of samples from which `flow.report` is estimated.
        dtype: That of the argument of `log_density`, and of the flow's samples. The default is
            float64, or float32 if `log_density` raises a `RuntimeError` for float64.
        device: Where to call `log_density`, train, and leave the model.
        backend: That of `OTFlow`, for training and for the returned model.
        progress: Whether to draw a progress bar; by default only on a terminal or in a notebook.

    Returns:
        The model. Its `report` has the ELBO, the effective sample size, and log Z.

    >>> flow = fit_log_density(lambda x: -((x - 1e6) ** 2).sum(-1) / 2, 2)
    >>> round(flow.report.log_z, 3)  # log 2π
    1.838
    """
    start_time = time.monotonic()
    if not callable(log_density):
        raise InputTypeError(
            "log_density must be a function, such as distribution.log_prob; "
            f"got {type(log_density).__name__}"
        )
    features, seed = check_count("features", features, 1, MAX_WIDTH), check_seed(seed)
    budget = TrainingBudget.from_arguments(iterations, seconds)
    budget = budget if budget.has_limit else TrainingBudget(_DEFAULT_ITERATIONS)
    hidden = check_count("hidden", hidden, 1, MAX_WIDTH)
    layers = check_count("layers", layers, 2, MAX_LAYERS)
    batch_size = check_count("batch_size", batch_size, 2, 2**63 - 1)
    learning_rate = check_positive("learning_rate", learning_rate)
    report_samples = check_count("report_samples", report_samples, 2, 2**63 - 1)
    if dtype is not None and dtype not in FLOAT_TYPES:
        raise InputTypeError(f"dtype must be torch.float32, torch.float64 or None; got {dtype!r}")
    device = resolve_device(device)
    check_backend(backend)
    loop = TrainingLoop(budget, "fitting", start_time=start_time, show_progress=progress)

    def is_search_over() -> bool:
        return budget.compute_spent_fraction(0, loop.measure_seconds()) > _MAX_SEARCH_FRACTION

    with enable_training_modes(device), seed_global_generators(seed, device):
        target = Target(
            log_density, _convert_bounds(bounds, features).to(device), dtype, batch_size
        )
        mixture = fit_mixture(target, _convert_initial(initial, target.bounds), is_search_over)
        rows = mixture.sample_components(_MIXTURE_ROW_COUNT)
        flow = create_initial_flow(target, *rows, hidden, layers, mixture.is_gaussian).to(device)
        flow.backend = backend
        warm_start = None if mixture.is_gaussian else mixture.resample_rows(target, *rows)
        trainer = Trainer(flow, target, warm_start, batch_size, learning_rate)
        try:
            flow.history.stopped = trainer.train_model(loop, report_samples)
        except KeyboardInterrupt:
            if not flow.history.records:
                raise
            flow.history.stopped = "interrupted"
            warnings.warn(
                "fit_log_density was interrupted; the model is the best so far", stacklevel=2
            )
        trainer.apply_best_state()
        log_weights = compute_log_weights(flow, target, trainer.sample_noise(report_samples))
    flow.report = VariationalReport.from_log_weights(log_weights)
    flow.notes += [*_list_rounding_warnings(flow), *flow.report.list_warnings()]
    for note in flow.notes:
        warnings.warn(note, ConvergenceWarning, stacklevel=2)
    return flow


def _list_rounding_warnings(flow: VariationalFlow) -> list[str]:
    standardizer, dtype = flow.encoder.standardizer, flow.data_dtype
    spacings = torch.finfo(dtype).eps * standardizer.shift.abs() / standardizer.scale
    if spacings.max() < _MAX_RELATIVE_SPACING:
        return []
    index = int(spacings.argmax())
    return [
        f"{dtype} cannot resolve feature {index}, which is {standardizer.shift[index]:.6g} ± "
        f"{standardizer.scale[index]:.2g}; center it, or make log_density accept float64"
    ]


def _convert_bounds(bounds: Bounds | None, features: int) -> Tensor:
    no_rows, names = np.empty((0, features)), make_positional_names(features)
    table = NumericTable(no_rows, names, np.zeros(features, bool), [], names)
    return torch.from_numpy(np.stack(resolve_bounds(bounds, table, no_rows)))


def _convert_initial(initial: Any, bounds: Tensor) -> Tensor | None:
    if initial is None:
        return None
    features = bounds.shape[1]
    points = convert_model_input(initial, "initial", features, (), bounds.device, None)
    points = points.detach().double().reshape(-1, features)
    is_inside = ((bounds[0] < points) & (points < bounds[1])).all(1)
    if not len(points) or not is_inside.all():
        raise InputValueError(
            "initial must have one or more finite points strictly within bounds; "
            f"got {points[~is_inside][:1].tolist()}"
        )
    return points
