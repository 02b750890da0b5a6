"""The base of the encoders that apply a network after `TableEncoder`."""

import abc
import math
from collections.abc import Callable

import torch
from torch import Tensor

from otflow_ext._models.encoder import EncodedRows
from otflow_ext._tabular.transforms.encoder import RowDecoder, TableEncoder


class StagedEncoder(TableEncoder, abc.ABC):
    """A `TableEncoder` followed by an invertible stage, which a subclass defines."""

    @abc.abstractmethod
    def _apply_stage(self, rows: EncodedRows, is_training_batch: bool) -> EncodedRows:
        """Map the finite results of `TableEncoder` to the inputs of the potential."""

    @abc.abstractmethod
    def _prepare_inverse_stage(
        self, context: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor | None, RowDecoder]:
        """`prepare_decode` for the stage alone."""

    def prepare_decode(
        self, context: Tensor, dtype: torch.dtype
    ) -> tuple[Tensor | None, RowDecoder]:
        latent_context, invert_stage = self._prepare_inverse_stage(context, dtype)

        def decode(y: Tensor) -> tuple[Tensor, Tensor]:
            y, stage_logdet = invert_stage(y)
            x, logdet = TableEncoder.decode(self, y, context)
            return x, logdet + stage_logdet

        return latent_context, decode

    def compute_latent_context(self, context: Tensor, dtype: torch.dtype) -> Tensor | None:
        return self._prepare_inverse_stage(context, dtype)[0]

    def decode(self, y: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        _, decode = self.prepare_decode(context, y.dtype)
        return decode(y)

    def freeze_encode(self) -> Callable[[Tensor, Tensor], EncodedRows]:
        encode = super().freeze_encode()
        return lambda x, context: self._apply_stage_to_finite_rows(encode(x, context))

    def freeze_decode(self) -> Callable[[Tensor, Tensor], Tensor]:
        decode_table = super().freeze_decode()

        def decode(y: Tensor, context: Tensor) -> Tensor:
            _, invert_stage = self._prepare_inverse_stage(context, y.dtype)
            return decode_table(invert_stage(y)[0], context)

        return decode

    def _encode(
        self, x: Tensor, context: Tensor, dtype: torch.dtype, is_selected: bool
    ) -> EncodedRows:
        rows = super()._encode(x, context, dtype, is_selected)
        if is_selected:
            return self._apply_stage(rows, is_training_batch=torch.is_grad_enabled())
        return self._apply_stage_to_finite_rows(rows)

    def _apply_stage_to_finite_rows(self, rows: EncodedRows) -> EncodedRows:
        """Keep the NaN of a row without a density out of the gradients of the stage's weights."""
        is_finite = (rows.x.abs() < math.inf).all(-1, keepdim=True)
        rows = rows._replace(x=torch.where(is_finite, rows.x, 0))
        result = self._apply_stage(rows, is_training_batch=False)
        return result._replace(x=torch.where(is_finite, result.x, math.nan))
