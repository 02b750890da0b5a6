"""The fitted map between two consecutive sets."""

from typing import NamedTuple

import torch
from torch import Tensor

from otflow_ext._transport.coordinates import AffineCoordinates
from otflow_ext._transport.dual_potential import DualPotential
from otflow_ext._transport.report import TransportReport


class Segment(NamedTuple):
    source: AffineCoordinates
    target: AffineCoordinates
    potential: DualPotential | None  # None for the linear map
    is_reversed: bool  # whether `potential` is on the target, so that the map is its inverse
    report: TransportReport

    def map_rows(self, rows: Tensor, is_backward: bool) -> Tensor:
        """Maps the float64 matrix `rows` from the source to the target, or back."""
        start, end = (self.target, self.source) if is_backward else (self.source, self.target)
        p = start.encode(rows)
        if self.potential is not None:
            p = p + self.potential.compute_offset(p.float(), is_backward != self.is_reversed)
        return end.decode(p)

    def move_to(self, device: torch.device) -> "Segment":
        source, target = (
            AffineCoordinates(*(tensor.to(device) for tensor in coordinates))
            for coordinates in (self.source, self.target)
        )
        if (potential := self.potential) is not None:
            weights = [weight.to(device) for weight in potential.weights]
            potential = potential._replace(weights=weights, scales=potential.scales.to(device))
        return self._replace(source=source, target=target, potential=potential)
