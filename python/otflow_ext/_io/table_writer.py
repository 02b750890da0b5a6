"""Writes blocks of rows as CSV, TSV, Parquet or .npy, by the file's suffix."""

import io
import re
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from otflow_ext._io.table_reader.numbers import Cells, Vector, is_text
from otflow_ext._io.table_reader.source import escape_formula
from otflow_ext._tabular.table_schema import ColumnSpec, decode_column
from otflow_ext._utils.arrays import Matrix
from otflow_ext._utils.atomic_write import open_atomic, wrap_write_errors


def write_table(
    path: Path | None,
    names: list[str],
    blocks: Iterable[Matrix],
    specs: list[ColumnSpec] | None = None,
) -> None:
    """Writes `blocks` to `path` atomically, or prints them as CSV if `path` is None.

    `specs` give the labels and the dtype of each column. Without them, all are numbers.
    """
    suffix = path.suffix.lower() if path else ".csv"
    if path is None or suffix not in (".parquet", ".npy"):
        separator = get_separator(path) if path else ","
        return write_chunks(path, _format_text(names, blocks, specs, separator))
    with open_atomic(path) as file:
        if suffix == ".parquet":
            schema = _build_arrow_table(np.zeros((0, len(names))), names, specs).schema
            tables = (_build_arrow_table(block, names, specs, schema) for block in blocks)
            write_parquet(file, schema, tables)
        elif specs and any(spec.labels is not None for spec in specs):
            dtype = np.dtype([(n, _get_field_dtype(s)) for n, s in zip(names, specs, strict=True)])
            write_numpy(file, dtype, (), (_build_records(block, dtype, specs) for block in blocks))
        else:
            write_numpy(file, np.dtype("<f8"), (len(names),), blocks)


def write_chunks(path: Path | None, chunks: Iterable[bytes]) -> None:
    """Writes `chunks` to `path` atomically, or prints them if `path` is None."""
    if path is None:
        return _print_chunks(chunks)
    with open_atomic(path) as file:
        file.writelines(chunks)


def write_parquet(file: IO[bytes], schema: Any, tables: Iterable[Any]) -> None:
    with pq.ParquetWriter(file, schema) as writer:
        for table in tables:
            writer.write_table(table)


class _AsciiRepr(NamedTuple):
    """Escapes the non-ASCII field names in an .npy header, whose encoding is Latin-1."""

    value: object

    def __repr__(self) -> str:
        return ascii(self.value)


def write_numpy(
    file: IO[bytes], dtype: np.dtype[Any], row_shape: tuple[int, ...], blocks: Iterable[Any]
) -> None:
    """Writes the concatenation of the arrays `blocks` in the .npy format."""

    def write_header(row_count: int) -> None:
        # NumPy pads the header so that the row count can grow in place.
        shape = (row_count, *row_shape)
        descr = np.lib.format.dtype_to_descr(dtype)
        fields = {"descr": _AsciiRepr(descr), "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, fields)

    write_header(row_count := 0)
    for block in blocks:
        file.write(block.astype(dtype).tobytes())
        row_count += len(block)
    file.seek(0)
    write_header(row_count)


def get_separator(path: Path) -> str:
    return "\t" if path.suffix.lower() == ".tsv" else ","


def _print_chunks(chunks: Iterable[bytes]) -> None:
    """Prints `chunks` unbuffered, so that a write error is raised here and not again at exit."""
    sys.stdout.flush()
    stream = getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)
    for chunk in chunks:
        with wrap_write_errors("to standard output"):
            while chunk:
                chunk = chunk[stream.write(chunk) :]


def decode_to_arrow(spec: ColumnSpec, values: Vector) -> Any:
    """Returns the labels or numbers that `values` encode, with null for NaN."""
    array = pa.array(_decode_series(spec, values))
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array


def _decode_series(spec: ColumnSpec, values: Vector) -> Any:
    if spec.dtype == "object":  # Arrow cannot infer its type from a block without values.
        spec = spec._replace(dtype="boolean" if spec.labels is None else "str")
    return decode_column(spec, values)


def _build_arrow_table(
    block: Matrix, names: list[str], specs: list[ColumnSpec] | None, schema: Any = None
) -> Any:
    if specs is None:
        return pa.table(list(np.ascontiguousarray(block.T)), names)
    frame = pd.DataFrame(dict(zip(names, map(_decode_series, specs, block.T), strict=True)))
    return pa.Table.from_pandas(frame, schema, preserve_index=False)


def _get_field_dtype(spec: ColumnSpec) -> np.dtype[Any]:
    """Returns the dtype in a structured array. A nullable type becomes float64."""
    if spec.labels is not None:
        return np.array(spec.labels, str).dtype
    dtype = pd.api.types.pandas_dtype(spec.dtype)
    return dtype if isinstance(dtype, np.dtype) and dtype.kind in "biuf" else np.dtype("<f8")


def _build_records(block: Matrix, dtype: np.dtype[Any], specs: list[ColumnSpec]) -> Any:
    columns = [
        decode_to_arrow(spec, values).fill_null("").to_pylist()
        if spec.labels
        else decode_column(spec, values).to_numpy(np.float64, na_value=np.nan)
        for spec, values in zip(specs, block.T, strict=True)
    ]
    return np.rec.fromarrays(columns, dtype)


def _needs_quotes(text: str) -> bool:
    """Whether a reader could take a name or a label for a value, a comment or several cells.

    A spreadsheet that splits at semicolons must not find a formula inside it either.
    """
    return not is_text(text) or bool(re.search("^[#\ufeff]|[;,\t|]", text))


def quote_cell(cell: str, separator: str, is_forced: bool = False) -> str:
    """Quotes `cell` if `is_forced`, or if it would otherwise be split or trimmed."""
    is_quoted = is_forced or separator in cell or re.search(r'["\r\n]|^\s|\s$', cell)
    return '"' + cell.replace('"', '""') + '"' if is_quoted else cell


def format_cells(spec: ColumnSpec, values: Vector, separator: str) -> Cells:
    """Returns the cells of a delimited file for `values`, with null for NaN."""
    if spec.labels is not None:
        cells = [quote_cell(escape_formula(x), separator, _needs_quotes(x)) for x in spec.labels]
        return pa.array(cells, pa.string()).take(pa.array(values, from_pandas=True).cast("int64"))
    array = decode_to_arrow(spec, values)
    if pa.types.is_boolean(array.type):
        return pc.if_else(array, "True", "False")
    cells = (array.cast(pa.float32()) if array.type == pa.float16() else array).cast(pa.string())
    # Arrow writes 41.0 as 41, which makes a reader infer an integer column.
    if pa.types.is_floating(array.type) and (values == np.trunc(values)).any():
        return pc.replace_substring_regex(cells, "^(-?[0-9]+)$", r"\1.0")
    return cells


def _format_rows(block: Matrix, specs: list[ColumnSpec], separator: str) -> bytes:
    columns = [format_cells(s, v, separator) for s, v in zip(specs, block.T, strict=True)]
    # Readers ignore an empty line, which is what a missing value in a single column would be.
    missing = '""' if len(columns) == 1 else ""
    lines = pc.binary_join_element_wise(*(c.fill_null(missing) for c in columns), separator)
    return "\n".join([*lines.to_pylist(), ""]).encode()


def _format_numbers(block: Matrix, names: list[str], separator: str) -> bytes:
    options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator)
    pyarrow.csv.write_csv(_build_arrow_table(block, names, None), content := io.BytesIO(), options)
    return content.getvalue()


def _format_text(
    names: list[str], blocks: Iterable[Matrix], specs: list[ColumnSpec] | None, separator: str
) -> Iterator[bytes]:
    is_quoted = any(map(_needs_quotes, names))
    header = separator.join(quote_cell(escape_formula(n), separator, is_quoted) for n in names)
    # Yield the header only with the first block, so that an unreadable input prints nothing.
    pending_header = (header or '""').encode() + b"\n"
    for block in blocks:
        if specs is None:
            yield pending_header + _format_numbers(block, names, separator)
        else:
            yield pending_header + _format_rows(block, specs, separator)
        pending_header = b""
    yield pending_header
