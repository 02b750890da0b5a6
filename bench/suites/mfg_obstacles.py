"""Games with walls, which have local minima, at default settings against the grid solver."""

import time
from collections.abc import Iterator

from bench.harness.obstacle_layouts import (
    GRID_OPTIMA,
    HELD_OUT_LAYOUTS,
    TUNING_LAYOUTS,
    build_obstacle_problem,
)
from bench.harness.options import Options
from bench.harness.results import BenchmarkResult, Row, Table
from otflow_ext import mfg

LAYOUTS = TUNING_LAYOUTS | HELD_OUT_LAYOUTS


def run_benchmark(options: Options) -> Iterator[BenchmarkResult]:
    for name, boxes in LAYOUTS.items():
        problem, start = build_obstacle_problem(boxes), time.perf_counter()
        solution = mfg.solve(problem, options.solve_seconds, options.seed, progress=False)
        yield {
            "layout": name,
            "is_held_out": name in HELD_OUT_LAYOUTS,
            "optimum": GRID_OPTIMA[name],
            "objective": solution.objective,
            "standard_error": solution.standard_error,
            "converged": solution.converged,
            "seconds": time.perf_counter() - start,
        }


def _build_row(result: BenchmarkResult) -> Row:
    return {
        "layout": result["layout"],
        "set": "held out" if result["is_held_out"] else "tuning",
        "optimum": f"{result['optimum']:.2f}",
        "objective": "{objective:.2f} ± {standard_error:.2f}".format(**result),
        "above": f"{result['objective'] / result['optimum'] - 1:.2%}",
        "converged": "yes" if result["converged"] else "no",
        "time": f"{result['seconds']:.0f} s",
    }


def build_tables(results: list[BenchmarkResult]) -> list[Table]:
    return [Table("mfg_obstacles", [_build_row(result) for result in results])]
