"""Copies a delimited text file line by line, and replaces only the filled cells."""

import codecs
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from otflow_ext._io.imputation.block_imputer import BlockImputer, FilledColumn
from otflow_ext._io.table_reader.cell_parser import CellParser
from otflow_ext._io.table_reader.numbers import Cells
from otflow_ext._io.table_reader.text_source import ParsedBatch, TextSource
from otflow_ext._io.table_writer import format_cells, quote_cell, write_chunks
from otflow_ext._utils.errors import InputValueError

_LINES_PER_CHUNK = 10_000


def copy_text(source: TextSource, imputer: BlockImputer, output: Path | None) -> None:
    # As plain UTF-8, a byte-order mark is copied if there is one, and not added otherwise.
    encoding = codecs.lookup(source.options.encoding).name.removesuffix("-sig")
    try:
        write_chunks(output, codecs.iterencode(_iter_text(source, imputer, encoding), encoding))
    except UnicodeEncodeError as error:
        raise InputValueError(
            f"the character {error.object[error.start]!r} of a label does not exist in "
            f"{encoding}; save {source.path} as UTF-8"
        ) from error


def _iter_text(source: TextSource, imputer: BlockImputer, encoding: str) -> Iterator[str]:
    """Yields the text of the copy, with the file's own line ends."""
    parser, next_line = source.make_parser(), 1
    batches = source.parse_batches(imputer.names, imputer.encoders, parser)
    with source.path.open(encoding=encoding, newline="") as lines:
        for batch in imputer.table.guard_reads(batches):
            parts: list[str] = []
            records = batch.records
            for row, fields in sorted(_fill_batch(source, imputer, parser, batch).items()):
                line, cells = int(records.line_numbers[row]), records.get_cells(row)
                line_count = 1 + "".join(cells).count("\n")
                parts += itertools.islice(lines, line - next_line)
                record = "".join(itertools.islice(lines, line_count))
                parts.append(_replace_fields(record, cells, fields, source.separator))
                next_line = line + line_count
            line_count = max(0, int(records.line_numbers[-1]) - next_line)
            yield "".join([*parts, *itertools.islice(lines, line_count)])
            next_line += line_count
        yield from map("".join, itertools.batched(lines, _LINES_PER_CHUNK))


def _fill_batch(
    source: TextSource, imputer: BlockImputer, parser: CellParser, batch: ParsedBatch
) -> dict[int, dict[int, str]]:
    """Returns the text of the filled cells, by row index and field index."""
    fields: dict[int, dict[int, str]] = {}
    for column in imputer.fill_block(batch.block, source.find_data_rows(batch)):
        index = source.indices[source.names.index(column.name)]
        texts = _format_filled_cells(column, batch.records.get_column(index), parser)
        for row, text in zip(np.flatnonzero(column.is_filled).tolist(), texts, strict=True):
            fields.setdefault(row, {})[index] = text
    return fields


def _format_filled_cells(column: FilledColumn, cells: Cells, parser: CellParser) -> list[str]:
    """Spells each filled value as another of the `cells` does, or else in the file's notation."""
    separator, filled_values = parser.separator, column.values[column.is_filled]
    texts = format_cells(column.spec, filled_values, separator).to_pylist()
    if column.spec.labels is None:
        # A column that mixes percentages and bare numbers could not be read again.
        unit = "%" if "%" in parser.units.get(column.name, ()) else ""
        texts = [quote_cell(t.replace(".", parser.decimal or ".") + unit, separator) for t in texts]
    is_example = ~column.is_filled & np.isin(column.values, filled_values)
    values, indices = np.unique(column.values[is_example], return_index=True)
    examples = cells.filter(is_example).take(indices).to_pylist()
    spellings = {v: quote_cell(c.strip(), separator) for v, c in zip(values, examples, strict=True)}
    return list(map(spellings.get, filled_values, texts))


def _replace_fields(record: str, cells: list[str], fields: dict[int, str], separator: str) -> str:
    """Returns the text `record`, which was parsed as `cells`, with new text in `fields`."""
    content = record.rstrip("\r\n")
    # A run of spaces is one separator, so such a record is written anew from its cells.
    if separator == " ":
        texts = [quote_cell(cell, separator, not cell) for cell in cells]
    else:
        pieces = iter(content.split(separator))
        texts = [separator.join(itertools.islice(pieces, 1 + c.count(separator))) for c in cells]
    texts += [""] * (1 + max(fields) - len(texts))
    for index, text in fields.items():
        # The old cell's leading spaces and byte-order mark stay.
        texts[index] = re.split("[^ \ufeff]", texts[index], maxsplit=1)[0] + text
    return separator.join(texts) + record[len(content) :]
