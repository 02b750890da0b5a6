"""Estimates the origin and the unit of length in which the value network is trained."""

import contextlib
import math
from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._utils.errors import InputValueError
from otflow_ext.mfg._costs import L2
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._densities import sample_density
from otflow_ext.mfg._dilation import Dilation
from otflow_ext.mfg._problem import Problem, compute_gradient

_SAMPLE_ROWS = 4096
_ENDPOINT_ROWS, _ENDPOINT_ITERATIONS = 256, 60
_NORMALIZED_LENGTH = 1.7  # the problem's typical length, divided by `Normalization.scale`


class Normalization(NamedTuple):
    center: Tensor
    scale: float  # the network's unit of length
    initial_scale: float  # the typical length of the initial density, times `dilation.growth`
    path_center: Tensor  # the typical agent's likely position at t = ½
    drift: Tensor  # and its velocity
    dilation: Dilation


def estimate_normalization(problem: Problem, deadline: Deadline) -> Normalization:
    """Estimate the normalization from initial samples, target samples and likely endpoints."""
    initial_chunks, scores = [], []
    target_chunks: dict[int, list[Tensor]] = defaultdict(list)
    for row_count in deadline.shorten(0.5).iterate_chunk_sizes(_SAMPLE_ROWS, problem.features):
        initial_chunks.append(x := problem.sample_positions(row_count))
        leaf = x.clone().requires_grad_()
        scores.append(compute_gradient(problem.initial.log_prob(leaf), leaf))
        for index, term in enumerate(problem.target_terms):
            with contextlib.suppress(TypeError):  # The target of KL need not implement `sample`.
                points = sample_density(term.label, term.target, row_count).to(x)
                target_chunks[index].append(points)
    x = torch.cat(initial_chunks)
    endpoints = estimate_endpoints(problem, x[:_ENDPOINT_ROWS], deadline)
    samples = [x, endpoints, *map(torch.cat, target_chunks.values())]
    low, high = torch.cat([*map(_compute_central_interval, samples)]).aminmax(dim=0)
    radius, initial_radius = float((high - low).max()) / 2, _compute_width(x) / 2
    # For each coordinate, the length over which the initial density changes: σ for a Gaussian.
    lengths = 1 / torch.cat(scores).nan_to_num().abs().quantile(0.68, dim=0)
    # A geometric mean: a larger scale loses the density's detail, a smaller one saturates tanh.
    scale = math.sqrt(radius * min(radius, float(lengths.min()))) / _NORMALIZED_LENGTH
    initial_scale = math.sqrt(initial_radius * min(initial_radius, float(lengths.max())))
    if not (scale > 0 and initial_scale > 0):
        raise InputValueError(f"initial is too narrow for {problem.dtype}: all samples are equal")
    dilation = Dilation()
    if problem.diffusion:
        dilation = _estimate_dilation(problem, endpoints, lengths.clamp(max=radius))
        length = min(radius, float(lengths.min())) * dilation.growth
        scale = math.sqrt(max(radius, length) * length) / _NORMALIZED_LENGTH
        initial_scale *= dilation.growth
    drift = _compute_central_interval(endpoints - x[:_ENDPOINT_ROWS]).mean(0)
    path_center = _compute_central_interval(x).mean(0) + drift / 2
    return Normalization((low + high) / 2, scale, initial_scale, path_center, drift, dilation)


def _estimate_dilation(problem: Problem, endpoints: Tensor, lengths: Tensor) -> Dilation:
    """Fit an isotropic Gaussian game to `lengths` and to the terminal costs' curvature."""
    weight, curvature = problem.transport_weight, torch.zeros_like(lengths)
    shift = lengths * torch.randn_like(endpoints).sign()
    x = torch.cat([endpoints + shift, endpoints - shift]).requires_grad_()
    for term in problem.terminal_terms:
        if not isinstance(term, L2):  # Its curvature depends on the density.
            field = term.evaluate_field(x, torch.ones_like(x[:, 0]))
            cost = term.weight * term.compute_cost(field, field.new_zeros(())).value
            above, below = compute_gradient(cost, x).chunk(2)
            curvature += ((above - below) / (2 * shift)).nan_to_num().mean(0)
    stiffness = float((curvature.clamp(min=0) / weight).log1p().mean().exp())
    variance, kl_weight = float(lengths.log().mean().exp()) ** 2, problem.kl_weight / weight
    return Dilation.from_gaussian_game(variance, problem.diffusion, stiffness, kl_weight)


def _compute_central_interval(x: Tensor) -> Tensor:
    """Return each column's quantiles at a Gaussian's ±1σ. Unlike σ, they suit heavy tails."""
    return x.quantile(x.new_tensor([0.16, 0.84]), dim=0)


def _compute_width(x: Tensor) -> float:
    return float(_compute_central_interval(x).diff(dim=0).max())


def estimate_endpoints(problem: Problem, x: Tensor, deadline: Deadline) -> Tensor:
    """Minimize each agent's cost over straight paths from `x`, at constant density."""
    log_density = problem.initial.log_prob(x).detach().to(x)
    width = _compute_width(x)
    shift = torch.zeros_like(x, requires_grad=True)
    # Rprop adapts a step size for each coordinate of each agent, whatever the scale of the costs.
    optimizer = torch.optim.Rprop([shift], lr=0.1, step_sizes=(1e-3, 100))
    # Rprop can move a point outside a cost's domain; on ValueError keep the last `shift`.
    with contextlib.suppress(ValueError):
        for _ in range(_ENDPOINT_ITERATIONS):
            if not deadline.remaining_seconds:
                break
            cost = problem.transport_weight * (width * shift).square().sum() / 2
            for term in problem.terms:
                t = 0.5 if term.is_running else 1.0
                field = term.evaluate_field(x + t * width * shift, torch.full_like(log_density, t))
                cost = cost + term.weight * term.compute_cost(field, log_density).value.sum()
            shift.grad = torch.autograd.grad(cost, shift)[0].nan_to_num()
            optimizer.step()
    return x + width * shift.detach()
