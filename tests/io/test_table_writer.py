import numpy as np
import pandas as pd
import pytest

from otflow_ext._io.table_writer import write_table
from otflow_ext._tabular.table_schema import ColumnSpec

READERS = {
    ".csv": lambda path: pd.read_csv(path, engine="pyarrow"),
    ".tsv": lambda path: pd.read_csv(path, engine="pyarrow", sep="\t"),
    ".parquet": pd.read_parquet,
    ".npy": np.load,
}


@pytest.mark.parametrize("suffix", READERS)
def test_pandas_and_numpy_read_all_blocks_exactly(tmp_path, suffix):
    values = np.random.default_rng(0).normal(size=(250, 3))
    write_table(path := tmp_path / f"t{suffix}", ["a", "b", "c"], np.array_split(values, 3))
    np.testing.assert_array_equal(READERS[suffix](path), values)


def test_names_are_not_written_as_formulas(tmp_path):
    write_table(tmp_path / "t.csv", ["=1+1", "@a", "b-c"], [])
    assert (tmp_path / "t.csv").read_text() == "'=1+1,'@a,b-c\n"


SPECS = [
    ColumnSpec("城", "城", "category", ["=1+1", "007", 'a,"b"']),
    ColumnSpec("count", "count", "Int32"),
    ColumnSpec("flag", "flag", "object", categories=[False, True]),
    ColumnSpec("size", "size", "float32"),
]
BLOCKS = [np.full((1, 4), np.nan), np.array([[0, 3, 1, 2], [1, -4, 0, 0.1], [2, 5, 0, 1e20]])]


def write_typed_table(path):
    write_table(path, [spec.name for spec in SPECS], BLOCKS, SPECS)
    return path


def test_csv_keeps_labels_as_text_and_spells_each_dtype(tmp_path):
    assert write_typed_table(tmp_path / "t.csv").read_text("utf-8").splitlines() == [
        "城,count,flag,size",
        ",,,",
        "'=1+1,3,True,2.0",
        '"007",-4,False,0.1',
        '"a,""b""",5,False,1e+20',
    ]


def test_parquet_keeps_dtypes_after_a_block_without_values(tmp_path):
    frame = pd.read_parquet(write_typed_table(tmp_path / "t.parquet"))
    assert frame.dtypes.astype(str).tolist() == ["category", "Int32", "boolean", "float32"]
    assert frame.iloc[0].isna().all() and frame.iloc[1].tolist() == ["=1+1", 3, True, 2]


def test_npy_with_labels_is_a_structured_array(tmp_path):
    records = np.load(write_typed_table(tmp_path / "t.npy"))
    assert records["城"].tolist() == ["", "=1+1", "007", 'a,"b"']
    np.testing.assert_array_equal(records["count"], [np.nan, 3, -4, 5])
    assert records["size"].dtype == np.float32


def test_float16_is_written_as_text(tmp_path):
    specs = [ColumnSpec("a", "a", "float16")]
    write_table(tmp_path / "t.csv", ["a"], [np.array([[2], [0.5]])], specs)
    assert (tmp_path / "t.csv").read_text() == "a\n2.0\n0.5\n"
