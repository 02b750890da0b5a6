"""A flow as `torch.distributions` types. Both follow the flow's weights as they change."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, Transform, biject_to, constraints, transform_to

if TYPE_CHECKING:
    from otflow_ext._models.flow import OTFlow


def make_box_constraint(low: Tensor, high: Tensor) -> constraints.Constraint:
    """Return `low` ≤ x ≤ `high` as a constraint that `biject_to` accepts. Limits can be ±∞."""
    if low.isinf().all() and high.isinf().all():
        return constraints.real_vector
    if low.isfinite().all() and high.isfinite().all():
        return constraints.independent(constraints.interval(low, high), 1)
    columns = list(map(_make_interval, low.tolist(), high.tolist()))
    return constraints.independent(constraints.cat(columns, dim=-1), 1)


def _make_interval(low: float, high: float) -> constraints.Constraint:
    if high == math.inf:
        return constraints.real if low == -math.inf else constraints.greater_than_eq(low)
    return _LessThanOrEqual(high) if low == -math.inf else constraints.interval(low, high)


class _LessThanOrEqual(constraints.less_than):
    """torch has only the strict form, and a sample can equal its bound."""

    def check(self, value: Tensor) -> Tensor:
        return value <= self.upper_bound


for _registry in (biject_to, transform_to):
    _registry.register(
        _LessThanOrEqual,
        lambda constraint: biject_to(constraints.less_than(constraint.upper_bound)),
    )


def _convert_context(flow: "OTFlow", context: Tensor | None) -> tuple[Tensor | None, torch.Size]:
    """Validate `context` before its first use, and return it with its batch shape."""
    if (encoder := flow._get_encoder()) is not None:
        context = encoder.convert_context(context)
    else:
        flow.potential.prepare_inputs(flow.potential.A.new_zeros(flow.features), context)
    return context, torch.Size() if context is None else context.shape[:-1]


class FlowDistribution(Distribution):
    """The distribution of `flow` given `context`, by default with the context's batch shape."""

    arg_constraints: ClassVar[dict[str, constraints.Constraint]] = {}
    has_rsample = True

    def __init__(
        self,
        flow: "OTFlow",
        context: Tensor | None,
        steps: int | None,
        batch_shape: torch.Size | None = None,
    ) -> None:
        if batch_shape is None:
            context, batch_shape = _convert_context(flow, context)
        self.flow, self.context, self.steps = flow, context, steps
        # The flow checks shapes itself, and a NaN row must give NaN rather than fail its batch.
        super().__init__(batch_shape, torch.Size([flow.features]), validate_args=False)

    @constraints.dependent_property(is_discrete=False, event_dim=1)
    def support(self) -> constraints.Constraint:
        encoder = self.flow._get_encoder()
        return constraints.real_vector if encoder is None else encoder.make_support()

    def expand(self, batch_shape: Sequence[int], _instance: Any = None) -> "FlowDistribution":
        batch_shape = torch.empty(self.batch_shape, device="meta").expand(batch_shape).shape
        context = None if self.context is None else self.context.expand(*batch_shape, -1)
        return FlowDistribution(self.flow, context, self.steps, batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        log_prob = self.flow.log_prob(value, self.context, self.steps)
        return log_prob.expand(torch.broadcast_shapes(log_prob.shape, self.batch_shape))

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.sample(self._extend_shape(sample_shape), self.context, self.steps)

    def rsample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        return self.flow.rsample(self._extend_shape(sample_shape), self.context, self.steps)

    def rsample_and_log_prob(self, sample_shape: Sequence[int] = ()) -> tuple[Tensor, Tensor]:
        shape = self._extend_shape(sample_shape)
        return self.flow.rsample_and_log_prob(shape, self.context, self.steps)

    def _extend_shape(self, sample_shape: Sequence[int]) -> Sequence[int]:
        """Append the batch shape, unless the flow appends it as the batch shape of the context."""
        return (*sample_shape, *self.batch_shape) if self.context is None else sample_shape


class FlowTransform(Transform):
    """Maps noise to data, and `.inv` data to noise. Noise can have fewer columns than data."""

    domain = constraints.real_vector
    codomain = constraints.real_vector
    bijective = True

    def __init__(
        self, flow: "OTFlow", context: Tensor | None, steps: int | None, cache_size: int = 0
    ) -> None:
        super().__init__(cache_size)
        self.flow, self.steps = flow, steps
        self.context, self._batch_shape = _convert_context(flow, context)

    def with_cache(self, cache_size: int = 1) -> "FlowTransform":
        if cache_size == self._cache_size:
            return self
        return FlowTransform(self.flow, self.context, self.steps, cache_size)

    def _call(self, x: Tensor) -> Tensor:
        return self.flow.generate(x, self.context, self.steps)

    def _inverse(self, y: Tensor) -> Tensor:
        # The same solve as in `log_abs_det_jacobian`, so that together they give `log_prob`.
        z, _ = self.flow(y, self.context, self.steps)
        return z

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        _, logdet = self.flow(y, self.context, self.steps)
        return -logdet

    def forward_shape(self, shape: Sequence[int]) -> torch.Size:
        return self._map_shape(shape, self.flow.noise_features, self.flow.features)

    def inverse_shape(self, shape: Sequence[int]) -> torch.Size:
        return self._map_shape(shape, self.flow.features, self.flow.noise_features)

    def _map_shape(self, shape: Sequence[int], input_width: int, output_width: int) -> torch.Size:
        input_shape = torch.broadcast_shapes(shape, (*self._batch_shape, input_width))
        return torch.Size([*input_shape[:-1], output_width])
