"""Runs the `otflow` command in the test's process."""

import io
import shlex

import pandas as pd
from typer.testing import CliRunner

from otflow_ext._cli.app import app
from tables import make_mixed_frame

# The table of the fixture `model_directory`. No city occurs twice, so `fit` leaves that column out.
FRAME = make_mixed_frame().rename(columns={"time": r"$\broken$"})
FRAME["city"] = [f"city{index}" for index in FRAME.index]
MODELLED_COLUMNS = list(FRAME.columns[:6])
SMALL_FIT = "--iterations 30 --hidden 8"


def run_otflow(command, exit_code=0):
    """Runs `command` and asserts its `exit_code`. An unhandled exception propagates."""
    result = CliRunner().invoke(app, shlex.split(command), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def read_printed_table(command):
    return pd.read_csv(io.BytesIO(run_otflow(command).stdout_bytes), engine="pyarrow")
