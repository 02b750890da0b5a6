"""Expected failures print one line with the right exit code; bugs raise."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from command_line import FRAME, run_otflow
from otflow_ext._cli.commands import fit as fit_command
from otflow_ext._io.table_reader.cell_parser import CellParser
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext.mfg._errors import SolverError
from support import make_flow

pytestmark = pytest.mark.usefixtures("model_directory")


def read_working_directory():
    return {path: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    "error",
    [
        InputValueError("first\nsecond"),
        InputTypeError("first second"),
        PermissionError("first second"),
        SolverError("first second"),
        ImportError("first second"),
        ModuleNotFoundError("first second", name="onnx"),
    ],
    ids=repr,
)
def test_expected_failure_is_one_line(monkeypatch, error):
    monkeypatch.setattr(fit_command, "fit", mock.Mock(side_effect=error))
    assert run_otflow("fit data.csv --output x", 1).stderr == "error: first second\n"


@pytest.mark.parametrize(
    "error",
    [ValueError(), TypeError(), KeyError(), RuntimeError(), ImportError(name="otflow_ext._io")],
    ids=repr,
)
@pytest.mark.parametrize(("owner", "name"), [(fit_command, "fit"), (CellParser, "parse_column")])
def test_bug_propagates_unchanged(monkeypatch, owner, name, error):
    monkeypatch.setattr(owner, name, mock.Mock(side_effect=error))
    with pytest.raises(type(error)) as raised:
        run_otflow("fit data.csv --output x")
    assert raised.value is error


@pytest.mark.parametrize("allocate", [torch.empty, np.empty, bytearray])
def test_out_of_memory_is_one_line(monkeypatch, allocate):
    monkeypatch.setattr(fit_command, "fit", lambda *_, **__: allocate(2**56))
    (line,) = run_otflow("fit data.csv --output x", 1).stderr.splitlines()
    assert line.startswith("error: out of memory") and "reduce --hidden" in line


@pytest.mark.parametrize(
    ("option", "name"), [("", "to standard output"), ("--output s.csv", "s.csv")]
)
def test_failed_write_is_one_line_that_names_the_output(option, name):
    (directory := Path("limited")).mkdir()
    make_flow(2).save(directory / "flow")
    program = (
        "import resource; from otflow_ext._cli.app import app; "
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)); app()"
    )
    command = [sys.executable, "-B", "-c", program, *f"sample flow --rows 20 {option}".split()]
    with (directory / "stdout").open("wb") as stdout:
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, cwd=directory)
    assert result.returncode == 1
    assert result.stderr.decode() == f"error: cannot write {name}: File too large\n"
    assert sorted(os.listdir(directory)) == ["flow", "stdout"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\nkg,m\n1,2\n", "pass --header-line 1 --skip-lines 2, or --header-line 2"),
        ("a;b\n1,234;2\n5;6\n", "pass --decimal . or --decimal ,"),
        ("1,5\n2\n3,25\n4,5\n", "pass --separator ';' for one column, or --separator ','"),
        ("op,a\nx,1\ny,1\nsum,4\n", "pass --skip-lines 4, or --keep-totals if it is data"),
        ("a,b\n$1,2\n€3,4\n", "or --exclude the column"),
        ("a,b\n1,2\n3,`ls`\n5,6\n", "'`ls`' is not a number; pass --na-values if"),
        ("a,b\n1,2\n3,header_line=1\n5,6\n", "'header_line=1' is not a number"),
    ],
)
def test_reader_errors_name_flags_and_quote_cells_unchanged(content, message):
    Path("t.csv").write_text(content, "utf-8")
    assert message in run_otflow("fit t.csv --output x", 1).stderr


@pytest.mark.parametrize(
    ("command", "exit_code", "message"),
    [
        ("fit absent.csv --output x", 1, "absent.csv: there is no such file"),
        ("fit data.csv", 2, "--output"),
        ("fit data.csv --output data.csv", 2, "would overwrite"),
        ("fit data.csv --output absent/x", 2, "existing directory"),
        ("fit data.csv --output x --columns prize", 1, "no column 'prize'"),
        ("fit data.csv --output x --exclude prize", 1, "no column 'prize' to exclude"),
        ("fit data.csv --output x --columns size --context size", 1, "both modelled and context"),
        (
            "fit data.csv --output x --columns city --numeric-only",
            1,
            "'city' of data.csv is not numeric",
        ),
        ("fit data.csv --output x --context city --numeric-only", 1, "'city' is not numeric"),
        ("fit data.csv --output x --context city", 1, "'city' looks like identifiers"),
        ("fit data.csv --output x --column-types city=text", 1, "takes NAME=TYPE"),
        ("fit data.csv --output x --column-types town=ignore", 1, "which --column-types names"),
        ("fit data.csv --output x --column-types city=continuous", 1, "line 2, column 'city'"),
        ("fit data.csv --output x --column-types city=category --numeric-only", 1, "no categories"),
        ("fit data.csv --output x --bounds price", 1, "NAME=LOW:HIGH"),
        ("fit data.csv --output x --bounds price=:1", 1, "'price' has"),
        ("fit data.csv --output x --device cpu:x", 1, "'cpu:x'"),
        ("fit data.csv --output x --hidden 0", 1, "hidden"),
        ("fit data.csv --output model --resume", 1, "other data or settings"),
        ("fit data.csv --output model", 2, "model exists; pass --overwrite"),
        ("fit data.csv --output short.csv", 2, "short.csv exists; pass --overwrite"),
        ("fit data.csv --output short.csv --resume", 1, "short.csv"),
        ("fit data.csv --output model --overwrite --columns prize", 1, "no column 'prize'"),
        ("fit data.csv --output x --na-values -200,0", 1, "one number or two"),
        ("fit data.csv --output x --skip-lines two", 1, "--skip-lines takes line numbers"),
        ("fit data.csv --output x --encoding absent", 1, "unknown encoding"),
        ("score model data.csv --output short.csv", 2, "not an earlier output"),
        ("score model data.csv --output model_copy.csv", 2, "not an earlier output"),
        ("sample model --rows 1 --context short.csv --output data.csv", 2, "not an earlier output"),
        ("export model --steps 2 --output data.csv", 2, "not an earlier output"),
        ("export model --steps 2 --output model_copy.csv", 2, "not an earlier output"),
        ("export model --steps 0 --output x.onnx", 1, "steps"),
        ("score data.csv data.csv", 1, "not an otflow model"),
        ("score model short.csv --output x.csv", 1, "no column 'price'"),
        ("score model invalid.csv --output x.csv", 1, "line 2, column 'price': 'free'"),
        ("sample model --rows 5", 1, "pass --context"),
        ("sample model --rows 5 --output x.xlsx", 2, "must end in"),
        ("plot model", 1, "needs a table"),
        ("plot model data.csv --columns prize", 1, "the model has no column 'prize'"),
        ("plot model data.csv --held-out short.csv", 1, "short.csv: it has no column 'price'"),
        ("plot model data.csv --separator ab", 1, "one character"),
        ("demo --output absent/x.png", 2, "existing directory"),
    ],
)
def test_bad_input_is_one_line_and_writes_nothing(command, exit_code, message):
    FRAME[:20].drop(columns="price").to_csv("short.csv", index=False)
    FRAME[:20].assign(price="free").to_csv("invalid.csv", index=False)
    Path("model_copy.csv").write_bytes(Path("model").read_bytes())
    original_files = read_working_directory()
    (line,) = run_otflow(command, exit_code).stderr.splitlines()
    assert line.startswith("error: ") and message in line
    assert read_working_directory() == original_files
