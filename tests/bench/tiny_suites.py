"""Runs suites with --full at tiny sizes: `python tiny_suites.py ARGUMENTS` of `python -m bench`.

This is a separate process, because JAX's threads do not survive the forks of other tests.
"""

import functools
import sys
import traceback
import warnings

import torch

import otflow_ext as of
from bench.baselines.ffjord import Architecture
from bench.harness import models, shapes
from bench.harness.options import parse_options
from bench.harness.runner import run_suite
from bench.suites import import_suite

TINY_SHAPE = shapes.Shape(features=2, hidden=4, steps=1, batch_size=2)


def make_coarse_flow(shape):
    """Returns a flow that meets its tolerance in few steps, which export to ONNX quickly."""
    flow = shapes.make_random_flow(shape)
    flow.tolerance = 1.0
    return flow


def get_tiny_constants(name, suite):
    """Returns replacements for the module constants of `suite` that set its sizes."""
    match name:
        case "time_to_nll":
            return {"MIN_FIT_SECONDS": 0.1}
        case "model_costs":
            return {"BATCH_SIZE": 16}
        case "traces":
            return {"SHAPES": [TINY_SHAPE], "MAX_ROWS": 8}
        case "scaling":
            return {"BASE_SHAPE": TINY_SHAPE, "AXES": dict.fromkeys(suite.AXES, (2, 3))}
        case "tensor_cores":
            baselines = dict.fromkeys(suite.BASELINES, suite.BASELINES["eager"])  # no compilation
            return {"LARGE_ROW_COUNT": 8, "BASELINES": baselines}
        case "trace_training":
            return {"ITERATIONS": 5}
        case "inference":
            return {
                "SHAPE_NAMES": ["toy"],
                "BATCH_SIZES": (1, 20),
                "make_random_flow": make_coarse_flow,
            }
        case "default_calls":
            return {"ROUND_COUNT": 1, "FIT_ROUND_COUNT": 1}
        case "error_control":
            return {"MNIST_ROWS": 1, "MINIBOONE_ROWS": 2, "OUTLIER_ROWS": 2}
        case "memory":
            sizes = {"row_count": 16, "steps": 2, "iterations": 2}
            return {"CASES": {key: case._replace(**sizes) for key, case in suite.CASES.items()}}
        case "entry_points":
            ranges = dict.fromkeys(["FEATURE_RANGE", "HIDDEN_RANGE", "LAYER_RANGE"], (2, 3))
            return {**ranges, "RANDOM_SIZE_COUNT": 0, "NARROW_SIZE_COUNT": 1, "MAX_ROWS": 3}
        case "overhead":
            return {"FIT_CASES": [suite.FitCase(100, TINY_SHAPE, 2)], "FILE_SHAPE": (100, 2)}
        case "fit_quality":
            experiments = suite.EXPERIMENTS.items()
            return {"EXPERIMENTS": {key: e._replace(datasets=None) for key, e in experiments}}
        case "synthesis":
            return {"SYNTHETIC_ROW_COUNT": 200}
        case "imputation":
            return {"MAX_TEST_ROWS": 20}
        case "marginals":
            densities = {"banana": suite.DENSITIES["banana"]}
            return {"DENSITIES": densities, "TRAINING_ROW_COUNT": 200, "TEST_ROW_COUNT": 20}
        case "posteriors":
            counts = {"SIMULATION_COUNT": 100, "SYNTHETIC_ROW_COUNT": 100, "SCORED_ROW_COUNT": 2}
            return {**counts, "MAX_EPOCHS": 1}
        case "variational":
            return {"TARGETS": {"banana": suite.TARGETS["banana"]}, "SAMPLE_COUNT": 64}
        case "transport":
            return {"DIMENSIONS": (3,), "ROW_COUNT": 100, "TEST_ROW_COUNT": 50, "SECONDS": 5.0}
        case "transport_snapshots":
            return {"ITERATIONS": 2, "SEED_COUNT": 1, "SYNTHETIC_ROW_COUNT": 40}
        case "fit_device":
            return {"SYNTHETIC_SHAPE": (2, 120), "BUDGET_FRACTIONS": (1,)}
        case "mfg_accuracy":
            return {"PROBLEMS": {"mixture": suite.PROBLEMS["mixture"]}}
        case "mfg_diffusion":
            return {"CASES": {"crowd, d = 2": suite.CASES["crowd, d = 2"]}}
        case "mfg_obstacles":
            return {"LAYOUTS": {"barrier": suite.LAYOUTS["barrier"]}}
        case "mfg_speed":
            games = suite.GAMES.items()
            return {
                "GAMES": {key: game._replace(agent_counts={2: (16,)}) for key, game in games},
                "SCALING_DIMENSIONS": (2, 3),
                "SCALING_AGENT_COUNT": 16,
            }
    return {}


def main():
    warnings.simplefilter("ignore")
    torch.compiler.set_stance(force_backend="aot_eager")  # Inductor's C++ builds take minutes.
    shapes.SHAPES["toy"] = TINY_SHAPE
    config = models.DATASET_CONFIGS["miniboone"]
    models.DATASET_CONFIGS["miniboone"] = config._replace(
        preset=config.preset._replace(hidden=4, steps=2),
        ffjord_architecture=Architecture((8, 8), 1, "softplus"),
    )
    of.mfg.solve = functools.partial(of.mfg.solve, iterations=2)
    options = parse_options(["--full", *sys.argv[1:]])
    for name in options.suites:
        suite = import_suite(name)
        for constant, value in get_tiny_constants(name, suite).items():
            assert hasattr(suite, constant), f"{name} has no constant {constant}"
            setattr(suite, constant, value)
        try:
            run_suite(name, options)
        except Exception:  # The other suites still run, and this one's test fails.
            traceback.print_exc()


if __name__ == "__main__":
    main()
