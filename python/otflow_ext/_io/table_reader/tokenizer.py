"""Splits delimited text into records with line numbers. The `csv` module is the only tokenizer."""

import contextlib
import csv
import functools
import itertools
import operator
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._utils.errors import InputValueError

NO_SEPARATOR = "\x1f"  # a control character that keeps each line as one field
MAX_LINE_LENGTH = 1 << 20
# The cells of a chunk fit in the CPU cache, and its records are too few to trigger a GC pass.
_CHUNK_CHARACTERS, _CHUNK_LINES = 1 << 16, 600
_ENCODING_HINT = "save it as CSV in UTF-8, or pass `encoding`, such as cp1252 or utf-16"


class Record(NamedTuple):
    """One CSV record, which spans several lines if a quoted cell has a line break."""

    line: int  # the number of its first line, from 1
    cells: list[str]
    text: str

    @property
    def last_line(self) -> int:
        return self.line + self.text.removesuffix("\n").count("\n")


class RecordBatch(NamedTuple):
    """Consecutive records in columnar form."""

    line_numbers: NDArray[np.int64]
    widths: NDArray[np.int64]  # the number of cells in each record
    offsets: NDArray[np.int64]  # of each record's first cell
    cells: Any  # an Arrow array of all the records' cells

    def select_records(self, mask: NDArray[np.bool_]) -> "RecordBatch":
        return RecordBatch(
            self.line_numbers[mask], self.widths[mask], self.offsets[mask], self.cells
        )

    def get_column(self, index: int) -> Any:
        """Returns cell `index` of each record, and null for the records that are too short."""
        is_short = self.widths <= index
        indices = pa.array(self.offsets + index, mask=is_short if is_short.any() else None)
        return self.cells.take(indices)

    def get_cells(self, record_index: int) -> list[str]:
        return self.cells.slice(self.offsets[record_index], self.widths[record_index]).to_pylist()

    def has_value(self, index: int) -> NDArray[np.bool_]:
        """Returns which records have more than whitespace in cell `index`."""
        lengths = pc.utf8_length(pc.utf8_trim_whitespace(self.get_column(index)))
        return lengths.fill_null(0).to_numpy() > 0


def read_line_chunks(path: Path, options: ReadOptions, first_line: int = 1) -> Iterator[list[str]]:
    """Yields the lines from `first_line` on. Those in `options.skip_lines` become empty."""
    try:
        file = path.open(encoding=options.encoding)
    except LookupError as error:  # an unknown encoding
        raise InputValueError(str(error)) from error
    with file:
        lines = iter(functools.partial(file.readline, MAX_LINE_LENGTH), "")
        start, line_count = 1, 1
        try:
            while chunk := list(itertools.islice(lines, line_count)):
                text = "".join(chunk)
                if "\0" in text or len(text) >= MAX_LINE_LENGTH:
                    _check_lines(chunk, start)
                for line_number in options.skip_lines:
                    if start <= line_number < start + len(chunk):
                        chunk[line_number - start] = "\n"
                if start + len(chunk) > first_line:
                    yield chunk[max(0, first_line - start) :]
                start += len(chunk)
                max_line_count = 1 + _CHUNK_CHARACTERS * len(chunk) // len(text)
                line_count = min(2 * line_count, max_line_count, _CHUNK_LINES)
        except UnicodeError as error:
            encoding = options.encoding.removesuffix("-sig")
            raise InputValueError(f"it is not {encoding} text; {_ENCODING_HINT}") from error


def has_doubled_line_ends(path: Path, options: ReadOptions) -> bool:
    """Whether lines end in CR CR LF, as csv.writer's do on Windows unless it gets newline="".

    Each such line is read as two, of which the second is empty.
    """
    with path.open(encoding=options.encoding, errors="replace", newline="\n") as file:
        return file.readline(MAX_LINE_LENGTH).endswith("\r\r\n")


def _check_lines(lines: list[str], first_line: int) -> None:
    for line_number, line in enumerate(lines, first_line):
        if "\0" in line:
            raise InputValueError(f"line {line_number} has a NUL character; {_ENCODING_HINT}")
        if len(line) == MAX_LINE_LENGTH:
            raise InputValueError(f"line {line_number} has over {MAX_LINE_LENGTH} characters")


def _create_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    """Without `strict`, the reader accepts text after a closing quote, and unclosed quotes."""
    csv.field_size_limit(MAX_LINE_LENGTH)
    if separator == " ":
        lines = (line.strip() + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def split_sample(lines: list[str], separator: str, first_line: int = 1) -> list[Record]:
    """Splits a file's first `lines` into records, without empty lines and without validation."""
    reader, records, start = _create_reader(lines, separator), [], 0
    # `split_batches` reports an error with its line, if `separator` is the right one.
    with contextlib.suppress(csv.Error):
        for cells in reader:
            text = "".join(lines[start : reader.line_num])
            if len(cells) > 1 or text.strip():
                records.append(Record(first_line + start, cells, text))
            start = reader.line_num
    return records


def split_batches(
    chunks: Iterator[list[str]], separator: str, first_line: int, min_cell_count: int
) -> Iterator[RecordBatch]:
    """Yields all records, including empty lines, in batches of at least `min_cell_count` cells."""
    parts: list[tuple[NDArray[np.int64], NDArray[np.int64], Any]] = []
    cell_count = 0
    unfinished: list[str] = []  # the lines of a record whose quote is still open
    for chunk in chunks:
        lines = unfinished + chunk
        if len("".join(unfinished)) > MAX_LINE_LENGTH:
            break
        if unfinished and '"' not in "".join(chunk):
            unfinished = lines
            continue
        bounds, widths, cells = _split_lines(lines, separator, first_line)
        parts.append((first_line + bounds[:-1], widths, cells))
        first_line, unfinished = first_line + int(bounds[-1]), lines[bounds[-1] :]
        cell_count += max(len(cells), len(widths))
        if cell_count >= min_cell_count:
            yield _join_parts(parts)
            parts, cell_count = [], 0
    if unfinished:
        raise _make_quote_error(first_line)
    if parts:
        yield _join_parts(parts)


def _join_parts(parts: Iterable[tuple[Any, Any, Any]]) -> RecordBatch:
    line_numbers, part_widths, cells = zip(*parts, strict=True)
    widths = np.concatenate(part_widths)
    offsets = widths.cumsum() - widths
    return RecordBatch(np.concatenate(line_numbers), widths, offsets, pa.concat_arrays(cells))


def _split_lines(lines: list[str], separator: str, first_line: int) -> tuple[Any, Any, Any]:
    """Returns the indices in `lines` that bound the complete records, their widths and cells."""
    # The last record is dropped: it is the added empty line, or one with an open quote.
    lines, records = [*lines, "\n"], []
    with contextlib.suppress(csv.Error):  # `_find_bounds` raises it, with the line.
        records = list(_create_reader(lines, separator))
    is_multiline = len(records) != len(lines)
    bounds = _find_bounds(lines, separator, first_line) if is_multiline else np.arange(len(lines))
    del records[-1]
    cells: list[str] = functools.reduce(operator.iadd, records, [])
    widths = np.fromiter(map(len, records), np.int64, len(records))
    return bounds, widths, pa.array(cells, pa.string())


def _find_bounds(lines: list[str], separator: str, first_line: int) -> NDArray[np.int64]:
    """Returns the index in `lines` at which each record starts."""
    reader, starts = _create_reader(lines, separator), [0]
    try:
        for _ in reader:
            if starts[-1] + 1 < reader.line_num < len(lines):
                # Two stray quotes would merge the rows between them into one cell.
                next(_create_reader(lines[starts[-1] : reader.line_num], separator, strict=True))
            starts.append(reader.line_num)
    except csv.Error as error:
        raise _make_quote_error(first_line + starts[-1]) from error
    return np.array(starts[:-1])


def _make_quote_error(line: int) -> InputValueError:
    return InputValueError(
        f"line {line} has a quote that is never closed; correct it, or pass `skip_lines={line}`"
    )
