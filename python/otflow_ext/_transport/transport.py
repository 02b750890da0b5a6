"""The result of `fit_transport`."""

import math
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor

from otflow_ext._transport.report import TransportReport
from otflow_ext._transport.segment import Segment
from otflow_ext._transport.transport_file import TransportRecord, write_transport
from otflow_ext._utils.arrays import convert_model_input
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.devices import resolve_device
from otflow_ext._utils.errors import InputValueError
from otflow_ext._utils.torch_compat import disable_autocast
from otflow_ext._utils.validation import check_number


class Transport:
    """The optimal maps between consecutive sample sets, and the straight paths along them.

    Attributes:
        times: The time of each set; (0, 1) for two sets without `times`.
        columns: The names of the columns, which are "0", "1", … if the sets had none.
        notes: Messages about the input and the fit.
    """

    def __init__(self, record: TransportRecord) -> None:
        self._segments: Sequence[Segment] = record.segments
        self.times, self.columns = tuple(record.times), list(record.columns)
        self.notes = list(record.notes)

    @property
    def reports(self) -> list[TransportReport]:
        """One report for each pair of consecutive sets."""
        return [segment.report for segment in self._segments]

    @property
    def squared_distance(self) -> float:
        """The squared Wasserstein distance, summed over `reports`. An inexact map lowers it."""
        return sum(report.squared_distance for report in self.reports)

    @property
    def standard_error(self) -> float:
        """That of `squared_distance`. Two segments share a set, so their errors are added."""
        return sum(report.standard_error for report in self.reports)

    @property
    def mismatch(self) -> float:
        """How far mapped held-out rows are from the target, with 0 for a match; the worst."""
        return max(report.mismatch for report in self.reports)

    @property
    def converged(self) -> bool:
        """Whether every segment matches its target on held-out rows."""
        return all(report.converged for report in self.reports)

    def push_forward(self, x: Any, t: float | None = None, *, start: float | None = None) -> Tensor:
        """Move points along their paths, from time `start` to time `t`.

        Args:
            x: A tensor, array or data frame of shape (..., columns). Named columns are matched.
            t: From `start` to the last of `times`, which is the default.
            start: One of `times`; by default the first.

        Returns:
            The points, differentiable in `x`, and in its dtype if it is a floating-point tensor;
            otherwise in float64. A row with a non-finite value is NaN.
        """
        start_index = self._find_set(start, 0)
        t = self._check_time(t, self.times[-1], self.times[start_index], self.times[-1])
        return self._follow_paths(x, "x", start_index, t)

    def pull_back(self, y: Any, t: float | None = None, *, start: float | None = None) -> Tensor:
        """The inverse of `push_forward`: `start` is by default the last time, and `t` the first."""
        start_index = self._find_set(start, len(self.times) - 1)
        t = self._check_time(t, self.times[0], self.times[0], self.times[start_index])
        return self._follow_paths(y, "y", start_index, t)

    def to(self, device: str | torch.device) -> Self:
        """Move the maps to `device`, in place."""
        self._segments = [segment.move_to(resolve_device(device)) for segment in self._segments]
        return self

    def save(self, path: AnyPath) -> None:
        """Write the maps and the reports to `path`, atomically. The file has no rows of data."""
        write_transport(path, TransportRecord(self._segments, self.times, self.columns, self.notes))

    def __repr__(self) -> str:
        lines = [
            f"  {start:.15g} to {end:.15g}: {report}{'' if report.converged else ', not converged'}"
            for start, end, report in zip(self.times, self.times[1:], self.reports, strict=False)
        ]
        return "\n".join([f"Transport of {len(self.columns)} columns", *lines])

    def _find_set(self, start: float | None, default: int) -> int:
        if start is not None and check_number("start", start) not in self.times:
            raise InputValueError(f"start must be one of the times {self.times}; got {start}")
        return default if start is None else self.times.index(start)

    @staticmethod
    def _check_time(t: float | None, default: float, low: float, high: float) -> float:
        if t is not None and not low <= check_number("t", t) <= high:
            raise InputValueError(f"t must be between {low:.15g} and {high:.15g}; got {t}")
        return default if t is None else float(t)

    def _follow_paths(self, data: Any, name: str, index: int, t: float) -> Tensor:
        """Maps `data` from the set at `index` to the time `t`."""
        device = self._segments[0].source.mean.device
        points = convert_model_input(data, name, len(self.columns), self.columns, device)
        rows = points.reshape(-1, len(self.columns)).double()
        # A non-finite row must not reach the gradients of the others.
        is_finite = rows.isfinite().all(1, keepdim=True)
        rows = torch.where(is_finite, rows, self._segments[0].source.mean)
        with disable_autocast(rows):
            while t != self.times[index]:
                is_backward = t < self.times[index]
                next_index = index - 1 if is_backward else index + 1
                mapped = self._segments[min(index, next_index)].map_rows(rows, is_backward)
                fraction = (t - self.times[index]) / (self.times[next_index] - self.times[index])
                if fraction < 1:
                    rows = rows.lerp(mapped, fraction)
                    break
                rows, index = mapped, next_index
        return torch.where(is_finite, rows, math.nan).to(points.dtype).reshape(points.shape)
