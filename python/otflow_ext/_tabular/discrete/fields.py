"""Splits the columns of a row into a discrete state and continuous coordinates, and joins them.

A *field* is one column, or a group of one-hot columns. Its *code* in a row is the index of its
level, or `ABSENT` for a blank or an unseen value. A continuous field's last level is "at no point
mass", and only then is its coordinate *free*. The *variables* of the discrete model are an
indicator for each field that can be blank, followed by the code of each field that has levels.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from otflow_ext._serialization.schema import Schema
from otflow_ext._tabular.transforms.base import Float64Module, clamp_columns

ABSENT = -1
_NO_CODE = -2


class Field(NamedTuple):
    kind: str  # "continuous", "category", "integer" (a short range) or "one_hot"
    columns: list[int]  # indices into the selected columns
    values: list[float]  # of the levels: categories or point masses, or a 1 for each one-hot column
    has_rest: bool  # whether a last level holds the other numbers, or one-hot rows without a 1
    has_blanks: bool = False  # in training
    has_exact_blanks: bool = False  # whether there were enough to learn the other fields given one
    is_isolated: bool = False  # whether the whitening keeps the coordinate apart from the others

    @property
    def level_count(self) -> int:
        return len(self.values) + self.has_rest


FIELD_SCHEMA = Schema(
    Field,
    {
        "kind": "kind",
        "columns": "columns",
        "values": "values",
        "rest": "has_rest",
        "blanks": "has_blanks",
        "exact_blanks": "has_exact_blanks",
        "isolated": "is_isolated",
    },
)


def get_level_counts(fields: list[Field]) -> list[int]:
    """Returns the number of levels of each variable."""
    indicator_counts = [2 for field in fields if field.has_blanks]
    return indicator_counts + [field.level_count for field in fields if field.values]


class FieldLayout(Float64Module):
    """The constant index tensors of `fields`. The last axis of each argument is over columns.

    Without a continuous field there is one coordinate that is never free, since a potential needs
    at least one.
    """

    column_fields: Tensor
    is_integer: Tensor
    is_one_hot: Tensor
    membership: Tensor
    level_columns: Tensor
    level_values: Tensor
    level_float32_values: Tensor
    level_membership: Tensor
    level_codes: Tensor
    rest_codes: Tensor
    has_exact_blanks: Tensor
    has_blanks: Tensor
    indicator_fields: Tensor
    value_fields: Tensor
    coordinate_fields: Tensor
    coordinate_columns: Tensor
    free_codes: Tensor
    column_coordinates: Tensor
    column_values: Tensor
    column_offsets: Tensor
    indicator_sources: Tensor
    value_sources: Tensor
    integer_ranges: Tensor

    def __init__(self, fields: list[Field]) -> None:
        super().__init__()
        self.fields, self.level_counts = fields, get_level_counts(fields)
        self.indicator_indices = [i for i, field in enumerate(fields) if field.has_blanks]
        self.value_indices = [i for i, field in enumerate(fields) if field.values]
        continuous = [i for i, field in enumerate(fields) if field.kind == "continuous"]
        self.coordinate_count = max(1, len(continuous))
        self.has_coordinates = bool(continuous)
        maskable = [j for j, i in enumerate(continuous) if fields[i].values or fields[i].has_blanks]
        self.maskable_coordinates = maskable if continuous else [0]
        self.isolated_coordinates = [j for j, i in enumerate(continuous) if fields[i].is_isolated]

        owners = sorted((column, i) for i, field in enumerate(fields) for column in field.columns)
        column_fields = np.array([i for _, i in owners], np.int64)
        kinds = np.array([field.kind for field in fields], str)[column_fields]
        levels = [(i, code) for i, field in enumerate(fields) for code in range(len(field.values))]
        level_fields = np.array([i for i, _ in levels], np.int64)
        tables = [_list_column_values(fields[i], column) for column, i in owners]
        variable_count = len(self.level_counts)
        self.register_constants(
            np.int64,
            column_fields=column_fields,
            level_columns=[fields[i].columns[code % len(fields[i].columns)] for i, code in levels],
            indicator_fields=self.indicator_indices,
            value_fields=self.value_indices,
            coordinate_fields=continuous or [0],
            coordinate_columns=[fields[i].columns[0] for i in continuous] or [0],
            column_coordinates=_find_positions(column_fields.tolist(), continuous, 0),
            column_offsets=np.cumsum([0, *map(len, tables)])[:-1] - ABSENT,
            indicator_sources=_find_positions(
                range(len(fields)), self.indicator_indices, variable_count
            ),
            value_sources=_find_positions(
                range(len(fields)),
                [-1] * len(self.indicator_indices) + self.value_indices,
                variable_count,
            ),
        )
        self.register_constants(
            np.float64,
            membership=column_fields[:, None] == np.arange(len(fields)),
            level_membership=level_fields[:, None] == np.arange(len(fields)),
            level_values=[value for field in fields for value in field.values],
            level_float32_values=[v for field in fields for v in _round_to_float32(field.values)],
            level_codes=[code for _, code in levels],
            rest_codes=[len(field.values) if field.has_rest else ABSENT for field in fields],
            free_codes=[len(fields[i].values) for i in continuous] or [_NO_CODE],
            integer_ranges=np.reshape([_get_range(fields[i]) for _, i in owners], (-1, 2)).T,
            column_values=[value for table in tables for value in table],
        )
        self.register_constants(
            np.bool_,
            is_integer=np.isin(kinds, ["integer", "one_hot"]),
            is_one_hot=kinds == "one_hot",
            has_blanks=[field.has_blanks for field in fields],
            has_exact_blanks=[field.has_exact_blanks for field in fields],
        )

    def encode_columns(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the code of each field of the float64 `x`, and a mask of the unseen values."""
        is_nan = x.isnan()
        has_nan = is_nan.double() @ self.membership > 0
        if not self.value_indices:
            return torch.where(has_nan, ABSENT, self.rest_codes), torch.zeros_like(has_nan)
        x = torch.where(self.is_integer, x.round(), x)
        cells = x.index_select(-1, self.level_columns)
        matches = ((cells == self.level_values) | (cells == self.level_float32_values)).double()
        match_counts = matches @ self.level_membership
        nonzero_counts = (self.is_one_hot & ~is_nan & (x != 0)).double() @ self.membership
        is_invalid = (match_counts > 1) | (nonzero_counts > match_counts)
        is_blank = has_nan & (match_counts == 0) & ~is_invalid
        matched_codes = (matches * self.level_codes) @ self.level_membership
        codes = torch.where(match_counts == 0, self.rest_codes, matched_codes)
        codes = torch.where(is_blank | is_invalid, ABSENT, codes)
        return codes, (codes == ABSENT) & ~is_blank

    def decode_columns(self, codes: Tensor, coordinates: Tensor) -> Tensor:
        """Returns the columns of rows with these `codes`, and these values where they are free."""
        indices = codes.index_select(-1, self.column_fields).long() + self.column_offsets
        values = self.column_values[indices]
        free_values = coordinates.index_select(-1, self.column_coordinates)
        return torch.where(values == math.inf, free_values, values)

    def find_inexact_fields(self, x: Tensor, codes: Tensor) -> Tensor:
        """Returns a mask of the absent fields that the density must be integrated over."""
        is_partly_given = (~x.isnan()).double() @ self.membership > 0
        return (codes == ABSENT) & (is_partly_given | ~self.has_exact_blanks)

    def measure_integer_distances(self, x: Tensor) -> Tensor:
        """Returns how far the integer fields of each row lie outside their levels, in sum."""
        distances = (x - clamp_columns(x, *self.integer_ranges.unbind())).abs()
        return torch.where(distances > 0.5, distances, 0).sum(-1)

    def count_coupled_coordinates(self) -> int:
        """Returns a bound, of at least 1, on the slots of a `MaskedSpan`."""
        return max(1, self.coordinate_count - len(self.isolated_coordinates))

    def select_coordinates(self, x: Tensor) -> Tensor:
        return x.index_select(-1, self.coordinate_columns)

    def find_free_coordinates(self, codes: Tensor) -> Tensor:
        return codes.index_select(-1, self.coordinate_fields) == self.free_codes

    def to_variables(self, codes: Tensor) -> Tensor:
        indicators = (codes == ABSENT).index_select(-1, self.indicator_fields).double()
        return torch.cat([indicators, codes.index_select(-1, self.value_fields)], -1)

    def to_codes(self, variables: Tensor) -> Tensor:
        """Inverts `to_variables`."""
        padded = torch.nn.functional.pad(variables, (0, 1))
        is_blank = padded.index_select(-1, self.indicator_sources) == 1
        return torch.where(is_blank, ABSENT, padded.index_select(-1, self.value_sources))


def _find_positions(items: Any, sequence: list[int], default: int) -> list[int]:
    positions = {item: position for position, item in enumerate(sequence)}
    return [positions.get(item, default) for item in items]


def _get_range(field: Field) -> tuple[float, float]:
    return (field.values[0], field.values[-1]) if field.kind == "integer" else (-math.inf, math.inf)


def _list_column_values(field: Field, column: int) -> list[float]:
    """Returns the value of `column` for each code from `ABSENT` on; ∞ stands for a free value."""
    if field.kind == "one_hot":
        return [math.nan, *(float(member == column) for member in field.columns), 0.0]
    return [math.nan, *field.values, math.inf]


def _round_to_float32(values: list[float]) -> list[float]:
    """Returns `values` as a float32 table holds them, unless that would merge two of them."""
    with np.errstate(over="ignore"):
        rounded = np.array(values).astype(np.float32).tolist()
    return rounded if len({*rounded}) == len({*values}) else values
