"""Maps the values of one column to positions on a plot's axis. Missing values come last."""

from typing import NamedTuple

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import MaxNLocator

from otflow_ext._tabular.table_schema import UNSEEN_CODE, ColumnSpec
from otflow_ext._utils.arrays import Matrix
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import truncate_text

MISSING_LABEL = "(blank)"
_BIN_COUNT, _MAX_LEVEL_COUNT, _MAX_TICK_LENGTH = 40, 10, 14
_MAX_MAGNITUDE = 1e306  # On a longer axis, matplotlib's tick positions overflow float64.
_MISSING_SLOT_FRACTION = 0.15  # of the length of a numeric axis


class CategoryAxis(NamedTuple):
    """Has a slot of width 1 for each of `levels`, then for all other values, then for NaN."""

    levels: Matrix
    tick_labels: list[str]

    def locate_values(self, values: Matrix) -> Matrix:
        """Returns the index of each value's slot."""
        is_level = values[:, None] == self.levels
        slots = np.where(is_level.any(1), is_level @ np.arange(len(self.levels)), len(self.levels))
        return np.where(np.isnan(values), len(self.tick_labels) - 1, slots)

    def spread_values(self, values: Matrix, offsets: Matrix) -> Matrix:
        """Returns scatter positions. `offsets`, within ±0.5, are fractions of a slot."""
        return self.locate_values(values) + offsets

    def format_axis(self, axis: Axis) -> None:
        is_horizontal = axis is axis.axes.xaxis
        axis.set_ticks(range(len(self.tick_labels)), self.tick_labels, fontsize=7)
        axis.set_tick_params(labelrotation=90 if is_horizontal else 0)
        _set_limits(axis, -0.5, len(self.tick_labels) - 0.5)


class NumericAxis(NamedTuple):
    """Spans the histogram bins `edges`, followed by a slot for NaN if `missing_width` is not 0."""

    edges: Matrix
    missing_width: float

    @property
    def missing_center(self) -> float:
        return self.edges[-1] + self.missing_width / 2

    def spread_values(self, values: Matrix, offsets: Matrix) -> Matrix:
        """As in `CategoryAxis`. A value beyond `edges` is drawn at the nearest end."""
        missing_positions = self.missing_center + offsets * self.missing_width
        return np.where(np.isnan(values), missing_positions, values.clip(*self.edges[[0, -1]]))

    def format_axis(self, axis: Axis) -> None:
        is_horizontal, (low, high) = axis is axis.axes.xaxis, self.edges[[0, -1]]
        locator = MaxNLocator(3 if is_horizontal else 4)
        axis.set_major_locator(locator)
        if self.missing_width:
            ticks = np.asarray(locator.tick_values(low, high))
            axis.set_ticks(ticks[(ticks >= low) & (ticks <= high - self.missing_width)])
            axis.set_ticks([self.missing_center], [MISSING_LABEL], minor=True, fontsize=7)
            axis.set_tick_params("minor", labelrotation=90 if is_horizontal else 0)
            draw_line = axis.axes.axvline if is_horizontal else axis.axes.axhline
            draw_line(high, color="0.6", linewidth=0.6, linestyle=":")
        _set_limits(axis, low, high + self.missing_width)


type ColumnAxis = CategoryAxis | NumericAxis


def make_column_axis(spec: ColumnSpec, is_discrete: bool, values: Matrix) -> ColumnAxis:
    """Returns the axis for a column's `values`. Numbers with many levels get a numeric axis."""
    present, has_missing = values[~np.isnan(values)], bool(np.isnan(values).any())
    levels, counts = np.unique(present, return_counts=True)
    if spec.labels is None and len(levels) > (_MAX_LEVEL_COUNT if is_discrete else 0):
        edges = _compute_bin_edges(spec.name, present)
        return NumericAxis(edges, has_missing * _MISSING_SLOT_FRACTION * (edges[-1] - edges[0]))
    shown = levels[np.argsort(-counts, kind="stable")[:_MAX_LEVEL_COUNT]]
    shown = np.sort(shown) if spec.labels is None or spec.is_ordered else shown
    labels = [truncate_text(_format_level(spec, level), _MAX_TICK_LENGTH) for level in shown]
    labels += [f"({len(levels) - len(shown)} more)"] * (len(shown) < len(levels))
    return CategoryAxis(shown, labels + [MISSING_LABEL] * has_missing)


def _format_level(spec: ColumnSpec, level: float) -> str:
    if spec.labels is not None:
        return "(unseen)" if level == UNSEEN_CODE else " ".join(spec.labels[int(level)].split())
    is_boolean = spec.dtype.startswith("bool") or spec.dtype == "object"
    return str(bool(level)) if is_boolean and level in (0, 1) else f"{level:.12g}"


def _set_limits(axis: Axis, low: float, high: float) -> None:
    (axis.axes.set_xlim if axis is axis.axes.xaxis else axis.axes.set_ylim)(low, high)


def _compute_bin_edges(name: str, values: Matrix) -> Matrix:
    """Returns edges over the central 99.6% of `values`, aligned with their quantization step."""
    low, high = np.quantile(values, [0.002, 0.998], method="nearest")
    if max(-low, high) > _MAX_MAGNITUDE:
        raise InputValueError(f"cannot plot column {name!r}: its values exceed ±{_MAX_MAGNITUDE:g}")
    levels = np.unique(values[(values >= low) & (values <= high)])
    step = np.median(np.diff(levels)) if len(levels) > 1 else max(abs(low), 1) / 10
    step = max(step, (high - low) * 1e-15)  # The number of steps in a bin must be finite.
    width = step * max(1, round((high - low) / _BIN_COUNT / step))
    return low - step / 2 + width * np.arange((high - low + step / 2) // width + 2)
