"""Converts the cells of a text column to labels. docs/command-line.md states the rules."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from otflow_ext._io.table_reader.numbers import MISSING_MARKERS, Cells, Vector, match_pattern
from otflow_ext._io.table_reader.source import (
    FORMULA_PREFIX,
    ReadOptions,
    fold_label,
    unescape_formula,
)
from otflow_ext._utils.formatting import format_names

# Spellings of missing-value markers that are also common labels, such as sodium or a surname.
_WORDS = frozenset(["None", "none", "NONE", "Na", "Nan", "Null"])
_TWO_LETTER_CODE = "^(?:[A-Z]{2}|[a-z]{2})$"
_MAX_MERGED_LABELS = 10_000  # A column with more is not a category.


def convert_to_text(column: Any) -> Cells:
    """Converts an Arrow array of any scalar type to strings. 7.0 becomes "7", and NaN null."""

    def format_value(value: object) -> str | None:
        if isinstance(value, float) and (math.isnan(value) or value.is_integer()):
            return None if math.isnan(value) else str(int(value))
        return None if value is None else str(value)

    encoded = pc.dictionary_encode(column)
    labels = pa.array(map(format_value, encoded.dictionary.to_pylist()), pa.string())
    return labels.take(encoded.indices)


class LabelParser:
    """Applies `options.na_values` and `options.keep_labels` to text columns.

    Args:
        is_delimited: Whether the file is delimited text, which has no null. Only such a file has
            built-in markers of a missing value and escaped formulas.
    """

    def __init__(self, options: ReadOptions, is_delimited: bool) -> None:
        self.na_values = {"", *(marker.lower() for marker in options.na_values)}
        self.keep_labels, self.is_delimited = set(options.keep_labels), is_delimited
        # The names of the columns in which `parse_column` found each (marker, is_kept).
        self._marker_columns: dict[tuple[str, bool], list[str]] = {}

    def is_marker(self, label: str) -> bool:
        """Whether the trimmed `label` is a built-in marker that is not in `keep_labels`."""
        is_candidate = self.is_delimited and label not in self.keep_labels
        return is_candidate and label.lower() in MISSING_MARKERS

    def parse_column(self, name: str, cells: Cells) -> Cells:
        """Returns the labels of a whole column, with null for the missing values."""
        cells = pc.utf8_trim_whitespace(cells)
        distinct = pc.unique(cells).drop_null()
        is_special = pc.is_in(pc.utf8_lower(distinct), pa.array(self.na_values | MISSING_MARKERS))
        special, others = distinct.filter(is_special), distinct.filter(pc.invert(is_special))
        missing = [label for label in special.to_pylist() if label.lower() in self.na_values]
        for marker in sorted(filter(self.is_marker, set(special.to_pylist()).difference(missing))):
            is_kept = _is_plausible_label(marker, others)
            self._marker_columns.setdefault((marker, is_kept), []).append(name)
            missing += [] if is_kept else [marker]
        if missing:
            cells = pc.if_else(pc.is_in(cells, pa.array(missing)), None, cells)
        if self.is_delimited and len(others) <= _MAX_MERGED_LABELS:
            cells = _merge_spellings(cells, others.to_pylist())
        if self.is_delimited and pc.starts_with(others, "'").true_count:
            cells = pc.replace_substring_regex(cells, f"^'({FORMULA_PREFIX})", r"\1")
        return cells

    def iter_notes(self) -> Iterator[str]:
        """Yields how `parse_column` has read each built-in marker, and the option to change it."""
        for (marker, is_kept), names in self._marker_columns.items():
            start = f"read {marker!r} in column {format_names(names)} as"
            if is_kept:
                yield f"{start} a category; `na_values={marker}` makes it a missing value"
            else:
                yield f"{start} a missing value; `keep_labels={marker}` makes it a category"


def _merge_spellings(cells: Cells, labels: list[str]) -> Cells:
    """Replaces the `labels` that `fold_label` equates with their most frequent spelling."""
    if len(set(map(fold_label, labels))) == len(labels):
        return cells
    counts = pc.value_counts(cells.drop_null()).sort("descending", by="counts").field("values")
    spellings: dict[str, str] = {}
    merged = [spellings.setdefault(fold_label(label), label) for label in counts.to_pylist()]
    return pa.array(merged).take(pc.index_in(cells, counts))


def _is_plausible_label(marker: str, other_labels: Cells) -> bool:
    """Whether `marker` is a word, NA among two-letter codes (Namibia), or a minus beside a plus."""
    if marker in ("NA", "na"):
        is_code = match_pattern(other_labels, _TWO_LETTER_CODE)
        return bool(is_code.sum() > max(1, len(is_code) / 2))
    if marker == "-":
        return bool(match_pattern(other_labels, r"^'?\+$").any())
    return marker in _WORDS


class LabelEncoder:
    """Maps the cells of one column, block by block, to indices into `labels`.

    `labels` starts with a model's `known_labels`, and each unseen label is appended to it.
    """

    def __init__(self, known_labels: Sequence[str], parser: LabelParser) -> None:
        self.labels, self.known_count, self.parser = list(known_labels), len(known_labels), parser
        self._exact_codes = {label: code for code, label in enumerate(known_labels)}
        self._folded_codes = {fold_label(label): code for label, code in self._exact_codes.items()}

    def encode_cells(self, cells: Cells) -> Vector:
        """Returns the index of each cell's label, or NaN for a missing value."""
        encoded = pc.dictionary_encode(cells.fill_null(""))
        codes = np.array([self._find_code(cell) for cell in encoded.dictionary.to_pylist()], float)
        return codes[encoded.indices.to_numpy()]

    def _find_code(self, cell: str) -> float:
        label = unescape_formula(cell) if self.parser.is_delimited else cell
        if cell.strip().lower() in self.parser.na_values:
            return self._exact_codes.get(cell, math.nan) if cell.isspace() else math.nan
        if label in self._exact_codes:
            return self._exact_codes[label]
        # A model from a data frame may have the label with its spaces or its apostrophe.
        for key in (fold_label(label), fold_label(cell)):
            if key in self._folded_codes:
                return self._folded_codes[key]
        if self.parser.is_marker(cell.strip()):
            return math.nan
        self._folded_codes[fold_label(label)] = len(self.labels)
        self.labels.append(label.strip())
        return len(self.labels) - 1
