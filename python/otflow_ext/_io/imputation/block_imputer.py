"""Applies `FittedFlow.impute` to the blocks of a table file."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from otflow_ext._io.table_model import TableModel
from otflow_ext._io.table_reader.numbers import Mask, Vector
from otflow_ext._io.table_reader.source import Block
from otflow_ext._io.table_reader.table_file import TableFile
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.table_schema import ColumnSpec
from otflow_ext._utils.errors import InputValueError


class FilledColumn(NamedTuple):
    """One column of a block that has filled cells."""

    name: str  # in the file
    spec: ColumnSpec
    values: Vector  # of all rows, with codes for labels
    is_filled: Mask


class BlockImputer:
    """Fills the modelled columns of `table`, and counts the cells.

    Attributes:
        names: The file's names of the model's columns, including the context.
        encoders: Those of the text columns, by the file's names.
    """

    def __init__(
        self, model: TableModel, table: TableFile, method: str, candidates: int | None, seed: int
    ) -> None:
        if not isinstance(model.flow, FittedFlow):
            raise InputValueError("the model did not come from fit, so it cannot impute")
        self.model, self.flow, self.table = model, model.flow, table
        self.method, self.candidates = method, candidates
        self.generator = torch.Generator().manual_seed(seed)
        with table.wrap_read_errors():
            encoders = table.make_encoders(model.labels)
            self.names, self.encoders = table.match_columns(model.names, encoders)
        self.filled_cell_count = self.filled_row_count = self.unfilled_cell_count = 0

    def fill_block(self, block: Block, is_row: Mask | bool = True) -> Iterator[FilledColumn]:
        """Yields the columns of `block` that it fills. Only the rows in `is_row` are filled."""
        model, column_count = self.model, len(self.model.columns)
        with self.table.wrap_read_errors():
            rows = self.table.encode_block(block, self.encoders)
        x = rows[:, :column_count]
        is_missing = np.isnan(x) & np.reshape(is_row, (-1, 1))
        is_valid = ~np.isinf(rows).any(1)
        if model.is_numeric_only:
            is_valid &= ~np.isnan(rows[:, column_count:]).any(1)
        if (is_imputed := is_missing.any(1) & is_valid).any():
            inputs = model.convert_rows(rows[is_imputed], self.table)
            imputed = self.flow.impute(
                inputs[:, :column_count],
                inputs[:, column_count:] if model.context_columns else None,
                method=self.method,
                candidates=self.candidates,
                generator=self.generator,
            )
            x[is_imputed] = np.where(is_missing[is_imputed], imputed, x[is_imputed])
        is_filled = is_missing & np.isfinite(x)
        self.filled_cell_count += int(is_filled.sum())
        self.filled_row_count += int(is_filled.any(1).sum())
        self.unfilled_cell_count += int(is_missing.sum() - is_filled.sum())
        for index in np.flatnonzero(is_filled.any(0)):
            spec = model.specs[index]
            yield FilledColumn(self.names[index], spec, x[:, index], is_filled[:, index])
