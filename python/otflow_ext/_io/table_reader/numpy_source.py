"""Reads .npy and .npz files."""

import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from otflow_ext._io.table_reader.labels import convert_to_text
from otflow_ext._io.table_reader.source import Block, TableSource, get_block_row_count
from otflow_ext._utils.arrays import convert_array
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names

_LOAD_ERRORS = ValueError, TypeError, EOFError, zipfile.BadZipFile, zlib.error, tokenize.TokenError


class NumpySource(TableSource):
    def __init__(self, path: Path, key: str | None) -> None:
        try:
            array = np.load(path, mmap_mode="r")
            if not isinstance(array, np.ndarray):
                with array as archive:
                    keys = archive.files
                    key = keys[0] if key is None and len(keys) == 1 else key
                    array = archive[key] if key in keys else None
        except _LOAD_ERRORS as error:
            message = "it is damaged, holds Python objects, or is not a NumPy file"
            raise InputValueError(message) from error
        if array is None:
            raise InputValueError(f"choose one of its arrays with `array`: {format_names(keys)}")
        fields = array.dtype.names
        if array.ndim not in ((1,) if fields else (1, 2)):
            raise InputValueError(f"its array must have shape (rows, columns); got {array.shape}")
        columns = [array[field] for field in fields] if fields else np.atleast_2d(array.T)
        self.array, self.has_names = array, bool(fields)
        self.names = [str(name).strip() for name in fields or range(len(columns))]
        self.columns = dict(zip(self.names, columns, strict=True))
        self.dtypes = {
            name: column.dtype.name
            for name, column in self.columns.items()
            if column.ndim == 1 and column.dtype.kind in "biuf"
        }

    def iter_blocks(self, names: list[str], text_names: Collection[str]) -> Iterator[Block]:
        for rows in self.iter_row_slices(len(names)):
            yield {name: self._convert_column(name, rows, name in text_names) for name in names}

    def iter_row_slices(self, column_count: int) -> Iterator[slice]:
        """Yields the rows of each block of `column_count` columns."""
        row_count = get_block_row_count(column_count)
        return (slice(start, start + row_count) for start in range(0, len(self.array), row_count))

    def _convert_column(self, name: str, rows: slice, as_text: bool) -> Any:
        column = self.columns[name][rows]
        if name in self.dtypes and not as_text:
            return convert_array(column, name)
        if column.ndim > 1 or not (as_text or (self.has_names and column.dtype.kind in "SU")):
            return None
        if column.dtype.kind in "SU":
            return pa.array(column.tolist(), pa.string())  # Bytes must be UTF-8.
        return convert_to_text(pa.array(column.tolist()))
