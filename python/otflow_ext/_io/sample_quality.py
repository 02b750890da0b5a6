"""Measures how distinguishable samples are from real rows, and how close they lie to them."""

from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict

from otflow_ext._io.comparison import HeldOutRows
from otflow_ext._utils.arrays import Matrix

MIN_CLASSIFIER_ROWS = 50  # With fewer, the trees' default leaves of 20 rows allow hardly a split.
FOLD_COUNT = 3
_MAX_CATEGORY_COUNT = 255  # of scikit-learn's categorical features; more are split as numbers
_MAX_QUERY_ROWS, _QUERY_BLOCK_ROWS = 1000, 100
_MAX_Z_SCORE = 1e100  # Squares must be finite.

type ColumnMask = NDArray[np.bool_]


class DistanceSummary(NamedTuple):
    """The distances from some rows to their closest records."""

    median: float
    fifth_percentile: float
    copy_fraction: float  # of the rows at distance zero


def compute_classifier_auc(real: Matrix, samples: Matrix, is_category: ColumnMask) -> float:
    """Returns the cross-validated ROC AUC of boosted trees that separate `real` from `samples`.

    Rows with the same index stay in one fold, because they can share their context.
    """
    rows, targets = np.concatenate([real, samples]), np.repeat([0, 1], [len(real), len(samples)])
    groups = np.concatenate([np.arange(len(real)), np.arange(len(samples))])
    level_counts = np.array([len(np.unique(column)) for column in rows.T])
    is_categorical = is_category & (level_counts <= _MAX_CATEGORY_COUNT)
    classifier = HistGradientBoostingClassifier(categorical_features=is_categorical, random_state=0)
    scores = cross_val_predict(
        classifier, rows, targets, groups=groups, cv=GroupKFold(FOLD_COUNT), method="predict_proba"
    )
    return float(roc_auc_score(targets, scores[:, 1]))


def summarize_closest_records(
    samples: Matrix, held_out: HeldOutRows, is_category: ColumnMask
) -> tuple[DistanceSummary, DistanceSummary]:
    """Returns the distances to `held_out.reference` of `samples`, and those of `held_out.rows`.

    Only the first `len(is_category)` columns count. A numeric column adds its squared difference
    in standard deviations to the squared distance. Another category adds 1, and so does a missing
    value against a present one; it is also compared as the column's mean.
    """
    reference, *queries = (
        rows[:, : len(is_category)]
        for rows in (held_out.reference, samples[:_MAX_QUERY_ROWS], held_out.rows[:_MAX_QUERY_ROWS])
    )
    embedded_reference, *embedded = _embed_rows([reference, *queries], is_category)
    excludes_self = False, held_out.source == "leave-one-out"
    summaries = []
    for rows, is_excluded in zip(embedded, excludes_self, strict=True):
        distances = _compute_closest_distances(rows, embedded_reference, is_excluded)
        median, low = np.quantile(distances, [0.5, 0.05])
        summaries.append(DistanceSummary(median, low, float(np.mean(distances == 0))))
    return summaries[0], summaries[1]


class _EmbeddedRows(NamedTuple):
    z_scores: torch.Tensor  # of the numeric columns, with 0 for a missing value
    codes: torch.Tensor  # the categories, and which numeric values are missing


def _embed_rows(tables: list[Matrix], is_category: ColumnMask) -> list[_EmbeddedRows]:
    """Standardizes all `tables` by the first."""
    numeric = np.ma.masked_invalid(tables[0][:, ~is_category])
    magnitude = abs(numeric).max(0).filled(0).clip(np.finfo(np.float64).tiny)
    mean, scale = (numeric / magnitude).mean(0).filled(0), (numeric / magnitude).std(0).filled(0)
    has_missing = np.any([np.isnan(table).any(0) for table in tables], 0) & ~is_category
    embedded = []
    for table in tables:
        with np.errstate(over="ignore"):
            z_scores = (table[:, ~is_category] / magnitude - mean) / np.where(scale > 0, scale, 1)
        z_scores = np.nan_to_num(z_scores).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE)
        categories = np.nan_to_num(table[:, is_category], nan=np.finfo(np.float64).max)
        codes = np.column_stack([categories, np.isnan(table[:, has_missing])])
        embedded.append(_EmbeddedRows(torch.from_numpy(z_scores), torch.from_numpy(codes)))
    return embedded


def _compute_closest_distances(
    rows: _EmbeddedRows, reference: _EmbeddedRows, excludes_self: bool
) -> Matrix:
    """With `excludes_self`, row i is reference row i, which is left out of its search."""
    distances, reference_codes = [], reference.codes.T.contiguous()
    for indices in torch.arange(len(rows.codes)).split(_QUERY_BLOCK_ROWS):
        z_scores, codes = rows.z_scores[indices], rows.codes[indices]
        squares = torch.cdist(z_scores, reference.z_scores).square_()
        for column, reference_column in zip(codes.T, reference_codes, strict=True):
            squares += column[:, None] != reference_column
        if excludes_self:
            squares[range(len(indices)), indices] = torch.inf
        # `cdist` expands the squares, so its distance between equal rows is not exactly zero.
        closest = squares.argmin(1)
        exact_squares = (z_scores - reference.z_scores[closest]).square().sum(1)
        distances.append((exact_squares + (codes != reference.codes[closest]).sum(1)).sqrt())
    return torch.cat(distances).numpy()
