"""What a model file records of a fit, besides tensors; see docs/file-formats.md."""

from typing import Any, NamedTuple

import torch

from otflow_ext._serialization.schema import Schema
from otflow_ext._tabular.history import History
from otflow_ext._tabular.table_schema import TableDescription, TableSchema

DATA_DTYPES = {"float32": torch.float32, "float64": torch.float64}


class FitMetadata(NamedTuple):
    columns: list[str]
    context_columns: list[str]
    notes: list[str]
    history: History
    training_steps: int
    data_dtype_name: str
    is_bounded: bool
    knot_count: int
    table: TableDescription

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "FitMetadata":
        """A file without the key "table" has a numeric-only model."""
        raw: Any = _METADATA_SCHEMA.from_dict({"table": None} | saved)
        if raw.table is None:
            schema = TableSchema.from_names(raw.columns, raw.data_dtype_name)
            context_schema = TableSchema.from_names(raw.context_columns, "float64")
            table = TableDescription(schema, context_schema, [], [], numeric_only=True)
        else:
            table = TableDescription.from_dict(raw.table)
        return raw._replace(history=History.from_dict(raw.history), table=table)

    def to_dict(self) -> dict[str, Any]:
        nested = {"history": self.history.to_dict(), "table": self.table.to_dict()}
        return _METADATA_SCHEMA.to_dict(self) | nested


_METADATA_SCHEMA = Schema(
    FitMetadata,
    {
        "columns": "columns",
        "context_columns": "context_columns",
        "notes": "notes",
        "history": "history",
        "training_steps": "training_steps",
        "dtype": "data_dtype_name",
        "bounded": "is_bounded",
        "knots": "knot_count",
        "table": "table",
    },
)
