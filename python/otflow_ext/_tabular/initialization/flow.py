"""Creates the initial flow, and fits it to complete rows."""

import copy

import numpy as np
import torch
from torch import Tensor

from otflow_ext._models.potential import Potential
from otflow_ext._ops.reference import compute_normal_log_prob
from otflow_ext._tabular.batches import BatchSampler, Dataset, Sample
from otflow_ext._tabular.chunks import map_chunks
from otflow_ext._tabular.discrete.model import get_latent_sizes
from otflow_ext._tabular.embedding.training import ROW_INDEX_COLUMN
from otflow_ext._tabular.fit_metadata import FitMetadata
from otflow_ext._tabular.fitted_flow import FittedFlow
from otflow_ext._tabular.flow_file import create_fitted_flow
from otflow_ext._tabular.history import History
from otflow_ext._tabular.initialization.gaussian import (
    Gaussian,
    factor_covariance,
    regress_on_context,
)
from otflow_ext._tabular.initialization.mixed import reset_mixed_encoder
from otflow_ext._tabular.initialization.sharp_bounds import (
    compute_bound_projection,
    compute_max_scales,
    find_sharp_bound_columns,
    steepen_end_segments,
)
from otflow_ext._tabular.initialization.transforms import (
    fit_standardizers,
    reset_learned_transform,
    select_quantile_rows,
)
from otflow_ext._tabular.objective import compute_initial_nll
from otflow_ext._tabular.preprocessing.columns import Table
from otflow_ext._tabular.preprocessing.weights import count_copies
from otflow_ext._tabular.transforms.mixed_encoder import MixedEncoder
from otflow_ext._training.step_controller import MIN_TRAINING_STEPS
from otflow_ext._utils.seeding import seed_global_generators

_KNOT_COUNT = 33


def create_initial_flow(
    sampler: BatchSampler, hidden: int, layers: int, sharp_bound_columns: list[int] | None = None
) -> tuple[FittedFlow, dict[str, Tensor]]:
    """Returns the Gaussian fit to the training rows, and random weights for its networks.

    `sharp_bound_columns` is that of a resumed fit, or None to choose it from the training rows.
    """
    table, sample = sampler.table, sampler.get_training_set()
    if sharp_bound_columns is None:
        sharp_bound_columns = find_sharp_bound_columns(table, sample.x, sample.context)
    sizes = get_latent_sizes(table.description, table.x.shape[1])
    history = History(
        training_rows=len(sampler.training_indices), validation_rows=len(sampler.validation_indices)
    )
    metadata = FitMetadata(
        columns=table.names,
        context_columns=table.context_names,
        notes=table.notes,
        history=history,
        training_steps=MIN_TRAINING_STEPS,
        data_dtype_name="float32" if table.is_float32 else "float64",
        is_bounded=bool(np.isfinite(np.stack([table.low, table.high])).any()),
        knot_count=_KNOT_COUNT,
        table=table.description._replace(
            seed=sampler.seed if table.weights is None else None,
            sharp_bound_columns=sharp_bound_columns,
        ),
    )
    with seed_global_generators(sampler.seed):
        potential = Potential(sizes.features, hidden, layers, sizes.context, masked=sizes.masked)
        flow = create_fitted_flow(potential.float(), copy.deepcopy(table.selection), metadata)
    initial_weights = {name: weight.detach().clone() for name, weight in flow.named_parameters()}
    reset_to_gaussian(flow, table, sample)
    del initial_weights["warp.marginal.bends"]  # Training starts from the Gaussian fit's splines.
    validation_set = _clear_row_indices(table, sampler.validation_set)
    if table.description.fields:
        nll = compute_initial_nll(flow, validation_set, torch.device("cpu"))
        history.gaussian_nll = float(nll.mean())
    else:
        training_set = _clear_row_indices(table, Dataset(sample.x, sample.context))
        history.gaussian_nll = _compute_baseline_nll(training_set, validation_set)
    flow.embedding = table.embedded_context and table.embedded_context.embedding
    return flow, initial_weights


@torch.no_grad()
def reset_to_gaussian(flow: FittedFlow, table: Table, sample: Sample) -> None:
    """Zeros the weights of `flow`, and fits its buffers and any sharp bounds to `sample`."""
    for name, parameter in flow.named_parameters():
        if not name.startswith("embedding."):
            parameter.zero_()
    encoder, sample = flow.encoder, _clear_row_indices(table, sample)
    if isinstance(encoder, MixedEncoder):
        reset_mixed_encoder(encoder, table, sample)
    else:
        _reset_encoder(flow, table, sample)


def _clear_row_indices[Rows: (Dataset, Sample)](table: Table, rows: Rows) -> Rows:
    """The Gaussian fit ignores an embedding, whose outputs change in training."""
    if table.embedded_context is None:
        return rows
    return rows._replace(context=rows.context.index_fill(1, torch.tensor([ROW_INDEX_COLUMN]), 0))


def _reset_encoder(flow: FittedFlow, table: Table, sample: Sample) -> None:
    encoder, sharp_columns = flow.encoder, flow.description.sharp_bound_columns

    def standardize_rows(x: Tensor, context: Tensor) -> tuple[Tensor, ...]:
        return *encoder.standardizer(x), encoder.standardize_context(context)

    def compute_subset_nll() -> float:
        scaled_x, logdet, scaled_context = map_chunks(standardize_rows, x[subset], context[subset])
        factor = factor_covariance(scaled_x, scaled_context)
        _, residual_factor = regress_on_context(factor, context.shape[1])
        return float(residual_factor.diagonal().abs().log().sum() - logdet.mean())

    x, context, source_indices = sample
    subset = select_quantile_rows(x, context)
    max_scales = compute_max_scales(x[subset], context[subset], sharp_columns)
    fit_standardizers(encoder, table, x[subset], context[subset], compute_subset_nll, max_scales)
    scaled_x, _, scaled_context = map_chunks(standardize_rows, x, context)
    units = torch.cat([encoder.context_standardizer.scale, encoder.standardizer.scale])
    gaussian = Gaussian.fit(scaled_x, scaled_context, units, count_copies(source_indices))
    radii = gaussian.whiten(scaled_x[subset], scaled_context[subset]).norm(dim=1)
    reset_learned_transform(encoder, table, gaussian, scaled_x[subset], radii)
    if sharp_columns:
        bounds = encoder.standardizer.bounds
        steepen_end_segments(encoder.learned_transform.marginal, bounds, sharp_columns)
        projection = compute_bound_projection(gaussian, bounds, sharp_columns)
        flow.conditioner.bound_projection.copy_(projection)


def _compute_baseline_nll(training_set: Dataset, validation_set: Dataset) -> float:
    """Returns the mean NLL of `validation_set` under the maximum-likelihood Gaussian."""
    means = [tensor.mean(0) for tensor in training_set]
    norms = [(tensor - mean).norm(dim=0) for tensor, mean in zip(training_set, means, strict=True)]
    scales = Dataset(*(torch.where(norm > 0, norm, 1) for norm in norms))

    def standardize_rows(rows: Dataset) -> Dataset:
        return Dataset(*map(lambda row, mean, scale: (row - mean).div_(scale), rows, means, scales))

    gaussian = Gaussian.fit(*standardize_rows(training_set))
    whitened = gaussian.whiten(*standardize_rows(validation_set))
    nll = -compute_normal_log_prob(whitened) - torch.linalg.slogdet(gaussian.whitening).logabsdet
    return float(nll.mean() + scales.x.log().sum())
