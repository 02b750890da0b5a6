"""`otflow fit`."""

import signal
import subprocess
import sys
import time
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import otflow_ext as of
from command_line import MODELLED_COLUMNS, SMALL_FIT, read_printed_table, run_otflow
from otflow_ext._tabular import trainer
from tables import make_banana_rows

pytestmark = pytest.mark.usefixtures("model_directory")


def test_fit_leaves_out_identifiers_by_default():
    flow = of.load("model")
    assert (flow.columns, flow.context_columns) == (MODELLED_COLUMNS, ["size"])


def test_fit_selects_columns_and_prints_both_nlls():
    selection = "--columns price,size --columns share --exclude size"
    stdout = run_otflow(f"fit data.csv --output out {selection} {SMALL_FIT}").stdout
    flow = of.load("out")
    history = flow.history
    assert flow.columns == ["price", "share"]
    assert f"NLL {history.validation_nll:.3f} (Gaussian {history.gaussian_nll:.3f})" in stdout
    assert "training rows, 30 iterations, " in stdout


def test_fit_takes_a_context_column_of_a_numpy_file():
    np.save("rows.npy", rows := make_banana_rows(200))
    run_otflow(f"fit rows.npy --output out --context 0 {SMALL_FIT}")
    expected = of.load("out").log_prob(rows[:, 1:], rows[:, :1]).detach()
    np.testing.assert_allclose(read_printed_table("score out rows.npy")["log_prob"], expected)


def test_command_and_library_agree_on_a_parquet_file():
    generator = np.random.default_rng(0)
    columns = {
        "rate": [Decimal(int(cents)) / 100 for cents in [57, *generator.integers(0, 57, 199)]],
        "flag": [None, *(generator.random(199) < 0.5).tolist()],
    }
    pd.DataFrame(columns).rename_axis("id").to_parquet("t.parquet")
    result = run_otflow(f"fit t.parquet --output out --bounds rate=0:0.57 {SMALL_FIT}")
    assert "left out the index 'id'; --columns can select it" in result.stderr
    frame = pd.read_parquet("t.parquet")
    flow = of.fit(frame, bounds={"rate": (0, 0.57)}, iterations=30, hidden=8)
    assert flow.columns == ["rate", "flag"]
    scores = read_printed_table("score out t.parquet")["log_prob"]
    np.testing.assert_allclose(scores, flow.log_prob(frame).detach())


def test_numeric_only_drops_rows_with_na_values_and_scores_nan():
    rows = make_banana_rows(100)
    rows[3, 1] = -200
    np.savetxt("t.csv", rows, delimiter=",", header="a,b")
    run_otflow(f"fit t.csv --output out --numeric-only --na-values -200,unknown {SMALL_FIT}")
    assert "left out 1 rows" in of.load("out").notes[0]
    scores = read_printed_table("score out t.csv --na-values -200")["log_prob"]
    assert scores.isna().tolist() == [index == 3 for index in range(100)]


def test_overwrite_keeps_the_output_until_a_model_is_trained(monkeypatch):
    (directory := Path("models")).mkdir()
    (output := directory / "out").write_bytes(original := Path("model").read_bytes())
    command = f"fit data.csv --output {output} --columns price,share --overwrite {SMALL_FIT}"

    def raise_interrupt(*_):
        assert output.read_bytes() == original
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
        patch.setattr(trainer.Trainer, "_run_validation", raise_interrupt)
        assert run_otflow(command, 130).stdout.endswith(f"left {output} unchanged\n")
    assert output.read_bytes() == original
    run_otflow(command)
    assert of.load(output).columns == ["price", "share"]
    assert sorted(path.name for path in directory.iterdir()) == ["out", "out.training-state"]


@pytest.mark.parametrize(
    ("signal_number", "exit_code"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_stopped_fit_leaves_a_model_to_resume(signal_number, exit_code):
    np.save("rows.npy", make_banana_rows(5000))
    output, command = Path("out"), "fit rows.npy --output out --hidden 8"
    program = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "from otflow_ext._tabular import trainer; trainer.CHECKPOINT_SECONDS = 0; "
        "from otflow_ext._cli.app import app; app()"
    )
    with subprocess.Popen([sys.executable, "-c", program, *command.split()]) as process:
        while process.poll() is None and not (output.exists() and of.load(output).history.best):
            time.sleep(0.05)
        process.send_signal(signal_number)
    assert process.returncode == exit_code
    saved_records = of.load(output).history.records
    iterations = saved_records[-1].iteration + 60
    run_otflow(f"{command} --resume --iterations {iterations}")
    resumed_records = of.load(output).history.records
    assert resumed_records[1] == saved_records[1] and resumed_records[-1].iteration == iterations


@pytest.mark.parametrize("flag", ["", "--numeric-only"])
def test_weights_column_weights_the_rows_and_is_not_modelled(flag):
    frame = pd.DataFrame(make_banana_rows(200), columns=["a", "b"])
    frame.assign(w=np.where(frame.a > 0, 9, 1)).to_csv("weighted.csv", index=False)
    run_otflow(f"fit weighted.csv --output out --overwrite --weights w --iterations 1 {flag}")
    flow = of.load("out")
    assert flow.columns == ["a", "b"]
    assert flow.sample((2000,))[:, 0].mean() == pytest.approx(0.64, abs=0.15)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--weights a", "the weights in column 'a' of invalid.csv must be non-negative"),
        ("--weights blank", "must be finite; got nan at index 0"),
        ("--weights text", "'text'"),
        ("--weights text --numeric-only", "column 'text' of invalid.csv must be numbers"),
        ("--weights other", "no column 'other'"),
        ("--weights b --context b", "column 'b' has the weights"),
    ],
)
def test_invalid_weights_column_is_an_error(arguments, message):
    frame = pd.DataFrame(make_banana_rows(50), columns=["a", "b"])
    frame.assign(blank=frame.a.abs().shift(), text="x").to_csv("invalid.csv", index=False)
    assert message in run_otflow(f"fit invalid.csv --output new {arguments}", 1).stderr
