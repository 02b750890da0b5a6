"""The training loss, and the per-row scores that control training."""

import contextlib
import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor, nn

from otflow_ext._models.encoder import EncodedRows
from otflow_ext._models.integrate import solve_fixed_step
from otflow_ext._ops.adaptive_step import ConvergenceWarning
from otflow_ext._ops.backend import should_use_fused
from otflow_ext._ops.loss import compute_loss_and_log_prob
from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._ops.types import LossOptions
from otflow_ext._tabular.batches import Dataset
from otflow_ext._tabular.embedding.training import EmbeddedContext
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._training.distributed import DistributedContext
from otflow_ext._training.step_controller import compute_fixed_step_log_prob, compute_step_errors
from otflow_ext._utils.devices import is_asynchronous

_LIKELIHOOD_WEIGHT = 100.0  # of the NLL, relative to the transport and HJB costs
_MIN_SUBTRACTED_ROW_WEIGHT = 0.01  # Subtraction multiplies a row's rounding error by 1 / weight.


def compute_outlier_nll(features: int) -> float:
    """Returns the NLL, in standardized units, above which a row counts as an outlier."""
    return 30.0 + 3 * features


class Objective(nn.Module):
    """The training loss of `flow`, as the module that `DistributedDataParallel` needs."""

    def __init__(
        self, flow: FittedFlow, dropout_rate: float = 0.0, embedded: EmbeddedContext | None = None
    ) -> None:
        super().__init__()
        self.flow, self.dropout_rate, self.embedded = flow, dropout_rate, embedded

    def forward(
        self, x: Tensor, context: Tensor, node_fractions: Tensor, steps: int
    ) -> tuple[Tensor, Tensor]:
        """Returns the sums over the rows of a `Batch` of the loss and of the detached NLL."""
        flow = self.flow
        if self.embedded is not None:
            context = self.embedded.fill_placeholder(flow.embedding, context, is_training=True)
        with contextlib.ExitStack() as stack:
            if (network := flow._get_context_network()) is not None:
                stack.enter_context(network.enable_dropout(self.dropout_rate, node_fractions[:, 0]))
            encoded = flow.encoder.encode_selected(x, context, flow.potential.A.dtype)
        batch = _EncodedBatch(encoded.x, encoded.context, node_fractions.to(encoded.x.dtype))
        # `_sum_losses_in_one_pass` reads the row weights on the host, which would stall a GPU.
        use_one_pass = not is_asynchronous(x.device) and should_use_fused(flow.backend, encoded.x)
        result = _sum_losses_in_one_pass(flow, batch, steps) if use_one_pass else None
        loss_sum, log_prob, row_weights = result or _sum_losses(flow, batch, steps)
        nll_sum = -(log_prob + encoded.logdet.detach()).sum()
        return loss_sum - (row_weights * encoded.logdet).sum(), nll_sum


class _EncodedBatch(NamedTuple):
    x: Tensor
    context: Tensor | None
    node_fractions: Tensor

    def select_rows(self, mask: Tensor) -> "_EncodedBatch":
        context = None if self.context is None else self.context[mask]
        return _EncodedBatch(self.x[mask], context, self.node_fractions[mask])


class _LatentLoss(NamedTuple):
    """The loss of an `_EncodedBatch`, without the encoder's log-determinant."""

    weighted_sum: Tensor  # in nats
    log_prob: Tensor  # of each row, detached
    row_weights: Tensor


def _compute_row_weights(log_prob: Tensor, features: int) -> Tensor:
    """Returns 1 for a row, or less for an outlier, so that no row dominates the gradient."""
    nll = -features * math.log(2 * math.pi) / 2 - log_prob  # for an outlier, about |z|² / 2
    return (nll / compute_outlier_nll(features)).clamp(min=1).reciprocal()


def _compute_row_losses(
    flow: FittedFlow, batch: _EncodedBatch, steps: int
) -> tuple[Tensor, Tensor]:
    """Returns each row's loss in nats, and its detached log-density."""
    solution = solve_fixed_step(
        flow.potential,
        batch.x,
        batch.context,
        steps=steps,
        trace="random",
        nodes=batch.node_fractions.shape[1],
        fractions=batch.node_fractions,
        backend=flow.backend,
        add_base_log_prob=True,
        return_costs=True,
    )
    costs = (solution.transport + solution.hjb) / _LIKELIHOOD_WEIGHT
    return costs - solution.logdet, solution.logdet.detach()


def _sum_losses(flow: FittedFlow, batch: _EncodedBatch, steps: int) -> _LatentLoss:
    losses, log_prob = _compute_row_losses(flow, batch, steps)
    row_weights = _compute_row_weights(log_prob, flow.potential.features)
    return _LatentLoss((row_weights * losses).sum(), log_prob, row_weights)


def _sum_losses_in_one_pass(
    flow: FittedFlow, batch: _EncodedBatch, steps: int
) -> _LatentLoss | None:
    """Computes `_sum_losses` with the loss kernel, which forms each Jacobian once, not twice.

    That kernel needs the row weights before the solve. So this gives each row a weight of 1, then
    subtracts the excess of the outliers. Returns None if that subtraction would be inaccurate.
    """
    potential, (row_count, nodes) = flow.potential, batch.node_fractions.shape
    inputs, _ = potential.prepare_inputs(batch.x, batch.context)
    options = LossOptions(potential.factored, steps, "random", nodes, _LIKELIHOOD_WEIGHT, 1.0)
    mean_loss, log_prob = compute_loss_and_log_prob(
        inputs._replace(times=batch.node_fractions), options._replace(masked=potential.masked)
    )
    loss_sum = mean_loss * (row_count / _LIKELIHOOD_WEIGHT)
    row_weights = _compute_row_weights(log_prob, potential.features)
    if not (min_row_weight := float(row_weights.min())) >= _MIN_SUBTRACTED_ROW_WEIGHT:
        return None
    if min_row_weight < 1:
        is_outlier = row_weights < 1
        losses, _ = _compute_row_losses(flow, batch.select_rows(is_outlier), steps)
        loss_sum = loss_sum - ((1 - row_weights[is_outlier]) * losses).sum()
    return _LatentLoss(loss_sum, log_prob, row_weights)


@torch.no_grad()
def compute_step_error(
    flow: FittedFlow, rows: Dataset, steps: int, distributed: DistributedContext
) -> float:
    """Returns the mean change in log-density when `steps` is doubled, at most 1 for each row."""
    x, context, _ = _encode_shard(flow, rows, distributed)
    errors = compute_step_errors(flow, x, context, steps)
    return float(distributed.all_reduce_sum(errors.sum())) / len(rows.x)


@torch.no_grad()
def compute_initial_nll(flow: FittedFlow, rows: Dataset, device: torch.device) -> Tensor:
    """Returns each row's NLL, on the CPU, for a `flow` on `device` whose potential is zero."""
    x, context = (tensor.to(device) for tensor in rows)
    encoded = flow.encoder.encode_selected(x, context, flow.potential.A.dtype)
    mask = flow.potential.get_mask(encoded.context)
    return -(compute_normal_log_prob(encoded.x, mask) + encoded.logdet).cpu()


@torch.no_grad()
def compute_validation_nll(
    flow: FittedFlow, rows: Dataset, steps: int | None, distributed: DistributedContext
) -> Tensor:
    """Returns each row's NLL on the CPU, in `steps` fixed steps, or for None with error control."""
    encoded = _encode_shard(flow, rows, distributed)
    if steps is None:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            log_prob = flow.latent_flow.log_prob(encoded.x, encoded.context)
    else:
        log_prob = compute_fixed_step_log_prob(flow, encoded.x, encoded.context, steps, 2 * steps)
    nll = torch.zeros(len(rows.x), dtype=torch.float64)
    distributed.get_shard(nll).copy_(-(log_prob + encoded.logdet))
    return distributed.all_reduce_sum(nll)


def _encode_shard(flow: FittedFlow, rows: Dataset, distributed: DistributedContext) -> EncodedRows:
    x, context = (distributed.get_shard(tensor).to(distributed.device) for tensor in rows)
    return flow.encoder.encode_selected(x, context, flow.potential.A.dtype)
