"""Running and terminal costs, with their variational derivatives."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

from torch import Tensor
from torch.distributions import Distribution

from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.validation import check_positive
from otflow_ext.mfg._deferred_checks import check_condition
from otflow_ext.mfg._densities import compute_log_density, to_vector_distribution


def check_function_values(label: str, values: Any, x: Tensor) -> Tensor:
    """Check that the function `label` returned one finite value for each row of `x`."""
    if not isinstance(values, Tensor) or values.shape != x.shape[:-1]:
        actual = tuple(values.shape) if isinstance(values, Tensor) else type(values).__name__
        raise InputValueError(
            f"{label} must return a tensor of shape {tuple(x.shape[:-1])} for points of shape "
            f"{tuple(x.shape)}; got {actual}"
        )
    is_sum_finite = check_condition(values.detach().sum().isfinite())
    if not is_sum_finite and (is_invalid := ~values.isfinite()).any():
        value = values[is_invalid][0]
        raise InputValueError(
            f"{label} returned {'NaN' if value.isnan() else value.item()} at "
            f"x = {x[is_invalid][0].tolist()}; it must be finite wherever agents may go"
        )
    return values.to(x.dtype)


class AgentCost(NamedTuple):
    """A term's unweighted cost for each agent, and its variational derivative δ𝓒/δρ."""

    value: Tensor
    derivative: Tensor


class Cost:
    """A sum of cost terms. Build one with `+` or `sum`, as in `KL(target) + Entropy(0.1)`."""

    def __init__(self, *terms: "Term") -> None:
        self.terms = terms

    def __add__(self, other: "Cost") -> "Cost":
        return Cost(*self.terms, *other.terms) if isinstance(other, Cost) else NotImplemented

    def __radd__(self, other: int) -> "Cost":
        return self if other == 0 else NotImplemented  # `sum` starts from 0.

    def __repr__(self) -> str:
        return " + ".join(f"{type(term).__name__}(weight={term.weight})" for term in self.terms)


class Term(Cost):
    """weight · 𝓒(ρ), where 𝓒 is the mean of `AgentCost.value` over agents, plus a constant."""

    name: ClassVar[str]  # the key in `Solution.parts`
    is_running: ClassVar[bool] = False  # True: integrated over t. False: evaluated at t = 1.

    def __init__(self, weight: float = 1.0) -> None:
        super().__init__(self)
        self.label = type(self).__name__
        self.weight = check_positive(f"the weight of {self.label}", weight, allow_zero=True)

    def evaluate_field(self, x: Tensor, t: Tensor) -> Tensor:
        """Evaluate the term's function of position at `x` (rows, d) and `t` (rows,)."""
        return x.new_zeros(())

    def compute_cost(self, field: Tensor, log_density: Tensor) -> AgentCost:
        """Return the training cost from the result of `evaluate_field` and from log ρ."""
        return AgentCost(field, field)

    def compute_exact_cost(self, field: Tensor, log_density: Tensor) -> Tensor:
        """Return the cost for the reported objective, which omits no constant."""
        return self.compute_cost(field, log_density).value


class Entropy(Term):
    """The running cost weight · ∫∫ρ log ρ dx dt, which penalizes congestion."""

    name, is_running = "entropy", True

    def compute_cost(self, field: Tensor, log_density: Tensor) -> AgentCost:
        return AgentCost(log_density, log_density + 1)


class _FunctionTerm(Term):
    def __init__(self, function: Callable[..., Tensor], weight: float = 1.0) -> None:
        super().__init__(weight)
        if not callable(function):
            raise InputTypeError(f"{self.label} needs a callable; got {type(function).__name__}")
        self.function = function
        self.label += f"({getattr(function, '__name__', type(function).__name__)})"

    def evaluate_field(self, x: Tensor, t: Tensor) -> Tensor:
        values = self.function(x, t) if self.is_running else self.function(x)
        return check_function_values(self.label, values, x)


class Preference(_FunctionTerm):
    """The running cost weight · ∫∫Q(x, t) ρ dx dt.

    `function(x, t)` is Q: differentiable torch code from (rows, d) and (rows,) to (rows,).
    """

    name, is_running = "preference", True


class TerminalPreference(_FunctionTerm):
    """The terminal cost weight · ∫P(x) ρ(x, 1) dx.

    `function(x)` is P: differentiable torch code from (rows, d) to (rows,).
    """

    name = "terminal_preference"


class TargetTerm(Term):
    """A terminal cost that compares ρ(·, 1) with the distribution `target`."""

    def __init__(self, target: Distribution, weight: float = 1.0) -> None:
        super().__init__(weight)
        self.label = f"the target of {self.label}"
        self.target = to_vector_distribution(self.label, target)


class KL(TargetTerm):
    """The terminal cost weight · ∫ρ log(ρ / target) dx. `target` must be positive everywhere."""

    name = "kl"

    def evaluate_field(self, x: Tensor, t: Tensor) -> Tensor:
        log_target = compute_log_density(self.target, x)
        return check_function_values(f"log_prob of {self.label}", log_target, x)

    def compute_cost(self, field: Tensor, log_density: Tensor) -> AgentCost:
        log_ratio = log_density - field
        return AgentCost(log_ratio, log_ratio + 1)


class L2(TargetTerm):
    """The terminal cost weight · ½∫(ρ − target)² dx. `target` must implement `sample`."""

    name = "l2"

    def evaluate_field(self, x: Tensor, t: Tensor) -> Tensor:
        target_density = compute_log_density(self.target, x).exp()
        return check_function_values(f"log_prob of {self.label}", target_density, x)

    def compute_cost(self, field: Tensor, log_density: Tensor) -> AgentCost:
        # Omit the constant ½∫target²: ½(ρ − target)² / ρ has a heavy tail where ρ is small.
        density = log_density.exp()
        return AgentCost(density / 2 - field, density - field)

    def compute_exact_cost(self, field: Tensor, log_density: Tensor) -> Tensor:
        """Return values whose mean under ρ plus their mean under `target` is the cost.

        They are zero where ρ equals `target`, so they have less variance than `compute_cost`.
        """
        density = log_density.exp()
        return (density - field).square() / (density + field).clamp(min=1e-30) / 2
