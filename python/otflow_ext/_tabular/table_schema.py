"""The labels and dtypes of a table's columns, and the conversion between frames and matrices.

In a matrix, a text column holds codes, any other column its own values, and a blank is NaN.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from otflow_ext._serialization.schema import Schema
from otflow_ext._tabular.discrete.fields import FIELD_SCHEMA, Field
from otflow_ext._utils.arrays import Matrix, convert_model_input
from otflow_ext._utils.errors import InputTypeError
from otflow_ext._utils.formatting import format_names
from otflow_ext._utils.logger import logger

UNSEEN_CODE = -1


class ColumnSpec(NamedTuple):
    """What is needed to read one column and to restore it."""

    name: str
    key: str | int  # the column's label in the frame, of which `name` is the stripped text
    dtype: str  # a name that pandas accepts
    labels: list[str] | None = None  # of a text column, by code
    categories: list[Any] | None = None  # the values of a categorical or Boolean column of numbers
    is_ordered: bool = False


_COLUMN_SCHEMA = Schema(
    ColumnSpec,
    {
        "name": "name",
        "key": "key",
        "dtype": "dtype",
        "labels": "labels",
        "categories": "categories",
        "ordered": "is_ordered",
    },
)


@dataclasses.dataclass(frozen=True)
class TableSchema:
    """The modelled columns of a table, in order."""

    columns: list[ColumnSpec]

    @classmethod
    def from_names(cls, names: list[str], dtype: str) -> Self:
        return cls([ColumnSpec(name, name, dtype) for name in names])

    @classmethod
    def from_list(cls, saved: list[dict[str, Any]]) -> Self:
        return cls([*map(_COLUMN_SCHEMA.from_dict, saved)])

    def to_list(self) -> list[dict[str, Any]]:
        return [*map(_COLUMN_SCHEMA.to_dict, self.columns)]

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    def rename_columns(self, names: list[str]) -> "TableSchema":
        if names == self.names:
            return self
        pairs = zip(self.columns, names, strict=True)
        return TableSchema([column._replace(name=name, key=name) for column, name in pairs])

    @functools.cached_property
    def frame_converter(self) -> Callable[[Any], Any] | None:
        """`prepare_frame`, or None if it would change no frame's matrix."""
        has_integer_keys = any(isinstance(column.key, int) for column in self.columns)
        return self.prepare_frame if self.get_labels() or has_integer_keys else None

    def get_labels(self) -> dict[str, list[str]]:
        return {column.name: column.labels for column in self.columns if column.labels is not None}

    def encode_frame(self, frame: Any) -> Matrix:
        """Returns the columns of `frame` that have the schema's names, with codes for labels."""
        width, device = len(self.columns), torch.device("cpu")
        return convert_model_input(
            frame, "data", width, self.names, device, self.prepare_frame
        ).numpy()

    def replace_labels(self, frame: Any) -> Any:
        """Returns `frame`, whose column labels are names, with codes in its text columns."""
        labels_by_name = self.get_labels()
        if levels := [n for n in frame.index.names if n in labels_by_name and n not in frame]:
            frame = frame.reset_index(levels)
        codes = {
            name: _encode_labels(frame[name], name, labels)
            for name, labels in labels_by_name.items()
            if name in frame
        }
        frame = frame.copy(deep=False)
        for name, values in codes.items():
            frame[name] = values
        return frame

    def prepare_frame(self, frame: Any) -> Any:
        """`replace_labels`. Integer column labels match by name, not by position, if all exist."""
        has_all = all(isinstance(c.key, int) and c.name in frame for c in self.columns)
        return self.replace_labels(frame[self.names] if has_all else frame)

    def decode_matrix(self, matrix: Matrix) -> Any:
        """Returns a data frame with the table's own labels and dtypes."""
        import pandas as pd

        pairs = zip(self.columns, matrix.T, strict=True)
        return pd.DataFrame({column.key: decode_column(column, values) for column, values in pairs})


class TableDescription(NamedTuple):
    """How a model sees its table. Both lists of fields are empty if nothing is discrete."""

    schema: TableSchema
    context_schema: TableSchema
    fields: list[Field]
    context_fields: list[Field]
    numeric_only: bool
    seed: int | None = None  # of the validation split, unless that also depends on row weights
    network_width: int = 0  # of the context network, or 0 without one
    embedded_shape: list[int] | None = None  # of one row's context, if an embedding receives it
    sharp_bound_columns: list[int] = []  # noqa: RUF012 (indices among the modelled columns)

    @property
    def has_context_network(self) -> bool:
        return self.network_width > 0

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "TableDescription":
        raw: Any = _DESCRIPTION_SCHEMA.from_dict(_OPTIONAL_ENTRIES | saved)
        schemas = map(TableSchema.from_list, (raw.schema, raw.context_schema))
        fields = ([*map(FIELD_SCHEMA.from_dict, f)] for f in (raw.fields, raw.context_fields))
        return cls._make([*schemas, *fields, *raw[4:]])

    def to_dict(self) -> dict[str, Any]:
        return _DESCRIPTION_SCHEMA.to_dict(self) | {
            "columns": self.schema.to_list(),
            "context_columns": self.context_schema.to_list(),
            "fields": [*map(FIELD_SCHEMA.to_dict, self.fields)],
            "context_fields": [*map(FIELD_SCHEMA.to_dict, self.context_fields)],
        }

    def list_levels(self) -> list[Any]:
        """Returns what gives the discrete part's tensors their meaning, as plain lists."""
        schemas, fields = (self.schema, self.context_schema), self.fields + self.context_fields
        labels = [[*schema.get_labels().values()] for schema in schemas]
        return [*labels, *map(FIELD_SCHEMA.to_list, fields)] if fields else []


_DESCRIPTION_SCHEMA = Schema(
    TableDescription,
    {
        "columns": "schema",
        "context_columns": "context_schema",
        "fields": "fields",
        "context_fields": "context_fields",
        "numeric_only": "numeric_only",
        "seed": "seed",
        "context_network_width": "network_width",
        "embedded_shape": "embedded_shape",
        "sharp_bound_columns": "sharp_bound_columns",
    },
)
_OPTIONAL_ENTRIES: dict[str, Any] = {
    "context_network_width": 0,
    "embedded_shape": None,
    "sharp_bound_columns": [],
}


def decode_column(column: ColumnSpec, values: Matrix) -> Any:
    """Returns the series that `values` encode."""
    import pandas as pd

    if column.labels is not None or column.categories is not None:
        categories = pd.Index(column.labels or column.categories or [])
        if column.labels is None:
            codes = categories.astype(np.float64).get_indexer(pd.Index(values))
        else:
            codes = np.nan_to_num(values, nan=UNSEEN_CODE).astype(np.int64)
        categorical = pd.Categorical.from_codes(codes, categories, column.is_ordered)
        series: Any = pd.Series(categorical)
        return series if column.dtype == "category" else series.astype(column.dtype)
    dtype = pd.api.types.pandas_dtype(column.dtype)
    if dtype.kind not in "biu":
        return pd.Series(values).astype(dtype)
    # A sample can exceed the range of a narrow integer type, which a cast would wrap around.
    storage: Any = getattr(dtype, "numpy_dtype", dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(storage).min, np.iinfo(storage).max)
    is_blank = np.isnan(values)
    integers = np.nan_to_num(values).round().clip(low, high - (high >> 53)).astype(storage)
    return pd.Series(integers).astype(dtype).mask(is_blank)


def holds_codes(series: Any, labels: list[str]) -> bool:
    """Whether `series` has numbers, which are codes unless one of `labels` is a number."""
    return series.dtype.kind in "iuf" and series.notna().any() and not _parse_numeric_labels(labels)


def _parse_numeric_labels(labels: list[str]) -> dict[float, int]:
    codes = {}
    for code, label in enumerate(labels):
        with contextlib.suppress(ValueError):
            if math.isfinite(number := float(label)):
                codes[number] = code
    return codes


def _encode_labels(series: Any, name: str, labels: list[str]) -> Matrix:
    """Returns the code of each cell of the column `name`."""
    import pandas as pd

    if holds_codes(series, labels):
        return series.to_numpy(np.float64, na_value=np.nan)
    try:
        indices, uniques = pd.factorize(series)
    except TypeError as error:
        raise InputTypeError(f"column {name!r} must hold labels: {error}") from error
    values = uniques.tolist()
    codes_by_label: dict[Any, int] = {label: code for code, label in enumerate(labels)}
    if not any(isinstance(value, str) for value in values):
        # pandas reads the labels "1" and "2" as numbers from a file that lacks the label "3+".
        codes_by_label |= _parse_numeric_labels(labels)
    codes = [codes_by_label.get(str(v), codes_by_label.get(v, UNSEEN_CODE)) for v in values]
    pairs = zip(values, codes, strict=True)
    _report_unseen_values(name, [value for value, code in pairs if code == UNSEEN_CODE])
    return np.array([*codes, np.nan])[indices]


def report_unseen_codes(column: ColumnSpec, values: list[float]) -> None:
    """Logs the unseen `values` of a matrix, except those that `replace_labels` has logged."""
    if column.labels is None:
        return _report_unseen_values(column.name, values)
    labels = dict(enumerate(column.labels))
    names = [labels.get(value, value) for value in values if value != UNSEEN_CODE]  # type: ignore[call-overload]
    _report_unseen_values(column.name, names)


def _report_unseen_values(name: str, values: list[Any]) -> None:
    if values:
        logger.warning(
            "column %r has categories unseen in training: %s", name, format_names(values)
        )
