"""The gradients of training, for the potential and the couplings, in whitened coordinates."""

import torch
from torch import Tensor

from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._variational.flow import VariationalFlow
from otflow_ext._variational.gaussians import TargetSamples
from otflow_ext._variational.target import OUTSIDE_PENALTY, Target

_MAX_RESIDUAL_NORM = 30.0
_DEVIATION_LIMITS = (-30.0, 2.0)  # of a log weight from the median, in the score-function term
_SCORE_TERM_FEATURES = 2  # With more, that term's weight is this number divided by `features`.
_MIN_COTANGENT = 1e-6


class Objective:
    """Adds gradients to the weights of `flow`, without a read on the host.

    The standardizer and the whitening of `flow` are constant.
    """

    def __init__(self, flow: VariationalFlow, target: Target) -> None:
        self.flow, self.target = flow, target
        self._standardizer = flow.encoder.standardizer
        self._transform = flow.encoder.learned_transform
        self._inverse_whitening = torch.linalg.inv(self._transform.whitening)
        self._whitening_logdet = torch.linalg.slogdet(self._transform.whitening).logabsdet

    def whiten_samples(self, samples: TargetSamples) -> TargetSamples:
        """Returns `samples` in whitened coordinates, without the rows that round to a bound."""
        u, logdet = self._standardizer(samples.points)
        y = ((u - self._transform.mean) @ self._transform.whitening).float()
        log_probs = samples.log_probs - logdet - self._whitening_logdet
        return TargetSamples(y[log_probs.isfinite()], log_probs[log_probs.isfinite()])

    def backpropagate_forward_kl(self, samples: TargetSamples, steps: int) -> Tensor:
        """Maximizes the likelihood of the whitened `samples`. Returns an estimate of KL(p ‖ q)."""
        log_q, _ = self._compute_log_probs(samples.points, steps)
        divergence = (samples.log_probs - log_q).mean()
        divergence.backward()
        return divergence.detach()

    def backpropagate_reverse_kl(self, noise: Tensor, steps: int) -> None:
        """Moves the model q towards the target p, at the samples of `noise`.

        The gradient has two terms. Where q ∝ p both vanish in every row, so neither clipping nor
        the distribution of `noise` moves that optimum.

        - The path derivative of KL(q ‖ p) (Roeder et al., 2017, arXiv:1703.09194).
        - A score-function term, which moves mass between separated modes and into the support.
          The path derivative does neither, because it uses only the gradient of log p.
        """
        row_count, features = noise.shape
        y, _ = self.flow.couplings.inverse(self.flow.latent_flow.generate(noise, steps=steps))
        log_p, target_score = self.target.differentiate(y, self._decode)
        points = y.detach().requires_grad_()
        log_q, latent_log_q = self._compute_log_probs(points, steps)
        log_weights = log_p - log_q.detach()
        log_weights = torch.where(log_weights.isfinite(), log_weights, torch.nan)
        deviations = log_weights - log_weights.nanmedian()

        # One backward pass gives the score-function term and, times each cotangent, ∇ log q(y).
        cotangents = _compute_score_cotangents(deviations, features).to(log_q.dtype)
        log_q.backward(cotangents / row_count)
        assert points.grad is not None
        residuals = points.grad * (row_count / cotangents[:, None]) - target_score
        flow_logdets = compute_normal_log_prob(noise) - latent_log_q.detach()
        scales = _compute_path_scales(residuals.norm(dim=1), deviations, flow_logdets)
        y.backward((residuals * (scales[:, None] / row_count)).nan_to_num(0))

    def _compute_log_probs(self, y: Tensor, steps: int) -> tuple[Tensor, Tensor]:
        """Returns the log-densities of `y`, and of its images before the couplings."""
        latent, logdet = self.flow.couplings(y)
        latent_log_prob = self.flow.latent_flow.log_prob(latent, steps=steps)
        return latent_log_prob + logdet, latent_log_prob

    def _decode(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """The encoder's `decode` without its splines, which are the identity and are slow."""
        standardizer = self._standardizer
        u = torch.addmm(self._transform.mean, y.double(), self._inverse_whitening)
        if standardizer.is_bounded:
            x, logdet = standardizer.inverse(u)
        else:  # It has no tail thresholds either.
            x = standardizer.shift.addcmul(u, standardizer.scale)
            logdet = standardizer.scale.log().sum()
        return x, logdet - self._whitening_logdet


def _compute_path_scales(residual_norms: Tensor, deviations: Tensor, logdets: Tensor) -> Tensor:
    """Returns each row's factor for the path derivative, at most 1, or NaN outside the support.

    A row between two modes has a low weight, and the flow has a large log-determinant there. Its
    path derivative would dominate the batch, and move mass between the modes at random.
    """
    expansions = (logdets - logdets.nanmedian() - 1).clamp(min=0)
    clipping = (_MAX_RESIDUAL_NORM / residual_norms).clamp(max=1)
    return clipping * (-2 * expansions).exp() / (-deviations).clamp(min=1)


def _compute_score_cotangents(deviations: Tensor, features: int) -> Tensor:
    """Returns each row's multiple of the gradient of log q in the weights. No result is 0.

    `deviations` are the log weights minus their median, and NaN outside the support. A negative
    one enters as in the gradient of KL(q ‖ p), and a positive one as in that of KL(p ‖ q).
    """
    # The term's variance is about `features` times that of the path derivative.
    weight = min(1, _SCORE_TERM_FEATURES / features)
    deviations = deviations.clamp(*_DEVIATION_LIMITS)
    costs = -weight * torch.where(deviations < 0, deviations, deviations.expm1())
    costs = costs.nan_to_num(OUTSIDE_PENALTY)
    costs = costs - costs.mean()
    return torch.where(costs.abs() < _MIN_COTANGENT, _MIN_COTANGENT, costs)
