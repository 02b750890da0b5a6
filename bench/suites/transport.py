"""`fit_transport` against POT and OTT-JAX on pairs with a known map, under one time limit."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

import otflow_ext as of
from bench.baselines.transport_maps import Map, fit_enot_map, fit_linear_map, iter_entropic_maps
from bench.harness.options import Options
from bench.harness.report import load_runs
from bench.harness.results import BenchmarkResult, Row, Table, group_results
from bench.harness.transport_pairs import load_pair

DIMENSIONS, SECONDS = (2, 16, 64), 300.0
ROW_COUNT, TEST_ROW_COUNT = 100_000, 16_384
METHOD_LABELS = {
    "fit_transport": "`fit_transport`",
    "enot": "OTT-JAX, neural dual",
    "sinkhorn": "POT, entropic",
    "linear": "POT, linear",
}


def fit_maps(
    method: str, source: Tensor, target: Tensor, options: Options
) -> tuple[list[Map], BenchmarkResult]:
    seconds = options.time_scale * SECONDS
    match method:
        case "linear":
            return [fit_linear_map(source, target)], {}
        case "sinkhorn":
            return list(iter_entropic_maps(source, target, seconds)), {}
        case "enot":
            return [fit_enot_map(source, target, seconds, options.seed)], {}
    transport = of.fit_transport(source, target, seconds=seconds, seed=options.seed, progress=False)
    return [transport.push_forward], transport.reports[0]._asdict()


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    """Yields the saved results of the methods that `options` does not select, then the new ones."""
    for result in load_runs(options.output_directory).get("transport", {"results": []})["results"]:
        if result["method"] not in options.transport_methods:
            yield result
    for features in DIMENSIONS:
        pair = load_pair(options.data_directory, features)
        generator = torch.Generator().manual_seed(options.seed)
        source, other, test = (
            pair.sample_source(n, generator) for n in (ROW_COUNT, ROW_COUNT, TEST_ROW_COUNT)
        )
        target, expected = pair.apply_map(other), pair.apply_map(test)
        true_distance = float((target - other).square().sum(1).mean())
        for method in options.transport_methods:
            start = time.perf_counter()
            maps, details = fit_maps(method, source, target, options)
            seconds = time.perf_counter() - start
            error = min(
                float((apply(test) - expected).square().mean().nan_to_num(torch.inf))
                for apply in maps
            )
            uvp = 100 * error / float(target.var(0).mean())
            yield details | {
                "features": features,
                "method": method,
                "seconds": seconds,
                "uvp": uvp,
                "true_distance": true_distance,
            }


def _build_row(group: list[BenchmarkResult]) -> Row:
    row: Row = {"d": group[0]["features"]}
    by_method = {result["method"]: result for result in group}
    for method, label in METHOD_LABELS.items():
        if method in by_method:
            row[label] = "{uvp:.3g} in {seconds:.0f} s".format(**by_method[method])
    if ours := by_method.get("fit_transport"):
        row["W₂², ours"] = "{squared_distance:.4g} ± {standard_error:.2g}".format(**ours)
    return row | {"W₂², true": f"{group[0]['true_distance']:.4g}"}


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    groups = sorted(group_results(results, "features").items())
    return [Table("transport", [_build_row(group) for _, group in groups])]
