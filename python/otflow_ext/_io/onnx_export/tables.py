"""The encoder and the decoder of a `FittedFlow`, as ONNX nodes around the solver."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from otflow_ext._io.onnx_export.graph import GraphBuilder, TensorSpec, TensorSpecs
from otflow_ext._io.onnx_export.importance import add_importance_sampling, prepare_context
from otflow_ext._io.onnx_export.solver import VECTOR
from otflow_ext._models.encoder import add_encoder_logdet
from otflow_ext._ops.reference import mask_with_nan, zero_nonfinite_rows
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.mixed_flow import MixedFlow

type AddSolve = Callable[[GraphBuilder, str, TensorSpecs, str], None]  # a method of `Solver`


def add_table_scoring(
    graph: GraphBuilder, flow: FittedFlow, add_solve: AddSolve, inputs: TensorSpecs
) -> None:
    """Add the map from `inputs`, which are `x` and any `context`, to `log_prob`."""
    encode, latent_context = flow.encoder.freeze_encode(), _get_latent_context(flow)

    def encode_rows(x: Tensor, context: Tensor | None = None) -> tuple[Any, ...]:
        encoded = encode(x, prepare_context(flow.encoder, x, context))
        results = encoded.x, encoded.logdet.float()
        return (*results, encoded.context) if latent_context else results

    graph.add_function(encode_rows, inputs, "y", "encoder_logdet", *latent_context)
    add_solve(graph, "y", latent_context, "latent_log_prob")
    terms = {"latent_log_prob": VECTOR, "encoder_logdet": VECTOR}
    exact_result = "log_prob" if flow.numeric_only else "exact_log_prob"
    graph.add_function(add_encoder_logdet, terms, exact_result)
    if not flow.numeric_only:
        scorer = graph.make_graph("exact", inputs, {exact_result: VECTOR})
        add_importance_sampling(graph, flow, scorer, inputs, "log_prob")


def add_table_sampling(
    graph: GraphBuilder, flow: FittedFlow, add_solve: AddSolve, inputs: TensorSpecs
) -> None:
    """Add the map from `inputs`, which are `noise` and any `context`, to `x`."""
    if isinstance(flow, MixedFlow):
        _add_mixed_sampling(graph, flow, add_solve, inputs)
        return
    encoder, latent_context = flow.encoder, _get_latent_context(flow)
    decode, context = encoder.freeze_decode(), _get_context(inputs)

    def encode_context(context: Tensor) -> Any:
        return encoder.compute_latent_context(encoder.fill_context(context), torch.float32)

    def decode_rows(y: Tensor, context: Tensor | None = None) -> Tensor:
        return _decode_finite_rows(decode, y, prepare_context(encoder, y, context))

    if context:
        graph.add_function(encode_context, context, *latent_context)
    add_solve(graph, "noise", latent_context, "y")
    graph.add_function(decode_rows, {"y": inputs["noise"], **context}, "x")


def _add_mixed_sampling(
    graph: GraphBuilder, flow: MixedFlow, add_solve: AddSolve, inputs: TensorSpecs
) -> None:
    """Draw the codes first, and then solve for the coordinates that they leave free."""
    encoder, features = flow.encoder, flow.potential.features
    with torch.no_grad():
        coefficients = encoder.learned_transform.compute_coefficients()
        coefficients.get_inverse_matrix()  # Cache it now, because ONNX cannot invert a matrix.

    def draw_state(noise: Tensor, context: Tensor | None = None) -> tuple[Tensor, ...]:
        is_finite, noise = zero_nonfinite_rows(noise)
        context = prepare_context(encoder, noise, context)
        state = encoder.generate_state(noise[:, features:], context, coefficients)
        start = mask_with_nan(is_finite, noise[:, :features] * state.is_free)
        return start, state.latent_context.float(), state.codes

    def decode_rows(y: Tensor, codes: Tensor, context: Tensor | None = None) -> Tensor:
        def decode(y: Tensor, context: Tensor) -> Tensor:
            context_features = encoder.compute_context_features(context)
            state = encoder.compute_state(codes, context_features, coefficients)
            x, _ = encoder.decode_state(y, context, state, coefficients)
            return encoder.finish_samples(x, context)

        return _decode_finite_rows(decode, y, prepare_context(encoder, y, context))

    latent_context = _get_latent_context(flow)
    graph.add_function(draw_state, inputs, "start", *latent_context, "codes")
    add_solve(graph, "start", latent_context, "y")
    arguments = {
        "y": TensorSpec(("batch", features)),
        "codes": TensorSpec(("batch", len(flow.description.fields)), torch.float64),
    }
    graph.add_function(decode_rows, {**arguments, **_get_context(inputs)}, "x")


def _get_context(inputs: TensorSpecs) -> TensorSpecs:
    return {name: spec for name, spec in inputs.items() if name == "context"}


def _get_latent_context(flow: FittedFlow) -> TensorSpecs:
    column_count = flow.potential.context
    return {"latent_context": TensorSpec(("batch", column_count))} if column_count else {}


def _decode_finite_rows(
    decode: Callable[[Tensor, Tensor], Tensor], y: Tensor, context: Tensor
) -> Tensor:
    # The splines look up their segments by value, which is undefined for NaN.
    is_finite, y = zero_nonfinite_rows(y)
    return mask_with_nan(is_finite, decode(y, context))
