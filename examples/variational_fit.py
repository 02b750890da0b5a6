"""The posterior of the eight-schools model (Rubin, 1981), fitted from its log-density alone."""

import torch
from torch import Tensor
from torch.distributions import HalfCauchy, Normal

import otflow_ext as of

EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
STANDARD_ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


def compute_log_joint(x: Tensor) -> Tensor:
    """The columns of `x` are the mean effect, the spread of the effects, and the eight effects."""
    mean, spread, effects = x.split([1, 1, 8], dim=1)
    prior = Normal(0.0, 5.0).log_prob(mean) + HalfCauchy(5.0).log_prob(spread)
    terms = Normal(mean, spread).log_prob(effects) + Normal(effects, STANDARD_ERRORS).log_prob(
        EFFECTS
    )
    return prior[:, 0] + terms.sum(1)


def main(iterations: int = 1000) -> of.VariationalFlow:
    return of.fit_log_density(compute_log_joint, 10, bounds={1: (0, None)}, iterations=iterations)


if __name__ == "__main__":
    posterior = main()
    mean, spread = posterior.sample((10_000,)).mean(0)[:2].tolist()
    print(f"{posterior.report}\nmean effect {mean:.1f}, spread {spread:.1f}")
    print("The exact values are log Z -31.31, mean effect 4.4 and spread 3.6.")
