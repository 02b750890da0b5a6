"""Loads a saved flow or transport map."""

from torch import nn

from otflow_ext._models.flow import OTFlow
from otflow_ext._models.model_file import ModelRecord, read_model
from otflow_ext._serialization.container import read_format_name
from otflow_ext._tabular.embedding.flow import attach_embedding
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.flow_file import unpack_fitted_flow
from otflow_ext._transport import transport_file
from otflow_ext._transport.transport import Transport
from otflow_ext._utils.atomic_write import AnyPath
from otflow_ext._utils.errors import InputValueError, wrap_file_errors
from otflow_ext._variational.flow import REPORT_KEY, unpack_variational_flow


def load(path: AnyPath, *, embedding: nn.Module | None = None) -> OTFlow | Transport:
    """Read a flow or a transport map from a file, without running any code in the file.

    Args:
        path: A file written by a `save` method, by `fit` or by the OT-Flow authors' code.
        embedding: For a model from `fit(..., embedding=module)`, a module of that architecture.
            The result has a copy of it, with the saved weights.

    Returns:
        The flow on the CPU, in its saved dtype. A model from `fit` is a `FittedFlow`, and
        one from `fit_log_density` is a `VariationalFlow`. The result of `fit_transport` is
        a `Transport`.
    """
    if read_format_name(path) != transport_file.FORMAT:
        return load_flow(path, embedding)
    with wrap_file_errors("load", path, TypeError, ValueError, AttributeError):
        _reject_embedding(embedding)
        return Transport(transport_file.read_transport(path))


def load_flow(path: AnyPath, embedding: nn.Module | None = None) -> OTFlow:
    """`load` for a caller that needs a flow."""
    # Format version 1 has no checksum, so its metadata can hold values of any type.
    with wrap_file_errors("load", path, TypeError, ValueError):
        if read_format_name(path) == transport_file.FORMAT:
            raise InputValueError("it is a transport map, which has no density")
        record = read_model(path)
        flow = _unpack_flow(record)
        if isinstance(flow, FittedFlow) and flow.description.embedded_shape is not None:
            return attach_embedding(flow, record, embedding)
        _reject_embedding(embedding)
        return flow


def _reject_embedding(embedding: nn.Module | None) -> None:
    if embedding is not None:
        raise InputValueError("embedding was given, but the model was fitted without one")


def _unpack_flow(record: ModelRecord) -> OTFlow:
    if record.fit_metadata is not None:
        is_variational = REPORT_KEY in record.fit_metadata
        return (unpack_variational_flow if is_variational else unpack_fitted_flow)(record)
    flow = OTFlow.from_potential(record.potential)
    if record.settings is not None:
        flow.tolerance, flow.max_steps = record.settings.tolerance, record.settings.max_steps
    return flow
