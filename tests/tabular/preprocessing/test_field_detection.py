"""Which columns become categories, one-hot groups and point masses, and which are left out."""

import numpy as np
import pandas as pd
import pytest

from otflow_ext._tabular.preprocessing import columns
from otflow_ext._tabular.preprocessing.columns import preprocess_table

ROW_COUNT = 2000
GENERATOR = np.random.default_rng(0)
NORMAL, UNIFORM = GENERATOR.normal(size=ROW_COUNT), GENERATOR.random(ROW_COUNT)
INDICES = np.arange(ROW_COUNT)
DAYS = pd.Series(pd.date_range("2020-01-01", periods=20)[INDICES % 20])


def preprocess(data, context=None, **settings):
    return preprocess_table(data, context, None, numeric_only=False, **settings)


def describe_column(column, **settings):
    """Returns the kind and the level values of `column`, or None if it is left out."""
    table = preprocess(pd.DataFrame({"a": column, "kind": ["x", "y"] * 1000}), **settings)
    field = table.description.fields[0]
    return (field.kind, field.values) if "a" in table.names else None


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (NORMAL, ("continuous", [])),
        (NORMAL.round(1), ("continuous", [])),
        (np.where(UNIFORM < 0.03, NORMAL.round(2), NORMAL.round(1)), ("continuous", [])),
        (GENERATOR.poisson(40, ROW_COUNT), ("continuous", [])),
        (NORMAL.clip(0, 2), ("continuous", [0, 2])),
        (np.where(UNIFORM < 0.1, -999, NORMAL.clip(0)), ("continuous", [-999, 0])),
        (np.where(UNIFORM < 0.998, 0, 1000 * NORMAL), ("continuous", [0])),
        (INDICES % 3, ("integer", [0, 1, 2])),
        (UNIFORM < 0.5, ("integer", [0, 1])),
        (np.array([0.1, 0.25, 3**0.5])[INDICES % 3], ("category", [0.1, 0.25, 3**0.5])),
        (pd.Categorical(INDICES % 30), ("category", [*range(30)])),
        (np.array(["10-19", "20-29", "1990-1999"])[INDICES % 3], ("category", [0, 1, 2])),
        ([f"id{index}" for index in INDICES], None),
        ([f"customer {index // 3}" for index in INDICES], None),
        ([f"comment {index}" if index < 500 else "none" for index in INDICES], None),
        ([f"user{index % 40}@example.com" for index in INDICES], None),
        (pd.Categorical(INDICES * 7), ("continuous", [])),
        (np.array([2139, 10001, 94110])[INDICES % 3], ("category", [2139, 10001, 94110])),
        (np.array(["1.2.10", "1.3.11"])[INDICES % 2], ("category", [0, 1])),
        ([[1]] * ROW_COUNT, None),
        (DAYS, None),
        (DAYS.dt.date, None),
        *((DAYS.dt.strftime(f), None) for f in ("%d/%m/%y", "%b %d, %Y", "%d-%b-%Y", "%F %T")),
    ],
)
def test_default_type(column, expected):
    assert describe_column(column) == expected


@pytest.mark.parametrize(
    ("column", "column_type", "expected"),
    [
        (INDICES % 3, "continuous", ("continuous", [])),
        (NORMAL.clip(0), "continuous", ("continuous", [])),
        (INDICES % 50, "category", ("category", [*range(50)])),
        (DAYS, "category", ("category", [*range(20)])),
        (NORMAL, "ignore", None),
        (np.where(UNIFORM < 0.5, np.nan, 3.5), "continuous", ("category", [3.5])),
    ],
)
def test_declared_type(column, column_type, expected):
    assert describe_column(column, column_types={"a": column_type}) == expected


@pytest.mark.parametrize(
    ("column", "column_types", "message"),
    [
        (NORMAL, {"a": "text"}, "must be one of"),
        (NORMAL, {"b": "ignore"}, "column_types names 'b'"),
        (NORMAL, ["a"], "must be a mapping"),
        (NORMAL, {"a": "category"}, "at most 1024 values"),
        (INDICES.astype(str), {"a": "category"}, "1 to 1024 labels"),
        (INDICES.astype(str), {"a": "continuous"}, "cannot be continuous"),
    ],
)
def test_invalid_declaration_is_rejected(column, column_types, message):
    with pytest.raises((ValueError, TypeError), match=message):
        describe_column(column, column_types=column_types)


@pytest.mark.parametrize("drop_first", [False, True])
def test_one_hot_columns_are_grouped(drop_first):
    labels = pd.DataFrame(np.random.default_rng(1).choice([*"abc"], (ROW_COUNT, 2)))
    frame = pd.get_dummies(labels, drop_first=drop_first).assign(flag=UNIFORM < 0.5)
    fields, size = preprocess(frame).description.fields, 3 - drop_first
    assert [len(field.columns) for field in fields] == [size, size, 1]
    assert [field.level_count for field in fields] == [3, 3, 2]


def test_identifier_in_the_context_is_rejected():
    with pytest.raises(TypeError, match="context column 'id' looks like identifiers"):
        preprocess(NORMAL, pd.DataFrame({"id": INDICES.astype(str)}))


def test_level_limit(monkeypatch):
    monkeypatch.setattr(columns, "MAX_LEVEL_COUNT", 40)
    x = np.random.default_rng(0).normal(size=(500, 10))
    assert "too many levels in all" in preprocess(x.round()).notes[0]
    with pytest.raises(ValueError, match="the limit is 40"):
        preprocess(pd.DataFrame(x.round()).astype(str))


def test_wide_table_isolates_its_sparse_columns_and_drops_an_empty_row():
    x = np.random.default_rng(0).normal(size=(1000, 300))
    x[:, :100], x[5, 10:] = x[:, :100].clip(1), np.nan
    table = preprocess(x)
    assert [field.is_isolated for field in table.description.fields] == [True] * 100 + [False] * 200
    assert len(table.x) == 999 and len(table.notes) == 3


def test_rare_independent_flags_are_not_grouped():
    flags = np.random.default_rng(0).random((3000, 30)) < 0.01
    assert len(preprocess(flags).description.fields) == 30


@pytest.mark.parametrize("dtype", ["str", "category"])
def test_labels_that_occur_once_stay_out_of_the_model(dtype):
    comments = pd.Series([f"call {index}" if index < 40 else "none" for index in INDICES])
    table = preprocess(pd.DataFrame({"comment": comments.astype(dtype), "size": NORMAL}))
    assert table.description.schema.get_labels() == {"comment": ["none"]}
    assert table.notes[0] == "treated as blanks the 40 labels of 'comment' that occur once"


def test_numeric_identifier_is_left_out_unless_declared():
    frame = pd.DataFrame({"userId": INDICES, "grid": INDICES[::-1] ** 2, "zone_id": INDICES % 50})
    assert preprocess(frame).names == ["grid", "zone_id"]
    assert preprocess(frame, column_types={"userId": "continuous"}).names == [*frame]


def test_formula_gives_the_column_with_the_smallest_point_mass():
    a, b = np.random.default_rng(0).normal(size=(2, 500)).clip(0)
    assert preprocess(np.c_[a + b, a, b]).selection.selected_indices.tolist() == [1, 2]


def test_negative_marker_keeps_samples_non_negative():
    table = preprocess(np.where(UNIFORM < 0.1, -999, abs(NORMAL)))
    assert table.selection.sample_limits.tolist() == [[0], [np.inf]]
