"""Limits on what a forward pass saves for its backward pass, which recomputes the rest."""

from torch import Tensor

from otflow_ext._ops.tableau import SCHEDULE_POSITION_OFFSET
from otflow_ext._ops.types import FixedStepOptions, Inputs, TapeLevel

MAX_POSITION_BYTES = 256 << 20
SAVED_PANEL_COUNT = 8
# csrc/bindings/cost_model.h lowers this for narrow networks, and may skip the cache.
MAX_CACHE_BYTES = 256 << 20


def should_save_positions(inputs: Inputs, options: FixedStepOptions, level: TapeLevel) -> bool:
    """Return whether `level` asks for a solve's positions, and they fit `MAX_POSITION_BYTES`."""
    if not level:
        return False
    row_count, features = inputs.x.shape
    point_count = row_count * (4 * options.steps + 1 + options.nodes)
    return bool(point_count * (features + 1) * inputs.x.element_size() <= MAX_POSITION_BYTES)


def get_max_schedule_rows(x: Tensor, panel_capacity: int) -> int:
    """Return how many rows like those of `x` have a schedule within `MAX_POSITION_BYTES`."""
    row_bytes = panel_capacity * (SCHEDULE_POSITION_OFFSET + x.shape[1]) * x.element_size()
    return max(1, MAX_POSITION_BYTES // row_bytes)


def get_panel_capacity(inputs: Inputs, level: TapeLevel) -> int:
    """Return how many panels of each row a solve with error control saves at `level`."""
    if level and inputs.x.shape[0] <= get_max_schedule_rows(inputs.x, SAVED_PANEL_COUNT):
        return SAVED_PANEL_COUNT
    return 0


def get_max_cache_bytes(level: TapeLevel) -> int:
    """Return the size limit of the activation cache at `level`."""
    return MAX_CACHE_BYTES if level == TapeLevel.ACTIVATIONS else 0
