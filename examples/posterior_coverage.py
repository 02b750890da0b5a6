"""An amortized posterior from simulations, and a plot of its coverage.

The simulator is a noisy sine wave with an unknown amplitude and phase. A calibrated posterior has
the true parameters in its credible region of level α for a fraction α of the observations.
"""

import torch
from matplotlib.figure import Figure
from torch import Tensor

import otflow_ext as of

TIMES, LEVELS = torch.linspace(0, 5, 8), torch.linspace(0, 1, 21)


def simulate(count: int) -> tuple[Tensor, Tensor]:
    """Return parameters from a uniform prior on [0, 2]², and their observations."""
    theta = 2 * torch.rand(count, 2)
    signal = theta[:, :1] * (TIMES + theta[:, 1:]).sin()
    return theta, signal + 0.3 * torch.randn_like(signal)


@torch.no_grad()
def compute_coverage(posterior: of.FittedFlow, observation_count: int) -> Tensor:
    """Return how often the highest-density region of each of `LEVELS` has the true parameters."""
    theta, x = simulate(observation_count)
    _, sample_log_prob = posterior.rsample_and_log_prob((100,), x)
    true_levels = (sample_log_prob > posterior.log_prob(theta, x)).float().mean(0)
    return (true_levels <= LEVELS[:, None]).float().mean(1)


def main(path: str = "coverage.png", iterations: int = 400, observation_count: int = 400) -> Tensor:
    """Fit the posterior, write the plot to `path`, and return the coverage at `LEVELS`."""
    torch.manual_seed(0)
    posterior = of.fit(*simulate(5000), bounds=(0, 2), hidden=16, iterations=iterations)
    coverage = compute_coverage(posterior, observation_count)

    figure = Figure(figsize=(4, 4), layout="constrained")
    axes = figure.subplots()
    margin = 2 * (LEVELS * (1 - LEVELS) / observation_count).sqrt()
    label = "calibrated, ± 2 standard errors"
    axes.fill_between(LEVELS, LEVELS - margin, LEVELS + margin, color="0.85", label=label)
    axes.plot(LEVELS, coverage, label="posterior")
    axes.set(xlabel="credible level", ylabel="coverage", xlim=(0, 1), ylim=(0, 1))
    axes.legend(loc="lower right", fontsize="small")
    figure.savefig(path)
    return coverage


if __name__ == "__main__":
    print(f"wrote coverage.png; the largest error is {(main() - LEVELS).abs().max():.3f}")
