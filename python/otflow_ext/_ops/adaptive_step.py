"""The operator that integrates with error control; docs/accuracy.md describes the method.

The forward kernel records each row's steps and nodes in a schedule, which the adjoint follows.

Some rows need a second launch: in float64, or with a longer schedule. An eager call reads the step
counts to select them. A CUDA graph cannot, so it always launches on all rows, with NaN in the rows
that need no second launch; the kernels skip those.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor

from otflow_ext._ops import memory_policy
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.kernel_call import call_adjoint_kernel, call_kernel
from otflow_ext._ops.reference import mask_with_nan
from otflow_ext._ops.reference_control import solve_with_error_control
from otflow_ext._ops.reference_panels import solve_on_schedule
from otflow_ext._ops.registration import Operator, flatten_inputs, unflatten_inputs
from otflow_ext._ops.tableau import IMPRECISE_ROW_CODE, MAX_PANEL_STEPS, SCHEDULE_POSITION_OFFSET
from otflow_ext._ops.types import (
    AdaptiveSolution,
    AdaptiveStepOptions,
    Gradients,
    Inputs,
    Shape,
    TapeLevel,
)
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.torch_compat import (
    disable_autocast,
    disable_functorch,
    get_matmul_dtype,
    is_capturing_graph,
    is_capturing_stream,
    needs_reference,
    requires_gradient,
)


class ConvergenceWarning(RuntimeWarning):
    """Some rows did not meet the tolerance within `max_steps`, and are returned as NaN."""


def _make_steps_error(feature: str) -> InputValueError:
    return InputValueError(
        f"error control chooses steps from the data, which {feature} does not allow; pass steps=, "
        "for example the count from flow.calibrate_steps(rows)"
    )


def _select_rows(tensor: Tensor | None, index: Tensor | slice) -> Any:
    return None if tensor is None else tensor[index]


def _select_inputs(inputs: Inputs, index: Tensor | slice) -> Inputs:
    return inputs._replace(x=inputs.x[index], context=_select_rows(inputs.context, index))


def _mask_inputs(inputs: Inputs, is_selected: Tensor) -> Inputs:
    return inputs._replace(x=mask_with_nan(is_selected, inputs.x))


def _convert_inputs(inputs: Inputs, convert: Callable[[Tensor], Tensor]) -> Inputs:
    """Convert the tensors that have the dtype of `x`. The checks reject any other."""
    tensors, dtype = flatten_inputs(inputs), inputs.x.dtype
    return unflatten_inputs([t if t is None or t.dtype != dtype else convert(t) for t in tensors])


def _run_reference(
    solve: Callable[..., AdaptiveSolution],
    inputs: Inputs,
    options: AdaptiveStepOptions,
    argument: Any,
) -> AdaptiveSolution:
    """Call `solve`, in float64 if torch's flags would lower the precision of its products."""
    x, dtype = inputs.x, get_matmul_dtype(inputs.x)
    try:
        solution = solve(_convert_inputs(inputs, lambda t: t.to(dtype)), options, argument)
    except RuntimeError:
        kernels.check_inputs(inputs, options.factored)  # names an invalid weight
        raise
    results: list[Any] = [None if tensor is None else tensor.to(x.dtype) for tensor in solution]
    return AdaptiveSolution(*results)


def _solve_rows(
    inputs: Inputs, options: AdaptiveStepOptions, panel_capacity: int, fused: bool, warn: bool
) -> AdaptiveSolution:
    """Solve without gradients. Rows for which float32 is too imprecise are solved in float64."""

    def solve(rows: Inputs) -> Any:
        if fused:
            fields = call_kernel(kernels.solve_adaptive, rows, options, panel_capacity)
            return AdaptiveSolution(**fields)
        return _run_reference(solve_with_error_control, rows, options, panel_capacity)

    solution = solve(inputs)
    if is_capturing_stream(inputs.x):
        if inputs.x.dtype == torch.float32:
            is_imprecise = solution.steps == IMPRECISE_ROW_CODE
            precise = _convert_inputs(_mask_inputs(inputs, is_imprecise), Tensor.double)
            for destination, source in zip(solution, solve(precise), strict=True):
                if destination is not None:
                    mask = is_imprecise.view(-1, *[1] * (source.ndim - 1))
                    torch.where(mask, source.float(), destination, out=destination)
        return solution
    if not inputs.x.shape[0] or solution.steps.min().item() >= 0:
        return solution
    if len(index := (solution.steps == IMPRECISE_ROW_CODE).nonzero()[:, 0]):
        device = "cpu" if inputs.x.is_mps else inputs.x.device  # MPS has no float64
        precise = _convert_inputs(_select_inputs(inputs, index), lambda t: t.to(device).double())
        for destination, source in zip(solution, solve(precise), strict=True):
            if destination is not None:
                destination[index] = source.float().to(destination.device)
    if warn and len(failed_rows := (solution.steps < 0).nonzero()):
        message = (
            f"{len(failed_rows)} of {len(inputs.x)} rows, starting with row {int(failed_rows[0])}, "
            f"did not reach tolerance={options.tolerance} within max_steps={options.max_steps} and "
            "are NaN; increase either, and check that the weights are finite"
        )
        warnings.warn(message, ConvergenceWarning, stacklevel=2)
    return solution


def _count_panels(tape: Any) -> int:
    """Return the largest number of panels of any row of `tape`."""
    return -(-int(tape.steps.max()) // MAX_PANEL_STEPS) if len(tape.steps) else 0


def _get_panel_capacity(tape: AdaptiveSolution) -> int:
    return 0 if tape.schedule is None else tape.schedule.shape[1]


def _solve_long_rows(
    inputs: Inputs, options: AdaptiveStepOptions, tape: Any, fused: bool
) -> Iterator[tuple[Tensor, Any]]:
    """Solve the rows that did not fit in the schedule of `tape` again, grouped by their length.

    Yields the index of each group, and its tape, whose schedule is complete.
    """
    capacity, panel_count = _get_panel_capacity(tape), _count_panels(tape)
    while capacity < panel_count:
        min_steps, capacity = capacity * MAX_PANEL_STEPS, max(1, 2 * capacity)
        rows = ((tape.steps > min_steps) & (tape.steps <= capacity * MAX_PANEL_STEPS)).nonzero()
        chunk_rows = memory_policy.get_max_schedule_rows(inputs.x, capacity)
        for index in rows[:, 0].split(chunk_rows) if len(rows) else ():
            selected = _select_inputs(inputs, index)
            group = _solve_rows(selected, options, capacity, fused, warn=False)
            # In another batch, rounding can lengthen a row.
            while (count := _count_panels(group)) > _get_panel_capacity(group):
                group = _solve_rows(selected, options, count, fused, warn=False)
            yield index, group


def _solve_long_rows_in_graph(
    inputs: Inputs, options: AdaptiveStepOptions, tape: Any
) -> Iterator[tuple[slice, Any]]:
    """Like `_solve_long_rows`, for chunks of all rows, with schedules that hold `max_steps`."""
    saved_steps = _get_panel_capacity(tape) * MAX_PANEL_STEPS
    if options.max_steps <= saved_steps:
        return
    capacity = -(-options.max_steps // MAX_PANEL_STEPS)
    long_rows = _mask_inputs(inputs, tape.steps > saved_steps)
    chunk_rows = memory_policy.get_max_schedule_rows(inputs.x, capacity)
    for start in range(0, len(inputs.x), chunk_rows):
        chunk = slice(start, start + chunk_rows)
        selected = _select_inputs(long_rows, chunk)
        yield chunk, _solve_rows(selected, options, capacity, fused=True, warn=False)


def _check_stream_is_not_capturing(x: Tensor) -> None:
    if is_capturing_stream(x):
        raise _make_steps_error("a CUDA graph of the reference backend or of second derivatives")


def _list_schedules(
    inputs: Inputs, options: AdaptiveStepOptions, tape: Any, fused: bool
) -> list[tuple[Tensor, Tensor]]:
    """Return the index and the complete schedule of each group of the rows that converged."""
    groups = _solve_long_rows(inputs, options, tape, fused)
    schedules = [(index, group.schedule) for index, group in groups]
    is_saved = (tape.steps > 0) & (tape.steps <= _get_panel_capacity(tape) * MAX_PANEL_STEPS)
    index = is_saved.nonzero()[:, 0]
    # This group, even without rows, keeps the results in the autograd graph.
    empty = inputs.x.new_zeros(0, 1, SCHEDULE_POSITION_OFFSET + inputs.x.shape[1])
    return [(index, tape.schedule[index] if len(index) else empty), *schedules]


def _solve_on_schedules(
    inputs: Inputs, options: AdaptiveStepOptions, schedules: list[tuple[Tensor, Tensor]]
) -> AdaptiveSolution:
    """Repeat the solve differentiably, in plain torch."""
    x = inputs.x
    z, logdet = x.new_full(x.shape, math.nan), x.new_full(x.shape[:1], math.nan)
    for index, schedule in schedules:
        group = _run_reference(solve_on_schedule, _select_inputs(inputs, index), options, schedule)
        z = z.index_copy(0, index, group.z)
        if group.logdet is not None:
            logdet = logdet.index_copy(0, index, group.logdet)
    return AdaptiveSolution(z, None if options.trace == "none" else logdet)


class AdaptiveStepOperator(Operator[AdaptiveStepOptions, AdaptiveSolution]):
    name = "solve_controlled"
    options_type, result_type = AdaptiveStepOptions, AdaptiveSolution
    schema_fields: ClassVar = {
        "factored": "factored",
        "steps": "max_steps",
        "tolerance": "tolerance",
        "t0": "t0",
        "t1": "t1",
        "trace": "trace",
        "add_normal": "add_base_log_prob",
    }
    tape_fields = ("steps", "schedule")
    # A graph would drop the `ConvergenceWarning`, so torch.compile must not capture one by itself.
    tags = (torch.Tag.cudagraph_unsafe,)

    def forward(
        self, inputs: Inputs, options: AdaptiveStepOptions, level: TapeLevel
    ) -> AdaptiveSolution:
        capacity = memory_policy.get_panel_capacity(inputs, level)
        return _solve_rows(inputs, options, capacity, fused=True, warn=True)

    def backward(
        self,
        inputs: Inputs,
        options: AdaptiveStepOptions,
        tape: AdaptiveSolution,
        cotangents: AdaptiveSolution,
    ) -> Gradients:
        adjoint = kernels.solve_adaptive_adjoint
        total = call_adjoint_kernel(adjoint, inputs, options, tape, cotangents)
        groups: Iterator[tuple[Tensor | slice, Any]] = (
            _solve_long_rows_in_graph(inputs, options, tape)
            if is_capturing_stream(inputs.x)
            else _solve_long_rows(inputs, options, tape, fused=True)
        )
        # Each launch gives zero gradients to the rows that its schedule does not hold.
        for index, group in groups:
            selected = AdaptiveSolution(*(_select_rows(t, index) for t in cotangents[:2]))
            part = call_adjoint_kernel(
                adjoint, _select_inputs(inputs, index), options, group, selected
            )
            total.position_gradient[index] += part.position_gradient
            if total.context_gradient is not None and part.context_gradient is not None:
                total.context_gradient[index] += part.context_gradient
            for gradient, addend in zip(total.weight_gradients, part.weight_gradients, strict=True):
                gradient.add_(addend)
        return Gradients(
            total.position_gradient, total.context_gradient, None, total.weight_gradients
        )

    def compute_reference(
        self, inputs: Inputs, options: AdaptiveStepOptions, tape: AdaptiveSolution | None
    ) -> AdaptiveSolution:
        assert tape is not None  # `solve_adaptive` handles the calls that have no tape
        _check_stream_is_not_capturing(inputs.x)
        with disable_functorch(), torch.no_grad():
            schedules = _list_schedules(inputs, options, tape, fused=True)
        return _solve_on_schedules(inputs, options, schedules)

    def get_shapes(
        self, inputs: Inputs, options: AdaptiveStepOptions, level: TapeLevel
    ) -> dict[str, Shape]:
        row_count, features = inputs.x.shape
        shapes: dict[str, Shape] = {"z": (row_count, features), "steps": (row_count,)}
        if options.trace != "none":
            shapes["logdet"] = (row_count,)
        if capacity := memory_policy.get_panel_capacity(inputs, level):
            shapes["schedule"] = (row_count, capacity, SCHEDULE_POSITION_OFFSET + features)
        return shapes


class _WithPlainTensors(torch.autograd.Function):
    """Calls `function(tensors)` outside `torch.func`, which unwraps the arguments of a Function."""

    @staticmethod
    def forward(function: Callable[[Any], None], *tensors: Any) -> None:
        function(tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(*_: Any) -> Any:
        raise _make_steps_error("torch.func.vmap")


_adaptive_step_operator = AdaptiveStepOperator()


def solve_adaptive(inputs: Inputs, options: AdaptiveStepOptions, fused: bool) -> AdaptiveSolution:
    """Integrate each row of `inputs` to `options.tolerance`, on the kernels if `fused`."""
    if fused and not needs_reference():
        return _adaptive_step_operator.apply(inputs, options)
    if is_capturing_graph() or inputs.x.is_meta:
        raise _make_steps_error("tracing of the reference backend (as in ONNX export)")
    _check_stream_is_not_capturing(inputs.x)
    tensors, schedules = flatten_inputs(inputs), []

    def find_schedules(plain_tensors: Any) -> None:
        plain = unflatten_inputs(plain_tensors)
        capacity = memory_policy.get_panel_capacity(plain, TapeLevel.POSITIONS)
        tape = _solve_rows(plain, options, capacity, fused, warn=True)
        schedules.extend(_list_schedules(plain, options, tape, fused))

    with disable_autocast(inputs.x):
        if not needs_reference() and not requires_gradient(tensors):
            return _solve_rows(inputs, options, 0, fused, warn=True)
        _WithPlainTensors.apply(find_schedules, *(t if t is None else t.detach() for t in tensors))
        return _solve_on_schedules(inputs, options, schedules)
