"""The potential Φ whose gradient drives the flow."""

import math
from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from otflow_ext._ops import reference
from otflow_ext._ops.backend import should_use_fused
from otflow_ext._ops.derivatives import derivative_operator, value_operator
from otflow_ext._ops.types import DerivativeOptions, Inputs
from otflow_ext._ops.weight_layout import LINEAR_INDEX, get_weight_name
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.torch_compat import (
    disable_autocast,
    get_parameter,
    get_submodules,
    record_metadata,
)
from otflow_ext._utils.validation import (
    FLOAT_TYPES,
    MAX_LAYERS,
    MAX_WIDTH,
    check_count,
    check_number,
    check_tensor,
)

_QUADRATICS = ("low_rank", "full")


class Potential(nn.Module):
    """Φ(s) = wᵀN(s) + ½ sᵀQs + cᵀs + b at s = (x, t, context), where N is a ResNet.

    The parameters have the names and shapes of the published checkpoints (Onken, Wu Fung, Li and
    Ruthotto, "OT-Flow", AAAI 2021).

    Args:
        features: The dimension of x.
        hidden: The ResNet's width.
        layers: Its depth, including the input layer; at least 2.
        context: The dimension of the conditioning vector, or 0 for none.
        quadratic: "low_rank" for Q = AᵀA with A of rank at most 10, or "full" for
            Q = (A + Aᵀ) / 2, which may be indefinite.
        masked: Whether the last `features` columns of the context are a mask, besides being inputs
            of Φ. The flow holds a coordinate whose entry is 0, and moves the others.

    >>> potential = Potential(3, hidden=16)
    >>> gradient, laplacian = potential.derivatives(torch.randn(5, 3), 0.5)
    >>> gradient.shape, laplacian.shape
    (torch.Size([5, 4]), torch.Size([5]))
    """

    def __init__(
        self,
        features: int,
        hidden: int = 64,
        layers: int = 2,
        context: int = 0,
        *,
        quadratic: str = "low_rank",
        masked: bool = False,
    ) -> None:
        super().__init__()
        self.features = check_count("features", features, 1, MAX_WIDTH)
        self.hidden = check_count("hidden", hidden, 1, MAX_WIDTH)
        self.layers = check_count("layers", layers, 2, MAX_LAYERS)
        self.context = check_count("context", context, 0, MAX_WIDTH)
        if quadratic not in _QUADRATICS:
            raise InputValueError(f"quadratic must be one of {_QUADRATICS}; got {quadratic!r}")
        self.factored = quadratic == "low_rank"
        if not isinstance(masked, bool):
            raise InputTypeError(f"masked must be True or False; got {masked!r}")
        if masked and self.context < self.features:
            raise InputValueError(
                f"masked=True needs context >= features={self.features}, because the mask is the "
                f"last `features` columns of the context; got context={self.context}"
            )
        self.masked = masked

        inputs = self.features + 1 + self.context
        self.A = nn.Parameter(torch.empty(min(10, inputs) if self.factored else inputs, inputs))
        self.c = nn.Linear(inputs, 1)
        self.w = nn.Linear(self.hidden, 1, bias=False)
        widths = [inputs] + [self.hidden] * (self.layers - 1)
        resnet = nn.ModuleList(nn.Linear(width, self.hidden) for width in widths)
        self.N = nn.ModuleDict({"layers": resnet})
        if not self.A.is_meta:  # Random sampling on meta tensors imports dynamo, which is slow.
            self.reset_parameters()

    @property
    def quadratic(self) -> str:
        return "low_rank" if self.factored else "full"

    def reset_parameters(self) -> None:
        """Initialize the weights so that the flow is close to the identity map."""
        # A = 0 would be a stationary point of AᵀA.
        nn.init.normal_(self.A, std=0.1 / math.sqrt(self.A.shape[1]) if self.factored else 0.0)
        nn.init.zeros_(self.c.weight)
        nn.init.zeros_(self.c.bias)
        nn.init.normal_(self.w.weight, std=0.1 / math.sqrt(self.hidden))
        for layer in self.N["layers"].children():
            assert isinstance(layer, nn.Linear)
            layer.reset_parameters()

    @classmethod
    def from_published(
        cls,
        state_dict: Mapping[str, Tensor],
        *,
        context: int = 0,
        quadratic: str = "low_rank",
        masked: bool = False,
    ) -> Self:
        """Copy a state dict in the OT-Flow authors' layout, keeping its dtype and device."""
        if not isinstance(state_dict, Mapping):
            raise InputTypeError(f"state_dict must be a mapping; got {type(state_dict).__name__}")
        for name in ("A", "N.layers.0.weight"):
            if not isinstance(state_dict.get(name), Tensor) or state_dict[name].ndim != 2:
                raise InputValueError(
                    f"state_dict must hold a matrix {name!r}; it has {[*state_dict]}"
                )
        hidden, inputs = state_dict["N.layers.0.weight"].shape
        layers = sum(name.startswith("N.") and name.endswith(".weight") for name in state_dict)
        with torch.device("meta"):
            features = inputs - 1 - check_count("context", context, 0, MAX_WIDTH)
            potential = cls(features, hidden, layers, context, quadratic=quadratic, masked=masked)
            if potential.factored:
                potential.A = nn.Parameter(torch.empty(len(state_dict["A"]), inputs))
        _assign_weights(potential, state_dict)
        return potential

    def forward(self, x: Tensor, t: Tensor | float, context: Tensor | None = None) -> Tensor:
        """Return Φ, of shape (...). `t` is a number, or a tensor that broadcasts against (...)."""
        (x, context, times, weights), batch_shape = self._prepare_points(x, t, context)
        assert times is not None
        is_finite, s = reference.zero_nonfinite_rows(
            reference.concatenate_inputs(x, times, context)
        )
        with disable_autocast(x):
            value = reference.evaluate_potential(weights, self.factored, s) + self.c.bias
        return reference.mask_with_nan(is_finite, value).reshape(batch_shape)

    def derivatives(
        self, x: Tensor, t: Tensor | float, context: Tensor | None = None, *, backend: str = "auto"
    ) -> tuple[Tensor, Tensor]:
        """Return Φ's gradient in (x, t), (..., features + 1), and its exact Laplacian in x, (...).

        `x`, `t` and `context` are as in `forward`, and `backend` is as in `integrate`. With a mask,
        the gradient is 0 in the held coordinates, and the Laplacian excludes them.
        """
        inputs, batch_shape = self._prepare_points(x, t, context)
        fused = should_use_fused(backend, inputs.x)
        gradient, laplacian, _ = derivative_operator.apply(
            inputs, DerivativeOptions(self.factored, masked=self.masked), fused
        )
        return gradient.reshape(*batch_shape, self.features + 1), laplacian.reshape(batch_shape)

    def value_and_gradient(
        self, x: Tensor, t: Tensor | float, context: Tensor | None = None, *, backend: str = "auto"
    ) -> tuple[Tensor, Tensor]:
        """Return Φ, of shape (...), and the gradient of `derivatives`, without a Laplacian."""
        (x, context, times, weights), batch_shape = self._prepare_points(x, t, context)
        mask = reference.get_mask(context, self.features, self.masked)
        if context is not None:
            assert times is not None
            s = reference.concatenate_inputs(x, times, context)
            x, times = s[:, :-1], s[:, -1]
        fused = should_use_fused(backend, x) and x.shape[1] <= MAX_WIDTH
        value, gradient = value_operator.apply(
            Inputs(x, None, times, weights), DerivativeOptions(self.factored), fused
        )
        gradient = gradient[:, : self.features + 1]
        if mask is not None:
            gradient = gradient * nn.functional.pad(mask, (0, 1), value=1)
        value = (value + self.c.bias).reshape(batch_shape)
        return value, gradient.reshape(*batch_shape, self.features + 1)

    def get_mask(self, context: Tensor | None) -> Tensor | None:
        """Return the 0/1 mask in `context`, of shape (..., features), or None unless `masked`."""
        if self.masked:
            context = self._check_context(context, get_parameter(self, "A"))
        return reference.get_mask(context, self.features, self.masked)

    def get_weights(self) -> list[Tensor]:
        """Return the tensors that the flow depends on, in the order of `_ops/weight_layout.py`."""
        modules = get_submodules(self)
        quadratic = get_parameter(self, "A")
        weights = [
            quadratic if self.factored else (quadratic + quadratic.T) / 2,
            get_parameter(modules["c"], "weight"),
            get_parameter(modules["w"], "weight"),
        ]
        for layer in get_submodules(get_submodules(modules["N"])["layers"]).values():
            weights += [get_parameter(layer, "weight"), get_parameter(layer, "bias")]
        return weights

    def get_published_weights(self) -> dict[str, Tensor]:
        """Return the weights, after any parametrization, as `from_published` takes them."""
        named = {get_weight_name(i): weight for i, weight in enumerate(self.get_weights())}
        return {name: tensor.detach() for name, tensor in (named | {"c.bias": self.c.bias}).items()}

    def prepare_inputs(
        self, x: Tensor, context: Tensor | None, t: Tensor | None = None, name: str = "x"
    ) -> tuple[Inputs, torch.Size]:
        """Check and broadcast `x`, `context` and `t`; return them as rows, and their batch shape.

        `name` is the name of `x` in error messages.
        """
        weights = self.get_weights()
        if torch.is_grad_enabled():
            # The flow does not depend on `c.bias`, but DistributedDataParallel needs its gradient.
            bias = get_parameter(get_submodules(self)["c"], "bias")
            weights[LINEAR_INDEX] = torch.add(weights[LINEAR_INDEX], bias, alpha=0)
        x = check_tensor(name, x, self.features, weights[0])
        batch_shape = x.shape[:-1]
        if context is None and t is None and len(batch_shape) == 1 and not self.context:
            return Inputs(x, None, None, weights), batch_shape
        context = self._check_context(context, weights[0])
        if context is not None:
            batch_shape = _broadcast_batch_shapes(name, batch_shape, "context", context.shape[:-1])
        if t is not None:
            batch_shape = _broadcast_batch_shapes(name, batch_shape, "t", t.shape)
            t = t.expand(batch_shape).reshape(-1)
        if context is not None:
            context = _flatten_batch(context, batch_shape)
        return Inputs(_flatten_batch(x, batch_shape), context, t, weights), batch_shape

    def _check_context(self, context: Tensor | None, like: Tensor) -> Tensor | None:
        if context is None and self.context:
            raise InputValueError(
                f"the model is conditional: pass context of shape (..., {self.context})"
            )
        if context is not None and not self.context:
            raise InputValueError("context was given, but the model was built with context=0")
        return None if context is None else check_tensor("context", context, self.context, like)

    def _prepare_points(
        self, x: Tensor, t: Tensor | float, context: Tensor | None
    ) -> tuple[Inputs, torch.Size]:
        like = get_parameter(self, "A")
        if not isinstance(t, Tensor):
            t = like.new_full((), check_number("t", t))
        # Like a Python number, a tensor without dimensions adapts to the other operands.
        t = check_tensor("t", t, None, like) if t.ndim else t.to(like)
        return self.prepare_inputs(x, context, t)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        record_metadata(destination, prefix, quadratic=self.quadratic, masked=self.masked)

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, metadata: Any, *arguments: Any
    ) -> None:
        """Reject another `quadratic` or `masked`, which the shapes of the weights may not show."""
        for name, value in (("quadratic", self.quadratic), ("masked", self.masked)):
            if (saved := metadata.get(name, value)) != value:
                raise RuntimeError(
                    f"the state_dict has {name}={saved!r}, but the model has {value!r}"
                )
        super()._load_from_state_dict(state_dict, prefix, metadata, *arguments)

    def extra_repr(self) -> str:
        return (
            f"features={self.features}, hidden={self.hidden}, layers={self.layers}, "
            f"context={self.context}{', masked=True' if self.masked else ''}"
        )


def _broadcast_batch_shapes(
    name: str, batch_shape: torch.Size, other_name: str, other: torch.Size
) -> torch.Size:
    if not other or (len(batch_shape) == len(other) and batch_shape == other):
        return batch_shape
    for size, other_size in zip(reversed(batch_shape), reversed(other), strict=False):
        if size != other_size and size != 1 and other_size != 1:
            raise InputValueError(
                f"the batch shapes of {name}, {tuple(batch_shape)}, and of {other_name}, "
                f"{tuple(other)}, do not broadcast"
            )
    return torch.broadcast_shapes(batch_shape, other)


def _flatten_batch(tensor: Tensor, batch_shape: torch.Size) -> Tensor:
    if tensor.ndim == 2 and len(batch_shape) == 1 and tensor.shape[0] == batch_shape[0]:
        return tensor
    return tensor.expand(*batch_shape, tensor.shape[-1]).reshape(-1, tensor.shape[-1])


def _assign_weights(module: nn.Module, state_dict: Mapping[str, Tensor]) -> None:
    """Check `state_dict`, and assign copies of its tensors to `module`, built on meta."""
    expected = module.state_dict()
    if set(state_dict) != set(expected):
        missing, extra = set(expected) - set(state_dict), set(state_dict) - set(expected)
        raise InputValueError(f"the weights lack {sorted(missing)} and have extra {sorted(extra)}")
    first = next(iter(expected))
    for name, tensor in state_dict.items():
        if not isinstance(tensor, Tensor) or tensor.shape != expected[name].shape:
            actual = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
            raise InputValueError(
                f"{name} must have shape {tuple(expected[name].shape)}; got {actual}"
            )
    for name, tensor in state_dict.items():
        if tensor.dtype not in FLOAT_TYPES or tensor.dtype != state_dict[first].dtype:
            raise InputTypeError(
                f"weights must be all float32 or all float64; {name} is {tensor.dtype}"
            )
    copies = {
        name: tensor.detach().clone(memory_format=torch.contiguous_format)
        for name, tensor in state_dict.items()
    }
    module.load_state_dict(copies, assign=True)
