"""Velocities along the routes of a search, as targets for the network's flow."""

import torch
from torch import Tensor

from otflow_ext.mfg._problem import Problem
from otflow_ext.mfg._route_search import Routes, compute_saving_margin
from otflow_ext.mfg._value_network import ValueNetwork

_TIMES_PER_PATH, _REGRESSION_ROWS = 32, 1024
_PENALTY_STRIDE = 5  # coprime to `_TIMES_PER_PATH`, so that the penalty covers all times
# Fractions of the paths' root mean square speed. Paths to fixed endpoints keep the network's
# error in those endpoints, so they have the larger tolerance.
_ASSIGNED_TOLERANCE, _FIXED_ENDPOINT_TOLERANCE = 0.1, 0.2
_PENALTY_WEIGHT = 15.0  # a multiple of transport_weight · that speed


class RouteTargets:
    """Points on the paths of `routes`, at fixed random times, and the paths' velocities there."""

    def __init__(self, problem: Problem, routes: Routes) -> None:
        paths = routes.paths
        times = torch.stack([paths.sample_times(_TIMES_PER_PATH) for _ in paths.start])
        self.times, self.positions = times.flatten(), paths.compute_positions(times).flatten(0, 1)
        self.velocities = paths.compute_velocities(times).flatten(0, 1)
        self.speed = float(self.velocities.square().sum(1).mean().sqrt())
        fraction = _FIXED_ENDPOINT_TOLERANCE if routes.excess is None else _ASSIGNED_TOLERANCE
        variance = 2 * compute_saving_margin(problem) / problem.transport_weight
        self.tolerance = (variance + (fraction * self.speed) ** 2) ** 0.5

    def compute_regression_loss(self, network: ValueNetwork) -> Tensor:
        """Return the mean norm of the velocity's error on a random batch, in normalized units.

        A squared error would average the velocities of two routes where their paths are close.
        """
        errors = self._compute_errors(network, torch.randint(len(self.times), (_REGRESSION_ROWS,)))
        return errors.mean() / network.scale / network.duration

    def compute_penalty(self, network: ValueNetwork) -> Tensor:
        """Return a cost for errors above `tolerance`, which are those of agents on another route.

        The objective's gradient in the split between two routes comes from the few agents between
        them, and the HJB penalties favor a single route. Without this penalty the split drifts.
        """
        errors = self._compute_errors(network, slice(None, None, _PENALTY_STRIDE))
        excess = (errors - self.tolerance).clamp(min=0)
        return _PENALTY_WEIGHT * network.transport_weight * self.speed * excess.mean()

    def _compute_errors(self, network: ValueNetwork, index: Tensor | slice) -> Tensor:
        velocities = network.compute_flow_velocity(self.positions[index], self.times[index])
        return (velocities - self.velocities[index]).norm(dim=1)
