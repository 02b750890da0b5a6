"""A density estimator for the package sbi. `otflow_ext` imports this module only on request."""

import contextlib
import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from otflow_ext._models.flow import OTFlow
from otflow_ext._models.integrate import solve_fixed_step
from otflow_ext._ops.loss import combine_costs
from otflow_ext._tabular.discrete.networks import EMBEDDING_WIDTH
from otflow_ext._tabular.transforms.context_network import (
    ContextNetwork,
    choose_dropout_rate,
)
from otflow_ext._training.optimizer import update_ema
from otflow_ext._training.step_controller import StepController
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.validation import MAX_LAYERS, MAX_WIDTH, check_count

try:
    from sbi.neural_nets import DensityConfigBase
    from sbi.neural_nets.estimators import ConditionalDensityEstimator
    from sbi.utils.nn_utils import get_numel
    from sbi.utils.sbiutils import build_z_scored_embedding_net, z_score_parser, z_standardization
except ImportError as error:
    raise ImportError(
        "otflow_ext.sbi needs sbi 0.28.1 or later; install the extra otflow-ext[sbi]"
    ) from error

__all__ = ["OTFlowConfig", "OTFlowEstimator"]

_NETWORK_WIDTH = 48  # fixed, so that any batch builds an estimator that loads a `state_dict`
_LIKELIHOOD_WEIGHT = 100.0  # of the NLL, relative to the transport and HJB costs
# The factors on sbi's learning rate, by submodule of `_ConditionalFlow`.
_RATE_FACTORS = {"flow": 30.0, "conditioner": 30.0, "regression": 3.0}
_DECAY_ITERATIONS, _MIN_DECAY = 1500, 0.1  # of those factors, which decay as 1 / (1 + i / 1500)
_MAX_EMA_ITERATION = 3000  # limits the window of the average, so that it follows a new round


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class OTFlowConfig(DensityConfigBase):  # type: ignore[misc]
    """The `density_estimator` of sbi's `NPE` or `NLE`, for an `OTFlowEstimator`.

    Args:
        z_score_input, z_score_condition, embedding_net: As for sbi's own configs. Each estimator
            trains a copy of `embedding_net`.
        hidden, layers: The width and depth of the potential.

    >>> theta, x = torch.randn(100, 2), torch.randn(100, 3)
    >>> OTFlowConfig().build(theta, x).sample((5,), x[:4]).shape
    torch.Size([5, 4, 2])
    """

    hidden: int = dataclasses.field(default=64, kw_only=True)
    layers: int = dataclasses.field(default=3, kw_only=True)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("hidden", self.hidden, 1, MAX_WIDTH)
        check_count("layers", self.layers, 2, MAX_LAYERS)
        if not isinstance(self.embedding_net, nn.Module):
            raise InputTypeError(f"embedding_net must be a Module; got {self.embedding_net!r}")
        if self.extra_kwargs:
            raise InputValueError(f"extra_kwargs must be empty; got {self.extra_kwargs}")

    def build(self, batch_input: Tensor, batch_condition: Tensor) -> "OTFlowEstimator":
        """Return an untrained estimator. The batches determine its shapes and z-scores."""
        if batch_input.ndim != 2:
            raise InputValueError(
                f"the modelled variable must have shape (rows, features); got {batch_input.shape}"
            )
        net = _ConditionalFlow(self, batch_input, batch_condition)
        return OTFlowEstimator(net, batch_input.shape[1:], batch_condition.shape[1:])


class _ConditionalFlow(nn.Module):
    """An affine map and an `OTFlow`, which both depend on the embedding of the condition."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: OTFlowConfig, inputs: Tensor, conditions: Tensor) -> None:
        super().__init__()
        self.embedding_net = build_z_scored_embedding_net(
            conditions, config.z_score_condition, copy.deepcopy(config.embedding_net)
        )
        row_count, features = inputs.shape
        is_z_scored, is_structured = z_score_parser(config.z_score_input)
        moments = z_standardization(inputs, is_structured) if is_z_scored else (0, 1)
        self.register_buffer("mean", inputs.new_zeros(features) + moments[0])
        self.register_buffer("deviation", inputs.new_zeros(features) + moments[1])

        width = get_numel(conditions, self.embedding_net)
        self.conditioner = ContextNetwork(width, features, _NETWORK_WIDTH)
        self.dropout_rate = choose_dropout_rate(row_count, features + width)
        self.regression = nn.Linear(width, features, bias=False)
        nn.init.zeros_(self.regression.weight)  # The affine map starts as the z-score.
        self.flow = OTFlow(features, config.hidden, config.layers, width + EMBEDDING_WIDTH)
        self.step_controller = StepController(self.flow)
        # With a potential that is nearly quadratic in x, training stalls at the best Gaussian.
        input_layer = self.flow.potential.get_submodule("N.layers.0")
        nn.init.normal_(input_layer.get_parameter("weight")[:, :features], std=features**-0.5)
        nn.init.normal_(input_layer.get_parameter("bias"))

    def compute_conditioning(self, conditions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the shift, the log-scale and the flow's context, for each of `conditions`."""
        embedding = self.embedding_net(conditions).flatten(1)
        features = embedding.asinh()  # Simulators' outputs are often heavy-tailed.
        shift, log_scale, learned = (t.to(features) for t in self.conditioner(features))
        return (
            self.mean + self.deviation * (shift + self.regression(embedding)),
            self.deviation.log() + log_scale,
            torch.cat([features, learned], 1),
        )

    def forward(
        self, inputs: Tensor, conditions: Tensor, is_training: bool, is_loss: bool
    ) -> Tensor:
        """Return the log-density of each row, or with `is_loss` its negated training loss.

        `inputs` has one row for each of `conditions`, after an optional sample axis. With
        `is_training` it takes the controller's fixed steps, and else controls the error.
        """
        with contextlib.ExitStack() as stack:
            if is_training:
                row_noise = torch.rand(len(conditions), dtype=torch.float64, device=inputs.device)
                stack.enter_context(self.conditioner.enable_dropout(self.dropout_rate, row_noise))
            shift, log_scale, context = self.compute_conditioning(conditions)
        y, logdet = (inputs - shift) * (-log_scale).exp(), -log_scale.sum(1)
        steps = self.step_controller.choose_steps(y, context) if is_training else None
        if steps is None or not is_loss:
            return self.flow.log_prob(y, context, steps) + logdet
        solution = solve_fixed_step(
            self.flow.potential,
            y,
            context,
            steps=steps,
            trace="random",
            add_base_log_prob=True,
            return_costs=True,
        )
        return logdet - combine_costs(solution, _LIKELIHOOD_WEIGHT, 1) / _LIKELIHOOD_WEIGHT


class OTFlowEstimator(ConditionalDensityEstimator):  # type: ignore[misc]
    """The result of `OTFlowConfig.build`, with the shapes of sbi's density estimators.

    sbi's Adam has one constant learning rate, which is too low for a potential. So it updates
    `scaled_weights`: the weights divided by a factor, which multiplies their rate and decays.
    `net` holds the moving average of the weights. Every call uses that average and error control,
    except `loss` and `log_prob` in training mode with gradients, which count as an iteration.
    """

    net: _ConditionalFlow

    def __init__(
        self, net: _ConditionalFlow, input_shape: torch.Size, condition_shape: torch.Size
    ) -> None:
        super().__init__(net, input_shape, condition_shape)
        self._iteration = 0
        self._weight_names = [name for name, p in net.named_parameters() if p.requires_grad]
        pairs = zip(self._get_averaged_weights(), self._compute_rate_factors(), strict=True)
        self.scaled_weights = nn.ParameterList(weight.detach() / factor for weight, factor in pairs)
        net.requires_grad_(False)

    @property
    def embedding_net(self) -> nn.Module:
        """The z-score of the condition, and the trained copy of the config's `embedding_net`."""
        return self.net.embedding_net

    def log_prob(self, input: Tensor, condition: Tensor) -> Tensor:
        """Return the log-densities, of shape (samples, batch)."""
        return self._score_rows(input, condition, is_loss=False)

    def loss(self, input: Tensor, condition: Tensor) -> Tensor:
        """Return each row's NLL; in training, an unbiased estimate plus OT-Flow's penalties."""
        return -self._score_rows(input[None], condition, is_loss=True)[0]

    @torch.no_grad()
    def sample(self, sample_shape: Sequence[int], condition: Tensor) -> Tensor:
        """Return samples of shape (*sample_shape, batch, features)."""
        self._check_condition_shape(condition)
        conditions = condition.reshape(-1, *self.condition_shape)
        shift, log_scale, context = self.net.compute_conditioning(conditions)
        return shift + log_scale.exp() * self.net.flow.sample(sample_shape, context)

    def get_extra_state(self) -> dict[str, Any]:
        steps, dropout_rate = self.net.step_controller.state_dict(), self.net.dropout_rate
        return {"iteration": self._iteration, "steps": steps, "dropout_rate": dropout_rate}

    def set_extra_state(self, state: dict[str, Any]) -> None:
        self._iteration, self.net.dropout_rate = state["iteration"], state["dropout_rate"]
        self.net.step_controller.load_state_dict(state["steps"])

    def _score_rows(self, input: Tensor, condition: Tensor, is_loss: bool) -> Tensor:
        inputs, conditions, batch_size = self._broadcast_and_align(input, condition)
        if condition.ndim > len(self.condition_shape) + 1:
            rows, conditions = inputs.flatten(0, 1), conditions.flatten(0, 1)
        else:  # Embed each condition once.
            rows, conditions = inputs, condition
        if self.training and torch.is_grad_enabled():
            values = dict(zip(self._get_averaged_weights(), self._start_iteration(), strict=True))
            # With `tie_weights`, a layer that is used twice would not get its parameters back.
            weights = {
                name: values[parameter]
                for prefix, module in self.net.named_modules()
                for name, parameter in module.named_parameters(prefix, False, False)
                if parameter in values
            }
            log_prob = torch.func.functional_call(
                self.net, weights, (rows, conditions, True, is_loss), tie_weights=False
            )
        else:
            log_prob = self.net(rows, conditions, False, is_loss)
        return log_prob.view(len(inputs), batch_size)

    def _start_iteration(self) -> list[Tensor]:
        """Decay the rate factors, update the average, and return the differentiable weights."""
        old_factors = self._compute_rate_factors()
        self._iteration += 1
        weights = []
        for scaled, old_factor, factor in zip(
            self.scaled_weights, old_factors, self._compute_rate_factors(), strict=True
        ):
            scaled.detach().mul_(old_factor / factor)
            weights.append(scaled * factor)
        update_ema(self._get_averaged_weights(), weights, min(self._iteration, _MAX_EMA_ITERATION))
        return weights

    def _get_averaged_weights(self) -> list[Tensor]:
        parameters = dict(self.net.named_parameters())
        return [parameters[name] for name in self._weight_names]

    def _compute_rate_factors(self) -> list[float]:
        """The user's `embedding_net` keeps sbi's rate."""
        decay = max(1 / (1 + self._iteration / _DECAY_ITERATIONS), _MIN_DECAY)
        submodules = (name.partition(".")[0] for name in self._weight_names)
        return [_RATE_FACTORS[key] * decay if key in _RATE_FACTORS else 1.0 for key in submodules]
