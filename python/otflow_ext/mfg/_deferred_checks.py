"""Checks of tensor values that a training iteration on a GPU evaluates without the host."""

import contextlib
import contextvars
from collections.abc import Iterator

from torch import Tensor

_conditions: contextvars.ContextVar[list[Tensor] | None] = contextvars.ContextVar(
    "conditions", default=None
)


@contextlib.contextmanager
def defer_checks() -> Iterator[list[Tensor]]:
    """Yield a list that receives the argument of each `check_condition` call in this context."""
    conditions: list[Tensor] = []
    token = _conditions.set(conditions)
    try:
        yield conditions
    finally:
        _conditions.reset(token)


def are_checks_deferred() -> bool:
    return _conditions.get() is not None


def check_condition(condition: Tensor) -> bool:
    """Return the boolean scalar `condition`, or under `defer_checks` record it and return True."""
    if (conditions := _conditions.get()) is None:
        return bool(condition)
    conditions.append(condition)
    return True
