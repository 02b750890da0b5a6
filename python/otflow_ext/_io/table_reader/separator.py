"""Detects the separator of a text file from its first lines."""

import itertools
from collections import Counter
from collections.abc import Sequence

from otflow_ext._io.table_reader.header import find_header_by_names
from otflow_ext._io.table_reader.numbers import is_number, is_text
from otflow_ext._io.table_reader.tokenizer import NO_SEPARATOR, Record, split_sample
from otflow_ext._utils.errors import InputValueError

# Commas also occur in numbers, and spaces in everything, so they are tried last.
_SEPARATORS = "\t;|, "


def detect_separator(lines: list[str], first_line: int, expected_names: Sequence[str]) -> str:
    """Returns the first separator that isolates numbers, preferably below a matching header.

    `expected_names` are the columns of the model that the file is read for, if any.
    """
    text = "".join(lines)
    splits = {s: split_sample(lines, s, first_line) for s in _SEPARATORS if s in text}
    # Quoted labels can contain any separator, so the model's names are the better evidence.
    first_records = split_sample(lines[:1], NO_SEPARATOR) if len(expected_names) == 1 else []
    if find_header_by_names(first_records, expected_names):
        return NO_SEPARATOR
    for separator, records in splits.items():
        has_header = separator != " " and find_header_by_names(records[:1], expected_names)
        if has_header and _count_regular_records(records[:2]) == len(records[:2]):
            return separator
    candidates = {s: records for s, records in splits.items() if _isolates_numbers(records, s)}
    # A table of text has no numbers to isolate, so its separator must split all the later rows.
    splitting = [s for s, records in splits.items() if s != " " and _splits_all_rows(records)]
    regular_counts = {s: _count_regular_records(records) for s, records in splits.items()}
    # A candidate that gives fewer regular records splits labels, such as "Type 1" or "a|2".
    best = max([*candidates, *splitting], key=lambda s: (regular_counts[s], s != " "), default=None)
    if best not in candidates:
        return best or NO_SEPARATOR
    with_header = (s for s, records in candidates.items() if _has_matching_header(records))
    separator = next(with_header, next(iter(candidates)))
    if separator in ", " and _is_one_column(candidates[separator], separator, len(expected_names)):
        return NO_SEPARATOR
    return separator


def _count_regular_records(records: list[Record]) -> int:
    """Returns how many `records` have the most frequent number of cells above one."""
    return max(Counter(len(r.cells) for r in records if len(r.cells) > 1).values(), default=0)


def _splits_all_rows(records: list[Record]) -> bool:
    """Whether the later half of `records` have several cells, except for footnotes below them."""
    is_split = [len(record.cells) > 1 for record in records[len(records) // 2 :]]
    split_count = sum(is_split)
    return all(is_split[:split_count]) and split_count > len(is_split) / 2


def _isolates_numbers(records: list[Record], separator: str) -> bool:
    """Whether most of the later half of `records` have several cells, one of them a number."""
    nonempty = [record.cells for record in records if "".join(record.cells).strip()]
    body = nonempty[len(nonempty) // 2 :]
    if separator == " " and any(cell.endswith((",", ";")) for cells in body for cell in cells):
        return False
    numeric_row_count = sum(
        len(cells) > 1 and any(is_number(c) and "\n" not in c for c in cells) for cells in body
    )
    # Most rows may have only missing values.
    is_sparse = separator != " " and numeric_row_count > 0 and min(map(len, body)) > 1
    return is_sparse or numeric_row_count > len(body) / 2


def _has_matching_header(records: list[Record]) -> bool:
    """Whether the first record that is as wide as the table has no numbers."""
    width = max(len(record.cells) for record in records[len(records) // 2 :])
    first = next(record for record in records if len(record.cells) == width)
    return not any(map(is_number, first.cells))


def _is_one_column(records: list[Record], separator: str, expected_width: int) -> bool:
    """Whether the lines are single numbers, such as 1,5 or 1 234, that contain the separator."""
    body = list(itertools.dropwhile(lambda record: is_text(record.text), records))
    split_records = [record for record in body if len(record.cells) > 1]
    # A few lines of text are invalid values, and are reported as such if they have no separator.
    if not split_records or any(is_text(record.text) for record in split_records):
        return False
    if len(body) < len(records):
        header = records[-len(body) - 1]
        if len(header.cells) > 1 and not header.text.startswith("#"):
            return False
        if len(header.cells) == 1 and header.line + 1 == body[0].line:
            return True
    if expected_width == 1 or any(len(r.cells) == 1 and is_number(r.text) for r in body):
        record = split_records[0]
        raise InputValueError(
            f"line {record.line}: {record.text.strip()!r} can be one number or several; "
            f"pass `separator=';'` for one column, or `separator='{separator}'`"
        )
    return False
