"""Calls with default arguments on trained models, against another installation, NSF and JAX."""

import contextlib
import copy
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

import otflow_ext as of
from bench.harness.datasets import DISCRETE_DATASETS
from bench.harness.options import Options
from bench.harness.results import (
    BenchmarkResult,
    Comparison,
    Row,
    Table,
    compute_speedup,
    format_duration,
    format_speedup,
)
from bench.harness.timing import Timing, summarize_samples
from bench.harness.trained_models import RECIPES, TableFit, get_model_path, load_latent_flow
from bench.harness.worker import Request, Worker, start_worker
from otflow_ext._utils.bisection import find_smallest_accepted


class RowCounts(NamedTuple):
    batch: int = 2000  # or all test rows, if there are fewer
    backward: int = 256
    single_row: int = 100  # scored one at a time


TABLES = ("magic", "housing", "wine", "power", "hepmass", "bsds")
MODELS = {
    **{f"fit-{table}": RowCounts() for table in TABLES},
    "miniboone": RowCounts(500, 128, 50),
    "mnist": RowCounts(128, 32, 20),
}
QUICK_MODELS = {"quick-fit": RowCounts(200, 32, 10)}
ROUND_COUNT = 5
FIT_ROUND_COUNT, FIT_ITERATIONS, QUICK_FIT_ITERATIONS = 2, 150, 30
CALL_LABELS = {
    "score": "`log_prob`",
    "sample": "`sample`",
    "single_row": "`log_prob`, one row",
    "backward": "`log_prob` + backward",
    "fit": "`fit` iteration",
}
LIBRARY_LABELS = {
    "score": "scoring, against zuko NSF",
    "sample_latent": "sampling, against calibrated JAX",
}

type Sides = dict[str, tuple[Worker, Request]]  # by "ours", "baseline" or "library"


def time_sides(sides: Sides, row_count: int, round_count: int, seconds: float) -> dict[str, Timing]:
    """Like `time_jobs`, for requests to workers."""
    samples: dict[str, list[float]] = {side: [] for side in sides}
    for _ in range(round_count):
        for side, (worker, request) in sides.items():
            samples[side] += worker.measure_seconds(request, seconds / round_count)
    return {
        side: summarize_samples([row_count * sample for sample in samples[side]], row_count)
        for side in sides
    }


def write_version_1_copy(source_path: Path, target_path: Path) -> None:
    """Copies a model file in format version 1, which every release reads."""

    def decode_float(node: dict[str, Any]) -> Any:
        return float(node["$float"]) if "$float" in node else node

    with safetensors.safe_open(source_path, "pt") as file:
        saved = file.metadata()
    metadata = {"format": saved["format"], "version": "1"}
    for key in saved.keys() - {"format", "version", "checksum"}:
        metadata[key] = json.dumps(json.loads(saved[key], object_hook=decode_float))
    safetensors.torch.save_file(safetensors.torch.load_file(source_path), target_path, metadata)


@torch.no_grad()
def calibrate_sampling_steps(flow: of.OTFlow, noise: Tensor) -> int:
    """Returns the fewest fixed steps at which every sample of `noise` meets the tolerance."""
    accurate_flow = copy.deepcopy(flow).double()
    accurate_flow.tolerance /= 30
    expected = accurate_flow.generate(noise.double())

    def is_accurate(steps: int) -> bool:
        errors = (flow.generate(noise, steps=steps) - expected).norm(dim=1)
        return errors.max().item() <= flow.tolerance / 10

    upper_bound = next(2**exponent for exponent in range(13) if is_accurate(2**exponent))
    return find_smallest_accepted(is_accurate, upper_bound // 2, upper_bound)


def measure_model(
    name: str, counts: RowCounts, workers: dict[str, Worker], directory: Path, options: Options
) -> Iterator[BenchmarkResult]:
    """Times every call on the model `name`. The workers read their inputs from `directory`."""
    recipe, model_path = RECIPES[name], directory / f"{name}.otflow"
    write_version_1_copy(get_model_path(name, options), model_path)
    is_fit, x = isinstance(recipe, TableFit), recipe.get_test_rows(options).x[: counts.batch]

    def make_request(call: str, rows: Tensor, count: int = 0, path: Path = model_path) -> Request:
        rows_path = directory / f"{name}-{call}-{len(rows)}-{path.stem}.pt"
        torch.save(rows.clone(), rows_path)
        return Request(call, str(path), str(rows_path), count)

    def list_sides(request: Request) -> Sides:
        return {side: (workers[side], request) for side in ("ours", "baseline") if side in workers}

    for call, rows in (
        ("score", x),
        ("sample", x),
        ("single_row", x[: counts.single_row]),
        ("backward", x[: counts.backward]),
    ):
        sides = list_sides(make_request(call, rows))
        if call == "score" and is_fit:
            sides["library"] = workers["library"], make_request("spline", rows)
        timings = time_sides(sides, len(rows), ROUND_COUNT, 2 * options.timing_seconds)
        yield {"call": call, "timings": timings}

    flow, _ = load_latent_flow(name, options)
    flow.save(latent_path := directory / f"{name}-latent.otflow")
    noise = torch.randn(len(x), flow.features, generator=torch.Generator().manual_seed(0))
    steps = calibrate_sampling_steps(flow, noise[:1000])
    sides = {
        "ours": (workers["ours"], make_request("sample", noise, path=latent_path)),
        "library": (workers["library"], make_request("jax", noise, steps, latent_path)),
    }
    timings = time_sides(sides, len(noise), ROUND_COUNT, 2 * options.timing_seconds)
    yield {"call": "sample_latent", "steps": steps, "timings": timings}

    if is_fit:
        iterations = FIT_ITERATIONS if options.data_directory else QUICK_FIT_ITERATIONS
        rows = torch.from_numpy(recipe.load_split(options).train)
        request = make_request("fit", rows, iterations)
        request = request._replace(numeric_only=recipe.dataset in DISCRETE_DATASETS)
        yield {"call": "fit", "timings": time_sides(list_sides(request), 1, FIT_ROUND_COUNT, 0)}


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    interpreters = dict.fromkeys(["ours", "library"], Path(sys.executable))
    if options.baseline_python:
        interpreters["baseline"] = options.baseline_python
    with contextlib.ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        workers = {side: stack.enter_context(start_worker(p)) for side, p in interpreters.items()}
        for name, counts in (MODELS if options.data_directory else QUICK_MODELS).items():
            for result in measure_model(name, counts, workers, directory, options):
                yield {"model": name, **result}


def _format_cell(timings: dict[str, Timing], side: str, shown_side: str) -> str:
    """Formats the time per row of `shown_side`, and our speedup over `side` if it was timed."""
    duration = format_duration(timings[shown_side]["median"])
    if side not in timings:
        return duration
    return f"{duration} ({format_speedup(compute_speedup(timings[side], timings['ours']))})"


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    call_rows: dict[str, Row] = {}
    library_rows: dict[str, Row] = {}
    for result in results:
        model, call, timings = result["model"], result["call"], result["timings"]
        if call in CALL_LABELS:
            row = call_rows.setdefault(model, {"model": model})
            row[CALL_LABELS[call]] = _format_cell(timings, "baseline", "ours")
        if "library" in timings:
            row = library_rows.setdefault(model, {"model": model})
            row[LIBRARY_LABELS[call]] = _format_cell(timings, "library", "library")
            if "steps" in result:
                row["JAX's steps"] = result["steps"]
    return [
        Table("default_calls", list(call_rows.values())),
        Table("default_calls_libraries", list(library_rows.values())),
    ]


def list_comparisons(results: list[BenchmarkResult]) -> Iterator[Comparison]:
    for result in results:
        if "library" in (timings := result["timings"]):
            speedup = compute_speedup(timings["library"], timings["ours"])
            yield Comparison(f"default {LIBRARY_LABELS[result['call']]}", result["model"], speedup)
