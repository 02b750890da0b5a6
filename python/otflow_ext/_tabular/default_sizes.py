"""The default width and batch size of `fit` on each kind of device."""

from typing import NamedTuple

import torch


class FitSizes(NamedTuple):
    hidden: int
    batch_size: int


CPU_SIZES = FitSizes(hidden=64, batch_size=256)
_GPU_HIDDEN = 128
_TILE_ROWS = 16  # A multiprocessor computes this many rows at once.
# With fewer, a larger batch or width gives a worse test NLL after the same number of iterations.
_MIN_BATCHES_PER_EPOCH = 128


def choose_default_sizes(device: torch.device, row_count: int, process_count: int = 1) -> FitSizes:
    """Returns the sizes for `row_count` training rows, and `process_count` devices like `device`.

    On a GPU an iteration's time is that of one tile, until each multiprocessor has a tile. A table
    that is too small for more than the CPU's batch keeps the CPU's width too.
    """
    if device.type != "cuda":
        return CPU_SIZES
    max_tile_count = process_count * torch.cuda.get_device_properties(device).multi_processor_count
    tile_count = min(max_tile_count, row_count // (_MIN_BATCHES_PER_EPOCH * _TILE_ROWS))
    batch_size = tile_count * _TILE_ROWS
    return FitSizes(_GPU_HIDDEN, batch_size) if batch_size > CPU_SIZES.batch_size else CPU_SIZES
