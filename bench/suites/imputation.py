"""The error of `impute` on cells removed at random, against scikit-learn's `IterativeImputer`."""

import functools
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.impute import IterativeImputer, SimpleImputer

import otflow_ext as of
from bench.harness.datasets import load_split, make_synthetic_split, remove_cells
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table, format_duration

FIT_SECONDS, MISSING_RATE, MAX_TEST_ROWS = 60.0, 0.2, 2000
SYNTHETIC_SHAPE = (6, 12_000)  # columns, rows
METHOD_LABELS = {
    "column_mean": "column mean",
    "iterative": "`IterativeImputer`",
    "mean": '`impute`, "mean"',
    "draw": '`impute`, "draw"',
}


def run_timed[Result](call: Callable[[], Result]) -> tuple[Result, float]:
    """Returns the result of `call`, and its seconds."""
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def compute_rmse(imputed: np.ndarray, expected: np.ndarray, is_missing: np.ndarray) -> float:
    return np.sqrt(np.mean((imputed - expected)[is_missing] ** 2)).item()


def measure_table(rows: np.ndarray, options: Options) -> BenchmarkResult:
    incomplete, scale = remove_cells(rows, MISSING_RATE, options.seed), rows.std(0)
    test_indices = np.random.default_rng(0).permutation(len(rows))[:MAX_TEST_ROWS]
    test, expected = incomplete[test_indices], rows[test_indices]
    seconds = options.time_scale * FIT_SECONDS
    flow, fit_seconds = run_timed(
        lambda: of.fit(incomplete, seconds=seconds, seed=options.seed, progress=False)
    )
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        imputer, iterative_seconds = run_timed(lambda: IterativeImputer().fit(incomplete))
    impute = functools.partial(flow.impute, generator=torch.Generator().manual_seed(options.seed))
    imputers = {
        "column_mean": SimpleImputer().fit(incomplete).transform,
        "iterative": imputer.transform,
        "mean": functools.partial(impute, method="mean"),
        "draw": functools.partial(impute, method="draw"),
    }
    errors, imputation_seconds = {}, {}
    for method, impute_rows in imputers.items():
        imputed, imputation_seconds[method] = run_timed(functools.partial(impute_rows, test))
        errors[method] = compute_rmse(imputed / scale, expected / scale, np.isnan(test))
    return {
        "shape": rows.shape,
        "rmse": errors,
        "training_seconds": {"fit": fit_seconds, "iterative": iterative_seconds},
        "imputation_seconds": imputation_seconds,
    }


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    if not options.data_directory:
        rows = make_synthetic_split(*SYNTHETIC_SHAPE).train
        yield {"dataset": "synthetic", **measure_table(rows, options)}
        return
    for dataset in options.fit_quality_datasets:
        rows = load_split(options.data_directory, dataset).train
        yield {"dataset": dataset, **measure_table(rows, options)}


def _build_row(result: BenchmarkResult) -> Row:
    training, imputation = result["training_seconds"], result["imputation_seconds"]

    def format_times(*durations: float) -> str:
        return ", ".join(map(format_duration, durations))

    return {
        "table": result["dataset"],
        "rows × columns": "{} × {}".format(*result["shape"]),
        **{label: f"{result['rmse'][method]:.3f}" for method, label in METHOD_LABELS.items()},
        "times of `IterativeImputer`": format_times(training["iterative"], imputation["iterative"]),
        "our times": format_times(training["fit"], imputation["mean"], imputation["draw"]),
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    return [Table("imputation", [_build_row(result) for result in results])]
