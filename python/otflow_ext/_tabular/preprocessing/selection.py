"""Chooses the rows and the columns among which formulas are sought."""

import numpy as np
import torch

from otflow_ext._tabular.chunks import map_chunks
from otflow_ext._tabular.discrete.fields import Field
from otflow_ext._tabular.preprocessing.column_types import TypedTable
from otflow_ext._tabular.preprocessing.dependence import find_dependent_columns
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._utils.arrays import Matrix

_SAMPLE_ROW_COUNT, _MIN_MODE_SHARE = 2000, 0.05
_MIN_EXTRA_ROW_COUNT = 30  # of complete rows, beyond the number of columns
# A formula decides its result's blanks, so samples cannot reproduce the table's other patterns.
_MAX_CHANGED_BLANK_FRACTION = 0.01


def select_columns(
    x: Matrix,
    context_values: Matrix,
    data: TypedTable,
    context: TypedTable,
    categories: list[Field],
) -> tuple[ColumnSelection, Matrix]:
    """Returns the formulas of the numeric columns, and `x` with the blanks that they determine."""
    kinds = {column: field.kind for field in categories for column in field.columns}
    indices = [i for i, t in enumerate(data.types) if t != "category" and kinds.get(i) != "one_hot"]
    # A formula gives the last of its columns, which then cannot keep its levels or point masses.
    indices.sort(key=lambda i: -1 if i in kinds else -_get_mode_share(x[:, i], data.types[i]))
    is_blank, has_blank_context = np.isnan(x), np.isnan(context_values).any(0)
    context_indices = [
        i for i, kind in enumerate(context.types) if kind != "category" and not has_blank_context[i]
    ]
    is_float32 = np.concatenate([context.table.is_float32, data.table.is_float32])
    has_blanks = is_blank.any(0)
    if has_blanks[indices].any():
        rows = ~is_blank[:, indices].any(1)
        if rows.sum() >= len(indices) + len(context_indices) + _MIN_EXTRA_ROW_COUNT:
            complete = x[rows], context_values[rows]
            selection = find_dependent_columns(*complete, is_float32, indices, context_indices)
            solved = _solve_formulas(selection, x, context_values)
            if solved is not None:
                return selection, solved
    indices = [index for index in indices if not has_blanks[index]]
    return find_dependent_columns(x, context_values, is_float32, indices, context_indices), x


def _get_mode_share(column: Matrix, column_type: str | None) -> float:
    """Returns the share of a value that may be a large point mass, or 0."""
    if column_type == "continuous":
        return 0.0
    sample = column[:: 1 + len(column) // _SAMPLE_ROW_COUNT]
    share = np.unique(sample, return_counts=True, equal_nan=False)[1].max() / len(sample)
    return float(share) if share >= _MIN_MODE_SHARE else 0.0


def _solve_formulas(selection: ColumnSelection, x: Matrix, context: Matrix) -> Matrix | None:
    """Returns `x` after `solve_formulas`, or None unless the formulas suit the incomplete rows."""
    if not selection.has_dependent_columns():
        return x

    def solve_chunk(x: torch.Tensor, context: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        x = selection.solve_formulas(x, context)
        return x, selection.violates_formulas(x, context)

    solved, violates = map_chunks(solve_chunk, torch.tensor(x), torch.tensor(context))
    changed_fractions = (solved.isnan().numpy() != np.isnan(x)).mean(0)
    if violates.any() or changed_fractions.max() > _MAX_CHANGED_BLANK_FRACTION:
        return None
    return solved.numpy()
