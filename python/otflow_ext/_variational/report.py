"""The importance-sampling diagnostics of a variational fit, and their saved keys."""

import math
from typing import NamedTuple, Self

from torch import Tensor

from otflow_ext._serialization.schema import Schema
from otflow_ext._variational.target import compute_elbo

_MIN_EFFECTIVE_FRACTION = 0.1
_MAX_OUTSIDE_FRACTION = 0.01


class VariationalReport(NamedTuple):
    """Estimates from the importance weights p(x) / q(x) at new samples x of the flow q."""

    elbo: float  # a lower bound of log Z, for the flow restricted to the support
    elbo_standard_error: float
    log_z: float  # the logarithm of the mean weight
    log_z_standard_error: float
    effective_sample_size: float  # (Σw)² / Σw², at most `sample_count`
    sample_count: int
    outside_fraction: float  # of the samples, at which the log-density is −∞ or NaN

    @classmethod
    def from_log_weights(cls, log_weights: Tensor) -> Self:
        """`log_weights` is a float64 vector, with −∞ for a sample outside the support."""
        count, inside = len(log_weights), log_weights[log_weights.isfinite()]
        outside_fraction = 1 - len(inside) / count
        if len(inside) < 2:
            return cls(-math.inf, math.inf, -math.inf, math.inf, 0.0, count, outside_fraction)
        effective_size = min(float(inside.softmax(0).square().sum().reciprocal()), float(count))
        return cls(
            elbo=float(compute_elbo(log_weights)),
            elbo_standard_error=math.sqrt((float(inside.var()) + outside_fraction) / len(inside)),
            log_z=float(inside.logsumexp(0)) - math.log(count),
            # The delta method gives the relative standard error of the mean weight.
            log_z_standard_error=math.sqrt((count / effective_size - 1) / (count - 1)),
            effective_sample_size=effective_size,
            sample_count=count,
            outside_fraction=outside_fraction,
        )

    def list_warnings(self) -> list[str]:
        messages = []
        if self.effective_sample_size < _MIN_EFFECTIVE_FRACTION * self.sample_count:
            messages.append(
                f"the effective sample size is {self.effective_sample_size:.1f} of "
                f"{self.sample_count}, so the flow differs from the target, and log_z and its "
                "standard error are unreliable; raise seconds or iterations, or reparametrize"
            )
        if self.outside_fraction > _MAX_OUTSIDE_FRACTION:
            messages.append(
                f"log_density is -inf or NaN at {self.outside_fraction:.1%} of the flow's samples; "
                "reject those samples, or pass bounds"
            )
        return messages

    def __str__(self) -> str:
        return (
            f"ELBO {self.elbo:.4f} ± {self.elbo_standard_error:.4f}, "
            f"log Z {self.log_z:.4f} ± {self.log_z_standard_error:.4f}, "
            f"effective sample size {self.effective_sample_size:.0f} of {self.sample_count}"
        )


REPORT_SCHEMA = Schema(
    VariationalReport,
    {
        "elbo": "elbo",
        "elbo_standard_error": "elbo_standard_error",
        "log_z": "log_z",
        "log_z_standard_error": "log_z_standard_error",
        "effective_sample_size": "effective_sample_size",
        "sample_count": "sample_count",
        "outside_fraction": "outside_fraction",
    },
)
