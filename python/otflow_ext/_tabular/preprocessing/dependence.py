"""Finds the columns that are constant, or linear in earlier columns and the context."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from otflow_ext._tabular.chunks import compute_triangular_factor
from otflow_ext._tabular.preprocessing.quantization import compute_central_range
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._utils.arrays import Matrix

_MAX_RELATIVE_RESIDUAL = 1e-6  # of a dependent column's deviation, beyond its rounding error
_FLOAT32_EPSILON = float(np.finfo(np.float32).eps)


def find_dependent_columns(
    x: Matrix,
    context: Matrix,
    is_float32: NDArray[np.bool_],
    indices: list[int],
    context_indices: list[int],
) -> ColumnSelection:
    """Returns a selection without bounds or grids. `is_float32` is for each of (context, x).

    Formulas use only the columns `indices`, in that order, and `context_indices`.
    """
    column_count, context_count = x.shape[1], context.shape[1]
    inputs = [*context_indices, *(context_count + index for index in indices)]
    if inputs == [*range(context_count + column_count)]:
        return _find_formulas(x, context, is_float32)
    selection = ColumnSelection(column_count, context_count)
    selection.slopes[context_count:].fill_diagonal_(1)
    is_selected = torch.ones(column_count, dtype=torch.bool)
    if indices:
        part = _find_formulas(x[:, indices], context[:, context_indices], is_float32[inputs])
        columns = torch.tensor(indices)
        selection.slopes[torch.tensor(inputs)[:, None], columns] = part.slopes
        selection.offsets[columns], selection.tolerances[columns] = part.offsets, part.tolerances
        is_selected[columns] = torch.isin(torch.arange(len(indices)), part.selected_indices)
    selection.selected_indices = is_selected.nonzero()[:, 0]
    return selection


def _find_formulas(x: Matrix, context: Matrix, is_float32: NDArray[np.bool_]) -> ColumnSelection:
    inputs, context_count = np.concatenate([context, x], 1), context.shape[1]
    medians, scales = np.transpose(
        [(_compute_lower_median(c), compute_central_range(c)) for c in map(np.sort, inputs.T)]
    )

    def standardize_and_weight(rows: Tensor) -> Tensor:
        """Prepends an intercept, and scales each row by 1 / max(10, its largest z-score), so that
        one outlier cannot make columns appear dependent. Exact relations are unaffected."""
        scores = (rows - torch.from_numpy(medians)) / torch.from_numpy(scales)
        weights = 1 / scores.abs().amax(1, keepdim=True).clamp(min=10)
        return torch.cat([weights, scores * weights], 1)

    factor = compute_triangular_factor(standardize_and_weight, torch.from_numpy(inputs)).numpy()
    factor = factor / abs(factor[0, 0])
    uncentered_norms = np.linalg.norm(factor[:, 1:] + factor[:, :1] * (medians / scales), axis=0)
    rounding_errors = np.where(is_float32, _FLOAT32_EPSILON, 1e-15) * uncentered_norms
    rounding_errors = np.pad(rounding_errors.clip(max=1e-3), (1, 0))
    is_independent, coefficients = _orthogonalize_columns(factor, rounding_errors)

    # Drop the intercept and the context, and undo the standardization.
    is_independent, x_scales = is_independent[1 + context_count :], scales[context_count:]
    slopes = coefficients[1:, 1 + context_count :] * x_scales / scales[:, None]
    # With integer slopes, copies and sums are restored exactly.
    is_integer = np.abs(slopes - slopes.round()) * scales[:, None] < 1e-6 * x_scales
    slopes = np.where(is_integer, slopes.round(), slopes)

    offsets, errors, is_dependent = np.zeros(x.shape[1]), np.zeros(x.shape[1]), ~is_independent
    if is_dependent.any():
        residuals = x[:, is_dependent] - inputs @ slopes[:, is_dependent]
        offsets[is_dependent] = [_compute_lower_median(column) for column in residuals.T]
        magnitudes = np.abs(inputs) @ np.abs(slopes[:, is_dependent])
        magnitudes = magnitudes + np.abs(offsets[is_dependent]) + 1e-300
        errors[is_dependent] = (np.abs(residuals - offsets[is_dependent]) / magnitudes).max(0)

    selection = ColumnSelection(x.shape[1], context_count)
    selection.selected_indices = torch.from_numpy(np.flatnonzero(is_independent))
    identity = np.eye(len(slopes), x.shape[1], -context_count)
    selection.slopes = torch.from_numpy(np.where(is_independent, identity, slopes)).contiguous()
    selection.offsets = torch.from_numpy(offsets)
    selection.tolerances = torch.from_numpy(10 * errors + 4 * _FLOAT32_EPSILON)
    return selection


def _orthogonalize_columns(
    factor: Matrix, rounding_errors: Matrix
) -> tuple[NDArray[np.bool_], Matrix]:
    """Runs Gram-Schmidt on the columns of the upper triangular `factor`, from left to right.

    Returns whether each column is independent of the earlier ones, allowing for `rounding_errors`,
    and a matrix whose columns give each dependent column in terms of the independent ones.
    """
    size = len(factor)
    is_independent, coefficients = np.zeros(size, bool), np.zeros((size, size))
    # Row i of `basis` is the combination `basis_coefficients[i]` of the columns of `factor`.
    basis, basis_coefficients = np.zeros((size, size)), np.zeros((size, size))
    for index in range(size):
        prefix = slice(index + 1)  # All these matrices are triangular.
        column = factor[prefix, index].copy()
        projections = basis[prefix, prefix] @ column
        residual = column - projections @ basis[prefix, prefix]
        combination = projections @ basis_coefficients[prefix, prefix]
        residual_norm = np.linalg.norm(residual)
        tolerance = _MAX_RELATIVE_RESIDUAL * np.linalg.norm(column[1:]) + rounding_errors[index]
        if residual_norm > tolerance + abs(combination) @ rounding_errors[prefix]:
            is_independent[index] = True
            basis[index, prefix] = residual / residual_norm
            basis_coefficients[index, prefix] = -combination / residual_norm
            basis_coefficients[index, index] = 1 / residual_norm
        else:
            coefficients[prefix, index] = combination
    return is_independent, coefficients


def _compute_lower_median(column: Matrix) -> float:
    """Unlike an interpolated median, the result is one of the values of `column`."""
    return float(np.quantile(column, 0.5, method="lower"))
