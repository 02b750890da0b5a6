"""Densities whose marginal over any set of columns is known in closed form or by quadrature."""

from typing import NamedTuple

import numpy as np
from numpy.random import Generator, default_rng
from scipy import special, stats


class GaussianMixture(NamedTuple):
    """Equally weighted components."""

    means: np.ndarray  # (components, features)
    covariances: np.ndarray  # (components, features, features)

    def sample_rows(self, generator: Generator, row_count: int) -> np.ndarray:
        component = generator.integers(len(self.means), size=row_count)
        noise = generator.normal(size=(row_count, self.means.shape[1], 1))
        factors = np.linalg.cholesky(self.covariances)[component]
        return self.means[component] + (factors @ noise)[..., 0]

    def compute_log_marginal(self, row: np.ndarray) -> float:
        """Returns the log-density of the values of `row` that are not NaN."""
        (observed,) = np.isfinite(row).nonzero()
        terms = [
            stats.multivariate_normal.logpdf(
                row[observed], mean[observed], covariance[np.ix_(observed, observed)]
            )
            for mean, covariance in zip(self.means, self.covariances, strict=True)
        ]
        return special.logsumexp(terms, b=1 / len(terms))


class Banana(NamedTuple):
    """Column 0 is a standard normal u. The others are u² and u in turn, plus Gaussian noise."""

    features: int
    noise_std: float = 0.4

    def _compute_means(self, first_column: np.ndarray) -> np.ndarray:
        return first_column[:, None] ** (np.arange(1, self.features) % 2 + 1)

    def sample_rows(self, generator: Generator, row_count: int) -> np.ndarray:
        first_column = generator.normal(size=row_count)
        means = self._compute_means(first_column)
        return np.c_[first_column, generator.normal(means, self.noise_std)]

    def compute_log_marginal(self, row: np.ndarray) -> float:
        """Returns the log-density of the values of `row` that are not NaN."""
        nodes, weight = np.linspace(-8, 8, 1601, retstep=True) if np.isnan(row[0]) else (row[:1], 1)
        terms = stats.norm.logpdf(row[1:], self._compute_means(nodes), self.noise_std)
        return special.logsumexp(stats.norm.logpdf(nodes) + np.nansum(terms, 1), b=weight)


def _make_correlation(features: int, correlation: float) -> np.ndarray:
    """Returns the matrix of `correlation` ** |i - j|."""
    return correlation ** np.abs(np.subtract.outer(range(features), range(features)))


DENSITIES: dict[str, GaussianMixture | Banana] = {
    "Gaussian": GaussianMixture(np.zeros((1, 6)), _make_correlation(6, 0.9)[None]),
    "mixture": GaussianMixture(
        default_rng(0).normal(0, 2.5, (3, 4)),
        np.stack([_make_correlation(4, correlation) for correlation in (0.7, 0.0, -0.7)]),
    ),
    "banana": Banana(features=4),
}
