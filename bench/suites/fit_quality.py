"""Test NLL of `fit` against a spline flow and against OT-Flow's published training recipe."""

import copy
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

import otflow_ext as of
from bench.baselines import otflow_eager
from bench.baselines.zuko_flows import SplineFlow
from bench.harness.datasets import DISCRETE_DATASETS, WhitenedData, load_split
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table, group_results

SCHEDULE_LENGTH = 10_000  # OneCycleLR counts in steps; these are equal fractions of the budget.
MIN_VALIDATION_INTERVAL = 25


class Baseline(NamedTuple):
    model: nn.Module
    compute_loss: Callable[[Tensor], Tensor]
    learning_rate: float


def build_spline_baseline(features: int) -> Baseline:
    flow = SplineFlow(features)
    return Baseline(flow, flow.loss, learning_rate=2e-3)


def build_published_baseline(features: int) -> Baseline:
    flow = of.OTFlow(features, hidden=max(64, 2 * features), layers=2)
    weights = dict(flow.potential.named_parameters())
    compute_loss = functools.partial(otflow_eager.compute_loss, weights, steps=6)
    return Baseline(flow, compute_loss, learning_rate=0.02)


class Experiment(NamedTuple):
    build_baseline: Callable[[int], Baseline]
    fit_seconds: float
    baseline_seconds: float
    datasets: tuple[str, ...] | None = None  # by default all


EXPERIMENTS = {
    "NSF": Experiment(build_spline_baseline, fit_seconds=60, baseline_seconds=120),
    "published": Experiment(build_published_baseline, 30, 600, datasets=("magic", "bsds")),
}


def train_baseline(baseline: Baseline, data: WhitenedData, budget: float) -> int:
    """Runs one cycle of Adam over `budget` seconds, and returns the iteration count.

    The model ends with its best weights by validation NLL. Validation is not counted in `budget`.
    """
    model = baseline.model
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, baseline.learning_rate, SCHEDULE_LENGTH + 1
    )
    best_nll, best_state = math.inf, copy.deepcopy(model.state_dict())
    next_validation = MIN_VALIDATION_INTERVAL

    def update_model(x: Tensor) -> None:
        optimizer.zero_grad()
        baseline.compute_loss(x).backward()
        optimizer.step()

    for iteration, seconds in data.run_updates(update_model, budget):
        while schedule.last_epoch < int(SCHEDULE_LENGTH * min(1, seconds / budget)):
            schedule.step()
        if iteration >= next_validation or seconds >= budget:
            next_validation = iteration + max(MIN_VALIDATION_INTERVAL, iteration // 10)
            nll = data.compute_nll(model.log_prob, data.validation).mean().item()
            if nll < best_nll:
                best_nll, best_state = nll, copy.deepcopy(model.state_dict())
    model.load_state_dict(best_state)
    return iteration


def run_experiment(experiment: Experiment, dataset: str, options: Options) -> BenchmarkResult:
    train, test = load_split(options.data_directory, dataset)
    fit_budget = options.time_scale * experiment.fit_seconds
    baseline_budget = options.time_scale * experiment.baseline_seconds
    settings = {"seed": options.seed, "numeric_only": dataset in DISCRETE_DATASETS}
    start = time.perf_counter()
    flow = of.fit(train, seconds=fit_budget, progress=False, **settings)
    fit_seconds = time.perf_counter() - start
    with torch.no_grad():
        fit_nll = -flow.log_prob(test)

    data = WhitenedData(train, flow.history.validation_rows, seed=options.seed)
    torch.manual_seed(options.seed)
    baseline = experiment.build_baseline(test.shape[1])
    baseline_iterations = train_baseline(baseline, data, baseline_budget)
    baseline_nll = data.compute_nll(baseline.model.log_prob, test)
    return {
        "dataset": dataset,
        "train_shape": train.shape,
        "gaussian_nll": data.compute_gaussian_nll(test),
        "fit_budget": fit_budget,
        "fit_seconds": fit_seconds,
        "fit_iterations": flow.history.records[-1].iteration,
        "fit_nll": fit_nll.mean().item(),
        "baseline_budget": baseline_budget,
        "baseline_iterations": baseline_iterations,
        "baseline_nll": baseline_nll.mean().item(),
        "standard_error": (fit_nll - baseline_nll).std().item() / math.sqrt(len(test)),
    }


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    for name, experiment in EXPERIMENTS.items():
        for dataset in options.fit_quality_datasets:
            if experiment.datasets is None or dataset in experiment.datasets:
                yield {"baseline": name, **run_experiment(experiment, dataset, options)}


def _build_row(result: BenchmarkResult) -> Row:
    templates = {
        "table": "{dataset}",
        "training rows × columns": "{train_shape[0]} × {train_shape[1]}",
        "Gaussian": "{gaussian_nll:.3f}",
        "{baseline}, {baseline_budget:g} s": "{baseline_nll:.3f} ({baseline_iterations} it.)",
        "fit, {fit_budget:g} s": "{fit_nll:.3f} ({fit_iterations} it.)",
        "fit's time": "{fit_seconds:.1f} s",
        "difference ± standard error": "{difference:+.3f} ± {standard_error:.3f}",
    }
    fields = result | {"difference": result["fit_nll"] - result["baseline_nll"]}
    return {column.format(**fields): cell.format(**fields) for column, cell in templates.items()}


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    return [
        Table(f"fit_quality_{name.lower()}", [_build_row(result) for result in group])
        for name, group in group_results(results, "baseline").items()
    ]
