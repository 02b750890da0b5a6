"""The importance sampling of `_tabular.missing`, as an ONNX `Loop` over chunks of rows.

The loop takes only the rows that have no exact density, so a batch without any skips it.
"""

import numpy as np
import torch
from onnx import GraphProto
from torch import Tensor

from otflow_ext._io.onnx_export.graph import GraphBuilder, TensorSpec, TensorSpecs
from otflow_ext._io.onnx_export.solver import VECTOR
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.missing import importance, proposal
from otflow_ext._tabular.transforms.encoder import TableEncoder


def prepare_context(encoder: TableEncoder, rows: Tensor, context: Tensor | None) -> Tensor:
    """Return the graph's `context` of `rows` as the encoder takes it; None has no columns."""
    return rows[:, :0].double() if context is None else encoder.fill_context(context)


def add_importance_sampling(
    graph: GraphBuilder, flow: FittedFlow, scorer: GraphProto, inputs: TensorSpecs, result: str
) -> None:
    """Add `result`: the output of `scorer`, with estimates where blanks made it NaN.

    `scorer` maps `inputs` to exact log-densities. `graph` already has its nodes.
    """
    exact_log_prob = scorer.output[0].name

    def find_rows(log_prob: Tensor, x: Tensor, context: Tensor | None = None) -> Tensor:
        context = prepare_context(flow.encoder, x, context)
        return log_prob.isnan() & importance.needs_candidates(flow.encoder, x, context)

    graph.add_function(find_rows, {exact_log_prob: VECTOR, **inputs}, "is_incomplete")
    graph.add_node("NonZero", ["is_incomplete"], "incomplete_rows")  # of the shape (1, rows)
    graph.add_node("Size", ["incomplete_rows"], "incomplete_count")
    chunk_size = importance.get_chunk_size(flow.encoder, proposal.get_candidate_count(flow.encoder))
    graph.add_constant("chunk_size", chunk_size)
    padding = graph.add_constant("chunk_padding", chunk_size - 1)
    graph.add_node("Add", ["incomplete_count", padding], "padded_count")
    graph.add_node("Div", ["padded_count", "chunk_size"], "chunk_count")
    condition = graph.add_constant("true", True, np.bool_)
    body = _make_loop_body(GraphBuilder(graph.module), flow, scorer, inputs)
    graph.add_node("Loop", ["chunk_count", condition, exact_log_prob], result, body=body)


def _make_loop_body(
    graph: GraphBuilder, flow: FittedFlow, scorer: GraphProto, inputs: TensorSpecs
) -> GraphProto:
    """Return the loop body, which replaces the `scores` of one chunk of `incomplete_rows`."""
    encoder, count = flow.encoder, proposal.get_candidate_count(flow.encoder)
    points = proposal.create_points(encoder, count)
    with torch.no_grad():
        coefficients = encoder.learned_transform.compute_coefficients()

    def propose_rows(x: Tensor, context: Tensor | None = None) -> tuple[Tensor, ...]:
        x, _ = proposal.blank_unseen_values(encoder, x)
        candidates = proposal.propose_candidates(
            encoder, coefficients, x, prepare_context(encoder, x, context), points, False
        )
        rows = [candidates.x]
        if context is not None:
            rows.append(context[:, None].expand(-1, count, -1))
        return candidates.log_density, *(tensor.flatten(0, 1) for tensor in rows)

    def estimate_log_prob(x: Tensor, log_prob: Tensor, log_density: Tensor) -> Tensor:
        log_weights = importance.compute_log_weights(log_prob.double(), log_density)
        return importance.average_weights(encoder, x, log_weights, flow.unseen_log_prob).float()

    graph.add_node("Mul", ["chunk", "chunk_size"], "chunk_start")
    offsets = graph.add_constant("chunk_offsets", [0, 1])
    graph.add_node("Mul", [offsets, "chunk_size"], "chunk_extent")
    graph.add_node("Add", ["chunk_start", "chunk_extent"], "chunk_limits")
    graph.add_node("Split", ["chunk_limits"], "chunk_first", "chunk_last", num_outputs=2)
    axes = graph.add_constant("chunk_axes", [1])
    graph.add_node("Slice", ["incomplete_rows", "chunk_first", "chunk_last", axes], "chunk_slice")
    graph.add_node("Transpose", ["chunk_slice"], "chunk_indices")
    chunk = {
        graph.add_node("GatherND", [name, "chunk_indices"], f"chunk_{name}"): spec
        for name, spec in inputs.items()
    }
    candidates = [f"candidate_{name}" for name in inputs]
    graph.add_function(propose_rows, chunk, "proposal_log_density", *candidates)
    graph.add_copy(scorer, candidates, "candidate_scores")
    shape = graph.add_constant("candidate_shape", [-1, count])
    graph.add_node("Reshape", ["candidate_scores", shape], "candidate_log_prob")
    arguments = {
        "chunk_x": inputs["x"],
        "candidate_log_prob": TensorSpec(("batch", count)),
        "proposal_log_density": TensorSpec(("batch", count), torch.float64),
    }
    graph.add_function(estimate_log_prob, arguments, "estimates")
    graph.add_node("ScatterND", ["scores", "chunk_indices", "estimates"], "next_scores")
    graph.add_node("Identity", ["has_chunk"], "next_has_chunk")

    def make_loop_variables(prefix: str) -> TensorSpecs:
        return {f"{prefix}has_chunk": TensorSpec((), torch.bool), f"{prefix}scores": VECTOR}

    variables = {"chunk": TensorSpec((), torch.int64), **make_loop_variables("")}
    return graph.make_graph("chunk", variables, make_loop_variables("next_"))
