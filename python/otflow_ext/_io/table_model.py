"""Applies a flow to table files: scoring, sampling and export."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otflow_ext._io.onnx_export import export_onnx
from otflow_ext._io.row_sample import RowSample, subsample_rows
from otflow_ext._io.table_reader.source import get_block_row_count
from otflow_ext._io.table_reader.table_file import Encoders, TableFile
from otflow_ext._io.table_writer import write_table
from otflow_ext._models.flow import OTFlow
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.table_schema import UNSEEN_CODE, ColumnSpec, TableSchema, decode_column
from otflow_ext._utils.arrays import Matrix, make_positional_names
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names

SCORE_COLUMN = "log_prob"
SUBSAMPLE_ROW_COUNT = 5000


@dataclasses.dataclass
class ScoreSummary:
    row_count: int = 0
    incomplete_count: int = 0  # of the rows that have a score and a blank outside the context
    incomplete_context_count: int = 0  # of the rows that have a score and a blank in the context
    nan_count: int = 0
    zero_density_count: int = 0
    finite_sum: float = 0.0  # of the finite log-densities


class TableModel:
    """A flow whose rows are float64 arrays with the columns `names`: `columns`, then the context.

    A text column holds codes, and a missing value is NaN. A flow that did not come from `fit` gets
    positional names.
    """

    def __init__(self, flow: OTFlow, backend: str = "auto") -> None:
        flow.backend = backend
        self.flow, self.dtype = flow, flow.potential.A.dtype
        if isinstance(flow, FittedFlow):
            self.columns, context, self.dtype = flow.columns, flow.context_columns, torch.float64
        else:
            self.columns = make_positional_names(flow.features)
            context = make_positional_names(flow.potential.context)
        if set(self.columns) & set(context):
            # Positional names of both groups start at 0. In one table the context comes last.
            context = [str(flow.features + index) for index in range(len(context))]
        self.context_columns, self.names = context, self.columns + context
        self.is_numeric_only = not isinstance(flow, FittedFlow) or flow.numeric_only
        self.specs = TableSchema.from_names(self.names, "float64").columns
        if isinstance(flow, FittedFlow) and not flow.numeric_only:
            specs = zip(self.names, flow.schema.columns + flow.context_schema.columns, strict=True)
            self.specs = [spec._replace(name=name) for name, spec in specs]
        self.labels = TableSchema(self.specs).get_labels()
        discrete, self.fitted_row_count = [], None
        if isinstance(flow, FittedFlow):
            discrete = flow.discrete_columns
            self.fitted_row_count = flow.history.training_rows + flow.history.validation_rows
        self.discrete_columns = [n for n in self.names if n in self.labels or n in discrete]

    @torch.no_grad()
    def write_scores(self, table: TableFile, output: Path | None) -> ScoreSummary:
        """Writes the log-density of each row of `table` to `output`, or to standard output."""
        summary, encoders = ScoreSummary(), table.make_encoders(self.labels)

        def iter_scores() -> Iterator[Matrix]:
            for block in table.iter_blocks(self.names, encoders):
                rows = self.convert_rows(block, table)
                log_prob = self.flow.log_prob(*self.split_rows(rows)).double().numpy()
                summary.row_count += len(block)
                is_blank = np.isnan(rows[~np.isnan(log_prob)])
                is_data_blank, is_context_blank = np.hsplit(is_blank, [len(self.columns)])
                summary.incomplete_count += int(is_data_blank.any(1).sum())
                summary.incomplete_context_count += int(is_context_blank.any(1).sum())
                summary.nan_count += int(np.isnan(log_prob).sum())
                summary.zero_density_count += int(np.isneginf(log_prob).sum())
                summary.finite_sum += log_prob[np.isfinite(log_prob)].sum()
                yield log_prob[:, None]

        write_table(output, [SCORE_COLUMN], iter_scores())
        report_unseen_labels(table, encoders)
        return summary

    def write_samples(
        self, sample_count: int, context: TableFile | None, seed: int, output: Path | None
    ) -> None:
        """Writes `sample_count` samples, for each row of `context` if there is one, to `output`."""
        if self.context_columns and context is None:
            names = format_names(self.context_columns)
            raise InputValueError(f"the model is conditional: pass `context`, a table of {names}")
        if context is not None and not self.context_columns:
            raise InputValueError("`context` was given, but the model was fitted without one")
        generator = torch.Generator().manual_seed(seed)
        block_row_count = get_block_row_count(len(self.names))
        encoders = context.make_encoders(self.labels) if context else {}
        specs = None if self.is_numeric_only else self.specs
        if context and specs:
            specs = specs[: len(self.columns)] + self._scan_context(context, encoders)
            report_unseen_labels(context, encoders)
        blocks = (
            context.iter_blocks(self.context_columns, encoders) if context else [np.zeros((1, 0))]
        )

        def iter_samples() -> Iterator[Matrix]:
            for block in blocks:
                row_count = len(block) * sample_count
                for start in range(0, row_count, block_row_count):
                    indices = np.arange(start, min(start + block_row_count, row_count))
                    rows = block[indices // sample_count]
                    x = self.sample_columns(self.convert_rows(rows, context), generator)
                    yield np.concatenate([x, rows], 1)

        write_table(output, self.names, iter_samples(), specs)

    @torch.no_grad()
    def export_onnx(
        self, output: Path, table: TableFile | None, method: str, steps: int | None
    ) -> int:
        """Calls `export_onnx`. Without `steps`, rows of `table` calibrate the step count."""
        if steps is not None or table is None:
            return export_onnx(self.flow, output, method=method, steps=steps)
        rows = self.subsample_table(table, SUBSAMPLE_ROW_COUNT).rows
        is_finite = self.flow.log_prob(*self.split_rows(rows)).isfinite().numpy()
        return export_onnx(self.flow, output, *self.split_rows(rows[is_finite]), method=method)

    def iter_usable_rows(self, table: TableFile, encoders: Encoders) -> Iterator[Matrix]:
        """Yields the rows of `table` that `fit` would train on."""
        for block in table.iter_blocks(self.names, encoders, is_data_only=True):
            is_valid = np.isfinite(block) if self.is_numeric_only else ~np.isinf(block)
            yield self.convert_rows(block[is_valid.all(1)], table)

    def split_training_rows(self, row_count: int) -> tuple[Any, Any] | None:
        """`FittedFlow.split_rows` for a table with `row_count` usable rows."""
        return self.flow.split_rows(row_count) if isinstance(self.flow, FittedFlow) else None

    def subsample_table(self, table: TableFile, max_count: int) -> RowSample:
        """Returns up to `max_count` of `iter_usable_rows`, and reports the unseen labels."""
        encoders = table.make_encoders(self.labels)
        sample = subsample_rows(self.iter_usable_rows(table, encoders), len(self.names), max_count)
        if not sample.row_count:
            cause = "missing or infinite" if self.is_numeric_only else "infinite"
            raise InputValueError(f"{table.path} has no row without {cause} values")
        report_unseen_labels(table, encoders)
        return sample

    def convert_rows(self, rows: Matrix, table: TableFile | None) -> Matrix:
        """Converts `rows` of `table`, which are the last columns of `names`, to model inputs."""
        rows = rows.copy()
        for values, spec in zip(rows.T[::-1], reversed(self.specs), strict=False):
            if spec.labels is not None:
                values[values >= len(spec.labels)] = UNSEEN_CODE
            elif spec.dtype.lower() == "float32" and table and table.label_parser.is_delimited:
                # The shortest text of a float32 category or point mass is another float64.
                is_in_range = np.abs(values) <= np.finfo(np.float32).max
                values[is_in_range] = values[is_in_range].astype(np.float32)
        return rows

    def split_rows(self, rows: Matrix) -> tuple[Tensor, Tensor | None]:
        x, context = torch.from_numpy(rows).to(self.dtype).tensor_split([len(self.columns)], 1)
        return x, context if self.context_columns else None

    def sample_columns(self, context: Matrix, generator: torch.Generator) -> Matrix:
        """Returns one sample of `columns` for each row of `context`."""
        if self.context_columns:
            x = self.flow.sample((), torch.from_numpy(context).to(self.dtype), generator=generator)
        else:
            x = self.flow.sample((len(context),), generator=generator)
        return x.double().numpy()

    def _scan_context(self, table: TableFile, encoders: Encoders) -> list[ColumnSpec]:
        """Returns the specs of the context columns, widened to hold every value of `table`."""
        specs = self.specs[len(self.columns) :]
        for block in table.iter_blocks(self.context_columns, encoders):
            specs = list(map(_widen_spec, specs, self.convert_rows(block, table).T))
        return [s._replace(labels=encoders[s.name].labels) if s.labels else s for s in specs]


def _widen_spec(spec: ColumnSpec, values: Matrix) -> ColumnSpec:
    """Returns `spec`, or a float64 one if its numeric dtype cannot hold all `values`."""
    if spec.labels is not None:
        return spec
    decoded = decode_column(spec, values).astype("Float64").to_numpy(np.float64, na_value=np.nan)
    is_exact = np.array_equal(decoded, values, equal_nan=True) and not np.isnan(values).any()
    return spec if is_exact else ColumnSpec(spec.name, spec.key, "float64")


def report_unseen_labels(table: TableFile, encoders: Encoders) -> None:
    """Reports the labels that `encoders` have met in `table`, and that the model lacks."""
    for name, encoder in encoders.items():
        if unseen := encoder.labels[encoder.known_count :]:
            table.report(
                f"column {name!r} has categories unseen in training: {format_names(unseen)}"
            )
