"""A column survives the conversion to a matrix, a model file's JSON, and back."""

import json

import numpy as np
import pandas as pd
import pytest

from otflow_ext._tabular.preprocessing.column_types import read_typed_tables
from otflow_ext._tabular.table_schema import TableSchema

LABELS, NUMBERS = ["b", "a", None, "b"], [3, 1, None, 3]


def read_schema(frame):
    typed, _ = read_typed_tables(frame, None, None, False, None)
    return TableSchema.from_list(json.loads(json.dumps(typed.schema.to_list()))), typed.table.values


@pytest.mark.parametrize(
    "column",
    [
        *(pd.Series(LABELS, dtype=dtype) for dtype in ("str", "string", "category")),
        pd.Series(["b", "a", np.nan, "b"], dtype=object),
        pd.Series(LABELS, dtype=pd.CategoricalDtype(["c", "b", "a"], ordered=True)),
        *(pd.Series(NUMBERS, dtype=dtype) for dtype in ("Int8", "int64[pyarrow]", "Float32")),
        *(pd.Series(NUMBERS, dtype=dtype) for dtype in ("float32", "double[pyarrow]", "category")),
        *(pd.Series([1, 0, 0, 1], dtype=dtype) for dtype in ("bool", "uint8", "int64")),
        *(pd.Series([True, np.nan, False], dtype=dtype) for dtype in ("boolean", object)),
    ],
    ids=lambda column: str(column.dtype),
)
@pytest.mark.parametrize("key", [" a", 5])
def test_round_trip(column, key):
    frame = pd.concat([column] * 3, ignore_index=True).to_frame(key)
    schema, matrix = read_schema(frame)
    pd.testing.assert_frame_equal(schema.decode_matrix(matrix), frame, check_column_type=False)
    np.testing.assert_array_equal(schema.encode_frame(frame), matrix)


def test_sample_beyond_an_integer_type_does_not_wrap():
    schema, _ = read_schema(pd.DataFrame({"a": np.uint8([1, 255]), "b": [1, 2]}))
    frame = schema.decode_matrix(np.array([[260.0, 1e19]]))
    assert frame["a"][0] == 255 and frame["b"][0] > 9e18


def test_numbers_are_codes_unless_a_label_is_a_number():
    schema, _ = read_schema(pd.DataFrame({"a": ["x", "y", "z"] * 2, "b": ["1", "2", "3+"] * 2}))
    assert schema.encode_frame(pd.DataFrame({"a": [1, 2], "b": [1, 2]})).tolist() == [
        [1, 0],
        [2, 1],
    ]
