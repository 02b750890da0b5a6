"""The transport and `Preference` costs of paths, and their local minimization."""

import contextlib
import math
import time
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from otflow_ext.mfg._costs import Preference
from otflow_ext.mfg._deadline import Deadline
from otflow_ext.mfg._deferred_checks import defer_checks
from otflow_ext.mfg._problem import Problem, compute_gradient
from otflow_ext.mfg._sine_paths import SinePaths

SEARCH_NODES, COMPARISON_NODES = 64, 256  # quadrature nodes in time
_INITIAL_STEP_SIZE = 0.05  # a multiple of `PathCosts.radius`
_DESCENT_ITERATIONS, _MOMENTUM = 40, 0.6


class SearchAbortedError(Exception):
    """The deadline has passed, or a cost cannot be evaluated on the paths."""


@contextlib.contextmanager
def abort_on_cost_errors() -> Iterator[None]:
    """Let costs return values that are not finite, and abort the search if one raises an error.

    A cost need only be defined where the agents go, and a search can leave that region.
    """
    try:
        with defer_checks():
            yield
    except (ValueError, IndexError, RuntimeError) as error:
        raise SearchAbortedError from error


class PathCosts:
    """Evaluates and minimizes the costs of `SinePaths`, until `deadline`."""

    def __init__(self, problem: Problem, deadline: Deadline) -> None:
        self.transport_weight, self.deadline = problem.transport_weight, deadline
        self.terms = [term for term in problem.terms if isinstance(term, Preference)]
        self.seconds_per_point = 0.0  # of the last evaluation of `terms`
        self.radius = 0.0  # the norm of coefficients whose transport cost is the avoidable cost

    def select_cheapest(self, paths: SinePaths, candidates: Iterable[Tensor]) -> SinePaths:
        """Give each row its cheapest coefficients in `candidates`, which broadcast to the rows."""
        best, min_costs = paths.coefficients, torch.full_like(paths.start[:, 0], math.inf)
        times = paths.sample_times(SEARCH_NODES)
        for candidate in candidates:
            trial = paths._replace(coefficients=candidate.expand_as(best))
            costs = self.compute_costs(trial, times)
            best = torch.where((costs < min_costs)[:, None, None], candidate, best)
            min_costs = min_costs.minimum(costs)
        return paths._replace(coefficients=best)

    def minimize_costs(self, paths: SinePaths) -> SinePaths:
        """Run normalized gradient descent on each row, which suits costs of any steepness."""
        coefficients, momentum = paths.coefficients, torch.zeros_like(paths.coefficients)
        for iteration in range(_DESCENT_ITERATIONS):
            leaf, times = coefficients.detach().requires_grad_(), paths.sample_times(SEARCH_NODES)
            with torch.enable_grad():
                costs = self.compute_costs(paths._replace(coefficients=leaf), times)
                gradient = compute_gradient(costs, leaf)
            direction = (gradient / gradient.norm(dim=(1, 2), keepdim=True)).nan_to_num(0, 0, 0)
            momentum = momentum.lerp(direction, 1 - _MOMENTUM)
            step_size = _INITIAL_STEP_SIZE * self.radius * (1 - iteration / _DESCENT_ITERATIONS)
            coefficients = coefficients - step_size * momentum
        return paths._replace(coefficients=coefficients)

    def compute_costs(self, paths: SinePaths, times: Tensor) -> Tensor:
        """Return each row's cost on the nodes `times`."""
        field = self.evaluate_field(paths.compute_positions(times), times)
        square_speed = paths.coefficients.square().sum((1, 2)) + paths.displacement.square().sum(1)
        return field.mean(1) + self.transport_weight / 2 * square_speed

    def evaluate_field(self, x: Tensor, times: Tensor) -> Tensor:
        """Return the sum of `terms` at `x` (rows, times, d), with ∞ where it is not finite."""
        points, t = x.flatten(0, 1), times.repeat(len(x))
        self.check_deadline(len(points) * self.seconds_per_point)
        start = time.monotonic()
        with abort_on_cost_errors():
            values = [term.weight * term.evaluate_field(points, t) for term in self.terms]
        self.seconds_per_point = (time.monotonic() - start) / len(points)
        total = torch.stack(values).sum(0).view(x.shape[:-1])
        return total.nan_to_num(math.inf, math.inf, math.inf)

    def check_deadline(self, required_seconds: float) -> None:
        if required_seconds >= self.deadline.remaining_seconds:
            raise SearchAbortedError
