"""SOAP (Vyas et al., 2024, arXiv:2409.11321): Adam in the eigenbasis of Shampoo's preconditioner.

For a gradient G, the *factors* L and R are moving averages of GGᵀ and GᵀG, and the *bases* Q_L and
Q_R approximate their eigenvectors. Adam's moments are those of Q_Lᵀ G Q_R.

The weights are small, so the time of an update is mostly the overhead of its torch calls. This
implementation handles only matrices and vectors, with one call for each matrix product.
"""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any, Self

import torch
from torch import Tensor

from otflow_ext._utils.torch_compat import (
    add_to_tensors,
    divide_tensors,
    lerp_tensors,
    multiply_tensors,
    scale_tensors,
    sqrt_tensors,
)

_BETA1, _BETA2, _EPSILON = 0.95, 0.99, 1e-8  # `_BETA2` also averages the factors.


class Soap:
    """Updates matrices and vectors, with the members of `torch.optim.Optimizer` that training uses.

    It is not a subclass, because that class imports torch's compiler, which takes over a second.

    Args:
        groups: Dicts with the keys "params" and, before the first `step`, "lr". The optional
            "lr_scale" and "decay_scale" multiply the step and `weight_decay`.
        weight_decay: Decoupled, as in AdamW.
        precondition_frequency: The number of updates between two refinements of the bases.
        precondition_1d: Whether to precondition vectors as well as matrices.
        max_factor_size: The length above which an axis is not preconditioned.
    """

    def __init__(
        self,
        groups: Iterable[dict[str, Any]],
        weight_decay: float,
        *,
        precondition_frequency: int = 20,
        precondition_1d: bool = False,
        max_factor_size: float = math.inf,
    ) -> None:
        self.param_groups: list[dict[str, Any]] = [
            group | {"params": list(group["params"])} for group in groups
        ]
        self.weight_decay, self.precondition_frequency = weight_decay, precondition_frequency
        self.precondition_1d, self.max_factor_size = precondition_1d, max_factor_size
        self.step_count = 0
        self._parameters: list[Tensor] = [p for group in self.param_groups for p in group["params"]]
        self._states: dict[Tensor, _ParameterState] = {}

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def step(self) -> None:
        """Updates each parameter with a gradient. Its first gradient only initializes the bases."""
        self.update_parameters(self.get_bias_correction())
        self.finish_step()

    def get_bias_correction(self) -> float:
        """Returns Adam's factor for the learning rate of the next update."""
        count = max(1, self.step_count)
        return math.sqrt(1 - _BETA2**count) / (1 - _BETA1**count)

    @torch.no_grad()
    def update_parameters(self, bias_correction: float | Tensor) -> None:
        """The part of `step` that a CUDA graph can capture, once the bases are initialized.

        For that, `bias_correction` and each group's "lr" must be tensors on the device.
        """
        updates = []
        for group in self.param_groups:
            step_size, decay = -group["lr"] * bias_correction, 1.0
            if "lr_scale" in group:
                step_size = step_size * group["lr_scale"]
            if self.weight_decay:
                decay = 1 - group["lr"] * (self.weight_decay * group.get("decay_scale", 1))
            for parameter in group["params"]:
                if (gradient := parameter.grad) is None:
                    continue
                if state := self._states.get(parameter):
                    updates.append((parameter, gradient, state, step_size, decay))
                else:
                    self._states[parameter] = _ParameterState.create(
                        gradient, self.precondition_1d, self.max_factor_size
                    )
        if updates:
            self._apply_updates(*zip(*updates, strict=True))

    @torch.no_grad()
    def finish_step(self) -> None:
        """The rest of `step`: counts it, and periodically refines the bases in place."""
        if self.step_count and self.step_count % self.precondition_frequency == 0:
            for parameter, state in self._states.items():
                if parameter.grad is not None:
                    state.refine_bases()
        self.step_count += 1

    def _apply_updates(
        self,
        parameters: tuple[Tensor, ...],
        gradients: tuple[Tensor, ...],
        states: tuple["_ParameterState", ...],
        step_sizes: tuple[Any, ...],
        decays: tuple[Any, ...],
    ) -> None:
        rotated_gradients = list(map(_ParameterState.rotate_to_bases, states, gradients))
        first_moments = [state.first_moment for state in states]
        second_moments = [state.second_moment for state in states]
        lerp_tensors(first_moments, rotated_gradients, 1 - _BETA1)
        squares = multiply_tensors(rotated_gradients, rotated_gradients)
        lerp_tensors(second_moments, squares, 1 - _BETA2)
        denominators = sqrt_tensors(second_moments)
        add_to_tensors(denominators, _EPSILON)
        directions = divide_tensors(first_moments, denominators)

        for parameter, gradient, state, step_size, direction in zip(
            parameters, gradients, states, step_sizes, directions, strict=True
        ):
            if isinstance(step_size, Tensor):  # As `alpha`, it would be read on the host.
                parameter.addcmul_(state.rotate_from_bases(direction), step_size)
            else:
                parameter.add_(state.rotate_from_bases(direction), alpha=step_size)
            state.update_factors(gradient)
        if self.weight_decay:
            scale_tensors(parameters, decays)

    def state_dict(self) -> dict[str, Any]:
        """Returns the state, without copying its tensors; see docs/file-formats.md."""
        states = {
            index: self._states[parameter].to_dict()
            for index, parameter in enumerate(self._parameters)
            if parameter in self._states
        }
        return {"state": states, "param_groups": [{"step": self.step_count}]}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        """Copies `saved`, a result of `state_dict`, to the devices of the parameters."""
        self.step_count = saved["param_groups"][0].get("step", 0)
        self._states = {
            self._parameters[index]: _ParameterState.from_dict(state, self._parameters[index])
            for index, state in saved["state"].items()
        }


@dataclasses.dataclass(slots=True)
class _ParameterState:
    """`factors` and `bases` are indexed by axis, and omit an axis that is not preconditioned."""

    first_moment: Tensor  # Both moments are in the coordinates of the bases.
    second_moment: Tensor
    factors: dict[int, Tensor]
    bases: dict[int, Tensor]

    @classmethod
    def create(cls, gradient: Tensor, precondition_1d: bool, max_size: float) -> Self:
        """Returns zero moments, and the factors and eigenvectors of the first `gradient`."""
        shape = gradient.shape if gradient.ndim == 2 or precondition_1d else ()
        factors = {
            axis: gradient.new_zeros(n, n) for axis, n in enumerate(shape) if 1 < n <= max_size
        }
        state = cls(torch.zeros_like(gradient), torch.zeros_like(gradient), factors, {})
        state.update_factors(gradient)
        for axis, factor in factors.items():
            # In float32, `eigh` can fail to converge on a matrix of low rank.
            state.bases[axis] = torch.linalg.eigh(factor.double()).eigenvectors.flip(1).to(factor)
        return state

    def update_factors(self, gradient: Tensor) -> None:
        if not self.factors:
            return
        matrix = gradient if gradient.ndim == 2 else gradient[:, None]
        transposed = matrix.t()
        for axis, factor in self.factors.items():
            operands = (transposed, matrix) if axis else (matrix, transposed)
            factor.addmm_(*operands, beta=_BETA2, alpha=1 - _BETA2)

    def refine_bases(self) -> None:
        """Takes one step of orthogonal iteration, in the order of descending eigenvalues."""
        first_moment = self.rotate_from_bases(self.first_moment)
        for axis, factor in self.factors.items():
            product = factor @ self.bases[axis]
            order = (self.bases[axis] * product).sum(0).argsort(descending=True)
            self.second_moment.copy_(self.second_moment.index_select(axis, order))
            self.bases[axis].copy_(torch.linalg.qr(product.index_select(1, order)).Q)
        self.first_moment.copy_(self.rotate_to_bases(first_moment))

    def rotate_to_bases(self, tensor: Tensor) -> Tensor:
        for axis, basis in self.bases.items():
            tensor = torch.mm(tensor, basis) if axis else torch.matmul(basis.t(), tensor)
        return tensor

    def rotate_from_bases(self, tensor: Tensor) -> Tensor:
        for axis, basis in self.bases.items():
            tensor = torch.mm(tensor, basis.t()) if axis else torch.matmul(basis, tensor)
        return tensor

    def to_dict(self) -> dict[str, Any]:
        axes = range(self.first_moment.ndim)
        return {
            "rotated_exp_avg": self.first_moment,
            "exp_avg_sq": self.second_moment,
            "GG": [self.factors.get(axis, []) for axis in axes],
            "Q": [self.bases.get(axis, []) for axis in axes],
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any], parameter: Tensor) -> Self:
        def copy_tensor(tensor: Tensor) -> Tensor:
            return tensor.to(parameter, copy=True)

        # A saved 1 × 1 basis is ±1, which has no effect on the update.
        factors, bases = (
            {axis: copy_tensor(matrix) for axis, matrix in enumerate(saved[key]) if len(matrix) > 1}
            for key in ("GG", "Q")
        )
        first_moment = saved["rotated_exp_avg" if "rotated_exp_avg" in saved else "exp_avg"]
        state = cls(copy_tensor(first_moment), copy_tensor(saved["exp_avg_sq"]), factors, bases)
        if "exp_avg" in saved:  # Older files have the first moment in the parameter's coordinates.
            state.first_moment = state.rotate_to_bases(state.first_moment)
        return state
