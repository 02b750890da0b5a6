"""The interfaces that must stay in step with other files: the stub and the operators' schemas."""

import ast
import inspect
from pathlib import Path

import pytest
import torch

import otflow_ext as of
from otflow_ext._ops.extension import kernels

INPUTS = "Tensor x, Tensor? context, Tensor? times, Tensor[] weights"
OPTIONS = (
    "bool factored, int steps, float t0, float t1, str trace, int nodes, bool add_normal, "
    "bool costs, bool record, bool traces, float tolerance, float likelihood_weight, "
    "float hjb_weight"
)


@pytest.mark.parametrize("name", ["solve", "solve_controlled", "derivatives", "loss"])
@pytest.mark.parametrize("variant", ["", "_masked"])
@pytest.mark.parametrize(
    ("suffix", "arguments"),
    [("", "int keep"), ("_backward", "Tensor?[] tape, Tensor?[] cotangents")],
)
def test_operator_schema_is_the_released_one(name, variant, suffix, arguments):
    name += variant
    schema = getattr(torch.ops.otflow_ext, name + suffix).default._schema
    assert (
        str(schema) == f"otflow_ext::{name}{suffix}({INPUTS}, {arguments}, {OPTIONS}) -> Tensor[]"
    )


def test_stub_declares_every_name_with_its_parameter_count():
    declared = {}
    for node in ast.parse(Path(of.__file__).with_name("_kernels.pyi").read_text()).body:
        if isinstance(node, ast.FunctionDef):
            declared[node.name] = len(node.args.posonlyargs)
        elif isinstance(node, ast.ClassDef):
            declared[node.name] = None
        elif isinstance(node, ast.AnnAssign):
            declared[node.target.id] = None
    # pybind11 writes each signature into the docstring, as `name(arg0: type, ...)`.
    actual = {
        name: value.__doc__.count(": ") if inspect.isbuiltin(value) else None
        for name, value in vars(kernels).items()
        if not name.startswith("_")
    }
    assert declared == actual
