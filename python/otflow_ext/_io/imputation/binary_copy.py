"""Copies a Parquet or NumPy table with its own types, and replaces only the filled cells."""

import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from otflow_ext._io.imputation.block_imputer import BlockImputer, FilledColumn
from otflow_ext._io.table_reader.numpy_source import NumpySource
from otflow_ext._io.table_reader.parquet_source import ParquetSource
from otflow_ext._io.table_writer import decode_to_arrow, write_numpy, write_parquet
from otflow_ext._utils.atomic_write import open_atomic
from otflow_ext._utils.errors import wrap_file_errors


def copy_parquet(source: ParquetSource, imputer: BlockImputer, output: Path) -> None:
    """Writes one file. The partition keys of a directory become columns."""
    with imputer.table.wrap_read_errors():
        schema = source.read_schema()
    stored_names = [source.stored_names[name] for name in imputer.names]
    # A column without any value has the type null, which cannot hold the filled ones.
    for name, spec in zip(stored_names, imputer.model.specs, strict=True):
        if name in schema.names and pa.types.is_null(schema.field(name).type):
            field = pa.field(name, decode_to_arrow(spec, np.zeros(0)).type)
            schema = schema.set(schema.get_field_index(name), field)

    def iter_tables() -> Iterator[Any]:
        blocks = source.iter_arrays([*dict.fromkeys(schema.names + stored_names)])
        for arrays in imputer.table.guard_reads(blocks):
            with imputer.table.wrap_read_errors():
                block = source.convert_arrays(arrays, imputer.names, imputer.encoders)
                columns = {f.name: arrays[f.name].cast(f.type) for f in schema}
            for column in imputer.fill_block(block):
                name = source.stored_names[column.name]
                with wrap_file_errors("fill column", repr(name), pa.ArrowException):
                    columns[name] = _replace_cells(columns[name], column)
            yield pa.table(columns, schema=schema)

    with open_atomic(output) as file:
        write_parquet(file, schema, iter_tables())


def _replace_cells(array: Any, column: FilledColumn) -> Any:
    """Returns the Arrow `array` with the filled cells of `column`, rounded to its type."""
    filled = decode_to_arrow(column.spec, column.values[column.is_filled])
    if pa.types.is_dictionary(array.type):
        # The dictionary keeps its order and its unused labels, which pandas' categories are.
        filled = _cast_rounded(filled, array.type.value_type)
        dictionary = pc.unique(pa.concat_arrays([array.dictionary, filled]))
        indices = pc.index_in(filled, dictionary).cast(array.type.index_type)
        indices = pc.replace_with_mask(array.indices, column.is_filled, indices)
        return pa.DictionaryArray.from_arrays(indices, dictionary, ordered=array.type.ordered)
    return pc.replace_with_mask(array, column.is_filled, _cast_rounded(filled, array.type))


def _cast_rounded(array: Any, target_type: Any) -> Any:
    is_whole = pa.types.is_integer(target_type) or pa.types.is_boolean(target_type)
    if is_whole and pa.types.is_floating(array.type):
        array = pc.round(array)
    elif pa.types.is_decimal(target_type):
        array = array.cast(pa.float64())
    return array.cast(target_type)


def copy_numpy(source: NumpySource, imputer: BlockImputer, output: Path) -> None:
    """Writes an .npy file. A text field is widened to hold the model's longest label."""
    array = source.array
    fields = dict(zip(source.names, array.dtype.names or itertools.count(), strict=False))
    dtype = array.dtype
    if array.dtype.names:
        dtypes = {field: array.dtype[field] for field in array.dtype.names}
        for name, encoder in imputer.encoders.items():
            if dtypes[fields[name]].kind in "SU":
                labels = _convert_labels(encoder.labels, dtypes[fields[name]])
                dtypes[fields[name]] = np.promote_types(dtypes[fields[name]], labels.dtype)
        dtype = np.dtype([*dtypes.items()])

    def iter_arrays() -> Iterator[Any]:
        blocks = imputer.table.guard_reads(source.iter_blocks(imputer.names, imputer.encoders))
        for rows, block in zip(source.iter_row_slices(len(imputer.names)), blocks, strict=True):
            copy = np.array(array[rows], dtype)
            columns = copy if dtype.names else np.atleast_2d(copy.T)
            for column in imputer.fill_block(block):
                target = columns[fields[column.name]]
                with wrap_file_errors("fill column", repr(column.name), pa.ArrowException):
                    target[column.is_filled] = _decode_to_numpy(column, target.dtype)
            yield copy

    with open_atomic(output) as file:
        write_numpy(file, dtype, array.shape[1:], iter_arrays())


def _convert_labels(labels: list[str], dtype: np.dtype[Any]) -> Any:
    """Returns an array of `labels`, as UTF-8 if `dtype` holds bytes."""
    return np.strings.encode(labels) if dtype.kind == "S" else np.array(labels)


def _decode_to_numpy(column: FilledColumn, dtype: np.dtype[Any]) -> Any:
    filled = decode_to_arrow(column.spec, column.values[column.is_filled])
    if dtype.kind in "SU":
        return _convert_labels(filled.to_pylist(), dtype)
    target_type = pa.from_numpy_dtype(dtype.newbyteorder("="))
    return _cast_rounded(filled, target_type).to_numpy(zero_copy_only=False)
