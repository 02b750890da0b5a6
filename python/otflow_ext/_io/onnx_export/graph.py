"""Composes an ONNX graph from exported torch functions and single nodes."""

import contextlib
import copy
import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
import torch
from torch import Tensor, nn

from otflow_ext._io.onnx_export.linear_algebra import TRANSLATIONS
from otflow_ext._tabular.transforms.masked_whitening import export_linalg_operators

OPSET = 18


class TensorSpec(NamedTuple):
    """The type of a graph value. A string in `shape` names a dynamic dimension."""

    shape: tuple[int | str, ...]
    dtype: torch.dtype = torch.float32

    def make_example(self) -> Tensor:
        # The exporter would treat a size of 0 or 1 as a constant.
        sizes = [3 if isinstance(size, str) else size for size in self.shape]
        return torch.zeros(sizes, dtype=self.dtype, device="cpu")

    def make_value_info(self, name: str) -> onnx.ValueInfoProto:
        element_type = onnx.helper.np_dtype_to_tensor_dtype(self.make_example().numpy().dtype)
        return onnx.helper.make_tensor_value_info(name, element_type, self.shape)


type TensorSpecs = Mapping[str, TensorSpec]


@contextlib.contextmanager
def _silence_exporter() -> Iterator[None]:
    """Suppress the exporter's warnings about its internals and a missing torchvision."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            yield
    finally:
        logger.setLevel(level)


def _rename_values(graph: onnx.GraphProto, rename: Callable[[str], str]) -> None:
    """Apply `rename` to the names of all nodes and values, in nested graphs too."""
    for item in (*graph.input, *graph.output, *graph.initializer, *graph.value_info, *graph.node):
        item.name = item.name and rename(item.name)
        del item.metadata_props[:]  # The exporter records the source file of every operation.
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [name and rename(name) for name in names]  # "" is an omitted argument.
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _rename_values(attribute.g, rename)


class _FunctionModule(nn.Module):
    def __init__(self, function: Callable[..., Any], owner: nn.Module) -> None:
        super().__init__()
        self.function, self.owner = function, owner

    def forward(self, arguments: list[Tensor]) -> Any:
        return self.function(*arguments)


class GraphBuilder:
    """Collects the nodes of a graph. `module` holds every weight that exported functions read."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []

    def add_constant(self, name: str, value: Any, dtype: Any = np.int64) -> str:
        self.constants.append(onnx.numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def add_node(
        self, operator: str, inputs: Sequence[str], *outputs: str, **attributes: Any
    ) -> str:
        """Add one `operator` node, and return the name of its first output."""
        self.nodes.append(onnx.helper.make_node(operator, inputs, outputs, **attributes))
        return outputs[0]

    def add_function(
        self, function: Callable[..., Any], inputs: TensorSpecs, *outputs: str
    ) -> None:
        """Add the nodes of `function`, from the values named by `inputs` to `outputs`."""
        self._inline_graph(self.export_function(outputs[0], function, {}, inputs), outputs)

    def add_copy(self, graph: onnx.GraphProto, inputs: Sequence[str], *outputs: str) -> None:
        """Add a copy of the self-contained `graph`, from the values `inputs` to `outputs`."""
        graph = copy.deepcopy(graph)
        sources = dict(zip((value.name for value in graph.input), inputs, strict=True))
        _rename_values(graph, lambda name: sources.get(name, f"{outputs[0]}/{name}"))
        self._inline_graph(graph, outputs)

    def _inline_graph(self, graph: onnx.GraphProto, outputs: Sequence[str]) -> None:
        self.nodes += graph.node
        self.constants += graph.initializer
        for value, name in zip(graph.output, outputs, strict=True):
            self.add_node("Identity", [value.name], name)

    @_silence_exporter()
    @export_linalg_operators()
    def export_function(
        self, prefix: str, function: Callable[..., Any], inputs: TensorSpecs, captures: TensorSpecs
    ) -> onnx.GraphProto:
        """Return `function(*inputs, *captures)` as a subgraph whose names start with `prefix`.

        It reads `captures` by name from the enclosing graphs.
        """
        specs = {**inputs, **captures}
        dynamic_shapes = [
            {i: torch.export.Dim.DYNAMIC for i, size in enumerate(spec.shape) if type(size) is str}
            for spec in specs.values()
        ]
        program = torch.onnx.export(
            _FunctionModule(function, self.module).eval(),
            ([spec.make_example() for spec in specs.values()],),
            input_names=list(specs),
            dynamic_shapes=(dynamic_shapes,),
            opset_version=OPSET,
            custom_translation_table=TRANSLATIONS,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        graph = program.model_proto.graph
        _rename_values(graph, lambda name: name if name in captures else f"{prefix}/{name}")
        del graph.input[len(inputs) :], graph.metadata_props[:]
        return graph

    def make_graph(self, name: str, inputs: TensorSpecs, outputs: TensorSpecs) -> onnx.GraphProto:
        input_infos, output_infos = (
            [spec.make_value_info(key) for key, spec in specs.items()]
            for specs in (inputs, outputs)
        )
        return onnx.helper.make_graph(self.nodes, name, input_infos, output_infos, self.constants)
