"""Validated sampling and evaluation of the distributions that define a problem."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution, Independent, constraints

from otflow_ext._models.distributions import FlowDistribution
from otflow_ext._tabular.mixed_flow import MixedFlow
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.validation import FLOAT_TYPES
from otflow_ext.mfg._deferred_checks import are_checks_deferred


def to_vector_distribution(label: str, density: Any) -> Distribution:
    """Return `density` with event shape (d,). A batch of d scalars gives independent ones."""
    type_name = type(density).__name__
    if getattr(type(density), "log_prob", None) in (None, Distribution.log_prob):
        raise InputTypeError(
            f"{label} must be a torch Distribution with log_prob; {type_name} has none"
        )
    if not isinstance(density, Distribution):
        raise InputTypeError(f"{label} must be a torch.distributions.Distribution; got {type_name}")
    batch, event = tuple(density.batch_shape), tuple(density.event_shape)
    if len(batch + event) > 1 or (batch + event) == (0,):
        raise InputValueError(
            f"{label} must be one distribution over vectors; "
            f"got batch_shape={batch} and event_shape={event}"
        )
    if not constraints.is_dependent(support := _get_support(density)) and support.is_discrete:
        raise InputValueError(f"{label} must be continuous; {type_name} is discrete")
    if isinstance(density, FlowDistribution) and isinstance(density.flow, MixedFlow):
        raise InputValueError(
            f"{label} must be continuous, but the flow models categories, point masses or blanks; "
            "fit it with numeric_only=True"
        )
    return density if event else Independent(density if batch else density.expand([1]), 1)


def _get_support(density: Distribution) -> Any:
    try:
        return density.support or constraints.real_vector
    except NotImplementedError:
        return constraints.real_vector


def has_bounded_support(density: Distribution) -> bool:
    """Return whether `density` declares a support other than all of Rᵈ."""
    support = _get_support(density)
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    return support is not constraints.real and not constraints.is_dependent(support)


@torch.no_grad()
def sample_density(label: str, density: Distribution, row_count: int) -> Tensor:
    """Return `row_count` finite samples of `density`. Errors refer to it as `label`."""
    # A fitted flow's `sample` rounds quantized columns, which its `log_prob` does not describe.
    sample = density.rsample if isinstance(density, FlowDistribution) else density.sample
    try:
        x = sample((row_count,))
    except NotImplementedError:
        raise InputTypeError(f"{label} must implement sample") from None
    if x.shape != (shape := (row_count, *density.event_shape)) or x.dtype not in FLOAT_TYPES:
        raise InputValueError(
            f"{label} must sample float32 or float64 of shape {shape}; "
            f"got {x.dtype} of shape {tuple(x.shape)}"
        )
    if not x.sum().isfinite():
        raise InputValueError(f"{label} returned NaN or infinite samples")
    return x


def compute_log_density(density: Distribution, x: Tensor) -> Tensor:
    """Return `density.log_prob(x)`, with −∞ outside the support and NaN for rows with NaN."""
    if not x.numel():
        return x.new_zeros(x.shape[:-1])
    support = _get_support(density)
    is_unbounded = getattr(support, "base_constraint", None) is constraints.real
    is_deferred = are_checks_deferred()  # Then `simulate_agents` passes only finite rows.
    if is_unbounded and (is_deferred or x.detach().sum().isfinite()):
        return density.log_prob(x).to(x.dtype)
    is_inside = x.isfinite().all(-1)
    if not constraints.is_dependent(support):
        is_inside &= support.check(x).reshape(*is_inside.shape, -1).all(-1)
    if is_deferred:
        # Replace the rows outside the support with one inside it, if there is one.
        substitute = x.detach().index_select(0, is_inside.int().argmax(0, keepdim=True))
        log_density = density.log_prob(torch.where(is_inside[:, None], x, substitute))
        return torch.where(is_inside, log_density.to(x.dtype), -math.inf)
    if is_inside.all():
        return density.log_prob(x).to(x.dtype)
    values = torch.where(x.isnan().any(-1), math.nan, -math.inf).to(x.dtype)
    return values.masked_scatter(is_inside, compute_log_density(density, x[is_inside]))
