"""Finds the header among a text file's first records, or raises an error if it is ambiguous.

docs/command-line.md states the rules.
"""

import itertools
import re
from collections.abc import Sequence

import numpy as np

from otflow_ext._io.table_reader.numbers import is_number, is_text, parse_cells
from otflow_ext._io.table_reader.source import fold_name, unescape_formula
from otflow_ext._io.table_reader.tokenizer import Record
from otflow_ext._utils.arrays import make_positional_names
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import truncate_text

_SAMPLE_ROW_COUNT = 30
# Integers are labels if the columns below have no integers and this many decimal digits in total.
_MIN_DECIMAL_DIGITS = 20
_MIN_ROWS_FOR_RANGE = 5
_MIN_YEAR, _MAX_YEAR, _MAX_YEAR_GAP = 1800, 2200, 10


def get_header_names(header: Record) -> list[str]:
    cells = header.cells
    # NumPy's savetxt puts "# " before the header.
    if header.text.startswith("# "):
        cells = cells[1:] if cells[0] == "#" and header.text[2].strip() else cells
        cells = [re.sub(r"^# (?=\w)", "", cells[0]), *cells[1:]]
    return [unescape_formula(cell).strip() for cell in cells]


def find_header(records: list[Record], expected_names: Sequence[str]) -> tuple[Record | None, int]:
    """Returns the header, or None, and the number of the line on which the table starts.

    `expected_names` are the columns of the model that the file is read for, if any.
    """
    layout = _ColumnLayout(records)
    first_index = next((i for i, r in enumerate(records) if layout.is_data(r)), len(records) // 2)
    # A title above numbers can repeat the names, and so can the labels below a header.
    leading_records = records[: first_index + 1][:: 1 if layout.numeric_columns else -1]
    if header := find_header_by_names(leading_records, expected_names):
        return header, header.line
    if _has_quoted_header(records):
        return records[0], records[0].line
    if not layout.numeric_columns:
        return _find_text_header(layout, records)
    if candidates := list(filter(layout.could_be_header, records[:first_index])):
        header = _choose_header(layout, candidates, records)
        if not (layout.is_mostly_text(header) or _is_numeric_header(layout, header, records)):
            raise _make_ambiguity_error(header)
        return header, header.line
    body = list(itertools.dropwhile(layout.is_title, records))
    first = next((r for r in body if any(map(is_number, r.cells))), records[first_index])
    if _is_numeric_header(layout, first, records):
        return first, first.line
    return None, (body or records)[0].line


class _ColumnLayout:
    """Which columns hold values and which hold numbers, judged by the later half of the records."""

    def __init__(self, records: list[Record]) -> None:
        nonempty = [record.cells for record in records if any(map(str.strip, record.cells))]
        body = nonempty[len(nonempty) // 2 :]
        if not any(is_number(cell) for cells in body for cell in cells):
            body = [cells for cells in nonempty if any(map(is_number, cells))][-1:] or nonempty
        self.width = max(map(len, body), default=0)
        sample = body[:: 1 + len(body) // _SAMPLE_ROW_COUNT]
        columns = list(itertools.zip_longest(*sample, fillvalue=""))
        self.used_columns = [i for i, column in enumerate(columns) if any(map(str.strip, column))]
        # Maps the index of each numeric column to the notations of its cells.
        self.numeric_columns = {
            index: {"", *map(_get_notation, column)}
            for index, column in enumerate(columns)
            if sum(map(is_number, column)) >= max(1, sum(map(is_text, column)))
        }

    def get_numeric_cells(self, record: Record) -> list[str]:
        """Returns the cells of `record` in the numeric columns.

        A cell whose notation its column lacks, like `5%` above plain numbers, becomes "name".
        """
        cells = record.cells + [""] * (self.width - len(record.cells))
        return [
            cells[i].strip() if _get_notation(cells[i]) in notations else "name"
            for i, notations in self.numeric_columns.items()
        ]

    def is_data(self, record: Record) -> bool:
        cells = self.get_numeric_cells(record)
        return sum(map(is_number, cells)) > len(cells) / 2 and not any(map(is_text, cells))

    def is_mostly_text(self, record: Record) -> bool:
        cells = self.get_numeric_cells(record)
        return sum(map(is_text, cells)) > sum(map(is_number, cells))

    def fills_most_columns(self, record: Record) -> bool:
        """Whether `record` has cells in most columns, and fits the table, unlike a title."""
        count = sum(bool(cell.strip()) for cell in record.cells)
        has_table_width = len(record.cells) >= self.width >= count
        return count > len(self.used_columns) / 2 and has_table_width

    def could_be_header(self, record: Record) -> bool:
        """Whether `record` has text above numbers, and fills most columns or the last one."""
        names = get_header_names(record)
        has_name = [index < len(names) and bool(names[index]) for index in self.used_columns]
        is_comment = record.text.startswith("#") and sum(map(bool, names)) > self.width
        return (
            any(map(is_text, self.get_numeric_cells(record)))
            and (sum(has_name) > len(has_name) / 2 or has_name[-1])
            and not is_comment
        )

    def has_table_width(self, record: Record) -> bool:
        names = get_header_names(record)
        return len(names) > self.used_columns[-1] and not any(names[self.width :])

    def is_title(self, record: Record) -> bool:
        """Whether `record` is a title or comment, and not a row, in a file without a header."""
        is_row = len(record.cells) == self.width and not record.text.startswith("#")
        return not is_row and is_text(record.cells[0]) and not self.is_data(record)


def _get_notation(cell: str) -> str:
    cell = cell.strip().lower()
    return "boolean" if cell in ("true", "false") else "percent" if cell.endswith("%") else ""


def find_header_by_names(records: list[Record], names: Sequence[str]) -> Record | None:
    """Returns the last of `records` that has all of `names`."""
    # Positional names such as 0, 1, 2 are also plausible values, so they identify no header.
    if all(name.isdecimal() and len(name) < 4 for name in names):
        return None
    keys = set(map(fold_name, names))
    matches = (r for r in reversed(records) if keys <= set(map(fold_name, get_header_names(r))))
    return next(matches, None)


def _find_text_header(layout: _ColumnLayout, records: list[Record]) -> tuple[Record | None, int]:
    """`find_header` for a table without numeric columns."""
    first = next(filter(layout.fills_most_columns, records), records[0])
    rows = [record.cells for record in records if record.line > first.line]
    columns = itertools.zip_longest(*rows, fillvalue="")
    # Labels recur in their columns, and names do not.
    recurs = [
        cell.strip() in map(str.strip, column)
        for cell, column in zip(first.cells, columns, strict=False)
        if is_text(cell)
    ]
    is_header = any(map(is_text, first.cells)) and sum(recurs) <= len(recurs) / 2
    if is_header:
        return first, first.line
    return None, next(itertools.dropwhile(layout.is_title, records), first).line


def _has_quoted_header(records: list[Record]) -> bool:
    """Whether only the first record is fully quoted, as `write_table` and R write a header."""
    first, *rest = records
    return (
        _is_fully_quoted(first)
        and any(cell and not (is_number(cell) and "," in cell) for cell in first.cells)
        and bool(rest)
        and len(rest[0].cells) == len(first.cells)
        and not all(map(is_text, rest[0].cells))
        and not any(map(_is_fully_quoted, rest))
    )


def _choose_header(
    layout: _ColumnLayout, candidates: list[Record], records: list[Record]
) -> Record:
    """Returns the header among the last `candidates` that no empty line separates."""
    gaps = {a.line: b.line - a.last_line for a, b in itertools.pairwise(records)}
    group = [candidates[-1]]
    for upper in reversed(candidates[:-1]):
        is_comment = upper.text.startswith(("#", "sep=")) and not group[0].text.startswith("#")
        if is_comment or group[0].line - upper.last_line > gaps.get(candidates[-1].line, 1):
            break
        group.insert(0, upper)
    runs = [list(run) for key, run in itertools.groupby(group, layout.is_mostly_text) if key]
    if not runs:
        return group[0]
    upper, *lower = runs[-1]
    # A title that a separator splits into words rarely has the width of the table.
    while lower and layout.has_table_width(lower[-1]) and not layout.has_table_width(upper):
        upper, *lower = lower
    # Names above units look the same as a title above names.
    if lower:
        last, skip_lines = lower[-1], ",".join(str(record.line) for record in lower)
        raise InputValueError(
            f"the header can be {_format_record(upper)} or {_format_record(last)}; pass "
            f"`header_line={upper.line}` `skip_lines={skip_lines}`, or `header_line={last.line}`"
        )
    return upper


def _is_numeric_header(layout: _ColumnLayout, record: Record, records: list[Record]) -> bool:
    """Whether `record`, which has numbers, is the header. Raises an error if that is ambiguous."""
    cells = layout.get_numeric_cells(record)
    number_indices = [index for index, cell in enumerate(cells) if is_number(cell)]
    labels = [cells[index] for index in number_indices]
    later_rows = (r for r in records if r.line > record.line and layout.is_data(r))
    rows = list(itertools.islice(later_rows, _SAMPLE_ROW_COUNT))
    if not rows or not labels or len(set(labels)) < len(labels):
        return False
    all_columns = list(zip(*map(layout.get_numeric_cells, rows), strict=True))
    columns = [all_columns[index] for index in number_indices]
    values = parse_cells(labels)
    body = parse_cells([cell for column in columns for cell in column]).reshape(len(labels), -1)
    are_integers = all(label.isdecimal() for label in labels)
    is_single_number = len(labels) == 1 < sum(bool(cell.strip()) for cell in record.cells)
    are_positions = labels == make_positional_names(len(labels)) and not is_single_number
    are_years = are_integers and _are_year_labels(values, body)
    digit_count = sum(map(_count_decimal_digits, columns)) if are_integers else 0
    has_other_format = digit_count >= _MIN_DECIMAL_DIGITS
    is_sequence = _is_evenly_spaced(values) and not _is_evenly_spaced(body[:, 0])
    looks_like_labels = are_positions or are_years or is_sequence
    # pandas names the columns of an array 0, 1, 2, and leaves its index column unnamed.
    has_index = not record.cells[0] and [row.cells[0] for row in rows[:3]] == ["0", "1", "2"]
    has_row_labels = has_index or (is_text(cells[0]) and (len(labels) > 1 or are_years))
    if (are_positions and has_other_format) or (
        has_row_labels and (looks_like_labels or has_other_format)
    ):
        return True
    is_quoted = _is_fully_quoted(record) and not any(map(_is_fully_quoted, rows))
    if is_quoted or looks_like_labels or has_other_format or _is_out_of_range(values, body):
        raise _make_ambiguity_error(record)
    return False


def _is_fully_quoted(record: Record) -> bool:
    return record.text.startswith('"') and record.text.count('"') >= 2 * len(record.cells)


def _are_year_labels(values: np.ndarray, body: np.ndarray) -> bool:
    """Whether `values` are years above no years in `body`, or close years above at most half."""
    is_year, is_year_below = ((v >= _MIN_YEAR) & (v <= _MAX_YEAR) for v in (values, body))
    are_adjacent = len(values) > 1 and (np.abs(np.diff(values)) <= _MAX_YEAR_GAP).all()
    return bool(is_year.all() and is_year_below.mean() <= (0.5 if are_adjacent else 0))


def _is_evenly_spaced(values: np.ndarray) -> bool:
    can_compare = len(values) >= 3 and bool(np.isfinite(values).all())
    return can_compare and np.allclose(np.diff(values), values[1] - values[0], rtol=1e-6, atol=0)


def _count_decimal_digits(column: Sequence[str]) -> int:
    """Counts the fractional digits in `column`, or returns 0 if one of its numbers has none."""
    matches = [re.search("[.,]([0-9]+)", cell) for cell in column if is_number(cell)]
    return sum(len(match[1]) for match in matches if match) if all(matches) else 0


def _is_out_of_range(values: np.ndarray, columns: np.ndarray) -> bool:
    """Whether each value is further from its column's range than that range is wide."""
    columns = columns[:, np.isfinite(columns).all(0)]
    if len(values) < 2 or columns.shape[1] < _MIN_ROWS_FOR_RANGE:
        return False
    low, high = columns.min(1), columns.max(1)
    return bool(((values < 2 * low - high) | (values > 2 * high - low)).all())


def _format_record(record: Record) -> str:
    return f"line {record.line} ({truncate_text(record.text.strip(), 40)!r})"


def _make_ambiguity_error(record: Record) -> InputValueError:
    return InputValueError(
        f"{_format_record(record)} can be a header or data; "
        f"pass `header_line={record.line}`, or `header_line=0` for no header"
    )
