"""Converts user data (arrays, tensors, data frames, Arrow tables) to numeric arrays.

pandas and pyarrow are slow to import, so they are imported only for data that needs them.
"""

import decimal
import numbers
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.formatting import format_names

Matrix = NDArray[np.float64]

MAX_COLUMNS = 2048  # of a table that is fitted or read, including the context columns
NUMBER_TYPES = (numbers.Real, decimal.Decimal, np.bool_)
TEXT_NOTE = "left out text or date columns"  # Version 1 checkpoints store this wording.


class NumericTable(NamedTuple):
    """The numeric columns of user data."""

    values: Matrix
    names: list[str]  # "0", "1", … if the input has no column names
    is_float32: NDArray[np.bool_]  # per column: whether the input dtype was float32 or narrower
    notes: list[str]  # messages about dropped columns
    input_names: Sequence[str] = ()  # of all input columns, including the dropped ones


def make_positional_names(column_count: int) -> list[str]:
    return [str(index) for index in range(column_count)]


def convert_to_table(
    data: Any, arg_name: str, is_text: Callable[[str], bool] | None = None
) -> NumericTable:
    """Extracts the numeric columns of `data`. A vector is one column.

    Args:
        arg_name: The name of `data` in error messages. Non-numeric columns are dropped
            with a note, except in "context", where they are an error.
        is_text: Returns whether a named column counts as non-numeric, whatever its values.
    """
    if is_frame(data := _convert_named_columns(data)):
        return _convert_frame(_normalize_labels(data, arg_name), arg_name, is_text)
    array = convert_array(data, arg_name)
    if array.ndim not in (1, 2) or array.shape[1:] == (0,):
        raise InputValueError(f"{arg_name} must have shape (rows, columns); got {array.shape}")
    values = (array[:, None] if array.ndim == 1 else array).astype(np.float64, copy=False)
    names = make_positional_names(values.shape[1])
    return NumericTable(values, names, np.full(len(names), _is_float32(array.dtype)), [], names)


def convert_to_frame(data: Any, arg_name: str) -> tuple[Any, dict[str, Any]] | None:
    """Returns named columns as a data frame, and the original label of each name; or None.

    The frame's column labels are stripped strings, and its values are unchanged.
    """
    if not is_frame(data := _convert_named_columns(data)):
        return None
    data = data.to_frame() if data.ndim == 1 else data
    frame = _normalize_labels(data, arg_name)
    return frame, dict(zip(frame.columns.tolist(), data.columns.tolist(), strict=True))


def find_numeric_columns(frame: Any) -> set[str]:
    """Returns the labels of the columns of `frame` that hold only numbers and missing values."""
    return {name for name, dtype in _convert_columns(frame).dtypes.items() if _is_numeric(dtype)}


def reorder_columns(
    rows: Tensor, names: list[str], expected_names: list[str], label: str
) -> Tensor:
    """Returns `rows` in the order of `expected_names`. `label` names both tables in an error."""
    if unmatched := sorted(set(expected_names).symmetric_difference(names)):
        raise InputValueError(
            f"only one of {label} has the numeric column {format_names(unmatched)}"
        )
    return rows if names == expected_names else rows[:, [names.index(n) for n in expected_names]]


def convert_model_input(
    data: Any,
    arg_name: str,
    width: int,
    names: Sequence[str],
    device: torch.device,
    replace_labels: Callable[[Any], Any] | None = None,
) -> Tensor:
    """Converts `data` to a floating-point tensor of shape (..., width) on `device`.

    Named columns are matched to `names`, which is empty if the model has none. A vector is one
    row, or one column if `width` is 1. A dense floating-point tensor is not copied.
    `replace_labels` maps a data frame to one with numbers in its text columns.
    """
    if isinstance(data, Tensor):
        data = convert_to_tensor(data, arg_name)
    else:
        # On a numeric array, the conversions would double the cost of one row.
        if not (type(data) is np.ndarray and _is_numeric(data.dtype)):
            if is_frame(data := _convert_named_columns(_convert_named_rows(data, names))):
                names = list(names) or make_positional_names(width)
                data = _match_columns(data, names, arg_name, replace_labels)
            else:
                data = convert_array(data, arg_name)
        data = torch.from_numpy(np.array(data, np.float64, order="C")).to(device)
    if width == 1 and data.ndim == 1 and data.shape[0] != 1:
        data = data[:, None]
    if not data.ndim or data.shape[-1] != width:
        raise InputValueError(f"{arg_name} must have shape (..., {width}); got {tuple(data.shape)}")
    if data.device != device:
        raise InputValueError(f"{arg_name} is on device {data.device} but the model is on {device}")
    return data if data.is_floating_point() else data.double()


def convert_to_tensor(data: Any, arg_name: str) -> Tensor:
    """Converts a tensor or array-like to a dense real tensor, without a copy where possible."""
    if not isinstance(data, Tensor):
        # torch accepts neither read-only arrays nor negative strides.
        return torch.from_numpy(np.require(convert_array(data, arg_name), requirements=["C", "W"]))
    if data.is_complex():
        raise InputTypeError(f"{arg_name} must hold real numbers; got dtype {data.dtype}")
    return data if data.layout == torch.strided else data.to_dense()


def normalize_input(data: Any) -> Any:
    """Prepares `data` for a library that validates it itself, such as scikit-learn.

    Named columns become a data frame. Numbers get a NumPy dtype, with NaN for missing and masked
    values. No column is dropped, and anything else is returned unchanged.
    """
    if is_frame(data := _convert_named_columns(data)):
        return _convert_columns(data) if data.ndim == 2 else data
    return _normalize_array(data) if isinstance(data, np.ndarray | list | tuple | Tensor) else data


def _select_columns(frame: Any, names: list[str], arg_name: str) -> Matrix:
    """Returns the columns or index levels `names` of the data frame `frame`."""
    frame = _normalize_labels(frame, arg_name)
    if (available := frame.columns.tolist()) != names:
        levels = [n for n in frame.index.names if n in names and n not in available]
        if missing := set(names).difference(available, levels):
            missing_names = format_names(name for name in names if name in missing)
            raise InputValueError(
                f"{arg_name} lacks column {missing_names}; it has {format_names(available)}"
            )
        frame = (frame.reset_index(levels) if levels else frame)[names]
    if not all(map(_is_numeric, frame.dtypes.tolist())):
        frame = _convert_columns(frame)
        for name, dtype in frame.dtypes.items():
            if not _is_numeric(dtype):
                raise InputTypeError(f"column {name!r} of {arg_name} is {dtype}, not numeric")
    return frame.to_numpy(np.float64, copy=True)


def convert_array(data: Any, arg_name: str) -> NDArray[Any]:
    """Converts `data` to a real array with NaN for missing values. It may share memory."""
    array = _normalize_array(data.toarray() if _is_scipy_sparse(data) else data)
    if not _is_numeric(array.dtype):
        raise InputTypeError(f"{arg_name} must hold real numbers; got dtype {array.dtype}")
    return array


def convert_arrow_column(column: Any) -> NDArray[Any] | None:
    """Converts an Arrow array to NumPy, with NaN for nulls. Returns None if it is not numeric."""
    import pyarrow as pa

    if pa.types.is_dictionary(column.type):
        column = column.cast(column.type.value_type)
    if pa.types.is_decimal(column.type):
        # Arrow's direct cast is not correctly rounded: 0.57 becomes 0.5700000000000001.
        column = column.cast(pa.string()).cast(pa.float64())
    elif pa.types.is_boolean(column.type) or pa.types.is_null(column.type):
        column = column.cast(pa.float64())
    elif not (pa.types.is_integer(column.type) or pa.types.is_floating(column.type)):
        return None
    return column.to_numpy(zero_copy_only=False)


def is_frame(data: Any) -> bool:
    """Whether `data` is a pandas data frame or series. Does not import pandas."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(data, pandas.DataFrame | pandas.Series)


def has_named_columns(data: Any) -> bool:
    is_mapping = isinstance(data, Mapping) and not _is_scipy_sparse(data)  # dok_array is a dict.
    return is_mapping or is_frame(data) or _is_arrow_table(data) or _has_fields(data)


def _is_scipy_sparse(data: Any) -> bool:
    sparse = sys.modules.get("scipy.sparse")
    return sparse is not None and sparse.issparse(data)


def _is_arrow_table(data: Any) -> bool:
    """Also true for other libraries' tables with the Arrow stream interface, such as Polars'."""
    return hasattr(data, "__arrow_c_stream__") and hasattr(data, "columns")


def _has_fields(data: Any) -> bool:
    return isinstance(data, np.ndarray | np.void) and data.dtype.names is not None


def _is_float32(dtype: Any) -> bool:
    """Also true for narrower floating-point types."""
    return dtype.kind == "f" and dtype.itemsize <= 4


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _convert_named_columns(data: Any) -> Any:
    """Converts named columns to a data frame, and one named row to a series; other data passes."""
    if is_frame(data) or not has_named_columns(data):
        return data
    import pandas as pd

    if _is_arrow_table(data):
        import pyarrow as pa

        return pa.table(data).to_pandas(types_mapper=pd.ArrowDtype)
    if _has_fields(data):
        data = {name: data[name] for name in data.dtype.names}
    if not any(map(np.ndim, data.values())):
        return pd.Series(data, dtype=object)
    columns = {name: c if is_frame(c) else _normalize_array(c)[()] for name, c in data.items()}
    try:
        return pd.DataFrame(columns)
    except ValueError as error:
        raise InputValueError(f"named columns must be vectors of equal length: {error}") from error


def _convert_named_rows(data: Any, names: Sequence[str]) -> Any:
    """Converts a list of series or named tuples to a data frame, and one named tuple to a dict.

    Unless their labels include `names`, it returns `data`, whose columns then match by position.
    """
    if not (isinstance(data, list | tuple) and data and names):
        return data
    row: Any = data if hasattr(data, "_fields") else data[0]
    labels = row.keys() if is_frame(row) else getattr(row, "_fields", ())
    if not set(names) <= set(labels):
        return data
    import pandas as pd

    return dict(zip(labels, data, strict=True)) if row is data else pd.DataFrame(data)


def _normalize_array(data: Any) -> NDArray[Any]:
    """Converts `data` to an array in native byte order, with a real dtype if possible."""
    if isinstance(data, Tensor):
        return (data.float() if data.dtype == torch.bfloat16 else data).to_dense().numpy(force=True)
    if isinstance(data, list | tuple) and np.ma.MaskedArray in map(type, data):
        data = np.ma.stack(data)
    try:
        array = np.asanyarray(data)
    except ValueError as error:
        raise InputValueError(f"nested sequences must have equal lengths: {error}") from error
    if np.ma.is_masked(array) and array.dtype.kind in "biufO":
        array = np.where(np.ma.getmaskarray(array), np.nan, np.ma.getdata(array))
    array = np.asarray(array, array.dtype.newbyteorder("=") if not array.dtype.isnative else None)
    return _convert_objects(array) if array.dtype == object else array


def _convert_objects(array: NDArray[Any]) -> NDArray[Any]:
    """Converts an object array of numbers and missing values to floats; returns any other as is."""
    import pandas as pd

    is_present = np.asarray(pd.notna(array))
    present = array[is_present]
    types = set(map(type, present))
    # NumPy registers timedelta64 as an integer type.
    if np.timedelta64 in types or not all(issubclass(cls, NUMBER_TYPES) for cls in types):
        return array
    values = np.full(array.shape, np.nan, np.float32 if types == {np.float32} else np.float64)
    values[is_present] = present
    return values


def _convert_column(column: Any) -> NDArray[Any] | None:
    """Converts a series of an object or extension dtype. Returns None if it is not numeric."""
    import pandas as pd

    if isinstance(dtype := column.dtype, pd.ArrowDtype):
        return convert_arrow_column(column.array.__arrow_array__())
    if isinstance(dtype, pd.SparseDtype | pd.CategoricalDtype) or dtype == np.dtype(object):
        values = _normalize_array(column)
        return values if _is_numeric(values.dtype) else None
    float_type = np.float32 if _is_float32(dtype) else np.float64
    return column.to_numpy(float_type, na_value=np.nan) if dtype.kind in "biuf" else None


def _convert_columns(frame: Any) -> Any:
    """Returns `frame` with a NumPy dtype for each numeric column. `frame` is not modified."""
    converted = frame
    for index, dtype in enumerate(frame.dtypes.tolist()):
        if not _is_numeric(dtype) and (values := _convert_column(frame.iloc[:, index])) is not None:
            converted = frame.copy(deep=False) if converted is frame else converted
            converted.isetitem(index, values)
    return converted


def _normalize_labels(frame: Any, arg_name: str) -> Any:
    """Returns `frame` with stripped strings as column labels, which must be unique."""
    frame = frame.to_frame() if frame.ndim == 1 else frame
    labels = frame.columns.tolist()
    names = [str(label).strip() for label in labels]
    if duplicates := format_names(name for name, count in Counter(names).items() if count > 1):
        raise InputValueError(f"{arg_name} has more than one column named {duplicates}")
    return frame if names == labels else frame.set_axis(names, axis=1)


def _convert_frame(
    frame: Any, arg_name: str, is_text: Callable[[str], bool] | None
) -> NumericTable:
    frame = _convert_columns(frame)
    dtypes = dict(zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True))
    text = [n for n, dtype in dtypes.items() if not _is_numeric(dtype) or (is_text and is_text(n))]
    empty = [name for name in dtypes if name not in text and frame[name].isna().all()]
    names = [name for name in dtypes if name not in text and name not in empty]
    if text and arg_name == "context":
        raise InputTypeError(
            f"context column {format_names(text)} is not numeric; encode it as numbers"
        )
    if not names:
        raise InputValueError(f"{arg_name} has no column with numbers among {format_names(dtypes)}")
    notes = [
        f"{note}: {format_names(group)}"
        for note, group in ((TEXT_NOTE, text), ("left out empty columns", empty))
        if group
    ]
    is_float32 = np.array([_is_float32(dtypes[name]) for name in names])
    return NumericTable(
        _select_columns(frame, names, arg_name), names, is_float32, notes, list(dtypes)
    )


def _match_columns(
    frame: Any, names: list[str], arg_name: str, replace_labels: Callable[[Any], Any] | None
) -> Matrix:
    """Returns the columns `names` of a frame or series. A series of one row gives a vector."""
    is_positional = names == make_positional_names(len(names))
    if frame.ndim == 1:
        labels = frame.index if frame.index.dtype.kind == "O" and not is_positional else ()
        if len(names) > 1 or any(str(label).strip() == names[0] for label in labels):
            return _match_columns(frame.to_frame().T, names, arg_name, replace_labels)[0]
        frame = frame.to_frame(names[0] if frame.name is None else frame.name)
    if replace_labels:
        frame = replace_labels(_normalize_labels(frame, arg_name))
    if is_positional:
        frame = _convert_columns(frame)
        dtypes = zip(frame.columns.tolist(), frame.dtypes.tolist(), strict=True)
        numeric = [str(label).strip() for label, dtype in dtypes if _is_numeric(dtype)]
        if sorted(numeric) != sorted(names):
            names = make_positional_names(frame.shape[1])
            frame = frame.set_axis(names, axis=1)
    return _select_columns(frame, names, arg_name)
