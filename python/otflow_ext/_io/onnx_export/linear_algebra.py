"""ONNX has no factorizations, so these translate those of `MaskedSpan` to loops over columns.

The number of nodes does not depend on the size of the matrices, which can be dynamic.
"""

# ONNX Script compiles literals, `range` and arithmetic on tensors, which its annotations lack.
# mypy: disable-error-code="arg-type, call-overload, operator, type-var"

from collections.abc import Callable
from typing import Any

import torch
from onnxscript import DOUBLE, INT64, script
from onnxscript import opset18 as op


@script()
def _factorize(matrix: DOUBLE) -> DOUBLE:
    """Returns the Cholesky factor, by outer products."""
    size = op.Squeeze(op.Shape(matrix, start=-1))
    indices = op.Range(0, size, 1)
    factor = op.Identity(matrix)
    remainder = op.Identity(matrix)
    for index in range(size):
        indexer = op.Unsqueeze(index, [0])
        column = op.Gather(remainder, indexer, axis=-1)
        row = op.Gather(remainder, indexer, axis=-2)
        pivot = op.Gather(column, indexer, axis=-2)
        factor = op.Where(indices == index, column / op.Sqrt(pivot), factor)
        remainder = remainder - column / pivot * row
    return op.Trilu(factor, upper=0)


@script()
def _solve_triangular(matrix: DOUBLE, right: DOUBLE, indices: INT64) -> DOUBLE:
    """Returns `matrix`⁻¹ `right`, by substituting the columns `indices` in turn."""
    size = op.Size(indices)
    row_indices = op.Unsqueeze(op.Range(0, size, 1), [1])
    solution = op.Identity(right)
    for position in range(size):
        indexer = op.Gather(indices, op.Unsqueeze(position, [0]))
        column = op.Gather(matrix, indexer, axis=-1)
        unit = op.CastLike(row_indices == indexer, matrix)
        multipliers = (column - unit) / op.Gather(column, indexer, axis=-2)
        solution = solution - multipliers * op.Gather(solution, indexer, axis=-2)
    return solution


# The exporter matches these signatures with those of the operators. `MaskedSpan` passes only the
# defaults of the flags, and reads only the first result.
def _translate_cholesky(matrix: DOUBLE, upper: bool = False, check_errors: bool = False) -> Any:
    return _factorize(matrix), op.Constant(value_int=0)


def _translate_triangular_solve(
    matrix: DOUBLE, right: DOUBLE, upper: bool, left: bool = True, unitriangular: bool = False
) -> Any:
    size = op.Squeeze(op.Shape(matrix, start=-1))
    indices: Any = op.Range(op.Sub(size, 1), -1, -1) if upper else op.Range(0, size, 1)
    return _solve_triangular(matrix, right, indices)


TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.linalg_cholesky_ex.default: _translate_cholesky,
    torch.ops.aten.linalg_solve_triangular.default: _translate_triangular_solve,
}
