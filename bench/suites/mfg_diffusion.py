"""Games whose density spreads in every direction, at default settings, against the optimum."""

import functools
import math
import time
from collections.abc import Callable, Iterator

import torch
from torch.distributions import Normal

from bench.harness.exact_solutions import (
    CONGESTION_OPTIMUM,
    compute_bridge_optimum,
    compute_control_optimum,
)
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table
from otflow_ext import mfg

DIFFUSION, GAIN, KL_WEIGHT = 0.5, 2.0, 5.0

type Case = tuple[mfg.Problem, float]  # a game and its optimal objective


def build_control_case(d: int, std: float = 0.5) -> Case:
    initial = Normal(torch.ones(d), std)
    cost = mfg.TerminalPreference(lambda x: x.square().sum(1) / 2, GAIN)
    optimum = compute_control_optimum(initial, GAIN, DIFFUSION)
    return mfg.Problem(initial, cost, diffusion=DIFFUSION), optimum


def build_bridge_case(d: int) -> Case:
    initial = Normal(torch.zeros(d), torch.linspace(0.5, 1.0, d))
    target = Normal(torch.ones(d), torch.linspace(1.2, 0.4, d))
    optimum = compute_bridge_optimum(initial, target, KL_WEIGHT, DIFFUSION)
    return mfg.Problem(initial, mfg.KL(target, KL_WEIGHT), diffusion=DIFFUSION), optimum


def build_grid_case(build_problem: Callable[..., mfg.Problem]) -> Case:
    problem = build_problem(diffusion=DIFFUSION)
    return problem, mfg.solve_on_grid(problem).objective


def build_congestion_case(d: int) -> Case:
    density = Normal(torch.zeros(d), math.sqrt(0.3))
    return mfg.Problem(density, mfg.Entropy(1) + mfg.KL(density, 5)), d * CONGESTION_OPTIMUM


CASES: dict[str, Callable[[], Case]] = {
    **{f"control, d = {d}": functools.partial(build_control_case, d) for d in (2, 10, 50)},
    "narrow control, d = 2": functools.partial(build_control_case, 2, 0.1),
    **{f"bridge, d = {d}": functools.partial(build_bridge_case, d) for d in (2, 10, 50)},
    "crowd, d = 2": functools.partial(build_grid_case, mfg.crowd_motion),
    "mixture, d = 2": functools.partial(build_grid_case, mfg.mixture_transport),
    "congestion, d = 20": functools.partial(build_congestion_case, 20),
}


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    for name, build_case in CASES.items():
        problem, optimum = build_case()
        start, cpu_start = time.perf_counter(), time.process_time()
        solution = mfg.solve(problem, options.solve_seconds, options.seed, progress=False)
        yield {
            "problem": name,
            "optimum": optimum,
            "objective": solution.objective,
            "standard_error": solution.standard_error,
            "simulated_objective": solution.simulated_objective,
            "simulated_standard_error": solution.simulated_standard_error,
            "converged": solution.converged,
            "seconds": time.perf_counter() - start,
            "cpu_seconds": time.process_time() - cpu_start,
        }


def _build_row(result: BenchmarkResult) -> Row:
    simulated = "{simulated_objective:.3f} ± {simulated_standard_error:.3f}"
    return {
        "problem": result["problem"],
        "optimum": f"{result['optimum']:.3f}",
        "objective": "{objective:.3f} ± {standard_error:.3f}".format(**result),
        "above": f"{(result['objective'] - result['optimum']) / abs(result['optimum']):.2%}",
        "simulated": "" if result["simulated_objective"] is None else simulated.format(**result),
        "time": f"{result['seconds']:.0f} s",
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    return [Table("mfg_diffusion", [_build_row(result) for result in results])]
