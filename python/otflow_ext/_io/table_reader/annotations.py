"""Finds the records of a text file that are not data: totals, footnotes and bare separators."""

import numpy as np

from otflow_ext._io.table_reader import numbers
from otflow_ext._io.table_reader.numbers import Mask
from otflow_ext._io.table_reader.tokenizer import RecordBatch

_TOTALS_LABEL = r"(?i)^\s*(?:totals?|grand total|sum)[\s:]*$"
_SENTENCE = r"\pL.*\s\S|\S\s.*\pL"
_MAX_INTERIOR_FRACTION = 0.05


def match_totals_labels(batch: RecordBatch) -> Mask:
    """Returns which records start with a label such as Total."""
    cells = batch.get_column(0)
    if not numbers.contains_any(cells, b"total", b"sum"):
        return np.zeros(len(cells), bool)
    return numbers.match_pattern(cells, _TOTALS_LABEL)


def find_filler_records(batch: RecordBatch, width: int) -> Mask:
    """Returns which records are lines of bare separators, or footnotes at the end of `batch`.

    These are rows with missing values instead, if every one of the `width` columns is also empty
    in another record. So are frequent bare separators between the rows.
    """
    is_filler = np.full(len(batch.widths), width > 1)
    for index in range(width - 1, 0, -1):
        if not is_filler.any():
            break
        is_filler[is_filler] = ~batch.select_records(is_filler).has_value(index)
    if not is_filler.any():
        return is_filler
    is_trailing = np.logical_and.accumulate(is_filler[::-1])[::-1]
    first_cells = batch.get_column(0)
    is_unsplit = (batch.widths == 1) & ~numbers.match_pattern(first_cells, "[0-9]")
    is_footnote = is_trailing & (is_unsplit | numbers.match_pattern(first_cells, _SENTENCE))
    if is_footnote.any():
        is_footnote &= ~numbers.is_among(first_cells, first_cells.filter(~is_trailing))
    is_filler &= is_footnote | ~batch.has_value(0)
    if (is_filler & ~is_trailing).sum() > max(2, _MAX_INTERIOR_FRACTION * len(is_filler)):
        is_filler &= is_trailing
    rows = batch.select_records(~is_filler)
    # A footnote has a first cell, so that column cannot distinguish it from a row.
    indices = range(int(is_footnote.any()), width if is_filler.any() else 0)
    return is_filler & any(rows.has_value(index).all() for index in indices)
