"""The elapsed time of a training run, which all processes must agree on."""

from collections.abc import Callable

from otflow_ext._training.distributed import DistributedContext

_MIN_TIMED_ITERATIONS = 15  # before the mean time of an iteration is used


class TrainingClock:
    """Reads `get_seconds`, or with `distributed` the value that it has on rank 0."""

    def __init__(
        self, get_seconds: Callable[[], float], distributed: DistributedContext | None
    ) -> None:
        self._get_seconds, self._distributed = get_seconds, distributed
        self._start_iteration: int | None = None
        # The first and the last (iteration, seconds) after the one-time set-up of an iteration.
        self._readings: list[tuple[int, float]] = []

    def measure_seconds(self, iteration: int) -> float:
        """Returns the elapsed time after `iteration`. With `distributed` it waits for the GPU."""
        seconds = self._get_seconds()
        if self._distributed is not None:
            seconds = self._distributed.broadcast_elapsed_time(seconds)
        if self._start_iteration is None:
            self._start_iteration = iteration
        elif iteration > self._start_iteration:
            self._readings[1:] = [(iteration, seconds)]
        return seconds

    def estimate_seconds(self, iteration: int) -> float:
        """Like `measure_seconds`, but extrapolates from earlier readings to avoid a broadcast."""
        if self._distributed is not None and len(self._readings) == 2:
            (first_iteration, first_seconds), (last_iteration, last_seconds) = self._readings
            if (timed_count := last_iteration - first_iteration) >= _MIN_TIMED_ITERATIONS:
                mean_seconds = (last_seconds - first_seconds) / timed_count
                return last_seconds + (iteration - last_iteration) * mean_seconds
        return self.measure_seconds(iteration)
