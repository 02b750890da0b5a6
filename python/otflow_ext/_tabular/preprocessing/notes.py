"""The messages that tell a user how each column is modelled."""

import itertools

import numpy as np
from numpy.typing import NDArray

from otflow_ext._tabular.discrete.fields import Field
from otflow_ext._tabular.preprocessing.quantization import Quantization
from otflow_ext._utils.arrays import Matrix
from otflow_ext._utils.formatting import format_names

_MAX_NOTE_COUNT = 12  # of columns with point masses, above which they share one note


def describe_dependent_columns(
    x: Matrix, names: list[str], is_modelled: NDArray[np.bool_]
) -> list[str]:
    is_constant = np.ptp(x, axis=0) == 0
    masks = {"constant": is_constant, "duplicate or linearly dependent": ~is_constant}
    return [
        f"set aside {kind} columns, which samples restore: {format_names(dependent_names)}"
        for kind, mask in masks.items()
        if (dependent_names := list(itertools.compress(names, mask & ~is_modelled)))
    ]


def describe_quantizations(
    x: Matrix, names: list[str], quantizations: list[Quantization]
) -> list[str]:
    """`x` has NaN where a quantization has no row."""
    notes, spacings = [], []
    for name, column, quantization in zip(names, x.T, quantizations, strict=True):
        point_masses, widths = quantization.point_masses, quantization.widths
        if quantization.step:
            spacings.append(f"{name!r} by {quantization.step:g}")
        elif (widths > 0).sum() - np.isin(column, point_masses).sum() > len(widths) / 2:
            spacings.append(f"{name!r} by the gaps between its values")
        if point_masses:
            notes.append(
                f"spread out the rows of {name!r} that pile up at {format_names(point_masses)}"
            )
    if spacings:
        notes.append("dequantised " + ", ".join(spacings))
    return notes


def describe_fields(fields: list[Field], names: list[str]) -> list[str]:
    """`names` has those of the columns that `fields` index."""
    notes = []
    for field in fields:
        if field.kind == "one_hot":
            group = format_names(names[column] for column in field.columns)
            notes.append(f"modelled the one-hot columns {group} as one category")
    with_masses = [field for field in fields if field.kind == "continuous" and field.values]
    if len(with_masses) <= _MAX_NOTE_COUNT:
        notes += [
            f"modelled point masses of {names[field.columns[0]]!r} at {format_names(field.values)}"
            for field in with_masses
        ]
        with_masses = []
    groups = {
        "point masses of": with_masses,
        "as categories:": [field for field in fields if field.kind in ("category", "integer")],
        "the blanks of": [field for field in fields if field.has_blanks],
        "without their linear correlations, for speed:": [f for f in fields if f.is_isolated],
    }
    return notes + [
        f"modelled {text} {format_names(names[field.columns[0]] for field in group)}"
        for text, group in groups.items()
        if group
    ]
