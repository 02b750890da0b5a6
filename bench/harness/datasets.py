"""Real and synthetic tables, split and whitened in the same way for every model."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from bench.baselines.otflow_eager import compute_normal_log_prob
from bench.harness.timing import time_call
from otflow_ext._tabular.batches import BatchSampler
from otflow_ext._tabular.preprocessing.columns import preprocess_table

# docs/benchmarks.md gives the source and the layout of each file.
DATASET_FILES = {
    "magic": "MagicTelescope.csv",
    "housing": "housing.csv",
    "wine": "winequality-white.csv",
    "power": "power_subset.npz",
    "hepmass": "hepmass_subset.npz",
    "miniboone": "miniboone_val_test.npz",
    "bsds": "bsds_patches.npz",
}
# By default `fit` gives probabilities to these tables' integer levels and point masses. The suites
# that compare densities of dequantized rows pass `numeric_only=True` for them.
DISCRETE_DATASETS = {"housing", "wine", "miniboone"}


class Split(NamedTuple):
    train: np.ndarray  # as in the file; includes the validation rows
    test: Tensor  # dequantized


def load_split(data_directory: Path, name: str) -> Split:
    """Reads the data set `name`. An .npz file has its own split; a CSV file is split 80:20."""
    path = data_directory / DATASET_FILES[name]
    if path.suffix == ".npz":
        with np.load(path) as arrays:
            test_count = len(arrays["test"])
            parts = [arrays[key] for key in ("test", "train", "val") if key in arrays]
        rows = np.concatenate(parts).astype(np.float64)
    else:
        frame = pd.read_csv(path, sep=None, engine="python").select_dtypes("number").dropna()
        # A duplicate row could occur in both splits.
        rows = np.random.default_rng(0).permutation(frame.drop_duplicates().to_numpy(np.float64))
        test_count = len(rows) // 5
    table = preprocess_table(rows, None, None)
    test = table.dequantize(slice(test_count), np.random.default_rng(1))
    return Split(rows[test_count:], torch.from_numpy(test))


def make_synthetic_split(features: int, row_count: int = 12_000) -> Split:
    """Returns standardized rows from two random nonlinear maps of Gaussian noise."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(row_count, features))
    for _ in range(2):
        inner, outer = generator.normal(size=(2, features, features)) / np.sqrt(features)
        x = x + np.abs(x @ inner) @ outer + np.sin(2 * np.roll(x, 1, axis=1))
    test, train = np.split((x - x.mean(0)) / x.std(0), [row_count // 6])
    return Split(train, torch.from_numpy(test))


def remove_cells(rows: np.ndarray, missing_rate: float, seed: int) -> np.ndarray:
    """Returns a copy of `rows` in which each cell is NaN with probability `missing_rate`."""
    # The second word separates this stream from that of rows which were generated with `seed`.
    generator = np.random.default_rng([seed, 1])
    return np.where(generator.random(rows.shape) < missing_rate, np.nan, rows)


class WhitenedData:
    """The batches and validation rows that `fit` uses for `seed`, with a ZCA whitening transform.

    The attributes `train` and `validation` are in the table's units.
    """

    def __init__(
        self,
        rows: np.ndarray,
        validation_count: int,
        batch_size: int = 256,
        seed: int = 0,
        device: str = "cpu",
    ) -> None:
        table = preprocess_table(rows, None, None)
        self._sampler = BatchSampler(table, seed, batch_size, validation_count)
        self.train = self._sampler.get_training_set().x
        self.validation = self._sampler.validation_set.x
        self.device, self._mean, scale = device, self.train.mean(0), self.train.std(0)
        standardized = (self.train - self._mean) / scale
        variances, axes = torch.linalg.eigh(standardized.T.cov(correction=0))
        self._whitening = (axes / variances.sqrt()) @ axes.T / scale[:, None]

    def whiten_rows(self, x: Tensor) -> Tensor:
        return ((x - self._mean) @ self._whitening).float().to(self.device)

    def unwhiten_rows(self, y: Tensor) -> Tensor:
        return torch.linalg.solve(self._whitening, y.cpu().double(), left=False) + self._mean

    def get_batch(self, iteration: int) -> Tensor:
        """Returns the whitened training batch of `iteration`."""
        return self.whiten_rows(self._sampler.get_batch(iteration).x)

    @torch.no_grad()
    def compute_nll(self, log_prob: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Returns each row's NLL in the table's units, for a `log_prob` of whitened rows."""
        log_density = torch.cat([log_prob(chunk) for chunk in self.whiten_rows(x).split(1000)])
        return -log_density.cpu() - torch.linalg.slogdet(self._whitening).logabsdet

    def compute_gaussian_nll(self, x: Tensor) -> float:
        return self.compute_nll(compute_normal_log_prob, x).mean().item()

    def run_updates(
        self, update_model: Callable[[Tensor], None], max_seconds: float
    ) -> Iterator[tuple[int, float]]:
        """Calls `update_model` on successive batches, until those calls total `max_seconds`.

        Yields the iteration count and the total seconds after each call.
        """
        iteration, seconds = 0, 0.0
        while seconds < max_seconds:
            x = self.get_batch(iteration)
            seconds += time_call(lambda x=x: update_model(x))
            iteration += 1
            yield iteration, seconds
