"""The definition of a mean field game."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import Distribution

from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.validation import check_count, check_positive
from otflow_ext.mfg._costs import KL, L2, Cost, Entropy, TargetTerm, Term, check_function_values
from otflow_ext.mfg._densities import sample_density, to_vector_distribution

# The quadratic term is dense, and the optimizer keeps several matrices of its size.
MAX_FEATURES = 2048


class Agents(NamedTuple):
    """Samples of the initial density."""

    x: Tensor  # (agents, d)
    log_density: Tensor  # (agents,)


class Problem:
    """Move the density `initial` over t in [0, 1] at the minimum transport cost plus `costs`.

    Agents follow dX = v dt + √(2 diffusion) dW, where the velocity v is the control.

    Args:
        initial: ρ(·, 0). Its samples set the dtype and the device of the computation.
        costs: A sum of `Entropy`, `Preference`, `KL`, `L2` and `TerminalPreference`.
        transport_weight: The coefficient of the transport cost ∫∫½|v|² ρ dx dt.
        diffusion: The coefficient ν of Δρ in the density's equation, or 0 for no noise.

    >>> from otflow_ext.mfg import KL, Entropy
    >>> start, goal = (torch.distributions.Normal(torch.full((3,), m), 0.5) for m in (0.0, 2.0))
    >>> Problem(start, KL(goal, weight=5) + Entropy(0.1))
    Problem(features=3, costs=KL(weight=5.0) + Entropy(weight=0.1), transport_weight=1.0)
    """

    def __init__(
        self,
        initial: Distribution,
        costs: Cost,
        transport_weight: float = 1.0,
        *,
        diffusion: float = 0.0,
    ) -> None:
        self.initial = to_vector_distribution("initial", initial)
        self.features = check_count("the dimension", self.initial.event_shape[0], 1, MAX_FEATURES)
        self.transport_weight = check_positive("transport_weight", transport_weight)
        self.diffusion = check_positive("diffusion", diffusion, allow_zero=True)
        if not isinstance(costs, Cost):
            raise InputTypeError(
                f"costs must be a sum such as KL(target) + Entropy(); got {type(costs).__name__}"
            )
        self.costs = costs
        self.terms = [term for term in costs.terms if term.weight]
        self.running_terms = [term for term in self.terms if term.is_running]
        self.terminal_terms = [term for term in self.terms if not term.is_running]
        self.target_terms = [term for term in self.terms if isinstance(term, TargetTerm)]
        self.entropy_weight = sum(term.weight for term in self.terms if isinstance(term, Entropy))
        self.kl_weight = sum(term.weight for term in self.terms if isinstance(term, KL))
        for target_term in self.target_terms:
            if (features := target_term.target.event_shape[0]) != self.features:
                raise InputValueError(
                    f"{target_term.label} has dimension {features}, "
                    f"but initial has dimension {self.features}"
                )
        with torch.random.fork_rng([]), torch.inference_mode(False), torch.enable_grad():
            x = self.sample_agents(row_count=61).x
            self.dtype, self.device = x.dtype, x.device
            for term in self.terms:
                _check_term(term, x)

    def sample_positions(self, row_count: int) -> Tensor:
        return sample_density("initial", self.initial, row_count)

    @torch.no_grad()
    def sample_agents(self, row_count: int) -> Agents:
        x = self.sample_positions(row_count)
        return Agents(x, check_function_values("log_prob of initial", self.initial.log_prob(x), x))

    def __repr__(self) -> str:
        diffusion = f", diffusion={self.diffusion}" if self.diffusion else ""
        return (
            f"Problem(features={self.features}, costs={self.costs}, "
            f"transport_weight={self.transport_weight}{diffusion})"
        )


def check_problem(problem: object) -> None:
    if not isinstance(problem, Problem):
        raise InputTypeError(f"problem must be an mfg.Problem; got {type(problem).__name__}")


def compute_gradient(values: Tensor, x: Tensor) -> Tensor:
    """Return the gradient of `values.sum()` in `x`, which is zero if autograd finds none."""
    if not values.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(values.sum(), x, materialize_grads=True)[0]


def _check_term(term: Term, x: Tensor) -> None:
    """Check that `term` evaluates at `x` and has a gradient; training would otherwise ignore it."""
    x = x.clone().requires_grad_()
    try:
        values = term.evaluate_field(x, torch.full_like(x[:, 0], 0.5))
    except (RuntimeError, IndexError, TypeError) as error:
        raise InputValueError(
            f"{term.label} failed on {x.dtype} points of shape {tuple(x.shape)}"
            f"{' and their times' if term.is_running else ''}: {error}"
        ) from error
    gradient = compute_gradient(values, x)
    if not gradient.isfinite().all():
        raise InputValueError(f"the gradient of {term.label} is NaN or infinite at initial samples")
    if not gradient.any() and values.min() != values.max():
        raise InputValueError(
            f"{term.label} varies with x but has no gradient; it must be differentiable"
        )
    if isinstance(term, L2):
        sample_density(term.label, term.target, 1)
