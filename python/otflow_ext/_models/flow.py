"""The normalizing flow."""

from collections.abc import Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from otflow_ext._models.calibration import find_fixed_steps
from otflow_ext._models.distributions import FlowDistribution, FlowTransform
from otflow_ext._models.encoder import Encoder
from otflow_ext._models.integrate import compute_loss, solve_flow
from otflow_ext._models.model_file import ModelRecord, SolverSettings, write_model
from otflow_ext._models.potential import Potential
from otflow_ext._ops.backend import check_backend
from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._ops.types import DEFAULT_TOLERANCE
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.errors import InputTypeError
from otflow_ext._utils.torch_compat import get_submodules
from otflow_ext._utils.validation import MAX_STEPS, check_count, check_positive, check_tensor

_DEFAULT_LOSS_STEPS = 8
_MIN_MAX_STEPS = 8


class OTFlow(nn.Module):
    """A continuous normalizing flow from data at t = 0 to a standard normal at t = 1.

    The methods share these arguments:

    - `x`, `z`: data and noise, of shape (..., features).
    - `context`: conditioning vectors, whose batch shape broadcasts against that of `x` or `z`.
    - `steps`: a fixed number of RK4 steps, or None to control the error of each row.
    - `shape`, `generator`: the batch shape of samples, and the source of their noise.

    Args:
        features, hidden, layers, context: The sizes of the `Potential`.
        masked: Whether the last `features` columns of `context` are a mask. A coordinate whose
            entry is 0 keeps its value, is left out of the density, and is 0 in a sample.
        tolerance: The error allowed in each log-density, in nats. End points get a tenth of it.
        max_steps: A row that needs more is returned as NaN, with a `ConvergenceWarning`.
        backend: "fused", "reference", or "auto" for the kernels wherever they can run.

    >>> flow = OTFlow(2, hidden=16)
    >>> flow.loss(torch.randn(64, 2)).backward()
    >>> flow.log_prob(flow.sample((5,))).shape
    torch.Size([5])
    """

    def __init__(
        self,
        features: int,
        hidden: int = 64,
        layers: int = 2,
        context: int = 0,
        *,
        masked: bool = False,
        tolerance: float = DEFAULT_TOLERANCE,
        max_steps: int = 4096,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        self.potential = Potential(features, hidden, layers, context, masked=masked)
        self.tolerance, self.max_steps, self.backend = tolerance, max_steps, backend

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "tolerance":
            value = check_positive(name, value)
        elif name == "max_steps":
            value = check_count(name, value, _MIN_MAX_STEPS, MAX_STEPS)
        elif name == "backend":
            check_backend(value)
        super().__setattr__(name, value)

    @classmethod
    def from_potential(cls, potential: Potential, **settings: Any) -> Self:
        """Return a flow that shares `potential`. `settings` are the constructor's keywords."""
        with torch.device("meta"):
            flow = cls(1, 1, **settings)
        flow.potential = potential
        return flow

    @classmethod
    def from_published(cls, state_dict: Mapping[str, Tensor]) -> Self:
        """Copy `state_dict`, in the OT-Flow authors' layout, keeping its dtype and device."""
        return cls.from_potential(Potential.from_published(state_dict))

    @property
    def features(self) -> int:
        """The number of columns of the data."""
        encoder = self._get_encoder()
        return self.potential.features if encoder is None else len(encoder.columns)

    @property
    def noise_features(self) -> int:
        """The number of columns of the noise."""
        return self.potential.features

    def forward(
        self, x: Tensor, context: Tensor | None = None, steps: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map the data `x` to noise. Returns z and log |det ∂z/∂x|."""
        z, logdet = self._solve(x, context, steps, to_noise=True)
        return z, logdet

    def inverse(
        self, z: Tensor, context: Tensor | None = None, steps: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Map the noise `z` to data. Returns x and log |det ∂x/∂z|."""
        x, logdet = self._solve(z, context, steps, to_noise=False)
        return x, logdet

    def generate(
        self, z: Tensor, context: Tensor | None = None, steps: int | None = None
    ) -> Tensor:
        """Map the noise `z` to data, without computing the log-determinant."""
        x, _ = self._solve(z, context, steps, to_noise=False, return_logdet=False)
        return x

    def log_prob(
        self, x: Tensor, context: Tensor | None = None, steps: int | None = None
    ) -> Tensor:
        """Return the log-density of each row of `x`. It is deterministic, in training mode too."""
        _, log_prob = self._solve(x, context, steps, to_noise=True, add_base_log_prob=True)
        return log_prob

    def rsample(
        self,
        shape: Sequence[int] = (),
        context: Tensor | None = None,
        steps: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Return differentiable samples of shape (*shape, *context batch shape, features)."""
        return self.generate(self._sample_noise(shape, context, generator), context, steps)

    def sample(
        self,
        shape: Sequence[int] = (),
        context: Tensor | None = None,
        steps: int | None = None,
        generator: torch.Generator | None = None,
    ) -> Tensor:
        """Like `rsample`, without gradients. A `FittedFlow` also rounds its quantized columns."""
        with torch.no_grad():
            x, encoder = self.rsample(shape, context, steps, generator), self._get_encoder()
            return x if encoder is None else encoder.round_samples(x, context)

    def rsample_and_log_prob(
        self,
        shape: Sequence[int] = (),
        context: Tensor | None = None,
        steps: int | None = None,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Return differentiable samples, as `rsample` does, and their log-densities."""
        z = self._sample_noise(shape, context, generator)
        if steps is not None:
            x, logdet = self.inverse(z, context, steps)
            return x, compute_normal_log_prob(z, self._get_mask(context)) - logdet
        # Where the density is steep, the solver's error in `x` changes the log-density by more
        # than `tolerance`. So score the returned `x`, not the exact image of `z`.
        x = self.generate(z, context)
        return x, self.log_prob(x, context)

    def loss(
        self,
        x: Tensor,
        context: Tensor | None = None,
        steps: int | None = None,
        likelihood_weight: float = 100.0,
        hjb_weight: float = 15.0,
        *,
        trace: str = "random",
        nodes: int | None = None,
        weights: Any = None,
    ) -> Tensor:
        """Return the training loss: the mean over the rows of transport cost, NLL and HJB residual.

        Args:
            steps: The fixed step count, 8 by default.
            likelihood_weight, hjb_weight: The weights of the NLL and the HJB residual.
            trace, nodes: As for `integrate`. Random nodes come from torch's global generator.
            weights: The non-negative weight of each row in the mean, with the batch shape of the
                rows. Their scale has no effect, and a row of weight 0 may hold any values.
        """
        return compute_loss(
            self.potential,
            x,
            context,
            steps=_DEFAULT_LOSS_STEPS if steps is None else steps,
            likelihood_weight=likelihood_weight,
            hjb_weight=hjb_weight,
            trace=trace,
            nodes=nodes,
            tolerance=self.tolerance,
            backend=self.backend,
            weights=weights,
        )

    def distribution(
        self, context: Tensor | None = None, steps: int | None = None
    ) -> FlowDistribution:
        """Return the flow as a `Distribution` with the batch shape of `context`."""
        return FlowDistribution(self, context, steps)

    def transform(self, context: Tensor | None = None, steps: int | None = None) -> FlowTransform:
        """Return the `Transform` from noise to data, as `TransformedDistribution` takes it."""
        return FlowTransform(self, context, steps)

    def calibrate_steps(
        self, x: Tensor, context: Tensor | None = None, *, sampling: bool = False
    ) -> int:
        """Return the fewest fixed steps that meet `tolerance` on every row of `x`.

        With `sampling`, the count is for generating these rows from their noise, not for scoring
        them. Other rows may need more steps.
        """
        return find_fixed_steps(self, x, context, sampling)

    def save(self, path: AnyPath) -> None:
        """Write one safetensors file to `path`, atomically. `otflow_ext.load` reads it."""
        settings = SolverSettings(self.tolerance, self.max_steps)
        write_model(path, ModelRecord(self.potential, settings))

    def extra_repr(self) -> str:
        return f"tolerance={self.tolerance}, max_steps={self.max_steps}, backend={self.backend!r}"

    def _get_encoder(self) -> Encoder | None:
        """Return the map from data to the potential's inputs, or None if they are the same."""
        return None

    def _get_mask(self, context: Tensor | None) -> Tensor | None:
        """Return the mask of the noise. With an encoder, `context` is not the potential's."""
        return self.potential.get_mask(context) if self._get_encoder() is None else None

    def _sample_noise(
        self, shape: Sequence[int], context: Tensor | None, generator: torch.Generator | None
    ) -> Tensor:
        if not isinstance(shape, Sequence) or not all(
            hasattr(size, "__index__") and size >= 0 for size in shape
        ):
            raise InputTypeError(f"shape must be a tuple of sizes, such as (100,); got {shape!r}")
        weight, encoder = self.potential.A, self._get_encoder()
        if encoder is not None:
            context = encoder.convert_context(context)
        elif context is not None:
            check_tensor("context", context, None, weight)
        size = (*shape, *(() if context is None else context.shape[:-1]), self.noise_features)
        if generator is None:
            noise = torch.randn(size, dtype=weight.dtype, device=weight.device)
        else:
            noise = torch.randn(size, generator=generator, dtype=weight.dtype, device=weight.device)
        mask = self._get_mask(context)
        return noise if mask is None else torch.where(mask == 0, 0, noise)

    def _solve(
        self,
        start: Tensor,
        context: Tensor | None,
        steps: int | None,
        to_noise: bool,
        return_logdet: bool = True,
        add_base_log_prob: bool = False,
    ) -> Any:
        """Return the two results of `solve_flow`, from `start` to noise or to data."""
        return solve_flow(
            get_submodules(self)["potential"],
            start,
            context,
            t0=0.0 if to_noise else 1.0,
            t1=1.0 if to_noise else 0.0,
            steps=steps,
            max_steps=self.max_steps,
            tolerance=self.tolerance,
            backend=self.backend,
            return_logdet=return_logdet,
            add_base_log_prob=add_base_log_prob,
            name="x" if to_noise else "z",
        )
