"""Every suite runs to its end at a tiny size, and its results give the documented tables."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from bench.harness.datasets import DATASET_FILES, make_synthetic_split
from bench.harness.options import CACHED_MODEL_SUITES
from bench.harness.report import format_table, load_runs, write_report
from bench.suites import SUITES, import_suite
from support import REPOSITORY_ROOT, SHARED

SELF_CONTAINED_SUITES = [suite for suite in SUITES if suite != "error_control"]


def run_tiny_suites(output_directory, *arguments):
    script_path = Path(__file__).with_name("tiny_suites.py")
    options = ["--time-scale", "0.001", "--output", output_directory]
    environment = os.environ | {"PYTHONPATH": str(REPOSITORY_ROOT)}
    subprocess.run([sys.executable, script_path, *arguments, *options], env=environment, check=True)
    return load_runs(output_directory)


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bench")
    train, test = make_synthetic_split(features=2, row_count=360)
    np.savez(directory / DATASET_FILES["miniboone"], val=train, test=test)
    options = ["--datasets", "miniboone", "--shapes", "toy", "--dimensions", "2"]
    options += ["--tasks", "two_moons"]
    synthetic_suites = {*CACHED_MODEL_SUITES, "fit_device", "synthesis"}
    data_suites = set(SELF_CONTAINED_SUITES) - synthetic_suites
    run_tiny_suites(directory, *data_suites, "--data", directory, *options)
    options = ["--cache", directory / "models", "--baseline-python", sys.executable]
    run_tiny_suites(directory, *synthetic_suites, *options)
    return directory


def check_run(suite, run):
    """Checks that `run` is complete and finite, and that each prefix of it can be tabulated."""
    assert run["is_finished"]
    json.dumps(run["results"], allow_nan=False)
    module = import_suite(suite)
    for result_count in range(1, len(run["results"]) + 1):
        results = run["results"][:result_count]
        assert any(table.rows for table in module.build_tables(results))
        if hasattr(module, "list_comparisons"):
            assert all(comparison.speedup >= 0 for comparison in module.list_comparisons(results))
    assert all(table.rows for table in module.build_tables(run["results"]))


@pytest.mark.parametrize("suite", SELF_CONTAINED_SUITES)
def test_suite_finishes_with_finite_results(suite, output_directory):
    check_run(suite, load_runs(output_directory)[suite])


@pytest.mark.shared
def test_error_control_meets_tolerance_on_published_checkpoints(tmp_path):
    directories = ["--data", SHARED / "data", "--checkpoints", SHARED / "checkpoints"]
    run = run_tiny_suites(tmp_path, "error_control", *directories)["error_control"]
    check_run("error_control", run)
    assert all(result["max_error"] <= 0.01 for result in run["results"])


def test_implementations_times_every_baseline(output_directory):
    results = load_runs(output_directory)["implementations"]["results"]
    expected = {"default", "rk4", "eager", "compiled", "jax"}
    assert [set(result["timings"]) for result in results] == [expected] * 2


def test_default_calls_times_every_side(output_directory):
    results = load_runs(output_directory)["default_calls"]["results"]
    assert {result["call"]: set(result["timings"]) for result in results} == {
        "score": {"ours", "baseline", "library"},
        "sample_latent": {"ours", "library"},
        **{call: {"ours", "baseline"} for call in ("sample", "single_row", "backward", "fit")},
    }


def test_solver_accuracy_finds_no_miss_on_smooth_models(output_directory):
    for result in load_runs(output_directory)["solver_accuracy"]["results"]:
        for errors in result["errors"].values():
            assert errors["unconverged_count"] == errors["nan_count"] == 0
            assert 0 < errors["worst_ratio"] <= 1


def parse_first_columns(markdown):
    """Returns the first two column names of each marked table in `markdown`, by table name."""
    matches = re.findall(r"<!-- bench: (\w+) -->\n\|(.*?)\|(.*?)\|", markdown)
    return {name: [column.strip() for column in columns] for name, *columns in matches}


def test_report_has_tables_marked_in_benchmark_docs(output_directory):
    report = "".join(map(format_table, write_report(output_directory)))
    reported = parse_first_columns(report)
    documented = parse_first_columns((REPOSITORY_ROOT / "docs/benchmarks.md").read_text())
    # The first needs checkpoints, and the second depends on the timings.
    assert documented.keys() - reported.keys() <= {"error_control", "slower"}
    for name in (documented.keys() & reported.keys()) - {"traces"}:  # Its columns are the sizes.
        assert reported[name] == documented[name], name
    assert (output_directory / "time_to_nll.png").stat().st_size > 0
