"""The time of `fit` on `--device` to the test NLL that it reaches on two CPU threads."""

import functools
import time
from collections.abc import Iterator

import torch

import otflow_ext as of
from bench.harness.datasets import Split, load_split, make_synthetic_split
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table, format_speedup

BASELINE_SECONDS, BASELINE_THREAD_COUNT = 30.0, 2
# The learning rate's schedule depends on the budget, so each budget is a separate fit.
BUDGET_FRACTIONS = (1 / 20, 1 / 10, 1 / 5, 1 / 2, 1)
SYNTHETIC_SHAPE = (10, 19_000)  # the columns and rows of MAGIC


def time_fit(split: Split, device: str, seconds: float, seed: int) -> BenchmarkResult:
    """Runs `fit` with the defaults of `device`, after an untimed warm-up."""
    fit_model = functools.partial(of.fit, split.train, seed=seed, device=device, progress=False)
    fit_model(iterations=4)
    start = time.perf_counter()
    flow = fit_model(seconds=seconds)
    elapsed_seconds = time.perf_counter() - start
    with torch.no_grad():
        nll = -flow.cpu().log_prob(split.test).mean().item()
    return {
        "device": device,
        "hidden": flow.potential.hidden,
        "iterations": flow.history.records[-1].iteration,
        "seconds": elapsed_seconds,
        "nll": nll,
    }


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    """Yields the CPU's result, then those of growing budgets until one reaches its NLL."""
    if options.data_directory:
        dataset, split = "magic", load_split(options.data_directory, "magic")
    else:
        dataset, split = "synthetic", make_synthetic_split(*SYNTHETIC_SHAPE)
    seconds, thread_count = options.time_scale * BASELINE_SECONDS, torch.get_num_threads()
    torch.set_num_threads(BASELINE_THREAD_COUNT)
    try:
        baseline = time_fit(split, "cpu", seconds, options.seed)
    finally:
        torch.set_num_threads(thread_count)
    yield baseline | {"dataset": dataset, "device": f"cpu, {BASELINE_THREAD_COUNT} threads"}
    for fraction in BUDGET_FRACTIONS:
        result = time_fit(split, options.device, fraction * seconds, options.seed)
        yield result | {"dataset": dataset}
        if result["nll"] <= baseline["nll"]:
            return


def _build_row(result: BenchmarkResult, baseline: BenchmarkResult) -> Row:
    is_reached = result["nll"] <= baseline["nll"]
    return {
        "table": result["dataset"],
        "device": result["device"],
        "width": result["hidden"],
        "iterations": result["iterations"],
        "time": f"{result['seconds']:.1f} s",
        "test NLL": f"{result['nll']:.3f}",
        "speedup": format_speedup(baseline["seconds"] / result["seconds"] if is_reached else 0),
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    return [Table("fit_device", [_build_row(result, results[0]) for result in results])]
