"""Finds the location, the scale and the modes of a target, by fitting Gaussians from many starts.

Each Gaussian maximizes its own ELBO, with Newton steps in its whitened coordinates. Unlike the
Laplace approximation, this works for a funnel, whose mode is far from its mass. All tensors are
float64, and the Gaussians are over the unbounded coordinates of `BoxMap`.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._utils.errors import InputValueError
from otflow_ext._variational.target import OUTSIDE_PENALTY, Target, compute_elbo

_ROW_COUNT = 1024  # of each Newton iteration, over all starts
_MIN_START_COUNT = 2
_MAX_NEWTON_ITERATIONS = 100
_MIN_CURVATURE, _MAX_CURVATURE = 1 / 16, 1e8  # A scale changes by at most 4× or 1e-4× in a step.
_MIN_GAIN = 0.03  # nats
_MAX_REFINEMENTS, _MIN_REFINEMENT_GAIN = 20, 0.5
_MAX_GRADIENT_RATIO = 10.0  # of a row's gradient norm to the median
_MIN_STEP_SIZE = 1e-9
_MAX_SCALE = 1e30
_START_DISTANCES = (0.5, 20.0)  # from the origin, in each coordinate
_RESTART_DISTANCES = (2.0, 50.0)  # from the best Gaussian, in its standard deviations
_SUPPORT_SCALES = (1.0, 0.1, 10.0, 1e-2, 1e2, 1e-4, 1e3, 1e4, 1e6)
_NARROW_START_SCALE = 1e-4  # A wider start can overflow an exponential, and then cannot recover.
_MIN_MIXTURE_GAIN = 0.1  # nats
_MIN_COMPONENT_WEIGHT = 1e-4  # relative to the largest
_TRUNCATION_LEVEL = 0.95  # the quantile at which importance weights are truncated


class BoxMap:
    """Maps unbounded coordinates into `bounds`, with an exponential or a sigmoid in each column."""

    def __init__(self, bounds: Tensor) -> None:
        has_low, has_high = bounds.isfinite().unbind()
        low, high = bounds.unbind()
        self._is_bounded, self._is_interval = has_low | has_high, has_low & has_high
        self._origin = torch.where(has_low, low, torch.where(has_high, high, 0))
        self._width = torch.where(self._is_interval, high - low, torch.where(has_high, -1.0, 1.0))

    def decode(self, u: Tensor) -> tuple[Tensor, Tensor]:
        """Returns x and log |det ∂x/∂u|."""
        if not self._is_bounded.any():
            return u, u.new_zeros(u.shape[:-1])
        bounded = torch.where(self._is_bounded, u, 0)
        log_fraction = torch.where(self._is_interval, logsigmoid(bounded), bounded)
        log_slopes = log_fraction + torch.where(self._is_interval, logsigmoid(-bounded), 0)
        x = torch.where(self._is_bounded, self._origin + self._width * log_fraction.exp(), u)
        return x, (log_slopes + self._width.abs().log()).sum(-1)

    def encode(self, x: Tensor) -> Tensor:
        fraction = (x - self._origin) / self._width
        u = torch.where(self._is_interval, fraction.logit(), fraction.log())
        return torch.where(self._is_bounded, u, x)


class Gaussians(NamedTuple):
    """The distributions of `means + noise @ factors`, for standard normal noise."""

    means: Tensor  # (count, 1, features)
    factors: Tensor  # (count, features, features)

    def select(self, indices: Tensor) -> "Gaussians":
        return Gaussians(self.means[indices], self.factors[indices])

    def map_noise(self, noise: Tensor) -> Tensor:
        return self.means + noise @ self.factors

    def compute_logdets(self) -> Tensor:
        return torch.linalg.slogdet(self.factors).logabsdet[:, None]

    def compute_log_probs(self, u: Tensor) -> Tensor:
        """Returns each Gaussian's log-density at each row of the matrix `u`."""
        noise = (u - self.means) @ torch.linalg.inv_ex(self.factors).inverse
        log_probs = compute_normal_log_prob(noise) - self.compute_logdets()
        return log_probs.nan_to_num(-math.inf, -math.inf, -math.inf)


class TargetSamples(NamedTuple):
    """Approximate samples of a target, and its approximately normalized log-density at them."""

    points: Tensor
    log_probs: Tensor

    def sample_batch(self, row_count: int) -> "TargetSamples":
        indices = torch.randint(len(self.points), (row_count,), device=self.points.device)
        return TargetSamples(self.points[indices], self.log_probs[indices])


class Mixture(NamedTuple):
    """A weighted sum of Gaussians, mapped into the bounds by `box`."""

    gaussians: Gaussians
    weights: Tensor
    box: BoxMap
    is_gaussian: bool  # whether its best Gaussian alone has nearly the same ELBO

    def sample_components(self, min_row_count: int) -> tuple[Tensor, Tensor]:
        """Returns at least `min_row_count` rows, equally many of each Gaussian, and weights."""
        count, _, features = self.gaussians.means.shape
        pair_count = max(_get_pair_count(features), math.ceil(min_row_count / (2 * count)))
        u = self.gaussians.map_noise(_sample_matched_noise(self.gaussians, pair_count))
        x, _ = self.box.decode(u.flatten(0, 1))
        return x, self.weights.repeat_interleave(2 * pair_count) / (2 * pair_count)

    def resample_rows(self, target: Target, x: Tensor, weights: Tensor) -> TargetSamples:
        """Resamples the results of `sample_components` by their importance weights."""
        u, values = self.box.encode(x), target.evaluate(x)
        log_probs = self.gaussians.compute_log_probs(u) + self.weights.log()[:, None]
        log_ratios = values + self.box.decode(u)[1] - log_probs.logsumexp(0)
        is_finite = log_ratios.isfinite()
        x, values, weights, log_ratios = (t[is_finite] for t in (x, values, weights, log_ratios))
        log_z = (log_ratios + weights.log()).logsumexp(0)
        # Without truncation, a poor mixture would leave only a few distinct rows.
        ratios = (log_ratios - log_ratios.quantile(_TRUNCATION_LEVEL)).clamp(max=0).exp()
        indices = torch.multinomial(weights * ratios, len(x), replacement=True)
        return TargetSamples(x[indices], values[indices] - log_z)


def fit_mixture(target: Target, initial: Tensor | None, should_stop: Callable[[], bool]) -> Mixture:
    """Fits Gaussians from starts around `initial` or the origin, then around the best result.

    `should_stop` ends the Newton iterations early.
    """
    box, features = BoxMap(target.bounds), target.bounds.shape[1]
    centers = target.bounds.new_zeros(1, features) if initial is None else box.encode(initial)
    pair_count = _get_pair_count(features)
    count = max(_MIN_START_COUNT, _ROW_COUNT // (2 * pair_count))
    maximize_elbos = functools.partial(_maximize_elbos, target, box, should_stop)
    identities = torch.ones_like(centers).diag_embed()
    for scale in _SUPPORT_SCALES:
        origins = Gaussians(centers[:, None], scale * identities)
        narrow = origins._replace(factors=_NARROW_START_SCALE * origins.factors)
        starts = _concatenate(origins, narrow, _sample_starts(origins, count - 1, _START_DISTANCES))
        first, elbos = maximize_elbos(starts, pair_count)
        if len(elbos):
            break
    else:
        raise InputValueError(
            "log_density is -inf or NaN at every point that was tried; pass bounds that describe "
            "its support, or a point of the support as initial"
        )
    best, best_elbo = first.select(elbos.argmax()[None]), -math.inf
    # A fit to few rows stalls when one of them lands on a narrow peak. Continue with new noise.
    for _ in range(_MAX_REFINEMENTS):
        _check_scale(best)
        refined, elbos = maximize_elbos(best, max(pair_count, _ROW_COUNT // 2))
        if not (elbos > best_elbo + _MIN_REFINEMENT_GAIN).any():
            break
        best, best_elbo = refined, float(elbos[0])
    restarts = _sample_starts(best, count, _RESTART_DISTANCES)
    second, _ = maximize_elbos(restarts, pair_count)
    return _weight_components(target, box, _concatenate(first, best, second))


def _get_pair_count(features: int) -> int:
    return max(8, 2 * features)


def _concatenate(*groups: Gaussians) -> Gaussians:
    return Gaussians(*map(torch.cat, zip(*groups, strict=True)))


def _sample_starts(origins: Gaussians, count: int, distances: tuple[float, float]) -> Gaussians:
    """Returns copies of `origins`, displaced by multiples of their scale within `distances`."""
    starts = origins.select(torch.arange(count) % len(origins.means))
    low, high = map(math.log10, distances)
    multiples = torch.logspace(low, high, count).to(origins.means)
    means = starts.map_noise(multiples[:, None, None] * torch.randn_like(starts.means))
    return starts._replace(means=means)


def _check_scale(gaussians: Gaussians) -> None:
    if not max(gaussians.factors.abs().max(), gaussians.means.abs().max()) < _MAX_SCALE:
        raise InputValueError(
            f"log_density is not normalizable: the scale of its fit exceeds {_MAX_SCALE:g}; check "
            "its sign, and that it decreases along every feature that has no bounds"
        )


def _sample_matched_noise(gaussians: Gaussians, pair_count: int) -> Tensor:
    """Returns antithetic noise for each Gaussian, whose sample covariance is the identity."""
    count, _, features = gaussians.means.shape
    noise = torch.linalg.qr(gaussians.means.new_empty(count, pair_count, features).normal_()).Q
    return math.sqrt(pair_count) * torch.cat([noise, -noise], 1)


def _maximize_elbos(
    target: Target, box: BoxMap, should_stop: Callable[[], bool], starts: Gaussians, pair_count: int
) -> tuple[Gaussians, Tensor]:
    """Returns the fits of the `starts` that reach the support, and their ELBOs.

    Each start keeps its noise, so its objective is deterministic. A step that lowers the objective
    is rejected, and is retried with a smaller step size.
    """
    noise = _sample_matched_noise(starts, pair_count)

    def evaluate(gaussians: Gaussians, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the ELBOs, up to a constant, and the gradients in the whitened coordinates."""
        values, gradients = target.differentiate(
            gaussians.map_noise(noise).flatten(0, 1), box.decode
        )
        values = values.view(noise.shape[:2]) + gaussians.compute_logdets()
        gradients = gradients.view_as(noise) @ gaussians.factors.mT
        # A row outside the support acts as a steep quadratic, which moves the Gaussian inwards.
        gradients = torch.where(values.isfinite()[..., None], gradients, -OUTSIDE_PENALTY * noise)
        return compute_elbo(values, OUTSIDE_PENALTY), gradients

    fits = Gaussians(*map(torch.clone, starts))
    elbos, gradients = evaluate(fits, noise)
    step_sizes, is_active = torch.ones_like(elbos), elbos.isfinite()
    for _ in range(_MAX_NEWTON_ITERATIONS):
        if not len(indices := is_active.nonzero()[:, 0]) or should_stop():
            break
        sizes = step_sizes[indices]
        proposals, expected_gains = _take_newton_steps(
            fits.select(indices), noise[indices], gradients[indices], sizes
        )
        new_elbos, new_gradients = evaluate(proposals, noise[indices])
        is_accepted = new_elbos > elbos[indices]
        for current, new in zip(
            (*fits, elbos, gradients), (*proposals, new_elbos, new_gradients), strict=True
        ):
            current[indices[is_accepted]] = new[is_accepted]
        step_sizes[indices] = torch.where(is_accepted, (2 * sizes).clamp(max=1), sizes / 4)
        is_active[indices] = (expected_gains > _MIN_GAIN) & (sizes > _MIN_STEP_SIZE)
    return fits.select(elbos.isfinite()), elbos[elbos.isfinite()]


def _take_newton_steps(
    gaussians: Gaussians, noise: Tensor, gradients: Tensor, step_sizes: Tensor
) -> tuple[Gaussians, Tensor]:
    """Returns the updated Gaussians, and the first-order estimate of each ELBO's increase."""
    # Near a narrow peak with heavy tails, a few rows have gradients that would dominate. Only a
    # full step clips them, because the result need not be a direction of ascent.
    norms, sizes = gradients.norm(dim=2, keepdim=True), step_sizes[:, None, None]
    limits = _MAX_GRADIENT_RATIO * norms.median(1, keepdim=True).values
    gradients = torch.where((sizes == 1) & (norms > limits), gradients * limits / norms, gradients)
    # By Stein's identity, this is the mean Hessian of −log p in the whitened coordinates.
    hessians = (-noise.mT @ gradients / noise.shape[1]).nan_to_num(0, 1e150, -1e150)
    eigenvalues, bases = torch.linalg.eigh((hessians + hessians.mT) / 2)
    eigenvalues = eigenvalues[:, None]
    curvatures = eigenvalues.abs().clamp(min=_MIN_CURVATURE)
    slopes = gradients.mean(1, keepdim=True) @ bases
    shifts = sizes * slopes / curvatures
    log_scales = -sizes / 2 * eigenvalues.clamp(_MIN_CURVATURE, _MAX_CURVATURE).log()
    gains = (slopes * shifts + (1 - eigenvalues) * log_scales).sum((1, 2))
    factors = bases * log_scales.exp() @ bases.mT @ gaussians.factors
    return Gaussians(gaussians.map_noise(shifts @ bases.mT), factors), gains


def _weight_components(target: Target, box: BoxMap, gaussians: Gaussians) -> Mixture:
    """Weights each Gaussian by the mass of the target that it covers, on new samples.

    The denominator of the importance weights is the sum of all densities, so Gaussians that found
    the same mode share its mass.
    """
    count, _, features = gaussians.means.shape
    noise = _sample_matched_noise(gaussians, 2 * _get_pair_count(features))
    u = gaussians.map_noise(noise).flatten(0, 1)
    x, logdet = box.decode(u)
    target.check_results(x)
    values = (target.evaluate(x) + logdet).view(count, -1)
    own_log_probs = compute_normal_log_prob(noise) - gaussians.compute_logdets()
    log_sums = gaussians.compute_log_probs(u).logsumexp(0).view(count, -1).maximum(own_log_probs)
    log_masses = compute_elbo(values - log_sums, OUTSIDE_PENALTY)
    gain = log_masses.logsumexp(0) - compute_elbo(values - own_log_probs, OUTSIDE_PENALTY).max()
    weights = log_masses.nan_to_num().softmax(0)
    is_kept = weights >= _MIN_COMPONENT_WEIGHT * weights.max()
    weights = weights[is_kept] / weights[is_kept].sum()
    return Mixture(gaussians.select(is_kept), weights, box, bool(gain < _MIN_MIXTURE_GAIN))
