"""The rounding errors of float32 on trained models, by the arithmetic that `tolerance` selects."""

import copy
from collections.abc import Iterator

import torch
from torch import Tensor

import otflow_ext as of
from bench.baselines.implementations import compute_relative_error
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table
from bench.harness.trained_models import TEST_ROWS, load_latent_flow

# The fixed step count of each model.
MODELS = {"miniboone": 10, "mnist": 32, "fit-magic": 8, "fit-housing-deep": 8}
QUICK_MODELS = {"quick-fit": 2}
TOLERANCES = (1e-2, 1e-3, 1e-4)
CPU_ROWS = 128  # The emulator takes about a second for each row of the larger models.
GRADIENT_ROWS, GRADIENT_NODES = 32, 4


def compute_results(flow: of.OTFlow, x: Tensor, steps: int) -> tuple[Tensor, tuple[Tensor, ...]]:
    """Returns the log-densities of `x`, and the loss's gradient for each weight."""
    x = x.to(flow.potential.A)
    with torch.no_grad():
        log_prob = flow.log_prob(x, steps=steps)
    loss = flow.loss(x[:GRADIENT_ROWS], steps=steps, trace="gauss", nodes=GRADIENT_NODES)
    return log_prob, torch.autograd.grad(loss, flow.potential.get_weights())


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    for name, steps in (MODELS if options.data_directory else QUICK_MODELS).items():
        flow, rows = load_latent_flow(name, options)
        x = rows.x[: TEST_ROWS if options.device == "cuda" else CPU_ROWS].float()
        exact_flow = copy.deepcopy(flow).double()
        exact_flow.backend = "reference"
        exact_log_prob, exact_gradients = compute_results(exact_flow, x, steps)
        errors = {}
        for tolerance in TOLERANCES:
            flow.tolerance = tolerance
            log_prob, gradients = compute_results(flow.to(options.device), x, steps)
            errors[f"{tolerance:g}"] = {
                "log_prob": (log_prob.cpu() - exact_log_prob).abs().max().item(),
                "gradient": max(map(compute_relative_error, gradients, exact_gradients)),
            }
        yield {"model": name, "steps": steps, "row_count": len(x), "errors": errors}


def _build_row(result: BenchmarkResult) -> Row:
    return {
        "model (steps)": "{model} ({steps})".format(**result),
        "rows": result["row_count"],
        **{
            f"`tolerance={tolerance}`": "{log_prob:.1e}, {gradient:.0e}".format(**errors)
            for tolerance, errors in result["errors"].items()
        },
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    return [Table("rounding", [_build_row(result) for result in results])]
