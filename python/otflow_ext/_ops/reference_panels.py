"""The scheme of error control in plain torch, for steps and nodes that are already chosen.

It is differentiable, and is the specification of csrc/kernels/panel.h and of its adjoint.
"Error control" in docs/kernels.md has the equations.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops import reference, tableau
from otflow_ext._ops.types import AdaptiveSolution, AdaptiveStepOptions, Inputs
from otflow_ext._ops.weight_layout import NetworkWeights, unpack_weights


class Evaluation(NamedTuple):
    velocity: Tensor  # (rows, d)
    factors: Tensor  # (rows, layers · m): each c_i


class Field(NamedTuple):
    """The velocity field of some rows. Times are in ticks, and may be fractional."""

    network: NetworkWeights
    context: Tensor | None
    options: AdaptiveStepOptions

    def select_rows(self, index: Tensor) -> "Field":
        return self._replace(context=None if self.context is None else self.context[index])

    def get_mask(self, z: Tensor) -> Tensor | None:
        return reference.get_mask(self.context, z.shape[1], self.options.masked)

    def get_duration(self, ticks: Tensor) -> Tensor:
        return ticks * ((self.options.t1 - self.options.t0) / tableau.TICK_COUNT)

    def evaluate(self, z: Tensor, ticks: Tensor) -> Evaluation:
        terms = self._evaluate_network(z, ticks)
        return Evaluation(-terms.gradient[:, :-1], torch.cat(reference.compute_factors(terms), 1))

    def compute_squared_norms(self, z: Tensor, ticks: Tensor) -> Tensor:
        """Return each S_i, in the layout of `Evaluation.factors`."""
        slopes = self._evaluate_network(z, ticks).slopes
        norms = reference.compute_squared_norms(self.network, slopes, z.shape[1], self.get_mask(z))
        return torch.cat([norm.expand(len(z), -1) for norm in norms], 1)

    def _evaluate_network(self, z: Tensor, ticks: Tensor) -> reference.NetworkTerms:
        s = reference.concatenate_inputs(
            z, self.options.t0 + self.get_duration(ticks), self.context
        )
        return reference.evaluate_network(
            self.network, self.options.factored, s, z.shape[1], self.get_mask(z)
        )


class Step(NamedTuple):
    end: Tensor  # (rows, d)
    velocities: Tensor  # (rows, stages, d)
    factors: Tensor  # (rows, stages, layers · m)


def combine_stages(weights: Sequence[float], stages: Tensor) -> Tensor:
    """Return the weighted sum over the first entries of dimension 1 of `stages`."""
    return sum((w * stages[:, j] for j, w in enumerate(weights) if w), 0 * stages[:, 0])


def take_step(field: Field, z: Tensor, start_tick: Tensor, end_tick: Tensor) -> Step:
    """Advance `z` by one Runge-Kutta step."""
    h, point = field.get_duration(end_tick - start_tick)[:, None], z
    stages: list[Evaluation] = []
    for coupling, offset in zip(tableau.COUPLING, tableau.OFFSETS, strict=True):
        if stages:
            point = z + h * combine_stages(coupling, torch.stack([s.velocity for s in stages], 1))
        stages.append(field.evaluate(point, start_tick + offset * (end_tick - start_tick)))
    return Step(point, *(torch.stack(values, 1) for values in zip(*stages, strict=True)))


class Panel:
    """Consecutive steps from `z`, between the `ticks` of each row, whose last may be repeated."""

    def __init__(self, field: Field, z: Tensor, ticks: Tensor) -> None:
        step_count = int((ticks.diff() > 0).sum(1).max()) if len(z) else 1
        self.field, self.ticks = field, ticks[:, : step_count + 1]
        self.knots, self.steps = [z], []
        for start, end in zip(self.ticks.T[:-1], self.ticks.T[1:], strict=True):
            self.steps.append(take_step(field, self.knots[-1], start, end))
            self.knots.append(self.steps[-1].end)

    def interpolate(self, tick: Tensor) -> Tensor:
        """Return the position at each row's `tick`, to order 4."""
        lengths = self.ticks.diff()
        index = ((self.ticks[:, :-1] <= tick[:, None]) & (lengths > 0)).sum(1) - 1
        rows = torch.arange(len(tick), device=tick.device)
        theta = ((tick - self.ticks[rows, index]) / lengths[rows, index])[:, None]
        v = torch.stack([step.velocities for step in self.steps], 1)[rows, index]
        mean_velocity = (
            theta**2 * (3 - 2 * theta) * combine_stages(tableau.WEIGHTS, v)
            + theta * (1 - theta) * ((1 - theta) * v[:, 0] - theta * v[:, -1])
            + (theta * (1 - theta)) ** 2 * combine_stages(tableau.QUARTIC_WEIGHTS, v)
        )
        h = self.field.get_duration(lengths[rows, index])[:, None]
        return torch.stack(self.knots, 1)[rows, index] + h * mean_velocity

    def iterate_newton_terms(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield for each node k: S's divided difference, and the factors' moments k and k + 1.

        The integral of the Laplacian, without Q's term, is the sum of difference k times moment k.
        """
        start, span = self.ticks[:, 0], self.ticks[:, -1] - self.ticks[:, 0]
        lengths = self.ticks.diff()[..., None]
        stage_ticks = self.ticks[:, :-1, None] + lengths * lengths.new_tensor(tableau.OFFSETS)
        fractions = ((stage_ticks - start[:, None, None]) / span[:, None, None]).flatten(1)
        weights = self.field.get_duration(lengths * lengths.new_tensor(tableau.WEIGHTS)).flatten(1)
        factors = torch.cat([step.factors for step in self.steps], 1)
        moments, differences = (weights[..., None] * factors).sum(1), list[Tensor]()
        # The factors of 4 keep the Newton basis near 1 in magnitude.
        for node in tableau.NODES:
            tick = start + node * span
            difference = self.field.compute_squared_norms(self.interpolate(tick), tick)
            for earlier_node, earlier in zip(tableau.NODES, differences, strict=False):
                difference = (difference - earlier) / (4 * (node - earlier_node))
            differences.append(difference)
            weights = weights * 4 * (fractions - node)
            next_moments = (weights[..., None] * factors).sum(1)
            yield difference, moments, next_moments
            moments = next_moments


def finish_solution(field: Field, z: Tensor, logdet: Tensor, is_valid: Tensor) -> AdaptiveSolution:
    """Add the terms of `logdet` that need no quadrature, and set the invalid rows to NaN."""
    options, mask = field.options, field.get_mask(z)
    trace = reference.compute_quadratic_trace(field.network, options.factored, z.shape[1], mask)
    logdet = logdet - (options.t1 - options.t0) * trace
    if options.add_base_log_prob:
        logdet = logdet + reference.compute_normal_log_prob(
            torch.where(is_valid[:, None], z, 0), mask
        )
    return AdaptiveSolution(
        reference.mask_with_nan(is_valid, z),
        None if options.trace == "none" else reference.mask_with_nan(is_valid, logdet),
    )


def solve_on_schedule(
    inputs: Inputs, options: AdaptiveStepOptions, schedule: Tensor
) -> AdaptiveSolution:
    """Integrate `inputs.x` with the steps and nodes of `schedule`, which must be complete."""
    field = Field(unpack_weights(inputs.weights), inputs.context, options)
    z, logdet = inputs.x, inputs.x.new_zeros(len(inputs.x))
    all_ticks = schedule[:, :, 1 : tableau.SCHEDULE_POSITION_OFFSET].to(z)
    is_used = all_ticks[:, :, -1] > 0
    # One panel, even without rows, keeps the results in the autograd graph.
    for i in range(max(1, int(is_used.any(0).sum()))):
        index = is_used[:, i].nonzero()[:, 0]
        panel = Panel(field.select_rows(index), z[index], all_ticks[index, i])
        z = z.index_copy(0, index, panel.knots[-1])
        if options.trace == "none":
            continue
        node_counts = schedule[index, i, 0]
        for node, (difference, moments, _) in enumerate(panel.iterate_newton_terms()):
            term = torch.where(node < node_counts, (difference * moments).sum(1), 0)
            logdet = logdet.index_add(0, index, -term)
            if not (node + 1 < node_counts).any():
                break
    return finish_solution(field, z, logdet, is_used[:, 0])
