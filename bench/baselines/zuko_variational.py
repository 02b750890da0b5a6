"""zuko's flows, trained by the reparametrized ELBO with Adam.

Each flow's transform is applied to the noise, so a sample and its density take one pass. For an
autoregressive flow that is the inverted form: an inverted MAF is an IAF.
"""

from collections.abc import Callable

import torch
import zuko
from torch import Tensor, nn

from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._training.loop import TrainingLoop
from otflow_ext._training.optimizer import step_optimizer

BATCH_SIZE, LEARNING_RATE, SCHEDULE_POWER, MAX_GRADIENT_NORM = 256, 0.01, 2, 3.0
ANNEALING_FRACTION, INITIAL_INVERSE_TEMPERATURE = 0.5, 0.02
SIZES = {"transforms": 3, "hidden_features": (64, 64)}
FLOWS: dict[str, Callable[[int], zuko.flows.Flow]] = {
    "IAF": lambda features: zuko.flows.MAF(features, **SIZES),
    "inverted NSF": lambda features: zuko.flows.NSF(features, **SIZES),
    "RealNVP": lambda features: zuko.flows.NICE(features, **SIZES | {"transforms": 4}),
    "inverted NAF": lambda features: zuko.flows.NAF(features, **SIZES | {"transforms": 2}),
}


class VariationalBaseline(nn.Module):
    """The flow `name`, then a learned scale and shift, because splines act only within ±5."""

    def __init__(self, name: str, features: int) -> None:
        super().__init__()
        self.flow = FLOWS[name](features)
        self.shift, self.log_scale = (nn.Parameter(torch.zeros(features)) for _ in range(2))

    def sample_with_log_prob(self, row_count: int) -> tuple[Tensor, Tensor]:
        noise = torch.randn(row_count, len(self.shift))
        y, logdet = self.flow.transform().call_and_ladj(noise)
        log_prob = compute_normal_log_prob(noise) - logdet - self.log_scale.sum()
        return y * self.log_scale.exp() + self.shift, log_prob

    def maximize_elbo(
        self, log_density: Callable[[Tensor], Tensor], is_annealed: bool, loop: TrainingLoop
    ) -> None:
        """With `is_annealed`, the target's exponent rises to 1, which helps to keep its modes."""
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        for _ in loop:
            remainder = max(0, 1 - loop.spent_fraction / ANNEALING_FRACTION)
            exponent = INITIAL_INVERSE_TEMPERATURE**remainder if is_annealed else 1
            x, log_prob = self.sample_with_log_prob(BATCH_SIZE)
            loss = (log_prob - exponent * log_density(x)).mean()
            learning_rate = LEARNING_RATE * loop.learning_rate_factor**SCHEDULE_POWER
            step_optimizer(optimizer, loss, learning_rate, MAX_GRADIENT_NORM)
