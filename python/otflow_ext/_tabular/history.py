"""The training history of a fit, and its saved form."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from otflow_ext._serialization.schema import Schema


class ValidationRecord(NamedTuple):
    """One validation. The NLLs are in nats per row, in the data's units."""

    iteration: int
    seconds: float
    training_nll: float  # the mean over the batches since the previous record
    validation_nll: float  # with error control
    fixed_step_nll: float  # an estimate of the NLL of the same rows with `steps` fixed steps
    steps: int  # the RK4 step count of training


@dataclass
class History:
    """The validations of a fit, and a summary of it."""

    records: list[ValidationRecord] = field(default_factory=list)
    best: int = 0  # the index of the record whose weights the model has; 0 is the Gaussian fit
    gaussian_nll: float = 0.0  # of a maximum-likelihood Gaussian, on the validation rows
    training_rows: int = 0
    validation_rows: int = 0
    skipped_steps: int = 0  # the number of iterations with a non-finite gradient
    stopped: str = "running"  # or "converged", "seconds", "iterations", "interrupted"

    @property
    def validation_nll(self) -> float:
        """The validation NLL of the model's weights."""
        return self.records[self.best].validation_nll

    def to_dict(self) -> dict[str, Any]:
        records = [_RECORD_SCHEMA.to_list(record) for record in self.records]
        return _HISTORY_SCHEMA.to_dict(self) | {"records": records}

    @staticmethod
    def from_dict(saved: dict[str, Any]) -> "History":
        history = _HISTORY_SCHEMA.from_dict(saved)
        return replace(history, records=[*map(_RECORD_SCHEMA.from_list, saved["records"])])


_RECORD_SCHEMA = Schema(
    ValidationRecord,
    {
        "iteration": "iteration",
        "seconds": "seconds",
        "training_nll": "training_nll",
        "validation_nll": "validation_nll",
        "fixed_step_nll": "fixed_step_nll",
        "steps": "steps",
    },
)
_HISTORY_SCHEMA = Schema(
    History,
    {
        "records": "records",
        "best": "best",
        "gaussian_nll": "gaussian_nll",
        "training_rows": "training_rows",
        "validation_rows": "validation_rows",
        "skipped_steps": "skipped_steps",
        "stopped": "stopped",
    },
)
