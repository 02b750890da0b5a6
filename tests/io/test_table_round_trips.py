"""Property-based round trips through the table writer and reader."""

import csv
import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from otflow_ext._io.table_reader import tokenizer
from otflow_ext._io.table_reader.numbers import is_number
from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._io.table_reader.table_file import TableFile
from otflow_ext._io.table_writer import write_table
from otflow_ext._tabular.table_schema import ColumnSpec
from otflow_ext._utils.errors import InputValueError

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=150)
VALUE_LIKE_NAMES = ["0", "1", "2019", "1.5", "nan", "NA", "true", "-", "# a", "$5", "Total", "=a"]
NAMES = st.one_of(
    st.sampled_from(VALUE_LIKE_NAMES), st.text("ab01 ,;|\t\n\"'#=%é.-", min_size=1).map(str.strip)
).filter(lambda name: name and not (is_number(name) and "," in name))  # "1,5" may be a value.
LABELS = st.text("xy ,;|\t\n\"'", max_size=6).map("x{}y".format)
OWN_LABELS = st.sampled_from([*VALUE_LIKE_NAMES, "007", "a", "'=a", " a", "-5", "?"]) | st.text(
    "ab1 ,;|\t\n\"'#=@é.-", min_size=1
)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("round_trips")


def draw_matrix(data, column_count, elements, min_row_count=1):
    row_count = data.draw(st.integers(min_row_count, 8))
    return data.draw(arrays(np.float64, (row_count, column_count), elements=elements))


def read_table(path, expected_names=()):
    table = TableFile(path, ReadOptions(), lambda _: None, expected_names)
    return table.names, np.concatenate(list(table.iter_blocks(list(expected_names) or table.names)))


@SEEDED
@given(
    data=st.data(),
    names=st.lists(NAMES, min_size=1, max_size=4, unique=True),
    suffix=st.sampled_from([".csv", ".tsv", ".parquet"]),
)
def test_own_output_reads_back_without_options(directory, data, names, suffix):
    values = draw_matrix(data, len(names), st.floats() | st.integers(-3, 2030).map(float))
    write_table(path := directory / f"t{suffix}", names, [values])
    actual_names, actual = read_table(path)
    assert actual_names == names
    np.testing.assert_array_equal(actual, values)


@SEEDED
@given(
    data=st.data(),
    column_count=st.integers(1, 4),
    separator=st.sampled_from(",;\t|"),
    marks=st.sampled_from([("", "."), (",", "."), ("", ","), (".", ","), ("\u00a0", ",")]),
    template=st.sampled_from(["{}", "${}", "{} €", "{}%", " {} "]),
    missing=st.sampled_from(["", "NA", "#N/A"]),
    title=st.sampled_from(["", "Sales report\n\n", "Sales, north; May 2024\n\n", "# Exported\n"]),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    newline=st.sampled_from(["\n", "\r\n", "\r"]),
    has_labels=st.booleans(),
    chunk_lines=st.sampled_from([1, 3, 600]),
)
def test_dialects_read_as_the_same_numbers(
    directory, data, column_count, separator, marks, template, missing, title, quoting, newline,
    has_labels, chunk_lines,
):  # fmt: skip
    amounts = st.integers(-(10**8), 10**8).map(lambda cents: cents / 100)
    values = draw_matrix(data, column_count, amounts | st.just(np.nan))
    assume(not np.isnan(values).all())
    names, symbols = [*"abcd"[:column_count]], dict(zip(map(ord, ",."), marks, strict=True))
    writer = csv.writer(
        text := io.StringIO(), delimiter=separator, quoting=quoting, lineterminator="\n"
    )
    writer.writerow(["label"] * has_labels + names)
    for row in values:
        cells = [
            missing if np.isnan(value) else template.format(f"{value:,.2f}".translate(symbols))
            for value in row
        ]
        writer.writerow([data.draw(LABELS)] * has_labels + cells)
    (path := directory / "t.csv").write_text(title + text.getvalue(), "utf-8", newline=newline)
    with mock.patch.object(tokenizer, "_CHUNK_LINES", chunk_lines):
        _, actual = read_table(path, names)
        np.testing.assert_array_equal(actual, values)
        # `read_frame` can skip lines of bare separators.
        frame = TableFile(path, ReadOptions(), lambda _: None).read_frame(names)
        np.testing.assert_array_equal(frame.dropna(how="all"), values[~np.isnan(values).all(1)])


@SEEDED
@given(
    data=st.data(),
    labels=st.lists(OWN_LABELS, min_size=1, max_size=6, unique=True),
    column_count=st.integers(1, 3),
    suffix=st.sampled_from([".csv", ".tsv", ".parquet", ".npy"]),
)
def test_own_labels_are_recognized(directory, data, labels, column_count, suffix):
    names = [*"abc"[:column_count]]
    codes = draw_matrix(data, column_count, st.sampled_from([*range(len(labels)), np.nan]))
    specs = [ColumnSpec(name, name, "str", labels) for name in names]
    write_table(path := directory / f"labels{suffix}", names, [codes], specs)
    table = TableFile(path, ReadOptions(), lambda _: None, names)
    blocks = table.iter_blocks(names, table.make_encoders(dict.fromkeys(names, labels)))
    np.testing.assert_array_equal(np.concatenate(list(blocks)), codes)


@SEEDED
@given(data=st.data(), column_count=st.integers(2, 4), separator=st.sampled_from(",;\t"))
def test_file_without_a_header_loses_no_row(directory, data, column_count, separator):
    elements = st.sampled_from([0, 1, 2, 3, 2019, 2020, 0.5, -1.25, np.nan])
    values = draw_matrix(data, column_count, elements)
    lines = [separator.join("" if np.isnan(v) else f"{v:g}" for v in row) for row in values]
    (path := directory / "t.csv").write_text("\n".join(lines) + "\n")
    try:
        _, actual = read_table(path, [*"0123"[:column_count]])
    except InputValueError as error:
        assert "`header_line=0`" in str(error) or np.isnan(values).all()
    else:
        np.testing.assert_array_equal(actual, values)


def test_label_that_equals_its_column_name_is_a_row(tmp_path):
    (path := tmp_path / "table.csv").write_text("a\na\na\nb\n")
    table = TableFile(path, ReadOptions(), lambda _: None, ["a"])
    (block,) = table.iter_blocks(["a"], table.make_encoders({"a": ["a", "b"]}))
    assert block[:, 0].tolist() == [0, 0, 1]
