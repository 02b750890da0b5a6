"""The result of `fit_log_density`, and its model file."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from otflow_ext._models.encoder import EncodedRows
from otflow_ext._models.model_file import ModelRecord, write_model
from otflow_ext._tabular.fitted_flow import FittedFlow, pack_fitted_flow
from otflow_ext._tabular.flow_file import unpack_fitted_flow
from otflow_ext._tabular.transforms.encoder import RowDecoder, TableEncoder
from otflow_ext._tabular.transforms.staged_encoder import StagedEncoder
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._variational.coupling import AffineCouplings
from otflow_ext._variational.report import REPORT_SCHEMA, VariationalReport

REPORT_KEY = "report"  # in a file's fit metadata; only a `VariationalFlow` has it


@dataclasses.dataclass(eq=False)
class CouplingEncoder(StagedEncoder):
    """A `TableEncoder` followed by `couplings`."""

    couplings: AffineCouplings = dataclasses.field(kw_only=True)

    def _apply_stage(self, rows: EncodedRows, is_training_batch: bool) -> EncodedRows:
        y, logdet = self.couplings(rows.x.to(self._dtype))
        return EncodedRows(y.to(rows.x.dtype), rows.context, rows.logdet + logdet.double())

    def _prepare_inverse_stage(
        self, context: Tensor, dtype: torch.dtype
    ) -> tuple[None, RowDecoder]:
        return None, lambda y: self.couplings.inverse(y.to(self._dtype))

    @property
    def _dtype(self) -> torch.dtype:
        return self.couplings.shift.dtype


class VariationalFlow(FittedFlow):
    """The result of `fit_log_density`: a `FittedFlow` with affine coupling layers in its encoder.

    Attributes:
        report: The ELBO, log Z and the effective sample size at the end of the fit.
        notes: The warnings about `report`.
        history: As for `fit`, with the negative ELBO for each NLL.
    """

    report: VariationalReport

    def save(self, path: AnyPath) -> None:
        """`FittedFlow.save`, including `report`."""
        record = pack_fitted_flow(self)
        metadata = {**(record.fit_metadata or {}), REPORT_KEY: REPORT_SCHEMA.to_dict(self.report)}
        write_model(path, record._replace(fit_metadata=metadata))

    def _create_conditional_transforms(self, *arguments: Any) -> None:
        super()._create_conditional_transforms(*arguments)
        self.couplings = AffineCouplings(self.potential.features).to(self.potential.A.dtype)

    def _create_encoder(self, *arguments: Any) -> TableEncoder:
        return CouplingEncoder(*arguments, couplings=self.couplings)


def unpack_variational_flow(record: ModelRecord) -> VariationalFlow:
    """Builds the flow that `record` describes, checking the shape and dtype of every tensor."""
    metadata = dict(record.fit_metadata or {})
    report = REPORT_SCHEMA.from_dict(metadata.pop(REPORT_KEY))
    flow = unpack_fitted_flow(record._replace(fit_metadata=metadata), VariationalFlow)
    assert isinstance(flow, VariationalFlow)
    flow.report = report
    return flow
