"""Tells categories from identifiers, free text and dates.

A model stores and samples its labels, so these rules also keep private text out of it.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.formatting import format_names

MAX_CATEGORY_COUNT = 1024  # in one column
_FEW_LABELS, _MIN_ROWS_PER_LABEL = 32, 5  # The second applies above the first.
_FEW_UNIQUE_LABELS = 2  # that occur once; more are kept only as a small share of all labels
_MAX_UNIQUE_LABEL_SHARE, _MAX_UNIQUE_ROW_SHARE = 1 / 3, 0.2
_MIN_MATCH_SHARE = 0.9  # of the labels, for a pattern to describe the column
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_PATTERN = (
    r"^\s*(\d{4}[-/.]\d\d?[-/.]\d\d?|\d{4}-(0\d|1[0-2])$|\d\d?[-/]\d\d?[-/]\d{2,4}\b"
    rf"|\d\d?\.\d\d?\.\d{{4}}|\d\d?\W{_MONTH}\W+\d{{2,4}}|{_MONTH}\W+(\d\d?\W+)?\d{{4}})"
    r"|\b\d\d?:\d\d:\d\d"
)
_IDENTIFIER_PATTERN = r"\S@\S+\.\w|[0-9a-f]{8}-[0-9a-f]{4}-|[0-9a-f]{16}|(\d[ -]?){9}"
_EXCLUDED_PATTERN = re.compile(f"{_DATE_PATTERN}|{_IDENTIFIER_PATTERN}", re.IGNORECASE)
_NUMBER_PATTERN = re.compile(r"\s*[-+]?\d*\.?\d+\s*")
_IDENTIFIER_NAME_PATTERN = re.compile(r"(?i:(^|[\W_])id)$|[a-z](Id|ID)$")


def find_labels(
    series: Any, name: str, column_type: str | None, arg_name: str, notes: list[str]
) -> list[str]:
    """Returns the sorted labels of the non-numeric `series`, or none if it is not a category."""
    if column_type == "continuous":
        raise InputTypeError(f"column {name!r} is {series.dtype}, so it cannot be continuous")
    values, counts = _count_values(series)
    if column_type == "category":
        if not 0 < len(values) <= MAX_CATEGORY_COUNT:
            raise InputValueError(
                f"column {name!r} needs 1 to {MAX_CATEGORY_COUNT} labels to be a category; "
                f"got {len(values)}"
            )
        return sorted({*map(str, values.tolist())})
    is_kept = _select_repeated_values(counts)
    labels = sorted({*map(str, values[is_kept].tolist())})
    excluded = [label for label in labels if _EXCLUDED_PATTERN.search(label)]
    if series.dtype.kind in "mMc" or len(excluded) >= _MIN_MATCH_SHARE * len(labels):
        if arg_name == "context":
            raise InputTypeError(
                f"context column {name!r} looks like identifiers, free text or dates; encode it "
                "as numbers, or declare it in column_types as 'category' or 'ignore'"
            )
        return []
    if count := (~is_kept).sum():
        notes.append(f"treated as blanks the {count} labels of {name!r} that occur once")
    words = [label for label in labels if not _NUMBER_PATTERN.fullmatch(label)]
    if 0 < len(words) <= (1 - _MIN_MATCH_SHARE) * len(labels):
        notes.append(f"{name!r} is a category, not a number, because of {format_names(words)}")
    elif len(labels) > _FEW_LABELS:
        notes.append(f"the model stores and samples {len(labels)} labels of {name!r}")
    return labels


def blank_other_labels(series: Any, labels: list[str]) -> Any:
    kept, (values, _) = {*labels}, _count_values(series)
    others = [value for value in values.tolist() if str(value) not in kept]
    return series.mask(series.isin(others)) if others else series


def has_levels(series: Any) -> bool:
    """Whether the values of `series` repeat like those of a category."""
    return bool(_select_repeated_values(_count_values(series)[1]).any())


def list_categories(series: Any, is_used: Callable[[Any], bool]) -> list[Any]:
    """Returns the categories of the dtype. A long list may be of identifiers, and is filtered."""
    categories = series.dtype.categories.tolist()
    return categories if len(categories) <= _FEW_LABELS else [*filter(is_used, categories)]


def is_row_number(series: Any, name: str) -> bool:
    """Whether the numeric `series` has distinct integers, and a name such as "id" or "userId"."""
    if not (_IDENTIFIER_NAME_PATTERN.search(name) and series.dtype.kind in "iuf"):
        return False
    return bool(series.is_unique and (series == series.round()).all())


def _count_values(series: Any) -> tuple[Any, np.ndarray]:
    import pandas as pd

    try:
        indices, values = pd.factorize(series)
    except (TypeError, NotImplementedError):  # The cells are lists or other unhashable objects.
        return pd.Index([]), np.zeros(0, int)
    return values, np.bincount(indices[indices >= 0])


def _select_repeated_values(counts: np.ndarray) -> np.ndarray:
    """Returns a mask of the values to keep as levels, by their row `counts`. It can be empty."""
    is_kept, unique_count = np.ones(len(counts), bool), (counts == 1).sum()
    if unique_count > max(_FEW_UNIQUE_LABELS, _MAX_UNIQUE_LABEL_SHARE * len(counts)):
        is_kept = counts > 1
    is_mostly_unique = unique_count > max(_FEW_UNIQUE_LABELS, _MAX_UNIQUE_ROW_SHARE * counts.sum())
    max_count = min(MAX_CATEGORY_COUNT, max(_FEW_LABELS, counts.sum() / _MIN_ROWS_PER_LABEL))
    return is_kept & (not is_mostly_unique) & (is_kept.sum() <= max_count)
