"""`fit_log_density` against zuko's flows, each trained for the same time on the same threads."""

import time
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor

import otflow_ext as of
from bench.baselines.zuko_variational import FLOWS, VariationalBaseline
from bench.harness.log_densities import TARGETS, LogDensityTarget
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table, group_results
from otflow_ext._training.budget import TrainingBudget
from otflow_ext._training.loop import TrainingLoop
from otflow_ext._variational.report import VariationalReport

SECONDS, SAMPLE_COUNT, CHUNK_SIZE = 10.0, 300_000, 10_000
OURS = "fit_log_density"
ANNEALED_TARGETS = ("ring", "mixture")

type Samples = tuple[Tensor, Tensor]  # rows and their log-densities under the model


def split_sample_count() -> list[int]:
    return [len(chunk) for chunk in torch.arange(SAMPLE_COUNT).split(CHUNK_SIZE)]


def run_ours(
    target: LogDensityTarget, seconds: float, seed: int
) -> tuple[BenchmarkResult, Samples]:
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=of.ConvergenceWarning):
        flow = of.fit_log_density(
            target.log_density, target.features, seconds=seconds, seed=seed, progress=False
        )
    costs = {
        "seconds": time.perf_counter() - start,
        "iterations": flow.history.records[-1].iteration,
    }
    flow.tolerance = 1e-3  # The default allows errors above the smallest KL divergences.
    with torch.no_grad():
        return costs, flow.rsample_and_log_prob((SAMPLE_COUNT,))


def run_baseline(
    name: str, target: LogDensityTarget, seconds: float, is_annealed: bool
) -> tuple[BenchmarkResult, Samples]:
    model = VariationalBaseline(name, target.features)
    loop = TrainingLoop(TrainingBudget(seconds=seconds), name, show_progress=False)
    model.maximize_elbo(target.log_density, is_annealed, loop)
    with torch.no_grad():
        x, log_prob = zip(*map(model.sample_with_log_prob, split_sample_count()), strict=True)
    costs = {"seconds": loop.elapsed_seconds, "iterations": loop.iteration}
    return costs, (torch.cat(x), torch.cat(log_prob))


def summarize_samples(target: LogDensityTarget, samples: Samples, log_z: float) -> BenchmarkResult:
    x, log_prob = samples
    log_p = torch.cat([target.log_density(rows.double()) for rows in x.split(CHUNK_SIZE)])
    report = VariationalReport.from_log_weights(log_p - log_prob)
    return {
        "kl": log_z - report.elbo,
        "kl_standard_error": report.elbo_standard_error,
        "effective_fraction": report.effective_sample_size / report.sample_count,
        "log_z_error": report.log_z - log_z,
        "log_z_standard_error": report.log_z_standard_error,
    }


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    seconds = options.time_scale * SECONDS
    for target_name, target in TARGETS.items():
        log_z = target.compute_log_z()
        for model in (OURS, *FLOWS):
            torch.manual_seed(options.seed)
            if model == OURS:
                costs, samples = run_ours(target, seconds, options.seed)
            else:
                costs, samples = run_baseline(
                    model, target, seconds, target_name in ANNEALED_TARGETS
                )
            labels = {"target": target_name, "features": target.features, "model": model}
            yield labels | costs | summarize_samples(target, samples, log_z)


def _build_row(result: BenchmarkResult, lowest_kl: float) -> Row:
    kl = "{kl:.5f} ± {kl_standard_error:.5f}".format(**result)
    return {
        "target": "{target}, d = {features}".format(**result),
        "model": f"`{OURS}`" if result["model"] == OURS else result["model"],
        "KL": f"**{kl}**" if result["kl"] == lowest_kl else kl,
        "effective samples": f"{result['effective_fraction']:.1%}",
        "error of log Z": "{log_z_error:+.4f} ± {log_z_standard_error:.4f}".format(**result),
        "iterations": result["iterations"],
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    rows = [
        _build_row(result, min(other["kl"] for other in group))
        for group in group_results(results, "target").values()
        for result in group
    ]
    return [Table("variational", rows)]
