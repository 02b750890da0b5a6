"""Predicts a left-out snapshot from the others, with `fit_transport` and with POT."""

import statistics
import warnings
from collections.abc import Iterator

import ot
import pandas as pd
import torch
from torch import Tensor

import otflow_ext as of
from bench.baselines.transport_maps import fit_exact_map, fit_linear_map
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table, group_results

ITERATIONS, SEED_COUNT, SYNTHETIC_ROW_COUNT = None, 3, 500
BASELINES = {"POT, exact": fit_exact_map, "POT, linear": fit_linear_map}


def load_snapshots(options: Options) -> dict[float, Tensor]:
    if options.data_directory and (path := options.data_directory / "emt.csv").exists():
        groups = pd.read_csv(path).groupby("samples")
        return {t: torch.tensor(rows.drop(columns="samples").to_numpy()) for t, rows in groups}
    noise = torch.randn(3, SYNTHETIC_ROW_COUNT, 3, generator=torch.Generator().manual_seed(0))
    return {t: (rows + t * rows.tanh()).double() for t, rows in enumerate(noise)}


def compute_distance(x: Tensor, y: Tensor) -> float:
    """Returns the exact 1-Wasserstein distance between two sets of rows."""
    return float(ot.emd2([], [], ot.dist(x, y, "euclidean").numpy(), numItermax=10**7))


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    snapshots = load_snapshots(options)
    times = list(snapshots)
    for before, left_out, after in zip(times, times[1:], times[2:], strict=False):
        others = {t: rows for t, rows in snapshots.items() if t != left_out}
        start, end = snapshots[before], snapshots[after]
        predictions = {}
        for seed in range(options.seed, options.seed + SEED_COUNT):
            with warnings.catch_warnings(action="ignore", category=of.ConvergenceWarning):
                transport = of.fit_transport(
                    *others.values(),
                    times=list(others),
                    seed=seed,
                    iterations=ITERATIONS,
                    progress=False,
                )
            predictions["`fit_transport`", seed] = transport.push_forward(
                start, left_out, start=before
            )
        fraction = (left_out - before) / (after - before)
        for label, fit_map in BASELINES.items():
            predictions[label, 0] = start.lerp(fit_map(start, end)(start), fraction)
        predictions["no motion", 0] = start
        for (method, _), rows in predictions.items():
            distance, mmd = (
                compute_distance(rows, snapshots[left_out]),
                of.mmd(rows, snapshots[left_out], 0.25),
            )
            yield {"time": left_out, "method": method, "distance": distance, "mmd": mmd}


def _build_row(time: float, group: list[BenchmarkResult]) -> Row:
    row: Row = {"left-out time": f"{time:g}"}
    for method, runs in group_results(group, "method").items():
        distance, mmd = (statistics.mean(run[key] for run in runs) for key in ("distance", "mmd"))
        row[method] = f"{distance:.4f}, {mmd:.4f}"
    return row


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    groups = group_results(results, "time").items()
    return [Table("transport_snapshots", [_build_row(*group) for group in groups])]
