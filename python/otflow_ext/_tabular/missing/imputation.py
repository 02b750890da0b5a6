"""`FittedFlow.impute`: fills the blanks of a user's frame, array or tensor."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from otflow_ext._tabular.missing.importance import ImportanceSampler
from otflow_ext._tabular.missing.proposal import get_candidate_count
from otflow_ext._tabular.table_schema import ColumnSpec, TableSchema, decode_column, holds_codes
from otflow_ext._tabular.transforms.encoder import TableEncoder
from otflow_ext._tabular.transforms.mixed_encoder import MixedEncoder
from otflow_ext._utils.arrays import Matrix, convert_to_frame, has_named_columns, is_frame
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.validation import check_count

_METHODS = ("draw", "mean")
_MAX_CANDIDATE_COUNT = 1 << 16


@torch.no_grad()
def impute_table(
    sampler: ImportanceSampler,
    data: Any,
    context: Any,
    method: str,
    candidate_count: int | None,
    generator: torch.Generator | None,
) -> Any:
    if method not in _METHODS:
        raise InputValueError(f"method must be one of {_METHODS}; got {method!r}")
    encoder = sampler.encoder
    candidate_count = get_candidate_count(encoder) if candidate_count is None else candidate_count
    candidate_count = check_count("candidates", candidate_count, 1, _MAX_CANDIDATE_COUNT)
    if isinstance(data, Mapping) and not any(map(np.ndim, data.values())):
        import pandas as pd

        data = pd.Series(data, dtype=object)
    if is_frame(data) and data.ndim == 1 and len(encoder.columns) > 1:
        row = data.to_frame().T.infer_objects()
        return impute_table(sampler, row, context, method, candidate_count, generator).iloc[0]
    x, contexts = encoder.convert_data(data, context)
    if not has_named_columns(data) and x.numel() != math.prod(np.shape(data)):
        raise InputValueError(f"context has more rows than data: {tuple(contexts.shape[:-1])}")
    filled, is_incomplete = x.double().clone(), x.isnan().any(-1)
    if is_incomplete.any():
        rows = filled[is_incomplete], contexts[is_incomplete]
        if not (
            sampler.find_incomplete_rows(*rows).all()
            and not (encoder.numeric_only and rows[1].isnan().any())
        ):
            raise InputValueError(
                "a row to impute has an infinite value, or a blank context in a numeric-only model"
            )
        if method == "draw":
            values = sampler.draw_rows(*rows, candidate_count, generator)
        else:
            values = sampler.estimate_means(*rows, candidate_count, _find_nominal_columns(encoder))
        filled[is_incomplete] = torch.where(rows[0].isnan(), values, rows[0])
    if isinstance(data, Tensor):
        return filled.to(x.dtype).reshape(data.shape)
    if (converted := convert_to_frame(data, "data")) is None:
        is_float32 = getattr(data, "dtype", None) == np.float32
        return filled.numpy(force=True).astype("f4" if is_float32 else "f8").reshape(np.shape(data))
    frame, keys = converted
    matrices = (t.reshape(-1, x.shape[-1]).numpy(force=True) for t in (filled, x.isnan()))
    frame = _fill_frame(frame, encoder.schema, *matrices)
    if not is_frame(data):
        return frame.set_axis([*keys.values()], axis=1)
    return (
        frame.set_axis(data.columns, axis=1)
        if data.ndim == 2
        else frame.iloc[:, 0].rename(data.name)
    )


def _find_nominal_columns(encoder: TableEncoder) -> Tensor:
    """Returns a mask of the columns that have no mean: all categories except integers."""
    selection = encoder.column_selection
    is_nominal = torch.zeros_like(selection.selected_indices, dtype=torch.bool)
    for field in encoder.discrete.layout.fields if isinstance(encoder, MixedEncoder) else ():
        is_ordinal = field.kind == "integer" and len(field.values) > 2
        is_nominal[field.columns] = field.kind != "continuous" and not is_ordinal
    return selection.expand_mask(is_nominal)


def _fill_frame(frame: Any, schema: TableSchema, filled: Matrix, is_blank: np.ndarray) -> Any:
    """Returns a copy of `frame` with the values of `filled` where `is_blank`."""
    frame, names = frame.copy(), frame.columns.tolist()
    if len(frame) != len(filled):
        raise InputValueError(f"data has {len(frame)} rows but context has {len(filled)}")
    is_by_name = {*schema.names} <= {*names, *frame.index.names}
    for index, column in enumerate(schema.columns):
        if is_blank[:, index].any() and (column.name in names or not is_by_name):
            position = names.index(column.name) if is_by_name else index
            rows = np.flatnonzero(is_blank[:, index])
            series = _fill_series(frame.iloc[:, position], column, rows, filled[rows, index])
            frame.isetitem(position, series)
    return frame


def _fill_series(series: Any, column: ColumnSpec, rows: np.ndarray, values: Matrix) -> Any:
    """Returns `series` with `values` at the positions `rows`, in its dtype if that holds them."""
    import pandas as pd

    if series.dtype.kind in "biuf" and (
        column.labels is None or holds_codes(series, column.labels)
    ):
        series = series.astype(getattr(series.dtype, "subtype", series.dtype))  # if it is sparse
        cells = decode_column(ColumnSpec(column.name, column.key, series.dtype), values)
    else:
        cells = decode_column(column, values).astype(object)
        if isinstance(series.dtype, pd.CategoricalDtype):
            # The categories can be other objects than the labels, which are their text.
            categories = {str(category): category for category in series.cat.categories}
            cells = cells.map(lambda cell: categories.get(str(cell), cell))
            series = series.cat.add_categories(pd.Index(cells).difference(series.cat.categories))
        elif not pd.api.types.is_string_dtype(series.dtype):
            series = series.astype(object if series.notna().any() else "str")
    series = series.copy()
    series.iloc[rows] = cells.array if series.dtype.kind in "biuf" else cells.to_numpy()
    return series
