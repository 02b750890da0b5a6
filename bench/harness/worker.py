"""A process that times the calls of `default_calls`, with any installation of the package.

It reads one JSON request per line, and answers each with a list of seconds per row. So that a
released version can run it, this module and its imports use only the package's public API.
"""

import contextlib
import functools
import inspect
import json
import logging
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import otflow_ext as of
from bench.harness.timing import Job, select_fastest_batch, time_call

REPOSITORY_ROOT = Path(__file__).resolve().parents[2]


class Request(NamedTuple):
    call: str  # see `_prepare_measurement`
    model_path: str
    rows_path: str  # of a tensor, from `torch.save`
    count: int = 0  # the iterations of "fit", or the steps of "jax"
    numeric_only: bool = False  # passed to `fit`


def _select_fastest_divisor(function: Callable[[Any], object], rows: Any) -> Job:
    """Returns a job for `rows`, or for a part of them if that takes less time per row."""
    batch_sizes = sorted({max(1, len(rows) // divisor) for divisor in (20, 5, 1)})
    return select_fastest_batch(lambda size: functools.partial(function, rows[:size]), batch_sizes)


def _build_job(request: Request) -> Job:
    flow, x = of.load(request.model_path), torch.load(request.rows_path)
    match request.call:
        case "score":
            return Job(lambda: flow.log_prob(x), len(x))
        case "sample":
            return Job(lambda: flow.sample((len(x),)), len(x))
        case "single_row":
            rows = x.split(1)
            return Job(lambda: [flow.log_prob(row) for row in rows], len(x))
        case "backward":
            return Job(torch.enable_grad()(lambda: flow.log_prob(x).sum().backward()), len(x))
        case "spline":
            from bench.baselines.zuko_flows import SplineFlow

            standardized = ((x - x.mean(0)) / x.std(0)).float()
            return _select_fastest_divisor(SplineFlow(x.shape[1]).log_prob, standardized)
        case "jax":
            from bench.baselines.otflow_jax import compile_task

            weights = dict(flow.potential.named_parameters())
            jitted = compile_task("sample", weights, request.count)
            expected = flow.generate(x[:8], steps=request.count)
            np.testing.assert_allclose(jitted(x[:8].numpy()), expected, atol=flow.tolerance / 10)
            return _select_fastest_divisor(lambda z: np.asarray(jitted(z)), x.numpy())
    raise ValueError(f"there is no call {request.call!r}")


@torch.enable_grad()
def _time_fit_iteration(rows: np.ndarray, iterations: int, numeric_only: bool) -> float:
    """Returns the mean seconds of an iteration, without set-up and with negligible validation."""
    # Release 0.1.0 lacks this keyword, and always fits the numeric-only model.
    has_keyword = "numeric_only" in inspect.signature(of.fit).parameters
    settings = {"numeric_only": numeric_only} if has_keyword else {}
    flow = of.fit(rows, iterations=iterations, validation_rows=32, progress=False, **settings)
    _, first, *_, last = flow.history.records  # The first interval includes the set-up.
    return (last.seconds - first.seconds) / (last.iteration - first.iteration)


@functools.cache
def _prepare_measurement(request: Request) -> Callable[[], float]:
    """Returns a function that measures the seconds per row of `request` once."""
    if request.call == "fit":
        rows = torch.load(request.rows_path).numpy()
        return functools.partial(_time_fit_iteration, rows, request.count, request.numeric_only)
    job = _build_job(request)
    return lambda: time_call(job.call) / job.row_count


@torch.no_grad()
def serve_requests() -> None:
    logging.disable(logging.WARNING)  # `fit` logs warnings on normal input.
    for line in sys.stdin:
        fields, min_seconds = json.loads(line)
        measure_seconds = _prepare_measurement(Request(*fields))
        torch.manual_seed(0)  # Every installation samples from the same noise.
        deadline, samples = time.perf_counter() + min_seconds, [measure_seconds()]
        while time.perf_counter() < deadline:
            samples.append(measure_seconds())
        print(json.dumps(samples), flush=True)


class Worker(NamedTuple):
    process: subprocess.Popen[str]

    def measure_seconds(self, request: Request, min_seconds: float) -> list[float]:
        """Repeats `request` for `min_seconds`, and returns the seconds per row of each repetition.

        The process is then suspended, because idle OpenMP threads spin.
        """
        self.process.send_signal(signal.SIGCONT)
        print(json.dumps([request, min_seconds]), file=self.process.stdin, flush=True)
        if not (answer := self.process.stdout.readline()):
            raise RuntimeError(f"{self.process.args[0]} failed to time {request}")
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)
        return json.loads(answer)


@contextlib.contextmanager
def start_worker(python_path: Path) -> Iterator[Worker]:
    """Runs `serve_requests` in the interpreter `python_path` until the block ends."""
    command = [python_path.absolute(), "-m", __name__]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=REPOSITORY_ROOT, text=True, **pipes) as process:
        try:
            yield Worker(process)
        finally:
            process.send_signal(signal.SIGCONT)  # It exits when its input is closed.


if __name__ == "__main__":
    serve_requests()
