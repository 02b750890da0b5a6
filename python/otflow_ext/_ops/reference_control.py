"""The decisions of error control in plain torch: the specification of error_control.h.

docs/accuracy.md explains the method. The numeric factors were chosen on the tuning half of the
`solver_accuracy` benchmark. Every decision uses the values of one row only.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from otflow_ext._ops import tableau
from otflow_ext._ops.reference_panels import (
    Field,
    Panel,
    Step,
    combine_stages,
    finish_solution,
    take_step,
)
from otflow_ext._ops.tableau import FAILED_ROW_CODE, IMPRECISE_ROW_CODE, MAX_PANEL_STEPS, TICK_COUNT
from otflow_ext._ops.types import AdaptiveSolution, AdaptiveStepOptions, Inputs
from otflow_ext._ops.weight_layout import unpack_weights

FIRST_STEP = 0.25  # as a fraction of the time interval
MAX_LOCAL_RATIO = 0.45  # of a step's estimated error to the allowed error
MAX_GLOBAL_RATIO = 0.65  # likewise for a whole pass
TARGET_RATIO_PER_TIME = 1.3  # a step aims at this local ratio times its fraction of the interval
MIN_TARGET_RATIO = 0.01  # or at this, since rounding noise falls only in proportion to a step
MAX_UNVERIFIED_STIFFNESS = 10  # above this sum of |h λ|, only a second pass can be accepted
PREVIOUS_TERM_WEIGHT = 0.4  # in the quadrature's error, of the terms before the predicted one
MIN_NODE_COUNT = 4
MAX_PASS_COUNT = 8
_VALUES_PER_CHUNK = 1 << 18  # rows times hidden units, which bounds the memory


@dataclasses.dataclass
class _Rows:
    """The state of some rows. Lengths are multiplied by `unit`, to keep their squares finite."""

    mask: Tensor  # no length or count includes a held coordinate
    unit: Tensor
    tolerance_scale: Tensor
    z: Tensor
    direction: Tensor  # of the global error
    next_step: Tensor
    last_step: Tensor
    tick: Tensor
    step_count: Tensor
    logdet: Tensor
    total_stiffness: Tensor
    position_errors: Tensor  # (rows, 2): from the steps, and from rounding
    logdet_errors: Tensor  # (rows, 2): caused by each of `position_errors`
    laplacian_error: Tensor
    error_ratio: Tensor  # the largest so far in this pass
    failure_code: Tensor  # 0 while the row can continue

    @classmethod
    def begin_pass(cls, x: Tensor, mask: Tensor | None, tolerance_scale: Tensor) -> Self:
        mask = torch.ones_like(x) if mask is None else mask
        given = {
            "mask": mask,
            "unit": 1 / (x * mask).abs().amax(1).clamp(min=1),
            "tolerance_scale": tolerance_scale,
            "z": x.clone(),
            "direction": torch.zeros_like(x),
            "next_step": FIRST_STEP * tolerance_scale**0.25,
            "position_errors": x.new_zeros(len(x), 2),
            "logdet_errors": x.new_zeros(len(x), 2),
        }
        return cls(**{f.name: x.new_zeros(len(x)) for f in dataclasses.fields(cls)} | given)

    def __getitem__(self, index: Tensor) -> Self:
        return type(self)(**{name: value[index] for name, value in vars(self).items()})

    def __setitem__(self, index: Tensor, rows: Self) -> None:
        for name, value in vars(self).items():
            value[index] = getattr(rows, name)

    def is_running(self) -> Tensor:
        return (self.tick < TICK_COUNT) & (self.failure_code == 0)

    def count_moving(self) -> Tensor:
        return self.mask.sum(1).clamp(min=1)

    def compute_norm(self, vectors: Tensor) -> Tensor:
        return (vectors * self.mask * self.unit[:, None]).norm(dim=1)

    def compute_rounding(self, steps: Tensor) -> Tensor:
        return torch.finfo(self.z.dtype).eps * (8 * steps).sqrt()

    def compute_allowed_distance(
        self, options: AdaptiveStepOptions, z: Tensor, steps: Tensor
    ) -> Tensor:
        rounding_error = self.compute_rounding(steps) * self.compute_norm(z)
        return torch.maximum(options.tolerance / 10 * self.unit, rounding_error)

    def compute_allowed_nats(
        self, options: AdaptiveStepOptions, z: Tensor, steps: Tensor
    ) -> Tensor:
        base_term = (z * self.mask).square().sum(1) if options.add_base_log_prob else 0
        magnitude = self.logdet.abs() + base_term
        return (self.compute_rounding(steps) * magnitude).clamp(min=options.tolerance)

    def record_error_ratio(self, ratio: Tensor) -> None:
        self.error_ratio = torch.maximum(self.error_ratio, ratio.nan_to_num(math.inf))


class _LocalErrors(NamedTuple):
    position: Tensor
    laplacian: Tensor
    stiffness: Tensor  # |h λ|, for the Jacobian's gain between the last two stages
    stage_rate: Tensor  # the signed rate of growth between those stages


def _apply_null_rules(rule_weights: Sequence[float], stages: Tensor) -> Tensor:
    rules = zip(rule_weights, tableau.NULL_RULES, strict=True)
    return torch.cat([weight * combine_stages(rule, stages) for weight, rule in rules], 1)


def _get_safety_factor(rows: _Rows) -> Tensor:
    # In many dimensions an estimate is a norm of many terms, which cannot all be small by chance.
    return (8 / rows.count_moving().clamp(max=8)).sqrt()


def _estimate_local_errors(rows: _Rows, step: Step, laplacians: Tensor, h: Tensor) -> _LocalErrors:
    safety, v = _get_safety_factor(rows), step.velocities
    position = (_apply_null_rules(tableau.POSITION_RULE_WEIGHTS, v) * rows.unit[:, None]).norm(
        dim=1
    )
    laplacian = _apply_null_rules(tableau.LAPLACIAN_RULE_WEIGHTS, laplacians[..., None]).norm(dim=1)
    offset = combine_stages(tableau.COUPLING[-1], v) - combine_stages(tableau.COUPLING[-2], v)
    noise = 64 * torch.finfo(v.dtype).eps * (rows.unit + rows.compute_norm(step.end))
    distance = (h * rows.compute_norm(offset)).hypot(noise)
    scale = (rows.unit / distance)[:, None]
    change, h_size = (v[:, -1] - v[:, -2]) * scale, h.abs()
    return _LocalErrors(
        position=safety * h_size * position,
        laplacian=safety.sqrt() * h_size * laplacian,
        stiffness=h_size * change.norm(dim=1),
        stage_rate=h * (change * offset * scale).sum(1),
    )


def _propagate_error(
    field: Field, rows: _Rows, step: Step, errors: _LocalErrors, norms: Tensor, end_tick: Tensor
) -> None:
    """Advance the global error from the middle of the last step to the middle of `step`.

    A probe, offset from the knot along the error's direction, measures the Jacobian there.
    """
    length = end_tick - rows.tick
    interval = field.get_duration(rows.last_step + length * (1 + (end_tick == TICK_COUNT))) / 2
    direction = torch.nn.functional.normalize(rows.direction, eps=1e-30)
    relative_length = 2**-11 if rows.z.dtype == torch.float32 else 2**-26
    offset = relative_length * (1 + rows.compute_norm(rows.z) / rows.unit)
    probe = field.evaluate(rows.z + offset[:, None] * direction, rows.tick)
    change = (probe.velocity - step.velocities[:, 0]) * (interval / offset)[:, None]
    exponent, gain = (change * direction).sum(1), change.norm(dim=1)
    # Without a trace the steps are fewer, and the probes may not find the direction of growth.
    stage_exponent = interval * errors.stage_rate * (field.options.trace == "none")
    max_exponent = torch.where(stage_exponent > 0, exponent.maximum(stage_exponent), exponent)
    # A negative exponent is halved, because the contraction may not apply to all of the error.
    parallel_growth = torch.maximum(max_exponent, max_exponent / 2).clamp(max=20).exp()
    parallel_error = rows.position_errors[:, 0] * parallel_growth
    growth = (parallel_growth * (1 + (gain**2 - exponent**2).clamp(min=0)).sqrt())[:, None]
    slope = ((probe.factors - step.factors[:, 0]) * norms).sum(1) * interval / offset / rows.unit
    rows.logdet_errors += slope.abs()[:, None] * rows.position_errors * (1 + growth) / 2
    rounding = 0.3 * torch.finfo(gain.dtype).eps * (rows.unit + rows.compute_norm(step.end))
    addends = torch.stack([errors.position, rounding], 1) + torch.finfo(gain.dtype).tiny
    rows.position_errors = (rows.position_errors * growth).hypot(addends)
    # A power iteration towards the direction that grows fastest. Without damping it would turn to
    # the direction that contracts fastest.
    damping = 1 / (1 + torch.maximum(errors.stiffness, gain) / 2)
    direction = direction + damping[:, None] * (change - exponent[:, None] * direction)
    local = -0.2 * combine_stages(tableau.NULL_RULES[2], step.velocities)
    local = local * (field.get_duration(length).abs() * rows.unit)[:, None]
    rows.direction = (parallel_error[:, None] * direction + local) / rows.position_errors[:, :1]


def _attempt_step(field: Field, rows: _Rows, norms: Tensor) -> None:
    """Advance the rows whose next step is accurate enough, and propose the step after it."""
    # Dividing the remaining time equally avoids a short last step, and makes the steps piecewise
    # constant in the inputs, so that gradients are exact.
    options, remaining = field.options, TICK_COUNT - rows.tick
    part_count = (remaining / (rows.next_step * TICK_COUNT).clamp(min=1)).ceil()
    length = -(-remaining.long() // part_count.long()).to(remaining)
    end_tick, h, one = rows.tick + length, field.get_duration(length), torch.ones_like(length)
    step = take_step(field, rows.z, rows.tick, end_tick)
    laplacians = (step.factors * norms[:, None]).sum(2)
    errors = _estimate_local_errors(rows, step, laplacians, h)
    ratio = torch.hypot(
        errors.position / rows.compute_allowed_distance(options, step.end, one),
        errors.laplacian / rows.compute_allowed_nats(options, step.end, one),
    )
    # An error early on a stiff path is likely to grow.
    expected_growth = 1 + (0.25 * errors.stiffness * (remaining / length - 0.5)).clamp(max=6)
    ratio = ratio * expected_growth / rows.tolerance_scale
    is_accepted, fraction = ratio <= MAX_LOCAL_RATIO, length / TICK_COUNT
    target_ratio = (TARGET_RATIO_PER_TIME * fraction).clamp(min=MIN_TARGET_RATIO)
    factor = ((target_ratio / ratio) ** 0.25).nan_to_num(0).clamp(min=0.2)
    rows.next_step = fraction * factor.minimum(torch.where(is_accepted, 3 * one, 0.8))
    rows.failure_code[~is_accepted & (length == 1)] = FAILED_ROW_CODE

    new = rows[torch.ones_like(is_accepted)]
    _propagate_error(field, new, step, errors, norms, end_tick)
    new.logdet -= h * combine_stages(tableau.WEIGHTS, laplacians)
    new.laplacian_error = new.laplacian_error.hypot(errors.laplacian)
    new.total_stiffness += errors.stiffness
    new.z, new.last_step, new.tick, new.step_count = step.end, length, end_tick, new.step_count + 1
    new.failure_code[(new.step_count >= options.max_steps) & new.is_running()] = FAILED_ROW_CODE
    rows[is_accepted] = new[is_accepted]


def _estimate_error_ratio(rows: _Rows, options: AdaptiveStepOptions, is_rounding: bool) -> Tensor:
    """Return the global error so far, from the steps or from rounding, over its limit."""
    position_error = rows.position_errors[:, int(is_rounding)]
    ratio = position_error / rows.compute_allowed_distance(options, rows.z, rows.step_count)
    if options.trace == "none":
        return ratio / MAX_GLOBAL_RATIO
    nats_ratio = 0.75 * rows.logdet_errors[:, int(is_rounding)]
    nats_ratio = nats_ratio if is_rounding else nats_ratio + rows.laplacian_error
    nats_ratio = nats_ratio / rows.compute_allowed_nats(options, rows.z, rows.step_count)
    if options.t1 > options.t0:
        # The slope of log N(z) along the error direction, or along a random one if that is larger.
        direction = torch.nn.functional.normalize(rows.direction, eps=1e-30)
        typical_slope = rows.compute_norm(rows.z) / rows.unit / rows.count_moving().sqrt()
        slope = (rows.z * direction).sum(1).abs().maximum(typical_slope)
        with_base = options._replace(add_base_log_prob=True)
        allowed = rows.compute_allowed_nats(with_base, rows.z, rows.step_count)
        nats_ratio = nats_ratio + position_error / rows.unit * (slope / allowed)
    # The log-density does not return z.
    return nats_ratio.maximum(ratio / 15 if options.add_base_log_prob else ratio) / MAX_GLOBAL_RATIO


def _check_laplacian_error(panel: Panel, rows: _Rows) -> None:
    """Check the steps again, with S from the panel's end: a unit's S may be near 0 at its start."""
    field = panel.field
    hidden = len(field.network.layer_biases[0])  # S_0 is constant
    norms = field.compute_squared_norms(rows.z, rows.tick)[:, None, hidden:]
    errors = [
        h[:, None]
        * _apply_null_rules(tableau.LAPLACIAN_RULE_WEIGHTS, step.factors[..., hidden:] * norms)
        for step, h in zip(panel.steps, field.get_duration(panel.ticks.diff()).T, strict=True)
    ]
    error = _get_safety_factor(rows).sqrt() * torch.cat(errors, 1).norm(dim=1)
    allowed = rows.compute_allowed_nats(field.options, rows.z, rows.step_count)
    rows.record_error_ratio(error / allowed / MAX_GLOBAL_RATIO)


def _choose_nodes(panel: Panel, rows: _Rows) -> Tensor:
    """Add the terms of nodes after the first to `rows.logdet`, and return the number of nodes."""
    safety = 12 * (20 / rows.count_moving().clamp(max=20)) ** 0.4
    tolerance_fraction = (
        ((panel.ticks[:, -1] - panel.ticks[:, 0]) / TICK_COUNT).clamp(min=0.25).sqrt()
    )
    node_count, terms = torch.zeros_like(tolerance_fraction), panel.iterate_newton_terms()
    previous_difference, _, _ = next(terms)  # The steps have added this term.
    for count, (difference, moments, next_moments) in enumerate(terms, 2):
        is_pending = (node_count == 0) & (rows.error_ratio <= 1)
        rows.logdet -= torch.where(is_pending, (difference * moments).sum(1), 0)
        # The next term has `next_moments`, and a divided difference like the last two. A norm over
        # the units cannot be small by cancellation, as their sum can.
        candidates = torch.stack([difference * moments, previous_difference * next_moments], 1)
        candidates = torch.cat(
            [PREVIOUS_TERM_WEIGHT * candidates, (difference * next_moments)[:, None]], 1
        )
        error = candidates.norm(dim=(1, 2)).hypot(candidates.sum(2).norm(dim=1))
        allowed = tolerance_fraction * rows.compute_allowed_nats(
            panel.field.options, rows.z, rows.step_count
        )
        ratio, previous_difference = safety * error / allowed, difference
        is_last = count == len(tableau.NODES)
        if is_last:
            rows.record_error_ratio(torch.where(is_pending, ratio, 0))
        node_count[is_pending & (((ratio <= 1) & (count >= MIN_NODE_COUNT)) | is_last)] = count
        if not (is_pending & (node_count == 0)).any():
            break
    return node_count


def _solve_panel(field: Field, rows: _Rows, previous_pass: _Rows | None) -> Tensor:
    """Advance `rows` by one panel, and return its entry of the schedule."""
    options, start, has_trace = field.options, rows.z.clone(), field.options.trace != "none"
    norms = field.compute_squared_norms(start, rows.tick) if has_trace else start.new_zeros(1, 1)
    norms, first_step = norms.expand(len(start), -1), rows.step_count[0].clone()
    ticks = rows.tick[:, None].repeat(1, MAX_PANEL_STEPS + 1)
    knot_numbers = first_step + torch.arange(MAX_PANEL_STEPS + 1, device=start.device)
    while (is_pending := rows.is_running() & (rows.step_count < knot_numbers[-1])).any():
        selected = rows[is_pending]
        _attempt_step(field.select_rows(is_pending), selected, norms[is_pending])
        rows[is_pending] = selected
        ticks = torch.where(knot_numbers >= rows.step_count[:, None], rows.tick[:, None], ticks)

    if start.dtype == torch.float32:
        is_imprecise = _estimate_error_ratio(rows, options, is_rounding=True) > 1
        if has_trace and not options.add_base_log_prob:
            # A far outlier's relative tolerance would let steps skip peaks of the Laplacian.
            rounding_error = rows.compute_rounding(rows.step_count) * rows.compute_norm(rows.z)
            is_imprecise |= rounding_error > options.tolerance / 10 * rows.unit
        rows.failure_code[is_imprecise & (rows.failure_code == 0)] = IMPRECISE_ROW_CODE
    ratio = _estimate_error_ratio(rows, options, is_rounding=False)
    is_at_end = rows.tick == TICK_COUNT
    if previous_pass is None:
        ratio = ratio.maximum(1.01 * (rows.total_stiffness > MAX_UNVERIFIED_STIFFNESS))
    else:
        # The change between the passes shows how far the first one's estimate was off.
        change = rows.compute_norm(rows.z - previous_pass.z)
        change = change - rows.compute_rounding(rows.step_count) * rows.compute_norm(rows.z)
        calibration = (change / previous_pass.position_errors[:, 0]).clamp(min=0.5)
        ratio = torch.where(is_at_end, ratio * calibration, ratio)
    rows.record_error_ratio(torch.where(is_at_end | has_trace, ratio, 0))

    # A pass that has failed continues only to measure its error.
    node_count, needs_nodes = (
        torch.zeros_like(ratio),
        (rows.error_ratio <= 1) & (rows.failure_code == 0),
    )
    if has_trace and needs_nodes.any():
        selected = rows[needs_nodes]
        panel = Panel(field.select_rows(needs_nodes), start[needs_nodes], ticks[needs_nodes])
        _check_laplacian_error(panel, selected)
        node_count[needs_nodes] = _choose_nodes(panel, selected)
        rows[needs_nodes] = selected
    return torch.cat([node_count[:, None], ticks, start], 1)


def _solve_chunk(field: Field, x: Tensor, index: Tensor, results: Any) -> None:
    """Solve rows `index` of `x` into the `AdaptiveSolution` `results`."""
    scale, previous_pass = x.new_ones(len(index)), None
    results.steps[index] = FAILED_ROW_CODE
    for _ in range(MAX_PASS_COUNT):
        mask = field.select_rows(index).get_mask(x)
        rows, pass_entries = _Rows.begin_pass(x[index], mask, scale), []
        while (is_pending := rows.is_running()).any():
            selected = rows[is_pending]
            previous = None if previous_pass is None else previous_pass[is_pending]
            entry = _solve_panel(field.select_rows(index[is_pending]), selected, previous)
            pass_entries.append((is_pending, entry))
            rows[is_pending] = selected
        is_converged = (rows.error_ratio <= 1) & (rows.failure_code == 0)
        done, converged = index[is_converged], rows[is_converged]
        results.z[done], results.logdet[done] = converged.z, converged.logdet
        results.steps[done] = converged.step_count
        results.steps[index[rows.failure_code == IMPRECISE_ROW_CODE]] = IMPRECISE_ROW_CODE
        for panel, (is_pending, entry) in enumerate(pass_entries[: results.schedule.shape[1]]):
            results.schedule[index[is_pending & is_converged], panel] = entry[
                is_converged[is_pending]
            ]
        is_repeated = ~is_converged & (rows.failure_code == 0)
        index, previous_pass = index[is_repeated], rows[is_repeated]
        scale = previous_pass.tolerance_scale * (0.3 / previous_pass.error_ratio).clamp(min=1e-3)


@torch.no_grad()
def solve_with_error_control(
    inputs: Inputs, options: AdaptiveStepOptions, panel_capacity: int
) -> AdaptiveSolution:
    """Return the results, the step counts and each row's first panels, without gradients."""
    x, context = inputs.x, inputs.context
    # The error estimates are less reliable for longer steps, so a tolerance above 0.01 is lowered.
    # Without a trace, narrow features show only in the velocity.
    max_tolerance = 0.01 if options.trace == "none" else math.sqrt(0.01 * options.tolerance)
    options = options._replace(tolerance=min(options.tolerance, max_tolerance))
    field = Field(unpack_weights(inputs.weights), context, options)
    logdet, steps = x.new_zeros(len(x)), x.new_zeros(len(x))
    schedule = x.new_zeros(len(x), panel_capacity, tableau.SCHEDULE_POSITION_OFFSET + x.shape[1])
    results = AdaptiveSolution(torch.zeros_like(x), logdet, steps, schedule)
    is_finite = (x if context is None else torch.cat([x, context], 1)).isfinite().all(1)
    unit_count = sum(len(bias) for bias in field.network.layer_biases)
    for index in is_finite.nonzero()[:, 0].split(max(1, _VALUES_PER_CHUNK // unit_count)):
        _solve_chunk(field, x, index, results)
    solution = finish_solution(field, results.z, logdet, steps > 0)
    return solution._replace(steps=steps, schedule=schedule if panel_capacity else None)
