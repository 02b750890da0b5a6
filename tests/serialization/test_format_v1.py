"""Every kind of file of the first release loads completely. See tests/data/v1/generate.py."""

import json
import shutil
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import torch
from typer.testing import CliRunner

import otflow_ext as of
from otflow_ext._cli.app import app
from support import DATA_DIRECTORY

DIRECTORY = DATA_DIRECTORY / "v1"
EXPECTED = json.loads((DIRECTORY / "expected.json").read_text())
TABLE = pd.read_csv(DIRECTORY / "table.csv")
STEPS = 8
CHECKPOINTS = ["checkpoint", "coarse_grid_checkpoint"]


def assert_values(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(actual.detach(), expected, atol=tolerance, rtol=tolerance)


def get_conditional_inputs():
    return [torch.tensor(EXPECTED["conditional"][name]) for name in ("x", "context")]


def assert_conditional_values(flow):
    x, context = get_conditional_inputs()
    assert_values(flow.log_prob(x, context, STEPS), EXPECTED["conditional"]["log_prob"])
    assert_values(flow.generate(x, context, STEPS), EXPECTED["conditional"]["generated"])


def assert_fitted_values(flow, expected, tolerance=1e-4):
    rows = TABLE[: len(expected["log_prob"])]
    context = rows if flow.context_columns else None
    assert_values(flow.log_prob(rows, context, STEPS), expected["log_prob"], tolerance)
    generated = flow.generate(torch.tensor(expected["noise"]), context, STEPS)
    assert_values(generated, expected["generated"], tolerance)


def assert_fitted_attributes(flow, expected):
    for name in ("columns", "context_columns", "notes", "training_steps"):
        assert getattr(flow, name) == expected[name], name
    for name, value in expected["history"].items():
        np.testing.assert_equal(getattr(flow.history, name), value, name)


def run_fit_command(name, output, iterations):
    arguments = ["fit", str(DIRECTORY / "table.csv"), *EXPECTED[name]["options"], "--resume"]
    arguments += ["--output", str(output), "--iterations", str(iterations)]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.fixture(params=["as_released", "saved_again"])
def get_path(request, tmp_path):
    """The path of a frozen file, or of its copy in the current format."""

    def get(name, load=of.load):
        if request.param == "as_released":
            return DIRECTORY / name
        load(DIRECTORY / name).save(tmp_path / name)
        return tmp_path / name

    return get


def test_conditional_flow_loads(get_path):
    flow = of.load(get_path("conditional.otflow"))
    assert (type(flow), flow.tolerance, flow.max_steps) == (of.OTFlow, 0.002, 700)
    assert_conditional_values(flow)


def test_fitted_flow_loads(get_path):
    flow = of.load(get_path("fitted.otflow"))
    assert_fitted_attributes(flow, EXPECTED["fitted"])
    assert_fitted_values(flow, EXPECTED["fitted"])


def test_fitted_flow_keeps_bounds_grids_and_dependent_columns(get_path):
    flow = of.load(get_path("fitted.otflow"))
    share, count, price, version, total = flow.sample((), TABLE).T
    assert share.min() >= 0 and share.max() <= 1 and count.min() == 0
    assert torch.equal(count, count.round()) and torch.equal(price, price.round(decimals=1))
    assert (version == 3).all()
    torch.testing.assert_close(total, 2 * share + count)
    row = TABLE[:1]
    for impossible in (row.assign(share=1.5, total=3 + row["count"]), row.assign(version=4)):
        assert flow.log_prob(impossible, row).item() == -np.inf


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_opens_as_a_model(get_path, name):
    flow = of.load(get_path(f"{name}.otflow"))
    assert_fitted_attributes(flow, EXPECTED[name]["saved"])
    assert_fitted_values(flow, EXPECTED[name]["saved"])


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_checkpoint_resumes_as_the_first_release_did(tmp_path, name):
    output, expected = (
        shutil.copy(DIRECTORY / f"{name}.otflow", tmp_path),
        EXPECTED[name]["resumed"],
    )
    run_fit_command(name, output, 70)
    flow = of.load(output)
    # Column 1 is the wall time.
    records = [np.delete(r, 1, 1) for r in (flow.history.records, expected["history"]["records"])]
    np.testing.assert_allclose(*records, atol=1e-3)
    assert flow.history.best == expected["history"]["best"]
    assert flow.notes == expected["notes"]
    assert_fitted_values(flow, expected, 1e-3)

    run_fit_command(name, output, 75)
    resumed_twice = of.load(output)
    np.testing.assert_equal(resumed_twice.history.records[:-1], flow.history.records)
    iteration, _, _, validation_nll, *_ = resumed_twice.history.records[-1]
    assert (iteration, validation_nll) == (75, pytest.approx(flow.history.validation_nll, abs=0.05))


def test_resuming_reports_a_grid_that_a_new_fit_would_not_use(tmp_path, caplog):
    name = "coarse_grid_checkpoint"
    run_fit_command(name, shutil.copy(DIRECTORY / f"{name}.otflow", tmp_path), 51)
    (message,) = [message for message in caplog.messages if "checkpoint" in message]
    assert "'claim' by a step of 1100" in message and message.endswith("would use 1")


def read_decimal_table():
    """With the inexact floats that the checkpoint was trained on."""
    table = pq.read_table(DIRECTORY / "decimals.parquet")
    return table.to_pandas().assign(rate=table["rate"].cast("float64").to_numpy())


def assert_resumed_without_price(path, iterations):
    flow = of.load(path)
    assert flow.columns == ["size", "rate"]
    assert flow.notes == of.load(DIRECTORY / "decimal_checkpoint.otflow").notes
    assert [record.iteration for record in flow.history.records] == [0, *range(2, iterations + 1)]


@pytest.mark.parametrize("price", [None, "$5", "€5"], ids=["parquet", "amounts", "two_currencies"])
def test_command_resumes_on_the_table_as_it_was_read(tmp_path, price):
    output = shutil.copy(DIRECTORY / "decimal_checkpoint.otflow", tmp_path)
    path = DIRECTORY / "decimals.parquet"
    if price:
        table, path = read_decimal_table(), tmp_path / "table.csv"
        table.loc[0, "price"] = price
        table.to_csv(path, index=False)
    arguments = ["fit", str(path), "--output", output, "--resume", "--hidden", "2", "--layers", "2"]
    for iterations in (3, 4):
        result = CliRunner().invoke(app, [*arguments, "--iterations", str(iterations)])
        assert result.exit_code == 0, result.output
        assert_resumed_without_price(output, iterations)


def test_fit_resumes_without_only_the_columns_that_were_text(tmp_path):
    output = shutil.copy(DIRECTORY / "decimal_checkpoint.otflow", tmp_path)
    table = read_decimal_table().assign(price=list(map(Decimal, range(100))))
    settings = {"iterations": 3, "hidden": 2, "layers": 2, "checkpoint": output}
    with pytest.raises(ValueError, match="other data or settings"):
        of.fit(table.assign(added=table["size"] ** 2), **settings)
    of.fit(table, **settings)
    assert_resumed_without_price(output, 3)
    assert of.fit(table, resume=False, **settings).columns == ["size", "rate", "price"]


def test_game_solution_loads(get_path):
    solution, expected = of.mfg.load(get_path("game.otflow", of.mfg.load)), EXPECTED["game"]
    for name in ("objective", "standard_error", "parts", "hjb_residual"):
        assert getattr(solution, name) == expected[name], name
    assert [list(audit) for audit in solution.audits] == expected["audits"]
    x = torch.tensor(expected["x"])
    assert_values(solution.value(x, 0.3), expected["value"])
    assert_values(solution.velocity(x, 0.3), expected["velocity"])
    assert_values(solution.log_density(x, 0.5), expected["log_density"], 2e-3)


def test_flow_state_dict_loads():
    flow = of.OTFlow(3, 6, 3, 2)
    flow.load_state_dict(torch.load(DIRECTORY / "conditional_state_dict.pt"))
    assert_conditional_values(flow)


@pytest.mark.parametrize("bounds", [{"share": (0, 1), "count": (0, None)}, None])
def test_fitted_flow_state_dict_loads(bounds):
    settings = {"seed": 1, "iterations": 1, "bounds": bounds, "hidden": 8}
    state = torch.load(DIRECTORY / "fitted_state_dict.pt")
    with pytest.raises(RuntimeError, match="numeric_only=True"):
        of.fit(TABLE.iloc[:, :5], TABLE["size"], **settings).load_state_dict(state)
    settings["numeric_only"] = True
    with pytest.raises(RuntimeError, match="context_network=False"):
        of.fit(TABLE.iloc[:, :5], TABLE["size"], **settings).load_state_dict(state)
    flow = of.fit(TABLE.iloc[:, :5], TABLE["size"], context_network=False, **settings)
    flow.load_state_dict(state)
    assert_fitted_values(flow, EXPECTED["fitted"])


@pytest.mark.skipif(torch.__version__ < "2.16", reason="the program was exported by torch 2.16")
def test_exported_program_runs():
    module = torch.export.load(DIRECTORY / "conditional.pt2").module()
    expected = EXPECTED["conditional"]
    x, context = (rows[:4] for rows in get_conditional_inputs())
    fixed_step, error_controlled = module(x.requires_grad_(), context)
    assert_values(fixed_step, expected["log_prob"][:4])
    assert_values(error_controlled, expected["log_prob"][:4], 2e-3)
    assert_values(torch.autograd.grad(fixed_step.sum(), x)[0], expected["x_gradient"][:4])
