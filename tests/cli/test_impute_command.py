"""`otflow impute`."""

import re
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from command_line import run_otflow
from otflow_ext._io.table_reader import source, tokenizer
from support import make_flow

pytestmark = pytest.mark.usefixtures("labelled_frame")
HEADER = "kind,weight,visits,member,rooms\n"
KINDS = {"=1+1", "a, b", "007", "None"}
# Each placeholder of a template is a blank in the input, and matches a pattern in the output.
PLACEHOLDERS = {
    "<kind>": ("?", """("?'?=1\\+1"?|"a, b"|a, b|"?007"?|"?None"?)"""),
    "<point>": ("", r"-?\d+\.\d+"),
    "<comma>": ("NA", r"-?\d+,\d+"),
    "<integer>": ("", r"\d+"),
    "<boolean>": ("", "(TRUE|FALSE)"),
}


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(source, "VALUES_PER_BLOCK", 1)
    monkeypatch.setattr(tokenizer, "_CHUNK_LINES", 1)


@pytest.mark.parametrize(
    ("template", "encoding"),
    [
        (
            '\ufeffSurvey\r\n\r\n,id,KIND,weight,visits,member,rooms,note\r\n0,"r,0",<kind>,1.50,'
            '$1,TRUE,1,=A1\r\n\r\n1,"a\r\n""b"",",None,<point>,<integer>,FALSE,2, x \r\n'
            "2,,None,3e1,007,<boolean>,3,NA\r\n,,,,,,,\r\nSource: our own survey",
            "utf-8",
        ),
        (
            "kind; weight; visits; member; rooms; é\n<kind>; <comma>; 4; 1; 1\n007; 2,5; 1; 0; 2",
            "cp1252",
        ),
        ("kind\tweight\tvisits\tmember\trooms\r007\t<point>\t4\t1\t1\rTotal\t\t4\t\t\r", "utf-16"),
        ("kind weight visits member rooms\n007 <comma> 4 1 1\n007 2,5 1 0 2\n", "utf-8"),
        (
            HEADER + "007,20.5,4,1,1\n" * 99 + "007,<point>,4,1,1\n" * 3 + "007,1,4,1,1\n" * 150,
            "utf-8",
        ),
    ],
    ids=["spreadsheet", "decimal comma", "totals", "spaces", "blocks"],
)
def test_text_file_changes_only_in_its_blanks(small_blocks, template, encoding):
    content, pattern = template, re.escape(template)
    for placeholder, (blank, filled) in PLACEHOLDERS.items():
        content, pattern = content.replace(placeholder, blank), pattern.replace(placeholder, filled)
    Path("t.txt").write_bytes(content.encode(encoding))
    options = "" if encoding == "utf-8" else f"--encoding {encoding}"
    result = run_otflow(f"impute model t.txt --output out.txt {options}")
    assert re.fullmatch(pattern, Path("out.txt").read_bytes().decode(encoding))
    assert f"filled {template.count('<')} cells" in result.stderr


def test_short_row_is_extended_and_percentages_stay_readable():
    Path("t.csv").write_text(HEADER + "007,20.5%,4,1,1\n007\n007,21%,4,1,2\n")
    run_otflow("impute model t.csv --output out.csv")
    assert re.fullmatch(r"007,-?[\d.]+%,\d+,\w+,\d", Path("out.csv").read_text().splitlines()[2])


def test_label_that_the_file_lacks_is_escaped():
    Path("t.csv").write_text(HEADER + ",0.1,4,True,1\n")
    assert run_otflow("impute model t.csv --method mean").stdout == HEADER + "'=1+1,0.1,4,True,1\n"


def test_seed_determines_the_draws_and_the_mean_follows_the_row(labelled_frame):
    labelled_frame[:40].to_csv("t.csv", index=False)
    first, same, other = (run_otflow(f"impute model t.csv --seed {s}").stdout for s in (1, 1, 2))
    assert first == same != other
    run_otflow("impute model t.csv --method mean --output out.csv")
    filled = pd.read_csv("out.csv", keep_default_na=False)
    expected = filled["kind"].map({"=1+1": 0, "a, b": 10, "007": 20, "None": 30})
    np.testing.assert_allclose(filled["weight"][::5], expected[::5], atol=3)


def test_unseen_and_infinite_values_are_kept_and_reported():
    Path("t.csv").write_text(HEADER + "new,,4,True,1\n007,inf,,True,1\n")
    result = run_otflow("impute model t.csv")
    assert re.fullmatch(HEADER + r"new,[-.\d]+,4,True,1\n007,inf,,True,1\n", result.stdout)
    assert "unseen in training: 'new'" in result.stderr and "1 cells stay blank" in result.stderr


def test_parquet_keeps_its_schema_index_and_other_columns(labelled_frame, small_blocks):
    dtypes = {"kind": "category", "weight": "float32", "visits": "Int16", "member": "boolean"}
    frame = labelled_frame[:120].astype(dtypes).set_index("id")
    frame.iloc[::7, 2:4] = None
    frame = frame.assign(tags=[[1, 2]] * 120, day=pd.Timestamp("2024-01-02"), key=2**62 + 1)
    frame.to_parquet("t.parquet")
    run_otflow("impute model t.parquet --candidates 4 --output out.parquet")
    assert pq.read_schema("out.parquet").equals(pq.read_schema("t.parquet"), check_metadata=True)
    filled = pd.read_parquet("out.parquet")
    assert filled.notna().all().all()
    pd.testing.assert_frame_equal(filled.mask(frame.isna()), pd.read_parquet("t.parquet"))


def test_parquet_directory_with_decimals_and_an_empty_column():
    columns = {"kind": [None] * 2, "weight": [Decimal("20.25"), None], "visits": [1, 2]}
    table = pa.table(columns | {"member": [True, False], "rooms": [1, 2]})
    pq.write_to_dataset(table, "table", partition_cols=["rooms"])
    run_otflow("impute model table --output out.parquet")
    filled = pq.read_table("out.parquet").to_pydict()
    assert set(filled["kind"]) <= KINDS and filled["rooms"] == [1, 2]
    assert filled["weight"][0] == Decimal("20.25") and filled["weight"][1].as_tuple().exponent == -2


@pytest.mark.parametrize("text_dtype", ["U3", "S3"])
def test_structured_array_is_widened_for_the_labels(text_dtype):
    dtype = [
        ("kind", text_dtype),
        ("weight", "f4"),
        ("visits", ">i2"),
        ("member", "?"),
        ("rooms", "u1"),
    ]
    np.save("t.npy", np.array([("", 30, -1, True, 1), ("007", np.nan, 5, False, 2)], dtype))
    run_otflow("impute model t.npy --na-values -1 --method mean --output out.npy")
    filled = np.load("out.npy")
    assert filled["kind"].astype(str).tolist() == ["None", "007"]
    assert filled["visits"][0] > 0 and filled["visits"].dtype == ">i2"
    np.testing.assert_allclose(filled["weight"], [30, 20], atol=3)


def test_matrix_with_a_context_column():
    np.save("t.npy", rows := np.random.default_rng(0).normal(size=(100, 3)))
    run_otflow("fit t.npy --output out --context 2 --iterations 2 --hidden 4")
    rows[0, 0] = rows[1, 2] = np.nan
    np.save("t.npy", rows)
    run_otflow("impute out t.npy --output out.npy")
    filled = np.load("out.npy")
    assert np.isfinite(filled[0]).all()
    np.testing.assert_array_equal(filled.flat[1:], rows.flat[1:])


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        ("model data.csv --output data.csv --overwrite", 2, "would overwrite the input"),
        ("model data.csv --output invalid.csv", 2, "exists; pass --overwrite"),
        ("model data.csv --output out.parquet", 2, "must end in .csv"),
        ("model t.parquet", 1, "pass --output, a .parquet file"),
        ("model invalid.csv --output out.csv", 1, "invalid.csv: line 2, column 'weight'"),
        ("flow data.csv --output out.csv", 1, "did not come from fit"),
    ],
)
def test_bad_input_writes_nothing(labelled_frame, arguments, exit_code, message):
    labelled_frame.to_parquet("t.parquet")
    make_flow(6).save("flow")
    Path("invalid.csv").write_text(HEADER + "007,heavy,4,True,1\n")
    original_files = {path: path.read_bytes() for path in Path().iterdir()}
    assert message in run_otflow(f"impute {arguments}", exit_code).stderr
    assert {path: path.read_bytes() for path in Path().iterdir()} == original_files
