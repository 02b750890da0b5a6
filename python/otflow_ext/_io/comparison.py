"""Collects the real rows and the samples that `otflow plot` compares."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from otflow_ext._io.row_sample import RowSample, gather_rows
from otflow_ext._io.table_model import SUBSAMPLE_ROW_COUNT, TableModel
from otflow_ext._io.table_reader.table_file import TableFile
from otflow_ext._utils.arrays import Matrix
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names

_MAX_REFERENCE_ROWS, _MAX_REFERENCE_VALUES = 50_000, 1 << 22


class HeldOutRows(NamedTuple):
    """Real rows, and the rows of the table in which their nearest neighbours are searched."""

    # With "leave-one-out", `rows` are the first of `reference`, and each excludes itself.
    source: Literal["file", "validation", "leave-one-out"]
    rows: Matrix
    reference: Matrix
    reference_row_count: int  # before subsampling


class Comparison(NamedTuple):
    """Rows with the columns `TableModel.names`. Sample i has the context of `data` row i."""

    samples: Matrix
    data: Matrix | None = None
    is_out_of_range: NDArray[np.bool_] | None = None  # for each cell of `samples`
    held_out: HeldOutRows | None = None


def collect_comparison(
    model: TableModel, table: TableFile | None, held_out: TableFile | None = None
) -> Comparison:
    """Returns a subsample of `table`, as many samples, and the best available held-out rows."""
    generator = torch.Generator().manual_seed(0)
    if table is None:
        if model.context_columns or held_out:
            names = format_names(model.names)
            raise InputValueError(f"the model needs a table with the columns {names}")
        return Comparison(model.sample_columns(np.zeros((SUBSAMPLE_ROW_COUNT, 0)), generator))
    max_count = min(_MAX_REFERENCE_ROWS, _MAX_REFERENCE_VALUES // len(model.names))
    subsample = model.subsample_table(table, max(max_count, SUBSAMPLE_ROW_COUNT))
    data = subsample.rows[:SUBSAMPLE_ROW_COUNT]
    context = data[:, len(model.columns) :]
    samples = np.concatenate([model.sample_columns(context, generator), context], 1)
    is_out_of_range = (samples < subsample.low) | (samples > subsample.high)
    is_out_of_range[:, [name in model.labels for name in model.names]] = False
    return Comparison(samples, data, is_out_of_range, _hold_out(model, table, subsample, held_out))


def _hold_out(
    model: TableModel, table: TableFile, subsample: RowSample, held_out: TableFile | None
) -> HeldOutRows:
    rows, row_count = subsample.rows, subsample.row_count
    if held_out:
        held_out_rows = model.subsample_table(held_out, SUBSAMPLE_ROW_COUNT).rows
        return HeldOutRows("file", held_out_rows, rows, row_count)
    if (split := model.split_training_rows(row_count)) is None:
        return HeldOutRows("leave-one-out", rows, rows, row_count)
    training_indices, validation_indices = map(np.asarray, split)
    is_validation = np.isin(subsample.indices, validation_indices)
    validation_rows = rows[is_validation]
    if len(validation_rows) < len(validation_indices):
        blocks = model.iter_usable_rows(table, table.make_encoders(model.labels))
        validation_rows = np.random.default_rng(0).permutation(
            gather_rows(blocks, validation_indices)
        )
    return HeldOutRows("validation", validation_rows, rows[~is_validation], len(training_indices))
