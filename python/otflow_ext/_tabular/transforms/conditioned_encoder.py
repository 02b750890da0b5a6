"""The encoder of a numeric table whose model has a context network."""

import dataclasses

import torch
from torch import Tensor

from otflow_ext._models.encoder import EncodedRows
from otflow_ext._tabular.chunks import map_checkpointed_chunks
from otflow_ext._tabular.transforms.context_network import ContextNetwork
from otflow_ext._tabular.transforms.encoder import RowDecoder
from otflow_ext._tabular.transforms.staged_encoder import StagedEncoder

_CHUNK_ROW_COUNT = 4096


@dataclasses.dataclass(eq=False)
class ConditionedEncoder(StagedEncoder):
    """Maps the result y of `TableEncoder` to (y + shift) · exp(log_scale), which `network` gives.

    The potential's context is the standardized context, followed by the network's embedding.
    """

    network: ContextNetwork = dataclasses.field(kw_only=True)

    def compute_context_affine(self, context: Tensor) -> tuple[Tensor, Tensor]:
        shift, log_scale, _ = self._run_network(self.standardize_context(context))
        return shift, log_scale

    def _apply_stage(self, rows: EncodedRows, is_training_batch: bool) -> EncodedRows:
        y, scaled_context, logdet = rows
        assert scaled_context is not None
        # A batch is not worth recomputing, and its dropout masks cover all its rows.
        run_network = self.network if is_training_batch else self._run_network
        shift, log_scale, embedding = run_network(scaled_context)
        return EncodedRows(
            ((y + shift) * log_scale.exp()).to(y.dtype),
            _append_embedding(scaled_context, embedding),
            logdet + log_scale.sum(-1),
        )

    def _prepare_inverse_stage(
        self, context: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor, RowDecoder]:
        scaled_context = self.standardize_context(context).to(dtype)
        shift, log_scale, embedding = self._run_network(scaled_context)

        def invert_stage(y: Tensor) -> tuple[Tensor, Tensor]:
            return y / log_scale.exp() - shift, -log_scale.sum(-1)

        return _append_embedding(scaled_context, embedding), invert_stage

    def _run_network(self, scaled_context: Tensor) -> tuple[Tensor, ...]:
        return map_checkpointed_chunks(self.network, _CHUNK_ROW_COUNT, scaled_context)


def _append_embedding(scaled_context: Tensor, embedding: Tensor) -> Tensor:
    return torch.cat([scaled_context, embedding.to(scaled_context.dtype)], -1)
