"""Reads the sample sets of `otflow transport` from table files."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from otflow_ext._io.table_reader.table_file import TableFile
from otflow_ext._io.training_table import ColumnOptions, read_fit_inputs
from otflow_ext._tabular.preprocessing.labels import is_row_number
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names

MAX_SNAPSHOTS = 100


class Snapshot(NamedTuple):
    frame: pd.DataFrame  # all rows, including those with blanks
    weights: NDArray[np.float64]  # 0 for a row with blanks


def read_snapshot(table: TableFile, options: ColumnOptions) -> Snapshot:
    return _read_with_times(table, options)[0]


def read_snapshots(table: TableFile, options: ColumnOptions) -> dict[float, Snapshot]:
    """Splits `table` by the one column in `options.context`, in ascending order of its values."""
    (frame, weights), context = _read_with_times(table, options)
    assert context is not None
    label, column = f"the time column {options.context[0]!r} of {table.path}", context.iloc[:, 0]
    if column.dtype.kind not in "biuf" or not np.isfinite(column).all():
        raise InputValueError(f"{label} must have a finite number in every row")
    if not 2 <= len(times := np.unique(column)) <= MAX_SNAPSHOTS:
        raise InputValueError(
            f"{label} must have 2 to {MAX_SNAPSHOTS} distinct values; got {len(times)}"
        )
    masks = {float(time): column.to_numpy() == time for time in times}
    return {time: Snapshot(frame[mask], weights[mask]) for time, mask in masks.items()}


def _read_with_times(
    table: TableFile, options: ColumnOptions
) -> tuple[Snapshot, pd.DataFrame | None]:
    frame, context, _, weights = read_fit_inputs(table, options, numeric_only=True)
    if names := [
        n for n in frame.columns if n not in options.columns and is_row_number(frame[n], n)
    ]:
        table.report(f"left out the identifier {format_names(names)}; `columns` can select it")
        frame = frame.drop(columns=names)
    numbers = frame.select_dtypes(["number", "bool"]).dropna(axis=1, how="all")
    is_complete = numbers.notna().all(axis=1).to_numpy()
    if not is_complete.any():
        raise InputValueError(
            f"every row of {table.path} has a blank; `exclude` can leave columns out"
        )
    if blank_count := int((~is_complete).sum()):
        table.report(f"left out {blank_count} rows of {table.path} that have blanks")
    return Snapshot(frame, is_complete * (1.0 if weights is None else weights.numpy())), context
