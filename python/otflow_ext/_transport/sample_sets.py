"""Converts and checks the sample sets, the weights and the times of `fit_transport`."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from otflow_ext._models.row_weights import convert_row_weights
from otflow_ext._transport.coordinates import needs_shrinkage
from otflow_ext._transport.point_cloud import PointCloud
from otflow_ext._utils.arrays import (
    MAX_COLUMNS,
    NumericTable,
    convert_array,
    convert_to_table,
    convert_to_tensor,
    make_positional_names,
    reorder_columns,
)
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.formatting import format_names

_MIN_ROWS = 20
_OUTLIER_FRACTION = 0.8  # of a column's variance, in one row
_MAGNITUDE_LIMIT = 1e60  # The variance of a squared distance must stay within float64.


class SampleSets(NamedTuple):
    clouds: list[PointCloud]  # in float64, with the same order of columns
    columns: list[str]
    notes: list[str]


def convert_sets(sets: Sequence[Any], names: Sequence[str], weights: Any) -> SampleSets:
    """`names` label `sets` in messages. `weights` is None, or has a vector or None for each set."""
    if weights is None:
        weights = [None] * len(sets)
    if not isinstance(weights, list | tuple) or len(weights) != len(sets):
        actual = (
            f"{len(weights)} entries"
            if isinstance(weights, list | tuple)
            else type(weights).__name__
        )
        raise InputTypeError(
            f"weights must be a list or tuple with a vector or None for each of the {len(sets)} "
            f"sets; got {actual}"
        )
    tables = list(map(convert_to_table, sets, names))
    # An array follows the columns of the first set that has names.
    reference = next((i for i, table in enumerate(tables) if _has_names(table)), 0)
    columns = tables[reference].names
    if len(columns) > MAX_COLUMNS:
        raise InputValueError(
            f"{names[reference]} has {len(columns)} columns; the limit is {MAX_COLUMNS}"
        )
    clouds, notes = [], []
    for table, name, row_weights in zip(tables, names, weights, strict=True):
        rows = _align_columns(table, name, columns, names[reference])
        clouds.append(cloud := _create_cloud(rows, row_weights, name, columns))
        notes += [f"{name}: {note}" for note in table.notes]
        notes += [f"{name}: {note}" for note in _iter_notes(cloud, columns)]
    return SampleSets(clouds, columns, notes)


def get_rows(data: Any, columns: list[str]) -> Tensor:
    """Returns all rows of a set that `convert_sets` has accepted, in the order of `columns`."""
    return _align_columns(convert_to_table(data, "data"), "data", columns, "the map")


def convert_times(times: Any, set_count: int) -> list[float]:
    if times is None:
        return [float(index) for index in range(set_count)]
    values = convert_array(times, "times").astype(float)
    if values.shape != (set_count,):
        raise InputValueError(
            f"times must have one number for each of the {set_count} sets; got shape {values.shape}"
        )
    if not all(
        0 < end - start < float("inf") for start, end in itertools.pairwise(values.tolist())
    ):
        raise InputValueError(f"times must be finite and increasing; got {values.tolist()}")
    return values.tolist()


def _iter_notes(cloud: PointCloud, columns: list[str]) -> Iterator[str]:
    if needs_shrinkage(cloud):
        yield (
            f"with {cloud.effective_row_count:.0f} rows for {len(columns)} columns, its "
            "correlations are shrunk, and the distance is unreliable"
        )
    squares = cloud.compute_deviations()[1].square_()
    largest, indices = squares.max(0)
    for column in (largest > _OUTLIER_FRACTION * squares.sum(0)).nonzero()[:3, 0].tolist():
        yield (
            f"the value {cloud.rows[indices[column], column]:g} has most of the variance of column "
            f"{columns[column]!r}, and can distort the map of the other rows"
        )


def _has_names(table: NumericTable) -> bool:
    return list(table.input_names) != make_positional_names(len(table.input_names))


def _align_columns(table: NumericTable, name: str, columns: list[str], reference: str) -> Tensor:
    rows = convert_to_tensor(table.values, name)
    if table.names == columns:
        return rows
    if not _has_names(table) and len(table.names) == len(table.input_names):
        if rows.shape[1] != len(columns):
            raise InputValueError(
                f"{name} has {rows.shape[1]} columns but {reference} has {len(columns)}"
            )
        return rows
    return reorder_columns(rows, table.names, columns, f"{reference} and {name}")


def _create_cloud(rows: Tensor, weights: Any, name: str, columns: list[str]) -> PointCloud:
    cloud = PointCloud(rows, rows.new_ones(len(rows)))
    if weights is not None:
        values = convert_row_weights(weights, (len(rows),), f"the weights of {name}").detach().cpu()
        values = values / values.max()
        cloud = PointCloud(rows, values).select_rows(values > 0)
    if (row_count := cloud.effective_row_count if len(cloud.rows) else 0) < _MIN_ROWS - 0.5:
        counted = "rows" if (cloud.weights == 1).all() else "rows, counted as (Σw)² / Σw²"
        raise InputValueError(f"{name} needs at least {_MIN_ROWS} {counted}; got {row_count:.3g}")
    if not (is_valid := cloud.rows.abs() < _MAGNITUDE_LIMIT).all():
        invalid_columns = itertools.compress(columns, (~is_valid).any(0).tolist())
        raise InputValueError(
            f"{name} has values that are missing, infinite or above {_MAGNITUDE_LIMIT:g} in "
            f"{int((~is_valid).any(1).sum())} of its {len(cloud.rows)} rows, in column "
            f"{format_names(invalid_columns)}; drop or fill those rows"
        )
    return cloud
