"""`otflow fit`, `score`, `sample` and `plot` on tables with labels and blanks."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import otflow_ext as of
from command_line import read_printed_table, run_otflow
from otflow_ext._io import comparison
from otflow_ext._io.table_model import TableModel
from otflow_ext._io.table_reader import source, tokenizer
from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._io.table_reader.table_file import TableFile

pytestmark = pytest.mark.usefixtures("labelled_frame")
TINY_FIT = "--iterations 2 --hidden 4"


def test_fit_reads_the_table_as_pandas_does(labelled_frame):
    flow, expected = of.load("model"), of.fit(labelled_frame, iterations=1, hidden=4)
    assert (flow.schema, flow.notes) == (expected.schema, expected.notes)
    assert flow.columns == ["kind", "weight", "visits", "member", "rooms"]


def test_column_types_and_the_summary():
    types = "--column-types rooms=continuous,visits=ignore --column-types weight=ignore"
    stdout = run_otflow(f"fit data.csv --output out {types} {TINY_FIT}").stdout
    flow = of.load("out")
    assert (flow.columns, flow.discrete_columns) == (
        ["kind", "member", "rooms"],
        ["kind", "member"],
    )
    assert "3 columns (2 categorical), " in stdout


def test_numeric_only_is_implied_when_resuming():
    run_otflow(f"fit data.csv --output out --numeric-only {TINY_FIT}")
    run_otflow("fit data.csv --output out --resume --iterations 4")
    flow = of.load("out")
    assert flow.numeric_only and "kind" not in flow.columns
    assert flow.history.records[-1].iteration == 4
    assert "120 rows have blanks or" in run_otflow("score out data.csv").stderr


def test_fit_with_labels_resumes():
    run_otflow("fit data.csv --output model --resume --iterations 32")
    assert of.load("model").history.records[-1].iteration == 32


def test_score_reports_blanks_and_unseen_categories_once(labelled_frame, monkeypatch, caplog):
    monkeypatch.setattr(source, "VALUES_PER_BLOCK", 1)
    monkeypatch.setattr(tokenizer, "_CHUNK_LINES", 1)
    frame = labelled_frame[:250].copy()
    frame.loc[[2, 222], "kind"], frame.loc[[3, 223], "rooms"] = ["new", "other"], [8, 9]
    frame.to_csv("t.csv", index=False)
    notes = run_otflow("score model t.csv --output scores.csv").stderr.splitlines()
    assert notes[0] == "column 'kind' has categories unseen in training: 'new', 'other'"
    assert notes[1].startswith("75 rows have blanks") and notes[2].endswith("250 of 250 rows")
    assert ["'rooms'" in message for message in caplog.messages] == [True]
    expected = of.load("model").log_prob(frame).detach()
    np.testing.assert_allclose(pd.read_csv("scores.csv")["log_prob"], expected, atol=1e-4)


def test_score_reports_blanks_in_the_context_separately(labelled_frame):
    of.fit(labelled_frame[["visits"]], labelled_frame[["weight"]], iterations=1, hidden=4).save("c")
    notes = run_otflow("score c data.csv").stderr.splitlines()
    assert len(notes) == 2 and notes[0].startswith("120 rows have blanks in the context")
    labelled_frame.assign(visits=labelled_frame["visits"][3:]).to_csv("t.csv", index=False)
    notes = run_otflow("score c t.csv").stderr.splitlines()
    assert notes[0].startswith("3 rows have blanks, and score the density of their other columns")
    assert notes[1].startswith("120 rows have blanks in the context")


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".npy"])
def test_score_recognizes_the_output_of_sample(suffix):
    for output in ("expected.parquet", f"samples{suffix}"):
        run_otflow(f"sample model --rows 200 --output {output}")
    assert "unseen" not in run_otflow(f"score model samples{suffix} --output scores.csv").stderr
    expected = of.load("model").log_prob(pd.read_parquet("expected.parquet")).detach()
    np.testing.assert_allclose(pd.read_csv("scores.csv")["log_prob"], expected)


def test_sample_has_the_labels_dtypes_and_blanks_of_the_table(labelled_frame):
    run_otflow("sample model --rows 2000 --output samples.csv")
    samples = pd.read_csv("samples.csv", keep_default_na=False, na_values="")
    assert samples.dtypes.equals(labelled_frame.dtypes[1:])
    assert set(samples["kind"].dropna()) == {"'=1+1", "a, b", "007", "None"}
    np.testing.assert_allclose(samples.isna().mean(), labelled_frame.isna().mean()[1:], atol=0.05)


def test_parquet_types_survive_fit_and_sample(labelled_frame):
    dtypes = {"kind": "category", "weight": "float32", "visits": "Int16", "member": "boolean"}
    frame = labelled_frame.drop(columns="id").astype(dtypes)
    frame.loc[::4, ["visits", "member"]] = None
    frame.to_parquet("t.parquet")
    run_otflow(f"fit t.parquet --output out {TINY_FIT}")
    run_otflow("sample out --rows 100 --output samples.parquet")
    assert pd.read_parquet("samples.parquet").dtypes.equals(frame.dtypes)


def test_float32_categories_are_recognized_in_a_text_file(labelled_frame, caplog):
    frame = labelled_frame[["weight"]].assign(rate=np.float32(labelled_frame["rooms"] / 10))
    of.fit(frame, column_types={"rate": "category"}, iterations=2, hidden=4).save("out")
    run_otflow("sample out --rows 20 --output samples.csv")
    assert read_printed_table("score out samples.csv")["log_prob"].notna().all()
    assert "unseen" not in caplog.text


def test_sample_copies_the_values_of_the_context():
    run_otflow(f"fit data.csv --output out --columns weight --context kind,visits {TINY_FIT}")
    Path("context.csv").write_text("visits,kind\n1,007\n2.5,new\n3,\n")
    command = "sample out --rows 2 --context context.csv --output samples.parquet"
    assert "unseen in training: 'new'" in run_otflow(command).stderr
    samples = pd.read_parquet("samples.parquet")
    assert samples["kind"].fillna("").tolist() == ["007", "007", "new", "new", "", ""]
    assert samples["visits"].tolist() == [1, 1, 2.5, 2.5, 3, 3]


def test_sample_does_not_replace_the_training_table(labelled_frame):
    labelled_frame.drop(columns="id").to_csv(path := Path("t.csv"), index=False)
    content = path.read_bytes()
    assert "training table" in run_otflow("sample model --rows 5 --output t.csv", 2).stderr
    assert path.read_bytes() == content


def test_plot_shows_labels_and_blanks_and_prints_the_scores():
    stdout = run_otflow("plot model data.csv --output plot.svg --columns kind,weight,member").stdout
    svg = Path("plot.svg").read_text("utf-8")
    assert all(text in svg for text in ("=1+1", "a, b", "(blank)", "True"))
    assert 0.4 < float(re.search(r"AUC ([\d.]+) on 600 rows of the table", stdout)[1]) < 1
    assert "closest of 480 training rows" in stdout and "the fit's validation rows" in stdout


def test_plot_marks_samples_outside_the_range_of_the_table(labelled_frame):
    labelled_frame.query("visits < 250").to_csv("t.csv", index=False)
    stdout = run_otflow("plot model t.csv --output plot.svg --columns visits").stdout
    percentage = re.search(r"range: 'visits' ([\d.]+%)", stdout)[1]
    assert 35 < float(percentage[:-1]) < 65
    assert f"{percentage} out of range" in Path("plot.svg").read_text("utf-8")
    assert "each against the others (not held out)" in stdout


def test_plot_compares_with_a_held_out_file(labelled_frame):
    labelled_frame[:100].to_csv("t.csv", index=False)
    stdout = run_otflow("plot model data.csv --held-out t.csv --columns kind").stdout
    assert "on 100 held-out rows" in stdout and "100.0% exact copies: held-out rows" in stdout
    labelled_frame[:5].to_csv("t.csv", index=False)
    assert "need at least 50 rows" in run_otflow("plot model t.csv --columns kind").stdout


@pytest.mark.parametrize("max_row_count", [200, 1000])
def test_validation_rows_are_held_out_of_the_reference(labelled_frame, monkeypatch, max_row_count):
    for name in ("SUBSAMPLE_ROW_COUNT", "_MAX_REFERENCE_ROWS"):
        monkeypatch.setattr(comparison, name, max_row_count)
    flow, table = of.load("model"), TableFile(Path("data.csv"), ReadOptions(), print)
    held_out = comparison.collect_comparison(TableModel(flow), table).held_out
    training, validation = (labelled_frame["weight"][i].dropna() for i in flow.split_rows(600))
    assert set(pd.Series(held_out.rows[:, 1]).dropna()) == set(validation)
    assert set(pd.Series(held_out.reference[:, 1]).dropna()) <= set(training)
