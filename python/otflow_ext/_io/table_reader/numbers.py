"""The syntax of numbers and missing values in text files, for single cells and Arrow arrays."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

MISSING_MARKERS = frozenset(
    ["", "na", "n/a", "nan", "-nan", "<na>", "null", "none", "\\n", "?", ".", "-", "--", "–", "—"]
) | {"#n/a", "#div/0!", "#value!", "#num!", "#ref!"}
_REPLACEMENTS = {",": ".", "−": "-", "true": "1", "false": "0"}
_GROUP_SEPARATORS = " '’\u00a0\u202f"
_GROUPING_PATTERNS = {".": f"[,{_GROUP_SEPARATORS}]", ",": f"[.{_GROUP_SEPARATORS}]"}  # by decimal
_CURRENCY = "[a-z]{0,2}[$]|[¢£¥\u20a0-\u20bf]|usd|eur|gbp|chf"
_UNIT = f"{_CURRENCY}|%"
# Each pattern captures the sign or parenthesis, so that a substitution can keep it.
_UNIT_PREFIX = f"^([-+−(]?)(?:{_CURRENCY})[{_GROUP_SEPARATORS}]*"
_UNIT_SUFFIX = f"[{_GROUP_SEPARATORS}]*(?:{_UNIT})([-)]?)$"

type Cells = Any  # an Arrow array of strings
type Mask = NDArray[np.bool_]
type Vector = NDArray[np.float64]


def _build_number_pattern(decimal: str) -> str:
    integer = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:{_GROUPING_PATTERNS[decimal]}[0-9]{{3}})+)"
    digits = f"(?:{integer}(?:[{decimal}][0-9]*)?|[{decimal}][0-9]+)(?:e[-+−]?[0-9]+)?"
    # Accounting formats write a negative number in parentheses, or with a trailing sign.
    return rf"[-+−]?(?:{digits}|inf|infinity)|\({digits}\)|{digits}-|true|false"


_NUMBER_PATTERNS = {decimal: _build_number_pattern(decimal) for decimal in ".,"}
_ANY_NUMBER = re.compile("|".join(_NUMBER_PATTERNS.values()))
_MAX_NUMBER_LENGTH = 400


def is_number(cell: str) -> bool:
    """Whether `cell` is a number, with either decimal mark and an optional unit."""
    cell = cell.strip().lower()
    return len(cell) <= _MAX_NUMBER_LENGTH and bool(
        _ANY_NUMBER.fullmatch(cell)
        or _ANY_NUMBER.fullmatch(re.sub(_UNIT_SUFFIX, r"\1", re.sub(_UNIT_PREFIX, r"\1", cell)))
    )


def is_text(cell: str) -> bool:
    """Whether `cell` is neither a number nor a built-in marker of a missing value."""
    return cell.strip().lower() not in MISSING_MARKERS and not is_number(cell)


def match_pattern(cells: Cells, pattern: str) -> Mask:
    return pc.match_substring_regex(cells, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def contains_any(cells: Cells, *substrings: bytes) -> bool:
    """Searches the text of all cells at once, ignoring case: a fast filter for `match_pattern`."""
    _validity, _offsets, data = cells.buffers()
    text = data.to_pybytes().lower() if data else b""
    return any(substring in text for substring in substrings)


def match_numbers(cells: Cells, decimal: str) -> Mask:
    """Returns which stripped `cells` are numbers with the mark `decimal`."""
    return match_pattern(cells, f"^(?:{_NUMBER_PATTERNS[decimal]})$")


def is_present(cells: Cells) -> Mask:
    return cells.is_valid().to_numpy(zero_copy_only=False)


def is_among(cells: Cells, values: Cells) -> Mask:
    return pc.is_in(cells, values).to_numpy(zero_copy_only=False)


@functools.cache
def _build_marker_array(*markers: str) -> Cells:
    return pc.ascii_lower(pa.array([*MISSING_MARKERS, *markers]))


def normalize_cells(cells: Cells, markers: Sequence[str] = ()) -> Cells:
    """Lowercases and trims `cells`, and replaces missing values and `markers` with null."""
    cells = pc.ascii_lower(pc.utf8_trim_whitespace(cells))
    is_missing = pc.is_in(cells, _build_marker_array(*markers))
    return pc.if_else(is_missing, None, cells) if is_missing.true_count else cells


def split_units(cells: Cells) -> tuple[Cells, Cells | None]:
    """Splits normalized `cells` into numbers and currency or percent symbols (None if absent)."""
    units = pc.extract_regex(cells, f"(?P<unit>{_UNIT})")
    if units.null_count == len(units):
        return cells, None
    for pattern in (_UNIT_PREFIX, _UNIT_SUFFIX):
        stripped = pc.replace_substring_regex(cells, pattern, r"\1", max_replacements=1)
        # A symbol alone, as in a line of units, stays text; `$-` becomes a missing value.
        cells = pc.if_else(pc.equal(stripped, ""), cells, stripped)
    return normalize_cells(cells), units.flatten()[0]


def strip_cells(cells: Cells, markers: Sequence[str] = ()) -> Cells:
    """Normalizes `cells` and removes their units."""
    stripped, _ = split_units(normalize_cells(cells, markers))
    return stripped


def parse_plain_numbers(cells: Cells, decimal: str) -> Vector | None:
    """The fast path of `parse_numbers`: casts `cells` with Arrow. Returns None if any fails."""
    if decimal == ",":
        if pc.match_substring(cells, ".").true_count:
            return None
        cells = pc.replace_substring(cells, ",", ".")
    # A failed cast is slow, because it does not stop at the first error.
    if len(cells) and not is_number(cells[0].as_py() or "0"):
        return None
    try:
        values = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
    except pa.ArrowInvalid:
        return None
    # Arrow also accepts nan(123), which must be reported as not a number.
    return values if np.isnan(values).sum() == cells.null_count else None


def parse_numbers(cells: Cells, decimal: str) -> Vector:
    """Parses stripped `cells` with the mark `decimal`. A cell that is not a number gives NaN."""
    cells = pc.if_else(match_numbers(cells, decimal), cells, None)
    cells = pc.replace_substring_regex(cells, _GROUPING_PATTERNS[decimal], "")
    for spelling, replacement in _REPLACEMENTS.items():
        cells = pc.replace_substring(cells, spelling, replacement)
    cells = pc.replace_substring_regex(cells, r"^\(?(.*)[-)]$", r"-\1")
    return cells.cast(pa.float64()).to_numpy(zero_copy_only=False)


def parse_cells(cells: Sequence[str]) -> Vector:
    """Parses each of `cells` with a decimal point if possible, and else with a decimal comma."""
    stripped = strip_cells(pa.array(cells, pa.string()))
    values = parse_numbers(stripped, ".")
    return np.where(np.isnan(values), parse_numbers(stripped, ","), values)
