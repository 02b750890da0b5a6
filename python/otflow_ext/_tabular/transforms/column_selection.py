"""Drops dependent columns before the flow, and restores, clamps and rounds columns after it."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from otflow_ext._serialization.schema import saved_as
from otflow_ext._tabular.preprocessing.quantization import Quantization
from otflow_ext._tabular.transforms.base import Float64Module, clamp_columns


class ColumnSelection(Float64Module):
    """Selects the columns that the flow models.

    Each column equals (context, x) @ `slopes` + `offsets`; for a selected one, that is itself.
    """

    selected_indices: Tensor = saved_as("kept")
    slopes: Tensor
    offsets: Tensor
    tolerances: Tensor = saved_as("slack")  # the relative rounding error allowed in each formula
    bounds: Tensor = saved_as("limits")  # low and high, as declared
    grids: Tensor  # the step's numerator (0 for no grid) and denominator, origin, minimum, maximum
    sample_limits: Tensor | None  # low and high, for samples only; None if all are infinite

    def __init__(self, column_count: int, context_count: int, selected_count: int = 0) -> None:
        super().__init__()
        self.register_buffer("kept", torch.zeros(selected_count, dtype=torch.int64))
        self.register_zero_buffers(
            slopes=(context_count + column_count, column_count),
            offsets=(column_count,),
            slack=(column_count,),
            limits=(2, column_count),
            grids=(5, column_count),
        )
        self.register_buffer("sample_limits", None)

    def set_grids(self, quantizations: Mapping[int, Quantization]) -> None:
        """Store the grids of `quantizations`, whose keys are column indices."""
        self.grids[1] = 1
        for index, grid in quantizations.items():
            # 3 / 10 is the float that prints as 0.3, and 3 × 0.1 is not.
            numerator, denominator = map(float, Fraction(repr(grid.step)).as_integer_ratio())
            values = [numerator, denominator, grid.origin, grid.minimum, grid.maximum]
            self.grids[:, index] = self.grids.new_tensor(values)

    def get_grids(self, names: Sequence[str]) -> dict[str, tuple[float, float]]:
        """Return the step, which is 0 for no grid, and the origin of each selected column."""
        numerators, denominators, origins, _, _ = self.grids.tolist()
        indices = self.selected_indices.tolist()
        return {names[i]: (numerators[i] / denominators[i], origins[i]) for i in indices}

    def has_dependent_columns(self) -> bool:
        return self.selected_indices.shape != self.offsets.shape

    def has_grids(self) -> bool:
        numerators, *_ = self.grids.unbind()
        return bool(numerators.any())

    def select_columns(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.selected_indices) if self.has_dependent_columns() else x

    def violates_formulas(self, x: Tensor, context: Tensor) -> Tensor:
        """Return a mask of the rows in which a dependent column differs from its formula.

        A blank column is not checked, and a column whose formula has a blank must be blank too.
        """
        inputs = replace_blanks(torch.cat([context, x], -1))
        magnitude = inputs.abs() @ self.slopes.abs() + self.offsets.abs()
        residual = x - inputs @ self.slopes - self.offsets
        return (residual.abs() > self.tolerances * magnitude).any(-1)

    def restore_columns(self, selected: Tensor, context: Tensor) -> Tensor:
        """Return all columns from the `selected` ones, clamped to `bounds`."""
        selected = clamp_columns(selected, *self.select_columns(self.bounds).unbind())
        if not self.has_dependent_columns():
            return selected
        context_count = context.shape[-1]
        x_slopes = self.slopes[context_count:].index_select(0, self.selected_indices)
        x = selected @ x_slopes + self.offsets
        if context_count:
            x = x + context @ self.slopes[:context_count]
        return clamp_columns(x, *self.bounds.unbind())

    def reflect_into_limits(self, x: Tensor) -> Tensor:
        """Mirror the values beyond `sample_limits`, which a density's smooth edge lets through."""
        if self.sample_limits is None:
            return x
        limits = self.sample_limits.unbind()
        return clamp_columns(2 * clamp_columns(x, *limits) - x, *limits)

    def round_selected(self, x: Tensor) -> Tensor:
        """Return the selected columns of `x`, rounded where they have a grid."""
        x = self.select_columns(x)
        numerator, denominator, origin, minimum, maximum = self.select_columns(self.grids).unbind()
        has_grid = numerator > 0
        indices = ((x - origin) * denominator / torch.where(has_grid, numerator, 1)).round()
        rounded = clamp_columns(indices * numerator / denominator + origin, minimum, maximum)
        return torch.where(has_grid, rounded, x)

    def round_to_grids(self, x: Tensor, context: Tensor) -> Tensor:
        """Round the columns of `x` that have a grid, and recompute the dependent columns."""
        return self.restore_columns(self.round_selected(x), context)

    def restore_incomplete_columns(self, selected: Tensor, context: Tensor) -> Tensor:
        """`restore_columns`, with a blank wherever a formula has one."""
        if not self.has_dependent_columns():
            return self.restore_columns(selected, context)
        x = self.restore_columns(replace_blanks(selected), replace_blanks(context))
        is_input = self.slopes[context.shape[-1] :].index_select(0, self.selected_indices) != 0
        return torch.where(selected.isnan().double() @ is_input.double() > 0, torch.nan, x)

    def expand_mask(self, mask: Tensor) -> Tensor:
        """Return a `mask` of the selected columns as one of all columns, false for the others."""
        if not self.has_dependent_columns():
            return mask
        return mask.double() @ torch.ones_like(self.offsets).diag()[self.selected_indices] > 0

    def solve_formulas(self, x: Tensor, context: Tensor) -> Tensor:
        """Return `fill_single_blanks`, with a blank result for each formula that has more."""
        if not self.has_dependent_columns():
            return x
        x = self.fill_single_blanks(x, context)
        return torch.where(x.isnan().double() @ self._get_terms() > 0, torch.nan, x)

    def fill_single_blanks(self, x: Tensor, context: Tensor) -> Tensor:
        """Fill each blank that is the only one among the result and the terms of a formula."""
        if not self.has_dependent_columns():
            return x
        relations, terms = self._get_relations(), self._get_terms()
        is_solvable = (x.isnan().double() @ terms == 1).double()
        residuals = replace_blanks(x) @ relations - self.offsets
        if context.shape[-1]:
            residuals = residuals - replace_blanks(context) @ self.slopes[: context.shape[-1]]
        inverses = torch.where(relations != 0, -1 / relations, 0)
        counts = is_solvable @ terms.T
        solutions = (is_solvable * residuals) @ inverses.T / torch.where(counts > 0, counts, 1)
        return torch.where(x.isnan() & (counts > 0), solutions, x)

    def find_open_formula(self, x: Tensor, is_excluded: Tensor) -> tuple[Tensor, Tensor]:
        """Return masks of the result and the terms of one formula in each row, if there is one.

        It is the first whose result is given, with blank terms, but none that `is_excluded`.
        """
        terms = self._get_terms()
        is_open = (
            ~x.isnan() & (x.isnan().double() @ terms > 0) & (is_excluded.double() @ terms == 0)
        )
        is_first = is_open & (is_open.double().cumsum(-1) == 1)
        return is_first, is_first.double() @ terms.T > 0

    def violates_dependent_signs(self, x: Tensor) -> Tensor:
        """Return a mask of the rows in which a dependent column is below its sample limit."""
        if self.sample_limits is None:
            return torch.zeros_like(x[..., 0], dtype=torch.bool)
        return (x < self.sample_limits[0].index_fill(0, self.selected_indices, -torch.inf)).any(-1)

    def _get_relations(self) -> Tensor:
        """Return R, for which x @ R follows from the context. A selected column's is zero."""
        return torch.ones_like(self.offsets).diag() - self.slopes[-len(self.offsets) :]

    def _get_terms(self) -> Tensor:
        return (self._get_relations() != 0).double()

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        """Also adopt the presence or the absence of `sample_limits`."""
        if f"{prefix}limits" in state_dict:
            has_limits = f"{prefix}sample_limits" in state_dict
            self.sample_limits = torch.empty_like(self.bounds) if has_limits else None
        super()._load_from_state_dict(state_dict, prefix, *arguments)


def replace_blanks(x: Tensor) -> Tensor:
    """Return `x` with 0 for NaN. Unlike `nan_to_num`, it keeps infinite values."""
    return torch.where(x.isnan(), 0, x)
