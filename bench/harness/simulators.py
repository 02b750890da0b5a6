"""Three tasks of sbibm (Lueckmann et al., 2021), and its classifier two-sample test."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from joblib import parallel_config
from sklearn.model_selection import KFold, cross_val_score
from sklearn.neural_network import MLPClassifier
from torch import Tensor

_C2ST_SEED, _C2ST_FOLD_COUNT = 1, 5


def simulate_two_moons(theta: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    angle = generator.uniform(-math.pi / 2, math.pi / 2, len(theta))
    radius, (first, second) = generator.normal(0.1, 0.01, len(theta)), theta.T / math.sqrt(2)
    columns = (
        radius * np.cos(angle) + 0.25 - np.abs(first + second),
        radius * np.sin(angle) + second - first,
    )
    return np.stack(columns, 1)


def simulate_gaussian_mixture(theta: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    return generator.normal(theta, generator.choice([1.0, 0.1], (len(theta), 1)))


def simulate_slcp(theta: np.ndarray, generator: np.random.Generator) -> np.ndarray:
    deviations = theta[:, 2:4] ** 2
    correlations = np.where(np.eye(2, dtype=bool), 1, np.tanh(theta[:, 4, None, None]))
    covariances = deviations[:, :, None] * correlations * deviations[:, None] + 1e-6 * np.eye(2)
    noise = generator.normal(size=(len(theta), 4, 2)) @ np.linalg.cholesky(covariances).mT
    return (theta[:, None, :2] + noise).reshape(len(theta), 8)


class Task(NamedTuple):
    """A simulator whose prior is uniform within `bounds` in each parameter."""

    simulate: Callable[[np.ndarray, np.random.Generator], np.ndarray]
    parameter_count: int
    bounds: tuple[float, float]

    def draw_simulations(self, count: int, seed: int) -> tuple[Tensor, Tensor]:
        """Returns float32 parameters from the prior, and their simulated outputs."""
        generator = np.random.default_rng(seed)
        theta = generator.uniform(*self.bounds, (count, self.parameter_count))
        return torch.tensor(theta).float(), torch.tensor(self.simulate(theta, generator)).float()


TASKS = {
    "two_moons": Task(simulate_two_moons, 2, (-1.0, 1.0)),
    "gaussian_mixture": Task(simulate_gaussian_mixture, 2, (-10.0, 10.0)),
    "slcp": Task(simulate_slcp, 5, (-3.0, 3.0)),
}


def get_reference_path(data_directory: Path, task_name: str) -> Path:
    return data_directory / "sbibm" / f"{task_name}.npz"


def load_references(data_directory: Path, task_name: str) -> tuple[Tensor, Tensor]:
    """Returns the observations, and true posterior samples of shape (observations, n, d)."""
    with np.load(get_reference_path(data_directory, task_name)) as arrays:
        return torch.tensor(arrays["observation"]), torch.tensor(arrays["reference"])


def compute_c2st(reference: Tensor, samples: Tensor, job_count: int = 1) -> float:
    """Returns the accuracy of a classifier between two equally large sets; 0.5 is the best.

    The settings are the defaults of `sbibm.metrics.c2st`, which z-scores by `reference`.
    """
    rows = ((torch.cat([reference, samples]) - reference.mean(0)) / reference.std(0)).numpy()
    labels = np.repeat([0, 1], [len(reference), len(samples)])
    classifier = MLPClassifier((10 * rows.shape[1],) * 2, max_iter=10_000, random_state=_C2ST_SEED)
    folds = KFold(_C2ST_FOLD_COUNT, shuffle=True, random_state=_C2ST_SEED)
    with parallel_config("loky", inner_max_num_threads=1):
        scores = cross_val_score(classifier, rows, labels, cv=folds, n_jobs=job_count)
    return float(scores.mean())
