"""The fused kernels against `backend="reference"`, on model sizes that are drawn from the seed."""

import functools
import math
import random
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import otflow_ext as of
from bench.harness.options import Options
from bench.harness.results import (
    BenchmarkResult,
    Comparison,
    Row,
    Table,
    compute_speedup,
    format_speedup,
    group_results,
)
from bench.harness.shapes import Shape, make_random_flow
from bench.harness.timing import Job, Timing, time_jobs

STEPS = 2
FEATURE_RANGE, HIDDEN_RANGE, CONTEXT_RANGE, LAYER_RANGE = (1, 784), (8, 1024), (1, 256), (2, 6)
RANDOM_SIZE_COUNT = 12  # besides the four extremes of features and hidden
# Further sizes with an odd width, which never fills the last SIMD vector.
NARROW_SIZE_COUNT, NARROW_FEATURE_RANGE, NARROW_HIDDEN_RANGE = 5, (1, 16), (3, 47)
MAX_ROWS, MAX_MULTIPLY_ADDS = 1_000_000, 4e9  # of one call


class ModelSize(NamedTuple):
    shape: Shape
    context: int
    dtype: torch.dtype

    def __str__(self) -> str:
        shape, dtype = self.shape, str(self.dtype).removeprefix("torch.")
        return f"{shape.features}, {shape.hidden}, {shape.layers}, {self.context}, {dtype}"


class EntryPoint(NamedTuple):
    function: Callable[[of.OTFlow, Tensor, Tensor | None], Tensor]
    gradients_per_row: int  # approximate, like `traces_per_row`
    traces_per_row: int
    has_backward: bool = False


def compute_laplacian(flow: of.OTFlow, x: Tensor, context: Tensor | None) -> Tensor:
    _, laplacian = flow.potential.derivatives(x, 0.3, context, backend=flow.backend)
    return laplacian


def compute_rk4_logdet(flow: of.OTFlow, x: Tensor, context: Tensor | None) -> Tensor:
    potential, backend = flow.potential, flow.backend
    _, logdet, _, _ = of.integrate(potential, x, STEPS, 0, 1, context, "rk4", backend=backend)
    return logdet


def compute_loss(flow: of.OTFlow, x: Tensor, context: Tensor | None) -> Tensor:
    return flow.loss(x, context, STEPS)


ENTRY_POINTS = {
    "`derivatives`": EntryPoint(compute_laplacian, 1, 1),
    "`derivatives` + backward": EntryPoint(compute_laplacian, 1, 1, has_backward=True),
    '`integrate`, "rk4"': EntryPoint(compute_rk4_logdet, 8, 8),
    "`log_prob`": EntryPoint(of.OTFlow.log_prob, 80, 16),
    "`log_prob` + backward": EntryPoint(of.OTFlow.log_prob, 80, 16, has_backward=True),
    "`generate`": EntryPoint(of.OTFlow.generate, 60, 0),
    "`loss` + backward": EntryPoint(compute_loss, 11, 2, has_backward=True),
}


def sample_model_sizes(seed: int) -> Iterator[ModelSize]:
    generator = random.Random(f"entry_points {seed}")

    def sample_log_uniform(bounds: tuple[int, int]) -> int:
        return round(math.exp(generator.uniform(*map(math.log, bounds))))

    pairs = [(features, hidden) for hidden in HIDDEN_RANGE for features in FEATURE_RANGE]
    for _ in range(RANDOM_SIZE_COUNT):
        pairs.append((sample_log_uniform(FEATURE_RANGE), sample_log_uniform(HIDDEN_RANGE)))
    for _ in range(NARROW_SIZE_COUNT):
        hidden = sample_log_uniform(NARROW_HIDDEN_RANGE) | 1
        pairs.append((sample_log_uniform(NARROW_FEATURE_RANGE), hidden))
    for features, hidden in pairs:
        shape = Shape(features, hidden, generator.randint(*LAYER_RANGE))
        context = generator.choice([0, sample_log_uniform(CONTEXT_RANGE)])
        yield ModelSize(shape, context, generator.choice([torch.float32, torch.float64]))


def estimate_multiply_adds(size: ModelSize, entry_point: EntryPoint) -> float:
    """Estimates the reference's cost for one row, in float32 multiply-adds."""
    d, m, layers = size.shape.features, size.shape.hidden, size.shape.layers
    # An elementwise operation costs the reference about as much as 40 multiply-adds.
    gradient_cost = 2 * (m + 10) * (d + size.context + 40) + 2 * layers * m * (m + 40)
    trace_cost = d * (layers - 1) * m * (m + 40)
    cost = entry_point.gradients_per_row * gradient_cost + entry_point.traces_per_row * trace_cost
    return cost * size.dtype.itemsize / 4 * (3 if entry_point.has_backward else 1)


def time_backends(
    flow: of.OTFlow, size: ModelSize, entry_point: EntryPoint, row_count: int, options: Options
) -> dict[str, Timing]:
    tensor_options = {"dtype": size.dtype, "device": options.device}
    x = torch.randn(row_count, size.shape.features, **tensor_options)
    context = torch.randn(row_count, size.context, **tensor_options) if size.context else None
    weights = list(flow.parameters())

    def run_backend(backend: str) -> None:
        flow.backend = backend
        with torch.set_grad_enabled(entry_point.has_backward):
            output = entry_point.function(flow, x, context)
        if entry_point.has_backward:
            torch.autograd.grad(output.sum(), weights, allow_unused=True)

    jobs = {
        backend: Job(functools.partial(run_backend, backend), row_count)
        for backend in ("fused", "reference")
    }
    # There is no warm-up: the median of three rounds ignores a slow first call.
    return time_jobs(jobs, options.timing_seconds / 10)


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    for size in sample_model_sizes(options.seed):
        flow = make_random_flow(size.shape, size.context).to(options.device, size.dtype)
        for name, entry_point in ENTRY_POINTS.items():
            max_rows = MAX_MULTIPLY_ADDS / estimate_multiply_adds(size, entry_point)
            if max_rows < 1 / 4:  # One row would take the reference many seconds.
                continue
            for row_count in sorted({1, min(MAX_ROWS, max(1, int(max_rows)))}):
                timings = time_backends(flow, size, entry_point, row_count, options)
                yield {"call": name, "case": f"{size}, {row_count}", "timings": timings}


def _compute_speedup(result: BenchmarkResult) -> float:
    return compute_speedup(result["timings"]["reference"], result["timings"]["fused"])


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    rows: list[Row] = []
    for name, group in group_results(results, "call").items():
        worst = min(group, key=_compute_speedup)
        rows.append({
            "call": name,
            "cases": len(group),
            "median": format_speedup(statistics.median(map(_compute_speedup, group))),
            "worst": format_speedup(_compute_speedup(worst)),
            "at d, m, layers, context, dtype, rows": worst["case"],
        })  # fmt: skip
    return [Table("entry_points", rows)]


def list_comparisons(results: list[BenchmarkResult]) -> Iterator[Comparison]:
    group = 'the kernels, against `backend="reference"`'
    return (Comparison(group, result["call"], _compute_speedup(result)) for result in results)
