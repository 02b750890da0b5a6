"""Trains an embedding through a table that holds only the indices of its inputs."""

import hashlib
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn

from otflow_ext._models.row_weights import convert_row_weights
from otflow_ext._tabular.embedding.module import (
    ContextEmbedding,
    convert_context,
    copy_module,
    run_module,
)
from otflow_ext._training.distributed import DistributedContext
from otflow_ext._utils.arrays import MAX_COLUMNS, Matrix
from otflow_ext._utils.errors import InputTypeError, InputValueError
from otflow_ext._utils.seeding import seed_global_generators

ROW_INDEX_COLUMN = 0
_CHUNK_ROW_COUNT = 256
# An untrained network's outputs vary little, and scaling them up would multiply its learning rate.
_MIN_OUTPUT_SCALE = 0.5
_MIN_INPUT_DEVIATION = 0.03  # below which there is a note; relative to a mean that exceeds 1


class EmbeddedContext(NamedTuple):
    """The arguments `embedding`, before training, and `context` of `fit`."""

    embedding: ContextEmbedding
    rows: Tensor
    notes: list[str]

    @classmethod
    @torch.no_grad()
    def create(
        cls, module: Any, context: Any, weights: Any, seed: int, device: torch.device
    ) -> Self:
        """Copies `module` to the CPU, and standardizes the outputs that it gives on `device`."""
        module = copy_module(module).to(device)
        _check_trainable(module)
        if context is None:
            raise InputValueError("embedding needs a context, but context is None")
        rows = convert_context(context).detach()
        if not (rows.ndim and rows.numel()):
            raise InputValueError(f"context must have rows; got the shape {tuple(rows.shape)}")
        indices = torch.arange(len(rows))
        if weights is not None:
            indices = indices[convert_row_weights(weights, (len(rows),), "weights").cpu() > 0]
        with seed_global_generators(seed, device):  # for lazy layers
            chunks = (rows[chunk].to(device) for chunk in indices.split(_CHUNK_ROW_COUNT))
            outputs = torch.cat([_compute_initial_outputs(module, c).cpu() for c in chunks])
            _compute_initial_outputs(module, rows[indices[:1]].to(device))  # as for one observation
        if len(invalid := indices[~outputs.isfinite().all(1)]):
            raise InputValueError(
                f"embedding gives NaN or infinite values for {len(invalid)} rows of context, "
                f"the first of which is row {int(invalid[0])}"
            )
        embedding = ContextEmbedding(module.cpu(), [*rows.shape[1:]], outputs.shape[1])
        deviations, embedding.shift = torch.std_mean(outputs.double(), 0, correction=0)
        # Without weights to train, there is no learning rate to multiply.
        is_trained = any(weight.requires_grad for weight in module.parameters())
        embedding.scale = torch.where(deviations > 0, deviations, 1)
        embedding.scale = embedding.scale.clamp(min=is_trained * _MIN_OUTPUT_SCALE)
        notes = _describe_scale(rows[indices[:_CHUNK_ROW_COUNT]]) if is_trained else []
        return cls(embedding.eval(), rows, notes)

    def create_placeholder(self) -> Matrix:
        """Returns a context of the embedding's width that is zero, except for each row's index."""
        placeholder = np.zeros((len(self.rows), self.embedding.width))
        placeholder[:, ROW_INDEX_COLUMN] = np.arange(len(self.rows))
        return placeholder

    def fill_placeholder(
        self, embedding: ContextEmbedding | None, context: Tensor, *, is_training: bool = False
    ) -> Tensor:
        """Returns `context` with the outputs of `embedding`, a copy in training, in its place."""
        assert embedding is not None
        indices = context[:, ROW_INDEX_COLUMN].long().to(self.rows.device)
        embedding.train(is_training)
        with torch.set_grad_enabled(is_training):
            chunks = indices.split(len(indices) if is_training else _CHUNK_ROW_COUNT)
            outputs = torch.cat([embedding(self.rows.index_select(0, c)) for c in chunks])
            return torch.cat([outputs.to(context), context[:, embedding.width :]], 1)

    def move_rows(self, device: torch.device) -> Self:
        return self._replace(rows=self.rows.to(device))

    def compute_digest(self) -> bytes:
        """Hashes the rows and the embedding's shapes. A resumed fit replaces its weights."""
        shapes = [(name, *t.shape) for name, t in self.embedding.state_dict().items()]
        frozen = [name for name, p in self.embedding.named_parameters() if not p.requires_grad]
        digest = hashlib.sha256(repr((shapes, frozen, self.embedding.input_shape)).encode())
        digest.update(self.rows.cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        return digest.digest()


def _check_trainable(module: nn.Module) -> None:
    if any(p.requires_grad and p.dtype == torch.float16 for p in module.parameters()):
        raise InputTypeError(
            "the gradients of a float16 embedding overflow; pass embedding.float()"
        )
    lookups = (m for m in module.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    if any(lookup.sparse for lookup in lookups):
        raise InputValueError("embedding must have dense gradients; build it with sparse=False")


def _describe_scale(rows: Tensor) -> list[str]:
    """Returns a note if the values of `rows` vary too little for a network to learn from."""
    values = rows[rows.isfinite()].double()
    if len(values) < 2 or values.std() >= _MIN_INPUT_DEVIATION * values.mean().abs().clamp(min=1):
        return []
    return [
        f"the context is {values.mean():.3g} ± {values.std():.2g}, and an embedding learns slowly "
        "unless its inputs are standardized"
    ]


def _compute_initial_outputs(module: nn.Module, rows: Tensor) -> Tensor:
    try:
        outputs = run_module(module, rows)
    except (RuntimeError, IndexError) as error:
        raise InputValueError(
            f"embedding fails on a batch of context of shape {tuple(rows.shape)}: {error}"
        ) from error
    if not 0 < outputs.shape[1] < MAX_COLUMNS:
        raise InputValueError(
            f"embedding must give 1 to {MAX_COLUMNS - 1} values a row; got {outputs.shape[1]}"
        )
    return outputs


def copy_buffers(
    source: ContextEmbedding | None, target: ContextEmbedding | None, group: DistributedContext
) -> None:
    """Gives `target` the running statistics that `source` has on rank 0."""
    assert source is not None and target is not None
    values = group.broadcast_result(lambda: [buffer.cpu() for buffer in source.buffers()])
    for buffer, value in zip(target.buffers(), values, strict=True):
        buffer.copy_(value)
