"""The benchmark suites, one module each.

A suite defines `run_benchmark(options)`, which yields JSON-serializable results, and
`build_tables(results)`. It may also define `list_comparisons(results)` and
`plot_results(results, figure)`. The last three must accept the results of an unfinished run.
"""

import importlib
from types import ModuleType

QUICK_SUITES = ("implementations", "time_to_nll", "model_costs", "traces", "scaling")
# The suites that --full runs by default.
FULL_SUITES = (
    *QUICK_SUITES,
    "trace_training",
    "inference",
    "default_calls",
    "solver_accuracy",
    "error_control",
    "memory",
    "entry_points",
    "overhead",
)
GPU_SUITES = ("tensor_cores", "rounding", "fit_device")  # those of docs/cuda.md
TABLE_SUITES = ("fit_quality", "synthesis", "imputation", "marginals")
SUITES = (
    *FULL_SUITES,
    *GPU_SUITES,
    *TABLE_SUITES,
    "mfg_accuracy",
    "mfg_diffusion",
    "mfg_obstacles",
    "mfg_speed",
    "posteriors",
    "transport",
    "transport_snapshots",
    "variational",
)
CUDA_SUITES = (*QUICK_SUITES, *GPU_SUITES, "trace_training", "memory", "entry_points")


def import_suite(name: str) -> ModuleType:
    """Imports a suite on demand, so that it needs only its own baselines installed."""
    return importlib.import_module(f"{__name__}.{name}")
