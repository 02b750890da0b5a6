"""Finds rounding and repeated values in a column. The likelihood is unbounded at such values, so
training adds uniform noise to them."""

from typing import NamedTuple

import numpy as np

from otflow_ext._utils.arrays import Matrix

_MIN_GRID_FRACTION = 0.9  # of the rows, which must lie on a grid
_FEW_LEVELS = 10
_MIN_DOMINANT_FRACTION = 0.5  # of the rows, which a dominant value must have
_MIN_RELATIVE_STEP = 1e-9  # of the central range; a finer grid is that of floating point itself
_FLOAT_ERROR = 1e-4  # of the step
_POINT_MASS_WIDTH = 1 / 200  # of the central range
_MIN_END_LEVEL_COUNT = 10  # rows at the first or last level, for it to limit samples


class Quantization(NamedTuple):
    """The grid and the noise of one column."""

    widths: Matrix  # of each row's noise
    step: float  # of the grid, or 0 without one
    origin: float
    point_masses: list[float]  # values with far more rows than their neighbours
    minimum: float  # the first and last level, or ±∞ if few rows have it
    maximum: float


def compute_central_range(column: Matrix) -> float:
    """Returns the range of the central 90% of `column`; if that is 0, the whole range, or 1."""
    low, high = np.quantile(column, [0.05, 0.95])
    return float(high - low) or float(np.ptp(column)) or 1.0


def detect_quantization(
    column: Matrix,
    version_1_grid: tuple[float, float] | None = None,
    histogram: tuple[Matrix, np.ndarray] | None = None,
) -> Quantization:
    """Finds the grid and the point masses of `column`, and the noise width of each row.

    `version_1_grid` is the (step, origin) in a checkpoint of format version 1. With it, the result
    is the noise that the checkpoint was trained with, which treats no value as dominant.
    `histogram` has the distinct values and their counts, if those are known or are not the
    numbers of rows.
    """
    values, counts = histogram or np.unique(column, return_counts=True)
    scale = compute_central_range(column)
    step, origin = version_1_grid or _find_grid(values, counts, scale)
    if step:
        widths = np.full(len(values), step)
    else:
        gaps = np.pad(np.diff(values), 1, constant_values=scale)
        widths = np.minimum(gaps[1:], gaps[:-1]).clip(max=scale) * (counts > 1)
    padded_counts = np.pad(counts, 1)
    neighbor_counts = np.maximum(padded_counts[2:], padded_counts[:-2])
    is_point_mass = counts >= np.maximum(5 * neighbor_counts, counts.sum() / 200)
    is_dominant = (counts >= _MIN_DOMINANT_FRACTION * counts.sum()) & (version_1_grid is None)
    # Samples round back to a dominant level only if its noise is one step wide. Without a grid,
    # a dominant value is a point mass whatever its distance to the next value.
    is_point_mass &= np.where(is_dominant, not step, widths < _POINT_MASS_WIDTH * scale)
    widths[is_point_mass] = _POINT_MASS_WIDTH * scale
    minimum = values[0] if step and counts[0] >= _MIN_END_LEVEL_COUNT else -np.inf
    maximum = values[-1] if step and counts[-1] >= _MIN_END_LEVEL_COUNT else np.inf
    if np.ptp(widths):
        widths = widths[np.unique(column, return_inverse=True)[1]]
    else:
        widths = np.broadcast_to(widths[0], column.shape)
    return Quantization(widths, step, origin, values[is_point_mass].tolist(), minimum, maximum)


def _find_grid(values: Matrix, counts: np.ndarray, scale: float) -> tuple[float, float]:
    """Returns (step, origin), or zeros if the sorted distinct `values` lie on no grid.

    `counts` has the row count of each value, and `scale` is the column's central range.
    """
    row_count = counts.sum()
    # Any grid through a few dominant values covers most rows, so the other values must confirm it.
    capped_counts = counts.clip(max=np.sort(counts)[-(_FEW_LEVELS + 1) :][0])
    candidates = []
    if len(values) <= 0.95 * row_count:
        order = np.argsort(-counts, kind="stable")
        for weights in (counts, capped_counts):
            candidates += _propose_grids(values[order], weights[order])
    digit_count = next((n for n in range(5) if (values == values.round(n)).all()), None)
    # With a dominant value, the others can be too sparse for any gap to equal the step.
    if digit_count == 0 or (digit_count and counts.max() >= _MIN_DOMINANT_FRACTION * row_count):
        candidates.append((10.0**-digit_count, 0.0))
    # Floating-point error gives a level a few repeated variants, and none that is a short decimal.
    has_float_error = digit_count is None and (counts == 1).sum() <= _FEW_LEVELS
    # Where there are few levels, rounding samples to the grid must keep every one.
    has_few_values = len(values) <= _FEW_LEVELS
    min_fraction, tolerance = (1, _FLOAT_ERROR) if has_few_values else (_MIN_GRID_FRACTION, 0.01)
    # A step far above the central range would put the whole column on one level. `scale`
    # interpolates between levels, so it can be much smaller than the true step.
    tail_count = row_count // 20
    ranks = [tail_count, min(row_count - tail_count + 1, row_count)]
    low, high = values[np.searchsorted(counts.cumsum(), ranks)]
    max_step = 1.5 * max(scale, high - low)
    for step, origin in candidates:
        if _MIN_RELATIVE_STEP * scale < step <= max_step:
            levels = (values - origin) / step
            errors = np.abs(levels - levels.round())
            is_on_grid = errors < tolerance
            if len(np.unique(levels[is_on_grid].round())) <= _FEW_LEVELS:
                # A coarse step covers any tight clusters, such as readings and the marker -999.
                is_variant = has_float_error & (errors < _FLOAT_ERROR)
                is_on_grid &= is_variant | _is_mode_of_level(levels.round(), counts)
            if all(w[is_on_grid].sum() >= min_fraction * w.sum() for w in (counts, capped_counts)):
                return step, origin
    return 0.0, 0.0


def _is_mode_of_level(levels: Matrix, counts: np.ndarray) -> np.ndarray:
    """Whether each value has the largest of `counts` among those with its entry of `levels`."""
    order = np.argsort(-counts, kind="stable")
    _, first_ranks = np.unique(levels[order], return_index=True)
    return np.isin(np.arange(len(levels)), order[first_ranks])


def _propose_grids(values: Matrix, weights: np.ndarray) -> list[tuple[float, float]]:
    """Returns (step, origin) pairs from the gaps of `values`, sorted by descending `weights`."""
    # A few rows with more digits than the rest must not set the step.
    common_weight = _MIN_GRID_FRACTION * weights.sum()
    common_count = max(2, int(np.searchsorted(weights.cumsum(), common_weight)) + 1)
    gaps = np.diff(np.sort(values[:common_count]))
    grids = []
    for gap in (np.quantile(gaps, 0.5, method="lower"), gaps.min()):
        mean_gap = gaps[np.abs(gaps - gap) < 0.1 * gap].mean()
        grids += [(float(f"{mean_gap:.2g}"), 0.0), (float(f"{mean_gap:.12g}"), float(values[0]))]
    return grids
