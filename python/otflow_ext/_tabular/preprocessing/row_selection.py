"""Chooses the rows that a weighted fit reads."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from otflow_ext._models.row_weights import convert_row_weights
from otflow_ext._utils.arrays import Matrix, NumericTable
from otflow_ext._utils.errors import InputValueError

_MAX_EXPANDED_VALUE_COUNT, _MAX_EXPANDED_ROW_COUNT = 1 << 23, 1 << 20
_MIN_ROWS_PER_CELL = 16  # on average, if the counts have to be scaled down
_MAX_LEVEL_COUNT = 10  # of a column in which most values are unique


class RowSelection(NamedTuple):
    """The rows of a user's table that `fit` reads, and their weights."""

    row_count: int  # of the user's table
    indices: NDArray[np.int64]
    weights: Matrix | None
    notes: list[str]

    def select_rows(self, rows: Any, arg_name: str) -> Any:
        """Applies `indices` to a matrix or a frame."""
        if len(rows) != self.row_count:
            raise InputValueError(f"data has {self.row_count} rows but {arg_name} has {len(rows)}")
        return rows.take(self.indices, axis=0)


def select_weighted_rows(tables: list[Any], weights: Any, ignored: set[str]) -> RowSelection:
    """Checks `weights`. Leaves out the rows of weight 0, and expands a frequency table.

    Args:
        tables: The data and any context, each as a data frame or a `NumericTable`.
        ignored: The names of the columns that are not modelled.
    """
    frames = [*map(_view_as_frame, tables)]
    values = convert_row_weights(weights, (len(frames[0]),), "weights").numpy(force=True)
    counts = values[values > 0]
    selection = RowSelection(len(values), np.flatnonzero(values), counts, [])
    if counts.max() == 1 or (counts != counts.round()).any():
        return selection
    frames = [selection.select_rows(frame, "context") for frame in frames]
    columns = [column for f in frames for name, column in f.items() if name not in ignored]
    if (repeats := _count_repeats(columns, counts)) is None:
        return selection
    note = (
        f"the weights are the frequencies of {len(counts)} rows, which became {repeats.sum()} rows"
    )
    return RowSelection(len(values), selection.indices.repeat(repeats), None, [note])


def _count_repeats(columns: list[Any], counts: Matrix) -> NDArray[np.int64] | None:
    """Returns `counts`, scaled down if they are too many, or None unless they are frequencies.

    A row that is held out with all its weight would teach the model that its cell is empty. So the
    observations of a frequency table are split one by one. Each of its columns has few values,
    unless there is only one.
    """
    cell_count = len(counts)
    max_count = min(_MAX_EXPANDED_VALUE_COUNT // max(1, len(columns)), _MAX_EXPANDED_ROW_COUNT)
    if min(counts.sum(), _MIN_ROWS_PER_CELL * cell_count) > max_count:
        return None
    max_distinct_count = max(cell_count // 2, _MAX_LEVEL_COUNT)
    # Text is hashable, which a cell that holds a list is not.
    if len(columns) > 1 and any(c.astype(str).nunique() > max_distinct_count for c in columns):
        return None
    totals = (counts.cumsum() * min(1, max_count / counts.sum())).round().astype(np.int64)
    return np.diff(totals, prepend=0).clip(min=1)


def _view_as_frame(table: Any) -> Any:
    import pandas as pd

    if isinstance(table, NumericTable):
        return pd.DataFrame(table.values, columns=table.names, copy=False)
    return table
