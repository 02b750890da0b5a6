"""The arguments and results of the operators. csrc/bindings reads and writes them by field name."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

type Shape = tuple[int, ...]

# At fixed steps, `tolerance` only selects the arithmetic on tensor cores; see
# csrc/bindings/precision.h. A call that has no flow to take it from gets split traces.
SPLIT_TRACE_TOLERANCE = 1e-3
DEFAULT_TOLERANCE = 1e-2


class Inputs(NamedTuple):
    """The tensors that every operator takes."""

    x: Tensor  # (rows, d)
    context: Tensor | None  # (rows, c)
    times: Tensor | None  # (rows,) for derivatives; (rows, nodes) fractions for random nodes
    weights: Sequence[Tensor]  # in the order of weight_layout.py


class Gradients(NamedTuple):
    """The gradient of each field of `Inputs`."""

    x: Tensor | None
    context: Tensor | None
    times: Tensor | None
    weights: Sequence[Tensor | None]


class TapeLevel(enum.IntEnum):
    """What a forward pass saves for its backward pass, which recomputes the rest.

    The values are stored in exported programs.
    """

    NONE = 0
    POSITIONS = 1
    ACTIVATIONS = 2  # and the positions


class DerivativeOptions(NamedTuple):
    factored: bool  # whether the quadratic weight is A, with Q = AᵀA, or Q itself
    tolerance: float = SPLIT_TRACE_TOLERANCE
    masked: bool = False  # whether the last d columns of the context are a mask


class FixedStepOptions(NamedTuple):
    factored: bool
    steps: int = 1
    t0: float = 0.0
    t1: float = 1.0
    trace: str = "none"  # or "rk4", "gauss", "random"
    nodes: int = 0
    add_base_log_prob: bool = False  # add log N(z; 0, I) to logdet, which makes it the log-density
    return_costs: bool = False  # transport and hjb
    return_stages: bool = False  # positions and gradients
    return_laplacians: bool = False  # differentiable only with trace="rk4"
    return_z: bool = True  # if false, `z` may be None
    tolerance: float = SPLIT_TRACE_TOLERANCE
    masked: bool = False


class AdaptiveStepOptions(NamedTuple):
    factored: bool
    max_steps: int
    tolerance: float
    t0: float
    t1: float
    trace: str  # "gauss" or "none"
    add_base_log_prob: bool
    masked: bool = False


class LossOptions(NamedTuple):
    factored: bool
    steps: int
    trace: str
    nodes: int
    likelihood_weight: float
    hjb_weight: float
    t0: float = 0.0
    t1: float = 1.0
    add_base_log_prob: bool = True
    tolerance: float = DEFAULT_TOLERANCE
    masked: bool = False


# The order of the fields of each result is that of the operator's outputs in exported programs.


class Derivatives(NamedTuple):
    gradient: Tensor  # (rows, d + 1)
    laplacian: Tensor  # (rows,)
    activation_cache: Tensor | None = None


class PotentialValue(NamedTuple):
    value: Tensor  # (rows,): Φ without its constant term
    gradient: Tensor  # (rows, d + 1)


class Solution(NamedTuple):
    z: Tensor  # (rows, d)
    logdet: Tensor | None = None  # (rows,)
    transport: Tensor | None = None  # (rows,)
    hjb: Tensor | None = None  # (rows,)
    positions: Tensor | None = None  # (rows, 4 steps + 1, d): every stage, then the end
    gradients: Tensor | None = None  # (rows, 4 steps, d + 1)
    laplacians: Tensor | None = None  # (rows, 4 steps) or (rows, nodes)
    node_points: Tensor | None = None  # (rows, nodes, d + 1)
    activation_cache: Tensor | None = None


class AdaptiveSolution(NamedTuple):
    z: Tensor  # (rows, d)
    logdet: Tensor | None = None  # (rows,)
    steps: Tensor | None = None  # (rows,): each row's step count; see csrc/api.h
    schedule: Tensor | None = None  # (rows, panels, entry size): the decisions, for the adjoint


class Loss(NamedTuple):
    value: Tensor  # ()
    x_gradient: Tensor | None = None
    context_gradient: Tensor | None = None
    weight_gradient: Tensor | None = None  # of all weights, flattened and concatenated
    log_prob: Tensor | None = None  # (rows,); not differentiable


class KernelConfig(NamedTuple):
    """Where a kernel runs, and the torch functions that the binding calls after its checks."""

    target: Any  # a `Target` of the extension
    thread_count: int
    device_index: int
    stream: int
    get_rule_tensor: Callable[[int, bool, torch.dtype], Tensor]  # nodes, is_gauss
    compute_qr: Callable[[Tensor, int], Any]  # the input layer, features


class AdjointResult(NamedTuple):
    """The results of an adjoint kernel."""

    position_gradient: Tensor  # of x for a solve; of (x, t) for derivatives
    weight_gradients: list[Tensor]
    context_gradient: Tensor | None = None
    qr_basis: Tensor | None = None
    qr_factor_gradient: Tensor | None = None
    # Only from `solve_values_and_adjoint`:
    logdet: Tensor | None = None
    transport: Tensor | None = None
    hjb: Tensor | None = None
