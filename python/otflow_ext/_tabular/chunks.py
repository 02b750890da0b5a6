"""Processes a table in chunks of rows, so that repeated passes over a chunk stay in the cache."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from otflow_ext._utils.torch_compat import is_traced, needs_reference

_VALUES_PER_THREAD = 1 << 15  # torch does not parallelize an operation on fewer
_MIN_CHUNK_ROWS = 256  # amortizes reading a (columns, columns) matrix

type RowResults = tuple[Any, ...]  # each is None, or a tensor with the batch shape of the rows


def get_chunk_row_count(column_count: int) -> int:
    value_count = _VALUES_PER_THREAD * torch.get_num_threads()
    return max(_MIN_CHUNK_ROWS, value_count // max(1, column_count))


def map_chunks(
    function: Callable[..., RowResults], x: Tensor, context: Tensor, *others: Tensor | None
) -> RowResults:
    """Return `function(x, context, *others)`, for a row-wise `function` of matrices or vectors."""
    row_count, chunk_size = x.shape[0], get_chunk_row_count(x.shape[1] + context.shape[1])
    if row_count <= chunk_size or not x.is_cpu:
        return function(x, context, *others)
    results: list[Any] = []
    for start in range(0, row_count, chunk_size):
        chunk = slice(start, start + chunk_size)
        parts = function(*(t if t is None else t[chunk] for t in (x, context, *others)))
        results = results or [
            None if part is None else part.new_empty(row_count, *part.shape[1:]) for part in parts
        ]
        for result, part in zip(results, parts, strict=True):
            if part is not None:
                result[chunk] = part
    return tuple(results)


def map_checkpointed_chunks(
    function: Callable[..., RowResults], chunk_size: int, *tensors: Tensor
) -> RowResults:
    """Return `function(*tensors)`, for tensors of one batch shape and results that are not None.

    A backward pass recomputes each chunk, so the graph of several chunks takes no memory.
    """
    batch_shape = tensors[0].shape[:-1]
    if is_traced(tensors[0]) or needs_reference() or batch_shape.numel() <= chunk_size:
        return function(*tensors)
    if torch.is_grad_enabled():
        function = functools.partial(
            checkpoint, function, use_reentrant=False, preserve_rng_state=False
        )
    chunks = zip(*(t.flatten(0, -2).split(chunk_size) for t in tensors), strict=True)
    results = zip(*(function(*chunk) for chunk in chunks), strict=True)
    return tuple(torch.cat(parts).unflatten(0, batch_shape) for parts in results)


def compute_triangular_factor(function: Callable[..., Tensor], *tables: Tensor) -> Tensor:
    """Return R of the QR factorization of `function(*tables)`, for a row-wise `function`."""
    column_count = sum(table.shape[1] for table in tables)
    chunk_size = max(get_chunk_row_count(column_count), 8 * column_count)
    factor: list[Tensor] = []  # empty before the first chunk
    for chunk in zip(*(table.split(chunk_size) for table in tables), strict=True):
        factor = [torch.linalg.qr(torch.cat([*factor, function(*chunk)]), "r").R]
    return factor[0]
