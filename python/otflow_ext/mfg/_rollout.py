"""Integrates agents' paths under a value network, with their costs and HJB residuals.

With diffusion ν, the density also moves along the deterministic velocity u = v − ν∇log ρ, and

    ∫∫½|v|² ρ = ∫∫½|u|² ρ − ν E[logdet(1)] + ½ν² ∫I dt,
    I = E|∇log ρ|² = E[−2ΔΨ − |∇Ψ|²] + E|∇Ψ − ∇log ρ|²  for any Ψ.

The paths here are those of u. Their cost omits the last term, so it is a lower bound, which
training maximizes in Ψ. `_diffusion.py` measures that term.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from otflow_ext._ops.reference import RK4_OFFSETS, RK4_WEIGHTS
from otflow_ext._utils.torch_compat import multiply_matrices
from otflow_ext.mfg._costs import Term
from otflow_ext.mfg._deferred_checks import are_checks_deferred, check_condition
from otflow_ext.mfg._densities import compute_log_density
from otflow_ext.mfg._errors import DivergenceError
from otflow_ext.mfg._problem import Agents, Problem
from otflow_ext.mfg._value_network import ValueNetwork

# In normalized units. Beyond it a cost could overflow, and the error would name the user's cost.
_MAX_DISTANCE = 1e6


class Rollout(NamedTuple):
    """The costs and residuals of each agent.

    Φ + a + b·t has the same velocity as Φ. Residuals are therefore centered on their means, so
    that training need not learn a and b; `ValueNetwork.add_offset` sets them afterwards. With a
    `TimeQuadratic` that holds for any function of t, and the mean is that of each stage.
    """

    costs: dict[str, Tensor]  # weighted, by term name
    running_residual: Tensor  # ∫|−∂ₜΦ + |∇Φ|² / (2 transport_weight) − δF/δρ| dt
    mean_residual: Tensor  # that integrand's signed mean over agents, and over time or by stage
    centered_residual: Tensor  # `running_residual` centered at each time; see `simulate_agents`
    endpoints: Tensor  # normalized
    terminal_derivative: Tensor  # δG/δρ, plus transport_weight · ν log ρ
    density_loss: Tensor | None  # what Ψ minimizes: −∫E[−2ΔΨ − |∇Ψ|²] dt, in normalized units

    def compute_terminal_residual(self, network: ValueNetwork) -> Tensor:
        return self.terminal_derivative - network.compute_terminal_value(self.endpoints)

    def compute_loss(
        self, network: ValueNetwork, hjb_weight: float, terminal_hjb_weight: Tensor | float
    ) -> Tensor:
        """Return the mean cost plus the weighted mean absolute residuals."""
        loss = functools.reduce(torch.add, self.costs.values())
        if hjb_weight:
            loss = loss + hjb_weight * self.running_residual
        if isinstance(terminal_hjb_weight, Tensor) or terminal_hjb_weight:
            residual = self.compute_terminal_residual(network)
            loss = loss + terminal_hjb_weight * (residual - residual.mean()).abs()
        return loss.mean()


class _Hamiltonian(torch.autograd.Function):
    """½|∇ₓΦ|² − ∂ₜΦ. Its backward makes one pass over `gradients`, where autograd makes five."""

    @staticmethod
    def forward(ctx: Any, gradients: Tensor) -> Tensor:
        ctx.save_for_backward(gradients)
        coefficients = gradients.new_full(gradients.shape[-1:], 0.5)
        coefficients[-1].zero_()  # In torch 2.11, assigning a number copies it from the host.
        return multiply_matrices(gradients.square(), coefficients) - gradients[..., -1]

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Tensor:
        (gradients,) = ctx.saved_tensors
        result = gradients * cotangent[..., None]
        result[..., -1] = -cotangent
        return result


class _StageRule(NamedTuple):
    """RK4's stages as a quadrature rule on [0, 1]."""

    times: Tensor
    weights: Tensor
    integration_matrix: Tensor  # maps derivatives at the stages to integrals up to each stage


@functools.cache  # A CUDA graph may hold the address of any entry.
@torch.inference_mode(False)
def build_stage_rule(steps: int, dtype: torch.dtype, device: torch.device) -> _StageRule:
    offsets = torch.tensor(RK4_OFFSETS, dtype=dtype, device=device).repeat(steps) / steps
    weights = offsets.new_tensor(RK4_WEIGHTS).repeat(steps) / steps
    step_indices = torch.arange(4 * steps, device=device) // 4
    matrix = (step_indices[:, None] < step_indices) * weights[:, None] + offsets[1:].diag(1)
    return _StageRule(step_indices.to(dtype) / steps + offsets, weights, matrix)


def _accumulate_costs(
    costs: dict[str, Tensor],
    terms: list[Term],
    positions: Tensor,
    log_density: Tensor,
    times: Tensor,
    weights: Tensor,
    exact_costs: bool = False,
) -> Tensor:
    """Add each term's quadrature over `times` to `costs`, and return the weighted sum of δ𝓒/δρ.

    `positions` has shape (agents, times, d), and `log_density` has shape (agents, times).
    """
    x, t = positions.flatten(0, 1), times.expand(len(positions), -1).flatten()
    total_derivative = torch.zeros_like(log_density)
    for term in terms:
        field = term.evaluate_field(x, t)
        value, derivative = term.compute_cost(field, log_density.flatten())
        if exact_costs:
            value = term.compute_exact_cost(field, log_density.flatten())
        cost = multiply_matrices(value.reshape_as(log_density), term.weight * weights)
        costs[term.name] = costs[term.name] + cost if term.name in costs else cost
        total_derivative = total_derivative.add(
            derivative.reshape_as(log_density), alpha=term.weight
        )
    return total_derivative


def _accumulate_running_costs(
    costs: dict[str, Tensor],
    problem: Problem,
    network: ValueNetwork,
    y: Tensor,
    laplacians: Tensor,
    initial_log_density: Tensor,
    rule: _StageRule,
) -> Tensor:
    """Add the running costs at the stages `y` to `costs`. Return δF/δρ for each unit of phase."""
    times, weights, integration_matrix = rule
    integrals = multiply_matrices(laplacians, integration_matrix)
    log_density = torch.add(initial_log_density[:, None], integrals, alpha=network.duration)
    if problem.diffusion:  # The stages are equally spaced in the phase s, and dt = r² ds.
        times = network.dilation.to_time(times)
        factors = network.dilation.compute_factor(times)
        log_density = log_density - problem.features * (factors / factors[0]).log()
        weights = weights * factors.square()
    x = network.denormalize_position(y, times)
    derivative = _accumulate_costs(costs, problem.running_terms, x, log_density, times, weights)
    return derivative * factors.square() if problem.diffusion else derivative


def simulate_agents(
    problem: Problem,
    network: ValueNetwork,
    agents: Agents,
    steps: int,
    exact_costs: bool = False,
    center_residual: bool = False,
) -> Rollout:
    """Move `agents` from t = 0 to 1 in `steps` RK4 steps.

    Args:
        exact_costs: Use `Term.compute_exact_cost` instead of the training costs.
        center_residual: Compute `Rollout.centered_residual`, which is otherwise zero.
    """
    is_time_varying = network.time_quadratic is not None
    return_stages = center_residual or is_time_varying or bool(problem.running_terms)
    start = network.normalize_position(agents.x, 0)
    path = network.solve_path(start, steps, 0, 1, True, return_stages)
    y, positions, transport = path.z, path.positions, path.transport
    if return_stages:
        rule = build_stage_rule(steps, y.dtype, y.device)
        weights, hamiltonian = rule.weights, _Hamiltonian.apply(path.gradients)
    if is_time_varying:
        kinetic_energy = hamiltonian + path.gradients[..., -1]
        transport = network.duration * multiply_matrices(kinetic_energy, weights)
    is_bounded = (transport.max() < _MAX_DISTANCE**2) & path.logdet.sum().isfinite()
    if not check_condition(is_bounded):
        raise DivergenceError(f"the paths diverge with steps={steps}")
    if are_checks_deferred():  # A user's cost must not receive the positions of divergent paths.
        y = torch.where(is_bounded, y, 0)
        positions = torch.where(is_bounded, positions, 0) if return_stages else None

    costs = {"transport": network.cost_unit * transport}
    if is_time_varying:
        frame_cost = network.compute_frame_value(start, 0) - network.compute_frame_value(y, 1)
        costs["transport"] = costs["transport"] + frame_cost
    mean_residual = centered_residual = y.new_zeros(())
    density_loss, logdet_weight = None, problem.transport_weight * problem.diffusion
    if return_stages:
        derivative = _accumulate_running_costs(
            costs, problem, network, positions[:, :-1], path.laplacians, agents.log_density, rule
        )
        if problem.diffusion:
            field, density_loss = _compute_diffusion_field(network, positions, weights)
            diffusion_cost = multiply_matrices(field, weights) - logdet_weight * path.logdet
            costs["transport"], derivative = costs["transport"] + diffusion_cost, derivative + field
        stage_residuals = network.cost_unit * network.duration * hamiltonian - derivative
        stage_means = stage_residuals.mean(0)
        mean_residual = stage_means if is_time_varying else stage_means @ weights
        residual = multiply_matrices((stage_residuals - mean_residual).abs(), weights)
        if center_residual:
            deviations = (stage_residuals - stage_means).abs()
            centered_residual = multiply_matrices(deviations, weights)
    else:
        residual = network.cost_unit * path.hjb

    x, one = network.denormalize_position(y, 1)[:, None], y.new_ones(1)
    log_density = (agents.log_density - path.logdet)[:, None]
    derivative = _accumulate_costs(
        costs, problem.terminal_terms, x, log_density, one, one, exact_costs
    )
    if problem.diffusion:
        derivative = derivative + logdet_weight * log_density
    return Rollout(
        costs, residual, mean_residual, centered_residual, y, derivative.squeeze(1), density_loss
    )


def _compute_diffusion_field(
    network: ValueNetwork, positions: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the running cost of diffusion for each unit of phase, and `Rollout.density_loss`.

    It is ½ transport_weight ν² (−2ΔΨ − |∇Ψ|²), plus the cost of the dilation's acceleration.
    Stages at the same time share one evaluation of Ψ. The two in the middle of a step have
    opposite errors, so it is at their mean.
    """
    density_network = network.density_network
    assert density_network is not None
    middles = (positions[:, 1::4] + positions[:, 2::4]) / 2
    y = torch.stack([positions[:, :-1:4], middles], 2).flatten(1, 2)
    y = torch.cat([y, positions[:, -1:]], 1)
    tau = network.duration * torch.linspace(-0.5, 0.5, y.shape[1], dtype=y.dtype, device=y.device)
    node_indices = torch.arange(1, len(weights) + 1, device=y.device) // 2

    gradient, laplacian = density_network.compute_derivatives(y, tau)
    unit = density_network.cost_unit
    bound = -2 / unit * laplacian - gradient.square().sum(-1)
    density_loss = -bound.mean(0).index_select(0, node_indices) @ weights
    if torch.is_grad_enabled():
        # Maximize over a term of Ψ that is linear in y at each time. Otherwise the agents would
        # lower the bound by moving away from a Ψ that lags behind them.
        mean = gradient.detach().mean(0)
        bound = bound + ((2 * gradient - mean) * mean).sum(-1)
    field = (network.diffusion * unit / network.scale) ** 2 / 2 * bound
    field = field + (network.scale * network.dilation.log_range) ** 2 / 8 * y.square().sum(-1)
    return network.transport_weight * field.index_select(1, node_indices), density_loss


def compute_flow_log_density(
    problem: Problem, network: ValueNetwork, x: Tensor, t: float, steps: int
) -> Tensor:
    """Return log ρ(x, t), or −∞ where the backward path diverges, since no agent arrives there."""
    path = network.solve_path(network.normalize_position(x, t), steps, t, 0, False, False)
    log_density = compute_log_density(problem.initial, network.denormalize_position(path.z, 0))
    return (log_density + path.logdet).nan_to_num(-math.inf, posinf=-math.inf, neginf=-math.inf)
