"""Reads the arguments `data`, `context` and `weights` of `fit` from a table file."""

from collections.abc import Callable
from typing import NamedTuple

import pandas as pd
from torch import Tensor

from otflow_ext._io.table_reader.table_file import TableFile
from otflow_ext._models.row_weights import convert_row_weights
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names


class ColumnOptions(NamedTuple):
    """The options of `otflow fit` that name columns."""

    columns: list[str]  # empty for all
    context: list[str]
    exclude: list[str]
    column_types: dict[str, str]
    weights: str | None


class FitInputs(NamedTuple):
    """Arguments of `fit`."""

    data: pd.DataFrame
    context: pd.DataFrame | None
    column_types: dict[str, str]  # only of the columns of `data` and `context`
    weights: Tensor | None


def read_fit_inputs(
    table: TableFile,
    options: ColumnOptions,
    numeric_only: bool,
    is_text: Callable[[str], bool] | None = None,
) -> FitInputs:
    """Reads the columns that `options` select. Excluded and ignored columns are not parsed.

    Args:
        numeric_only: Whether to return text columns without their labels.
        is_text: With `numeric_only`, whether a column counts as text without being parsed.
    """
    modelled, context = _select_names(table, options)
    names = modelled + context
    types = {name: t for name, t in options.column_types.items() if name in names}
    weight_names = [] if options.weights is None else [options.weights]
    names += weight_names
    if numeric_only:
        unparsed = list(filter(is_text, modelled)) if is_text else []
        frame = table.read_numeric_frame([name for name in names if name not in unparsed])
        frame[unparsed] = ""
        text_names = [name for name in modelled if frame[name].dtype.kind not in "biuf"]
        if options.columns and text_names:
            raise InputValueError(
                f"column {format_names(text_names)} of {table.path} is not numeric"
            )
    else:
        text_names = [name for name in types if types[name] == "category"]
        frame = table.read_frame(names, text_names, {*types, *weight_names}.difference(text_names))
    weights = None if options.weights is None else _convert_weights(frame[options.weights], table)
    return FitInputs(frame[modelled], frame[context] if context else None, types, weights)


def _convert_weights(column: pd.Series, table: TableFile) -> Tensor:
    name = f"the weights in column {column.name!r} of {table.path}"
    if column.dtype.kind not in "biuf":
        raise InputValueError(f"{name} must be numbers")
    return convert_row_weights(column, column.shape, name)


def _select_names(table: TableFile, options: ColumnOptions) -> tuple[list[str], list[str]]:
    """Returns the names of the modelled columns and of the context."""
    columns, context, exclude, column_types, weights = options
    if unknown := [name for name in exclude if name not in table.all_names]:
        raise InputValueError(f"{table.path} has no column {format_names(unknown)} to exclude")
    if unknown := [name for name in column_types if name not in table.all_names]:
        raise InputValueError(
            f"{table.path} has no column {format_names(unknown)}, which `column_types` names"
        )
    if overlap := [name for name in columns if name in context]:
        raise InputValueError(f"column {format_names(overlap)} cannot be both modelled and context")
    if weights in (*columns, *context):
        raise InputValueError(f"column {weights!r} has the weights, so it cannot be in the model")
    ignored = {name for name in column_types if column_types[name] == "ignore"}
    unmodelled = {*context, *exclude, *ignored, weights}
    modelled = [name for name in columns or table.names if name not in unmodelled]
    if not columns and (index_names := [n for n in table.index_names if n not in unmodelled]):
        table.report(f"left out the index {format_names(index_names)}; `columns` can select it")
    return modelled, [name for name in context if name not in ignored]
