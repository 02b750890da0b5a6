"""The step check of `fit`, and the class that applies it in a user's training loop."""

from typing import Any

import torch
from torch import Tensor

from otflow_ext._models.flow import OTFlow
from otflow_ext._models.integrate import solve_fixed_step
from otflow_ext._training.step_control import StepPolicy, evaluate_step_doubling
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.validation import MAX_STEPS, check_count, check_number

MIN_TRAINING_STEPS, MAX_TRAINING_STEPS = 3, 64
# A model can learn to exploit too few steps in a few dozen iterations.
STEP_CHECK_INTERVAL, STEP_CHECK_ROW_COUNT = 16, 64


def compute_fixed_step_log_prob(
    flow: OTFlow, x: Tensor, context: Tensor | None, steps: int, nodes: int
) -> Tensor:
    """Returns the log-density of inputs of `flow.potential`, with `nodes` Gauss nodes.

    Training's random nodes are unbiased, so callers choose enough `nodes` to isolate the error
    that `steps` causes.
    """
    return solve_fixed_step(
        flow.potential,
        x,
        context,
        steps=steps,
        nodes=nodes,
        backend=flow.backend,
        add_base_log_prob=True,
    ).logdet


def compute_step_errors(flow: OTFlow, x: Tensor, context: Tensor | None, steps: int) -> Tensor:
    """Returns the change in each row's log-density when `steps` is doubled, at most 1."""
    coarse, fine = evaluate_step_doubling(
        lambda count: compute_fixed_step_log_prob(flow, x, context, count, steps + 2), steps
    )
    return (coarse - fine).abs().nan_to_num(1).clamp(max=1)


class StepController:
    """Chooses the `steps` of `flow.loss` during training, by the rule that `fit` uses.

    Every 16 calls it doubles the step count on 64 rows of the batch. It adds steps if that changes
    the log-densities by over 0.05 nats on average, and removes some below 0.002 nats.

    Args:
        flow: The model in training.
        min_steps, max_steps: The limits of the step count, which starts at `min_steps`.

    >>> flow, batch = OTFlow(2), torch.randn(100, 2)
    >>> controller = StepController(flow)
    >>> flow.loss(batch, steps=controller.choose_steps(batch)).backward()
    >>> controller.steps
    3
    """

    def __init__(
        self,
        flow: OTFlow,
        *,
        min_steps: int = MIN_TRAINING_STEPS,
        max_steps: int = MAX_TRAINING_STEPS,
    ) -> None:
        if not isinstance(flow, OTFlow):
            raise InputTypeError(f"flow must be an OTFlow; got {type(flow).__name__}")
        min_steps = check_count("min_steps", min_steps, 1, MAX_STEPS // 2)
        max_steps = check_count("max_steps", max_steps, min_steps, MAX_STEPS // 2)
        self._flow, self._policy = flow, StepPolicy(min_steps, min_steps, max_steps)
        self._call_count = 0

    @property
    def steps(self) -> int:
        """The current step count."""
        return self._policy.steps

    def choose_steps(self, x: Tensor, context: Tensor | None = None) -> int:
        """Return the step count for the batch `x`. Call it once in each iteration."""
        if self._call_count % STEP_CHECK_INTERVAL == 0:
            self._check_steps(x, context)
        self._call_count += 1
        return self.steps

    def state_dict(self) -> dict[str, Any]:
        """Return the numbers from which `load_state_dict` resumes."""
        error = self._policy.smoothed_error
        return {"steps": self.steps, "step_error": error, "calls": self._call_count}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Continue from `state`, a result of `state_dict`."""
        if state.keys() != self.state_dict().keys():
            raise InputValueError(f"state needs the keys {[*self.state_dict()]}; got {[*state]}")
        policy = self._policy
        policy.steps = check_count("steps", state["steps"], policy.min_steps, policy.max_steps)
        policy.smoothed_error = check_number("step_error", state["step_error"])
        self._call_count = check_count("calls", state["calls"], 0, 2**63 - 1)

    @torch.no_grad()
    def _check_steps(self, x: Tensor, context: Tensor | None) -> None:
        flow = self._flow
        if (encoder := flow._get_encoder()) is not None:
            x, context, _ = encoder.encode(x, context, flow.potential.A.dtype)
        (x, context, _, _), _ = flow.potential.prepare_inputs(x, context)
        # More steps would not help a row that is not finite.
        is_finite = (x if context is None else torch.cat([x, context], 1)).isfinite().all(1)
        if len(rows := is_finite.nonzero()[:STEP_CHECK_ROW_COUNT, 0]):
            context = None if context is None else context[rows]
            errors = compute_step_errors(flow, x[rows], context, self.steps)
            self._policy.update_steps(float(errors.mean()))
