"""A scikit-learn density estimator. The package imports this module only on request."""

import warnings
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from otflow_ext._models.row_weights import convert_row_weights
from otflow_ext._tabular.fit import INTERRUPT_WARNING, fit
from otflow_ext._tabular.preprocessing.bounds import Bounds
from otflow_ext._tabular.preprocessing.column_types import ColumnTypes
from otflow_ext._utils.arrays import convert_to_frame, normalize_input
from otflow_ext._utils.validation import check_count

__all__ = ["OTFlowDensity"]


class OTFlowDensity(DensityMixin, BaseEstimator):  # type: ignore[misc]
    """`otflow_ext.fit` with the interface of scikit-learn's `KernelDensity`.

    Args:
        seconds, iterations, bounds, column_types, hidden, layers, batch_size, learning_rate,
            device, backend: As for `otflow_ext.fit`.
        numeric_only: As for `otflow_ext.fit`, except that missing values and text are errors.
        random_state: Its `seed`; or a `RandomState`, or None for NumPy's, to draw one from.

    Attributes:
        flow_: The `FittedFlow`.
        n_features_in_, feature_names_in_: The number of columns, and their names if `X` had any.

    >>> X = np.random.default_rng(0).normal(size=(300, 2))
    >>> OTFlowDensity(iterations=20).fit(X).sample(5).shape
    (5, 2)
    """

    # For an estimator that was pickled without these parameters.
    backend, numeric_only = "auto", True
    column_types: ColumnTypes | None = None

    def __init__(
        self,
        *,
        seconds: float | None = None,
        iterations: int | None = None,
        bounds: Bounds | None = None,
        column_types: ColumnTypes | None = None,
        numeric_only: bool = False,
        hidden: int | None = None,
        layers: int = 3,
        batch_size: int | None = None,
        learning_rate: float = 0.02,
        device: str | None = None,
        backend: str = "auto",
        random_state: Any = 0,
    ) -> None:
        self.seconds = seconds
        self.iterations = iterations
        self.bounds = bounds
        self.column_types = column_types
        self.numeric_only = numeric_only
        self.hidden = hidden
        self.layers = layers
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.device = device
        self.backend = backend
        self.random_state = random_state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = not self.numeric_only
        return tags

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Fit the density to the rows `X`, and return the estimator. `y` is ignored.

        `sample_weight` is the `weights` of `otflow_ext.fit`.
        """
        rows = self._validate_rows(X, reset=True)
        weights = None if sample_weight is None else _convert_weights(sample_weight, len(rows))
        settings = self.get_params()
        seed = _resolve_seed(settings.pop("random_state"))
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", INTERRUPT_WARNING)
            flow = fit(
                rows, seed=seed, weights=weights, distributed=False, progress=False, **settings
            )
        if flow.history.stopped == "interrupted":
            # A search or a cross-validation would otherwise score the partly trained model.
            raise KeyboardInterrupt
        self.flow_ = flow
        return self

    def score_samples(self, X: Any) -> NDArray[np.float64]:
        """Return the log-density of each row of `X`."""
        check_is_fitted(self)
        rows = self._validate_rows(X, reset=False)
        if isinstance(rows, pd.DataFrame):
            rows = rows.iloc[:, self._find_modelled_indices()]
        with torch.no_grad():
            return self.flow_.log_prob(rows).numpy(force=True)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the sum of the log-densities of `X`, times `sample_weight`. `y` is ignored."""
        log_prob = self.score_samples(X)
        if sample_weight is None:
            return float(log_prob.sum())
        weights = _convert_weights(sample_weight, len(log_prob))
        return float(log_prob[weights > 0] @ weights[weights > 0])

    def sample(self, n_samples: int = 1, random_state: Any = None) -> Any:
        """Return `n_samples` rows, drawn with `random_state`, which is as in the constructor.

        They are an array, or the result of `sample_frame` if the model has a text column.
        """
        check_is_fitted(self)
        if self.flow_.categories:
            return self.sample_frame(n_samples, random_state)
        shape = (check_count("n_samples", n_samples, 0, 2**63 - 1),)
        generator = self._create_generator(random_state)
        return self.flow_.sample(shape, generator=generator).numpy(force=True)

    def sample_frame(self, n_samples: int = 1, random_state: Any = None) -> pd.DataFrame:
        """Return the rows of `sample` as a data frame with the labels and dtypes of `X`."""
        check_is_fitted(self)
        count = check_count("n_samples", n_samples, 0, 2**63 - 1)
        frame = self.flow_.sample_frame(count, generator=self._create_generator(random_state))
        return frame.set_axis(self._get_column_keys()[self._find_modelled_indices()], axis=1)

    def impute(
        self,
        X: Any,
        *,
        method: str = "draw",
        candidates: int | None = None,
        random_state: Any = None,
    ) -> Any:
        """Return a copy of `X` with its missing values filled, as `FittedFlow.impute` does.

        The result is a data frame if `X` has named columns, and else an array.
        """
        check_is_fitted(self)
        rows = self._validate_rows(X, reset=False, is_imputing=True)
        frame, indices = pd.DataFrame(rows, copy=True), self._find_modelled_indices()
        generator = self._create_generator(random_state)
        filled = self.flow_.impute(
            frame.iloc[:, indices], method=method, candidates=candidates, generator=generator
        )
        frame.isetitem(indices, filled)
        if isinstance(named := normalize_input(X), pd.DataFrame):
            return frame.set_axis(named.columns, axis=1)
        return frame.to_numpy(copy=True)

    def _validate_rows(self, X: Any, reset: bool, is_imputing: bool = False) -> Any:
        """Check `X`, and return it as a frame with the keys of `_get_column_keys`.

        A numeric array stays one if its columns are exactly those of the model.
        """
        rows = normalize_input(X)
        checks = {
            "dtype": [np.float64, np.float32] if reset or is_imputing else np.float64,
            "ensure_all_finite": "allow-nan" if is_imputing or not self.numeric_only else True,
            "ensure_min_samples": 2 if reset else 1,
        }
        if not self.numeric_only and _is_text_array(rows):
            # NumPy converts the numbers in a nested list with strings to strings.
            cells = np.array(X, object)
            validate_data(self, cells, skip_check_array=True, reset=reset)
            frame = pd.DataFrame(cells).infer_objects()
        elif not self.numeric_only and isinstance(rows, pd.DataFrame):
            validate_data(self, rows, skip_check_array=True, reset=reset)
            frame, _ = convert_to_frame(X, "X") or (rows, None)
        else:
            array = validate_data(self, rows, reset=reset, **checks)
            has_names = hasattr(self, "feature_names_in_")
            is_plain = not has_names if reset else self.flow_.features == array.shape[1]
            if is_plain and not is_imputing:
                return array
            index = rows.index if isinstance(rows, pd.DataFrame) else None
            return pd.DataFrame(array, index, self._get_column_keys())
        # The extra column lets a frame without numbers pass.
        numbers = normalize_input(frame).select_dtypes("number").to_numpy()
        check_array(np.column_stack([numbers, np.zeros(len(frame))]), input_name="X", **checks)
        return frame.set_axis(self._get_column_keys(), axis=1)

    def _get_column_keys(self) -> pd.Index:
        """Return the names of the columns of `X`, or their positions if it had none."""
        return pd.Index(getattr(self, "feature_names_in_", range(self.n_features_in_)))

    def _find_modelled_indices(self) -> list[int]:
        """Return the position in `X` of each of the flow's columns."""
        indices = {str(key).strip(): index for index, key in enumerate(self._get_column_keys())}
        return [indices[name] for name in self.flow_.columns]

    def _create_generator(self, random_state: Any) -> torch.Generator:
        generator = torch.Generator(self.flow_.potential.A.device)
        return generator.manual_seed(_resolve_seed(random_state))


def _convert_weights(sample_weight: Any, row_count: int) -> NDArray[np.float64]:
    return convert_row_weights(sample_weight, (row_count,), "sample_weight").numpy(force=True)


def _is_text_array(rows: Any) -> bool:
    """Whether `rows`, a result of `normalize_input`, is a matrix with other cells than numbers."""
    return isinstance(rows, np.ndarray) and rows.ndim == 2 and rows.dtype.kind in "OUT"


def _resolve_seed(random_state: Any) -> int:
    if isinstance(random_state, int | np.integer):
        return int(random_state)
    return int(check_random_state(random_state).randint(2**31 - 1))
