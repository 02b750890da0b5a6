"""The data, baselines and metrics of the synthesis, imputation and marginals suites."""

import sys

import numpy as np
import pandas as pd
import pytest

from bench.baselines.synthesizers import train_copula, train_neural_model
from bench.harness import sample_metrics
from bench.harness.known_marginals import DENSITIES
from bench.harness.mixed_tables import load_mixed_table, make_census_table, split_table
from bench.harness.options import NEURAL_SYNTHESIZERS, parse_options
from bench.harness.report import load_runs
from bench.harness.runner import run_suite
from bench.suites import synthesis


@pytest.fixture(scope="module")
def census_split():
    return split_table(make_census_table(2000))


def test_census_file_is_read_with_or_without_header(tmp_path):
    line = "39, ?, 7, BSc, 13, Single, Clerk, Alone, White, Male, 0, 0, 40, Peru, <=50K\n"
    (tmp_path / "adult.data").write_text(line + line.replace("?", "Private") + "\n")
    frame = load_mixed_table(tmp_path, "census")
    assert frame["workclass"].isna().tolist() == [True, False]
    assert frame.loc[1, ["age", "income"]].tolist() == [39, "<=50K"]
    frame.to_csv(tmp_path / "adult.csv", index=False)
    (tmp_path / "adult.data").unlink()
    pd.testing.assert_frame_equal(load_mixed_table(tmp_path, "census"), frame)


def test_detection_auc_finds_changed_dependence_between_columns(census_split, monkeypatch):
    monkeypatch.setattr(sample_metrics, "FOLD_COUNT", 2)
    train, held_out = census_split
    rows = train.head(len(held_out))
    assert sample_metrics.compute_detection_auc(rows, held_out) == pytest.approx(0.5, abs=0.07)
    permuted = rows.assign(education=np.roll(rows["education"], 1))
    assert sample_metrics.compute_detection_auc(permuted, held_out) > 0.7


def test_nearest_distance_counts_numbers_categories_and_missing_values():
    train = pd.DataFrame({"number": [-2.0, 0.0, 2.0], "label": ["a", "b", "b"]})
    rows = pd.DataFrame({"number": [0.0, 6.0, 0.0, np.nan], "label": ["b", "b", None, "b"]})
    distances = sample_metrics.compute_nearest_distances(rows, train)
    assert distances == pytest.approx([0, 2, 1, 1], abs=1e-6)


def test_negative_share_ignores_columns_with_negative_training_values():
    train = pd.DataFrame({"signed": [-1, 1], "count": [0, 1]})
    samples = pd.DataFrame({"signed": [-1] * 4, "count": [0, -1, 1, np.nan]})
    assert sample_metrics.compute_negative_share(samples, train) == 0.25


def test_copula_keeps_point_masses_missing_values_and_correlation(census_split):
    train, _ = census_split
    samples = train_copula(train, seed=0)(20_000)
    pd.testing.assert_series_equal(samples.dtypes, train.dtypes)
    point_masses = sample_metrics.find_point_masses(train)
    assert point_masses == {"gain": 0, "hours": 40}
    for name, value in point_masses.items():
        assert samples[name].eq(value).mean() == pytest.approx(train[name].eq(value).mean(), 0.03)
    np.testing.assert_allclose(samples.isna().mean(), train.isna().mean(), atol=0.01)
    rows = pd.DataFrame(DENSITIES["Gaussian"].sample_rows(np.random.default_rng(0), 2000))
    np.testing.assert_allclose(train_copula(rows, seed=0)(20_000).corr(), rows.corr(), atol=0.03)


@pytest.mark.parametrize("class_name", NEURAL_SYNTHESIZERS)
def test_neural_model_keeps_dtypes_and_ranges(class_name, census_split):
    pytest.importorskip("ctgan", reason="ctgan is not installed")
    train = census_split[0][["workclass", "gain"]].head(200)
    samples = train_neural_model(class_name, train, seconds=0, seed=0)(500)
    pd.testing.assert_series_equal(samples.dtypes, train.dtypes)
    assert samples["gain"].between(0, train["gain"].max()).all()


def test_synthesis_keeps_other_results_and_reports_missing_package(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ctgan", None)
    monkeypatch.setattr(synthesis, "SYNTHETIC_ROW_COUNT", 60)
    monkeypatch.setattr(sample_metrics, "FOLD_COUNT", 2)
    for name in ("TVAE", "copula"):
        run_suite("synthesis", parse_options(["--synthesizers", name, "--output", str(tmp_path)]))
    ((_, rows),) = synthesis.build_tables(load_runs(tmp_path)["synthesis"]["results"])
    assert [row["rows from"] for row in rows] == ["training rows", "copula", "TVAE"]
    assert (rows[0]["copies"], rows[0]["distance ratio"]) == ("100.0%", "0.00")
    assert rows[2]["AUC"] == "skipped: ctgan is not installed"


@pytest.mark.parametrize("name", DENSITIES)
@pytest.mark.parametrize("column", [0, 1])
def test_known_marginal_is_integral_over_missing_column(name, column):
    density = DENSITIES[name]
    (row,) = density.sample_rows(np.random.default_rng(0), 1)
    nodes, spacing = np.linspace(-12, 12, 241, retstep=True)
    rows = np.tile(row, (len(nodes), 1))
    rows[:, column], row[column] = nodes, np.nan
    integral = spacing * np.exp([density.compute_log_marginal(row) for row in rows]).sum()
    assert density.compute_log_marginal(row) == pytest.approx(np.log(integral), abs=1e-4)
