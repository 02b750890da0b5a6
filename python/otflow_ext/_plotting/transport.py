"""Plots sample sets, the paths between them, and the mapped source over the last set."""

import itertools
from collections.abc import Callable, Sequence

import matplotlib
import numpy as np
from matplotlib.figure import Figure

from otflow_ext._transport.transport import Transport
from otflow_ext._utils.arrays import Matrix

_POINT_COUNT, _PATH_COUNT = 2000, 80
_MAX_LEGEND_SETS = 8
_POINT_STYLE = {"s": 5, "alpha": 0.6, "linewidths": 0}

type Projection = Callable[[Matrix, float], Matrix]  # from rows and their time to the plane


@matplotlib.rc_context({"text.parse_math": False, "text.usetex": False})
def plot_transport(transport: Transport, sets: Sequence[tuple[Matrix, Matrix]]) -> Figure:
    """`sets` has the rows and the weights of each set, in the order of `transport.times`."""
    generator, times = np.random.default_rng(0), transport.times
    samples = [rows[generator.choice(len(rows), _POINT_COUNT, p=w / w.sum())] for rows, w in sets]
    project, labels = _choose_projection(np.concatenate(samples), transport, generator)
    positions = [samples[0]]
    for start, end in itertools.pairwise(times):
        positions.append(transport.push_forward(positions[-1], end, start=start).numpy())
    paths = np.stack(
        [project(rows[:_PATH_COUNT], t) for rows, t in zip(positions, times, strict=True)]
    )

    figure = Figure(figsize=(12, 5.5), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True, sharey=True)
    colors = matplotlib.colormaps["viridis"](np.linspace(0.05, 0.8, len(times)))
    stride = -(-len(times) // _MAX_LEGEND_SETS)
    for index, (rows, t) in enumerate(zip(samples, times, strict=True)):
        label = None if index % stride else f"t = {t:.15g}"
        left.scatter(*project(rows, t).T, color=colors[index], label=label, **_POINT_STYLE)
    left.plot(paths[..., 0], paths[..., 1], color="0.15", linewidth=0.5, alpha=0.7)
    left.set(
        title=f"squared distance {transport.squared_distance:.4g} ± {transport.standard_error:.2g}",
        xlabel=labels[0],
        ylabel=labels[1],
    )
    for rows, color, label in (
        (samples[-1], colors[-1], f"t = {times[-1]:.15g}"),
        (positions[-1], "tab:red", f"mapped from t = {times[0]:.15g}"),
    ):
        right.scatter(*project(rows, times[-1]).T, color=color, label=label, **_POINT_STYLE)
    right.set(title=f"held-out mismatch {transport.mismatch:.3f}", xlabel=labels[0])
    for axes in (left, right):
        axes.legend(loc="upper right", markerscale=3)
    return figure


def _choose_projection(
    rows: Matrix, transport: Transport, generator: np.random.Generator
) -> tuple[Projection, Sequence[str]]:
    """Returns the projection, and the labels of its two axes."""
    if len(columns := transport.columns) == 1:
        jitter = 0.05 * np.diff(transport.times).min()
        return lambda x, t: np.column_stack([x, generator.normal(t, jitter, len(x))]), [
            *columns,
            "time",
        ]
    if len(columns) == 2:
        return lambda x, _: x, columns
    mean, basis = rows.mean(0), np.linalg.eigh(np.cov(rows.T)).eigenvectors[:, :-3:-1]
    return lambda x, _: (x - mean) @ basis, ["principal component 1", "principal component 2"]
