from unittest import mock

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.utils.estimator_checks import parametrize_with_checks

from otflow_ext._tabular.objective import Objective
from otflow_ext.sklearn import OTFlowDensity
from tables import SMALL_FIT_SETTINGS, make_banana_rows


@parametrize_with_checks(
    [OTFlowDensity(iterations=2, hidden=4, numeric_only=flag) for flag in (False, True)],
    expected_failed_checks=lambda _: {
        "check_sample_weight_equivalence_on_dense_data": "its table has fewer rows than columns"
    },
)
def test_passes_scikit_learn_checks(estimator, check):
    check(estimator)


def test_grid_search_prefers_the_trained_model():
    search = GridSearchCV(OTFlowDensity(**SMALL_FIT_SETTINGS), {"iterations": [1, 60]}, cv=2).fit(
        make_banana_rows(1000)
    )
    assert search.best_params_ == {"iterations": 60}


@pytest.mark.filterwarnings("error")
def test_ctrl_c_ends_a_cross_validation(monkeypatch):
    monkeypatch.setattr(Objective, "forward", forward := mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        cross_val_score(OTFlowDensity(**SMALL_FIT_SETTINGS), make_banana_rows(100), cv=3)
    assert forward.call_count == 1


def test_masked_values_are_missing_and_arrow_tables_keep_their_names():
    frame = pd.DataFrame(make_banana_rows(100), columns=["a", "b"])
    density = OTFlowDensity(iterations=1, **SMALL_FIT_SETTINGS).fit(pa.table(frame))
    assert np.array_equal(density.score_samples(pa.table(frame)), density.score_samples(frame))
    with pytest.raises(ValueError, match="same order"):
        density.score_samples(pa.table(frame[["b", "a"]]))
    masked = np.ma.masked_greater(make_banana_rows(100), 2)
    assert "the blanks of" in " ".join(density.fit(masked).flow_.notes)
    with pytest.raises(ValueError, match="NaN"):
        density.set_params(numeric_only=True).fit(masked)


def test_samples_respect_named_bounds_and_score_sums_log_densities():
    frame = pd.DataFrame(np.abs(make_banana_rows(300)), columns=["a", "b"])
    density = OTFlowDensity(iterations=1, bounds={"b": (0, None)}, **SMALL_FIT_SETTINGS).fit(frame)
    samples = density.sample(500, random_state=1)
    assert samples[:, 1].min() >= 0 and np.array_equal(samples, density.sample(500, random_state=1))
    assert density.score(frame) == pytest.approx(density.flow_.log_prob(frame).sum().item())


@pytest.fixture(scope="module")
def frame():
    generator = np.random.default_rng(0)
    columns = {
        "id": [f"r{index}" for index in range(200)],
        "city": pd.Categorical(generator.choice(["Oslo", "Rome", None], 200)),
        "count": pd.array(generator.integers(0, 900, 200), "Int32"),
        " size": np.where(generator.random(200) < 0.2, np.nan, generator.normal(size=200)),
    }
    return pd.DataFrame(columns, index=np.arange(200)[::-1])


@pytest.fixture(scope="module")
def density(frame):
    return OTFlowDensity(iterations=2, hidden=4).fit(frame)


def test_frame_with_text_and_blanks_scores_as_in_the_flow(frame, density):
    scores = density.score_samples(frame)
    assert np.isfinite(scores).all() and density.feature_names_in_.tolist() == list(frame)
    np.testing.assert_array_equal(scores, density.flow_.log_prob(frame).detach())
    with pytest.raises(ValueError, match="infinity"):
        density.score_samples(frame.assign(count=np.inf))


def test_samples_of_text_columns_are_a_frame_of_labels(frame, density):
    samples = density.sample(50, random_state=0)
    assert samples.dtypes.equals(frame.dtypes[1:]) and samples["city"].nunique() == 2
    pd.testing.assert_frame_equal(samples, density.sample_frame(50, random_state=0))


def test_impute_fills_only_the_blanks(frame, density):
    filled = density.impute(frame, random_state=0)
    assert filled.notna().all().all()
    pd.testing.assert_frame_equal(filled.mask(frame.isna()), frame)
    pd.testing.assert_frame_equal(filled, density.impute(frame, random_state=0))


def test_object_array_has_positional_text_columns(frame):
    rows = frame.to_numpy(object)
    density = OTFlowDensity(iterations=2, hidden=4).fit(rows)
    assert density.flow_.categories == {"1": ["Oslo", "Rome"]}
    assert np.isfinite(density.score_samples(rows)).all()
    filled = density.impute(rows, method="mean")
    assert set(filled[:, 1]) == {"Oslo", "Rome"} and (filled[:, 0] == rows[:, 0]).all()


def test_column_types_select_the_columns_of_an_array():
    rows = np.c_[make_banana_rows(100), np.arange(100)]
    rows[0, 1] = np.nan
    density = OTFlowDensity(iterations=2, hidden=4, column_types={2: "ignore"}).fit(rows)
    expected = density.flow_.log_prob(rows[:, :2]).detach()
    np.testing.assert_array_equal(density.score_samples(rows), expected)
    assert density.sample(3).shape == (3, 2)
    filled = density.impute(rows)
    assert np.isfinite(filled).all() and np.array_equal(filled[1:], rows[1:])


def test_numeric_only_rejects_text(frame):
    with pytest.raises(ValueError, match=r"string to float|Cannot cast"):
        OTFlowDensity(numeric_only=True).fit(frame.dropna())


def test_sample_weight_applies_to_fit_and_score():
    X = make_banana_rows(400)
    weights = np.where(X[:, 0] > 0, 3, 0) + (X[:, 0] > 1)
    density = OTFlowDensity(iterations=1, bounds={1: (-9, 99)}, **SMALL_FIT_SETTINGS)
    samples = density.fit(X, sample_weight=weights).sample(2000, random_state=0)
    assert samples[:, 0].mean() == pytest.approx(np.average(X[:, 0], weights=weights), abs=0.05)
    X[weights == 0, 1] = 100  # Their log-density is −∞.
    expected = density.score(X.repeat(weights, 0))
    assert density.score(X, sample_weight=weights) == pytest.approx(expected)
    with pytest.raises(ValueError, match="sample_weight must be non-negative"):
        density.score(X, sample_weight=-weights)
