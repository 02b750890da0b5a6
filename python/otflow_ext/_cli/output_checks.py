"""Rejects an output path before the work starts."""

import contextlib
import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from typer import BadParameter

from otflow_ext._utils.arrays import make_positional_names
from otflow_ext._utils.atomic_write import check_writable
from otflow_ext._utils.errors import InputError

if TYPE_CHECKING:
    from otflow_ext._io.table_model import TableModel

IMAGE_SUFFIXES = (".png", ".pdf", ".svg")
_MAX_IMAGE_BYTES = 1 << 25
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".npy")
# ONNX's field producer_name, which follows the two bytes of ir_version.
_ONNX_PRODUCER = b"\x12\x0aotflow_ext"


def check_output(
    output: Path | None,
    *inputs: Path | None,
    suffixes: tuple[str, ...] = (),
    flag: str = "--output",
    overwrite: bool = True,
) -> None:
    """Requires `output` to be writable, to be none of `inputs`, and to have one of any `suffixes`.

    `flag` names `output` in errors. Without `overwrite`, `output` must not exist.
    """
    if output is None:
        return
    if suffixes and output.suffix.lower() not in suffixes:
        raise BadParameter(f"{flag} must end in one of {', '.join(suffixes)}; got {output}")
    if (output.exists() and not output.is_file()) or not output.parent.is_dir():
        raise BadParameter(f"{flag} must be a file in an existing directory; got {output}")
    if any(path and _is_part_of(output, path) for path in inputs):
        raise BadParameter(f"{flag} would overwrite the input {output}")
    try:
        check_writable(output)
    except OSError as error:
        raise BadParameter(str(error)) from error
    # The superuser passes `check_writable` whatever the mode.
    if output.exists() and not output.stat().st_mode & 0o222:
        raise BadParameter(f"cannot write {output}: it is read-only")
    if output.exists() and not overwrite:
        raise BadParameter(f"{output} exists; pass --overwrite to replace it, or another {flag}")


def check_image_output(output: Path, title: str, *inputs: Path, overwrite: bool) -> None:
    """`check_output` for an image, which may also replace an earlier one with the same `title`."""
    # PNG, PDF and SVG all store the title as plain text.
    if not overwrite and output.is_file() and output.stat().st_size <= _MAX_IMAGE_BYTES:
        overwrite = title.encode() in output.read_bytes()
    check_output(output, *inputs, suffixes=IMAGE_SUFFIXES, overwrite=overwrite)


def check_distinct_outputs(outputs: dict[str, Path | None]) -> None:
    """`outputs` has the path of each flag."""
    for (flag, path), (other_flag, other_path) in itertools.combinations(outputs.items(), 2):
        if path and other_path and path.resolve() == other_path.resolve():
            raise BadParameter(f"{flag} and {other_flag} must differ; both are {other_path}")


def check_table_is_replaceable(output: Path | None, names: list[str]) -> None:
    """Requires `output` to be absent, empty, or a table with exactly the columns `names`."""
    from otflow_ext._io.table_reader.source import ReadOptions
    from otflow_ext._io.table_reader.table_file import TableFile
    from otflow_ext._io.table_writer import get_separator

    if output is None or not output.exists() or not output.stat().st_size:
        return
    with contextlib.suppress(InputError):
        options = ReadOptions(separator=get_separator(output), header_line=1)
        table = TableFile(output, options, lambda _: None)
        if table.names == (names if table.source.has_names else make_positional_names(len(names))):
            return
    raise _make_overwrite_error(output)


def check_is_not_training_table(output: Path | None, model: "TableModel") -> None:
    """Rejects an existing table of the columns of `model` that has as many rows as its fit had."""
    from otflow_ext._io.table_reader.source import ReadOptions
    from otflow_ext._io.table_reader.table_file import TableFile

    if output is None or not output.exists() or not model.labels:
        return
    with contextlib.suppress(InputError):
        table = TableFile(output, ReadOptions(), lambda _: None, model.names)
        row_count = sum(map(len, model.iter_usable_rows(table, table.make_encoders(model.labels))))
        if row_count == model.fitted_row_count:
            raise BadParameter(
                f"{output} has the columns and the row count of the model's training table; "
                "pass --overwrite to replace it"
            )


def check_export_is_replaceable(output: Path) -> None:
    """Requires `output` to be absent, empty, or an ONNX file from this package."""
    if output.exists():
        with output.open("rb") as file:
            prefix = file.read(2 + len(_ONNX_PRODUCER))
        if prefix and not prefix.endswith(_ONNX_PRODUCER):
            raise _make_overwrite_error(output)


def _is_part_of(output: Path, input_path: Path) -> bool:
    """Whether `output` is the file `input_path`, or an existing file in that directory."""
    if not (output.exists() and input_path.exists()):
        return False
    return output.samefile(input_path) or output.resolve().is_relative_to(input_path.resolve())


def _make_overwrite_error(output: Path) -> BadParameter:
    return BadParameter(
        f"{output} exists and is not an earlier output of this command; "
        "pass --overwrite to replace it"
    )
