"""Reads Parquet files, and directories with Hive partitioning (`year=2024/part-0.parquet`)."""

from collections import Counter
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from otflow_ext._io.table_reader.labels import convert_to_text
from otflow_ext._io.table_reader.source import Block, TableSource, get_block_row_count
from otflow_ext._utils.arrays import convert_arrow_column
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.formatting import format_names

_BUFFER_BYTES = 1 << 16  # for each column


class ParquetSource(TableSource):
    def __init__(self, path: Path, version_1_decimals: bool) -> None:
        self.version_1_decimals = version_1_decimals
        self.files = _list_files(path) if path.is_dir() else {path: {}}
        # A union of counters keeps a name that one file has twice, so that it can be reported.
        counts: Counter[str] = Counter()
        levels: dict[str, range | None] = {}
        dtypes: dict[str, set[str | None]] = {}
        for schema in map(pq.read_schema, self.files):
            for field in schema:
                if not pa.types.is_null(field.type):
                    dtypes.setdefault(field.name, set()).add(_get_dtype_name(field.type))
            counts |= Counter(schema.names)
            levels |= _get_index_levels(schema)
        counts |= Counter({name: 1 for keys in self.files.values() for name in keys})
        self.names = [name.strip() for name in counts.elements() if name not in levels]
        self.index_names = [n.strip() for n in levels if not n.startswith("__index_level_")]
        self.stored_names = {name.strip(): name for name in (*counts, *levels)}
        for name, value in next(iter(self.files.values())).items():
            dtypes.setdefault(name, {_get_dtype_name(pa.scalar(value).type)})
        # A column whose type differs between the files keeps the type that it is read as.
        self.dtypes = {
            name.strip(): dtype for name, (dtype, *others) in dtypes.items() if dtype and not others
        }

    def iter_blocks(self, names: list[str], text_names: Collection[str]) -> Iterator[Block]:
        for columns in self.iter_arrays([self.stored_names[name] for name in names]):
            yield self.convert_arrays(columns, names, text_names)

    def get_categories(self, name: str) -> tuple[list[str], bool]:
        """Returns the first dictionary of column `name`, where pandas stores its categories."""
        (array,) = next(self.iter_arrays([self.stored_names[name]])).values()
        if not pa.types.is_dictionary(array.type):
            return [], False
        return array.dictionary.to_pylist(), array.type.ordered

    def read_schema(self) -> Any:
        """Returns the stored columns of all files, followed by the partition keys."""
        schemas = [*map(pq.read_schema, self.files)]
        keys = next(iter(self.files.values()))
        keys = {n: pa.scalar(v).type for n, v in keys.items() if n not in schemas[0].names}
        return pa.unify_schemas([*schemas, pa.schema(keys)], promote_options="permissive")

    def iter_arrays(self, stored_names: list[str]) -> Iterator[dict[str, Any]]:
        """Yields blocks of unconverted Arrow arrays, by their names in the file."""
        for path, partition_keys in self.files.items():
            yield from _read_file(path, stored_names, partition_keys)

    def convert_arrays(
        self, arrays: dict[str, Any], names: list[str], text_names: Collection[str]
    ) -> Block:
        """Converts the columns `names` of a block from `iter_arrays`."""
        return {
            name: self._convert_column(arrays[self.stored_names[name]], name in text_names)
            for name in names
        }

    def _convert_column(self, column: Any, as_text: bool) -> Any:
        if _is_string(column.type):
            return column.cast(pa.string())
        if as_text and not pa.types.is_nested(column.type):
            return convert_to_text(column)
        # Version 1 checkpoints fingerprinted decimals as Arrow's inexact cast rounds them.
        is_inexact = self.version_1_decimals and pa.types.is_decimal(column.type)
        return convert_arrow_column(column.cast(pa.float64()) if is_inexact else column)


def _is_string(arrow_type: Any) -> bool:
    value_type = arrow_type.value_type if pa.types.is_dictionary(arrow_type) else arrow_type
    return value_type in (pa.string(), pa.large_string(), pa.string_view())


def _get_dtype_name(arrow_type: Any) -> str | None:
    """Returns the pandas dtype for a numeric or dictionary `arrow_type`, and else None."""
    if pa.types.is_dictionary(arrow_type):
        return "category" if _is_string(arrow_type) else _get_dtype_name(arrow_type.value_type)
    if pa.types.is_boolean(arrow_type) or pa.types.is_integer(arrow_type):
        return str(arrow_type)
    if pa.types.is_floating(arrow_type):
        return f"float{arrow_type.bit_width}"
    return "float64" if pa.types.is_decimal(arrow_type) else None


def _list_files(directory: Path) -> dict[Path, dict[str, Any]]:
    """Maps each file to its partition keys, in the order in which pandas reads the files."""
    import pyarrow.dataset as ds  # Slow to import.

    fragments = list(ds.dataset(directory, format="parquet", partitioning="hive").get_fragments())
    if not fragments:
        raise InputValueError("it is a directory without Parquet files")
    return {Path(f.path): ds.get_partition_keys(f.partition_expression) for f in fragments}


def _get_index_levels(schema: Any) -> dict[str, range | None]:
    """Maps each named level of a pandas index to its range, or to None if it is a stored column."""
    levels: dict[str, range | None] = {}
    try:
        for level in (schema.pandas_metadata or {}).get("index_columns", []):
            if isinstance(level, str):
                levels[level] = None
            elif level["name"] is not None:
                levels[str(level["name"])] = range(level["start"], level["stop"], level["step"])
    except (ValueError, TypeError, KeyError) as error:
        raise InputValueError(f"its pandas metadata is damaged: {error}") from error
    return levels


def _read_file(path: Path, names: list[str], keys: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """Yields blocks of Arrow arrays for `names`: stored columns, partition `keys` and indices."""
    # pre_buffer keeps the whole file in memory, and buffer_size=0 a whole row group.
    with pq.ParquetFile(path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as file:
        schema = file.schema_arrow
        ranges = {n: level for n, level in _get_index_levels(schema).items() if level is not None}
        stored = dict.fromkeys(name for name in names if schema.get_field_index(name) >= 0)
        if missing := set(names).difference(stored, keys, ranges):
            raise InputValueError(f"its file {path} has no column {format_names(sorted(missing))}")
        start = 0
        for batch in file.iter_batches(get_block_row_count(len(names)), columns=list(stored)):
            rows = np.arange(start, start + len(batch))
            yield (
                {n: pa.array(r.start + r.step * rows) for n, r in ranges.items() if n in names}
                | {n: pa.repeat(value, len(batch)) for n, value in keys.items() if n in names}
                | {name: batch.column(name) for name in stored}
            )
            start += len(batch)
