"""Synthetic rows of whole tables, from `fit`, a Gaussian copula and neural synthesizers."""

import functools
import importlib.util
import time
from collections.abc import Iterator

import numpy as np
import pandas as pd
import torch

import otflow_ext as of
from bench.baselines.synthesizers import FrameSampler, train_copula, train_neural_model
from bench.harness import sample_metrics
from bench.harness.mixed_tables import load_mixed_table, make_census_table, split_table
from bench.harness.options import NEURAL_SYNTHESIZERS, SYNTHESIZERS, Options
from bench.harness.report import load_runs
from bench.harness.results import BenchmarkResult, Row, Table, format_duration, group_results

FIT_SECONDS, NEURAL_SECONDS = 60.0, 600.0
SYNTHETIC_ROW_COUNT = 20_000
REFERENCE = "training rows"  # They are from the held-out rows' distribution, so their AUC is 0.5.
MAX_COPY_DISTANCE = 1e-5  # Above the rounding error of the nearest-neighbor search.


def train_synthesizer(name: str, train: pd.DataFrame, options: Options) -> FrameSampler:
    if name == REFERENCE:
        return train.head
    if name == "copula":
        return train_copula(train, options.seed)
    if name in NEURAL_SYNTHESIZERS:
        return train_neural_model(name, train, options.time_scale * NEURAL_SECONDS, options.seed)
    seconds = options.time_scale * FIT_SECONDS
    flow = of.fit(train, seconds=seconds, seed=options.seed, progress=False)
    generator = torch.Generator().manual_seed(options.seed)
    return functools.partial(flow.sample_frame, generator=generator)


def measure_synthesizer(name: str, frame: pd.DataFrame, options: Options) -> BenchmarkResult:
    if name in NEURAL_SYNTHESIZERS and not importlib.util.find_spec("ctgan"):
        return {"skip_reason": "ctgan is not installed"}
    train, held_out = split_table(frame)
    start = time.perf_counter()
    sample_frame = train_synthesizer(name, train, options)
    sampling_start = time.perf_counter()
    samples = sample_frame(len(held_out))
    sampling_seconds = time.perf_counter() - sampling_start
    distances, held_out_distances = (
        sample_metrics.compute_nearest_distances(rows, train) for rows in (samples, held_out)
    )
    return {
        "train_shape": train.shape,
        "training_seconds": sampling_start - start,
        "sampling_seconds": sampling_seconds,
        "auc": sample_metrics.compute_detection_auc(samples, held_out),
        "distance_ratio": np.median(distances) / np.median(held_out_distances),
        "copied_share": np.mean(distances < MAX_COPY_DISTANCE),
        "negative_share": sample_metrics.compute_negative_share(samples, train),
        "incomplete_share": samples.isna().any(axis=1).mean(),
        "point_mass_shares": {
            f"{column} = {value:g}": (samples[column] == value).mean()
            for column, value in sample_metrics.find_point_masses(train).items()
        },
    }


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    """Yields the saved results of the cases that `options` does not select, then the new ones."""
    if directory := options.data_directory:
        frames = {table: load_mixed_table(directory, table) for table in options.mixed_tables}
    else:
        frames = {"synthetic": make_census_table(SYNTHETIC_ROW_COUNT)}
    names = dict.fromkeys([REFERENCE, *options.synthesizers])
    saved_run = load_runs(options.output_directory).get("synthesis", {"results": []})
    for result in saved_run["results"]:
        if result["table"] not in frames or result["synthesizer"] not in names:
            yield result
    for table, frame in frames.items():
        for name in names:
            yield {"table": table, "synthesizer": name, **measure_synthesizer(name, frame, options)}


def _build_row(result: BenchmarkResult) -> Row:
    row: Row = {"table": result["table"], "rows from": result["synthesizer"]}
    if "skip_reason" in result:
        return row | {"AUC": f"skipped: {result['skip_reason']}"}
    is_reference = result["synthesizer"] == REFERENCE
    row |= {
        "AUC": f"{result['auc']:.3f}",
        "distance ratio": f"{result['distance_ratio']:.2f}",
        "copies": f"{result['copied_share']:.1%}",
        "negative": f"{result['negative_share']:.1%}",
        "with a blank": f"{result['incomplete_share']:.1%}",
        "point masses": ", ".join(
            f"{share:.1%} ({label})" if is_reference else f"{share:.1%}"
            for label, share in result["point_mass_shares"].items()
        ),
    }
    if not is_reference:
        row["training"] = format_duration(result["training_seconds"])
        row["sampling"] = format_duration(result["sampling_seconds"])
    return row


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    order = [REFERENCE, *SYNTHESIZERS]
    rows = [
        _build_row(result)
        for _, group in sorted(group_results(results, "table").items())
        for result in sorted(group, key=lambda result: order.index(result["synthesizer"]))
    ]
    return [Table("synthesis", rows)]
