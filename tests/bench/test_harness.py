"""The benchmark's options, data handling, training loop and report."""

import itertools
import math
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from bench.baselines.ffjord import Architecture
from bench.harness.datasets import WhitenedData, load_split
from bench.harness.models import MODEL_SPECS, BenchmarkDataset, Hyperparameters
from bench.harness.options import parse_options
from bench.harness.peak_memory import measure_peak_megabytes
from bench.harness.report import load_runs, update_page
from bench.harness.results import Table, format_duration
from bench.harness.runner import main, run_suite
from bench.suites import time_to_nll
from support import REPOSITORY_ROOT


def test_whitened_nll_is_in_table_units():
    rows = np.random.default_rng(0).normal(size=(3000, 2)) @ [[3, 1], [0, 0.1]] + 5
    data, test = WhitenedData(rows[500:], validation_count=100), torch.from_numpy(rows[:500])
    entropy = np.log(2 * np.pi * np.e * 0.3)
    assert data.compute_gaussian_nll(test) == pytest.approx(entropy, abs=0.15)
    torch.testing.assert_close(data.unwhiten_rows(data.whiten_rows(test)), test, atol=1e-5, rtol=0)


def test_csv_split_drops_duplicate_and_incomplete_rows(tmp_path):
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2))).assign(label="text")
    frame = pd.concat([frame, frame, pd.DataFrame({0: [1.0]})])
    frame.to_csv(tmp_path / "winequality-white.csv", sep=";", index=False)
    train, test = load_split(tmp_path, "wine")
    assert (train.shape, test.shape) == ((80, 2), (20, 2))


def test_peak_memory_counts_freed_allocation():
    assert measure_peak_megabytes(lambda: np.ones(10_000_000).sum()) == pytest.approx(80, abs=10)


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [(2.6e-6, "2.6 µs"), (999.7e-6, "1 ms"), (0.0131, "13.1 ms"), (0.9997, "1.00 s")],
)
def test_format_duration_selects_unit(seconds, expected):
    assert format_duration(seconds) == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trace", "there is no suite 'trace'"),
        ("--time-scale 0", "must be a positive number"),
        ("--data absent", "absent/miniboone_val_test.npz, absent/power_subset.npz"),
        ("fit_quality", "fit_quality needs --data"),
        (
            "fit_quality --data absent --datasets wine",
            "missing files: absent/winequality-white.csv;",
        ),
        ("imputation --data absent --datasets magic", "files: absent/MagicTelescope.csv;"),
        ("synthesis --data absent", "missing files: absent/adult.data, absent/housing.csv;"),
        ("error_control --data .", "error_control needs --checkpoints"),
        ("error_control --data . --checkpoints absent", "absent/mnist.pth"),
        ("solver_accuracy --data .", "solver_accuracy needs --checkpoints"),
        ("solver_accuracy --data . --checkpoints absent", "absent/swissroll.pth"),
        ("default_calls --baseline-python absent", "--baseline-python: there is no file absent"),
        ("time_to_nll --datasets wine", "must be among hepmass, miniboone, power"),
        ("inference --device cuda", "CPU only"),
        ("--update absent.md", "there is no file absent.md"),
    ],
)
def test_invalid_options_exit_before_any_work(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        parse_options(arguments.split())
    assert message in capsys.readouterr().err


def test_compiled_baseline_is_refused_if_torch_path_has_space(monkeypatch, capsys):
    monkeypatch.setattr(torch, "__file__", "/my files/torch/__init__.py")
    with pytest.raises(SystemExit, match="2"):
        parse_options([])
    assert "/my files/torch, whose path has a space" in capsys.readouterr().err
    assert "implementations" in parse_options(["--baselines", "eager", "jax"]).suites


@pytest.mark.parametrize("model_name", MODEL_SPECS)
def test_training_improves_saved_weights(model_name, tmp_path):
    dataset = BenchmarkDataset("power", parse_options(["--output", str(tmp_path)]))
    dataset.config = dataset.config._replace(ffjord_architecture=Architecture((8, 8), 1, "tanh"))
    states = time_to_nll.train_model(dataset, model_name, Hyperparameters(128, 0.01), math.inf)
    *_, state = itertools.islice(states, 6)
    dataset.save_model(model_name, state.ema_model)
    trained_nll, loaded_nll, initial_nll = (
        time_to_nll.compute_validation_nll(dataset, model)
        for model in (
            state.ema_model,
            dataset.load_model(model_name),
            dataset.build_model(model_name),
        )
    )
    assert loaded_nll == trained_nll < initial_nll


def make_training_result(model_name, nll_by_seconds):
    curve = [{"seconds": s, "nll": nll, "standard_error": 0} for s, nll in nll_by_seconds.items()]
    fields = {"dataset": "t", "gaussian_nll": 5, "training_mmd": 0, "inverse_error": 0, "mmd": 0}
    return fields | {"model": model_name, "curve": curve, "seconds": max(nll_by_seconds)}


def test_report_shows_partial_results_and_slower_cases(tmp_path, monkeypatch, capsys):
    def run_benchmark(options):
        yield make_training_result("fit", {1: 3.02, 2: 2.9})
        yield make_training_result("OTFlow", {1: 4.0, 8: 3.5})
        # Its last improvement is within NLL_MARGIN, so its time is 50 s.
        yield make_training_result("FFJORD", {10: 4.0, 50: 3.04, 100: 3.0})
        yield make_training_result("RNODE", {4: 3.5})
        raise RuntimeError("out of memory")

    monkeypatch.setattr(time_to_nll, "run_benchmark", run_benchmark)
    with pytest.raises(RuntimeError, match="out of memory"):
        run_suite("time_to_nll", parse_options(["--output", str(tmp_path)]))
    main(["--report", "--output", str(tmp_path)])

    report = re.sub(" +", " ", capsys.readouterr().out)
    assert "Unfinished suites, with partial tables: time_to_nll" in report
    assert re.search(r"FFJORD .* 50.00 s .* 25.0× \| \*\*not reached\*\* \|", report)
    assert "| time to the NLL of RNODE | 1 of 2 | OTFlow, t | **0.50×** |" in report
    assert f"torch {torch.__version__.split('+')[0]}" in report


def test_update_page_replaces_only_marked_table(tmp_path):
    path = tmp_path / "page.md"
    path.write_text("| kept |\n\n<!-- bench: one -->\n| old |\n|---|\n\nText.\n")
    tables = [Table("one", [{"a": 1}, {"b": "\\1"}]), Table("unmarked", [{"c": 3}])]
    assert update_page(path, tables) == ["one"]
    new_table = "| a | b |\n| - | -- |\n| 1 | – |\n| – | \\1 |\n"
    assert path.read_text() == f"| kept |\n\n<!-- bench: one -->\n{new_table}\nText.\n"


def test_command_preloads_mkl_override_and_reports_failed_suite(tmp_path):
    # model_costs fails, because time_to_nll has saved no weights.
    suites = ["model_costs", "mfg_accuracy", "--dimensions", "3", "--solve-seconds", "0.1"]
    command = [sys.executable, "-m", "bench", *suites, "--output", tmp_path]
    process = subprocess.run(command, cwd=REPOSITORY_ROOT, capture_output=True, text=True)
    assert process.returncode == 1
    assert "run time_to_nll with the same options" in process.stderr
    assert process.stderr.endswith("These suites failed: model_costs\n")
    assert "<!-- bench: mfg_accuracy -->" in process.stdout
    assert "mkl_any_vendor" in load_runs(tmp_path)["mfg_accuracy"]["machine"]["ld_preload"]
