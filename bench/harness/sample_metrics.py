"""Measures of how closely synthetic rows resemble real ones, independent of the package."""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.neighbors import NearestNeighbors

FOLD_COUNT = 5
# A point mass has at least this share of the rows, and this multiple of any other value's share.
MIN_POINT_MASS_SHARE, MIN_POINT_MASS_RATIO = 0.02, 3


def compute_detection_auc(samples: pd.DataFrame, held_out: pd.DataFrame) -> float:
    """Returns the cross-validated AUC of default boosted trees that separate the two frames."""
    rows = pd.concat([samples, held_out], ignore_index=True)
    rows = rows.astype(dict.fromkeys(held_out.select_dtypes(exclude="number"), "category"))
    is_sample = np.arange(len(rows)) < len(samples)
    classifier = HistGradientBoostingClassifier(random_state=0)
    folds = StratifiedKFold(FOLD_COUNT, shuffle=True, random_state=0)
    aucs = cross_val_score(
        classifier, rows, is_sample, scoring="roc_auc", cv=folds, error_score="raise"
    )
    return aucs.mean().item()


def compute_nearest_distances(rows: pd.DataFrame, train: pd.DataFrame) -> np.ndarray:
    """Returns the Euclidean distance from each of `rows` to its nearest row in `train`.

    Numbers are standardized. A different category adds 1 to the squared distance, and so does a
    number that is missing in one of the two rows, where it is taken as the column's mean.
    """
    both, numbers = pd.concat([train, rows], ignore_index=True), train.select_dtypes("number")
    standardized = (both[numbers.columns] - numbers.mean()) / numbers.std()
    parts = [standardized.fillna(0), standardized.isna()]
    for name in train.columns.difference(numbers.columns):
        parts.append(pd.get_dummies(both[name], dummy_na=True) / np.sqrt(2))
    train_points, points = np.split(np.hstack(parts, dtype=float), [len(train)])
    distances, _ = NearestNeighbors(n_neighbors=1).fit(train_points).kneighbors(points)
    return distances[:, 0]


def compute_negative_share(samples: pd.DataFrame, train: pd.DataFrame) -> float:
    """Returns the share of `samples` with a negative value in a column where `train` has none."""
    minima = train.select_dtypes("number").min()
    return (samples[minima.index[minima >= 0]] < 0).any(axis=1).mean().item()


def find_point_masses(train: pd.DataFrame) -> dict[str, float]:
    """Returns the most frequent value of each numeric column where that value is a point mass."""
    point_masses = {}
    for name, column in train.select_dtypes("number").items():
        shares = column.value_counts() / len(column)
        if shares.iloc[0] >= max(MIN_POINT_MASS_SHARE, MIN_POINT_MASS_RATIO * shares.iloc[1]):
            point_masses[name] = float(shares.index[0])
    return point_masses
