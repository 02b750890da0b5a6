"""Finds the discrete structure of a table: one-hot groups, few-level columns and point masses."""

import itertools
import math

import numpy as np

from otflow_ext._tabular.discrete.fields import Field
from otflow_ext._tabular.preprocessing.labels import MAX_CATEGORY_COUNT
from otflow_ext._tabular.preprocessing.quantization import Quantization, detect_quantization
from otflow_ext._tabular.preprocessing.weights import Histogram, RowWeights, compute_histogram
from otflow_ext._utils.arrays import Matrix
from otflow_ext._utils.errors import InputValueError

_MAX_LEVEL_COUNT = 20  # of a numeric column that is a category without being declared one
_MIN_ROWS_PER_LEVEL = 5
_SCREENING_ROW_COUNT = 200
_MIN_EXPECTED_OVERLAP = 5  # rows, for two columns that never overlap to be one group from afar
_MIN_MASS_COUNT, _MAX_MASS_COUNT = 10, 32  # rows at a point mass; point masses in a column
_MIN_END_FRACTION, _MIN_INTERIOR_FRACTION = 0.005, 0.02  # of the rows, at a point mass
_MIN_MASS_RATIO, _NEIGHBOR_COUNT = 5, 3  # to the median count of the nearest values on each side
_DOMINANT_MASS_FRACTION = 0.25
_MIN_EXACT_BLANK_COUNT, _MIN_EXACT_BLANK_FRACTION = 100, 0.05  # Either suffices.
# For k masked and d continuous columns: k d in any row, and k² d in all but the last rows.
MAX_MASK_SIZE, _MAX_MASK_COST, _TYPICAL_ROW_QUANTILE = 1 << 16, 1 << 16, 0.99
_MIN_SIGN_COUNT = 200  # values, for the absence of negative ones to limit samples


def find_category_field(
    x: Matrix, index: int, name: str, column_type: str | None, weights: RowWeights | None = None
) -> Field | None:
    """Returns the field of column `index` if that is a category, as declared or by its values."""
    if column_type == "continuous":
        if np.nanmin(x[:, index]) < np.nanmax(x[:, index]):
            return None
        column_type = None  # One value has no density.
    if (
        column_type is None
        and len(_list_values(x[:_SCREENING_ROW_COUNT, index])) > _MAX_LEVEL_COUNT
    ):
        return None
    values, _, counts = compute_histogram(x[:, index], weights)
    if len(values) > MAX_CATEGORY_COUNT and column_type == "category":
        raise InputValueError(
            f"column {name!r} needs at most {MAX_CATEGORY_COUNT} values to be a category; "
            f"got {len(values)}"
        )
    is_integer = bool((values == values.round()).all())
    is_dense = is_integer and np.ptp(values) < _MAX_LEVEL_COUNT
    if column_type is None and len(values) > 1:
        if len(values) > min(_MAX_LEVEL_COUNT, max(2, counts.sum() / _MIN_ROWS_PER_LEVEL)):
            return None
        # Values that occur once suggest that there are others, unless they fill a short range.
        if not is_dense and (counts == 1).mean() > (0.25 if is_integer else 0):
            return None
        column = drop_blanks(x[:, index])
        if not is_integer and detect_quantization(column, None, (values, counts)).step:
            return None  # Rounding to the grid already gives samples its levels.
    kind = "integer" if is_dense and column_type is None else "category"
    return Field(kind, [index], values.tolist(), has_rest=False)


def group_one_hot_fields(x: Matrix, fields: list[Field]) -> list[Field]:
    """Returns `fields` with each set of mutually exclusive 0/1 columns merged into one field."""
    binary = [field.columns[0] for field in fields if field.values == [0, 1]]
    is_one = (x[:, binary] == 1).astype(np.float32)
    overlaps = is_one.T @ is_one
    remaining, groups = [*range(len(binary))], []
    while remaining:
        members = [remaining.pop(0)]
        for other in remaining:
            if len(members) < MAX_CATEGORY_COUNT and not overlaps[other, members].any():
                expected = overlaps[other, other] * overlaps[members, members].sum() / len(x)
                if binary[other] == binary[members[-1]] + 1 or expected >= _MIN_EXPECTED_OVERLAP:
                    members.append(other)
        remaining = [other for other in remaining if other not in members]
        if len(columns := [binary[member] for member in members]) > 1:
            has_rest = bool((x[:, columns] == 0).all(1).any())
            # Rare independent flags can be exclusive by chance.
            counts = overlaps[members, members]
            expected = (counts.sum() ** 2 - counts @ counts) / (2 * len(x))
            if has_rest and expected < _MIN_EXPECTED_OVERLAP:
                continue
            groups.append(Field("one_hot", columns, [1.0] * len(columns), has_rest))
    grouped = {column for group in groups for column in group.columns}
    return groups + [field for field in fields if field.columns[0] not in grouped]


def find_point_masses(histogram: Histogram, grid: Quantization) -> list[float]:
    """Returns the values of `histogram` with far more weight than their neighbors."""
    values, counts, observation_counts = histogram
    # A few values with more digits must not make each level of a grid look like a point mass.
    levels = (values - grid.origin) / grid.step if grid.step else np.zeros(len(values))
    neighbors = np.flatnonzero(np.abs(levels - levels.round()) < 0.01)
    masses: list[float] = []
    row_count = counts.sum()  # outside `masses`
    indices = np.flatnonzero(observation_counts >= _MIN_MASS_COUNT)
    for index in indices[np.argsort(-counts[indices], kind="stable")]:
        # The continuous part needs two values for a scale.
        is_full = len(masses) >= min(_MAX_MASS_COUNT, len(values) - 2)
        if is_full or counts[index] < _MIN_END_FRACTION * row_count:
            break
        if 0 < index < len(values) - 1 and counts[index] < _MIN_INTERIOR_FRACTION * row_count:
            continue
        before, after = neighbors[neighbors < index], neighbors[neighbors > index]
        nearest = [*counts[before[-_NEIGHBOR_COUNT:]], *counts[after[:_NEIGHBOR_COUNT]]]
        ratio = 2 if counts[index] >= _DOMINANT_MASS_FRACTION * counts.sum() else _MIN_MASS_RATIO
        if counts[index] >= ratio * np.median(nearest or [1]):
            masses.append(float(values[index]))
            row_count -= counts[index]
    return sorted(masses)


def add_blanks(field: Field, x: Matrix) -> Field:
    """Returns `field` with a record of its blanks in `x`."""
    cells = x[:, field.columns]
    is_blank = np.isnan(cells).any(1)
    if field.kind == "one_hot":
        is_blank &= ~(cells == 1).any(1)
    count = int(is_blank.sum())
    min_exact_count = min(_MIN_EXACT_BLANK_COUNT, _MIN_EXACT_BLANK_FRACTION * len(x))
    return field._replace(has_blanks=count > 0, has_exact_blanks=count >= min_exact_count)


def find_sparse_outliers(x: Matrix) -> np.ndarray:
    """Returns a mask of the rows with too many blanks for `MAX_MASK_SIZE`, if there are few."""
    if x.shape[1] ** 2 <= MAX_MASK_SIZE:
        return np.zeros(len(x), bool)
    is_sparse = np.isnan(x).sum(1) * x.shape[1] > MAX_MASK_SIZE
    return is_sparse & (is_sparse.mean() <= 1 - _TYPICAL_ROW_QUANTILE)


def isolate_sparse_fields(x: Matrix, fields: list[Field]) -> list[Field]:
    """Isolates continuous fields, the sparsest first, until masked whitening is affordable."""
    continuous = [field for field in fields if field.kind == "continuous"]
    maskable = [field for field in continuous if field.values or field.has_blanks]
    if len(maskable) ** 2 * len(continuous) <= _MAX_MASK_COST:
        return fields
    cells = [(x[:, field.columns[0]], field.values) for field in maskable]
    is_masked = np.stack([np.isnan(c) | np.isin(c, masses) for c, masses in cells], 1)
    is_isolated = np.zeros(len(maskable), bool)
    # A column with blanks needs its correlations for imputation, so only memory isolates it.
    stages = [
        (is_masked.mean(0) > 0.5, _MAX_MASK_COST),
        (np.array([bool(field.values) for field in maskable]), _MAX_MASK_COST),
        (np.ones(len(maskable), bool), math.inf),
    ]
    for is_in_stage, max_cost in stages:
        counts = is_masked[:, ~is_isolated].sum(1)
        cost = np.quantile(counts, _TYPICAL_ROW_QUANTILE) ** 2 * len(continuous)
        if cost > max_cost or counts.max() * len(continuous) > MAX_MASK_SIZE:
            is_isolated |= is_in_stage
    isolated = {field.columns[0] for field in itertools.compress(maskable, is_isolated)}
    return [field._replace(is_isolated=field.columns[0] in isolated) for field in fields]


def find_sample_limits(
    column: Matrix, masses: list[float], grid: Quantization | None
) -> tuple[float, float]:
    """Returns the range for the continuous samples of `column`, which has no blanks.

    It ends at a point mass that is the column's minimum or maximum, and at 0 for a long column
    without negative values. On a grid it ends just inside the edge of the last allowed level.
    """
    minimum, maximum = column.min(), column.max()
    low = minimum if minimum in masses else -math.inf
    high = maximum if maximum in masses else math.inf
    # A negative point mass, such as -999, is a marker and not a value.
    if len(column) >= _MIN_SIGN_COUNT and np.isin(column[column < 0], masses).all():
        low = max(low, 0.0)
    if grid is None or not grid.step:
        return float(low), float(high)

    def find_edge(limit: float, sign: int) -> float:
        position = sign * (limit - grid.origin) / grid.step
        level = np.ceil(position + (1e-6 if limit in masses else -1e-6))
        return float(grid.origin + sign * (level - 0.499) * grid.step)

    return find_edge(low, 1), find_edge(high, -1)


def drop_blanks(column: Matrix) -> Matrix:
    return column[~np.isnan(column)]


def _list_values(column: Matrix) -> Matrix:
    return np.unique(drop_blanks(column))
