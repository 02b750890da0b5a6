"""The iteration of a training run without checkpoints: its budget, schedule and progress bar."""

import time
from collections.abc import Iterator

from otflow_ext._training.budget import TrainingBudget
from otflow_ext._training.schedule import compute_trapezoid_factor


class TrainingLoop:
    """Yields iteration numbers from 1 until `budget` is spent, and shows a progress bar.

    Args:
        start_time: The `time.monotonic` from which time counts; by default the first iteration's.
        show_progress: Whether to draw the bar; by default only on a terminal or in a notebook.

    Attributes:
        reserved_seconds: The part of the time limit that is left for work after the loop.
    """

    def __init__(
        self,
        budget: TrainingBudget,
        label: str,
        *,
        start_time: float | None = None,
        show_progress: bool | None = None,
    ) -> None:
        self.budget, self.label = budget, label
        self.iteration, self.elapsed_seconds, self.status_text = 0, 0.0, ""
        self.reserved_seconds, self._start_time = 0.0, start_time
        self._is_bar_disabled = None if show_progress is None else not show_progress

    def __iter__(self) -> Iterator[int]:
        from tqdm.auto import tqdm

        self.measure_seconds()
        bar_format = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        with tqdm(
            desc=self.label, total=1, bar_format=bar_format, disable=self._is_bar_disabled
        ) as progress_bar:
            while self.spent_fraction < 1:
                self.iteration += 1
                yield self.iteration
                self.measure_seconds()
                progress_bar.set_postfix_str(self.status_text, refresh=False)
                progress_bar.update(self.spent_fraction - progress_bar.n)

    def measure_seconds(self) -> float:
        """Updates and returns `elapsed_seconds`."""
        now = time.monotonic()
        self._start_time = now if self._start_time is None else self._start_time
        self.elapsed_seconds = now - self._start_time
        return self.elapsed_seconds

    @property
    def spent_fraction(self) -> float:
        committed_seconds = self.elapsed_seconds + self.reserved_seconds
        return self.budget.compute_spent_fraction(self.iteration, committed_seconds)

    @property
    def learning_rate_factor(self) -> float:
        return compute_trapezoid_factor(self.iteration, self.spent_fraction)
