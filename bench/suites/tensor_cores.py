"""The tensor-core kernels against the scalar ones, and against baselines that may use TF32."""

import copy
import functools
import itertools
from collections.abc import Iterator

import torch
from torch import Tensor

import otflow_ext as of
from bench.baselines.implementations import (
    BASELINES,
    TASK_LABELS,
    build_fused,
    compute_max_baseline_rows,
    compute_relative_error,
    flatten_output,
)
from bench.harness.options import Options
from bench.harness.results import (
    BenchmarkResult,
    Row,
    Table,
    compute_speedup,
    format_call_time,
    format_speedup,
)
from bench.harness.shapes import SHAPES, Shape, make_random_flow
from bench.harness.timing import Call, Job, time_jobs
from otflow_ext._ops.derivatives import derivative_operator
from otflow_ext._ops.types import DerivativeOptions

LARGE_ROW_COUNT = 100_000
ERROR_ROWS = 2000
SCALAR_TOLERANCE = 1e-4  # selects the scalar kernels


def measure_error(call: Call, exact_call: Call, task: str) -> float:
    """Returns the rounding error of `call`: relative for "train", and otherwise the largest."""
    actual, expected = flatten_output(call()), flatten_output(exact_call())
    if task == "train":
        return compute_relative_error(actual, expected)
    return (actual - expected).abs().max().item()


def measure_task(flow: of.OTFlow, shape: Shape, task: str, options: Options) -> BenchmarkResult:
    x = torch.randn(shape.batch_size, shape.features, device=options.device)
    scalar_flow, exact_flow = copy.deepcopy(flow), copy.deepcopy(flow).double()
    scalar_flow.tolerance = SCALAR_TOLERANCE

    def make_call(model: of.OTFlow, rows: Tensor, trace: str | None = None) -> Call:
        return build_fused(model, shape.steps, trace)(task, rows.to(model.potential.A))

    jobs, errors = {}, {}
    # A training step's default nodes are random, so its error is measured at fixed ones.
    rows, trace = x[:ERROR_ROWS], "gauss" if task == "train" else None
    for name, model in (("ours", flow), ("scalar", scalar_flow)):
        jobs[name] = Job(make_call(model, x), len(x))
        jobs[name].call()
        calls = make_call(model, rows, trace), make_call(exact_flow, rows, trace)
        errors[name] = measure_error(*calls, task)
    # Where a baseline's Jacobians would not fit in memory, it gets fewer rows.
    rows = x if task == "sample" else x[: compute_max_baseline_rows(shape, options.device)]
    for name in options.baselines:
        jobs[name] = Job(BASELINES[name](flow, shape.steps)(task, rows), len(rows))
        errors[name] = measure_error(jobs[name].call, make_call(exact_flow, rows, "rk4"), task)
    return {"timings": time_jobs(jobs, options.timing_seconds), "errors": errors}


@torch.no_grad()
def measure_traces(flow: of.OTFlow, shape: Shape, options: Options) -> BenchmarkResult:
    """Times whole evaluations as `log_prob` runs them, but counts only the products K_i J."""
    x = torch.randn(LARGE_ROW_COUNT, shape.features, device=options.device)
    inputs, _ = flow.potential.prepare_inputs(x, None, torch.rand_like(x[:, 0]))
    trace_options = DerivativeOptions(flow.potential.factored, flow.tolerance)
    job = Job(functools.partial(derivative_operator.apply, inputs, trace_options), len(x))
    job.call()
    operation_count = 2 * shape.features * shape.hidden**2 * (shape.layers - 1)
    timing = time_jobs({"ours": job}, options.timing_seconds)["ours"]
    return {"timings": {"ours": timing}, "teraflops": operation_count / timing["median"] / 1e12}


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    if options.device == "cuda":
        torch.backends.cuda.matmul.fp32_precision = "tf32"
        if "jax" in options.baselines:
            from bench.baselines import otflow_jax

            otflow_jax.allow_tf32()
    for name in options.shapes:
        shape, flow = SHAPES[name], make_random_flow(SHAPES[name]).to(options.device)
        yield {"shape": name, "task": "trace", **measure_traces(flow, shape, options)}
        for task, row_count in itertools.product(TASK_LABELS, (shape.batch_size, LARGE_ROW_COUNT)):
            result = measure_task(flow, shape._replace(batch_size=row_count), task, options)
            yield {"shape": name, "task": task, **result}


def _build_row(result: BenchmarkResult) -> Row:
    timings = dict(result["timings"])
    ours = timings.pop("ours")
    return {
        "shape": result["shape"],
        "task": TASK_LABELS[result["task"]],
        "rows": ours["row_count"],
        "time": format_call_time(ours),
        **{name: format_speedup(compute_speedup(timing, ours)) for name, timing in timings.items()},
        "errors": ", ".join(f"{error:.0e}" for error in result["errors"].values()),
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    trace_rows: list[Row] = [
        {"shape": result["shape"], "TFLOP/s": f"{result['teraflops']:.3g}"}
        for result in results
        if result["task"] == "trace"
    ]
    task_rows = [_build_row(result) for result in results if result["task"] != "trace"]
    return [Table("tensor_core_traces", trace_rows), Table("tensor_cores", task_rows)]
