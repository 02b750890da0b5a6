"""Draws batches from a copy of the table on a GPU."""

import contextlib

import numpy as np
import torch
from torch import Tensor

from otflow_ext._ops.quadrature import sample_stratified_fractions
from otflow_ext._tabular.batches import (
    NOISE_STREAM,
    SHUFFLE_STREAM,
    TRACE_NODE_COUNT,
    Batch,
    BatchSampler,
)
from otflow_ext._utils.devices import is_asynchronous

_MAX_MEMORY_FRACTION = 0.25  # of the device's memory, for the table
_INDEX_COLUMN_COUNT = 8  # The row indices and their shuffle take the memory of this many columns.


class DeviceBatchSampler:
    """Draws batches with the distribution of those of `sampler`, from torch's generator.

    A batch still depends only on the seed and the iteration.
    """

    def __init__(self, sampler: BatchSampler, device: torch.device) -> None:
        self._sampler, self._generator, table = sampler, torch.Generator(device), sampler.table
        arrays = table.x, table.noise_widths, table.context, sampler.training_indices
        self._x, self._noise_widths, self._context, self._training_indices = (
            torch.from_numpy(np.require(array, requirements=["C", "W"])).to(device)
            for array in arrays
        )
        weights = sampler.training_weights
        self._cdf = None if weights is None else torch.from_numpy(weights.compute_cdf()).to(device)
        self._epoch, self._epoch_indices = 0, self._shuffle_indices(0)

    def get_batch(self, iteration: int) -> Batch:
        epoch, positions = self._sampler.locate_batch(iteration)
        if epoch != self._epoch:
            self._epoch, self._epoch_indices = epoch, self._shuffle_indices(epoch)
        x, widths, context = (
            matrix.index_select(0, self._epoch_indices[positions])
            for matrix in (self._x, self._noise_widths, self._context)
        )
        generator = self._seed_generator(NOISE_STREAM, iteration)
        x.addcmul_(widths, torch.empty_like(x).uniform_(-0.5, 0.5, generator=generator))
        fractions = sample_stratified_fractions(len(x), TRACE_NODE_COUNT, x, generator)
        return Batch(x, context, fractions)

    def _shuffle_indices(self, epoch: int) -> Tensor:
        indices, generator = self._training_indices, self._seed_generator(SHUFFLE_STREAM, epoch)
        order = torch.randperm(len(indices), generator=generator, device=indices.device)
        if self._cdf is not None:  # as in `RowWeights.resample_rows`
            offset = self._cdf.new_empty(1).uniform_(generator=generator)
            order = torch.searchsorted(self._cdf, (order + offset) / len(indices))
        return indices.index_select(0, order)

    def _seed_generator(self, stream: int, index: int) -> torch.Generator:
        return self._generator.manual_seed(self._sampler.derive_seed(stream, index))


def select_batch_source(
    sampler: BatchSampler, device: torch.device
) -> BatchSampler | DeviceBatchSampler:
    """Returns a sampler on `device`, or `sampler` for the CPU and for a table that is too large."""
    if is_asynchronous(device) and _fits_memory_limit(sampler, device):
        with contextlib.suppress(torch.OutOfMemoryError):
            return DeviceBatchSampler(sampler, device)
    return sampler


def _fits_memory_limit(sampler: BatchSampler, device: torch.device) -> bool:
    if device.type != "cuda":
        return True
    x, context = sampler.table.x, sampler.table.context
    byte_count = 2 * x.nbytes + context.nbytes + _INDEX_COLUMN_COUNT * x.itemsize * len(x)
    total_bytes = torch.cuda.get_device_properties(device).total_memory
    return byte_count <= _MAX_MEMORY_FRACTION * total_bytes
