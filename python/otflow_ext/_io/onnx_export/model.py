"""A flow as an ONNX model: the solver and, if the flow has one, the encoder around it."""

import copy
import json

import onnx
import torch

from otflow_ext._io.onnx_export.graph import OPSET, GraphBuilder, TensorSpec
from otflow_ext._io.onnx_export.solver import VECTOR, Solver
from otflow_ext._io.onnx_export.tables import add_table_sampling, add_table_scoring
from otflow_ext._models.flow import OTFlow
from otflow_ext._tabular.fitted_flow import FittedFlow


def build_model(flow: OTFlow, steps: int, is_adaptive: bool, is_sampling: bool) -> onnx.ModelProto:
    """Return the model that `export_onnx` writes. `steps` is the fixed or the initial count."""
    flow = copy.deepcopy(flow).cpu()
    graph, solver = GraphBuilder(flow), Solver(flow, steps, is_sampling)
    add_solve = solver.add_adaptive_solve if is_adaptive else solver.add_fixed_solve
    properties = {"steps": str(steps)} | ({"tolerance": str(flow.tolerance)} if is_adaptive else {})

    if isinstance(flow, FittedFlow):
        dtype, context_count = torch.float64, len(flow.context_columns)
        keys = ["columns", "context_columns"]
        keys += [] if flow.numeric_only else ["categories", "context_categories"]
        properties |= {key: json.dumps(getattr(flow, key)) for key in keys}
    else:
        dtype, context_count = torch.float32, flow.potential.context
    data = {"x": TensorSpec(("batch", flow.features), dtype)}
    noise = {"noise": TensorSpec(("batch", flow.noise_features))}
    start, result = (noise, data) if is_sampling else (data, {"log_prob": VECTOR})
    context = {"context": TensorSpec(("batch", context_count), dtype)} if context_count else {}
    if isinstance(flow, FittedFlow):
        add_table = add_table_sampling if is_sampling else add_table_scoring
        add_table(graph, flow, add_solve, start | context)
    else:
        add_solve(graph, next(iter(start)), context, next(iter(result)))

    model = onnx.helper.make_model_gen_version(
        graph.make_graph("otflow", start | context, result),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="otflow_ext",
    )
    onnx.helper.set_model_props(model, properties)
    onnx.checker.check_model(model)
    return model
