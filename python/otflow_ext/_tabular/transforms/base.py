"""The base classes and the functions that the transforms share."""

from collections.abc import Callable
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn


class ConstantsModule(nn.Module):
    """A module with tensors that follow from its arguments. They move with it, but are no state."""

    _constant_names: tuple[str, ...] = ()

    def register_constants(self, dtype: Any, **arrays: Any) -> None:
        """Set each attribute in `arrays` to a CPU tensor of the NumPy type `dtype`."""
        self._constant_names += tuple(arrays)
        for name, array in arrays.items():
            setattr(self, name, torch.from_numpy(np.array(array, dtype)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self._constant_names:
            setattr(self, name, fn(getattr(self, name)))
        return super()._apply(fn, recurse)


class Float64Module(ConstantsModule):
    """A module that `.to` moves but does not cast, because float32 cannot resolve 1.7e9 ± 100."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        def keep_dtype(tensor: Tensor) -> Tensor:
            converted = fn(tensor)
            return converted if converted.dtype == tensor.dtype else tensor.to(converted.device)

        return super()._apply(keep_dtype, recurse)

    def register_zero_buffers(self, **shapes: tuple[int, ...]) -> None:
        for name, shape in shapes.items():
            self.register_buffer(name, torch.zeros(shape, dtype=torch.float64))


def clamp_columns(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Return `x.clamp(low, high)` in a form that exports: ONNX clamps only to scalar limits."""
    if torch.compiler.is_exporting():
        return torch.where(x < low, low, torch.where(x > high, high, x))
    return x.clamp(low, high)


def sum_columns(terms: Tensor, mask: Tensor | None) -> Tensor:
    """Return the sum of each row of `terms`, over the columns where `mask`, if any, is true."""
    return (terms if mask is None else torch.where(mask, terms, 0)).sum(-1)
