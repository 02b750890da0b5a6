"""Wall-clock timing of calls, on the CPU or a GPU."""

import functools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypedDict

import numpy as np
import torch
from torch import Tensor

Call = Callable[[], object]


class Job(NamedTuple):
    """A call to time, and the number of rows that it processes."""

    call: Call
    row_count: int = 1


class Timing(TypedDict):
    """Quartiles of a job's seconds per row."""

    lower_quartile: float
    median: float
    upper_quartile: float
    run_count: int
    row_count: int


def _synchronize_device() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def time_call(call: Call) -> float:
    """Returns the seconds of one `call`, including the GPU work that it queues."""
    _synchronize_device()
    start = time.perf_counter()
    call()
    _synchronize_device()
    return time.perf_counter() - start


def time_jobs[Key](
    jobs: Mapping[Key, Job], min_seconds: float, round_count: int = 3
) -> dict[Key, Timing]:
    """Runs each job for at least `min_seconds`, and at least once in each round.

    The jobs are interleaved, so that a change in the machine's load affects all of them.
    """
    samples: dict[Key, list[float]] = {key: [] for key in jobs}
    for _ in range(round_count):
        for key, job in jobs.items():
            deadline = time.perf_counter() + min_seconds / round_count
            samples[key].append(time_call(job.call))
            while time.perf_counter() < deadline:
                samples[key].append(time_call(job.call))
    return {key: summarize_samples(samples[key], job.row_count) for key, job in jobs.items()}


def summarize_samples(samples: list[float], row_count: int) -> Timing:
    """Summarizes `samples`, the seconds of calls that each process `row_count` rows."""
    lower, median, upper = (np.percentile(samples, [25, 50, 75]) / row_count).tolist()
    return Timing(
        lower_quartile=lower,
        median=median,
        upper_quartile=upper,
        run_count=len(samples),
        row_count=row_count,
    )


def select_fastest_batch(
    make_call: Callable[[int], Call], batch_sizes: Sequence[int], max_seconds: float = math.inf
) -> Job:
    """Returns the warmed-up job `make_call(batch_size)` that has the least time per row.

    The search through the ascending `batch_sizes` ends when a call exceeds `max_seconds`.
    """
    seconds_per_row: dict[Job, float] = {}
    for batch_size in batch_sizes:
        job = Job(make_call(batch_size), batch_size)
        job.call()
        if len(batch_sizes) == 1:
            return job
        seconds_per_row[job] = time_jobs({job: job}, 0.05, round_count=1)[job]["median"]
        if seconds_per_row[job] * batch_size > max_seconds:
            break
    return min(seconds_per_row, key=seconds_per_row.__getitem__)


def select_fastest_prefix(
    function: Callable[[Tensor], object], x: Tensor, max_seconds: float
) -> Job:
    """Runs `select_fastest_batch` for `function` on the first 8 to 2048 rows of `x`."""
    batch_sizes = sorted({min(size, len(x)) for size in (8, 32, 128, 512, 2048)})
    return select_fastest_batch(
        lambda size: functools.partial(function, x[:size]), batch_sizes, max_seconds
    )
