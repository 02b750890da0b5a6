"""The options for reading a table, which every command that takes a table has."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Option

from otflow_ext._cli.errors import print_note
from otflow_ext._cli.options import make_option_group
from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._utils.errors import InputValueError

if TYPE_CHECKING:
    from otflow_ext._io.table_reader.table_file import TableFile

_make_option = functools.partial(Option, rich_help_panel="Reading the table", show_default=False)


def _parse_read_options(
    array: Annotated[str | None, _make_option(help="Which array of an .npz file.")] = None,
    separator: Annotated[str | None, _make_option(help="One character, or 'tab'.")] = None,
    decimal: Annotated[Literal[".", ","] | None, _make_option(help="The decimal mark.")] = None,
    header_line: Annotated[int | None, _make_option(help="The header's line; 0 for none.")] = None,
    encoding: Annotated[str, _make_option(help="Of a text file, if not UTF-8.")] = "utf-8-sig",
    skip_lines: Annotated[list[str] | None, _make_option(help="Lines to ignore: 2,31.")] = None,
    na_values: Annotated[
        list[str] | None, _make_option(help="Further markers of a missing value: -200,unknown.")
    ] = None,
    keep_labels: Annotated[
        list[str] | None, _make_option(help="Markers that are categories in a text column: NA,?.")
    ] = None,
    keep_totals: Annotated[
        bool, _make_option("--keep-totals", help="A last row named Total is data.")
    ] = False,
) -> ReadOptions:
    separator = "\t" if separator in ("tab", "\\t") else separator
    if separator is not None and len(separator) != 1:
        raise InputValueError(f"--separator must be one character, or 'tab'; got {separator!r}")
    if separator in ('"', "\n", "\r"):
        raise InputValueError(f"--separator cannot be {separator!r}")
    if header_line is not None and header_line < 0:
        raise InputValueError(f"--header-line must be at least 0; got {header_line}")
    if not all(part.isdecimal() and int(part) for part in _split_at_commas(skip_lines)):
        raise InputValueError(f"--skip-lines takes line numbers from 1; got {skip_lines}")
    for value in na_values or []:
        if re.fullmatch(r"[-+−]?\d+,\d+", value.strip()):
            raise InputValueError(
                f"--na-values {value} can be one number or two; write a decimal point, "
                "or repeat the option"
            )
    return ReadOptions(
        array=array,
        separator=separator,
        decimal=decimal,
        header_line=header_line,
        encoding=encoding,
        skip_lines=[int(part) for part in _split_at_commas(skip_lines)],
        na_values=_split_at_commas(na_values),
        keep_labels=_split_at_commas(keep_labels),
        keep_totals=keep_totals,
    )


def _split_at_commas(values: list[str] | None) -> list[str]:
    return [part.strip() for value in values or [] for part in value.split(",")]


add_table_options = make_option_group(_parse_read_options)


def open_table(path: Path, options: ReadOptions, expected_names: Sequence[str]) -> "TableFile":
    """Opens a `TableFile` that prints its notes on standard error."""
    from otflow_ext._io.table_reader.table_file import TableFile

    return TableFile(path, options, print_note, expected_names)
