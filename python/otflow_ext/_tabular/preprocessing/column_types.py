"""Reads a user's table into a matrix, and decides which text columns are categories."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from otflow_ext._tabular.preprocessing import labels as label_rules
from otflow_ext._tabular.preprocessing.row_selection import RowSelection, select_weighted_rows
from otflow_ext._tabular.table_schema import ColumnSpec, TableSchema
from otflow_ext._utils.arrays import (
    Matrix,
    NumericTable,
    convert_to_frame,
    convert_to_table,
    find_numeric_columns,
)
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.formatting import format_names

type ColumnTypes = Mapping[Any, str]

COLUMN_TYPES = ("category", "continuous", "ignore")


class TypedTable(NamedTuple):
    """The modelled columns of a user's table."""

    table: NumericTable
    schema: TableSchema
    types: list[str | None]  # of each column: "category", "continuous", or None if undecided
    weights: Matrix | None = None  # of each row; rows of weight 0 are left out


class _InputTable(NamedTuple):
    """The argument `arg_name` of `fit`, converted once."""

    arg_name: str
    original: Any
    rows: Any  # a data frame if the columns have names, and otherwise a `NumericTable`
    labels_by_name: dict[str, Any]  # the original column labels of a data frame


def read_typed_tables(
    data: Any,
    context: Any,
    column_types: ColumnTypes | None,
    numeric_only: bool,
    is_text: Callable[[str], bool] | None,
    weights: Any = None,
) -> tuple[TypedTable, TypedTable]:
    """Converts the arguments of `fit`. `is_text` is as for `convert_to_table`."""
    types = _normalize_column_types(column_types)
    if numeric_only and "category" in types.values():
        raise InputValueError("numeric_only models no categories, but column_types declares one")
    inputs, selection = [_convert_input(data, "data")], None
    inputs += [] if context is None else [_convert_input(context, "context")]
    if weights is not None:
        tables = [table.rows for table in inputs]
        selection = select_weighted_rows(tables, weights, _find_ignored_names(types))
    typed_data = _read_typed_table(inputs[0], types, numeric_only, selection, is_text)
    typed_data.table.notes.extend(selection.notes if selection else [])
    empty = NumericTable(typed_data.table.values[:, :0], [], np.zeros(0, bool), [])
    typed_context = TypedTable(empty, TableSchema([]), [])
    if context is not None:
        # Positions are ambiguous, and refer to the data.
        own = {n: t for n, t in types.items() if n not in typed_data.table.input_names}
        typed_context = _read_typed_table(inputs[1], own, numeric_only, selection)
    names = [*typed_data.table.input_names, *typed_context.table.input_names]
    if unknown := [name for name in types if name not in names]:
        raise InputValueError(
            f"column_types names {format_names(unknown)}, but there are {format_names(names)}"
        )
    return typed_data, typed_context


def _normalize_column_types(column_types: ColumnTypes | None) -> dict[str, str]:
    """Checks the argument `column_types` of `fit`, and returns it by column name."""
    if not isinstance(column_types := {} if column_types is None else column_types, Mapping):
        raise InputTypeError(f"column_types must be a mapping from columns; got {column_types!r}")
    for key, column_type in column_types.items():
        if not isinstance(column_type, str) or column_type not in COLUMN_TYPES:
            raise InputValueError(
                f"the type of column {key!r} must be one of {COLUMN_TYPES}; got {column_type!r}"
            )
    return {str(key).strip(): column_type for key, column_type in column_types.items()}


def _convert_input(data: Any, arg_name: str) -> _InputTable:
    rows, labels = convert_to_frame(data, arg_name) or (convert_to_table(data, arg_name), {})
    return _InputTable(arg_name, data, rows, labels)


def _read_typed_table(
    source: _InputTable,
    column_types: Mapping[str, str],
    numeric_only: bool,
    selection: RowSelection | None,
    is_text: Callable[[str], bool] | None = None,
) -> TypedTable:
    """Reads `source` as `convert_to_table` does, with codes for text columns that are categories.

    Args:
        column_types: The types by column name. Other tables' names are ignored.
        numeric_only: Whether to leave out all text columns.
        selection: The rows to read, or None for all.
    """
    arg_name, original, rows, labels_by_name = source
    ignored = _find_ignored_names(column_types)
    if isinstance(rows, NumericTable):
        table = select_table_columns(rows, [name not in ignored for name in rows.names])
        if selection is not None:
            table = table._replace(values=selection.select_rows(table.values, arg_name))
        dtype = _get_array_dtype_name(original, table)
        specs = {name: ColumnSpec(name, name, dtype) for name in table.names}
    else:
        frame = rows if selection is None else selection.select_rows(rows, arg_name)
        keys = {n: key if type(key) in (int, str) else n for n, key in labels_by_name.items()}
        if ignored.issuperset(input_names := frame.columns.tolist()) and input_names:
            raise InputValueError(f"column_types ignores every column of {arg_name}")
        frame, notes = frame.drop(columns=[*ignored.intersection(input_names)]), list[str]()
        numeric_names, specs = find_numeric_columns(frame), {}
        for name in frame.columns.tolist():
            series, column_type = frame[name], column_types.get(name)
            is_undecided = not (numeric_only or column_type or arg_name == "context")
            if name not in numeric_names and not numeric_only:
                if labels := label_rules.find_labels(series, name, column_type, arg_name, notes):
                    specs[name] = _describe_text(series, name, keys[name], labels)
                    frame[name] = label_rules.blank_other_labels(series, labels)
            elif is_undecided and label_rules.is_row_number(series, name) and frame.shape[1] > 1:
                notes.append(f"left out the identifier {name!r}; column_types can keep it")
                frame = frame.drop(columns=name)
            elif name in numeric_names:
                specs[name] = _describe_numbers(series, name, keys[name])
        frame = TableSchema([*specs.values()]).replace_labels(frame)
        table = convert_to_table(frame, arg_name, is_text)
        table = table._replace(input_names=input_names, notes=table.notes + notes)
    columns = [specs[name] for name in table.names]
    types = [
        "continuous"
        if numeric_only
        else column_types.get(column.name, "category" if _is_category(column) else None)
        for column in columns
    ]
    return TypedTable(table, TableSchema(columns), types, selection and selection.weights)


def _find_ignored_names(column_types: Mapping[str, str]) -> set[str]:
    return {name for name, column_type in column_types.items() if column_type == "ignore"}


def select_table_columns(table: NumericTable, mask: Any) -> NumericTable:
    """Returns the columns of `table` for which the list or array `mask` is true."""
    if all(mask):
        return table
    return table._replace(
        values=table.values[:, mask],
        names=[name for name, is_kept in zip(table.names, mask, strict=True) if is_kept],
        is_float32=table.is_float32[mask],
    )


def _is_category(column: ColumnSpec) -> bool:
    return column.labels is not None or column.dtype == "category"


def _get_array_dtype_name(data: Any, table: NumericTable) -> str:
    if isinstance(data, np.ndarray) and data.dtype.kind in "biu" and not np.ma.is_masked(data):
        return data.dtype.name
    return "float32" if table.is_float32.all() else "float64"


def _get_dtype_name(series: Any, default: str) -> str:
    """Returns the name of the dtype of `series`, or `default` if pandas cannot parse that name."""
    import pandas as pd

    try:
        pd.api.types.pandas_dtype(name := str(series.dtype))
    except (TypeError, NotImplementedError):
        return default
    return default if isinstance(series.dtype, pd.SparseDtype) else name


def _describe_numbers(series: Any, name: str, key: str | int) -> ColumnSpec:
    import pandas as pd

    if isinstance(dtype := series.dtype, pd.CategoricalDtype):
        if dtype.categories.dtype.kind not in "biuf" or not label_rules.has_levels(series):
            return ColumnSpec(name, key, "float64")
        categories = label_rules.list_categories(series, {*series.dropna()}.__contains__)
        return ColumnSpec(name, key, "category", None, categories, bool(dtype.ordered))
    if dtype == np.dtype(object) and pd.api.types.infer_dtype(series) == "boolean":
        return ColumnSpec(name, key, "object", None, [False, True])
    return ColumnSpec(name, key, _get_dtype_name(series, "float64"))


def _describe_text(series: Any, name: str, key: str | int, labels: list[str]) -> ColumnSpec:
    import pandas as pd

    if isinstance(dtype := series.dtype, pd.CategoricalDtype):
        observed = {*labels}
        categories = label_rules.list_categories(series, lambda value: str(value) in observed)
        labels = [*dict.fromkeys(map(str, categories))]
        return ColumnSpec(name, key, "category", labels, None, bool(dtype.ordered))
    is_string = pd.api.types.is_string_dtype(dtype)
    return ColumnSpec(name, key, _get_dtype_name(series, "str") if is_string else "str", labels)
