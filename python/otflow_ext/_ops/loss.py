"""The operator for the training loss, whose value and gradient come from one kernel call.

The loss is linear in each row's results, so their cotangents are known before the solve, up to one
factor. The adjoint kernel then returns the results too, and forms each P_i once instead of twice.
"""

from typing import Any, ClassVar

import torch
from torch import Tensor

from otflow_ext._ops import reference
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.fixed_step import fixed_step_operator
from otflow_ext._ops.kernel_call import call_adjoint_kernel
from otflow_ext._ops.registration import Operator
from otflow_ext._ops.types import (
    AdjointResult,
    FixedStepOptions,
    Gradients,
    Inputs,
    Loss,
    LossOptions,
    Shape,
    Solution,
    TapeLevel,
)

_NO_COTANGENT: Any = None
_SOLVER_FIELDS = (
    "factored",
    "steps",
    "t0",
    "t1",
    "trace",
    "nodes",
    "add_base_log_prob",
    "tolerance",
    "masked",
)


def combine_costs(result: Any, likelihood_weight: Any, hjb_weight: Any) -> Tensor:
    """Return each row's loss, for `result` with `transport`, `hjb`, and log-densities `logdet`."""
    return result.transport - likelihood_weight * result.logdet + hjb_weight * result.hjb


def get_solver_options(options: LossOptions) -> FixedStepOptions:
    """Return the options of the solve whose results `combine_costs` turns into the loss."""
    shared = {field: getattr(options, field) for field in _SOLVER_FIELDS}
    return FixedStepOptions(**shared, return_costs=True)


def _solve_with_gradient(inputs: Inputs, options: LossOptions) -> AdjointResult:
    """Return each row's results, and the gradient of the mean of their `combine_costs`."""
    x, row_count = inputs.x, len(inputs.x)
    cotangents = Solution(
        z=_NO_COTANGENT,
        logdet=x.new_full((row_count,), -options.likelihood_weight / row_count),
        transport=x.new_full((row_count,), 1 / row_count),
        hjb=x.new_full((row_count,), options.hjb_weight / row_count),
    )
    solver_options = get_solver_options(options)
    return call_adjoint_kernel(kernels.solve_values_and_adjoint, inputs, solver_options, cotangents)


def _make_loss(result: Any, options: LossOptions) -> Loss:
    value = combine_costs(result, options.likelihood_weight, options.hjb_weight).mean()
    return Loss(value, log_prob=result.logdet.detach())


class LossOperator(Operator[LossOptions, Loss]):
    name = "loss"
    options_type, result_type = LossOptions, Loss
    schema_fields: ClassVar = {
        "factored": "factored",
        "steps": "steps",
        "t0": "t0",
        "t1": "t1",
        "add_normal": "add_base_log_prob",
        "trace": "trace",
        "nodes": "nodes",
        "likelihood_weight": "likelihood_weight",
        "hjb_weight": "hjb_weight",
        "tolerance": "tolerance",
    }
    tape_fields = ("x_gradient", "context_gradient", "weight_gradient")

    def forward(self, inputs: Inputs, options: LossOptions, level: TapeLevel) -> Loss:
        if level == TapeLevel.NONE:
            solution = fixed_step_operator.forward(inputs, get_solver_options(options), level)
            return _make_loss(solution, options)
        result = _solve_with_gradient(inputs, options)
        return _make_loss(result, options)._replace(
            x_gradient=result.position_gradient,
            context_gradient=result.context_gradient,
            weight_gradient=torch.cat([gradient.view(-1) for gradient in result.weight_gradients]),
        )

    def backward(
        self, inputs: Inputs, options: LossOptions, tape: Loss, cotangents: Loss
    ) -> Gradients:
        factor = inputs.x.new_zeros(()) if cotangents.value is None else cotangents.value
        if tape.x_gradient is None:
            tape = self.forward(inputs, options, TapeLevel.POSITIONS)
        is_unused = factor == 0

        def scale_gradient(gradient: Tensor | None) -> Any:
            # An unused loss may have overflowed, and 0 · inf would put NaN in the weights.
            return None if gradient is None else (gradient * factor).masked_fill_(is_unused, 0)

        sizes = [weight.numel() for weight in inputs.weights]
        parts = torch.ops.aten.split_with_sizes_copy.default(
            scale_gradient(tape.weight_gradient), sizes
        )
        weights = [p.view(weight.shape) for p, weight in zip(parts, inputs.weights, strict=True)]
        return Gradients(
            scale_gradient(tape.x_gradient), scale_gradient(tape.context_gradient), None, weights
        )

    def compute_reference(self, inputs: Inputs, options: LossOptions, tape: Loss | None) -> Loss:
        return _make_loss(reference.solve(inputs, get_solver_options(options)), options)

    def get_shapes(
        self, inputs: Inputs, options: LossOptions, level: TapeLevel
    ) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"value": (), "log_prob": inputs.x.shape[:1]}
        if level != TapeLevel.NONE:
            shapes["x_gradient"] = inputs.x.shape
            shapes["weight_gradient"] = (sum(weight.numel() for weight in inputs.weights),)
            if inputs.context is not None:
                shapes["context_gradient"] = inputs.context.shape
        return shapes


loss_operator = LossOperator()


def compute_loss_and_log_prob(inputs: Inputs, options: LossOptions) -> tuple[Tensor, Tensor]:
    """Return the value of `loss_operator`, and each row's detached log-density."""
    loss = loss_operator.apply(inputs, options)
    assert loss.log_prob is not None
    return loss.value, loss.log_prob.detach()
