"""Converts a user's table to the columns that are modelled, with a note for each change."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from otflow_ext._tabular.discrete.fields import Field, FieldLayout, get_level_counts
from otflow_ext._tabular.embedding.training import EmbeddedContext
from otflow_ext._tabular.preprocessing import field_detection
from otflow_ext._tabular.preprocessing.bounds import Bounds, resolve_bounds
from otflow_ext._tabular.preprocessing.column_types import (
    ColumnTypes,
    TypedTable,
    read_typed_tables,
    select_table_columns,
)
from otflow_ext._tabular.preprocessing.notes import (
    describe_dependent_columns,
    describe_fields,
    describe_quantizations,
)
from otflow_ext._tabular.preprocessing.quantization import (
    Quantization,
    compute_central_range,
    detect_quantization,
)
from otflow_ext._tabular.preprocessing.selection import select_columns
from otflow_ext._tabular.preprocessing.weights import (
    RowWeights,
    check_effective_row_count,
    compute_histogram,
)
from otflow_ext._tabular.table_schema import TableDescription
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._tabular.transforms.context_network import choose_network_width
from otflow_ext._utils.arrays import MAX_COLUMNS, Matrix, NumericTable
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names

MAX_LEVEL_COUNT = 8192  # of all discrete variables
_MIN_ROWS_PER_COLUMN = 3  # With fewer, the sample covariance is far too small in some directions.
_MAX_MAGNITUDE = 1e150  # Squares must be finite.


class Table(NamedTuple):
    """The usable rows of a user's table, reduced to the coordinates of the flow."""

    x: Matrix  # NaN where a coordinate is not free
    # The user's context, or that of `EmbeddedContext.create_placeholder`. If the rows have a
    # discrete part, the fields' codes follow it.
    context: Matrix
    noise_widths: Matrix  # of the dequantization noise, for each entry of x
    low: Matrix  # the support of the density: the bounds, widened to contain the noise
    high: Matrix
    selection: ColumnSelection
    description: TableDescription
    is_float32: bool
    notes: list[str]
    weights: RowWeights | None  # None if all rows have the same weight
    embedded_context: EmbeddedContext | None

    @property
    def names(self) -> list[str]:
        """Of all columns of the model, including the dependent ones."""
        return self.description.schema.names

    @property
    def context_names(self) -> list[str]:
        return self.description.context_schema.names

    @property
    def effective_row_count(self) -> int:
        return len(self.x) if self.weights is None else self.weights.count_effective_rows()

    def dequantize(self, indices: Any, generator: np.random.Generator) -> Matrix:
        """Returns `x[indices]` plus uniform noise from `generator`."""
        widths = self.noise_widths[indices]
        noisy_rows = widths * (generator.random(widths.shape) - 0.5)
        del widths  # Lowers the peak memory when `indices` selects most rows.
        noisy_rows += self.x[indices]
        return noisy_rows


class _Coordinate(NamedTuple):
    """A continuous column."""

    column: int
    masses: list[float]
    quantization: Quantization  # of the free values


def preprocess_table(
    data: Any,
    context: Any,
    bounds: Bounds | None,
    version_1_grids: Mapping[str, tuple[float, float]] | None = None,
    is_text: Callable[[str], bool] | None = None,
    *,
    column_types: ColumnTypes | None = None,
    numeric_only: bool = True,
    weights: Any = None,
    context_network: bool = False,
) -> Table:
    """Drops unusable rows and dependent columns, and chooses the fields and the noise.

    Args:
        data, bounds, column_types, numeric_only, weights, context_network: As for `fit`.
        context: As for `fit`, or an `EmbeddedContext`.
        version_1_grids: The `version_1_grid` of `detect_quantization` for each column name.
        is_text: As for `convert_to_table`.
    """
    embedded = context if isinstance(context, EmbeddedContext) else None
    context = embedded.create_placeholder() if embedded else context
    data, context = read_typed_tables(data, context, column_types, numeric_only, is_text, weights)
    names, notes = data.table.names, data.table.notes + context.table.notes
    notes += embedded.notes if embedded else []
    x, context_values, weights = _select_usable_rows(
        data.table, context.table, data.weights, numeric_only, notes
    )
    low, high = _resolve_numeric_bounds(bounds, data, x)
    categories, context_fields = [], []
    if not numeric_only:
        categories = _find_categories(x, weights, data, notes)
        context_fields = _find_context_fields(context_values, context)

    # No column may follow from a placeholder's row indices.
    regressors = np.zeros_like(context_values) if embedded else context_values
    selection, x = select_columns(x, regressors, data, context, categories)
    selected = selection.selected_indices.tolist()
    if not selected:
        raise InputValueError(
            "every column is constant or follows from the context: nothing to model"
        )
    is_modelled = np.isin(range(len(names)), selected)
    notes += describe_dependent_columns(x, names, is_modelled)
    categories = [field for field in categories if is_modelled[field.columns[0]]]
    indices = sorted({*selected}.difference(*(field.columns for field in categories)))
    coordinates = [
        _find_coordinate(
            x, weights, i, data.types[i] is None, (version_1_grids or {}).get(names[i])
        )
        for i in indices
    ]
    selection.set_grids({c.column: c.quantization for c in coordinates})
    selection.bounds.copy_(torch.from_numpy(np.stack([low, high])))

    fields: list[Field] = []
    if not numeric_only:
        selection.sample_limits = _find_sample_limits(x, coordinates, ~is_modelled)
        fields = categories + [Field("continuous", [c.column], c.masses, True) for c in coordinates]
        fields = sorted((field_detection.add_blanks(f, x) for f in fields), key=lambda f: f.columns)
        fields = field_detection.isolate_sparse_fields(x, fields)
        notes += describe_fields(fields, names)
        _check_level_count(fields + context_fields)
    if get_level_counts(fields + context_fields):
        positions = {index: position for position, index in enumerate(selected)}
        fields = [f._replace(columns=[positions[i] for i in f.columns]) for f in fields]
        codes = _encode_fields(fields, x if is_modelled.all() else x[:, selected])
        context_values = np.concatenate([context_values, codes], 1)
    else:
        fields, context_fields = [], []

    x, widths = _gather_coordinates(x, coordinates)
    if coordinates:
        quantizations = [coordinate.quantization for coordinate in coordinates]
        notes += describe_quantizations(x, [names[index] for index in indices], quantizations)
    has_network = context_network and context.schema.names
    row_count = len(x) if weights is None else weights.count_effective_rows()
    return Table(
        x=x,
        context=context_values,
        noise_widths=widths,
        low=_widen_bounds(low[indices], x, widths, sign=1) if indices else np.array([-math.inf]),
        high=_widen_bounds(high[indices], x, widths, sign=-1) if indices else np.array([math.inf]),
        selection=selection,
        description=TableDescription(
            *(data.schema, context.schema, fields, context_fields, numeric_only),
            network_width=choose_network_width(row_count) if has_network else 0,
            embedded_shape=embedded and embedded.embedding.input_shape,
        ),
        is_float32=_is_float32(data),
        notes=notes,
        weights=weights,
        embedded_context=embedded,
    )


def _is_float32(data: TypedTable) -> bool:
    """Whether there are numeric columns, and all are float32."""
    flags = data.table.is_float32[[column.labels is None for column in data.schema.columns]]
    return bool(len(flags) and flags.all())


def _resolve_numeric_bounds(bounds: Bounds | None, data: TypedTable, x: Matrix) -> Matrix:
    is_numeric = np.array([column.labels is None for column in data.schema.columns])
    numbers = select_table_columns(data.table._replace(values=x), is_numeric)
    limits = np.tile([[-math.inf], [math.inf]], len(is_numeric))
    limits[:, is_numeric] = resolve_bounds(bounds, numbers, numbers.values)
    return limits


def _find_categories(
    x: Matrix, weights: RowWeights | None, data: TypedTable, notes: list[str]
) -> list[Field]:
    """Returns the fields of the columns that are categories."""
    fields = [
        field
        for index, (name, column_type) in enumerate(zip(data.table.names, data.types, strict=True))
        if (field := field_detection.find_category_field(x, index, name, column_type, weights))
    ]
    if sum(field.level_count for field in fields) > MAX_LEVEL_COUNT // 2:
        count = len(fields)
        fields = [f for f in fields if data.types[f.columns[0]] or f.level_count <= 2]
        if count := count - len(fields):
            notes.append(f"{count} numeric columns have too many levels in all to be categories")
    return field_detection.group_one_hot_fields(x, fields)


def _find_context_fields(values: Matrix, context: TypedTable) -> list[Field]:
    """Numbers in the context are continuous unless declared otherwise, so that they interpolate."""
    fields = [
        (
            column_type == "category"
            and field_detection.find_category_field(values, index, name, column_type)
        )
        or Field("continuous", [index], [], True)
        for index, (name, column_type) in enumerate(
            zip(context.table.names, context.types, strict=True)
        )
    ]
    return [field_detection.add_blanks(field, values) for field in fields]


def _find_coordinate(
    x: Matrix,
    weights: RowWeights | None,
    index: int,
    allows_masses: bool,
    version_1_grid: tuple[float, float] | None,
) -> _Coordinate:
    """Finds the point masses and the grid of the continuous column `index`."""
    column = np.ascontiguousarray(x[:, index])
    histogram = compute_histogram(column, weights)
    column, (values, _, counts) = field_detection.drop_blanks(column), histogram
    grid = detect_quantization(column, version_1_grid, (values, counts))
    if masses := field_detection.find_point_masses(histogram, grid) if allows_masses else []:
        is_free = ~np.isin(values, masses)
        free_histogram = values[is_free], counts[is_free]
        grid = detect_quantization(column[~np.isin(column, masses)], None, free_histogram)
    return _Coordinate(index, masses, grid)


def _find_sample_limits(
    x: Matrix, coordinates: list[_Coordinate], is_dependent: np.ndarray
) -> torch.Tensor | None:
    limits = np.tile([[-math.inf], [math.inf]], x.shape[1])
    dependent: list[Any] = [(index, [], None) for index in np.flatnonzero(is_dependent)]
    for index, masses, grid in coordinates + dependent:
        column = field_detection.drop_blanks(x[:, index])
        limits[:, index] = field_detection.find_sample_limits(column, masses, grid)
    return torch.from_numpy(limits) if np.isfinite(limits).any() else None


def _check_level_count(fields: list[Field]) -> None:
    if (count := sum(get_level_counts(fields))) > MAX_LEVEL_COUNT:
        raise InputValueError(
            f"the categories, point masses and blanks have {count} levels in all, and the limit "
            f"is {MAX_LEVEL_COUNT}; ignore some columns with column_types, or use numeric_only"
        )


def _encode_fields(fields: list[Field], selected: Matrix) -> Matrix:
    layout = FieldLayout(fields)
    chunks = torch.tensor(selected).split(1 + (1 << 20) // (len(fields) + sum(layout.level_counts)))
    return torch.cat([layout.encode_columns(chunk)[0] for chunk in chunks]).numpy()


def _gather_coordinates(x: Matrix, coordinates: list[_Coordinate]) -> tuple[Matrix, Matrix]:
    """Returns `Table.x` and `Table.noise_widths`."""
    if not coordinates:
        return np.full((len(x), 1), np.nan), np.zeros((len(x), 1))
    has_masses = any(coordinate.masses for coordinate in coordinates)
    if has_masses or len(coordinates) < x.shape[1]:
        x = x.take([coordinate.column for coordinate in coordinates], 1)
    # Batches gather scattered rows, so each row should be contiguous.
    x, widths = np.ascontiguousarray(x), np.zeros(x.shape)
    for column, column_widths, coordinate in zip(x.T, widths.T, coordinates, strict=True):
        if coordinate.masses:
            column[np.isin(column, coordinate.masses)] = np.nan
        is_complete = len(coordinate.quantization.widths) == len(x)
        column_widths[slice(None) if is_complete else ~np.isnan(column)] = (
            coordinate.quantization.widths
        )
    return x, widths


def _select_usable_rows(
    data: NumericTable,
    context: NumericTable,
    weights: Matrix | None,
    numeric_only: bool,
    notes: list[str],
) -> tuple[Matrix, Matrix, RowWeights | None]:
    """Returns the rows without infinite values, and if `numeric_only` without blanks.

    It also returns their `weights`, checks their size, and adds to `notes`.
    """
    x, context_values, names = data.values, context.values, data.names + context.names
    if len(x) != len(context_values):
        raise InputValueError(f"data has {len(x)} rows but context has {len(context_values)}")
    if len(names) > MAX_COLUMNS:
        raise InputValueError(f"fit takes at most {MAX_COLUMNS} columns; got {len(names)}")
    is_missing = np.concatenate(
        [~np.isfinite(v) if numeric_only else np.isinf(v) for v in (x, context_values)], 1
    )
    if not numeric_only and (is_sparse := field_detection.find_sparse_outliers(x)).any():
        notes.append(f"left out {is_sparse.sum()} rows with far more blanks than the others")
        x, context_values, is_missing = (a[~is_sparse] for a in (x, context_values, is_missing))
        weights = None if weights is None else weights[~is_sparse]
    is_complete, dropped_description = ~is_missing.any(1), ""
    if not is_complete.all():
        x, context_values = x[is_complete], context_values[is_complete]
        weights = None if weights is None else weights[is_complete]
        counts = is_missing.sum(0)
        incomplete_names = format_names(names[i] for i in np.argsort(-counts) if counts[i])
        cause = "blank or infinite" if numeric_only else "infinite"
        dropped_description = (
            f"{(~is_complete).sum()} rows with {cause} values in {incomplete_names}"
        )
        notes.append(f"left out {dropped_description}")
    if len(x) < (min_row_count := len(names) + 4):
        raise InputValueError(
            f"{len(names)} columns need at least {min_row_count} "
            f"{'complete rows' if numeric_only else 'rows'}; got {len(x)} samples"
            + (f" after leaving out {dropped_description}" if dropped_description else "")
        )
    row_weights = None if weights is None else RowWeights.from_values(weights)
    if row_weights is not None:
        check_effective_row_count(row_weights, min_row_count, notes)
    if len(x) < _MIN_ROWS_PER_COLUMN * len(names):
        notes.append(
            f"{len(x)} rows are too few to learn how {len(names)} columns vary together, "
            "so new rows may score badly"
        )
    magnitudes = [np.fmax(np.fmax.reduce(v), -np.fmin.reduce(v)) for v in (x, context_values)]
    for name, magnitude in zip(names, np.concatenate(magnitudes), strict=True):
        if math.isnan(magnitude):
            raise InputValueError(f"column {name!r} has only blanks; remove it")
        if magnitude > _MAX_MAGNITUDE or 0 < magnitude < 1 / _MAX_MAGNITUDE:
            raise InputValueError(
                f"column {name!r} reaches {magnitude:g}; rescale it to within 1e±150"
            )
    return x, context_values, row_weights


def _widen_bounds(bounds: Matrix, x: Matrix, noise_widths: Matrix, sign: int) -> Matrix:
    """Moves `bounds` outwards until `x` and its noise lie strictly inside them.

    `sign` is 1 for lower bounds and -1 for upper bounds.
    """
    lower_bounds = sign * bounds
    for index in np.flatnonzero(np.isfinite(bounds)):
        column, bound = sign * x[:, index], lower_bounds[index]
        noisy_minimum = np.nanmin(column - noise_widths[:, index] / 2)
        column = field_detection.drop_blanks(column)
        margin = (1e-4 if noisy_minimum <= bound else 1e-9) * compute_central_range(column)
        lower_bounds[index] = math.nextafter(min(bound, noisy_minimum) - margin, -math.inf)
    return sign * lower_bounds
