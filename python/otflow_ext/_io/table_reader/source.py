"""The options, interface and column-name rules that the readers of all formats share."""

import abc
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

VALUES_PER_BLOCK = 1 << 18
FORMULA_PREFIX = r"['\s]*[-=+@]"

# Consecutive rows, by column name. A numeric column is a NumPy array, and a text column an Arrow
# array of strings. None stands for a column of another type, such as dates or lists.
type Block = dict[str, Any]


class ReadOptions(NamedTuple):
    """The options for reading a file. None means that the value is detected from the file."""

    array: str | None = None  # the name of an array in an .npz file
    separator: str | None = None
    decimal: str | None = None
    header_line: int | None = None  # 0 for no header
    encoding: str = "utf-8-sig"
    skip_lines: Sequence[int] = ()
    na_values: Sequence[str] = ()  # markers of a missing value, besides the built-in ones
    keep_labels: Sequence[str] = ()  # built-in markers that are labels in a text column
    keep_totals: bool = False
    version_1_decimals: bool = False  # round Parquet decimals as format version 1 checkpoints did


class TableSource(abc.ABC):
    """The reader of one file format."""

    names: list[str]
    has_names = True  # False if the names are only positions
    index_names: Sequence[str] = ()  # columns that are read only on request
    # The name of the pandas dtype that each numeric or categorical column has without missing
    # values. A text file has these only after `read_columns`.
    dtypes: dict[str, str]

    def get_categories(self, name: str) -> tuple[list[str], bool]:
        """Returns the labels that the file lists for a column, and whether they are ordered."""
        return [], False

    @abc.abstractmethod
    def iter_blocks(self, names: list[str], text_names: Collection[str]) -> Iterator[Block]:
        """Yields every row of the columns `names`, which must be numeric unless in `text_names`."""

    def iter_data_blocks(self, names: list[str], text_names: Collection[str]) -> Iterator[Block]:
        """`iter_blocks` without the rows that are not data, such as totals and footnotes."""
        return self.iter_blocks(names, text_names)

    def read_columns(
        self,
        names: list[str],
        text_names: Collection[str],
        numeric_names: Collection[str],
        allows_categories: bool,
    ) -> Block:
        """Reads the whole columns `names`. Empty if there are no rows.

        `text_names` and `numeric_names` apply to the columns whose type the file does not state.
        Messages suggest reading a column as categories only if `allows_categories`.
        """
        text_names = set(text_names).difference(self.dtypes)
        return concatenate_blocks(list(self.iter_blocks(names, text_names)))


def get_block_row_count(column_count: int) -> int:
    return max(100, VALUES_PER_BLOCK // column_count)


def is_numeric(column: Any) -> bool:
    """Whether `column`, a value of a `Block`, holds numbers."""
    return isinstance(column, np.ndarray)


def select_rows(block: Block, is_selected: Any) -> Block:
    """Returns the rows of a text file's `block` that the mask `is_selected` marks."""
    if is_selected.all():
        return block
    return {n: c[is_selected] if is_numeric(c) else c.filter(is_selected) for n, c in block.items()}


def concatenate_blocks(blocks: list[Block]) -> Block:
    """Concatenates `blocks`, and empties them to free each column as soon as it is copied."""
    return {
        name: _concatenate_parts([block.pop(name) for block in blocks])
        for name in (list(blocks[0]) if blocks else ())
    }


def _concatenate_parts(parts: list[Any]) -> Any:
    import pyarrow as pa  # Slow to import, and the command imports this module at its start.

    if all(map(is_numeric, parts)):
        return np.concatenate(parts)
    # A Parquet file without a value in a text column can give it a numeric type.
    parts = [pa.nulls(len(p), pa.string()) if _is_all_nan(p) else p for p in parts]
    return pa.chunked_array(parts) if all(isinstance(p, pa.Array) for p in parts) else None


def _is_all_nan(part: Any) -> bool:
    return is_numeric(part) and bool(np.isnan(part).all())


def escape_formula(text: str) -> str:
    """Prefixes an apostrophe to a `text` that a spreadsheet would evaluate, such as =1+1."""
    return re.sub(f"^(?={FORMULA_PREFIX})", "'", text)


def unescape_formula(cell: str) -> str:
    return re.sub(rf"^\s*'(?={FORMULA_PREFIX})", "", cell)


def fold_label(label: str) -> str:
    """Returns a key that ignores surrounding whitespace, its type, and Unicode normal form."""
    return " ".join(unicodedata.normalize("NFC", label).split())


def fold_name(name: str) -> str:
    """Returns a key that ignores letter case, and all that `fold_label` ignores."""
    return fold_label(name).casefold()
