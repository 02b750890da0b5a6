"""The check of the kernels against the reference that runs at the first use of a CUDA device."""

import contextlib
import functools
import itertools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops import reference
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.kernel_config import get_config
from otflow_ext._ops.reference_panels import solve_on_schedule
from otflow_ext._ops.types import (
    DEFAULT_TOLERANCE,
    SPLIT_TRACE_TOLERANCE,
    AdaptiveSolution,
    AdaptiveStepOptions,
    AdjointResult,
    DerivativeOptions,
    FixedStepOptions,
    Inputs,
    KernelConfig,
    PotentialValue,
    Solution,
)
from otflow_ext._ops.weight_layout import (
    INPUT_LAYER_INDEX,
    OUTPUT_INDEX,
    get_weight_name,
    get_weight_shapes,
    randomize_weights,
)
from otflow_ext._utils.torch_compat import call_outside_modes


class _Case(NamedTuple):
    trace: str  # or "adaptive" for error control, or "value" for the value and its proximal point
    row_count: int
    features: int
    hidden: int
    layers: int
    context: int = 2
    has_large_terms: bool = False  # so that tensor cores repeat some rows with split traces
    masked: bool = False


class _Arithmetic(NamedTuple):
    dtype: torch.dtype
    tolerance: float  # selects the traces of the tensor cores
    max_value_error: float  # relative, like the next
    max_gradient_error: float


# Together these use several thread blocks, and both narrow and wide register tiles.
_CASES = (
    _Case("gauss", 301, 9, 70, 3, has_large_terms=True),
    _Case("rk4", 37, 11, 70, 4),
    _Case("gauss", 9, 21, 270, 2),
    _Case("adaptive", 37, 9, 20, 3, has_large_terms=True),
    _Case("gauss", 19, 9, 20, 4, context=10, masked=True),
    _Case("adaptive", 19, 3, 9, 2, context=4, masked=True),
    _Case("value", 37, 9, 20, 3, context=0),
)
_LARGE_OUTPUT = 20.0
_PROXIMAL_TOLERANCE = 1e-3
_FLOAT32_ERROR = 1000 * torch.finfo(torch.float32).eps
_FLOAT64_ERROR = 1000 * torch.finfo(torch.float64).eps
_SCALAR_ARITHMETIC = (
    _Arithmetic(torch.float32, DEFAULT_TOLERANCE, _FLOAT32_ERROR, _FLOAT32_ERROR),
    _Arithmetic(torch.float64, DEFAULT_TOLERANCE, _FLOAT64_ERROR, _FLOAT64_ERROR),
)
_TENSOR_CORE_ARITHMETIC = (
    _Arithmetic(torch.float32, SPLIT_TRACE_TOLERANCE, _FLOAT32_ERROR, 1e-2),
    _Arithmetic(torch.float32, DEFAULT_TOLERANCE, 1e-3, 1e-2),
)


def run_self_test(device: torch.device, target_name: str) -> str | None:
    """Compare a build on `device` with the float64 reference, and describe the first mismatch."""
    return call_outside_modes(functools.partial(_find_mismatch, device, target_name))


def _find_mismatch(device: torch.device, target_name: str) -> str | None:
    is_cuda = device.type == "cuda"
    variants = _TENSOR_CORE_ARITHMETIC if target_name.endswith("_mma") else _SCALAR_ARITHMETIC
    with torch.cuda.device(device) if is_cuda else contextlib.nullcontext():
        stream = torch.cuda.current_stream().cuda_stream if is_cuda else 0
        config = get_config(target_name, 1, torch.cuda.current_device() if is_cuda else 0, stream)
        # A GPU never uses a QR factor.
        config = config._replace(compute_qr=lambda *_: None)
        for arithmetic, case in itertools.product(variants, _CASES):
            special = {"adaptive": _compute_adaptive_errors, "value": _compute_value_errors}
            compute = special.get(case.trace, _compute_errors)
            errors = compute(case, config, device, arithmetic)
            limits = arithmetic.max_value_error, arithmetic.max_gradient_error
            for name, error, limit in zip(("values", "gradients"), errors, limits, strict=True):
                if not error <= limit:
                    return (
                        f"differ from the reference's {name} by {error:.1e} in {arithmetic.dtype}"
                    )
    return None


def _make_leaves(case: _Case) -> tuple[list[Tensor], list[Tensor]]:
    """Return x, the context and the weights, and cotangents of z, `logdet` and `transport`."""
    generator = torch.Generator().manual_seed(0)

    def sample_rows(*row_shape: int) -> Tensor:
        return torch.randn(case.row_count, *row_shape, generator=generator, dtype=torch.float64)

    shapes = get_weight_shapes(case.features + 1 + case.context, case.hidden, case.layers, rank=4)
    weights = [torch.empty(shape, dtype=torch.float64) for shape in shapes]
    randomize_weights((get_weight_name(i), weight) for i, weight in enumerate(weights))
    if case.has_large_terms:
        # Two units are equal in every layer and have opposite outputs, so the flow stays smooth.
        weights[OUTPUT_INDEX][0, :2] = torch.tensor([_LARGE_OUTPUT, -_LARGE_OUTPUT])
        for weight in weights[INPUT_LAYER_INDEX:]:
            weight[1] = weight[0]
    x, context = sample_rows(case.features), sample_rows(case.context)
    if case.masked:
        context[:, -case.features :] = sample_rows(case.features) > 0
    leaves = [x, context, *weights]
    cotangents = [sample_rows(case.features), sample_rows(), sample_rows()]
    return [leaf.requires_grad_() for leaf in leaves], cotangents


def _make_inputs(leaves: list[Tensor]) -> Inputs:
    x, context, *weights = leaves
    return Inputs(x, context, None, weights)


def _find_max_error(actual: list[Any], expected: list[Any]) -> float:
    errors = [
        (a.cpu() - e.detach()).norm() / e.detach().norm()
        for a, e in zip(actual, expected, strict=True)
    ]
    return float(torch.stack(errors).max())  # `max` propagates NaN


def _list_gradients(fields: dict[str, Any]) -> list[Any]:
    result = AdjointResult(**fields)
    return [result.position_gradient, result.context_gradient, *result.weight_gradients]


def _compute_adaptive_errors(
    case: _Case, config: KernelConfig, device: torch.device, arithmetic: _Arithmetic
) -> tuple[float, float]:
    """Like `_compute_errors`, with error control; infinite if a row misses the default tolerance.

    Rounding can change a decision, so the reference follows the kernel's schedule.
    """
    leaves, (*cotangents, _) = _make_leaves(case)
    options = AdaptiveStepOptions(
        True, 64, arithmetic.tolerance, 0.0, 1.0, "gauss", True, case.masked
    )
    inputs = _make_inputs([leaf.detach().to(device, arithmetic.dtype) for leaf in leaves])
    tape: Any = AdaptiveSolution(**kernels.solve_adaptive(config, inputs, options, 8))
    device_cotangents = AdaptiveSolution(*(cotangent.to(inputs.x) for cotangent in cotangents))
    gradients = kernels.solve_adaptive_adjoint(config, inputs, options, tape, device_cotangents)
    fixed = FixedStepOptions(
        True, steps=12, trace="gauss", nodes=12, add_base_log_prob=True, masked=case.masked
    )
    with torch.no_grad():
        log_prob = reference.solve(_make_inputs(leaves), fixed).logdet
    if not (tape.logdet.cpu() - log_prob).abs().max() <= DEFAULT_TOLERANCE:
        return math.inf, math.inf
    exact: Any = solve_on_schedule(_make_inputs(leaves), options, tape.schedule.cpu())
    exact_gradients = list(torch.autograd.grad(exact[:2], leaves, cotangents))
    return (
        _find_max_error(tape[:2], exact[:2]),
        _find_max_error(_list_gradients(gradients), exact_gradients),
    )


def _compute_value_errors(
    case: _Case, config: KernelConfig, device: torch.device, arithmetic: _Arithmetic
) -> tuple[float, float]:
    """Like `_compute_errors`, for the value; infinite if a proximal point is not stationary."""
    (x, _, *weights), (_, times, value_cotangent) = _make_leaves(case)
    options = DerivativeOptions(True, arithmetic.tolerance)
    exact_inputs = Inputs(x, None, times, weights)
    exact = reference.compute_value(exact_inputs, options)
    cotangents = value_cotangent, exact.gradient.detach()
    exact_gradients = list(torch.autograd.grad(exact, [x, *weights], cotangents))

    def convert(tensor: Tensor) -> Tensor:
        return tensor.detach().to(device, arithmetic.dtype)

    inputs = Inputs(convert(x), None, None, list(map(convert, weights)))
    arguments = config, inputs, options, convert(torch.cat([x, times[:, None]], 1))
    values = PotentialValue(**kernels.compute_value(*arguments))
    adjoint = kernels.compute_value_adjoint(*arguments, PotentialValue(*map(convert, cotangents)))
    scales = convert(torch.ones(case.features))
    proximal = kernels.solve_proximal(*arguments, scales, _PROXIMAL_TOLERANCE / 10, 200)
    offset = proximal["offset"].cpu().double()
    minimum, gradient = reference.compute_value(exact_inputs._replace(x=x + offset), options)
    if not (gradient[:, :-1] + offset).square().mean(1).max() <= _PROXIMAL_TOLERANCE**2:
        return math.inf, math.inf
    gradients = [adjoint["position_gradient"][:, :-1], *adjoint["weight_gradients"]]
    return (
        _find_max_error(
            [*values, proximal["value"]], [*exact, minimum + offset.square().sum(1) / 2]
        ),
        _find_max_error(gradients, exact_gradients),
    )


def _compute_errors(
    case: _Case, config: KernelConfig, device: torch.device, arithmetic: _Arithmetic
) -> tuple[float, float]:
    """Return the largest relative errors of the values and of the gradients of `case`."""
    leaves, cotangents = _make_leaves(case)
    options = FixedStepOptions(
        True,
        steps=2,
        trace=case.trace,
        nodes=3 if case.trace == "gauss" else 0,
        return_costs=True,
        tolerance=arithmetic.tolerance,
        masked=case.masked,
    )

    # `hjb` gets no cotangent: rounding can change the sign inside its absolute value.
    exact: Any = reference.solve(_make_inputs(leaves), options)
    exact_gradients = list(torch.autograd.grad(exact[:3], leaves, cotangents))
    mask = reference.get_mask(_make_inputs(leaves).context, case.features, case.masked)
    log_prob = exact.logdet + reference.compute_normal_log_prob(exact.z, mask)

    inputs = _make_inputs([leaf.detach().to(device, arithmetic.dtype) for leaf in leaves])
    device_cotangents = Solution(*(cotangent.to(inputs.x) for cotangent in cotangents))
    solution = Solution(**kernels.solve(config, inputs, options, True, 0))
    adjoint = kernels.solve_adjoint(config, inputs, options, solution, device_cotangents)
    combined = kernels.solve_values_and_adjoint(config, inputs, options, device_cotangents)
    scoring_options = options._replace(add_base_log_prob=True, return_z=False, return_costs=False)
    values = [
        kernels.solve(config, inputs, scoring_options, False, 0)["logdet"],
        *solution[:4],
        *(combined[name] for name in ("logdet", "transport", "hjb")),
    ]
    return (
        _find_max_error(values, [log_prob, *exact[:4], *exact[1:4]]),
        _find_max_error(_list_gradients(adjoint) + _list_gradients(combined), 2 * exact_gradients),
    )
