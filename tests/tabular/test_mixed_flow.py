"""A model of categories, point masses and blanks."""

import copy
import itertools
import math
from unittest import mock

import numpy as np
import pandas as pd
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular import trainer
from otflow_ext._tabular.transforms import mixed_encoder
from tables import SMALL_FIT_SETTINGS, have_equal_weights, make_banana_rows, make_customer_frame
from training_hooks import patch_loss

FRAME = make_customer_frame()
REGIONS = ["east", "north", "west"]


@pytest.fixture(scope="module")
def flow():
    return of.fit(FRAME, iterations=200, **SMALL_FIT_SETTINGS)


@pytest.fixture(scope="module")
def samples(flow):
    return flow.sample_frame(10_000, generator=torch.Generator().manual_seed(0))


def test_samples_have_the_labels_dtypes_and_order_of_the_table(flow, samples):
    pd.testing.assert_series_equal(samples.dtypes, FRAME.dtypes)
    assert flow.categories == {"plan": ["=pro", "free", "plus"]}
    assert flow.discrete_columns == ["plan", "seats", "is_active", *REGIONS]
    assert {*samples["plan"]} == {*FRAME["plan"]} and {*samples["seats"].dropna()} == {1, 2, 3}
    assert (samples[REGIONS].sum(axis=1) == 1).all()


def test_samples_keep_blanks_point_masses_and_dependence(samples):
    def summarize(frame):
        statistics = frame.assign(
            has_no_age=frame["age"].isna(),
            has_no_seats=frame["seats"].isna(),
            is_zero=frame["spend"] == 0,
            age=frame["age"] / 20,
        )
        columns = ["has_no_age", "has_no_seats", "is_zero", "is_active", "age"]
        return statistics.groupby("plan")[columns].mean()

    pd.testing.assert_frame_equal(summarize(samples), summarize(FRAME), atol=0.06)
    assert samples["spend"].min() == 0


def test_negative_value_has_a_finite_low_score(flow):
    rows = FRAME[FRAME["spend"] > 0][:200]
    scores = flow.log_prob(rows.assign(spend=-20.0))
    assert scores.isfinite().all() and scores.max() < flow.log_prob(rows).quantile(0.05)


@torch.no_grad()
def test_density_of_the_whole_row_sums_to_one():
    frame = FRAME[["plan", "age", "spend"]]
    flow = of.fit(frame, iterations=60, **SMALL_FIT_SETTINGS)
    angles = np.arange(-7, 10, 0.08)
    ages = [(math.nan, 1), *((age, 0.5) for age in np.arange(10, 90, 0.5))]
    spends = [(0, 1), *zip(5 * np.sinh(angles), 0.4 * np.cosh(angles), strict=True)]
    cells = np.array([(p, *a, *s) for p, a, s in itertools.product(range(3), ages, spends)])
    x, volumes = cells[:, [0, 1, 3]], torch.from_numpy(cells[:, 2] * cells[:, 4])
    masses = flow.log_prob(x, steps=4).exp() * volumes
    is_blank = np.isnan(x[:, 1])
    assert [masses[is_blank].sum(), masses[~is_blank].sum()] == pytest.approx([1, 1], abs=0.005)
    assert (masses * flow.log_prob_missing(x).exp()).sum() == pytest.approx(1, abs=0.005)


def test_table_of_categories_is_a_probability_mass_function():
    frame = FRAME[["plan", "is_active"]]
    flow = of.fit(frame, iterations=150, validation_rows=800, **SMALL_FIT_SETTINGS)
    frequencies = frame.value_counts(normalize=True)
    probabilities = flow.log_prob(frequencies.index.to_frame(index=False)).exp().detach()
    assert probabilities.sum() == pytest.approx(1, abs=1e-5)
    assert probabilities.tolist() == pytest.approx(frequencies.tolist(), abs=0.02)
    assert len(flow.sample_frame(500).drop_duplicates()) == 6


def test_noise_generates_its_row_and_gives_its_density(flow):
    x = torch.from_numpy(flow.schema.encode_frame(FRAME[:50]))
    z, logdet = flow(x)
    round_trip, inverse_logdet = flow.inverse(z)
    assert z.shape == (50, flow.noise_features)
    torch.testing.assert_close(round_trip, x, atol=0.01, rtol=0.01, equal_nan=True)
    base_log_prob = torch.distributions.Normal(0, 1).log_prob(z).sum(1)
    for log_prob in (base_log_prob + logdet, base_log_prob - inverse_logdet):
        torch.testing.assert_close(log_prob, flow.log_prob(x), atol=0.02, rtol=0)


def test_rsample_returns_the_density_of_its_samples(flow):
    x, log_prob = flow.rsample_and_log_prob((50,), steps=16)
    torch.testing.assert_close(log_prob, flow.log_prob(x, steps=16), atol=1e-3, rtol=0)


def test_chunks_change_no_value_or_gradient(flow, monkeypatch):
    flow = copy.deepcopy(flow).double()
    weights = [flow.warp.mixing, flow.discrete.conditioner.input, flow.potential.A]

    def compute_results():
        x = flow.rsample((600,), steps=1, generator=torch.Generator().manual_seed(0))
        value = flow.log_prob(FRAME[:600], steps=1).sum() + x.nansum()
        return value, torch.autograd.grad(value, weights)

    expected = compute_results()
    monkeypatch.setattr(mixed_encoder, "_CHUNK_VALUE_COUNT", 1)
    torch.testing.assert_close(compute_results(), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_saved_model_scores_and_samples_the_same(flow, tmp_path, dtype):
    (flow := copy.deepcopy(flow).to(dtype)).save(tmp_path / "model")
    loaded = of.load(tmp_path / "model")
    assert torch.equal(loaded.log_prob(FRAME[:50]), flow.log_prob(FRAME[:50]))
    pd.testing.assert_frame_equal(
        *(f.sample_frame(50, generator=torch.Generator().manual_seed(0)) for f in (loaded, flow))
    )


def test_resumed_fit_equals_an_uninterrupted_one(monkeypatch, tmp_path):
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    frame, settings = FRAME[:400], SMALL_FIT_SETTINGS | {"iterations": 25}
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch_loss(patch, [3], mock.Mock(side_effect=MemoryError))
        of.fit(frame, checkpoint=tmp_path / "model", **settings)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", math.inf)
    with pytest.raises(ValueError, match="other data or settings"):
        of.fit(frame.replace("plus", "premium"), checkpoint=tmp_path / "model", **settings)
    resumed = of.fit(frame, checkpoint=tmp_path / "model", **settings)
    assert resumed.history.best and have_equal_weights(resumed, of.fit(frame, **settings))


def test_state_dict_with_other_labels_is_refused(flow):
    other = of.fit(FRAME.replace("plus", "premium"), iterations=1, **SMALL_FIT_SETTINGS)
    with pytest.raises(RuntimeError, match="other categories"):
        other.load_state_dict(flow.state_dict())


def test_categories_and_blanks_in_the_context(caplog):
    context = FRAME[["plan", "age"]]
    flow = of.fit(FRAME["spend"], context, iterations=100, **SMALL_FIT_SETTINGS)
    queries = pd.DataFrame({"plan": ["free", "=pro", None, "gold"], "age": [40, None, 45, 45]})
    zero_rates = (flow.sample_frame(2000, queries)["spend"] == 0).to_numpy().reshape(4, -1).mean(1)
    assert zero_rates[:2] == pytest.approx([0.8, 0.2], abs=0.08)
    assert "'plan' has categories unseen in training: 'gold'" in caplog.text
    scores = flow.log_prob(np.zeros(4), queries)
    assert scores.isfinite().all() and scores[2] == scores[3]


def test_sparse_column_costs_no_row():
    x = np.c_[make_banana_rows(1000), np.full(1000, np.nan)]
    x[:16, 2] = make_banana_rows(16, seed=1)[:, 0]
    flow = of.fit(x, iterations=50, **SMALL_FIT_SETTINGS)
    assert flow.history.training_rows + flow.history.validation_rows == 1000
    assert flow.sample((5000,))[:, 2].isnan().double().mean() == pytest.approx(0.984, abs=0.01)


def test_wide_sparse_table_keeps_its_zeros():
    x = np.random.default_rng(0).normal(size=(500, 60)).clip(1) - 1
    flow = of.fit(x, iterations=5, hidden=4)
    samples, log_prob = flow.rsample_and_log_prob((100,), steps=2)
    assert (samples == 0).double().mean() == pytest.approx((x == 0).mean(), abs=0.03)
    torch.testing.assert_close(flow.log_prob(samples, steps=2), log_prob, atol=1e-3, rtol=0)
    assert flow.impute(np.where(np.eye(2, 60), np.nan, x[:2])).min() >= 0


def test_ignored_column_with_an_integer_label_stays_ignored():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(50, 3)))
    flow = of.fit(frame, iterations=1, hidden=4, column_types={2: "ignore"})
    assert torch.equal(flow.log_prob(frame), flow.log_prob(frame.to_numpy()[:, :2]))


def test_clean_table_trains_as_a_numeric_only_one():
    x = make_banana_rows(300)
    flows = [of.fit(x, iterations=25, numeric_only=flag, hidden=8) for flag in (False, True)]
    assert flows[0].history.best and have_equal_weights(*flows)


def test_dependent_column_without_negative_values_samples_none():
    used, remaining = np.random.default_rng(0).exponential(size=(2, 500))
    flow = of.fit(np.c_[used + remaining, used, remaining], iterations=1, hidden=4)
    x = flow.sample((2000,))
    assert flow.rsample((2000,)).min() < 0 <= x.min() and flow.log_prob(x).isfinite().all()


def test_formula_passes_blanks_on():
    frame = FRAME[["age", "spend"]].eval("total = age + spend")
    flow = of.fit(frame, iterations=1, hidden=4)
    samples = flow.sample_frame(500)
    assert samples["age"].isna().any() and flow.log_prob(frame[:100]).isfinite().all()
    pd.testing.assert_frame_equal(samples, samples.eval("total = age + spend"))


def test_split_is_that_of_the_fit(flow):
    _, indices = flow.split_rows(len(FRAME))
    rows = FRAME.iloc[indices]
    nll = -(flow.log_prob(rows) + flow.log_prob_missing(rows)).mean().item()
    assert nll == pytest.approx(flow.history.validation_nll, abs=1e-3)
    assert flow.split_rows(len(FRAME) - 1) is None
