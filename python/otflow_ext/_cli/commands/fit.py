"""`otflow fit`."""

import math
import re
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Exit, Option, echo

from otflow_ext._cli import options
from otflow_ext._cli.output_checks import check_output
from otflow_ext._cli.table_options import add_table_options, open_table
from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._tabular.checkpoint import get_state_path, read_saved_settings
from otflow_ext._tabular.fit import fit
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.preprocessing.column_types import COLUMN_TYPES
from otflow_ext._training.distributed import is_main_process
from otflow_ext._utils.errors import InputValueError

INTERRUPTED_EXIT_CODE = 130
_STOP_REASONS = {"seconds": "out of time", "iterations": "out of iterations"}


@add_table_options
def run_fit(
    read_options: ReadOptions,
    data: options.DataPath,
    output: Annotated[Path, Option(help="The model file, rewritten every few seconds.")],
    seconds: options.Seconds = None,
    iterations: options.Iterations = None,
    columns: Annotated[list[str] | None, Option(help="Model only these, as in a,b,c.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Leave these columns out.")] = None,
    context: Annotated[list[str] | None, Option(help="Condition on these columns.")] = None,
    weights: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of row weights; it is not modelled.")
    ] = None,
    bounds: Annotated[list[str] | None, Option(help="NAME=LOW:HIGH; an end may be empty.")] = None,
    column_types: Annotated[
        list[str] | None, Option(help="NAME=TYPE, where TYPE is category, continuous or ignore.")
    ] = None,
    numeric_only: Annotated[
        bool, Option("--numeric-only", help="Leave out text columns and rows with blanks.")
    ] = False,
    resume: Annotated[bool, Option("--resume", help="Continue the fit in the output.")] = False,
    overwrite: options.Overwrite = False,
    seed: options.Seed = 0,
    hidden: Annotated[int | None, Option(help="The network's width; 64 on a CPU.")] = None,
    layers: Annotated[int, Option(help="The network's depth.")] = 3,
    batch_size: Annotated[int | None, Option(help="Rows per iteration; 256 on a CPU.")] = None,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
) -> None:
    """Fit a density to a table, and print its held-out NLL and a Gaussian's."""
    from otflow_ext._io.training_table import ColumnOptions, read_fit_inputs

    check_output(output, data)
    check_output(get_state_path(output), data)
    is_replacing = output.exists() and not resume
    if is_replacing and not overwrite:
        raise BadParameter(
            f"{output} exists; pass --overwrite to replace it, or --resume to continue its fit"
        )
    expected_names, is_text = [], None
    saved = read_saved_settings(output) if resume else None
    numeric_only = numeric_only or bool(saved and saved.numeric_only)
    if saved and (saved_columns := saved.version_1_columns):
        # A version 1 checkpoint resumes only on the table as that version parsed it.
        read_options = read_options._replace(version_1_decimals=True)
        expected_names = [name for name in saved_columns.names if not name.isdecimal()]
        is_text = saved_columns.is_text
    table = open_table(data, read_options, expected_names)
    parsed_bounds = dict(map(_parse_bound, bounds or []))
    columns, context, exclude = (
        options.parse_column_names(names, table.all_names) for names in (columns, context, exclude)
    )
    selection = ColumnOptions(columns, context, exclude, _parse_column_types(column_types), weights)
    inputs = read_fit_inputs(table, selection, numeric_only, is_text)
    flow = fit(
        inputs.data,
        inputs.context,
        weights=inputs.weights,
        seconds=seconds,
        iterations=iterations,
        bounds=parsed_bounds,
        column_types=inputs.column_types,
        numeric_only=numeric_only,
        seed=seed,
        hidden=hidden,
        layers=layers,
        batch_size=batch_size,
        device=device,
        backend=backend,
        checkpoint=output,
        resume=resume,
    )
    is_interrupted = flow.history.stopped == "interrupted"
    if is_main_process():
        is_unchanged = is_replacing and is_interrupted and not flow.history.best
        echo(format_fit_summary(flow))
        echo(f"left {output} unchanged" if is_unchanged else f"saved {output}")
    if is_interrupted:
        raise Exit(INTERRUPTED_EXIT_CODE)


def format_fit_summary(flow: FittedFlow) -> str:
    history, last = flow.history, flow.history.records[-1]
    stop_reason = _STOP_REASONS.get(history.stopped, history.stopped)
    discrete_count = len(flow.discrete_columns)
    return (
        f"held-out NLL {history.validation_nll:.3f} (Gaussian {history.gaussian_nll:.3f}) nats "
        f"per row, on {history.validation_rows} rows\n"
        f"{flow.features} columns{f' ({discrete_count} categorical)' if discrete_count else ''}, "
        f"{history.training_rows} training rows, "
        f"{last.iteration} iterations, {last.seconds:.0f} s: {stop_reason}"
        + ("" if history.best else "; nothing beat the Gaussian fit, so that is the model")
    )


def _parse_column_types(values: list[str] | None) -> dict[str, str]:
    """Parses values such as "zip=category,id=ignore". A name may contain commas."""
    pair_pattern = rf"(.+?)=\s*({'|'.join(COLUMN_TYPES)})\s*(?:,|$)"
    for value in values or []:
        if not value or re.sub(pair_pattern, "", value):
            raise InputValueError(
                f"--column-types takes NAME=TYPE, where TYPE is one of "
                f"{', '.join(COLUMN_TYPES)}; got {value!r}"
            )
    pairs = (pair for value in values or [] for pair in re.findall(pair_pattern, value))
    return {name.strip(): column_type for name, column_type in pairs}


def _parse_bound(value: str) -> tuple[str, tuple[float, float]]:
    name, _, interval = value.rpartition("=")
    try:
        low, high = interval.split(":")
        return name, (float(low or -math.inf), float(high or math.inf))
    except ValueError:
        message = f"--bounds takes NAME=LOW:HIGH, as in price=0: ; got {value!r}"
        raise InputValueError(message) from None
