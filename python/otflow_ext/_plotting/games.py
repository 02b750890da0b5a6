"""Plots a game's solution beside the grid solver's, in the plane of the first two coordinates."""

import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from torch import Tensor

from otflow_ext._utils.seeding import seed_global_generators
from otflow_ext.mfg import GridSolution, Solution

_TIME_COUNT, _AGENT_COUNT, _IMAGE_SIDE = 5, 120, 130
# Φ is determined only where ρ is positive. This is a fraction of a slice's maximum density.
_MIN_RELATIVE_DENSITY = 0.01


@torch.no_grad()
def plot_solution(solution: Solution, grid: GridSolution) -> Figure:
    """Plot ρ, Φ and agents' paths. Coordinates of `solution` beyond the second are set to zero."""
    window = _find_window(grid)
    points = grid.points[window]
    x = torch.nn.functional.pad(points.float(), (0, solution.features - 2))
    indices = torch.linspace(0, len(grid.times) - 1, _TIME_COUNT).round().long()
    times = grid.times[indices].tolist()
    columns = [
        _compute_images(solution, x, t, grid.density[index][window], grid.value[index][window])
        for t, index in zip(times, indices, strict=True)
    ]
    rows = {label: torch.stack([column[label] for column in columns]) for label in columns[0]}

    max_density = float(rows["density, grid"].max())
    max_value, max_error = (
        float(rows[label].abs().nanquantile(0.995)) for label in ("value, grid", "difference")
    )
    styles = 2 * [{"cmap": "magma", "vmin": 0, "vmax": max_density, "interpolation": "bilinear"}]
    styles += 2 * [{"cmap": "viridis", "vmin": -max_value, "vmax": max_value}]
    styles.append({"cmap": "coolwarm", "vmin": -max_error, "vmax": max_error})
    extent = torch.stack([points[0, 0], points[-1, -1]], 1).flatten().tolist()

    figure = Figure(figsize=(15, 10), layout="constrained")
    left, right = figure.subfigures(1, 2, width_ratios=(2.3, 1)).flat  # type: ignore[union-attr]
    axes_grid = left.subplots(len(rows), _TIME_COUNT, subplot_kw={"xticks": [], "yticks": []})
    for axes_row, (label, images), style in zip(axes_grid, rows.items(), styles, strict=True):
        for axes, image in zip(axes_row, images, strict=True):
            artist = axes.imshow(image.T.numpy(), origin="lower", extent=extent, **style)
        axes_row[0].set_ylabel(label)
        left.colorbar(artist, ax=axes_row, aspect=10)
    for axes, t in zip(axes_grid[0], times, strict=True):
        axes.set_title(f"t = {t:g}")

    axes = right.subplots()
    _plot_paths(axes, solution)
    title = f"agents, diffusion {solution.diffusion:g}" if solution.diffusion else "characteristics"
    axes.set_title(
        f"{title}\nnetwork, d = {solution.features}: {solution.objective:.3f} ± "
        f"{solution.standard_error:.3f}\ngrid, d = 2: {grid.objective:.3f}"
    )
    return figure


def _find_window(grid: GridSolution) -> tuple[slice, slice]:
    """Return the index range of the cells with density, strided to at most `_IMAGE_SIDE` cells."""
    thresholds = _MIN_RELATIVE_DENSITY / 10 * grid.density.amax((1, 2), keepdim=True)
    low, high = (grid.density > thresholds).any(0).nonzero().aminmax(dim=0)
    stride = int((high - low).max()) // _IMAGE_SIDE + 1
    return slice(low[0], high[0] + 1, stride), slice(low[1], high[1] + 1, stride)


def _compute_images(
    solution: Solution, x: Tensor, t: float, density: Tensor, value: Tensor
) -> dict[str, Tensor]:
    """Return the images at time `t` by label, given the grid solver's `density` and `value`."""
    log_density = solution.log_density(x, t).nan_to_num(-torch.inf)
    difference = solution.value(x, t) - value
    difference -= (difference * density).sum() / density.sum()
    mask = torch.where(density > _MIN_RELATIVE_DENSITY * density.max(), 0.0, torch.nan)
    return {
        "density, network": log_density.flatten().softmax(0).reshape_as(density) * density.sum(),
        "density, grid": density,
        "value, network": value + difference + mask,
        "value, grid": value + mask,
        "difference": difference + mask,
    }


def _plot_paths(axes: Axes, solution: Solution) -> None:
    assert solution.initial is not None
    with seed_global_generators(0):
        x = solution.initial.sample((_AGENT_COUNT,))
        if solution.diffusion:
            positions = solution.sample_paths(x, torch.linspace(0, 1, 65))
        else:
            positions = solution.trajectories(x, torch.linspace(0, 1, 21)).positions
    paths = positions[..., :2].numpy()
    axes.plot(*paths.transpose(2, 1, 0), color="0.6", linewidth=0.6, zorder=0)
    axes.scatter(paths[:, 0, 0], paths[:, 0, 1], s=8, label="t = 0")
    axes.scatter(paths[:, -1, 0], paths[:, -1, 1], s=8, label="t = 1")
    axes.set(aspect="equal")
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.04), ncols=2)
