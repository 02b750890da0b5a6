"""Creates the initial flow: a Gaussian with the location and the scale of the fitted mixture."""

import math

import torch
from torch import Tensor

from otflow_ext._models.potential import Potential
from otflow_ext._tabular.fit_metadata import FitMetadata
from otflow_ext._tabular.history import History
from otflow_ext._tabular.table_schema import TableDescription, TableSchema
from otflow_ext._tabular.transforms.column_selection import ColumnSelection
from otflow_ext._tabular.transforms.learned_transform import LearnedTransform
from otflow_ext._tabular.transforms.standardizer import UNBOUNDED, Standardizer
from otflow_ext._training.step_controller import MIN_TRAINING_STEPS
from otflow_ext._utils.arrays import make_positional_names
from otflow_ext._variational.flow import VariationalFlow
from otflow_ext._variational.target import Target

_KNOT_COUNT = 3  # The splines are not trained, and stay the identity.
_QUANTILE_LEVELS = (0.16, 0.5, 0.84)  # of a normal: its mean, and one standard deviation each side
_OUTLIER_DISTANCE = 3.0  # in standardized units
_MAX_RESIDUAL_VARIANCE = 5.0
_MIN_EIGENVALUE = 1e-14  # of the standardized covariance; the limit of float64


def create_initial_flow(
    target: Target, x: Tensor, weights: Tensor, hidden: int, layers: int, is_gaussian: bool
) -> VariationalFlow:
    """Returns a flow on the CPU, whose encoder whitens the rows `x` with the given `weights`.

    Unless `is_gaussian`, the whitening removes only strong correlations.
    """
    x, weights, bounds = x.cpu(), weights.cpu(), target.bounds.cpu()
    features, dtype_name = x.shape[1], str(target.dtype).removeprefix("torch.")
    names = make_positional_names(features)
    schemas = TableSchema.from_names(names, dtype_name), TableSchema.from_names([], "float64")
    metadata = FitMetadata(
        columns=names,
        context_columns=[],
        notes=[],
        history=History(),
        training_steps=MIN_TRAINING_STEPS,
        data_dtype_name=dtype_name,
        is_bounded=bool(bounds.isfinite().any()),
        knot_count=_KNOT_COUNT,
        table=TableDescription(*schemas, [], [], numeric_only=True),
    )
    selection = ColumnSelection(features, 0, features)
    selection.selected_indices, selection.bounds = torch.arange(features), bounds.clone()
    selection.slopes.fill_diagonal_(1)
    selection.set_grids({})
    flow = VariationalFlow(Potential(features, hidden, layers).float(), selection, metadata)
    _fit_standardizer(flow.encoder.standardizer, x, weights, bounds)
    u, _ = flow.encoder.standardizer(x)
    is_finite = u.isfinite().all(1)  # A row can round to a bound.
    _fit_whitening(flow.encoder.learned_transform, u[is_finite], weights[is_finite], is_gaussian)
    return flow


def _fit_standardizer(
    standardizer: Standardizer, x: Tensor, weights: Tensor, bounds: Tensor
) -> None:
    columns, order = x.T.contiguous().sort()
    levels = x.new_tensor(_QUANTILE_LEVELS).repeat(len(columns), 1)
    indices = torch.searchsorted(weights[order].cumsum(1), levels)
    lower, median, upper = columns.gather(1, indices).T
    # Between two equal modes the median is arbitrary, so only a bounded column uses it.
    standardizer.shift = torch.where(bounds.isfinite().any(0), median, (lower + upper) / 2)
    standardizer.scale = (upper - lower) / 2
    scaled_bounds = (bounds - standardizer.shift) / standardizer.scale
    standardizer.bounds = scaled_bounds.clamp(-UNBOUNDED, UNBOUNDED)
    # Opposite a single bound the tail is logarithmic, since such a column is often log-normal.
    # The threshold grows with the distance to the bound, so a distant bound has no effect.
    signs = x.new_tensor([[-1], [1]])
    thresholds = signs * (1 + 2 * scaled_bounds.flip(0).abs())
    standardizer.tail_thresholds = torch.where(bounds.isinf(), thresholds, signs * math.inf)


def _fit_whitening(
    transform: LearnedTransform, u: Tensor, weights: Tensor, is_gaussian: bool
) -> None:
    """Uses the symmetric whitening, which changes the meaning of each coordinate least."""
    if not is_gaussian:  # A few wide components would dominate the covariance.
        weights = weights / (u.abs().amax(1) / _OUTLIER_DISTANCE).clamp(min=1) ** 4
    weights = weights / weights.sum()
    transform.mean = weights @ u
    centered = u - transform.mean
    eigenvalues, basis = torch.linalg.eigh(centered.T * weights @ centered)
    if not is_gaussian:
        # The mixture's weak correlations are mostly noise, and whitening them would mix the
        # coordinates that the couplings scale separately.
        residuals = eigenvalues.clamp(1 / _MAX_RESIDUAL_VARIANCE, _MAX_RESIDUAL_VARIANCE)
        eigenvalues = eigenvalues / residuals
    transform.whitening = basis * eigenvalues.clamp(min=_MIN_EIGENVALUE).rsqrt() @ basis.T
    transform.marginal.initialize_knots(u, torch.ones_like(transform.mean))
    radii = (centered @ transform.whitening).norm(dim=1, keepdim=True)
    transform.radial.initialize_knots(radii, radii.new_ones(1))
    transform.radial.knots[0, 0] = 0
