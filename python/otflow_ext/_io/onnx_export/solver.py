"""The flow's solver as ONNX nodes.

One RK4 step and one trace are exported from the reference and repeated by `Scan`, so the number of
nodes does not grow with the step count. Error control repeats those scans in a `Loop`, with twice
the steps each time, on the rows that have not yet converged.
"""

import functools
import math
from typing import Any

import numpy as np
import torch
from onnx import GraphProto, numpy_helper
from torch import Tensor

from otflow_ext._io.onnx_export.graph import GraphBuilder, TensorSpec, TensorSpecs
from otflow_ext._models.flow import OTFlow
from otflow_ext._ops import reference
from otflow_ext._ops.quadrature import get_gauss_rule
from otflow_ext._ops.types import FixedStepOptions, Inputs

SCALAR, VECTOR = TensorSpec(()), TensorSpec(("batch",))
_NATS_PER_DISTANCE = 10  # End points must meet `tolerance` divided by this.
_MAX_SAMPLING_TOLERANCE = 0.01
# Limits on the last two changes between solves, as multiples of the allowed error. RK4's order
# would justify 15 and 240, but Gauss rules can agree while they miss a narrow peak of the trace.
_MAX_RATIO, _MAX_PREVIOUS_RATIO = 0.5, 2.0


class Solver:
    """Maps points to log-densities or, with `is_sampling`, noise to points.

    `steps` is the fixed or the initial step count. In each method, `start` and `context` name the
    inputs, and `result` the output.
    """

    def __init__(self, flow: OTFlow, steps: int, is_sampling: bool) -> None:
        self.flow, self.potential = flow, flow.potential.float()
        self.steps, self.is_sampling = steps, is_sampling
        self.point_spec = TensorSpec(("batch", flow.potential.features))
        self.result_spec = self.point_spec if is_sampling else VECTOR
        self.state_width = flow.potential.features + 2  # See `_check_convergence`.

    def add_fixed_solve(
        self, graph: GraphBuilder, start: str, context: TensorSpecs, result: str
    ) -> None:
        graph.add_constant("steps", self.steps, np.float32)

        def append_row(name: str, spec: TensorSpec) -> str:
            """onnxruntime's `Scan` divides by zero on an empty batch, which ends the process."""
            row = graph.add_constant(f"{name}_row", np.zeros((1, int(spec.shape[1]))), np.float32)
            return graph.add_node("Concat", [name, row], f"padded_{name}", axis=0)

        start = append_row(start, self.point_spec)
        context = {append_row(name, spec): spec for name, spec in context.items()}
        self._add_path(graph, start, context, "padded_result" if self.is_sampling else "end")
        if not self.is_sampling:
            graph.add_constant("rule", np.transpose(get_gauss_rule(self.steps)), np.float32)
            self._add_log_density(graph, context, "padded_result")
        limits = graph.add_constant("first_row", [0]), graph.add_constant("last_row", [-1])
        graph.add_node("Slice", ["padded_result", *limits], result)

    def add_adaptive_solve(
        self, graph: GraphBuilder, start: str, context: TensorSpecs, result: str
    ) -> None:
        step_counts = [self.steps // 4, self.steps // 2, self.steps]
        while step_counts[-1] < self.flow.max_steps:
            step_counts.append(2 * step_counts[-1])
        graph.add_constant("step_counts", step_counts, np.float32)
        if not self.is_sampling:
            rules = np.concatenate([np.transpose(get_gauss_rule(steps)) for steps in step_counts])
            graph.add_constant("rules", rules, np.float32)
            graph.add_constant("rule_starts", np.cumsum([0, *step_counts[:-1]])[:, None])
            graph.add_constant("rule_ends", np.cumsum(step_counts)[:, None])

        zero, one = graph.add_constant("zero", 0), graph.add_constant("one", 1)
        graph.add_constant("axis_1", [1])
        batch_shape = graph.add_node("Shape", [start], "batch_shape", end=1)
        row_count = graph.add_node("Squeeze", [batch_shape], "row_count")

        def fill_with_nan(name: str, row_shape: tuple[int | str, ...]) -> str:
            sizes = [batch_shape, graph.add_constant(f"{name}_row_shape", row_shape)]
            shape = graph.add_node("Concat", sizes, f"{name}_shape", axis=0)
            value = numpy_helper.from_array(np.full(1, np.nan, np.float32))
            return graph.add_node("ConstantOfShape", [shape], name, value=value)

        inputs = [
            graph.add_constant("level_count", len(step_counts)),
            graph.add_node("Greater", [row_count, zero], "has_rows"),
            fill_with_nan("initial_results", self.result_spec.shape[1:]),
            graph.add_node("Range", [zero, row_count, one], "all_rows"),
            fill_with_nan("initial_state", (self.state_width,)),
        ]
        body = self._make_loop_body(GraphBuilder(graph.module), start, context)
        graph.add_node("Loop", inputs, result, "unconverged_rows", "final_state", body=body)

    def _get_mask(self, context: Tensor | None) -> Tensor | None:
        return reference.get_mask(context, self.potential.features, self.potential.masked)

    def _make_loop_body(self, graph: GraphBuilder, start: str, context: TensorSpecs) -> GraphProto:
        """Return the loop body, which solves the `pending` rows at one step count."""
        graph.add_node("Gather", ["step_counts", "level"], "steps")
        graph.add_node("Gather", [start, "pending"], "pending_start")
        pending_context = {
            graph.add_node("Gather", [name, "pending"], "pending_context"): spec
            for name, spec in context.items()
        }
        self._add_path(graph, "pending_start", pending_context, "end")
        solution = {"end": self.point_spec}
        if not self.is_sampling:
            first = graph.add_node("Gather", ["rule_starts", "level"], "rule_start")
            last = graph.add_node("Gather", ["rule_ends", "level"], "rule_end")
            graph.add_node("Slice", ["rules", first, last], "rule")
            self._add_log_density(graph, pending_context, "log_density")
            solution["log_density"] = VECTOR

        def check_convergence(steps: Tensor, state: Tensor, *tensors: Tensor) -> Any:
            outputs, inputs = tensors[: len(solution)], tensors[len(solution) :]
            end = reference.apply_mask(outputs[0], self._get_mask(inputs[-1]))
            state, has_converged = _check_convergence(
                self.flow.tolerance, steps, state, end, *outputs[1:]
            )
            is_pending = ~has_converged & torch.cat(inputs, 1).isfinite().all(1)
            return reference.mask_with_nan(has_converged, outputs[-1]), state, is_pending

        arguments = {"steps": SCALAR, "state": TensorSpec(("batch", self.state_width)), **solution}
        arguments |= {"pending_start": self.point_spec, **pending_context}
        graph.add_function(check_convergence, arguments, "values", "new_state", "is_pending")
        indices = graph.add_node("Unsqueeze", ["pending", "axis_1"], "indices")
        graph.add_node("ScatterND", ["results", indices, "values"], "next_results")
        graph.add_node("Compress", ["pending", "is_pending"], "next_pending", axis=0)
        graph.add_node("Compress", ["new_state", "is_pending"], "next_state", axis=0)
        pending_count = graph.add_node("Size", ["next_pending"], "pending_count")
        graph.add_node("Greater", [pending_count, "zero"], "next_has_pending")

        def make_loop_variables(prefix: str) -> TensorSpecs:
            row_count = f"{prefix}pending_count"
            return {
                f"{prefix}has_pending": TensorSpec((), torch.bool),
                f"{prefix}results": self.result_spec,
                f"{prefix}pending": TensorSpec((row_count,), torch.int64),
                f"{prefix}state": TensorSpec((row_count, self.state_width)),
            }

        inputs = {"level": TensorSpec((), torch.int64), **make_loop_variables("")}
        return graph.make_graph("level", inputs, make_loop_variables("next_"))

    def _add_path(self, graph: GraphBuilder, start: str, context: TensorSpecs, end: str) -> None:
        """Add the RK4 scan from `start` to `end`, which reads the graph value `steps`.

        For scoring it also outputs `knots` and `tangents`, and takes one extra step, whose first
        stage is the last tangent.
        """
        t0, t1 = (1.0, 0.0) if self.is_sampling else (0.0, 1.0)

        def take_step(z: Tensor, index: Tensor, steps: Tensor, context: Any = None) -> Any:
            inputs = Inputs(z, context, None, self.potential.get_weights())
            dt: Any = (t1 - t0) / steps
            t = (t0 + index * dt).expand(z.shape[0])
            options = FixedStepOptions(self.potential.factored, masked=self.potential.masked)
            next_z, stages = reference.take_rk4_step(inputs, options, t, dt)
            gradient = stages[0].gradient
            return next_z if self.is_sampling else (next_z, z.clone(), -dt * gradient[:, :-1])

        body = graph.export_function(
            "step", take_step, {"z": self.point_spec, "index": SCALAR}, {"steps": SCALAR, **context}
        )
        first = graph.add_constant("first_index", 0, np.float32)
        stride = graph.add_constant("index_stride", 1, np.float32)
        limit = "steps" if self.is_sampling else graph.add_node("Add", ["steps", stride], "limit")
        inputs = [start, graph.add_node("Range", [first, limit, stride], "step_indices")]
        add_scan = functools.partial(graph.add_node, "Scan", inputs, body=body, num_scan_inputs=1)
        if self.is_sampling:
            add_scan(end)
        else:
            add_scan("extra_step", "knots", "tangents", scan_output_axes=[1, 1])
            graph.add_node("Gather", ["knots", graph.add_constant("last_index", -1)], end, axis=1)

    def _add_log_density(self, graph: GraphBuilder, context: TensorSpecs, result: str) -> None:
        """Add the scan over the (fraction, weight) rows of `rule`, on the path's outputs."""

        def add_trace(
            total: Tensor, node: Tensor, knots: Tensor, tangents: Tensor, context: Any = None
        ) -> Tensor:
            t, weight = node[0].expand(total.shape[0]), node[1]
            position = reference.interpolate_hermite(knots, tangents, t)
            s = reference.concatenate_inputs(position, t, context)
            _, laplacian = reference.compute_gradient_and_laplacian(
                self.potential.get_weights(),
                self.potential.factored,
                s,
                knots.shape[2],
                True,
                self.potential.masked,
            )
            assert laplacian is not None
            return total - weight * laplacian

        path_spec = TensorSpec(("batch", "knot_count", self.potential.features))
        body = graph.export_function(
            "trace",
            add_trace,
            {"total": VECTOR, "node": TensorSpec((2,))},
            {"knots": path_spec, "tangents": path_spec, **context},
        )

        def compute_base_log_prob(end: Tensor, context: Any = None) -> Tensor:
            return reference.compute_normal_log_prob(end, self._get_mask(context))

        mask_input = context if self.potential.masked else {}
        graph.add_function(compute_base_log_prob, {"end": self.point_spec, **mask_input}, "normal")
        graph.add_node("Scan", ["normal", "rule"], result, body=body, num_scan_inputs=1)


def _check_convergence(
    tolerance: float, steps: Tensor, state: Tensor, end: Tensor, log_density: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return the next `state`, and a mask of the rows that have converged.

    A row of `state` is the previous end point, log-determinant and error ratio, or NaN at first.
    Held coordinates are 0 in `end`, so they add only a constant to the base log-density.
    The ratio is the change from the previous solve over the allowed error.
    """
    previous_end, previous_logdet, previous_ratio = state[:, :-2], state[:, -2], state[:, -1]
    # Where rounding alone exceeds the tolerance, the allowed error is that of rounding.
    rounding = torch.finfo(torch.float32).eps * steps.sqrt()
    squared_norm = end.square().sum(1)
    if log_density is None:
        tolerance = min(tolerance, _MAX_SAMPLING_TOLERANCE)
    allowed_distance = (rounding * squared_norm.sqrt()).clamp(min=tolerance / _NATS_PER_DISTANCE)
    ratio = (end - previous_end).square().sum(1).sqrt() / allowed_distance
    logdet = previous_logdet
    if log_density is not None:
        log_normal = reference.compute_normal_log_prob(end)
        logdet = log_density - log_normal
        # The two terms count separately, so that their errors cannot cancel.
        change = (logdet - previous_logdet).abs()
        change = change + (log_normal - reference.compute_normal_log_prob(previous_end)).abs()
        density_ratio = change / (rounding * (logdet.abs() + squared_norm)).clamp(min=tolerance)
        # Runtimes differ on whether Max propagates NaN, so NaN becomes infinity first.
        ratios = torch.stack([ratio, density_ratio], 1)
        ratio = torch.where(ratios < math.inf, ratios, math.inf).amax(1)
    has_converged = (ratio <= _MAX_RATIO) & (previous_ratio <= _MAX_PREVIOUS_RATIO)
    has_converged = has_converged & (squared_norm < math.inf)
    return torch.cat([end, logdet[:, None], ratio[:, None]], 1), has_converged
