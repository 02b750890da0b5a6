"""The errors of `steps=None` on trained models, as multiples of the errors that it allows."""

import copy
import itertools
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import otflow_ext as of
from bench.baselines.otflow_eager import compute_normal_log_prob
from bench.harness.exact_solutions import ExactSolution, load_solutions
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table, filter_results, group_results
from bench.harness.trained_models import HALVES, QUICK_HALVES

DTYPES = {"float32": torch.float32, "float64": torch.float64}
QUANTITY_LABELS = {
    "log_prob": "`log_prob`",
    "z": "`forward`: z",
    "logdet": "`forward`: logdet",
    "samples": "`generate`",
    "inverse_logdet": "`inverse`: logdet",
}


class Output(NamedTuple):
    """One quantity of each row of `solution`."""

    actual: Tensor
    expected: Tensor
    tolerance: float
    magnitude: Tensor  # what the allowance for rounding is relative to
    solution: ExactSolution


def compute_error_ratios(output: Output) -> Tensor:
    """Returns each row's error over the error that docs/accuracy.md allows."""
    error = (output.actual - output.expected).reshape(len(output.actual), -1).norm(dim=1)
    # The first of the three step counts that agreed stands for the solver's own count.
    relative_rounding = torch.finfo(output.actual.dtype).eps * (output.solution.steps / 4).sqrt()
    return error / (relative_rounding * output.magnitude).clamp(min=output.tolerance)


@torch.no_grad()
def compute_outputs(
    flow: of.OTFlow, forward: ExactSolution, inverse: ExactSolution, dtype: torch.dtype
) -> dict[str, Output]:
    """Calls `flow` with default arguments in `dtype`; the keys are those of `QUANTITY_LABELS`."""
    flow, tolerance = copy.deepcopy(flow).to(dtype), flow.tolerance
    data, noise = (
        [None if tensor is None else tensor.to(dtype) for tensor in (rows.start, rows.context)]
        for rows in (forward, inverse)
    )
    with warnings.catch_warnings(action="ignore", category=of.ConvergenceWarning):
        log_prob, (z, logdet) = flow.log_prob(*data), flow(*data)
        samples, (_, inverse_logdet) = flow.generate(*noise), flow.inverse(*noise)
    expected_log_prob = forward.logdet + compute_normal_log_prob(forward.end)
    z_norm, logdet_magnitude = forward.end.norm(dim=1), forward.logdet.abs()
    return {
        "log_prob": Output(
            log_prob, expected_log_prob, tolerance, logdet_magnitude + z_norm**2, forward
        ),
        "z": Output(z, forward.end, tolerance / 10, z_norm, forward),
        "logdet": Output(logdet, forward.logdet, tolerance, logdet_magnitude, forward),
        "samples": Output(samples, inverse.end, tolerance / 10, inverse.end.norm(dim=1), inverse),
        "inverse_logdet": Output(
            inverse_logdet, inverse.logdet, tolerance, inverse.logdet.abs(), inverse
        ),
    }


def summarize_errors(output: Output, is_inlier: bool) -> BenchmarkResult:
    """Summarizes the rows in or out of distribution. Row indices are those of `output`."""
    is_selected = output.solution.is_inlier == is_inlier
    has_exact_value = output.solution.logdet.isfinite()
    ratios = torch.where(is_selected & has_exact_value, compute_error_ratios(output), 0)
    worst_ratio, worst_row = ratios.nan_to_num(nan=0).max(dim=0)
    return {
        "row_count": is_selected.sum().item(),
        "unconverged_count": (is_selected & ~has_exact_value).sum().item(),
        "nan_count": ratios.isnan().sum().item(),
        "miss_count": (ratios > 1).sum().item(),
        "worst_ratio": worst_ratio.item(),
        "worst_row": worst_row.item(),
    }


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    for half, recipes in (HALVES if options.data_directory else QUICK_HALVES).items():
        for model in recipes:
            flow, solutions = load_solutions(model, options)
            for dtype_name, dtype in DTYPES.items():
                outputs = compute_outputs(flow, **solutions, dtype=dtype)
                for rows, is_inlier in (("in", True), ("out", False)):
                    errors = {key: summarize_errors(outputs[key], is_inlier) for key in outputs}
                    case = {"half": half, "model": model, "distribution": rows, "dtype": dtype_name}
                    yield case | {"errors": errors}


def _format_errors(summaries: list[BenchmarkResult]) -> str:
    worst_ratio = max(summary["worst_ratio"] for summary in summaries)
    miss_count = sum(summary["miss_count"] for summary in summaries)
    return f"**{worst_ratio:.2f}** ({miss_count})" if miss_count else f"{worst_ratio:.2f}"


def _sum_counts(results: list[BenchmarkResult], key: str) -> str:
    """Returns the totals of `key` for scoring and for sampling."""
    totals = (sum(r["errors"][name][key] for r in results) for name in ("log_prob", "samples"))
    return " + ".join(map(str, totals))


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    rows: list[Row] = []
    for half, half_results in group_results(results, "half").items():
        for distribution, dtype in itertools.product(("in", "out"), DTYPES):
            if not (group := filter_results(half_results, distribution=distribution, dtype=dtype)):
                continue
            summaries = {key: [r["errors"][key] for r in group] for key in QUANTITY_LABELS}
            rows.append({
                "half (models)": f"{half} ({len(group)})",
                "distribution": distribution,
                "dtype": dtype,
                "rows": _sum_counts(group, "row_count"),
                **{QUANTITY_LABELS[key]: _format_errors(summaries[key]) for key in summaries},
                "NaN results": sum(s["nan_count"] for s in itertools.chain(*summaries.values())),
                "no exact value": _sum_counts(group, "unconverged_count"),
            })  # fmt: skip
    return [Table("solver_accuracy", rows)]
