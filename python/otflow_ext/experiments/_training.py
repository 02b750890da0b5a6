"""Options and batches of the experiments' training loops, which train plain models."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._training.budget import TrainingBudget


class RunOptions(NamedTuple):
    """The options that all experiments share. `iterations` and `seconds` limit each model."""

    iterations: int | None = None
    seconds: float | None = None
    seed: int = 0
    device: torch.device = torch.device("cpu")
    backend: str = "auto"

    def get_budget(self, default_iterations: int, time_fraction: float = 1.0) -> TrainingBudget:
        """Return the limits, with `time_fraction` of `seconds`, or the default if none is set."""
        if self.seconds:
            return TrainingBudget(self.iterations, self.seconds * time_fraction)
        return TrainingBudget(self.iterations or default_iterations)


def iterate_batches(rows: Tensor, batch_size: int) -> Iterator[Tensor]:
    """Yield batches of shuffled `rows` indefinitely. Each epoch drops its incomplete last batch."""
    while True:
        for indices in torch.randperm(len(rows)).split(batch_size)[: len(rows) // batch_size or 1]:
            yield rows[indices]
