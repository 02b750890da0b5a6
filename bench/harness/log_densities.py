"""Targets for variational inference, with their exact or precisely computed log Z."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

SCHOOL_EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])  # Rubin (1981)
SCHOOL_ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])
RING_RADIUS, RING_WIDTH = 3.0, 0.2
MODE_WEIGHTS = torch.tensor([1.0, 2, 3, 1, 2, 3, 1, 3]) / 16
MODE_ANGLES = torch.arange(8) * math.pi / 4
MODE_CENTERS, MODE_WIDTH = 5 * torch.stack([MODE_ANGLES.cos(), MODE_ANGLES.sin()], 1), 0.4


class LogDensityTarget(NamedTuple):
    log_density: Callable[[Tensor], Tensor]
    features: int
    compute_log_z: Callable[[], float] = lambda: 0.0


def compute_normal_log_prob(x: Tensor, log_scale: Tensor | float = 0.0) -> Tensor:
    log_scale = torch.as_tensor(log_scale)
    return -((x * (-log_scale).exp()) ** 2) / 2 - log_scale - math.log(2 * math.pi) / 2


def evaluate_funnel(x: Tensor) -> Tensor:
    """Neal's funnel: v ~ N(0, 3²) is the first coordinate, and the others are N(0, exp v)."""
    others = compute_normal_log_prob(x[:, 1:], x[:, :1] / 2).sum(1)
    return compute_normal_log_prob(x[:, 0], math.log(3)) + others


def evaluate_banana(x: Tensor) -> Tensor:
    """x₀ ~ N(0, 2²), and x₁ ~ N(x₀² / 2, 0.5²)."""
    second = compute_normal_log_prob(x[:, 1] - x[:, 0] ** 2 / 2, math.log(0.5))
    return compute_normal_log_prob(x[:, 0], math.log(2)) + second


def evaluate_ring(x: Tensor) -> Tensor:
    radial = compute_normal_log_prob(x.norm(dim=1) - RING_RADIUS, math.log(RING_WIDTH))
    return radial - math.log(2 * math.pi * RING_RADIUS)


def evaluate_mixture(x: Tensor) -> Tensor:
    """Eight Gaussians of unequal weights on a circle, 9.6 standard deviations apart."""
    components = compute_normal_log_prob(x[:, None] - MODE_CENTERS, math.log(MODE_WIDTH)).sum(2)
    return (components + MODE_WEIGHTS.log()).logsumexp(1)


def _compute_school_log_prior(log_tau: Tensor) -> Tensor:
    """τ is half-Cauchy with scale 5."""
    return math.log(2 / (5 * math.pi)) - (log_tau.exp() / 5).square().log1p() + log_tau


def evaluate_eight_schools(x: Tensor) -> Tensor:
    """The centered parametrization (θ₁ … θ₈, μ, log τ), with μ ~ N(0, 5²)."""
    theta, mu, log_tau = x.split([8, 1, 1], 1)
    prior = compute_normal_log_prob(mu, math.log(5)) + _compute_school_log_prior(log_tau)
    likelihood = compute_normal_log_prob(SCHOOL_EFFECTS - theta, SCHOOL_ERRORS.log())
    return prior[:, 0] + (compute_normal_log_prob(theta - mu, log_tau) + likelihood).sum(1)


def compute_eight_schools_log_z() -> float:
    """Integrates θ and μ in closed form, and log τ on a grid."""
    spacing = 0.02
    log_tau = torch.arange(-20, 10, spacing, dtype=torch.float64)
    covariances = (SCHOOL_ERRORS**2 + (2 * log_tau[:, None]).exp()).diag_embed() + 25
    marginal = torch.distributions.MultivariateNormal(log_tau.new_zeros(8), covariances)
    log_terms = marginal.log_prob(SCHOOL_EFFECTS.double()) + _compute_school_log_prior(log_tau)
    return float(log_terms.logsumexp(0)) + math.log(spacing)


@functools.cache
def _make_signed_design() -> Tensor:
    """Returns 100 rows of 20 correlated predictors, each row multiplied by its label, ±1."""
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(101, 21, generator=generator)
    design, coefficients = noise[1:, 1:] + noise[1:, :1], noise[0, 1:] / 2
    labels = torch.bernoulli((design @ coefficients).sigmoid(), generator=generator)
    return design * (2 * labels[:, None] - 1)


def evaluate_logistic_regression(x: Tensor) -> Tensor:
    """The coefficients have independent N(0, 2.5²) priors."""
    likelihood = logsigmoid(x @ _make_signed_design().to(x).T).sum(1)
    return likelihood + compute_normal_log_prob(x, math.log(2.5)).sum(1)


def compute_logistic_regression_log_z(sample_count: int = 20_000, round_count: int = 50) -> float:
    """Uses importance sampling from a Gaussian, which the first rounds fit and widen."""
    generator, log_weights = torch.Generator().manual_seed(0), []
    mean, factor = torch.zeros(20, dtype=torch.float64), torch.eye(20, dtype=torch.float64)
    for index in range(-20, round_count):
        noise = torch.randn(sample_count, 20, generator=generator, dtype=torch.float64)
        x = mean + noise @ factor.T
        log_q = compute_normal_log_prob(noise).sum(1) - factor.diagonal().log().sum()
        log_ratios = evaluate_logistic_regression(x) - log_q
        if index >= 0:
            log_weights.append(log_ratios)
            continue
        weights = (log_ratios * min(1, 2 ** ((index + 5) / 3))).softmax(0)
        mean, factor = weights @ x, torch.linalg.cholesky(1.1 * x.T.cov(aweights=weights))
    return float(torch.cat(log_weights).logsumexp(0)) - math.log(sample_count * round_count)


TARGETS = {
    "funnel": LogDensityTarget(evaluate_funnel, 10),
    "banana": LogDensityTarget(evaluate_banana, 2),
    "ring": LogDensityTarget(evaluate_ring, 2),
    "mixture": LogDensityTarget(evaluate_mixture, 2),
    "eight schools": LogDensityTarget(evaluate_eight_schools, 10, compute_eight_schools_log_z),
    "logistic regression": LogDensityTarget(
        evaluate_logistic_regression, 20, compute_logistic_regression_log_z
    ),
}
