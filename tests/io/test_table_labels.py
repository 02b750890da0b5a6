"""The labels and dtypes that the table reader delivers."""

import datetime
import unicodedata

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._io.table_reader.table_file import TableFile
from otflow_ext._utils.errors import InputValueError

NAN = np.nan
TEXT_CSV = "city,job\nSão Paulo,Type 1\nOslo,Type 2\nOslo,Type 1\nSão Paulo,Type 2\nOslo,Type 1\n"


def read_frame(path, content=None, text_names=(), numeric_names=(), **options):
    """Returns the frame that `otflow fit` reads, and the notes."""
    if content is not None:
        path.write_text(content, "utf-8")
    table = TableFile(path, ReadOptions(**options), (notes := []).append)
    return table.read_frame(table.names, text_names, numeric_names), notes


def read_codes(path, content, labels, **options):
    """Returns the codes of column "a" that `otflow score` reads, and the unseen labels."""
    if content is not None:
        path.write_text(content, "utf-8")
    table = TableFile(path, ReadOptions(**options), print, ["a"])
    encoders = table.make_encoders({"a": labels})
    codes = np.concatenate(list(table.iter_blocks(["a"], encoders)))[:, 0]
    return codes.tolist(), encoders["a"].labels[len(labels) :]


def list_values(series):
    return series.astype(object).where(series.notna(), None).tolist()


@pytest.mark.parametrize(
    "content",
    [
        *(TEXT_CSV.replace(",", other) for other in (";", "\t", "|", ", ", " , ")),
        "Staff list\n\n" + TEXT_CSV,
        "sep=,\n" + TEXT_CSV,
        TEXT_CSV + ",\n,\n",
        TEXT_CSV + "\nSource: the 2024 survey\n",
        TEXT_CSV.replace("Oslo", '"Oslo"'),
        TEXT_CSV.replace("Type 1", "Type\u00a01", 1),
    ],
)
def test_dialects_of_a_text_table_give_the_same_labels(csv_path, content):
    expected = pd.DataFrame([line.split(",") for line in TEXT_CSV.splitlines()[1:]])
    actual, _ = read_frame(csv_path, content)
    pd.testing.assert_frame_equal(actual, expected.set_axis(["city", "job"], axis=1))


def test_text_table_without_a_header_loses_no_row(csv_path):
    frame, _ = read_frame(csv_path, "p,x\ne,x\np,y\ne,y\n")
    assert frame.to_dict("list") == {"0": [*"pepe"], "1": [*"xxyy"]}


@pytest.mark.parametrize(
    ("marker", "others", "is_label"),
    [
        *((marker, "red,blue", False) for marker in ("?", "NA", "N/A", "NULL", "nan", "-", "#N/A")),
        ("NA", "M,F", False),
        ("NA", "EU,AS", True),
        ("None", "red,blue", True),
        ("Na", "H,Fe", True),
        ("-", "+,+", True),
    ],
)
def test_marker_in_a_text_column_is_reported_and_an_option_reverses_it(
    csv_path, marker, others, is_label
):
    labels = [*others.split(","), marker]
    content = "n, a\n" + "".join(f"1, {label}\n" for label in [*labels, ""])
    frame, (note,) = read_frame(csv_path, content)
    assert list_values(frame["a"]) == [*labels[:2], marker if is_label else None, None]
    option = "na_values" if is_label else "keep_labels"
    assert f"`{option}={marker}`" in note
    frame, notes = read_frame(csv_path, **{option: [marker]})
    assert list_values(frame["a"])[2] == (None if is_label else marker) and not notes


def test_labels_before_the_first_block_with_a_value_are_kept(csv_path, small_blocks):
    frame, _ = read_frame(csv_path, "n,a,b\n" + "1,None,None\n" * 250 + "2,Brick,5\n")
    assert frame["a"].tolist() == ["None"] * 250 + ["Brick"]
    assert list_values(frame["b"]) == [None] * 250 + [5]


def test_totals_label_is_a_category_unless_it_ends_the_table(csv_path):
    assert read_frame(csv_path, "a,n\nTotal,1\nx,2\nTotal,4\n")[0]["a"][0] == "Total"
    assert read_frame(csv_path, "a,n\nx,1\ny,2\nTotal,3\n")[0]["a"].tolist() == ["x", "y"]


@pytest.mark.parametrize(
    "content",
    [
        "a,b\n1,\n,2\n,\n3,4\n",
        "a,b\n" + "1,2\n,\n" * 5 + "3,4\n",
        "a,b\nNew York,1\nOslo,2\nNew York,\n",
        "a,b\nr1,1\nr2,2\nr3,\n",
    ],
)
def test_rows_that_resemble_filler_are_kept(csv_path, content):
    frame, notes = read_frame(csv_path, content)
    assert len(frame) == content.count("\n") - 1 and not notes


def test_data_blocks_have_the_rows_of_the_frame(csv_path):
    frame, _ = read_frame(csv_path, "a,n\nx,1\n,\ny,2\nTotal,3\nAll figures are in kg,\n")
    blocks = TableFile(csv_path, ReadOptions(), print).iter_blocks(["n"], is_data_only=True)
    assert next(blocks)[:, 0].tolist() == frame["n"].tolist() == [1, 2]


def test_dtypes_of_a_text_file_follow_the_spelling(csv_path, small_blocks):
    first, last = "1,1,1,1.0,TRUE,true,1\n", f"-2,,0.5,2.0,False,NA,{2**63}\n"
    frame, _ = read_frame(csv_path, "a,b,c,d,e,f,g\n" + first * 150 + last)
    expected = ["int64", "Int64", "float64", "float64", "bool", "boolean", "float64"]
    assert frame.dtypes.astype(str).tolist() == expected
    assert list_values(frame.iloc[-1]) == [-2, None, 0.5, 2, False, None, 2**63]


def test_declared_category_keeps_its_spelling(csv_path):
    content = "zip,rate,level,grade\n007,1.50,-1,1\n120,1.5,2,2\n120,2,,3+\n"
    frame, _ = read_frame(csv_path, content, ["zip", "rate", "level", "grade"])
    assert frame.iloc[0].tolist() == ["007", "1.50", -1, "1"]
    with pytest.raises(InputValueError, match=r"'3\+' .* `column_types=grade=category`"):
        read_frame(csv_path)
    (note,) = read_frame(csv_path, None, ["grade"])[1]
    assert "leading zeros; `column_types=zip=category`" in note


def test_declared_numeric_column_rejects_text(csv_path):
    with pytest.raises(InputValueError, match="line 2, column 'city': 'São Paulo' is not a number"):
        read_frame(csv_path, TEXT_CSV, numeric_names=["city"])


def test_only_a_text_file_has_escaped_formulas(csv_path):
    assert read_frame(csv_path, "a,n\n'=1,1\n'tis,2\n'-,3\n")[0]["a"].tolist() == [
        "=1",
        "'tis",
        "-",
    ]
    pq.write_table(pa.table({"a": ["'=1", "NA"]}), path := csv_path.with_suffix(".parquet"))
    assert read_frame(path)[0]["a"].tolist() == ["'=1", "NA"]


def test_known_text_column_is_not_parsed_as_numbers(csv_path):
    assert read_codes(csv_path, "a;n\n007;1\n7;2\n1,234;3\n", ["7", "007"]) == (
        [1, 0, 2],
        ["1,234"],
    )


def test_cells_match_known_labels_before_markers(csv_path, small_blocks):
    cells = ["Köln", unicodedata.normalize("NFD", "Köln "), "?", "NA", "new", "", "unknown"] * 40
    content = "n, a\n" + "".join(f"1, {cell}\n" for cell in cells)
    codes, unseen = read_codes(csv_path, content, [" ?", " Köln"], na_values=["Unknown"])
    np.testing.assert_equal((codes, unseen), ([1, 1, 0, NAN, 2, NAN, NAN] * 40, ["new"]))


def test_parquet_keeps_its_dtypes(tmp_path):
    expected = pd.DataFrame(
        {
            "text": ["x", None],
            "dictionary": pd.Categorical(["x", None], ["z", "x"], ordered=True),
            "small": np.int8([1, 2]),
            "nullable": pd.array([1, None], "UInt16"),
            "flag": [True, False],
            "nullable_flag": pd.array([None, True], "boolean"),
            "float": np.float32([0.1, NAN]),
        }
    )
    expected.to_parquet(path := tmp_path / "t.parquet")
    pd.testing.assert_frame_equal(read_frame(path, text_names=["small"])[0], expected)


@pytest.mark.parametrize(
    ("values", "label"),
    [([7, None], "7"), ([7.0, NAN], "7"), ([True, None], "True"), ([" x", ""], "x")],
)
def test_parquet_values_match_known_labels(tmp_path, values, label):
    pq.write_table(pa.table({"a": values}), path := tmp_path / "t.parquet")
    np.testing.assert_equal(read_codes(path, None, ["y", label]), ([1, NAN], []))


def test_parquet_dates_are_text_only_if_declared(tmp_path):
    columns = {"a": [datetime.date(2024, 1, 2)], "list": [[1]]}
    pq.write_table(pa.table(columns), path := tmp_path / "t.parquet")
    assert read_frame(path)[0].isna().all().all()
    assert read_frame(path, text_names=["a"])[0]["a"].tolist() == ["2024-01-02"]


@pytest.mark.parametrize("dtype", ["U4", "S4"])
def test_structured_array_has_labels(tmp_path, dtype):
    records = np.array([("007", 1, True), ("", 2, False)], [("a", dtype), ("n", ">i2"), ("f", "?")])
    np.save(path := tmp_path / "t.npy", records)
    expected = pd.DataFrame({"a": ["007", None], "n": np.int16([1, 2]), "f": [True, False]})
    pd.testing.assert_frame_equal(read_frame(path)[0], expected)
    np.testing.assert_equal(read_codes(path, None, ["007"]), ([0, NAN], []))
