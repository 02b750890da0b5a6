"""Splits a table and draws its batches.

A batch depends only on the seed and the iteration, so a resumed or distributed fit gets the same
batches, and no global generator is used. Weighted rows are drawn in proportion to their weights, so
losses, scores and statistics need no weights.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from otflow_ext._ops.quadrature import stratify_fractions
from otflow_ext._tabular.preprocessing.columns import Table
from otflow_ext._tabular.preprocessing.weights import count_copies, get_mean_copy_count

TRACE_NODE_COUNT = 2
_MAX_PREFETCHED_BATCHES, _MAX_PREFETCHED_VALUES = 16, 1 << 18
_SPLIT_STREAM, SHUFFLE_STREAM, NOISE_STREAM, EMBEDDING_STREAM = range(4)
MAX_VALIDATION_ROW_COUNT = 2000  # by default
_MIN_RESAMPLE_COUNT = 10_000  # rows, so that resampling adds little noise to the Gaussian fit
_VALIDATION_OVERSAMPLING = 3  # draws for each weighted validation row
# A row whose weight exceeds both limits is held out last, since no other row can replace it.
_MAX_HELD_OUT_WEIGHT_FRACTION, _MAX_HELD_OUT_WEIGHT_RATIO = 0.01, 4  # to the sum; to the mean


class Dataset(NamedTuple):
    """Dequantized rows of the modelled columns, and their context."""

    x: Tensor
    context: Tensor


class Sample(NamedTuple):
    """The fields of a shuffled `Dataset` in which all rows have the same weight."""

    x: Tensor
    context: Tensor
    source_indices: Tensor | None  # of each row in the table, if the rows were resampled


class Batch(NamedTuple):
    """The fields of a `Dataset`, and each row's trace nodes as fractions of its path."""

    x: Tensor
    context: Tensor
    node_fractions: Tensor


def shuffle_rows(row_count: int, seed: int) -> tuple[np.ndarray, np.random.Generator]:
    """Returns the row indices with the validation rows first, and the generator of their noise."""
    generator = np.random.default_rng([seed, _SPLIT_STREAM])
    return generator.permutation(row_count), generator


def _split_indices(
    table: Table, seed: int, validation_row_count: int
) -> tuple[np.ndarray, np.ndarray, np.random.Generator]:
    """Returns the validation rows, the training rows, and the generator of `shuffle_rows`."""
    indices, generator = shuffle_rows(len(table.x), seed)
    if table.weights is not None:
        fractions = table.weights.values[indices] / table.weights.values.sum()
        limit = max(_MAX_HELD_OUT_WEIGHT_FRACTION, _MAX_HELD_OUT_WEIGHT_RATIO / len(indices))
        indices = indices[np.argsort(fractions > limit, kind="stable")]
    return indices[:validation_row_count], indices[validation_row_count:], generator


class BatchSampler:
    """Holds out `validation_row_count` rows of `table`, and shuffles the others in each epoch.

    With weights, `validation_set` and each epoch are resamples of their own rows.
    """

    def __init__(self, table: Table, seed: int, batch_size: int, validation_row_count: int) -> None:
        self.table, self.seed = table, seed
        indices, self.training_indices, generator = _split_indices(
            table, seed, validation_row_count
        )
        self.batch_size = min(batch_size, len(self.training_indices))
        self.validation_indices, self.effective_validation_count = indices, float(len(indices))
        self.training_weights, self.effective_training_count = None, len(self.training_indices)
        if table.weights is not None:
            self.training_weights = table.weights.select_rows(self.training_indices)
            self.effective_training_count = self.training_weights.count_effective_rows()
            weights = table.weights.select_rows(indices)
            count = min(_VALIDATION_OVERSAMPLING * len(indices), MAX_VALIDATION_ROW_COUNT)
            count = max(count, weights.count_effective_rows())
            indices = indices[weights.resample_rows(count, generator)]
            copy_counts = count_copies(torch.from_numpy(indices))
            self.effective_validation_count = count / get_mean_copy_count(copy_counts)
        self.validation_set = self._gather_rows(indices, generator)
        self._epoch, self._epoch_indices = -1, self.training_indices
        self._prefetched_batches: dict[int, Batch] = {}

    def get_training_set(self) -> Sample:
        return self._create_sample(self.training_indices)

    def get_whole_set(self) -> Sample:
        """Returns the training rows and the validation rows."""
        if self.table.weights is not None:
            return self._create_sample(np.arange(len(self.table.x)))
        (x, context, _), rows = self.get_training_set(), self.validation_set
        return Sample(torch.cat([x, rows.x]), torch.cat([context, rows.context]), None)

    def get_batch(self, iteration: int) -> Batch:
        """Returns the batch for `iteration`, which counts from 0, with its own noise."""
        if iteration not in self._prefetched_batches:
            # An iteration evicts this code from the CPU's caches, so draw several batches at once.
            value_count = self.batch_size * (self.table.x.shape[1] + self.table.context.shape[1])
            count = min(max(_MAX_PREFETCHED_VALUES // value_count, 1), _MAX_PREFETCHED_BATCHES)
            iterations = range(iteration, iteration + count)
            self._prefetched_batches = {index: self._draw_batch(index) for index in iterations}
        return self._prefetched_batches[iteration]

    def derive_seed(self, stream: int, index: int) -> int:
        """Returns a seed for one of torch's generators."""
        sequence = np.random.SeedSequence([self.seed, stream, index])
        return int(sequence.generate_state(1, np.uint64)[0])

    def locate_batch(self, iteration: int) -> tuple[int, slice]:
        """Returns the epoch of `iteration`, and its batch's positions in that epoch's shuffle."""
        epoch, batch_index = divmod(iteration, len(self.training_indices) // self.batch_size)
        return epoch, slice(batch_index * self.batch_size, (batch_index + 1) * self.batch_size)

    def _draw_batch(self, iteration: int) -> Batch:
        epoch, positions = self.locate_batch(iteration)
        if epoch != self._epoch:
            generator = np.random.default_rng([self.seed, SHUFFLE_STREAM, epoch])
            count, weights = len(self.training_indices), self.training_weights
            order = (
                generator.permutation(count)
                if weights is None
                else weights.resample_rows(count, generator)
            )
            self._epoch, self._epoch_indices = epoch, self.training_indices[order]
        generator = np.random.default_rng([self.seed, NOISE_STREAM, iteration + 1])
        jitter = torch.from_numpy(generator.random((self.batch_size, TRACE_NODE_COUNT)))
        indices = self._epoch_indices[positions]
        return Batch(*self._gather_rows(indices, generator), stratify_fractions(jitter))

    def _create_sample(self, indices: np.ndarray) -> Sample:
        generator = np.random.default_rng([self.seed, NOISE_STREAM])
        if self.table.weights is None:
            return Sample(*self._gather_rows(indices, generator), None)
        count = max(len(indices), _MIN_RESAMPLE_COUNT)
        indices = indices[self.table.weights.select_rows(indices).resample_rows(count, generator)]
        return Sample(*self._gather_rows(indices, generator), torch.from_numpy(indices))

    def _gather_rows(self, indices: np.ndarray, generator: np.random.Generator) -> Dataset:
        x, context = self.table.dequantize(indices, generator), self.table.context[indices]
        return Dataset(torch.from_numpy(x), torch.from_numpy(context))
