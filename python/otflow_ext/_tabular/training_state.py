"""The state from which a fit resumes, and its saved keys; see docs/file-formats.md."""

import dataclasses
import math
from typing import Any, NamedTuple

from torch import Tensor

from otflow_ext._serialization.schema import Schema
from otflow_ext._tabular.history import History
from otflow_ext._training.step_control import StepPolicy
from otflow_ext._training.step_controller import MAX_TRAINING_STEPS, MIN_TRAINING_STEPS


@dataclasses.dataclass
class TrainingProgress(StepPolicy):
    """The steps and counters of a `Trainer`.

    The step error is in nats per row. A score is a mean validation NLL with outliers capped.
    """

    steps: int = MIN_TRAINING_STEPS
    min_steps: int = MIN_TRAINING_STEPS
    max_steps: int = MAX_TRAINING_STEPS
    iteration: int = 0
    elapsed_seconds: float = 0.0
    validation_seconds: float = 0.0  # the duration of the last validation
    lr_reduction_count: int = 0
    consecutive_skip_count: int = 0
    plateau_start: int = 0  # the iteration of the last improvement or rate reduction
    plateau_score: float = math.inf  # the score at the last improvement
    best_score: float = math.inf
    training_nll_sum: float = 0.0  # since the last validation
    training_row_count: int = 0


class TrainingState(NamedTuple):
    """A snapshot of a `Trainer`, with every tensor on the CPU."""

    progress: TrainingProgress
    history: History
    initial_nll: Tensor  # of each validation row, under the Gaussian fit
    optimizer_state: dict[str, Any]
    best_weights: dict[str, Tensor]
    model_weights: dict[str, Tensor]
    ema_weights: dict[str, Tensor]

    def to_dict(self) -> dict[str, Any]:
        progress, history = _PROGRESS_SCHEMA.to_dict(self.progress), self.history.to_dict()
        return _STATE_SCHEMA.to_dict(self) | {"progress": progress, "history": history}

    @classmethod
    def from_dict(cls, saved: dict[str, Any]) -> "TrainingState":
        return _STATE_SCHEMA.from_dict(saved)._replace(
            progress=_PROGRESS_SCHEMA.from_dict(saved["progress"]),
            history=History.from_dict(saved["history"]),
        )


_PROGRESS_SCHEMA = Schema(
    TrainingProgress,
    {
        "iteration": "iteration",
        "seconds": "elapsed_seconds",
        "validation_seconds": "validation_seconds",
        "steps": "steps",
        "step_error": "smoothed_error",
        "cuts": "lr_reduction_count",
        "failures": "consecutive_skip_count",
        "last_gain": "plateau_start",
        "gain_score": "plateau_score",
        "best_score": "best_score",
        "nll_sum": "training_nll_sum",
        "nll_rows": "training_row_count",
    },
)
_STATE_SCHEMA = Schema(
    TrainingState,
    {
        "progress": "progress",
        "history": "history",
        "start_nll": "initial_nll",
        "optimizer": "optimizer_state",
        "best": "best_weights",
        "live": "model_weights",
        "average": "ema_weights",
    },
)
