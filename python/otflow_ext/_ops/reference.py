"""The mathematics in plain torch: the specification, the test oracle and the fallback.

It follows the equations and the notation of docs/kernels.md. `weights` is always the list that
weight_layout.py describes, and `factored` says whether its quadratic weight is A or Q. A `mask`
is 1 where a coordinate moves and 0 where it is held; None means that all move.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, softplus

from otflow_ext._ops.quadrature import get_gauss_rule
from otflow_ext._ops.types import (
    DerivativeOptions,
    Derivatives,
    FixedStepOptions,
    Inputs,
    PotentialValue,
    Solution,
)
from otflow_ext._ops.weight_layout import NetworkWeights, unpack_weights
from otflow_ext._utils.torch_compat import get_matmul_dtype

RK4_OFFSETS = (0.0, 0.5, 0.5, 1.0)
RK4_WEIGHTS = (1 / 6, 1 / 3, 1 / 3, 1 / 6)


class Stage(NamedTuple):
    """One evaluation of the potential within an RK4 step."""

    position: Tensor
    gradient: Tensor
    laplacian: Tensor | None


class NetworkTerms(NamedTuple):
    """Φ's gradient, and for each layer σ′(a_i) and z_(i+1)."""

    gradient: Tensor
    slopes: list[Tensor]
    state_gradients: list[Tensor]


def apply_activation(a: Tensor) -> Tensor:
    """Return σ(a) = log(eᵃ + e⁻ᵃ), whose derivative is tanh."""
    # The forms with `abs` and `logaddexp` have wrong second derivatives at 0 and at large |a|.
    return softplus(2 * a, threshold=40) - a


def evaluate_resnet(network: NetworkWeights, s: Tensor) -> tuple[Tensor, list[Tensor]]:
    """Return the ResNet's output u_M at `s`, and the pre-activation a_i of each layer."""
    h = 1 / (len(network.layer_weights) - 1)
    preactivations = [linear(s, network.layer_weights[0], network.layer_biases[0])]
    u = apply_activation(preactivations[0])
    for weight, bias in zip(network.layer_weights[1:], network.layer_biases[1:], strict=True):
        preactivations.append(linear(u, weight, bias))
        u = u + h * apply_activation(preactivations[-1])
    return u, preactivations


def evaluate_potential(weights: Sequence[Tensor], factored: bool, s: Tensor) -> Tensor:
    """Return Φ(s) without its constant term."""
    if (dtype := get_matmul_dtype(s)) != s.dtype:
        return evaluate_potential([w.to(dtype) for w in weights], factored, s.to(dtype)).to(s)
    network = unpack_weights(weights)
    projected = linear(s, network.quadratic)
    quadratic_form = (projected * (projected if factored else s)).sum(-1)
    u, _ = evaluate_resnet(network, s)
    return u @ network.output[0] + quadratic_form / 2 + s @ network.linear[0]


def get_mask(context: Tensor | None, d: int, masked: bool) -> Tensor | None:
    """Return the mask in the last `d` columns of `context`, or None unless `masked`."""
    if not masked:
        return None
    assert context is not None
    return (context[..., -d:] != 0).to(context.dtype)


def apply_mask(values: Tensor, mask: Tensor | None) -> Tensor:
    """Return `values` with zeros in the held coordinates."""
    return values if mask is None else values * mask


def evaluate_network(
    network: NetworkWeights, factored: bool, s: Tensor, d: int, mask: Tensor | None
) -> NetworkTerms:
    """Return Φ's gradient in (x, t), the first `d` + 1 columns of `s`, and its intermediates."""
    quadratic, layers = network.quadratic, network.layer_weights
    h = 1 / (len(layers) - 1)
    _, preactivations = evaluate_resnet(network, s)
    slopes = [a.tanh() for a in preactivations]
    z = [network.output]
    for i in range(len(layers) - 1, 0, -1):
        z.insert(0, z[0] + h * (slopes[i] * z[0]) @ layers[i])
    projected = linear(s, quadratic)
    gradient = (slopes[0] * z[0]) @ layers[0] + (projected @ quadratic if factored else projected)
    gradient = (gradient + network.linear)[:, : d + 1]
    if mask is not None:
        gradient = torch.cat([gradient[:, :d] * mask, gradient[:, d:]], 1)
    return NetworkTerms(gradient, slopes, z)


def compute_factors(terms: NetworkTerms) -> list[Tensor]:
    """Return each c_i = h_i σ″(a_i) z_(i+1). The Laplacian is the sum of c_i S_i, and Q's trace."""
    h = 1 / (len(terms.slopes) - 1)
    first, *others = (
        (1 - slope**2) * z for slope, z in zip(terms.slopes, terms.state_gradients, strict=True)
    )
    return [first, *(h * factor for factor in others)]


def compute_squared_norms(
    network: NetworkWeights, slopes: list[Tensor], d: int, mask: Tensor | None
) -> list[Tensor]:
    """Return each S_i = rowsum(P_i²), which is nearly all of the Laplacian's cost."""
    layers = network.layer_weights
    h, spatial_weight = 1 / (len(layers) - 1), layers[0][:, :d]
    squares = spatial_weight.square()
    norms = [squares.sum(1) if mask is None else linear(mask, squares)]
    jacobian = slopes[0][:, None, :] * spatial_weight.T.contiguous()
    if mask is not None:
        jacobian = jacobian * mask[:, :, None]
    for i in range(1, len(layers)):
        p = linear(jacobian, layers[i])
        norms.append((p * p).sum(1))
        if i + 1 < len(layers):
            jacobian = jacobian + h * slopes[i][:, None, :] * p
    return norms


def compute_quadratic_trace(
    network: NetworkWeights, factored: bool, d: int, mask: Tensor | None
) -> Tensor:
    """Return the trace of Q's spatial block or, for each row, of the part that `mask` selects."""
    quadratic = network.quadratic
    diagonal = quadratic[:, :d].square().sum(0) if factored else quadratic.diagonal()[:d]
    return apply_mask(diagonal, mask).sum(-1)


def compute_gradient_and_laplacian(
    weights: Sequence[Tensor],
    factored: bool,
    s: Tensor,
    d: int,
    return_laplacian: bool,
    masked: bool,
) -> tuple[Tensor, Tensor | None]:
    """Return Φ's gradient in (x, t) and its Laplacian in x, the first `d` columns of `s`."""
    if (dtype := get_matmul_dtype(s)) != s.dtype:
        gradient, laplacian = compute_gradient_and_laplacian(
            [weight.to(dtype) for weight in weights],
            factored,
            s.to(dtype),
            d,
            return_laplacian,
            masked,
        )
        return gradient.to(s), None if laplacian is None else laplacian.to(s)

    network, mask = unpack_weights(weights), get_mask(s, d, masked)
    terms = evaluate_network(network, factored, s, d, mask)
    if not return_laplacian:
        return terms.gradient, None
    laplacian = compute_quadratic_trace(network, factored, d, mask)
    norms = compute_squared_norms(network, terms.slopes, d, mask)
    for factor, norm in zip(compute_factors(terms), norms, strict=True):
        laplacian = laplacian + (factor * norm).sum(1)
    return terms.gradient, laplacian


def concatenate_inputs(x: Tensor, t: Tensor | float, context: Tensor | None) -> Tensor:
    """Return the network's input s = (x, t, context)."""
    time = t[:, None] if isinstance(t, Tensor) else torch.full_like(x[:, :1], t)
    return torch.cat([x, time] if context is None else [x, time, context], 1)


def zero_nonfinite_rows(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mask of finite rows, and `rows` with the others set to zero.

    In autograd, one NaN row would otherwise make the gradient of every weight NaN.
    """
    is_finite = rows.isfinite().all(1)
    return is_finite, torch.where(is_finite[:, None], rows, 0)


def mask_with_nan(is_valid: Tensor, values: Tensor) -> Tensor:
    """Return `values` with NaN in the rows where `is_valid` is false."""
    return torch.where(is_valid[(..., *[None] * (values.ndim - 1))], values, math.nan)


def compute_derivatives(inputs: Inputs, options: DerivativeOptions) -> Derivatives:
    """Return Φ's gradient and Laplacian at `inputs.x` and `inputs.times`."""
    assert inputs.times is not None
    is_finite, s = zero_nonfinite_rows(concatenate_inputs(inputs.x, inputs.times, inputs.context))
    gradient, laplacian = compute_gradient_and_laplacian(
        inputs.weights,
        options.factored,
        s,
        inputs.x.shape[1],
        return_laplacian=True,
        masked=options.masked,
    )
    assert laplacian is not None
    return Derivatives(mask_with_nan(is_finite, gradient), mask_with_nan(is_finite, laplacian))


def compute_value(inputs: Inputs, options: DerivativeOptions) -> PotentialValue:
    """Return Φ without its constant term, and its gradient, at `inputs.x` and `inputs.times`."""
    assert inputs.times is not None
    is_finite, s = zero_nonfinite_rows(concatenate_inputs(inputs.x, inputs.times, None))
    value = evaluate_potential(inputs.weights, options.factored, s)
    gradient, _ = compute_gradient_and_laplacian(
        inputs.weights, options.factored, s, inputs.x.shape[1], return_laplacian=False, masked=False
    )
    return PotentialValue(mask_with_nan(is_finite, value), mask_with_nan(is_finite, gradient))


def interpolate_hermite(knots: Tensor, tangents: Tensor, fractions: Tensor) -> Tensor:
    """Evaluate the cubic spline through `knots`, (rows, steps + 1, d), at each row's fraction."""
    steps = knots.shape[1] - 1
    step = (fractions * steps).floor().clamp(max=steps - 1)
    theta = (fractions * steps - step)[:, None]
    ends = step.long()[:, None, None] + torch.arange(2, device=knots.device)[:, None]
    ends = ends.expand(-1, -1, knots.shape[2])
    (z0, z1), (v0, v1) = knots.gather(1, ends).unbind(1), tangents.gather(1, ends).unbind(1)
    tangent_term = theta * (1 - theta) * ((1 - theta) * v0 - theta * v1)
    return z0 + theta**2 * (3 - 2 * theta) * (z1 - z0) + tangent_term


def take_rk4_step(
    inputs: Inputs, options: FixedStepOptions, t: Tensor | float, dt: float
) -> tuple[Tensor, list[Stage]]:
    """Advance `inputs.x` from time `t` by `dt`; return the end point and the four stages."""
    start = end = velocity = inputs.x
    stages = []
    for offset, weight in zip(RK4_OFFSETS, RK4_WEIGHTS, strict=True):
        position = start + offset * dt * velocity if offset else start
        s = concatenate_inputs(position, t + offset * dt, inputs.context)
        gradient, laplacian = compute_gradient_and_laplacian(
            inputs.weights,
            options.factored,
            s,
            start.shape[1],
            options.trace == "rk4",
            options.masked,
        )
        velocity = -gradient[:, :-1]
        end = end + weight * dt * velocity
        stages.append(Stage(position, gradient, laplacian))
    return end, stages


def compute_normal_log_prob(z: Tensor, mask: Tensor | None = None) -> Tensor:
    """Return the standard normal log-density of each row of `z`, without its held coordinates."""
    count = z.shape[-1] if mask is None else mask.sum(-1)
    return -(apply_mask(z, mask).square().sum(-1) + count * math.log(2 * math.pi)) / 2


def solve(inputs: Inputs, options: FixedStepOptions) -> Solution:
    """Integrate `inputs.x` from `options.t0` to `options.t1` with equal RK4 steps."""
    x, context, random_fractions, weights = inputs
    d, t0, t1 = x.shape[1], options.t0, options.t1
    dt = (t1 - t0) / options.steps
    is_finite, rows = zero_nonfinite_rows(x if context is None else torch.cat([x, context], 1))
    z, context = rows[:, :d], None if context is None else rows[:, d:]

    def evaluate_at(z: Tensor, t: Tensor | float, return_laplacian: bool) -> tuple[Tensor, Any]:
        s = concatenate_inputs(z, t, context)
        return compute_gradient_and_laplacian(
            weights, options.factored, s, d, return_laplacian, options.masked
        )

    logdet = transport = hjb = torch.zeros_like(z[:, 0])
    knots, tangents, positions, gradients, laplacians = [], [], [], [], []
    for step in range(options.steps):
        z, stages = take_rk4_step(Inputs(z, context, None, weights), options, t0 + step * dt, dt)
        if options.nodes:
            knots.append(stages[0].position)
            tangents.append(-dt * stages[0].gradient[:, :d])
        for weight, (position, gradient, laplacian) in zip(RK4_WEIGHTS, stages, strict=True):
            if laplacian is not None:
                logdet = logdet - weight * dt * laplacian
                laplacians.append(laplacian)
            if options.return_costs:
                kinetic = gradient[:, :d].square().sum(1) / 2
                transport = transport + weight * abs(dt) * kinetic
                hjb = hjb + weight * abs(dt) * (gradient[:, d] - kinetic).abs()
            if options.return_stages:
                positions.append(position)
                gradients.append(gradient)

    if options.nodes:
        end_gradient, _ = evaluate_at(z, t1, return_laplacian=False)
        path = torch.stack([*knots, z], 1), torch.stack([*tangents, -dt * end_gradient[:, :d]], 1)
        if random_fractions is None:
            gauss_fractions, node_weights = get_gauss_rule(options.nodes)
            fractions = [torch.full_like(logdet, fraction) for fraction in gauss_fractions]
        else:
            fractions = list(random_fractions.unbind(1))
            node_weights = [1 / options.nodes] * options.nodes
        for fraction, weight in zip(fractions, node_weights, strict=True):
            position, t = interpolate_hermite(*path, fraction), t0 + fraction * (t1 - t0)
            _, node_laplacian = evaluate_at(position, t, return_laplacian=True)
            laplacians.append(node_laplacian)
            logdet = logdet - weight * (t1 - t0) * node_laplacian
    if options.add_base_log_prob:
        logdet = logdet + compute_normal_log_prob(z, get_mask(context, d, options.masked))

    solution = Solution(
        z=z,
        logdet=logdet if options.trace != "none" else None,
        transport=transport if options.return_costs else None,
        hjb=hjb if options.return_costs else None,
        positions=torch.stack([*positions, z], 1) if positions else None,
        gradients=torch.stack(gradients, 1) if gradients else None,
        laplacians=torch.stack(laplacians, 1) if options.return_laplacians else None,
    )
    results: list[Any] = [None if t is None else mask_with_nan(is_finite, t) for t in solution]
    return Solution(*results)
