"""Calls the user's log-density, and validates its results."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from otflow_ext._utils.errors import InputTypeError, InputValueError

type LogDensity = Callable[[Tensor], Tensor]
type Decoder = Callable[[Tensor], tuple[Tensor, Tensor]]  # returns x and log |det ∂x/∂input|

# In an objective, the cost of probability outside the support, in nats.
OUTSIDE_PENALTY = 5.0
# Parts of torch's error messages.
_NO_GRAPH_MESSAGE = "does not require grad and does not have a grad_fn"
_FREED_GRAPH_MESSAGE = "backward through the graph a second time"


class Target:
    """`log_density` on float64 rows. The value is −∞ where the function raises or is not finite.

    The function receives at most `max_row_count` rows of `dtype`. They are finite and strictly
    within `bounds`, because `torch.distributions` raises for other values.

    Args:
        bounds: The float64 lower and upper limits, of shape (2, features).
        dtype: None for float64, or float32 if the first call raises a `RuntimeError` in float64.
    """

    def __init__(
        self, log_density: LogDensity, bounds: Tensor, dtype: torch.dtype | None, max_row_count: int
    ) -> None:
        self._log_density, self._max_row_count = log_density, max_row_count
        self.bounds, self.dtype, self._is_dtype_fixed = bounds, dtype or torch.float64, bool(dtype)
        self._is_gradient_checked = self._has_succeeded = False
        self._uses_autograd = False  # whether the function needs a graph even for its value
        self._rejection: Exception | None = None  # the last error for an invalid argument

    @torch.no_grad()
    def evaluate(self, x: Tensor) -> Tensor:
        """Returns the log-density of each row of the matrix `x`."""
        values = torch.cat([self._call(rows)[1] for rows in x.split(self._max_row_count)])
        return _mask_invalid_rows(values.double(), x)

    def differentiate(self, points: Tensor, decode: Decoder) -> tuple[Tensor, Tensor]:
        """Returns the log-density of `points`, which `decode` maps to x, and its gradient.

        A row whose value or gradient is not finite has the value −∞ and a zero gradient.
        """
        points = points.detach().requires_grad_()
        x, logdet = decode(points)
        chunks = map(self._differentiate_chunk, x.split(self._max_row_count))
        values, x_gradient = (torch.cat(parts).double() for parts in zip(*chunks, strict=True))
        (gradient,) = torch.autograd.grad((x * x_gradient).sum() + logdet.sum(), points)
        values = _mask_invalid_rows(values + logdet.detach(), x.detach() * gradient)
        return values, torch.where(values.isfinite()[:, None], gradient, 0)

    def check_results(self, x: Tensor) -> None:
        """Raises for a mistake that the values at the rows `x` show. It reads them on the host."""
        rows, values = self._call(x[: self._max_row_count])
        if (is_infinite := values == math.inf).any():
            raise InputValueError(f"log_density is +inf at x = {rows[is_infinite][0].tolist()}")

    def _differentiate_chunk(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows, values = self._call(x)
        gradient = None
        if values.requires_grad:
            # `grad` leaves the `.grad` of the user's parameters unchanged. The graph is retained
            # because the function can close over a result that was computed from them.
            try:
                (gradient,) = torch.autograd.grad(
                    values.sum(), rows, retain_graph=True, allow_unused=True
                )
            except RuntimeError as error:
                if _FREED_GRAPH_MESSAGE not in str(error):
                    raise
                raise InputValueError(
                    "log_density is not differentiable: a backward pass has freed its graph; "
                    "call torch.autograd.grad with create_graph=True"
                ) from error
        if gradient is None:
            gradient = torch.zeros_like(rows)
        if not self._is_gradient_checked:
            self._check_gradient(values.detach(), gradient)
        return values.detach(), gradient

    def _check_gradient(self, values: Tensor, gradient: Tensor) -> None:
        """Raises if `values` vary without a usable gradient. A uniform density needs none."""
        values, gradient = values[values.isfinite()], gradient[values.isfinite()]
        self._is_gradient_checked = len(values) > 1
        if not self._is_gradient_checked:
            return
        if not gradient.isfinite().all(1).any():
            raise InputValueError(
                "the gradient of log_density is NaN or infinite wherever its value is finite; "
                "check for sqrt or log of 0, or for NaN in the unused branch of torch.where"
            )
        if not gradient.any() and values.max() > values.min():
            raise InputValueError(
                "log_density is not differentiable: its result varies with x but has no gradient "
                "in x; use torch operations, without detach, no_grad, item, rounding or NumPy, "
                "and call torch.autograd.grad with create_graph=True"
            )

    def _call(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the function's argument, as a leaf tensor, and its result."""
        low, high = self.bounds.to(self.dtype).unbind()
        rows = (
            x.detach().to(self.dtype).nan_to_num().clamp(low.nextafter(high), high.nextafter(low))
        )
        rows.requires_grad_(torch.is_grad_enabled() or self._uses_autograd)
        try:
            with torch.set_grad_enabled(rows.requires_grad):
                values = self._score_rows(rows)
        except RuntimeError as error:
            if _NO_GRAPH_MESSAGE in str(error) and not rows.requires_grad:
                self._uses_autograd = True
                return self._call(x)
            if "Can't call numpy() on Tensor that requires grad" in str(error):
                raise InputValueError(
                    "log_density is not differentiable: it converts x to NumPy; "
                    "use torch operations"
                ) from error
            if self._is_dtype_fixed:
                raise
            self.dtype, self._is_dtype_fixed = torch.float32, True
            return self._call(x)
        self._is_dtype_fixed = True
        if self._rejection is not None and not self._has_succeeded:
            self._rejection.add_note(
                "log_density raised this for every row that was tried; if those are outside its "
                "support, pass bounds or initial"
            )
            raise self._rejection
        return rows, values if torch.is_grad_enabled() else values.detach()

    def _score_rows(self, rows: Tensor) -> Tensor:
        """Calls the function, and bisects `rows` to give −∞ to those that it rejects.

        The search tries extreme points, at which a scale underflows or a matrix is singular.
        """
        try:
            values = self._log_density(rows.clone())  # The function may modify its argument.
        except (ValueError, torch.linalg.LinAlgError) as error:  # type: ignore[attr-defined]
            self._rejection = error
        else:
            _check_values(values, rows)
            self._has_succeeded = True
            return values
        if len(rows) == 1:
            return rows.new_full((1,), -math.inf)
        return torch.cat([self._score_rows(half) for half in rows.chunk(2)])


def _check_values(values: object, rows: Tensor) -> None:
    if not isinstance(values, Tensor) or not values.is_floating_point():
        actual = values.dtype if isinstance(values, Tensor) else type(values).__name__
        raise InputTypeError(f"log_density must return a floating-point tensor; got {actual}")
    if values.shape != rows.shape[:1]:
        raise InputValueError(
            f"log_density must return one value for each row: shape ({len(rows)},) for x of "
            f"shape {tuple(rows.shape)}; got {tuple(values.shape)}"
        )
    if values.device != rows.device:
        raise InputValueError(
            f"log_density must return a tensor on device {rows.device}; got {values.device}"
        )


def _mask_invalid_rows(values: Tensor, rows: Tensor) -> Tensor:
    return torch.where((values + 0 * rows.sum(1)).isfinite(), values, -math.inf)


def compute_elbo(log_weights: Tensor, outside_penalty: float = 0.0) -> Tensor:
    """Returns the ELBO of a model restricted to the support, along the last axis of `log_weights`.

    `log_weights` are log p − log q at samples of the model q, and −∞ outside the support. With
    `outside_penalty`, that multiple of the log-probability of the support is added.
    """
    is_inside = log_weights.isfinite()
    count = is_inside.sum(-1)
    mean = torch.where(is_inside, log_weights, 0).sum(-1) / count.clamp(min=1)
    return mean + (1 + outside_penalty) * (count.to(mean.dtype) / log_weights.shape[-1]).log()
