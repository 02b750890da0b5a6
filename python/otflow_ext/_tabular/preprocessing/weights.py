"""The row weights of `fit`: weighted histograms, the effective sample size, and resampling."""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from otflow_ext._utils.arrays import Matrix
from otflow_ext._utils.errors import InputValueError

_MAX_COUNT = 2**23  # Every larger float32 is an integer.
_LOW_EFFECTIVE_COUNT, _LOW_EFFECTIVE_FRACTION = 100, 0.1  # Below either, `fit` adds a note.


class RowWeights(NamedTuple):
    """Positive weights that are not all equal."""

    values: Matrix  # with a mean of 1 in the whole table, unless `are_counts`
    are_counts: bool  # Whether they are integers, so that a row stands for that many equal rows.

    @classmethod
    def from_values(cls, values: Matrix) -> Self | None:
        """Returns None if the positive `values` are all equal."""
        if values.min() == values.max():
            return None
        if values.max() < _MAX_COUNT and (values == values.round()).all():
            return cls(values, are_counts=True)
        values = (values / values.max()).clip(min=1e-150)  # Squares must not underflow.
        return cls(values / values.mean(), are_counts=False)

    def select_rows(self, indices: NDArray[np.int64] | NDArray[np.bool_]) -> Self:
        return self._replace(values=self.values[indices])

    def count_effective_rows(self) -> int:
        """Returns Kish's effective sample size."""
        return round(self.values.sum() ** 2 / np.square(self.values).sum())

    def compute_cdf(self) -> Matrix:
        sums = self.values.cumsum()
        return sums / sums[-1]

    def resample_rows(self, count: int, generator: np.random.Generator) -> NDArray[np.int64]:
        """Returns `count` shuffled row indices, by systematic resampling.

        The number of copies of a row differs from its expectation by less than 1.
        """
        quantiles = (generator.permutation(count) + generator.random()) / count
        return np.searchsorted(self.compute_cdf(), quantiles)


def count_copies(source_indices: Tensor | None, rows: slice = slice(None)) -> Tensor | None:
    """Returns how often each of `rows` of a resample occurs among them; None without a resample."""
    if source_indices is None:
        return None
    return source_indices[rows].bincount()[source_indices[rows]].double()


def get_mean_copy_count(copy_counts: Tensor | None) -> float:
    """Returns the ratio of the number of rows to their effective sample size."""
    return 1.0 if copy_counts is None else float(copy_counts.mean())


class Histogram(NamedTuple):
    """The sorted distinct values of a column."""

    values: Matrix
    counts: np.ndarray  # the sum of the weights of each value's rows
    observation_counts: np.ndarray  # One row is one observation, unless the weights are counts.


def compute_histogram(column: Matrix, weights: RowWeights | None) -> Histogram:
    """Ignores the blanks of `column`."""
    is_present = ~np.isnan(column)
    values, row_counts = np.unique(column[is_present], return_counts=True)
    if weights is None:
        return Histogram(values, row_counts, row_counts)
    counts = np.bincount(np.searchsorted(values, column[is_present]), weights.values[is_present])
    return Histogram(values, counts, counts if weights.are_counts else row_counts)


def check_effective_row_count(weights: RowWeights, min_count: int, notes: list[str]) -> None:
    """Requires `min_count` effective rows of importance weights, and adds to `notes`."""
    count, row_count = weights.count_effective_rows(), len(weights.values)
    message = f"the weights give {row_count} rows an effective sample size of {count}"
    if count < min_count and not weights.are_counts:
        raise InputValueError(f"{message}, and these columns need at least {min_count}")
    if count < max(_LOW_EFFECTIVE_COUNT, _LOW_EFFECTIVE_FRACTION * row_count):
        notes.append(message)
