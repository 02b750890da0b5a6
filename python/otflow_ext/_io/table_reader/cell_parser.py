"""Converts the cells of a text file to numbers, with one decimal mark and one unit per column."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from otflow_ext._io.table_reader import numbers
from otflow_ext._io.table_reader.numbers import Cells, Mask, Vector
from otflow_ext._io.table_reader.source import Block
from otflow_ext._utils.errors import InputValueError

_SAMPLE_CELL_COUNT = 5000
_PADDING_ROW_COUNT = 500  # of each block, that are searched for leading zeros
_MAX_EXACT_INTEGER = 2**53 - 1


class TextColumn(NamedTuple):
    """The cells of one column in one block of rows."""

    name: str
    cells: Cells
    line_numbers: NDArray[np.int64]

    def make_error(self, is_invalid: Mask, problem: str) -> InputValueError:
        """Returns an error that states `problem` for the first cell in `is_invalid`."""
        index = int(is_invalid.argmax())
        text = self.cells[index].as_py().strip()[:40]
        location = f"line {self.line_numbers[index]}, column {self.name!r}"
        return InputValueError(f"{location}: {text!r} {problem}")


class CellParser:
    """Parses blocks in order. Earlier blocks fix the decimal mark and each column's type and unit.

    One of the `untyped_names` is text if its first values are mostly not numbers. In any other
    column, a value that is not a number is an error.
    """

    def __init__(
        self,
        separator: str,
        decimal: str | None,
        na_values: Sequence[str],
        untyped_names: Collection[str],
        allows_categories: bool,
    ) -> None:
        self.separator, self.decimal = separator, decimal
        self.na_values, self.untyped_names = na_values, set(untyped_names)
        self.allows_categories = allows_categories
        self.exclude_hint = ", or `exclude` the column" if untyped_names else ""
        self.is_numeric: dict[str, bool] = {}
        self.dtypes: dict[str, str] = {}  # "bool", "int64" or "float64", for the `untyped_names`
        self.zero_padded_names: set[str] = set()  # integer columns with a cell such as 007
        self.needs_normalization: set[str] = set()  # columns whose raw cells Arrow could not cast
        self.units: dict[str, set[str]] = {}

    def parse_block(self, columns: list[TextColumn], unselected: Iterable[Cells]) -> Block:
        """Parses `columns`. The `unselected` columns only resolve an ambiguous decimal mark.

        The result has None for a text column.
        """
        self.decimal = self.decimal or self._detect_decimal(columns, unselected)
        return {column.name: self.parse_column(column) for column in columns}

    def parse_column(self, column: TextColumn) -> Vector | None:
        """Returns the values of `column` with NaN for the missing ones, or None if it is text."""
        name, cells = column.name, column.cells
        if not self.is_numeric.get(name, True):
            return None
        decimal, units = self.decimal or ".", None
        is_plain = name not in self.needs_normalization
        values = numbers.parse_plain_numbers(cells, decimal) if is_plain else None
        if values is None:
            self.needs_normalization.add(name)
            cells = numbers.normalize_cells(cells, self.na_values)
            values = numbers.parse_plain_numbers(cells, decimal)
        if values is None:
            cells, units = numbers.split_units(cells)
            if (
                name in self.untyped_names
                and name not in self.is_numeric
                and _is_mostly_text(cells)
            ):
                self.is_numeric[name] = False
                return None
            values = numbers.parse_numbers(cells, decimal)
            if (is_invalid := np.isnan(values) & numbers.is_present(cells)).any():
                raise self._make_number_error(column, is_invalid)
        if not np.isnan(values).all():
            self.is_numeric[name] = True
            if name in self.untyped_names and self.dtypes.get(name) != "float64":
                self._update_dtype(name, cells, values)
        self._check_units(column, values, units)
        return values

    def _update_dtype(self, name: str, cells: Cells, values: Vector) -> None:
        """Widens the dtype of column `name` to hold `values`, as `cells` spell them."""
        dtype = "float64"
        if not numbers.contains_any(cells, (self.decimal or ".").encode(), b"e"):
            is_exact = max(np.nanmax(values), -np.nanmin(values)) <= _MAX_EXACT_INTEGER
            dtype = "int64" if is_exact else dtype
            if is_exact and numbers.match_pattern(cells[:_PADDING_ROW_COUNT], "^0[0-9]").any():
                self.zero_padded_names.add(name)
        elif pc.all(pc.is_in(cells, pa.array(["true", "false", None]))).as_py():
            dtype = "bool"
        widths = ["bool", "int64", "float64"]
        self.dtypes[name] = max(dtype, self.dtypes.get(name, dtype), key=widths.index)

    def _detect_decimal(self, columns: list[TextColumn], unselected: Iterable[Cells]) -> str | None:
        """Returns the mark that most numbers require, or None if none has a point or a comma."""
        columns = [c for c in columns if self.is_numeric.get(c.name, True)]
        columns = [c for c in columns if numbers.contains_any(c.cells, b".", b",")]
        # The first rows usually decide.
        for row_count in (1 + _SAMPLE_CELL_COUNT // max(1, len(columns)), None):
            if decimal := self._find_majority_decimal([c.cells[:row_count] for c in columns]):
                return decimal
        # Without semicolons, points that group digits come only with decimal commas.
        ambiguous_marks = "[.,]" if self.separator == ";" else ","
        for column in columns:
            cells = numbers.strip_cells(column.cells, self.na_values)
            has_mark = numbers.match_numbers(cells, ".") & numbers.match_pattern(cells, "[.,]")
            if has_mark.any() and not _is_mostly_text(cells):
                decimal = self._find_majority_decimal(list(unselected))
                is_ambiguous = has_mark & numbers.match_pattern(cells, ambiguous_marks)
                if decimal or not is_ambiguous.any():
                    return decimal or "."
                problem = "can be read in two ways; pass `decimal=.` or `decimal=,`"
                raise column.make_error(is_ambiguous, problem)
        return None

    def _find_majority_decimal(self, columns: Sequence[Cells]) -> str | None:
        """Returns the mark that more numbers require, among the mostly numeric `columns`."""
        if not columns:
            return None
        cells = numbers.strip_cells(pa.concat_arrays(columns), self.na_values)
        shape = len(columns), -1
        with_point, with_comma = (numbers.match_numbers(cells, m).reshape(shape) for m in ".,")
        present_counts = numbers.is_present(cells).reshape(shape).sum(1)
        is_numeric = (with_point | with_comma).sum(1) > present_counts / 2
        with_point, with_comma = with_point[is_numeric], with_comma[is_numeric]
        if (with_point == with_comma).all():
            return None
        return "." if with_point.sum() >= with_comma.sum() else ","

    def _check_units(self, column: TextColumn, values: Vector, units: Cells | None) -> None:
        """Rejects mixed `units`, such as $5 with €5, or 3% with 0.05. Zero matches any unit."""
        is_nonzero = np.isfinite(values) & (values != 0)
        seen = self.units.setdefault(column.name, set())
        if units is None and seen <= {""}:
            seen.update([""] if is_nonzero.any() else [])
            return
        units = pa.repeat("", len(values)) if units is None else units.fill_null("")
        for unit in units.filter(is_nonzero).unique().to_pylist():
            seen.add(unit)
            # An amount without a currency symbol is in the currency of the others.
            if len(seen if "%" in seen else seen - {""}) > 1:
                has_unit = is_nonzero & pc.equal(units, unit).to_numpy(zero_copy_only=False)
                problem = "has another unit than the values above it; convert them to one unit"
                raise column.make_error(has_unit, problem + self.exclude_hint)

    def _make_number_error(self, column: TextColumn, is_invalid: Mask) -> InputValueError:
        index, mark = int(is_invalid.argmax()), self.decimal or "."
        problem = "is not a number; pass `na_values` if it marks a missing value"
        if numbers.is_number(column.cells[index].as_py()):
            problem = f"is not a number with the decimal mark {mark!r}; pass `decimal`"
        skip_hint = f", or `skip_lines={column.line_numbers[index]}`"
        may_be_category = self.allows_categories and column.name in self.untyped_names
        type_hint = f", or `column_types={column.name}=category`" if may_be_category else ""
        return column.make_error(is_invalid, problem + skip_hint + type_hint + self.exclude_hint)


def _is_mostly_text(cells: Cells) -> bool:
    """Whether at most half of the non-null stripped `cells` are numbers."""
    is_number = numbers.match_numbers(cells, ".") | numbers.match_numbers(cells, ",")
    present_count = len(cells) - cells.null_count
    return bool(present_count and is_number.sum() <= present_count / 2)
