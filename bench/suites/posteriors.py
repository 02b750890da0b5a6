"""Posteriors on three sbibm tasks: `fit` and our sbi estimator, against sbi's default models."""

import contextlib
import io
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from sbi.inference import FMPE, NPE
from sbi.utils import BoxUniform
from torch import Tensor

import otflow_ext as of
from bench.harness.options import Options
from bench.harness.report import load_runs
from bench.harness.results import BenchmarkResult, Row, Table, format_duration
from bench.harness.simulators import (
    TASKS,
    Task,
    compute_c2st,
    get_reference_path,
    load_references,
)
from otflow_ext.sbi import OTFlowConfig

SIMULATION_COUNT, FIT_SECONDS, MAX_EPOCHS = 10_000, 60.0, 1000
FULL_SAMPLE_COUNT, QUICK_SAMPLE_COUNT = 10_000, 2000  # on each side of a C2ST
SCORED_ROW_COUNT, SYNTHETIC_ROW_COUNT = 1000, 200_000
METHOD_LABELS = {
    "fit": "`of.fit`",
    "two_fits": "`of.fit`, through the likelihood",
    "otflow": "NPE, `OTFlowConfig`",
    "npe": "NPE, default flow",
    "fmpe": "FMPE",
}


class Posterior(NamedTuple):
    """Functions whose last argument is one observation."""

    sample: Callable[[int, Tensor], Tensor]
    log_prob: Callable[[Tensor, Tensor], Tensor]


def train_sbi_posterior(method: str, task: Task, theta: Tensor, x: Tensor) -> Posterior:
    prior = BoxUniform(*(torch.full((task.parameter_count,), bound) for bound in task.bounds))
    settings: dict[str, Any] = {"density_estimator": OTFlowConfig()} if method == "otflow" else {}
    # sbi writes its logs under the working directory.
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        contextlib.chdir(directory),
        contextlib.redirect_stdout(io.StringIO()),
    ):
        trainer = (FMPE if method == "fmpe" else NPE)(prior, show_progress_bars=False, **settings)
        trainer.append_simulations(theta, x).train(max_num_epochs=MAX_EPOCHS)
        posterior = trainer.build_posterior()
    # The normalization draws samples, and would dominate the scoring time.
    keywords = {} if method == "fmpe" else {"norm_posterior": False}
    return Posterior(
        lambda count, observation: posterior.sample(
            (count,), observation, show_progress_bars=False
        ),
        lambda rows, observation: posterior.log_prob(rows, observation, **keywords),
    )


def train_posterior(method: str, task: Task, options: Options) -> Posterior:
    theta, x = task.draw_simulations(SIMULATION_COUNT, options.seed)
    torch.manual_seed(options.seed)
    if method not in ("fit", "two_fits"):
        return train_sbi_posterior(method, task, theta, x)
    seconds = options.time_scale * FIT_SECONDS
    if method == "two_fits":
        deadline = time.monotonic() + seconds
        likelihood = of.fit(x, theta, seconds / 3, options.seed, progress=False)
        theta = torch.empty(SYNTHETIC_ROW_COUNT, task.parameter_count).uniform_(*task.bounds)
        x = likelihood.sample((), theta, likelihood.training_steps)
        seconds = max(deadline - time.monotonic(), seconds / 3)
    flow = of.fit(theta, x, seconds, options.seed, bounds=task.bounds, progress=False)
    return Posterior(lambda count, observation: flow.sample((count,), observation), flow.log_prob)


def measure_times(
    method: str, task_name: str, options: Options
) -> tuple[BenchmarkResult, list[tuple[Tensor, Tensor]]]:
    """Also returns the reference samples and the model's, for each observation that has a file."""
    task, directory = TASKS[task_name], options.data_directory
    count = FULL_SAMPLE_COUNT if options.full else QUICK_SAMPLE_COUNT
    result: BenchmarkResult = {"task": task_name, "method": method, "sample_count": count}
    start = time.perf_counter()
    posterior = train_posterior(method, task, options)
    result["training_seconds"] = time.perf_counter() - start
    observations, references = task.draw_simulations(1, options.seed + 1)[1], []
    if directory and get_reference_path(directory, task_name).exists():
        observations, references = load_references(directory, task_name)
    with torch.no_grad():
        start = time.perf_counter()
        rows = posterior.sample(SCORED_ROW_COUNT, observations[0])
        result["sampling_seconds"], start = time.perf_counter() - start, time.perf_counter()
        posterior.log_prob(rows, observations[0])
        result["scoring_seconds"] = time.perf_counter() - start
        pairs = zip(observations, references, strict=False)
        return result, [(reference[:count], posterior.sample(count, x)) for x, reference in pairs]


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    """Yields the saved results of the cases that `options` does not select, then the new ones."""
    for result in load_runs(options.output_directory).get("posteriors", {"results": []})["results"]:
        if result["task"] not in options.tasks or result["method"] not in options.estimators:
            yield result
    # The classifiers are not timed, so they run last, and need no idle machine.
    cases = [measure_times(m, task, options) for task in options.tasks for m in options.estimators]
    for result, pairs in cases:
        yield result | {"c2st": [compute_c2st(*pair, torch.get_num_threads()) for pair in pairs]}


def _build_row(result: BenchmarkResult) -> Row:
    row: Row = {"task": result["task"], "method": METHOD_LABELS[result["method"]]}
    if scores := result["c2st"]:
        summary = f"{statistics.mean(scores):.3f} ({min(scores):.2f} to {max(scores):.2f})"
        row[f"C2ST, {result['sample_count']} a side"] = summary
    stages = ("training", "sampling", "scoring")
    return row | {stage: format_duration(result[f"{stage}_seconds"]) for stage in stages}


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    cases = [(task, method) for task in TASKS for method in METHOD_LABELS]
    results = sorted(results, key=lambda result: cases.index((result["task"], result["method"])))
    return [Table("posteriors", [_build_row(result) for result in results])]
