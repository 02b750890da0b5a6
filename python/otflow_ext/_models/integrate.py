"""Integration of a potential's flow, for batches of any shape."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otflow_ext._models.potential import Potential
from otflow_ext._models.row_weights import (
    compute_weighted_mean,
    convert_row_weights,
    replace_zero_weight_rows,
)
from otflow_ext._ops.adaptive_step import solve_adaptive
from otflow_ext._ops.backend import should_use_fused
from otflow_ext._ops.fixed_step import fixed_step_operator
from otflow_ext._ops.loss import combine_costs, get_solver_options, loss_operator
from otflow_ext._ops.quadrature import sample_stratified_fractions
from otflow_ext._ops.types import (
    AdaptiveStepOptions,
    FixedStepOptions,
    Inputs,
    LossOptions,
    Solution,
)
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.validation import MAX_STEPS, check_count, check_number

_TRACES = ("gauss", "random", "rk4", None)
_DEFAULT_RANDOM_NODES = 2


class Integral(NamedTuple):
    z: Tensor
    logdet: Tensor | None
    transport: Tensor
    hjb: Tensor


def _check_scheme(steps: Any, trace: Any, nodes: Any) -> tuple[int, str, int]:
    """Return the `steps`, `trace` and `nodes` of `integrate` as the operators take them."""
    steps = check_count("steps", steps, 1, MAX_STEPS)
    if trace not in _TRACES:
        raise InputValueError(f"trace must be one of {_TRACES}; got {trace!r}")
    if trace in ("rk4", None):
        if nodes is not None:
            raise InputValueError(f"nodes must be None when trace={trace!r}; got {nodes}")
        return steps, trace or "none", 0
    if nodes is None:
        return steps, trace, steps if trace == "gauss" else _DEFAULT_RANDOM_NODES
    return steps, trace, check_count("nodes", nodes, 1, MAX_STEPS)


def _add_random_nodes(inputs: Inputs, trace: str, nodes: int) -> Inputs:
    if trace != "random":
        return inputs
    return inputs._replace(times=sample_stratified_fractions(inputs.x.shape[0], nodes, inputs.x))


def _restore_batch_shape(tensors: Sequence[Tensor | None], batch_shape: torch.Size) -> Any:
    if len(batch_shape) == 1:
        return tensors
    return [None if t is None else t.reshape(batch_shape + t.shape[1:]) for t in tensors]


def solve_fixed_step(
    potential: Potential,
    x: Tensor,
    context: Tensor | None = None,
    *,
    steps: int,
    t0: float = 0.0,
    t1: float = 1.0,
    trace: str | None = "gauss",
    nodes: int | None = None,
    backend: str = "auto",
    fractions: Tensor | None = None,
    **flags: bool,
) -> Any:
    """Run `integrate`, and return a `Solution` with the batch shape of `x` and `context`.

    `fractions`, of shape (rows, nodes), replaces the draw of `trace="random"`. `flags` are the
    boolean fields of `FixedStepOptions`.
    """
    if not isinstance(potential, Potential):
        raise InputTypeError(
            f"potential must be a Potential, such as flow.potential; got {type(potential).__name__}"
        )
    steps, trace, nodes = _check_scheme(steps, trace, nodes)
    t0, t1 = check_number("t0", t0), check_number("t1", t1)
    options = FixedStepOptions(
        potential.factored, steps, t0, t1, trace, nodes, masked=potential.masked, **flags
    )
    inputs, batch_shape = potential.prepare_inputs(x, context)
    if fractions is None:
        inputs = _add_random_nodes(inputs, trace, nodes)
    else:
        inputs = inputs._replace(times=fractions)
    solution = fixed_step_operator.apply(inputs, options, should_use_fused(backend, inputs.x))
    return Solution(*_restore_batch_shape(solution, batch_shape))


def solve_flow(
    potential: Potential,
    x: Tensor,
    context: Tensor | None,
    *,
    t0: float,
    t1: float,
    steps: int | None,
    max_steps: int,
    tolerance: float,
    backend: str,
    return_logdet: bool = True,
    add_base_log_prob: bool = False,
    name: str = "x",
) -> Any:
    """Return z(t1) and its log-determinant, or None for the latter unless `return_logdet`.

    With `steps=None` each row meets `tolerance` within `max_steps`. With `add_base_log_prob` the
    second result is the log-density, and z may be None. `name` is the name of `x` in errors.
    """
    factored, trace = potential.factored, "gauss" if return_logdet else "none"
    inputs, batch_shape = potential.prepare_inputs(x, context, None, name)
    fused = should_use_fused(backend, inputs.x)
    if steps is None:
        adaptive = AdaptiveStepOptions(
            factored, max_steps, tolerance, t0, t1, trace, add_base_log_prob, potential.masked
        )
        solution: Any = solve_adaptive(inputs, adaptive, fused)
    else:
        steps = check_count("steps", steps, 1, MAX_STEPS)
        nodes = steps if return_logdet else 0
        fixed = FixedStepOptions(
            factored,
            steps,
            t0,
            t1,
            trace,
            nodes,
            add_base_log_prob,
            return_z=not add_base_log_prob,
            tolerance=tolerance,
            masked=potential.masked,
        )
        solution = fixed_step_operator.apply(inputs, fixed, fused)
    return _restore_batch_shape((solution.z, solution.logdet), batch_shape)


def compute_loss(
    potential: Potential,
    x: Tensor,
    context: Tensor | None,
    *,
    steps: int,
    likelihood_weight: float | Tensor,
    hjb_weight: float | Tensor,
    trace: str | None,
    nodes: int | None,
    tolerance: float,
    backend: str,
    weights: Any,
) -> Tensor:
    """Return the loss that `OTFlow.loss` describes."""
    if trace is None:
        raise InputValueError("the likelihood needs a trace; got trace=None")
    steps, trace, nodes = _check_scheme(steps, trace, nodes)
    inputs, batch_shape = potential.prepare_inputs(x, context)
    if not inputs.x.shape[0]:
        raise InputValueError(f"the loss is a mean, and x of shape {tuple(x.shape)} has no rows")
    if weights is not None:
        weights = convert_row_weights(weights, batch_shape, "weights")
        inputs = inputs._replace(x=replace_zero_weight_rows(inputs.x, weights))
        if inputs.context is not None:
            inputs = inputs._replace(context=replace_zero_weight_rows(inputs.context, weights))
    inputs, fused = _add_random_nodes(inputs, trace, nodes), should_use_fused(backend, inputs.x)
    options = LossOptions(
        potential.factored, steps, trace, nodes, 0, 0, tolerance=tolerance, masked=potential.masked
    )
    if not isinstance(likelihood_weight, Tensor):
        likelihood_weight = check_number("likelihood_weight", likelihood_weight)
    if not isinstance(hjb_weight, Tensor):
        hjb_weight = check_number("hjb_weight", hjb_weight)
    if (
        isinstance(likelihood_weight, Tensor)
        or isinstance(hjb_weight, Tensor)
        or weights is not None
    ):
        # The loss operator takes constant cost weights, and gives all rows the same weight.
        solution = fixed_step_operator.apply(inputs, get_solver_options(options), fused)
        losses = combine_costs(solution, likelihood_weight, hjb_weight)
        return compute_weighted_mean(losses, weights)
    options = options._replace(likelihood_weight=likelihood_weight, hjb_weight=hjb_weight)
    return loss_operator.apply(inputs, options, fused).value


def integrate(
    potential: Potential,
    x: Tensor,
    steps: int = 8,
    t0: float = 0.0,
    t1: float = 1.0,
    context: Tensor | None = None,
    trace: str | None = "gauss",
    nodes: int | None = None,
    backend: str = "auto",
) -> Integral:
    """Follow z′ = −∇ₓΦ from z(t0) = x to t1, in equal steps of classic RK4.

    Gradients are those of the discrete scheme.

    Args:
        potential: Φ.
        x: Starting points, of shape (..., features).
        steps: The number of steps.
        t0, t1: The start and the end, in either order. Data is at 0 and noise at 1.
        context: Conditioning vectors whose batch shape broadcasts against that of x.
        trace: Where the exact Laplacian is taken. "gauss": at Gauss-Legendre nodes. "random": at
            stratified random times for each row, which is unbiased. "rk4": at every stage, as
            published. None: nowhere.
        nodes: Nodes on the whole path; by default `steps` for "gauss" and 2 for "random".
        backend: "fused", "reference", or "auto" for the kernels wherever they can run.

    Returns:
        z(t1); log |det ∂z/∂x|, or None without a trace; the transport cost ∫½|∇ₓΦ|² |dt|; and the
        HJB residual ∫|∂ₜΦ − ½|∇ₓΦ|²| |dt|.

    >>> z, logdet, transport, hjb = integrate(Potential(2), torch.randn(4, 7, 2))
    >>> z.shape, logdet.shape
    (torch.Size([4, 7, 2]), torch.Size([4, 7]))
    """
    solution = solve_fixed_step(
        potential,
        x,
        context,
        steps=steps,
        t0=t0,
        t1=t1,
        trace=trace,
        nodes=nodes,
        backend=backend,
        return_costs=True,
    )
    return Integral(solution.z, solution.logdet, solution.transport, solution.hjb)
