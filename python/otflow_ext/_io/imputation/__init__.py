"""Copies a table file with its missing values filled. `impute_file` is the entry point."""

from pathlib import Path

from otflow_ext._io.imputation.binary_copy import copy_numpy, copy_parquet
from otflow_ext._io.imputation.block_imputer import BlockImputer
from otflow_ext._io.imputation.text_copy import copy_text
from otflow_ext._io.table_reader.numpy_source import NumpySource
from otflow_ext._io.table_reader.parquet_source import ParquetSource
from otflow_ext._io.table_reader.table_file import TableFile
from otflow_ext._io.table_reader.text_source import TextSource
from otflow_ext._utils.errors import InputValueError


def get_output_suffixes(table: TableFile) -> tuple[str, ...]:
    """Returns the suffixes that suit a copy of `table`, which keeps its format."""
    if isinstance(source := table.source, TextSource):
        suffix = ".tsv" if source.separator == "\t" else ".csv"
        return tuple(dict.fromkeys([table.path.suffix.lower() or suffix, suffix]))
    return (".npy",) if isinstance(source, NumpySource) else (".parquet", ".pq")


def impute_file(imputer: BlockImputer, output: Path | None) -> None:
    """Writes the filled copy of `imputer.table` to `output`, or prints that of a text file."""
    table = imputer.table
    match table.source:
        case TextSource():
            copy_text(table.source, imputer, output)
        case NumpySource() if output:
            copy_numpy(table.source, imputer, output)
        case ParquetSource() if output:
            copy_parquet(table.source, imputer, output)
        case _:
            raise InputValueError(
                f"{table.path} is not a text file, so its copy cannot be printed; "
                f"pass `output`, a {get_output_suffixes(table)[0]} file"
            )
