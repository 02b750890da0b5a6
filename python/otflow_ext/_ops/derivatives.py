"""The operators for the potential's value, gradient and exact Laplacian at given points."""

from typing import ClassVar

import torch
from torch import Tensor

from otflow_ext._ops import reference
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.kernel_call import call_adjoint_kernel, call_kernel
from otflow_ext._ops.memory_policy import get_max_cache_bytes
from otflow_ext._ops.registration import Operator
from otflow_ext._ops.types import (
    AdjointResult,
    DerivativeOptions,
    Derivatives,
    Gradients,
    Inputs,
    PotentialValue,
    Shape,
    TapeLevel,
)
from otflow_ext._utils.errors import InputValueError


def concatenate_points(inputs: Inputs) -> Tensor:
    """Return (x, t), of shape (rows, d + 1)."""
    if inputs.times is None:
        raise InputValueError("times must have shape (rows,) for derivatives; got None")
    return torch.cat([inputs.x.detach(), inputs.times.detach()[:, None]], 1)


def _split_gradients(result: AdjointResult) -> Gradients:
    """Split the gradient of (x, t) in `result`."""
    x_gradient, time_gradient = (
        part.clone(memory_format=torch.contiguous_format)
        for part in (result.position_gradient[:, :-1], result.position_gradient[:, -1])
    )
    return Gradients(x_gradient, result.context_gradient, time_gradient, result.weight_gradients)


class DerivativeOperator(Operator[DerivativeOptions, Derivatives]):
    name = "derivatives"
    options_type, result_type = DerivativeOptions, Derivatives
    schema_fields: ClassVar = {"factored": "factored", "tolerance": "tolerance"}
    tape_fields = ("activation_cache",)

    def forward(self, inputs: Inputs, options: DerivativeOptions, level: TapeLevel) -> Derivatives:
        cache_bytes = get_max_cache_bytes(level)
        points = concatenate_points(inputs)
        return Derivatives(
            **call_kernel(kernels.compute_derivatives, inputs, options, points, cache_bytes)
        )

    def backward(
        self, inputs: Inputs, options: DerivativeOptions, tape: Derivatives, cotangents: Derivatives
    ) -> Gradients:
        points = concatenate_points(inputs)
        result = call_adjoint_kernel(
            kernels.compute_derivatives_adjoint, inputs, options, points, tape, cotangents
        )
        return _split_gradients(result)

    def compute_reference(
        self, inputs: Inputs, options: DerivativeOptions, tape: Derivatives | None
    ) -> Derivatives:
        return reference.compute_derivatives(inputs, options)

    def get_shapes(
        self, inputs: Inputs, options: DerivativeOptions, level: TapeLevel
    ) -> dict[str, Shape]:
        row_count, features = inputs.x.shape
        return {"gradient": (row_count, features + 1), "laplacian": (row_count,)}


class ValueOperator(Operator[DerivativeOptions, PotentialValue]):
    """Takes no context: without a trace, further inputs can be passed as columns of x."""

    name = "value"
    options_type, result_type = DerivativeOptions, PotentialValue
    schema_fields: ClassVar = DerivativeOperator.schema_fields
    tape_fields = ()

    def forward(
        self, inputs: Inputs, options: DerivativeOptions, level: TapeLevel
    ) -> PotentialValue:
        points = concatenate_points(inputs)
        return PotentialValue(**call_kernel(kernels.compute_value, inputs, options, points))

    def backward(
        self,
        inputs: Inputs,
        options: DerivativeOptions,
        tape: PotentialValue,
        cotangents: PotentialValue,
    ) -> Gradients:
        points = concatenate_points(inputs)
        return _split_gradients(
            call_adjoint_kernel(kernels.compute_value_adjoint, inputs, options, points, cotangents)
        )

    def compute_reference(
        self, inputs: Inputs, options: DerivativeOptions, tape: PotentialValue | None
    ) -> PotentialValue:
        return reference.compute_value(inputs, options)

    def get_shapes(
        self, inputs: Inputs, options: DerivativeOptions, level: TapeLevel
    ) -> dict[str, Shape]:
        row_count, features = inputs.x.shape
        return {"value": (row_count,), "gradient": (row_count, features + 1)}


derivative_operator, value_operator = DerivativeOperator(), ValueOperator()
