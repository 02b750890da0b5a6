"""Chooses the number of RK4 steps during training.

A network can lower a loss that is computed in few steps by increasing the discretization error.
The difference between the results at `steps` and at `2 * steps` estimates that error.
"""

import dataclasses
import math
from collections.abc import Callable


def evaluate_step_doubling[T](evaluate: Callable[[int], T], steps: int) -> tuple[T, T]:
    return evaluate(steps), evaluate(2 * steps)


@dataclasses.dataclass
class StepPolicy:
    """Keeps `steps` between `min_steps` and `max_steps`, and its error below `tolerance`."""

    steps: int
    min_steps: int
    max_steps: int
    tolerance: float = 0.05
    smoothed_error: float = 0.0  # a moving average of the errors passed to `update_steps`

    def update_steps(self, error: float) -> None:
        """Adjusts `steps` for `error`, a finite step-doubling error measured at `steps`."""
        self.smoothed_error += (error - self.smoothed_error) / 2
        if self.smoothed_error > self.tolerance:
            self.increase_steps()
        elif self.smoothed_error < self.tolerance / 25:
            # Without this, a temporary increase would slow all later iterations.
            self._set_steps(self.steps - 1 - self.steps // 6)

    def increase_steps(self) -> None:
        self._set_steps(self.steps + 1 + self.steps // 6)

    def multiply_steps(self, factor: float) -> bool:
        """Multiplies `steps` by `factor`, rounding up. Returns whether `steps` changed."""
        return self._set_steps(math.ceil(factor * self.steps))

    def _set_steps(self, steps: int) -> bool:
        previous_steps = self.steps
        self.steps = min(max(steps, self.min_steps), self.max_steps)
        # Earlier errors do not apply to the new count. Restart between the two thresholds.
        self.smoothed_error = self.tolerance / 4
        return self.steps != previous_steps
