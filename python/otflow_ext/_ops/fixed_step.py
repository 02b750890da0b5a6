"""The operator that integrates the flow with equal RK4 steps."""

from typing import ClassVar

from otflow_ext._ops import reference
from otflow_ext._ops.extension import kernels
from otflow_ext._ops.kernel_call import call_adjoint_kernel, call_kernel
from otflow_ext._ops.memory_policy import get_max_cache_bytes, should_save_positions
from otflow_ext._ops.registration import Operator
from otflow_ext._ops.types import FixedStepOptions, Gradients, Inputs, Shape, Solution, TapeLevel


class FixedStepOperator(Operator[FixedStepOptions, Solution]):
    name = "solve"
    options_type, result_type = FixedStepOptions, Solution
    schema_fields: ClassVar = {
        "factored": "factored",
        "steps": "steps",
        "t0": "t0",
        "t1": "t1",
        "trace": "trace",
        "nodes": "nodes",
        "add_normal": "add_base_log_prob",
        "costs": "return_costs",
        "record": "return_stages",
        "traces": "return_laplacians",
        "tolerance": "tolerance",
    }
    tape_fields = ("positions", "node_points", "activation_cache")

    def forward(self, inputs: Inputs, options: FixedStepOptions, level: TapeLevel) -> Solution:
        save_positions = should_save_positions(inputs, options, level)
        cache_bytes = get_max_cache_bytes(level) if save_positions else 0
        return Solution(**call_kernel(kernels.solve, inputs, options, save_positions, cache_bytes))

    def backward(
        self, inputs: Inputs, options: FixedStepOptions, tape: Solution | None, cotangents: Solution
    ) -> Gradients:
        result = call_adjoint_kernel(kernels.solve_adjoint, inputs, options, tape, cotangents)
        return Gradients(
            result.position_gradient, result.context_gradient, None, result.weight_gradients
        )

    def compute_reference(
        self, inputs: Inputs, options: FixedStepOptions, tape: Solution | None
    ) -> Solution:
        return reference.solve(inputs, options)

    def get_shapes(
        self, inputs: Inputs, options: FixedStepOptions, level: TapeLevel
    ) -> dict[str, Shape]:
        row_count, features = inputs.x.shape
        save_positions = should_save_positions(inputs, options, level)
        row_shapes = kernels.get_row_shapes(int(features), options, save_positions)
        return {field: (row_count, *shape) for field, shape in row_shapes.items()}


fixed_step_operator = FixedStepOperator()
