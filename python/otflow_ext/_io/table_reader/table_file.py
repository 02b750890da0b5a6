"""Opens a table file of any format, and selects its columns."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from otflow_ext._io.table_reader.labels import LabelEncoder, LabelParser
from otflow_ext._io.table_reader.numbers import match_pattern, parse_cells
from otflow_ext._io.table_reader.numpy_source import NumpySource
from otflow_ext._io.table_reader.parquet_source import ParquetSource
from otflow_ext._io.table_reader.source import (
    Block,
    ReadOptions,
    TableSource,
    fold_name,
    is_numeric,
)
from otflow_ext._io.table_reader.text_source import TextSource
from otflow_ext._utils.arrays import MAX_COLUMNS, Matrix, make_positional_names
from otflow_ext._utils.errors import InputValueError, wrap_file_errors
from otflow_ext._utils.formatting import format_names

_READ_ERRORS = OSError, UnicodeError, pa.ArrowException
_PLAIN_INTEGER = "^(?:0|-?[1-9][0-9]{0,14})$"  # Its value determines its spelling.

type Encoders = Mapping[str, LabelEncoder]  # by the model's name of each text column


class TableFile:
    """A table file, or a directory of Parquet files.

    Args:
        report: Receives a message for each part of the file that is skipped or assumed.
        expected_names: The columns of the model that the file is read for. They identify a header.
    """

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        report: Callable[[str], None],
        expected_names: Sequence[str] = (),
    ) -> None:
        self.path, self.report = path, report
        suffix = path.suffix.lower()
        if not path.exists():
            raise FileNotFoundError(f"cannot read {path}: there is no such file")
        with self.wrap_read_errors():
            if path.is_dir() or suffix in (".parquet", ".pq"):
                self.source: TableSource = ParquetSource(path, options.version_1_decimals)
            elif not path.is_file():
                raise InputValueError("it is a pipe or device; save the table to a file")
            elif suffix in (".npy", ".npz"):
                self.source = NumpySource(path, options.array)
            else:
                self.source = TextSource(path, options, report, expected_names)
            markers = parse_cells(options.na_values) if options.na_values else np.zeros(0)
        self.numeric_markers = markers[~np.isnan(markers)]
        self.names, self.index_names = self.source.names, self.source.index_names
        self.all_names = [*self.names, *self.index_names]
        self.label_parser = LabelParser(options, isinstance(self.source, TextSource))
        self._matched_names: dict[tuple[str, ...], list[str]] = {}

    def wrap_read_errors(self) -> AbstractContextManager[None]:
        return wrap_file_errors("read", self.path, *_READ_ERRORS)

    def guard_reads[T](self, items: Iterable[T]) -> Iterator[T]:
        """Yields `items`, which are read from the source, with `wrap_read_errors`."""
        with self.wrap_read_errors():
            yield from items

    def read_frame(
        self,
        names: list[str],
        text_names: Collection[str] = (),
        numeric_names: Collection[str] = (),
    ) -> pd.DataFrame:
        """Reads the whole columns `names`, with the file's labels and dtypes.

        A column of neither numbers nor text is returned as missing dates, which `fit` leaves out.

        Args:
            text_names: Columns whose cells keep their spelling, even if they are numbers.
            numeric_names: Columns of a text file in which text is an error.
        """
        columns = self._read_columns(names, text_names, numeric_names, allows_categories=True)
        frame = _build_frame({n: self._restore_dtype(n, columns.pop(n)) for n in list(columns)})
        for note in self.label_parser.iter_notes():
            self.report(note)
        return frame

    def read_numeric_frame(self, names: list[str]) -> pd.DataFrame:
        """Reads the whole columns `names`. A non-numeric column is returned as missing dates."""
        columns = self._read_columns(names, (), (), allows_categories=False)
        return _build_frame(
            {name: self._mask_missing(c) if is_numeric(c) else None for name, c in columns.items()}
        )

    def make_encoders(self, labels: Mapping[str, Sequence[str]]) -> Encoders:
        """Returns an encoder for each of a model's text columns, whose `labels` are given."""
        return {name: LabelEncoder(known, self.label_parser) for name, known in labels.items()}

    def iter_blocks(
        self, model_names: list[str], encoders: Encoders | None = None, is_data_only: bool = False
    ) -> Iterator[Matrix]:
        """Yields every row of the columns that match `model_names`, with NaN for missing values.

        Args:
            encoders: Convert the text columns to codes. The other columns must be numeric.
            is_data_only: Whether to skip totals, footnotes and bare separators, as `fit` does.
        """
        iter_blocks = self.source.iter_data_blocks if is_data_only else self.source.iter_blocks
        with self.wrap_read_errors():
            names, file_encoders = self.match_columns(model_names, encoders or {})
            for block in iter_blocks(names, file_encoders):
                yield self.encode_block(block, file_encoders)

    def match_columns(
        self, model_names: list[str], encoders: Encoders
    ) -> tuple[list[str], Encoders]:
        """Returns the file's name for each of `model_names`, and `encoders` by the file's names."""
        # A second pass over the file must not repeat the report of `_match_names`.
        if (key := tuple(model_names)) not in self._matched_names:
            self._matched_names[key] = self._match_names(model_names)
        self._check_names(names := self._matched_names[key])
        pairs = zip(names, model_names, strict=True)
        return names, {name: encoders[known] for name, known in pairs if known in encoders}

    def encode_block(self, block: Block, encoders: Encoders) -> Matrix:
        """Converts a `block` of the source to a matrix. `encoders` has the file's names."""
        if invalid := [n for n, c in block.items() if not is_numeric(c) and n not in encoders]:
            raise InputValueError(f"column {format_names(invalid)} is not numeric")
        if invalid := [name for name in encoders if not isinstance(block[name], pa.Array)]:
            raise InputValueError(f"column {format_names(invalid)} is not text")
        columns = [
            encoders[name].encode_cells(column) if name in encoders else self._mask_missing(column)
            for name, column in block.items()
        ]
        return np.stack(columns, 1, dtype=np.float64)

    def _read_columns(
        self,
        names: list[str],
        text_names: Collection[str],
        numeric_names: Collection[str],
        allows_categories: bool,
    ) -> Block:
        with self.wrap_read_errors():
            self._check_names(names)
            columns = self.source.read_columns(names, text_names, numeric_names, allows_categories)
            if not columns:
                raise InputValueError("it has no rows")
        return columns

    def _restore_dtype(self, name: str, column: Any) -> Any:
        """Converts a whole `column` of the source to an array of the dtype that the file has."""
        dtype = self.source.dtypes.get(name)
        if is_numeric(column):
            return _cast_numbers(self._mask_missing(column), dtype)
        if column is None:
            return None
        labels = self.label_parser.parse_column(name, column)
        distinct = labels.unique().drop_null()
        if self.label_parser.is_delimited and match_pattern(distinct, _PLAIN_INTEGER).all():
            return _cast_numbers(self._mask_missing(labels.cast(pa.float64()).to_numpy()), "int64")
        if dtype != "category":
            return labels.to_pandas().astype("str").array
        with self.wrap_read_errors():
            listed, is_ordered = self.source.get_categories(name)
        listed_labels = self.label_parser.parse_column(name, pa.array(listed, pa.string()))
        categories = pa.concat_arrays([listed_labels, distinct]).unique().drop_null().to_pandas()
        return pd.Categorical(labels.to_pandas(), categories, is_ordered)

    def _mask_missing(self, values: NDArray[Any]) -> NDArray[Any]:
        """Replaces the values that equal a number in `na_values` with NaN."""
        if not len(markers := self.numeric_markers):
            return values
        # A float32 column holds a marker such as -99.9 rounded to float32.
        with np.errstate(over="ignore"):
            markers = markers.astype(values.dtype) if values.dtype.kind == "f" else markers
        return np.where(np.isin(values, markers), np.nan, values)

    def _match_names(self, model_names: list[str]) -> list[str]:
        """Returns the file's name for each of `model_names`, by `fold_name` or else by position."""
        counts = Counter(map(fold_name, self.all_names))
        spellings = {key: name for name in self.all_names if counts[key := fold_name(name)] == 1}
        are_distinct = len(set(map(fold_name, model_names))) == len(model_names)
        names = [spellings.get(fold_name(n), n) if are_distinct else n for n in model_names]
        if set(names) <= set(self.all_names) or len(names) != len(self.names):
            return names
        # A model's names of digits are positions, unless the file has such names too, like years.
        is_positional = self.names == make_positional_names(len(names))
        has_digit_names = not is_positional and any(map(str.isdigit, self.names))
        if self.source.has_names and (has_digit_names or not all(map(str.isdigit, names))):
            return names
        self.report(f"matched the columns to {format_names(model_names)} by position")
        return self.names

    def _check_names(self, names: list[str]) -> None:
        counts = Counter(self.all_names)
        if not 0 < (count := len(names)) <= MAX_COLUMNS:
            raise InputValueError(f"between 1 and {MAX_COLUMNS} columns are needed; got {count}")
        if missing := [name for name in names if not counts[name]]:
            raise InputValueError(
                f"it has no column {format_names(missing)}; it has {format_names(counts)}"
            )
        if duplicates := dict.fromkeys(name for name in names if counts[name] > 1):
            raise InputValueError(f"it has more than one column named {format_names(duplicates)}")


def _cast_numbers(values: NDArray[Any], dtype: str | None) -> Any:
    """Casts `values` to a boolean or integer `dtype`, or to its nullable form if one is NaN."""
    if dtype in (None, "category") or np.dtype(dtype).kind == "f" or values.dtype.kind != "f":
        return values
    if not (is_missing := np.isnan(values)).any():
        return values.astype(dtype)
    # float64 rounds the largest 64-bit integers up, beyond the range of their type.
    if is_missing.all() or np.nanmax(values) >= 2.0**63:
        return values
    array_type = pd.arrays.BooleanArray if dtype == "bool" else pd.arrays.IntegerArray
    return array_type(np.nan_to_num(values).astype(dtype), is_missing)


def _build_frame(columns: dict[str, Any]) -> pd.DataFrame:
    """Returns a frame of `columns` without a copy. None becomes a column of NaT."""
    row_count = max((len(column) for column in columns.values() if column is not None), default=1)
    filled = {name: pd.NaT if column is None else column for name, column in columns.items()}
    return pd.DataFrame(filled, range(row_count), copy=False)
