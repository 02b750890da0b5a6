"""Plots a table against a model's samples, and the model's training curve."""

from typing import NamedTuple

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.patches import Patch

from otflow_ext._io.comparison import Comparison
from otflow_ext._io.table_model import TableModel
from otflow_ext._plotting.column_axes import CategoryAxis, ColumnAxis, make_column_axis
from otflow_ext._tabular.history import History
from otflow_ext._utils.arrays import Matrix
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names, truncate_text
from otflow_ext._variational.flow import VariationalFlow

_OUT_OF_RANGE = "samples outside the data's range"
_COLORS = {"data": "tab:blue", "samples": "tab:orange", _OUT_OF_RANGE: "crimson"}
_MAX_SCATTER_POINTS, _MAX_LABEL_LENGTH = 1500, 24
_DEFAULT_COLUMN_COUNT, _DEFAULT_DISCRETE_COUNT, _MAX_COLUMN_COUNT = 6, 2, 12
_CURVE_WIDTH, _CURVE_HEIGHT = 4.5, 4  # inches
_SLOT_FILL = 0.8  # the fraction of a category's slot that its bars or points cover
_PANEL_POINTS = 90  # about the side of a panel


class _PlottedColumn(NamedTuple):
    name: str
    axis: ColumnAxis
    values: dict[str, Matrix]  # of "data", if there is a table, and of "samples"
    is_out_of_range: np.ndarray  # for each sample


def choose_columns(model: TableModel, names: list[str]) -> list[str]:
    """Checks `names`. By default returns the first columns, among them the first categories."""
    if unknown := [name for name in names if name not in model.names]:
        raise InputValueError(
            f"the model has no column {format_names(unknown)}; it has {format_names(model.names)}"
        )
    if len(names) > _MAX_COLUMN_COUNT:
        raise InputValueError(f"a plot takes at most {_MAX_COLUMN_COUNT} columns; got {len(names)}")
    discrete = [*dict.fromkeys([*model.labels, *model.discrete_columns])][:_DEFAULT_DISCRETE_COUNT]
    chosen = [*dict.fromkeys(discrete + model.names)][:_DEFAULT_COLUMN_COUNT]
    return names or [name for name in model.names if name in chosen]


# Math parsing is off, so that dollar signs in names and labels are shown as text.
@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False, "font.size": 9})
def plot_model(model: TableModel, comparison: Comparison, names: list[str]) -> Figure:
    """Plots the columns `names` of `comparison`, and the training curve of `model`."""
    columns = [_prepare_column(model, comparison, name) for name in names]
    history: History | None = getattr(model.flow, "history", None)
    grid_size = max(4.5, 1.9 * len(names))
    widths = [grid_size] if history is None else [grid_size, _CURVE_WIDTH]
    figure = Figure(figsize=(sum(widths), grid_size), layout="constrained")
    layout = figure.add_gridspec(1, len(widths), width_ratios=widths)
    _plot_pairs(figure.add_subfigure(layout[0]), columns)
    if history is not None:
        right = figure.add_subfigure(layout[1])
        grid = right.add_gridspec(2, 1, height_ratios=(_CURVE_HEIGHT, grid_size - _CURVE_HEIGHT))
        plot_curve = _plot_elbo if isinstance(model.flow, VariationalFlow) else _plot_training_curve
        plot_curve(right.add_subplot(grid[0]), history)
    return figure


def _prepare_column(model: TableModel, comparison: Comparison, name: str) -> _PlottedColumn:
    index = model.names.index(name)
    tables = {"data": comparison.data, "samples": comparison.samples}
    values = {label: rows[:, index] for label, rows in tables.items() if rows is not None}
    is_discrete = name in model.discrete_columns
    axis = make_column_axis(model.specs[index], is_discrete, np.concatenate([*values.values()]))
    if comparison.is_out_of_range is None:
        return _PlottedColumn(name, axis, values, np.zeros(len(comparison.samples), bool))
    return _PlottedColumn(name, axis, values, comparison.is_out_of_range[:, index])


def _plot_pairs(figure: SubFigure, columns: list[_PlottedColumn]) -> None:
    grid = figure.subplots(len(columns), len(columns), squeeze=False)
    for (row, column), axes in np.ndenumerate(grid):
        if column > row:
            axes.set_axis_off()
            continue
        x, y = columns[column], columns[row]
        if row == column:
            _plot_marginal(axes, x)
            axes.set_yticks([])
        else:
            are_categories = isinstance(x.axis, CategoryAxis) and isinstance(y.axis, CategoryAxis)
            (_plot_contingency if are_categories else _plot_scatter)(axes, x, y)
            y.axis.format_axis(axes.yaxis)
            axes.set_ylabel(truncate_text(y.name, _MAX_LABEL_LENGTH))
        x.axis.format_axis(axes.xaxis)
        axes.set_xlabel(truncate_text(x.name, _MAX_LABEL_LENGTH))
        axes.label_outer()
    labels = [*columns[0].values] + [_OUT_OF_RANGE] * any(c.is_out_of_range.any() for c in columns)
    handles = [Patch(color=_COLORS[label], label=label) for label in labels]
    figure.legend(handles=handles, loc="outside upper right", ncols=len(handles))


def _plot_marginal(axes: Axes, column: _PlottedColumn) -> None:
    """Plots the fraction of the rows in each category or bin, and that of the missing values."""
    axis, width = column.axis, _SLOT_FILL / len(column.values)
    for index, (label, values) in enumerate(column.values.items()):
        offset, color = (index + 0.5) * width - _SLOT_FILL / 2, _COLORS[label]
        if isinstance(axis, CategoryAxis):
            slots, counts = np.unique(axis.locate_values(values), return_counts=True)
            axes.bar(slots + offset, counts / len(values), width, color=color)
            continue
        counts, _ = np.histogram(values[~np.isnan(values)], axis.edges)
        axes.stairs(counts / len(values), axis.edges, color=color)
        if axis.missing_width:
            center = axis.missing_center + offset * axis.missing_width
            axes.bar(center, np.isnan(values).mean(), width * axis.missing_width, color=color)
    if column.is_out_of_range.any():
        color, outliers = _COLORS[_OUT_OF_RANGE], column.values["samples"][column.is_out_of_range]
        positions = axis.spread_values(outliers, np.zeros(len(outliers)))
        axes.plot(positions, np.zeros(len(outliers)), "|", color=color, ms=7, clip_on=False)
        title = f"{column.is_out_of_range.mean():.2%} out of range"
        axes.set_title(title, color=color, fontsize=8, pad=2)


def _plot_scatter(axes: Axes, x: _PlottedColumn, y: _PlottedColumn) -> None:
    """In the slot of a category or of the missing values, each table has its own strip."""
    generator, width = np.random.default_rng(0), _SLOT_FILL / len(x.values)
    for index, label in enumerate(x.values):
        offsets = (index + generator.random((2, len(x.values[label])))) * width - _SLOT_FILL / 2
        pairs = zip((x, y), offsets, strict=True)
        points = np.stack([c.axis.spread_values(c.values[label], offset) for c, offset in pairs])
        points = points[:, :_MAX_SCATTER_POINTS]
        color = _COLORS[label]
        axes.scatter(points[0], points[1], 3, color, alpha=0.35, linewidths=0, rasterized=True)
    # The samples come last, so `points` are theirs.
    outliers = points[:, (x.is_out_of_range | y.is_out_of_range)[:_MAX_SCATTER_POINTS]]
    axes.scatter(outliers[0], outliers[1], 6, _COLORS[_OUT_OF_RANGE], linewidths=0, clip_on=False)


def _plot_contingency(axes: Axes, x: _PlottedColumn, y: _PlottedColumn) -> None:
    """Draws a circle for each pair of categories, with an area in proportion to its fraction."""
    assert isinstance(x.axis, CategoryAxis) and isinstance(y.axis, CategoryAxis)
    tables = {}
    for label in x.values:
        slots = [x.axis.locate_values(x.values[label]), y.axis.locate_values(y.values[label])]
        tables[label] = np.unique(slots, axis=1, return_counts=True)
    diameter = _SLOT_FILL * _PANEL_POINTS / max(len(x.axis.tick_labels), len(y.axis.tick_labels), 2)
    scale = diameter**2 / max(counts.max() for _, counts in tables.values())
    for label, ((x_slots, y_slots), counts) in tables.items():
        # The samples are rings around the data's disks.
        face, edge = (_COLORS[label], "none") if label == "data" else ("none", _COLORS[label])
        axes.scatter(x_slots, y_slots, scale * counts, face, edgecolors=edge, alpha=0.8, lw=0.9)


def _plot_elbo(axes: Axes, history: History) -> None:
    iterations = [record.iteration for record in history.records]
    elbos = [-record.validation_nll for record in history.records]
    axes.plot(iterations, elbos, ".-", color="C2", label="validation samples")
    best = iterations[history.best], elbos[history.best]
    axes.plot(*best, "ko", mfc="none", ms=9, label="returned model")
    axes.set(xlabel="training iterations", ylabel="ELBO (nats)")
    axes.legend()


def _plot_training_curve(axes: Axes, history: History) -> None:
    records, best = history.records, history.records[history.best]
    iterations = [record.iteration for record in records]
    axes.plot(iterations, [r.training_nll for r in records], color="0.6", label="training batches")
    axes.plot(iterations, [r.validation_nll for r in records], ".-", color="C2", label="held out")
    axes.axhline(history.gaussian_nll, color="tab:red", linestyle="--", label="Gaussian, held out")
    axes.plot(best.iteration, best.validation_nll, "ko", mfc="none", ms=9, label="returned model")
    axes.set(xlabel="training iterations", ylabel="NLL (nats per row)")
    axes.legend()
