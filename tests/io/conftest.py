import pytest

from otflow_ext._io.table_reader import source, tokenizer


@pytest.fixture
def csv_path(tmp_path):
    return tmp_path / "t.csv"


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(source, "VALUES_PER_BLOCK", 1)
    monkeypatch.setattr(tokenizer, "_CHUNK_LINES", 1)
