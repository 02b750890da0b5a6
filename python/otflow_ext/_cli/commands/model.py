"""`otflow score`, `sample`, `impute` and `export`: commands that apply a saved model."""

from pathlib import Path
from typing import Annotated, Literal

from typer import BadParameter, Option, echo

from otflow_ext._cli import options
from otflow_ext._cli.errors import print_note, suppress_repeated_warnings
from otflow_ext._cli.output_checks import (
    TABLE_SUFFIXES,
    check_export_is_replaceable,
    check_is_not_training_table,
    check_output,
    check_table_is_replaceable,
)
from otflow_ext._cli.table_options import add_table_options, open_table
from otflow_ext._io.load_model import load_flow
from otflow_ext._io.table_reader.source import ReadOptions


@add_table_options
@suppress_repeated_warnings()
def run_score(
    read_options: ReadOptions,
    model: options.ModelPath,
    data: options.DataPath,
    output: options.TableOutput = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = "auto",
) -> None:
    """Write the log-density of each row of a table."""
    from otflow_ext._io.table_model import SCORE_COLUMN, TableModel

    check_output(output, model, data, suffixes=TABLE_SUFFIXES)
    if not overwrite:
        check_table_is_replaceable(output, [SCORE_COLUMN])
    table_model = TableModel(load_flow(model), backend)
    summary = table_model.write_scores(open_table(data, read_options, table_model.names), output)
    if count := summary.incomplete_count:
        print_note(f"{count} rows have blanks, and score the density of their other columns")
    if count := summary.incomplete_context_count:
        print_note(
            f"{count} rows have blanks in the context, where the column's median replaces a number"
        )
    if count := summary.nan_count:
        invalid = "blanks" if table_model.is_numeric_only else "infinite values"
        print_note(f"{count} rows have {invalid} or did not converge, and score nan")
    if count := summary.zero_density_count:
        print_note(f"{count} rows break a bound or contradict a set-aside column, and score -inf")
    if finite_count := summary.row_count - summary.nan_count - summary.zero_density_count:
        mean_nll = -summary.finite_sum / finite_count
        print_note(f"mean NLL {mean_nll:.4f} over {finite_count} of {summary.row_count} rows")


@add_table_options
def run_sample(
    read_options: ReadOptions,
    model: options.ModelPath,
    rows: Annotated[int, Option(min=1, help="The sample count; with --context, per context row.")],
    output: options.TableOutput = None,
    context: Annotated[Path | None, Option(help="A table of values to condition on.")] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    backend: options.Backend = "auto",
) -> None:
    """Write rows sampled from a model."""
    from otflow_ext._io.table_model import TableModel

    check_output(output, model, context, suffixes=TABLE_SUFFIXES)
    table_model = TableModel(load_flow(model), backend)
    if not overwrite:
        check_table_is_replaceable(output, table_model.names)
        check_is_not_training_table(output, table_model)
    table = open_table(context, read_options, table_model.context_columns) if context else None
    table_model.write_samples(rows, table, seed, output)


@add_table_options
@suppress_repeated_warnings()
def run_impute(
    read_options: ReadOptions,
    model: options.ModelPath,
    data: options.DataPath,
    output: Annotated[
        Path | None, Option(help="A file of the table's format; without one, print the text.")
    ] = None,
    method: Annotated[
        Literal["draw", "mean"], Option(help="A random draw, or the conditional mean.")
    ] = "draw",
    candidates: Annotated[int | None, Option(min=1, help="Per row; usually 128.")] = None,
    seed: options.Seed = 0,
    overwrite: options.Overwrite = False,
    backend: options.Backend = "auto",
) -> None:
    """Copy a table, and fill its blanks given the rest of each row."""
    from otflow_ext._io.imputation import get_output_suffixes, impute_file
    from otflow_ext._io.imputation.block_imputer import BlockImputer
    from otflow_ext._io.table_model import TableModel, report_unseen_labels

    # An earlier output has the columns of any other table of the same kind, so none is replaced.
    check_output(output, model, data, overwrite=overwrite)
    table_model = TableModel(load_flow(model), backend)
    table = open_table(data, read_options, table_model.names)
    if output and output.suffix.lower() not in (suffixes := get_output_suffixes(table)):
        raise BadParameter(
            f"the copy keeps the format of {data}, so --output must end in "
            f"{' or '.join(suffixes)}; got {output}"
        )
    impute_file(imputer := BlockImputer(table_model, table, method, candidates, seed), output)
    report_unseen_labels(table, imputer.encoders)
    print_note(f"filled {imputer.filled_cell_count} cells in {imputer.filled_row_count} rows")
    if count := imputer.unfilled_cell_count:
        print_note(
            f"{count} cells stay blank, because their rows have infinite values, zero density "
            "or a context that the model cannot take"
        )


@add_table_options
def run_export(
    read_options: ReadOptions,
    model: options.ModelPath,
    output: Annotated[Path, Option(help="The ONNX file to write.")],
    data: options.OptionalDataPath = None,
    method: Annotated[Literal["log_prob", "sample"], Option(help="What to export.")] = "log_prob",
    steps: Annotated[int | None, Option(help="A fixed step count, without error control.")] = None,
    overwrite: options.Overwrite = False,
    backend: options.Backend = "auto",
) -> None:
    """Write scoring or sampling as an ONNX model. Needs the onnx extra."""
    from otflow_ext._io.table_model import TableModel

    check_output(output, model, data)
    if not overwrite:
        check_export_is_replaceable(output)
    table_model = TableModel(load_flow(model), backend)
    table = open_table(data, read_options, table_model.names) if data else None
    step_count = table_model.export_onnx(output, table, method, steps)
    if steps is None:
        echo(f"saved {output}, with error control from {step_count} steps")
    else:
        echo(f"saved {output}, which takes {step_count} fixed steps")
