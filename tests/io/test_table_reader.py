"""Files as people save them give the table that a clean file gives, or an error with the cause."""

import decimal
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from otflow_ext._io.table_reader import source
from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._io.table_reader.table_file import TableFile
from otflow_ext._io.table_writer import write_table
from otflow_ext._utils.arrays import convert_to_table
from otflow_ext._utils.errors import InputValueError
from support import SHARED

NAN = np.nan
VALUES = [[1234.5, -2], [0.25, 30], [-7.125, 4]]
CLEAN_CSV = "a,b\n1234.5,-2\n0.25,30\n-7.125,4\n"
DECIMAL_COMMA_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


class ReadResult(NamedTuple):
    names: list
    values: list
    notes: list


def read_table(path, content=None, **options):
    """Writes `content` to `path`, if given, and reads the file as `otflow fit` does."""
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    notes = []
    table = TableFile(path, ReadOptions(**options), notes.append)
    numeric = convert_to_table(table.read_numeric_frame(table.names), "data")
    return ReadResult(numeric.names, numeric.values.tolist(), notes + numeric.notes)


def read_blocks(path, content, names, **options):
    """Writes `content` to `path`, if given, and reads the file as `otflow score` does."""
    if content is not None:
        path.write_text(content)
    table = TableFile(path, ReadOptions(**options), print, names)
    return np.concatenate(list(table.iter_blocks(names)))


def assert_table_equal(result, expected_names, expected_values):
    np.testing.assert_equal((result.names, result.values), (expected_names, expected_values))


@pytest.mark.parametrize(
    "content",
    [
        CLEAN_CSV,
        *(CLEAN_CSV.replace(",", other) for other in (";", "\t", "|", "   ", ", ", " , ")),
        *(CLEAN_CSV.replace("\n", other) for other in ("\r\n", "\r", "\n\n", ",,\n", "\n \n")),
        DECIMAL_COMMA_CSV,
        DECIMAL_COMMA_CSV.replace(";", "\t"),
        DECIMAL_COMMA_CSV.replace("1234", "1.234"),
        DECIMAL_COMMA_CSV.replace("1234", "1\u00a0234"),
        "sep=;\n" + DECIMAL_COMMA_CSV,
        "\ufeff" + CLEAN_CSV.rstrip(),
        "Sales report\n\n" + CLEAN_CSV,
        "Sales, north\nYear,2024\n" + CLEAN_CSV,
        "Sales;\n;\n" + DECIMAL_COMMA_CSV,
        "Sales, north\n\n" + CLEAN_CSV,
        "# Exported 2024-01-02, by script\n" + CLEAN_CSV,
        "a,b\n$1234.5,-2%\n$ 0.25,30 %\n-$7.125,4%\n",
        'a,b\n"US$1,234.50",(€2)\n0.25,€30\nUS$-7.125,€4\n',
        "a;b\n1.234,5 €;-2 EUR\n0,25\u00a0€;30 EUR\n-7,125 €;4 EUR\n",
        "a b\n1234,5 -2\n0,25 30\n-7,125 4\n",
        "a,tags,b\n1234.5,x|2|y,-2\n0.25,z|3|y,30\n-7.125,x|4|z,4\n",
        CLEAN_CSV + "Total,32\n",
        CLEAN_CSV.replace("a,b", ' a ,"b "'),
        CLEAN_CSV.replace(",", ",,"),
        CLEAN_CSV.replace("1234.5", '"1,234.5"'),
        CLEAN_CSV.replace("-2", "(2)").replace("-7.125", "−712.5E-2"),
        "# " + CLEAN_CSV.replace(",", " "),
        'a,b\n"1234,5",-2\n"0,25",30\n"-7,125",4\n',
        ",a,b\n0,1234.5,-2\n1,0.25,30\n2,-7.125,4\n",
        'n,a,day,b\n"x;\ny",1234.5,1.2.2024,-2\nz,0.25,2.2.2024,30\nü,-7.125,,4\nTotal,1227.6,,32\n',
    ],
)
def test_dialects_give_the_same_table(csv_path, content):
    assert_table_equal(read_table(csv_path, content), ["a", "b"], VALUES)


def test_skipped_lines_and_columns_are_reported(csv_path):
    notes = read_table(csv_path, "Title\n,n,a\n0,x,1\n1,y,2\n2,z,3\n,,\n").notes
    assert notes == [
        "skipped the text above the table, up to line 1",
        "left out column 1, which has no name",
        "skipped the lines without data: 6",
        "left out text or date columns: 'n'",
    ]


@pytest.mark.parametrize("header", ["", '"0","1"\n', "Sales\n", "# three rows of two columns\n"])
def test_columns_without_a_header_are_named_by_position(csv_path, header):
    assert_table_equal(read_table(csv_path, header + CLEAN_CSV[4:]), ["0", "1"], VALUES)


@pytest.mark.parametrize("title", ["", "Sales\n\n", "sep=;\n"])
def test_decimal_commas_do_not_split_a_single_column(csv_path, title):
    result = read_table(csv_path, title + "a b\n1,5\n2\n3,25\n4,5\n")
    assert_table_equal(result, ["a b"], [[1.5], [2], [3.25], [4.5]])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r\r\n"])
def test_line_ends_add_no_rows_to_one_column(csv_path, line_end):
    csv_path.write_bytes(line_end.join(["a", "1.5", '""', "2.5", "4", ""]).encode())
    np.testing.assert_array_equal(read_blocks(csv_path, None, ["a"]), [[1.5], [NAN], [2.5], [4]])


def test_rows_with_missing_values_are_kept(csv_path):
    values = read_table(csv_path, "a,b\n,1\nN/A,2\n3\n4,5\n6,7\n").values
    np.testing.assert_equal(values, [[np.nan, 1], [np.nan, 2], [3, np.nan], [4, 5], [6, 7]])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN_CSV.replace("30", "3O"), "line 3, column 'b': '3O' is not a number"),
        (CLEAN_CSV.replace("-2", "oops"), "line 2, column 'b': 'oops'"),
        (CLEAN_CSV + "1,2,3\n", "line 5 has 3 fields"),
        (CLEAN_CSV + '"1,2\n3,4\n', "line 5 has a quote"),
        (DECIMAL_COMMA_CSV.replace("0,25", "0.25") + "1,5;2\n", "line 3, column 'a': '0.25'"),
        ("a;b\n1,234;2\n5;6\n", "line 2, column 'a': '1,234' can be read in two ways"),
        (CLEAN_CSV.replace("b", "a"), "more than one column named 'a'"),
        (CLEAN_CSV.encode("utf-16"), "pass `encoding`"),
        (CLEAN_CSV.replace("30", "3\0"), "line 3 has a NUL"),
        (CLEAN_CSV.replace("30", "nan(3)"), "line 3, column 'b'"),
        ('a,b\n1,"x\n2,y\n3,"z\n4,w\n', "line 2 has a quote .* `skip_lines=2`"),
        ("a b c\n1 2 3\n4 6\n7 8 9\n", "line 3 has 2 fields"),
        ("a;b\n1.5;2,5\n3.5;4,5\n1.5;3\n", "line 2, column 'b': '2,5' .* pass `decimal`"),
        ("a,b\n$1,2\n€3,4\n", "line 3, column 'a': '€3' has another unit"),
        ("a,b\n1,2%\n3,0\n4,0.05\n", "line 4, column 'b': '0.05' has another unit"),
        ("a,b\n1,2\n3,4$5\n6,7\n", "line 3, column 'b': .* `na_values`"),
        ("1,5\n2\n3,25\n4,5\n", "line 1: '1,5' can be one number or several; pass `separator="),
        ("mass,height\nkg,m\n70,1.8\n", "line 2.* `header_line=1` `skip_lines=2`, or"),
        ("mass\nkg\n70\n80\n", "line 2.* `header_line=1` `skip_lines=2`, or"),
        (",mass,height\nid,kg,m\n0,70,1.8\n1,80,1.9\n", "line 2.* `skip_lines=2`"),
        ("n,k,mass\n,,kg\n1,2,70\n3,5,80\n", "line 2.* `skip_lines=2`"),
        ("oops,,\n1,2,4\n3,5,6\n", "line 1, column '0': 'oops' .* `skip_lines=1`"),
        ("op,a\nmin,0\nmax,1\nsum,4\n", "line 4 .* `skip_lines=4`, or `keep_totals`"),
        ("a,b\n", "no rows"),
        ("", "empty"),
        pytest.param('a,b\n1,"x\n' + "2,y\n" * 300_000, "line 2 has a quote", id="unclosed quote"),
        pytest.param("1,,5\n" * 400 + "1,2,5\n", "line 401 has a value in field 2", id="late"),
        pytest.param("1" * (2 << 20), "line 1 has over", id="overlong line"),
    ],
)
def test_errors_name_the_cause(csv_path, content, message):
    with pytest.raises(InputValueError, match=rf"t\.csv: .*{message}"):
        read_table(csv_path, content)


@pytest.mark.parametrize("row_index", [0, 98, 99, 100, 199])
@pytest.mark.parametrize("label", ['"two\nlines"', '"x, y"', ' "x, y"', "Total", "x,7\n,\n\ny"])
def test_irregular_row_is_read_at_any_block_offset(csv_path, small_blocks, row_index, label):
    lines = [f"{label if index == row_index else 'x'},{index}\n" for index in range(201)]
    content = "a,b\n" + "".join(lines)
    expected = [[index] for index in range(201)]
    expected[row_index:row_index] = [[7]] * ("7" in label)
    assert_table_equal(read_table(csv_path, content), ["b"], expected)
    with pytest.raises(InputValueError, match=f"line {content.count(chr(10)) + 1}, column 'b'"):
        read_table(csv_path, content + "x,oops\n")


def test_quoted_cell_may_span_two_blocks(csv_path, small_blocks):
    content = "a,b\n" + "1,x\n" * 99 + '2,"y\n3,z"\n4,x\n'
    assert read_table(csv_path, content).values == [[1]] * 99 + [[2], [4]]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("a,b\n0,0\n,\n9,9\n1,1\n", [[0, 0], [NAN, NAN], [9, 9], [1, 1]]),
        ("a\tb\n\t\n0\t0\n\t\n\n", [[NAN, NAN], [0, 0], [NAN, NAN]]),
        (",\nNA,NA\n5,3\n2,7\n", [[NAN, NAN], [NAN, NAN], [5, 3], [2, 7]]),
        ("5\n5,3\n2.5,7.5\n", [[5, NAN], [5, 3], [2.5, 7.5]]),
        ("op,a,b\nmin,0,0\nsum,2,4\n", [[0, 0], [2, 4]]),
        ("op,a,b\nx,1,2\ny,1,2\nTotal,2,4\n", [[1, 2], [1, 2], [2, 4]]),
        ("a,b\n1,2\n1,2\nTotal,4\n", [[1, 2], [1, 2], [NAN, 4]]),
        ("Sales,north\na,b\n1,2\n", [[1, 2]]),
        ("a\n\n1\n\n2\n\n\n", [[NAN], [1], [NAN], [2]]),
        ('a\n1\n""\n', [[1], [NAN]]),
        pytest.param("a\n1\n" + "\n" * 250 + "2\n", [[1], *[[NAN]] * 250, [2]], id="long gap"),
    ],
)
def test_iter_blocks_yields_every_row(csv_path, small_blocks, content, expected):
    names = ["a", "b"][: len(expected[0])]
    np.testing.assert_array_equal(read_blocks(csv_path, content, names), expected)


@pytest.mark.parametrize(
    "content",
    [
        "0,1\n1,1\n2,4\n",
        "0\n3\n5\n",
        "2019,2020\n1.5,2\n3,4\n",
        "name,2019,2020\nx,1,2\ny,3,5\n",
        "10,20,30\n1,5,2\n3,4,8\n",
        "7,3\n" + "0.25,8.75\n" * 5,
        "400.5,632.8\n" + "0.25,1\n0.5,2\n" * 3,
        "1.5,oops,2.25\n1,2,4\n3,5,6\n",
    ],
)
def test_first_line_that_may_be_header_or_data_is_an_error(csv_path, content):
    with pytest.raises(
        InputValueError, match=r"line 1 .* pass `header_line=1`, or `header_line=0`"
    ):
        read_table(csv_path, content)
    assert len(read_table(csv_path, header_line=1).values) == content.count("\n") - 1


@pytest.mark.parametrize(
    "content",
    ["1,2\n3,4\n", "1,2,3\n4,5,6\n", "2019,2020\n1990,2001\n", "0,0\n1.5,2.5\n", "x,0\ny,5\n"],
)
def test_first_line_like_the_others_is_data(csv_path, content):
    assert len(read_table(csv_path, content).values) == content.count("\n")


@pytest.mark.parametrize("column_count", [1, 3])
@pytest.mark.parametrize("index", [False, True])
def test_default_header_of_pandas_is_a_header(csv_path, column_count, index):
    values = np.random.default_rng(0).normal(size=(5, column_count))
    pd.DataFrame(values).to_csv(csv_path, index=index)
    assert_table_equal(read_table(csv_path), [*"012"[:column_count]], values.tolist())


def test_numeric_header_is_identified_by_expected_names_or_a_text_cell(csv_path):
    assert read_blocks(csv_path, "2019,2020\n1,2\n", ["2020", "2019"]).tolist() == [[2, 1]]
    with pytest.raises(InputValueError, match="no column '2021'"):
        read_blocks(csv_path, None, ["2020", "2021"], header_line=1)
    assert read_table(csv_path, "id,2019,2020\n1,2,4\n2,3,7\n").names == ["id", "2019", "2020"]


def test_units_line_is_an_error_until_it_is_skipped(csv_path):
    with pytest.raises(InputValueError, match=r"line 2, column 'mass': 'kg' .* `skip_lines=2`"):
        read_blocks(csv_path, "mass,height\nkg,m\n70,1.8\n", ["mass", "height"])
    with pytest.raises(InputValueError, match=r"line 2, column 'price': '\$' .* `skip_lines=2`"):
        read_blocks(csv_path.with_name("u.csv"), "price,rate\n$,%\n70,1.8\n", ["price", "rate"])
    assert_table_equal(read_table(csv_path, skip_lines=[2]), ["mass", "height"], [[70, 1.8]])
    assert_table_equal(read_table(csv_path, "mass\nkg\n70\n", skip_lines=[2]), ["mass"], [[70]])


def test_header_line_may_follow_any_text(csv_path):
    content = 'An "open; quote\n"' + "x\n" * 500 + CLEAN_CSV
    assert_table_equal(read_table(csv_path, content, header_line=502), ["a", "b"], VALUES)


def test_keep_totals_reads_the_last_row_as_data(csv_path):
    assert read_table(csv_path, "op,a\nx,1\ny,1\nsum,2\n", keep_totals=True).values == [
        [1],
        [1],
        [2],
    ]


def test_decimal_mark_holds_for_the_whole_file(csv_path, small_blocks):
    assert read_blocks(csv_path, "a\tb\n1.234\t0,5\n", ["a"]).tolist() == [[1234]]
    with pytest.raises(InputValueError, match=r"line 202, column 'a': '0,5' .* `decimal`"):
        read_table(csv_path, "a\tb\n" + "1.234\t1\n" * 200 + "0,5\t1\n")


def test_na_values_match_words_and_numbers_in_any_spelling(csv_path):
    content = "a;b\nMissing;missing\n-200,0;1,5\n−200;-2e2\n200;-20\n"
    values = read_table(csv_path, content, na_values=["−200", "MISSING"]).values
    np.testing.assert_equal(values, [[NAN, NAN], [NAN, 1.5], [NAN, NAN], [200, -20]])


def test_na_values_apply_to_binary_files(tmp_path):
    frame = pd.DataFrame({"a": np.float32([-99.9, 1]), "b": [2, -200]})
    frame.to_parquet(path := tmp_path / "t.parquet")
    values = read_blocks(path, None, ["a", "b"], na_values=["-99.9", "-200"])
    np.testing.assert_equal(values, [[NAN, 2], [1, NAN]])


@pytest.mark.shared
@pytest.mark.parametrize("name", ["housing", "MagicTelescope", "emt", "winequality-white"])
def test_real_tables_read_as_in_pandas(name):
    path = SHARED / "data" / f"{name}.csv"
    frame = pd.read_csv(path, sep=";" if "wine" in name else ",", engine="pyarrow")
    expected = frame.select_dtypes("number")
    names, values, _ = read_table(path)
    assert names == list(expected)
    np.testing.assert_array_equal(values, expected)


def test_options_resolve_an_ambiguous_file(csv_path):
    content = "é\n2019;2020\n1,234;2\n".encode("cp1252")
    table = read_table(csv_path, content, decimal=",", header_line=2, encoding="cp1252")
    assert_table_equal(table, ["2019", "2020"], [[1.234, 2]])


def test_parquet_decimals_and_booleans_are_numeric(tmp_path):
    columns = {" a": [decimal.Decimal("1.5"), None], "b": [None, True], "n": ["x", "y"]}
    pd.DataFrame(columns, index=[7, 3]).to_parquet(tmp_path / "t.parquet")
    assert_table_equal(read_table(tmp_path / "t.parquet"), ["a", "b"], [[1.5, NAN], [NAN, 1]])


def test_parquet_decimals_are_correctly_rounded(tmp_path):
    decimals = [decimal.Decimal(index) / 100 for index in range(1000)]
    pq.write_table(pa.table({"a": decimals}), path := tmp_path / "t.parquet")
    assert read_table(path).values == [[index / 100] for index in range(1000)]


def test_parquet_columns_that_are_not_numeric_are_named(tmp_path):
    columns = {"a": [1, 2], "time": pa.array([1, 2], pa.time64("ns")), "list": [[1], [2]]}
    pq.write_table(pa.table(columns), path := tmp_path / "t.parquet")
    assert read_table(path) == (
        ["a"],
        [[1], [2]],
        ["left out text or date columns: 'time', 'list'"],
    )
    with pytest.raises(InputValueError, match="column 'time' is not numeric"):
        read_blocks(path, None, ["a", "time"])


@pytest.mark.parametrize("index", [pd.RangeIndex(5, 505, 2), pd.Index(np.arange(250) ** 2)])
def test_parquet_index_is_read_by_name(tmp_path, small_blocks, index):
    pd.DataFrame({"a": 1.5}, index.rename("id")).to_parquet(path := tmp_path / "t.parquet")
    assert read_table(path).names == ["a"]
    assert read_blocks(path, None, ["id"])[:, 0].tolist() == index.tolist()


def test_partitioned_directory_reads_as_in_pandas(tmp_path):
    frame = pd.DataFrame({"a": np.arange(12.0), "month": [1, 2, 10] * 4, "city": ["x", "y"] * 6})
    frame.to_parquet(path := tmp_path / "table", partition_cols=["month", "city"])
    (path / "_SUCCESS").touch()
    expected = convert_to_table(pd.read_parquet(path), "data")
    assert read_table(path) == (["a", "month"], expected.values.tolist(), expected.notes)
    frame[["month"]].to_parquet(path / "other.parquet")
    with pytest.raises(InputValueError, match=r"other\.parquet has no column 'a'"):
        read_table(path)


@pytest.mark.parametrize("row_group_size", [50_000, 1_000_000])
def test_parquet_is_streamed(tmp_path, monkeypatch, row_group_size):
    monkeypatch.setattr(source, "VALUES_PER_BLOCK", 20_000)
    table = pa.table(list(np.random.default_rng(0).random((4, 1_000_000))), [*"abcd"])
    pq.write_table(table, path := tmp_path / "t.parquet", row_group_size, use_dictionary=False)
    baseline = pa.total_allocated_bytes()
    blocks = TableFile(path, ReadOptions(), print).iter_blocks([*"abcd"])
    assert max(pa.total_allocated_bytes() for _ in blocks) - baseline < path.stat().st_size / 4


@pytest.mark.parametrize("suffix", [".parquet", ".npy", ".npz"])
def test_damaged_binary_file_is_an_input_error(tmp_path, suffix):
    path, values = tmp_path / f"t{suffix}", np.arange(600.0).reshape(-1, 2)
    if suffix == ".npz":
        np.savez_compressed(path, values)
    else:
        write_table(path, ["a", "b"], [values])
    content = path.read_bytes()
    for damaged in (content[:-20], content[:20] + bytes(100) + content[120:], CLEAN_CSV):
        with pytest.raises(InputValueError, match=f"cannot read .*t{suffix}"):
            read_table(path, damaged)


def test_damaged_pandas_metadata_is_an_input_error(tmp_path):
    table = pa.table({"a": [1, 2]}, metadata={"pandas": '{"index_columns": [3]}'})
    pq.write_table(table, path := tmp_path / "t.parquet")
    with pytest.raises(InputValueError, match="pandas metadata is damaged"):
        read_table(path)


def test_npz_array_is_selected_by_name(tmp_path):
    records = np.array([tuple(row) for row in VALUES], [("a", ">f8"), ("b", "i4")])
    np.savez(path := tmp_path / "t.npz", plain=VALUES, records=records, objects=[None])
    assert_table_equal(read_table(path, array="plain"), ["0", "1"], VALUES)
    assert_table_equal(read_table(path, array="records"), ["a", "b"], VALUES)
    with pytest.raises(InputValueError, match="`array`: 'plain', 'records'"):
        read_table(path)
    with pytest.raises(InputValueError, match="Python objects"):
        read_table(path, array="objects")


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".parquet", ".npy"])
def test_written_table_is_read_back_exactly_in_blocks(tmp_path, small_blocks, suffix):
    values, names = np.random.default_rng(0).normal(size=(250, 3)), ["=1+1", "x;@y", "'-z"]
    write_table(tmp_path / f"t{suffix}", names, np.array_split(values, 3))
    blocks = list(TableFile(tmp_path / f"t{suffix}", ReadOptions(), print).iter_blocks(names))
    assert len(blocks) == 3 and np.array_equal(np.concatenate(blocks), values)


@pytest.mark.parametrize(
    "names", [["true", "pred"], ["5%", "95%"], ["a", "50%"], ["a", "2020"]], ids=",".join
)
def test_names_that_parse_as_numbers_of_another_kind_are_the_header(csv_path, names):
    assert_table_equal(
        read_table(csv_path, CLEAN_CSV.replace("a,b", ",".join(names))), names, VALUES
    )


def test_first_row_of_booleans_and_percentages_is_data(csv_path):
    assert read_table(csv_path, "true,5%\nfalse,7%\ntrue,6%\n").values == [[1, 5], [0, 7], [1, 6]]


@pytest.mark.parametrize(
    "content",
    [
        "Sales report, March\na,b,c\n1,2,4\n5,3,1\n",
        "Sales, north, east, and south\na,b,c\n1,2,4\n5,3,1\n",
        "Sales of the north region\na b c\n1 2 4\n5 3 1\n",
    ],
)
def test_title_that_contains_the_separator_is_skipped(csv_path, content):
    names, values, notes = read_table(csv_path, content)
    assert (names, values) == (["a", "b", "c"], [[1, 2, 4], [5, 3, 1]])
    assert notes == ["skipped the text above the table, up to line 1"]


@pytest.mark.parametrize("header", ["2019,2020", "2020,2010"])
def test_years_above_integers_of_similar_size_are_ambiguous(csv_path, header):
    with pytest.raises(InputValueError, match="`header_line=1`"):
        read_table(csv_path, f"{header}\n310,4100\n1950,720\n3300,2100\n45,980\n")
