"""Reads delimited text files, such as CSV and TSV."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow.compute as pc

from otflow_ext._io.table_reader import numbers, tokenizer
from otflow_ext._io.table_reader.annotations import find_filler_records, match_totals_labels
from otflow_ext._io.table_reader.cell_parser import CellParser, TextColumn
from otflow_ext._io.table_reader.header import find_header, get_header_names
from otflow_ext._io.table_reader.separator import detect_separator
from otflow_ext._io.table_reader.source import (
    Block,
    ReadOptions,
    TableSource,
    concatenate_blocks,
    get_block_row_count,
    is_numeric,
    select_rows,
)
from otflow_ext._io.table_reader.tokenizer import Record, RecordBatch
from otflow_ext._utils.arrays import make_positional_names
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 400, 1 << 22


class ParsedBatch(NamedTuple):
    """Consecutive records, and the block of columns that was parsed from them."""

    records: RecordBatch
    block: Block
    has_totals_label: numbers.Mask


class TextSource(TableSource):
    """Detects the separator and the header from the first lines. Arguments as in `TableFile`."""

    def __init__(
        self,
        path: Path,
        options: ReadOptions,
        report: Callable[[str], None],
        expected_names: Sequence[str],
    ) -> None:
        self.path, self.options, self.report, self.dtypes = path, options, report, {}
        start = options.header_line or 1
        lines = self._read_sample(start)
        self.separator = options.separator or detect_separator(lines, start, expected_names)
        records = tokenizer.split_sample(lines, self.separator, start)
        if options.header_line and (not records or records[0].line != start):
            raise InputValueError(f"`header_line` is {start}, but that line is empty or absent")
        if not records:
            raise InputValueError("it is empty")
        header = records[0] if options.header_line else None
        if options.header_line is None:
            header, start = find_header(self._mask_markers(records), expected_names)
            header = header and next(record for record in records if record.line == start)
            if titles := [r for r in records if r.line < start and any(map(str.strip, r.cells))]:
                report(f"skipped the text above the table, up to line {titles[-1].line}")
        self.has_names = header is not None
        self.first_line = header.last_line + 1 if header else start
        rows = [record.cells for record in records if record.line >= self.first_line]
        self.width = len(get_header_names(header)) if header else max(map(len, rows))
        # `indices` holds the index of each column's field in a record.
        if header is None:
            report("found no header, so the columns are named by position")
            keeps_all = self.width == len(expected_names)
            self.indices = [i for i in range(self.width) if keeps_all or _has_values(rows, i)]
            self.names = make_positional_names(len(self.indices))
        else:
            names = get_header_names(header)
            self.indices = [i for i, name in enumerate(names) if name or "" in expected_names]
            self.names = [names[index] for index in self.indices]
        self.unused_indices = sorted(set(range(self.width)).difference(self.indices))
        for index in self.unused_indices:
            if _has_values(rows, index):
                report(f"left out column {index + 1}, which has no name")

    def iter_blocks(self, names: list[str], text_names: Collection[str]) -> Iterator[Block]:
        return (batch.block for batch in self.parse_batches(names, text_names, self.make_parser()))

    def iter_data_blocks(self, names: list[str], text_names: Collection[str]) -> Iterator[Block]:
        for batch in self.parse_batches(names, text_names, self.make_parser()):
            yield select_rows(batch.block, self.find_data_rows(batch))

    def read_columns(
        self,
        names: list[str],
        text_names: Collection[str],
        numeric_names: Collection[str],
        allows_categories: bool,
    ) -> Block:
        """Reads the whole columns `names`, without totals, footnotes and bare separators."""
        parser = self.make_parser(
            set(names).difference(text_names, numeric_names), allows_categories
        )
        blocks, totals_rows, filler_lines, row_count = [], [], [], 0
        for records, block, has_totals_label in self.parse_batches(names, text_names, parser):
            is_row = ~find_filler_records(records, self.width)
            blocks.append(select_rows(block, is_row))
            filler_lines += records.line_numbers[~is_row].tolist()
            line_numbers = records.line_numbers[is_row]
            indices = np.flatnonzero(has_totals_label[is_row])[:2].tolist()
            totals_rows += [(row_count + index, line_numbers[index]) for index in indices]
            row_count += len(line_numbers)
        for block, name in itertools.product(blocks, parser.untyped_names):
            if parser.is_numeric.get(name, True) and not is_numeric(block[name]):
                block[name] = np.full(len(block[name]), np.nan)
        if filler_lines:
            self.report(f"skipped the lines without data: {format_names(filler_lines)}")
        self.dtypes = parser.dtypes
        for name in sorted(parser.zero_padded_names):
            if allows_categories and self.dtypes[name] == "int64":
                self.report(
                    f"read column {name!r} as numbers, without its leading zeros; "
                    f"`column_types={name}=category` keeps them"
                )
        columns = concatenate_blocks(blocks) if row_count else {}
        # A totals label that occurs twice is the value of a categorical column.
        return self._drop_totals(columns, *totals_rows[0]) if len(totals_rows) == 1 else columns

    def make_parser(
        self, untyped_names: Collection[str] = (), allows_categories: bool = False
    ) -> CellParser:
        options = self.options
        return CellParser(
            self.separator, options.decimal, options.na_values, untyped_names, allows_categories
        )

    def parse_batches(
        self, names: list[str], text_names: Collection[str], parser: CellParser
    ) -> Iterator[ParsedBatch]:
        """Yields the columns `names`. `parser` parses those that are not in `text_names`."""
        indices = dict(zip(self.names, self.indices, strict=True))
        unselected_indices = sorted(set(self.indices).difference(indices[name] for name in names))
        for batch in self._iter_rows():
            block = {name: batch.get_column(indices[name]) for name in names}
            cells = {name: block[name] for name in names if name not in text_names}
            has_label = match_totals_labels(batch) & (not self.options.keep_totals)
            if has_label.any():
                cells |= {n: pc.if_else(has_label, None, cells[n]) for n in cells if not indices[n]}
            columns = [TextColumn(name, cells[name], batch.line_numbers) for name in cells]
            parsed = parser.parse_block(columns, map(batch.get_column, unselected_indices))
            # A column that has only had markers such as None can still turn out to be text.
            block |= {
                name: values
                for name, values in parsed.items()
                if parser.is_numeric.get(name, name not in parser.untyped_names)
            }
            yield ParsedBatch(batch, block, has_label)

    def find_data_rows(self, batch: ParsedBatch) -> numbers.Mask:
        """Returns which records of `batch` are not filler, or a last row with a totals label."""
        is_row = ~find_filler_records(batch.records, self.width)
        if batch.has_totals_label.sum() == 1:
            index = batch.has_totals_label.argmax()
            is_row[index] &= is_row[index + 1 :].any()
        return is_row

    def _read_sample(self, first_line: int) -> list[str]:
        lines, character_count = [], 0
        chunks = tokenizer.read_line_chunks(self.path, self.options, first_line)
        for line in itertools.islice(itertools.chain.from_iterable(chunks), _SAMPLE_LINES):
            lines.append(line)
            if (character_count := character_count + len(line)) > _SAMPLE_CHARACTERS:
                break
        return lines

    def _mask_markers(self, records: list[Record]) -> list[Record]:
        """Replaces each word of `na_values` in `records` with a built-in missing-value marker."""
        if not (markers := {m.lower() for m in self.options.na_values if numbers.is_text(m)}):
            return records
        return [
            r._replace(cells=["na" if c.strip().lower() in markers else c for c in r.cells])
            for r in records
        ]

    def _iter_rows(self) -> Iterator[RecordBatch]:
        """Yields the records that are rows of the table, after checking their widths."""
        path, options = self.path, self.options
        chunks = tokenizer.read_line_chunks(path, options, self.first_line)
        cell_count = get_block_row_count(self.width) * self.width
        # In a table of one column, an empty line is a missing value if a row follows it.
        keeps_empty_lines = self.width == 1 and not tokenizer.has_doubled_line_ends(path, options)
        may_be_whitespace = self.width > 1 or self.separator == " "  # a record of one cell
        trailing_empty_lines: list[RecordBatch] = []
        for batch in tokenizer.split_batches(chunks, self.separator, self.first_line, cell_count):
            batch = batch.select_records(~np.isin(batch.line_numbers, options.skip_lines))
            is_row = batch.widths > 0
            if may_be_whitespace and (has_one_cell := batch.widths == 1).any():
                is_row[has_one_cell] = batch.select_records(has_one_cell).has_value(0)
            if keeps_empty_lines:
                if is_row.any():
                    yield from trailing_empty_lines
                    trailing_empty_lines = []
                is_row = np.logical_or.accumulate(is_row[::-1])[::-1]
                if not is_row.all():
                    trailing_empty_lines.append(batch.select_records(~is_row))
            if is_row.any():
                batch = batch.select_records(is_row)
                self._check_widths(batch)
                yield batch

    def _check_widths(self, batch: RecordBatch) -> None:
        """Rejects a record with a value outside the table's columns."""
        # Spaces do not show which of a short row's values is missing.
        is_invalid = (batch.widths < self.width) & (self.separator == " " and self.width > 1)
        if (is_wide := batch.widths > self.width).any():
            nonempty_counts = numbers.match_pattern(batch.cells, r"\S").cumsum()
            wide = batch.select_records(is_wide)
            last, last_expected = wide.offsets + wide.widths - 1, wide.offsets + self.width - 1
            is_invalid[is_wide] = nonempty_counts[last] > nonempty_counts[last_expected]
        if is_invalid.any():
            line, width = batch.line_numbers[is_invalid][0], batch.widths[is_invalid][0]
            raise InputValueError(
                f"line {line} has {width} fields, but the table has {self.width}; "
                f"correct it, or pass `separator`, `header_line` or `skip_lines={line}`"
            )
        for index in () if self.has_names else self.unused_indices:
            if (has_value := batch.has_value(index)).any():
                raise InputValueError(
                    f"line {batch.line_numbers[has_value][0]} has a value in field {index + 1}, "
                    f"which is empty in the first {_SAMPLE_LINES} lines; add a header to the file"
                )

    def _drop_totals(self, columns: Block, row_index: int, line: int) -> Block:
        """Drops a row with a totals label if it is the last with numbers, and holds the sums."""
        numeric = list(filter(is_numeric, columns.values()))
        totaled = [values for values in numeric if np.isfinite(values[row_index])]
        if not totaled or any(np.isfinite(values[row_index + 1 :]).any() for values in numeric):
            return columns
        if not any(np.isclose(v[row_index], np.nansum(v[:row_index]), 1e-3, 0) for v in totaled):
            raise InputValueError(
                f"line {line} is labelled as totals, but is not the sum of the rows above; "
                f"pass `skip_lines={line}`, or `keep_totals` if it is data"
            )
        self.report(f"skipped the totals on line {line}")
        return {name: column[:row_index] for name, column in columns.items()}


def _has_values(rows: list[list[str]], index: int) -> bool:
    return any(index < len(cells) and cells[index].strip() for cells in rows)
