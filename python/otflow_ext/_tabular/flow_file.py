"""Builds the right kind of `FittedFlow`, for a new fit or from a model file's content."""

from collections.abc import Callable

import torch

from otflow_ext._models.model_file import ModelRecord
from otflow_ext._models.potential import Potential
from otflow_ext._tabular.discrete.model import get_latent_sizes
from otflow_ext._tabular.fit_metadata import DATA_DTYPES, FitMetadata
from otflow_ext._tabular.fitted_flow import FittedFlow, get_encoder_tensors
from otflow_ext._tabular.mixed_flow import MixedFlow
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._utils.errors import InputValueError


def create_fitted_flow(
    potential: Potential, selection: ColumnSelection, metadata: FitMetadata
) -> FittedFlow:
    return (MixedFlow if metadata.table.fields else FittedFlow)(potential, selection, metadata)


def unpack_fitted_flow(
    record: ModelRecord, create_flow: Callable[..., FittedFlow] = create_fitted_flow
) -> FittedFlow:
    """Build the flow that `record` describes, checking the shape and dtype of every tensor."""
    potential, metadata = record.potential, FitMetadata.from_dict(record.fit_metadata or {})
    if metadata.data_dtype_name not in DATA_DTYPES:
        raise InputValueError(f"dtype must be float32 or float64; got {metadata.data_dtype_name!r}")
    table, selected_count = metadata.table, potential.features
    if table.fields:
        selected_count = sum(len(field.columns) for field in table.fields)
    expected_sizes = get_latent_sizes(table, selected_count)
    if (sizes := (potential.features, potential.context, potential.masked)) != expected_sizes:
        raise InputValueError(
            f"the potential needs (features, context, masked) = {(*expected_sizes,)}; got {sizes}"
        )
    with torch.device("meta"):
        selection = ColumnSelection(
            len(metadata.columns), len(metadata.context_columns), selected_count
        )
        if "layout.sample_limits" in record.fit_tensors:
            selection.sample_limits = torch.empty_like(selection.bounds)
        flow = create_flow(potential, selection, metadata)
    for key, expected in get_encoder_tensors(flow).items():
        actual = record.fit_tensors.get(key)
        # The networks have the dtype of the potential.
        dtype = potential.A.dtype if expected.dtype == torch.float32 else expected.dtype
        if actual is None or (actual.shape, actual.dtype) != (expected.shape, dtype):
            raise InputValueError(f"{key} must be {dtype} of shape {tuple(expected.shape)}")
    flow.load_state_dict(record.fit_tensors, strict=False, assign=True)
    if not set(selection.selected_indices.tolist()) <= set(range(flow.features)):
        raise InputValueError(f"layout.kept must hold column indices below {flow.features}")
    assert record.settings is not None
    flow.tolerance, flow.max_steps = record.settings.tolerance, record.settings.max_steps
    return flow.to(potential.A.dtype)
