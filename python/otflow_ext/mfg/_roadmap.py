"""Shortest paths through random waypoints, which find routes with several turns."""

import itertools

import torch
from torch import Tensor

from otflow_ext.mfg._path_costs import PathCosts
from otflow_ext.mfg._sine_paths import MODE_COUNT, SinePaths

_INTERVAL_COUNT, _WAYPOINT_COUNT = 6, 64  # waypoints at each inner time
_NODES_PER_INTERVAL = 8
_SPREAD = 0.6  # the waypoints' standard deviation, divided by `PathCosts.radius` · √(t (1 − t))


def find_roadmap_paths(costs: PathCosts, starts: Tensor, endpoints: Tensor) -> SinePaths:
    """Return each row's cheapest piecewise linear path, through its own random waypoints."""
    rows = [_find_waypoints(costs, *ends) for ends in zip(starts, endpoints, strict=True)]
    positions = torch.nn.functional.interpolate(
        torch.stack(rows).mT, MODE_COUNT + 2, mode="linear", align_corners=True
    )
    return SinePaths.from_positions(positions.mT)


def _find_waypoints(costs: PathCosts, start: Tensor, endpoint: Tensor) -> Tensor:
    """Run Viterbi's algorithm. Return the path at `_INTERVAL_COUNT` + 1 equally spaced times."""
    times = torch.linspace(0, 1, _INTERVAL_COUNT + 1).to(start)[1:-1, None, None]
    noise = start.new_empty(len(times), _WAYPOINT_COUNT, len(start)).normal_()
    deviations = _SPREAD * costs.radius * (times * (1 - times)).sqrt() * noise
    layers = [start[None], *(start.lerp(endpoint, times) + deviations), endpoint[None]]
    fractions = (torch.arange(_NODES_PER_INTERVAL).to(start) + 0.5) / _NODES_PER_INTERVAL
    paths, path_costs = start[None, None], start.new_zeros(1)  # the best to each waypoint
    for index, (sources, targets) in enumerate(itertools.pairwise(layers)):
        chords = targets[:, None] - sources
        x = sources[:, None] + fractions[:, None] * chords[:, :, None]
        field = costs.evaluate_field(x.flatten(0, 1), (index + fractions) / _INTERVAL_COUNT)
        transport = costs.transport_weight / 2 * (_INTERVAL_COUNT * chords).square().sum(-1)
        edge_costs = (transport + field.mean(1).view_as(transport)) / _INTERVAL_COUNT
        path_costs, predecessors = (path_costs + edge_costs).min(1)
        paths = torch.cat([paths[predecessors], targets[:, None]], 1)
    return paths[0]
