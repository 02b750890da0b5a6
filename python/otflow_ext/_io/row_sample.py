"""Draws a uniform subsample from a stream of blocks, in bounded memory."""

import zlib
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from otflow_ext._utils.arrays import Matrix


class RowSample(NamedTuple):
    """Rows in random order, and statistics of the whole table that they come from."""

    rows: Matrix
    indices: NDArray[np.int64]  # of each of `rows` in the table
    row_count: int
    low: Matrix  # the minimum of each column, or NaN if it has no values
    high: Matrix


def subsample_rows(blocks: Iterable[Matrix], column_count: int, max_count: int) -> RowSample:
    """Returns up to `max_count` rows of `blocks`, by reservoir sampling."""
    reservoir = np.zeros((0, column_count + 2))  # The last columns hold the indices and sort keys.
    low = high = np.full(column_count, np.nan)
    checksum = row_count = 0
    for index, block in enumerate(filter(len, blocks)):
        # With a constant seed, the keys would correlate with a table generated from that seed.
        checksum = zlib.crc32(block.tobytes(), checksum)
        keys = np.random.default_rng([checksum, index]).random(len(block))
        rows = np.column_stack([block, row_count + np.arange(len(block)), keys])
        if len(reservoir) == max_count:
            rows = rows[keys < reservoir[-1, -1]]
        reservoir = np.concatenate([reservoir, rows])
        reservoir = reservoir[reservoir[:, -1].argsort()[:max_count]]
        low, high = np.fmin(low, np.fmin.reduce(block)), np.fmax(high, np.fmax.reduce(block))
        row_count += len(block)
    return RowSample(reservoir[:, :-2], reservoir[:, -2].astype(np.int64), row_count, low, high)


def gather_rows(blocks: Iterable[Matrix], indices: NDArray[np.int64]) -> Matrix:
    """Returns the rows of `blocks` at `indices`, in the order of the table."""
    parts, start = [], 0
    for block in blocks:
        parts.append(block[np.isin(start + np.arange(len(block)), indices)])
        start += len(block)
    return np.concatenate(parts)
