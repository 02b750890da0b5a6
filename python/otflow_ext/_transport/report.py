"""What a fit measured about the map between two sets, and its saved keys."""

from typing import NamedTuple

from otflow_ext._serialization.schema import Schema
from otflow_ext._utils.formatting import format_names

_MAX_NON_INVERTIBLE_FRACTION = 0.05


class TransportReport(NamedTuple):
    """The estimates for the map between two sets; docs/transport.md defines them."""

    squared_distance: float  # W₂², in the squared units of the columns
    standard_error: float  # of `squared_distance`
    mismatch: float  # between mapped held-out rows and the target's; 0 for a perfect match
    mismatch_standard_error: float  # for a perfect match
    linear_mismatch: float  # that of the linear map
    mismatched_columns: list[int]  # the indices of those whose marginal distribution differs
    non_invertible_fraction: float  # of the rows, which a round trip does not restore
    is_linear: bool  # whether the map is the linear one
    converged: bool
    iterations: int

    def list_problems(self, column_names: list[str]) -> list[str]:
        """Returns the predicates of warnings about the map."""
        problems = []
        if not self.converged:
            names = format_names(column_names[index] for index in self.mismatched_columns)
            problems.append(
                "does not match the target on held-out rows: the mismatch is "
                f"{self.mismatch:.3f} ± {self.mismatch_standard_error:.3f}"
                f"{names and f', and column {names} differs'}; it may need more seconds or rows, "
                "or the sets have outliers or discrete values"
            )
        if self.non_invertible_fraction > _MAX_NON_INVERTIBLE_FRACTION:
            problems.append(
                f"is not invertible at {self.non_invertible_fraction:.0%} of the rows, where "
                "pull_back and push_forward do not undo each other"
            )
        return problems

    def __str__(self) -> str:
        return (
            f"squared distance {'' if self.converged else 'at least '}"
            f"{self.squared_distance:.5g} ± {self.standard_error:.2g}, "
            f"mismatch {self.mismatch:.4f} ± {self.mismatch_standard_error:.4f} "
            + (
                "(the map is linear)"
                if self.is_linear
                else f"(linear map {self.linear_mismatch:.4f})"
            )
        )


REPORT_SCHEMA = Schema(
    TransportReport,
    {
        "squared_distance": "squared_distance",
        "standard_error": "standard_error",
        "mismatch": "mismatch",
        "mismatch_standard_error": "mismatch_standard_error",
        "linear_mismatch": "linear_mismatch",
        "mismatched_columns": "mismatched_columns",
        "non_invertible_fraction": "non_invertible_fraction",
        "is_linear": "is_linear",
        "converged": "converged",
        "iterations": "iterations",
    },
)
