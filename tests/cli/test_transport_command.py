"""`otflow transport`."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import otflow_ext as of
from command_line import run_otflow
from otflow_ext._cli.app import app

COLUMNS = ["=a", r"$\broken$"]
SOURCE = pd.DataFrame(np.random.default_rng(0).normal(size=(60, 2)), columns=COLUMNS)
TARGET = SOURCE + np.array([3, 4])


@pytest.fixture(autouse=True)
def write_tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    SOURCE.to_csv("a.csv", index=False)
    TARGET[COLUMNS[::-1]].to_csv("b.csv", index=False, sep=";", decimal=",")


def test_two_tables_give_a_plot_a_map_and_mapped_rows():
    result = run_otflow("transport a.csv b.csv --iterations 2 --save map --mapped rows.parquet")
    assert "0 to 1: squared distance 2" in result.stdout
    assert Path("otflow-transport.png").read_bytes().startswith(b"\x89PNG")
    pd.testing.assert_frame_equal(pd.read_parquet("rows.parquet"), TARGET)
    np.testing.assert_allclose(of.load("map").push_forward(SOURCE), TARGET)
    assert "transport map, which has no density" in run_otflow("score map a.csv", 1).stderr


def test_rows_with_blanks_or_zero_weight_are_left_out_and_keep_their_line():
    extra = pd.DataFrame([[np.nan, 1, 1], [100, 100, 0]], columns=[*COLUMNS, "w"])
    pd.concat([extra, SOURCE.assign(w=1)]).assign(id=range(62), other=0).to_csv(
        "a.csv", index=False
    )
    (SOURCE + 1).assign(w=2).to_csv("b.csv", index=False)
    options = "--weights w --exclude other --iterations 2 --mapped rows.npy"
    assert (
        "left out 1 rows of a.csv that have blanks"
        in run_otflow(f"transport a.csv b.csv {options}").stderr
    )
    np.testing.assert_allclose(
        np.load("rows.npy"), [[np.nan] * 2, [101] * 2, *(SOURCE + 1).to_numpy()]
    )


def test_table_without_names_is_matched_by_position():
    np.save("a.npy", SOURCE[COLUMNS[::-1]].to_numpy())
    run_otflow("transport a.npy b.csv --iterations 1 --mapped rows.npy")
    np.testing.assert_allclose(np.load("rows.npy"), TARGET[COLUMNS[::-1]])


@pytest.mark.parametrize("column_count", [1, 3])
def test_time_column_splits_one_table(column_count):
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(90, column_count))).add_prefix("x")
    rows.assign(day=[7, 0, 2] * 30).to_csv("days.csv", index=False)
    run_otflow("transport days.csv --time-column day --iterations 1 --save map --output map.svg")
    assert (of.load("map").times, of.load("map").columns) == ((0, 2, 7), list(rows.columns))


def test_cell_error_suggests_only_options_of_the_command():
    Path("grades.csv").write_text("x,grade\n" + "0.5,1\n" * 30 + "0.5,3+\n")
    result = run_otflow("transport grades.csv grades.csv", exit_code=1)
    assert "--exclude" in result.stderr
    assert "--column-types" not in result.stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.csv", "two or more tables"),
        ("a.csv b.csv --times 0,x", "--times takes numbers"),
        ("a.csv b.csv --times 0,1,2", "each of the 2 sets"),
        ("a.csv b.csv --mapped b.csv --overwrite", "would overwrite the input"),
        ("a.csv b.csv --save old.png", "old.png exists"),
        ("a.csv b.csv --output old.png", "old.png exists"),
        ("a.csv b.csv --save c.csv --mapped c.csv", "must differ"),
        ("a.csv b.csv --exclude absent", "no column 'absent'"),
        ("a.csv --time-column =a", "needs at least 20 rows"),
    ],
)
def test_invalid_arguments_name_the_cause(arguments, message):
    Path("old.png").write_text("a user's file")
    result = CliRunner().invoke(app, ["transport", *arguments.split()], catch_exceptions=False)
    assert result.exit_code
    assert message in result.stderr
    assert Path("old.png").read_text() == "a user's file"
