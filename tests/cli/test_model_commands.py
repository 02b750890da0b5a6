"""`otflow score`, `sample`, `plot` and `export`."""

from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch

import otflow_ext as of
from command_line import FRAME, MODELLED_COLUMNS, read_printed_table, run_otflow
from support import make_flow
from tables import make_banana_rows

pytestmark = pytest.mark.usefixtures("model_directory")


def test_score_matches_names_and_keeps_every_row():
    reordered = FRAME[FRAME.columns[::-1]].rename(columns=str.upper)
    reordered.loc[2, "PRICE"] = np.nan
    reordered.to_csv("t.csv", sep=";", decimal=",", index=False)
    frame = reordered.rename(columns=str.lower)
    expected = of.load("model").log_prob(frame, frame).detach().numpy()
    assert np.isfinite(expected).all()
    actual = read_printed_table("score model t.csv")["log_prob"]
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_score_reports_the_mean_nll_of_the_finite_scores():
    frame = FRAME[:6].copy()
    frame.loc[0, "price"], frame.loc[1:2, "share"] = np.inf, 2
    frame.to_csv("t.csv", index=False)
    mean_nll = -of.load("model").log_prob(frame[3:], frame[3:]).detach().mean()
    nan_note, infinite_note, mean_note = run_otflow("score model t.csv").stderr.splitlines()
    assert nan_note.startswith("1 rows") and nan_note.endswith("score nan")
    assert infinite_note.startswith("2 rows") and infinite_note.endswith("score -inf")
    assert mean_note == f"mean NLL {mean_nll:.4f} over 3 of 6 rows"


def test_read_options_are_passed_to_the_reader():
    frame = FRAME.rename(columns={"city": "città"})
    frame.to_csv("latin.txt", sep="!", decimal=",", index=False, encoding="latin1")
    options = "--separator ! --decimal , --header-line 1 --encoding latin1"
    actual = read_printed_table(f"score model latin.txt {options}")
    pd.testing.assert_frame_equal(actual, read_printed_table("score model data.csv"))


def test_sample_writes_rows_for_each_context_row():
    pd.DataFrame({"size": [11, 19]}).to_csv("sizes.csv", index=False)
    command = "sample model --rows 50 --context sizes.csv"
    run_otflow(f"{command} --output samples.parquet")
    samples = pd.read_parquet("samples.parquet")
    assert list(samples) == [*MODELLED_COLUMNS, "size"]
    assert samples["size"].tolist() == [11] * 50 + [19] * 50
    assert samples["share"].between(0, 1).all() and samples["price"].nunique() > 10
    assert np.array_equal(read_printed_table(command), samples)
    assert not np.array_equal(read_printed_table(f"{command} --seed {2**64 - 1}"), samples)


def test_commands_accept_a_flow_that_was_not_fitted():
    make_flow(3).save("flow")
    run_otflow("sample flow --rows 7 --output samples.csv")
    assert read_printed_table("score flow samples.csv")["log_prob"].notna().sum() == 7


def test_plot_shows_names_as_text():
    run_otflow("plot model data.csv --output plot.svg --columns '$\\broken$,version'")
    svg = Path("plot.svg").read_text()
    assert all(text in svg for text in (r"$\broken$", "samples", "data", "held out"))
    assert "training iterations" in svg


@pytest.mark.parametrize("values", [[1.7e308, -1.7e308], [1.7e308], [-1.7e308, 0]])
def test_plot_names_a_column_that_exceeds_the_range_of_an_axis(values):
    FRAME.assign(price=np.resize(values, len(FRAME))).to_csv("t.csv", index=False)
    (line,) = run_otflow("plot model t.csv --output plot.png", 1).stderr.splitlines()
    assert line.startswith("error: cannot plot column 'price'")
    assert not Path("plot.png").exists()


@pytest.mark.parametrize("large_count", [20, 1000])
def test_plot_accepts_values_of_the_maximum_magnitude(large_count):
    make_flow(2).save("flow")
    rows = make_banana_rows(1000)
    rows[:large_count, 0] = np.resize([1e306, -1e306], large_count)
    np.save("rows.npy", rows)
    assert not run_otflow("plot flow rows.npy --output plot.png").stderr
    assert Path("plot.png").exists()


def test_export_calibrates_the_step_count_on_the_table():
    (flow := make_flow(2).double()).tolerance = 1e-7
    flow.save("flow")
    np.save("rows.npy", rows := 3 * make_banana_rows(100))
    expected = flow.calibrate_steps(torch.from_numpy(rows))
    command = "export flow rows.npy --output flow.onnx"
    assert expected > 8 and f"error control from {expected} steps" in run_otflow(command).stdout
    assert "takes 3 fixed steps" in run_otflow(f"{command} --method sample --steps 3").stdout
    metadata = onnx.load("flow.onnx").metadata_props
    assert {entry.key: entry.value for entry in metadata}["steps"] == "3"


def test_reference_backend_calls_no_fused_kernel(request):
    expected = read_printed_table("score model data.csv")
    request.getfixturevalue("forbid_kernels")
    actual = read_printed_table("score model data.csv --backend reference")
    pd.testing.assert_frame_equal(actual, expected, atol=0.01)
    run_otflow("sample model --rows 1 --context data.csv --backend reference")
    run_otflow("plot model data.csv --columns price --backend reference")
    run_otflow("fit data.csv --output out --iterations 2 --hidden 4 --backend reference")
