"""Test NLL against training time, with the inverse error and the MMD of the final models."""

import copy
import functools
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from matplotlib.figure import Figure
from torch import Tensor, nn

import otflow_ext as of
from bench.harness.datasets import DISCRETE_DATASETS
from bench.harness.models import (
    FIT,
    MODEL_NAMES,
    MODEL_SPECS,
    OUR_MODELS,
    BenchmarkDataset,
    Hyperparameters,
)
from bench.harness.options import Options
from bench.harness.results import (
    BenchmarkResult,
    Comparison,
    Row,
    Table,
    format_duration,
    format_speedup,
    group_results,
)
from otflow_ext._training.optimizer import step_optimizer, update_ema
from otflow_ext._training.schedule import compute_decay_factor, compute_warmup_factor

# FFJORD's training time, of which the other budgets are fractions.
FULL_SECONDS, QUICK_SECONDS = 100, 9
# The learning rate of `fit` depends on its budget, so each point of its curve is a separate run.
FIT_BUDGET_FRACTIONS = (1 / 320, 1 / 160, 1 / 80, 1 / 40, 1 / 20, 1 / 10, 1 / 4)
MIN_FIT_SECONDS = 0.3
TRIAL_BUDGET_FRACTION = 1 / 3  # of a model's budget, for all candidates; only with --full
WARMUP_ITERATIONS, DECAY_FRACTION = 10, 0.3
WEIGHT_DECAY, MAX_GRADIENT_NORM = 0.1, 5.0
VALIDATION_TIME_RATIO = 1.3  # between consecutive validations; squared without --full
# Training stops after this many consecutive validations that exceed the best NLL by this many
# nats. A plateau must not stop it, because the wide baselines start with a long one.
MAX_OVERFIT_COUNT, OVERFIT_NATS = 3, 0.5
# A baseline's time to its best NLL is the time at which it first comes this close to it.
NLL_MARGIN = 0.05


class TrainingState(NamedTuple):
    iteration: int
    seconds: float
    ema_model: nn.Module  # `fit` also returns a moving average of the weights


def train_model(
    dataset: BenchmarkDataset, model_name: str, hyperparameters: Hyperparameters, budget: float
) -> Iterator[TrainingState]:
    """Trains a new model with AdamW for `budget` seconds; yields the state after each update."""
    model = dataset.build_model(model_name)
    data = dataset.make_whitened_data(hyperparameters.batch_size)
    ema_model = copy.deepcopy(model)
    weights, ema_weights = list(model.parameters()), list(ema_model.parameters())
    optimizer = torch.optim.AdamW(weights, weight_decay=WEIGHT_DECAY, fused=True)
    iteration, seconds = 0, 0.0

    def update_model(x: Tensor) -> None:
        learning_rate = (
            hyperparameters.learning_rate
            * compute_warmup_factor(iteration + 1, WARMUP_ITERATIONS)
            * compute_decay_factor(seconds / budget, DECAY_FRACTION)
        )
        step_optimizer(optimizer, model.loss(x), learning_rate, MAX_GRADIENT_NORM)
        update_ema(ema_weights, weights, iteration + 1)

    model.loss(data.whiten_rows(data.validation[:8])).backward()  # An untimed warm-up.
    for iteration, seconds in data.run_updates(update_model, budget):
        yield TrainingState(iteration, seconds, ema_model)


def compute_validation_nll(dataset: BenchmarkDataset, model: nn.Module) -> float:
    nll = dataset.whitened.compute_nll(model.log_prob, dataset.whitened.validation)
    return nll.mean().nan_to_num(math.inf).item()


def _make_curve_point(seconds: float, iterations: int, test_nll: Tensor) -> BenchmarkResult:
    return {
        "seconds": seconds,
        "iterations": iterations,
        "nll": test_nll.mean().item(),
        "standard_error": test_nll.std().item() / math.sqrt(len(test_nll)),
    }


def tune_and_train(
    dataset: BenchmarkDataset, model_name: str, base_seconds: float
) -> tuple[nn.Module, BenchmarkResult]:
    """Returns the best model by validation NLL, and a curve with a point for each improvement."""
    spec, is_full = MODEL_SPECS[model_name], dataset.options.full
    candidates = spec.candidates or dataset.config.ffjord_candidates
    budget, trial_nlls = spec.budget_fraction * base_seconds, {}
    for candidate in candidates if is_full and len(candidates) > 1 else []:
        trial_budget = TRIAL_BUDGET_FRACTION * budget / len(candidates)
        *_, state = train_model(dataset, model_name, candidate, trial_budget)
        trial_nlls[candidate] = compute_validation_nll(dataset, state.ema_model)
    hyperparameters = min(trial_nlls, key=trial_nlls.__getitem__, default=candidates[0])

    # Our model passes the baselines' final NLL early, so its validation starts earlier.
    next_validation_seconds = base_seconds / (200 if model_name in OUR_MODELS else 40)
    curve, best_nll, overfit_count = [], math.inf, 0
    for iteration, seconds, model in train_model(dataset, model_name, hyperparameters, budget):
        if seconds < min(next_validation_seconds, budget):
            continue
        next_validation_seconds = seconds * VALIDATION_TIME_RATIO ** (1 if is_full else 2)
        nll = compute_validation_nll(dataset, model)
        if not curve or nll < best_nll:
            best_model, best_nll = copy.deepcopy(model), nll
            test_nll = dataset.whitened.compute_nll(model.log_prob, dataset.test)
            curve.append(_make_curve_point(seconds, iteration, test_nll))
        overfit_count = overfit_count + 1 if nll > best_nll + OVERFIT_NATS else 0
        if overfit_count == MAX_OVERFIT_COUNT:
            break
    trials = [{**trial._asdict(), "validation_nll": nll} for trial, nll in trial_nlls.items()]
    return best_model, dict(hyperparameters._asdict(), curve=curve, seconds=seconds, trials=trials)


def train_with_fit(
    dataset: BenchmarkDataset, base_seconds: float
) -> tuple[nn.Module, BenchmarkResult]:
    """Like `tune_and_train`, with one call of `of.fit` for each budget."""
    fit_model = functools.partial(
        of.fit,
        dataset.train,
        validation_rows=dataset.validation_count,
        seed=dataset.options.seed,
        device=dataset.options.device,
        numeric_only=dataset.label in DISCRETE_DATASETS,
        progress=False,
    )
    fit_model(iterations=2)  # An untimed warm-up.
    curve, best_nll = [], math.inf
    budgets = {max(MIN_FIT_SECONDS, fraction * base_seconds) for fraction in FIT_BUDGET_FRACTIONS}
    for budget in sorted(budgets):
        start = time.perf_counter()
        model = fit_model(seconds=budget)
        seconds, history = time.perf_counter() - start, model.history
        if not curve or history.validation_nll < best_nll:
            best_model, best_nll = model, history.validation_nll
            with torch.no_grad():
                test_nll = -model.log_prob(dataset.convert_inputs(FIT, dataset.test))
            curve.append(_make_curve_point(seconds, history.records[-1].iteration, test_nll))
        if history.stopped == "converged":
            break
    return best_model, {"curve": curve, "seconds": seconds}


def compute_mmd(samples: Tensor, test: Tensor) -> float:
    """The bandwidth depends on `test` alone, so that it is the same for all models."""
    return of.mmd(samples, test, bandwidth=torch.pdist(test).median().item())


@torch.no_grad()
def measure_sample_quality(
    dataset: BenchmarkDataset, model_name: str, model: nn.Module
) -> BenchmarkResult:
    x = dataset.test[:256]
    z, _ = model(dataset.convert_inputs(model_name, x))
    reconstructed = dataset.convert_outputs(model_name, model.generate(z))
    torch.manual_seed(dataset.options.seed)
    noise = torch.randn(len(dataset.test), z.shape[1]).to(z)
    samples = dataset.convert_outputs(model_name, model.generate(noise))
    return {
        "inverse_error": (reconstructed - x).norm(dim=1).mean().item(),
        "mmd": compute_mmd(samples, dataset.test),
    }


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    base_seconds = options.time_scale * (FULL_SECONDS if options.full else QUICK_SECONDS)
    for name in options.training_datasets:
        dataset = BenchmarkDataset(name, options)
        dataset_fields = {
            "dataset": dataset.label,
            "row_count": len(dataset.whitened.train),
            "features": dataset.features,
            "gaussian_nll": dataset.whitened.compute_gaussian_nll(dataset.test),
            "training_mmd": compute_mmd(dataset.whitened.train[: len(dataset.test)], dataset.test),
        }
        for model_name in MODEL_NAMES:
            if model_name == FIT:
                model, training = train_with_fit(dataset, base_seconds)
            else:
                model, training = tune_and_train(dataset, model_name, base_seconds)
            dataset.save_model(model_name, model)
            quality = measure_sample_quality(dataset, model_name, model)
            yield {**dataset_fields, "model": model_name, **training, **quality}


def _find_time_to_nll(result: BenchmarkResult, nll: float) -> float:
    return next((point["seconds"] for point in result["curve"] if point["nll"] <= nll), math.inf)


def _find_time_to_best(result: BenchmarkResult) -> float:
    best_nll = result["curve"][-1]["nll"]
    return min(_find_time_to_nll(result, best_nll + NLL_MARGIN), result["seconds"])


def _compute_speedups(baseline: BenchmarkResult, group: list[BenchmarkResult]) -> dict[str, float]:
    """Returns the speedup of each of our models in `group` to the best NLL of `baseline`."""
    best_nll = baseline["curve"][-1]["nll"]
    return {
        result["model"]: _find_time_to_best(baseline) / _find_time_to_nll(result, best_nll)
        for result in group
        if result["model"] in OUR_MODELS and baseline["model"] not in OUR_MODELS
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    rows: list[Row] = []
    for label, group in group_results(results, "dataset").items():
        for result in group:
            speedups = _compute_speedups(result, group)
            rows.append({
                "data": label if result is group[0] else "",
                "model": result["model"],
                "test NLL": "{nll:.2f}±{standard_error:.2f}".format(**result["curve"][-1]),
                "time": format_duration(_find_time_to_best(result)),
                "inverse error": f"{result['inverse_error']:.0e}",
                "MMD²": f"{result['mmd']:.1e}",
                **{f"speedup of {name}": format_speedup(speedups[name]) for name in speedups},
            })  # fmt: skip
        nll, mmd = f"{result['gaussian_nll']:.2f}", f"{result['training_mmd']:.1e}"
        rows.append({"data": "", "model": "reference", "test NLL": nll, "MMD²": mmd})
    return [Table("time_to_nll", rows)]


def list_comparisons(results: list[BenchmarkResult]) -> Iterator[Comparison]:
    for label, group in group_results(results, "dataset").items():
        for baseline in group:
            for name, speedup in _compute_speedups(baseline, group).items():
                yield Comparison(
                    f"time to the NLL of {baseline['model']}", f"{name}, {label}", speedup
                )


def plot_results(results: list[BenchmarkResult], figure: Figure) -> None:
    groups = group_results(results, "dataset")
    figure.set_size_inches(5.5 * len(groups), 4)
    (panels,) = figure.subplots(1, len(groups), squeeze=False)
    for (label, group), axes in zip(groups.items(), panels, strict=True):
        for result in group:
            seconds, nll = ([point[key] for point in result["curve"]] for key in ("seconds", "nll"))
            (line,) = axes.plot(seconds, nll, "o-", markersize=3, label=result["model"])
            axes.plot([seconds[-1], result["seconds"]], [nll[-1]] * 2, ":", color=line.get_color())
        gaussian_nll = group[0]["gaussian_nll"]
        min_nll = min(point["nll"] for result in group for point in result["curve"])
        margin = abs(gaussian_nll - min_nll) / 10 or 1
        axes.axhline(gaussian_nll, color="grey", linestyle="--", label="Gaussian")
        axes.set(xscale="log", xlabel="seconds of training", ylabel="test NLL", title=label)
        axes.tick_params("x", which="minor", labelbottom=False)
        axes.set_ylim(min(min_nll, gaussian_nll) - margin, max(min_nll, gaussian_nll) + 2 * margin)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
