"""The compiled extension, built from csrc/bindings.

Each function checks the shape, dtype and device of every tensor that it reads, copies those that
are not contiguous, and allocates its results. A returned dict has the fields of the named type.
"""

from typing import Any, final

from torch import Tensor

from otflow_ext._ops.types import (
    AdaptiveSolution,
    AdaptiveStepOptions,
    DerivativeOptions,
    Derivatives,
    FixedStepOptions,
    Inputs,
    KernelConfig,
    PotentialValue,
    Shape,
    Solution,
)

HAS_OPENMP: bool
CUDA_ARCHITECTURES: str

@final
class Target:
    """One build of the kernels: a CPU instruction set, CUDA, or the CUDA emulator."""

def get_targets() -> dict[str, Target | None]:
    """Return each build by name, or None for one whose instructions this processor lacks."""

def solve(
    config: KernelConfig,
    inputs: Inputs,
    options: FixedStepOptions,
    save_positions: bool,
    max_cache_bytes: int,
    /,
) -> dict[str, Any]:
    """Return a `Solution` with its tape. `max_cache_bytes=0` disables the activation cache."""

def solve_adjoint(
    config: KernelConfig,
    inputs: Inputs,
    options: FixedStepOptions,
    tape: Solution | None,
    cotangents: Solution,
    /,
) -> dict[str, Any]:
    """Return an `AdjointResult`. Whatever `tape` lacks is recomputed."""

def solve_values_and_adjoint(
    config: KernelConfig, inputs: Inputs, options: FixedStepOptions, cotangents: Solution, /
) -> dict[str, Any]:
    """Return an `AdjointResult` that includes `logdet`, `transport` and `hjb`."""

def compute_derivatives(
    config: KernelConfig,
    inputs: Inputs,
    options: DerivativeOptions,
    points: Tensor,
    max_cache_bytes: int,
    /,
) -> dict[str, Any]:
    """Return the `Derivatives` at `points`, whose rows are (x, t)."""

def compute_derivatives_adjoint(
    config: KernelConfig,
    inputs: Inputs,
    options: DerivativeOptions,
    points: Tensor,
    tape: Derivatives,
    cotangents: Derivatives,
    /,
) -> dict[str, Any]:
    """Return the `AdjointResult` of `compute_derivatives`."""

def compute_value(
    config: KernelConfig, inputs: Inputs, options: DerivativeOptions, points: Tensor, /
) -> dict[str, Any]:
    """Return the `PotentialValue` at `points`, whose rows are (x, t). There is no context."""

def compute_value_adjoint(
    config: KernelConfig,
    inputs: Inputs,
    options: DerivativeOptions,
    points: Tensor,
    cotangents: PotentialValue,
    /,
) -> dict[str, Any]:
    """Return the `AdjointResult` of `compute_value`."""

def solve_proximal(
    config: KernelConfig,
    inputs: Inputs,
    options: DerivativeOptions,
    points: Tensor,
    scales: Tensor,
    tolerance: float,
    max_iterations: int,
    /,
) -> dict[str, Any]:
    """Return the `ProximalPoints` of `points`, whose rows are (y, t). There is no context."""

def solve_adaptive(
    config: KernelConfig,
    inputs: Inputs,
    options: AdaptiveStepOptions,
    panel_capacity: int,
    /,
) -> dict[str, Any]:
    """Return an `AdaptiveSolution`, whose schedule has each row's first `panel_capacity` panels."""

def solve_adaptive_adjoint(
    config: KernelConfig,
    inputs: Inputs,
    options: AdaptiveStepOptions,
    tape: AdaptiveSolution,
    cotangents: AdaptiveSolution,
    /,
) -> dict[str, Any]:
    """Return the `AdjointResult` of the rows whose panels are all in the schedule of `tape`."""

def check_inputs(inputs: Inputs, factored: bool, /) -> None:
    """Raise the `InputError` that a kernel would raise for `inputs`, if any."""

def get_row_shapes(
    features: int, options: FixedStepOptions, save_positions: bool, /
) -> dict[str, Shape]:
    """Return the shape of one row of each result of `solve`, without the activation cache."""

# The transforms of a table. Rows are float64 matrices on the CPU; see csrc/transforms/stages.h.

@final
class TensorSnapshot:
    """A copy of floating-point CPU tensors of at most two dimensions."""

    def __init__(self, tensors: list[Tensor], /) -> None: ...
    def matches(self, tensors: list[Tensor], /) -> bool:
        """Return whether `tensors` have the shapes, dtypes and bit patterns of the copy."""

@final
class Splines:
    """A copy of a `MonotoneSplines` at the weights `raw_log_slopes`."""

    def __init__(self, splines: Any, raw_log_slopes: Tensor, /) -> None: ...

@final
class Columns:
    """A copy of a `ColumnSelection` and of the `Standardizer`s of its columns and context."""

    def __init__(self, selection: Any, standardizer: Any, context_standardizer: Any, /) -> None: ...

def encode_columns(
    columns: Columns,
    splines: Splines,
    x: Tensor,
    context: Tensor,
    is_selected: bool,
    thread_count: int,
    /,
) -> tuple[Tensor, Tensor, Tensor]:
    """Return `features`, the log-determinants, and `log_indicator`.

    `log_indicator` is 0 for a valid row, −∞ for one outside the support, and NaN for a non-finite
    one. With `is_selected`, `x` has only the selected columns, and every row counts as valid.
    """

def encode_columns_adjoint(
    columns: Columns,
    splines: Splines,
    x: Tensor,
    context: Tensor,
    is_selected: bool,
    log_indicator: Tensor,
    feature_cotangent: Tensor,
    logdet_cotangent: Tensor,
    return_row_gradients: bool,
    thread_count: int,
    /,
) -> tuple[Tensor | None, Tensor | None, Tensor]:
    """Return the gradients of `x`, of `context` and of the splines' weights."""

def encode_radius(
    spline: Splines,
    whitened: Tensor,
    logdet: Tensor,
    logdet_offset: float,
    log_indicator: Tensor,
    thread_count: int,
    /,
) -> tuple[Tensor, Tensor]:
    """Return the encoded rows, and their log-determinants plus `logdet` and `logdet_offset`."""

def encode_radius_adjoint(
    spline: Splines,
    whitened: Tensor,
    log_indicator: Tensor,
    y_cotangent: Tensor,
    logdet_cotangent: Tensor,
    thread_count: int,
    /,
) -> tuple[Tensor, float, Tensor]:
    """Return the gradients of `whitened`, of `logdet_offset` and of the spline's weights."""

def decode_radius(
    spline: Splines, y: Tensor, logdet_offset: float, thread_count: int, /
) -> tuple[Tensor, Tensor]:
    """Return the whitened rows, and their log-determinants plus `logdet_offset`."""

def decode_columns(
    columns: Columns,
    splines: Splines,
    marginals: Tensor,
    context: Tensor,
    logdet: Tensor,
    thread_count: int,
    /,
) -> tuple[Tensor, Tensor]:
    """Return the rows in the table's units, and their log-determinants plus `logdet`."""

def standardize_context(columns: Columns, context: Tensor, thread_count: int, /) -> Tensor:
    """Return `context` in the potential's coordinates."""

def round_to_grids(columns: Columns, x: Tensor, context: Tensor, thread_count: int, /) -> Tensor:
    """Return what `ColumnSelection.round_to_grids` does."""
