"""The Gaussian fit on tables with few rows for each column."""

import numpy as np
import pytest
import torch
from sklearn.covariance import LedoitWolf

import otflow_ext as of
from otflow_ext._tabular.initialization.gaussian import factor_covariance
from otflow_ext._tabular.preprocessing import shrinkage
from otflow_ext._tabular.preprocessing.weights import count_copies
from support import make_random_tensor
from tables import SMALL_FIT_SETTINGS, compute_mean_nll

TEST_ROW_COUNT = 2000
# Two estimates from the same rows differ by this much through sampling error alone.
TOLERANCE = 0.02


def make_table(kind, row_count, column_count):
    generator = np.random.default_rng(0)
    noise = generator.normal(size=(row_count + TEST_ROW_COUNT, column_count))
    rows = {
        "identity": lambda: noise,
        "large_units": lambda: 1e9 + 1e3 * noise,
        "mixed_units": lambda: noise * np.logspace(-3, 3, column_count),
        "factor": lambda: noise + generator.normal(size=(len(noise), 1)),
        "dense": lambda: noise @ generator.normal(size=(column_count, column_count)),
        "heavy_tails": lambda: generator.standard_t(5, noise.shape),
    }[kind]()
    return rows[:row_count], rows[row_count:]


@pytest.mark.parametrize("shape", [(150, 50), (44, 40), (300, 20)], ids=str)
@pytest.mark.parametrize(
    "kind", ["identity", "large_units", "mixed_units", "factor", "dense", "heavy_tails"]
)
def test_gaussian_fit_is_no_worse_than_ledoit_wolf(kind, shape):
    train, test = make_table(kind, *shape)
    flow = of.fit(train, iterations=1, hidden=4)
    assert compute_mean_nll(flow, test, steps=1) <= -LedoitWolf().fit(train).score(test) + TOLERANCE


def test_training_on_150_by_50_is_no_worse_than_ledoit_wolf():
    train, test = make_table("identity", 150, 50)
    flow = of.fit(train, iterations=75, **SMALL_FIT_SETTINGS)
    assert compute_mean_nll(flow, test) <= -LedoitWolf().fit(train).score(test) + TOLERANCE


@pytest.mark.parametrize("kind", ["identity", "factor"])
def test_conditional_fit_is_no_worse_than_the_conditioned_ledoit_wolf(kind):
    train, test = make_table(kind, 150, 50)
    joint = LedoitWolf().fit(train)
    mean, covariance = torch.tensor(joint.location_[10:]), torch.tensor(joint.covariance_[10:, 10:])
    marginal = torch.distributions.MultivariateNormal(mean, covariance)
    expected = marginal.log_prob(torch.tensor(test[:, 10:])).mean().item() - joint.score(test)

    def get_context(rows):
        """With a constant and a repeated column, which make its covariance singular."""
        return np.c_[rows[:, 10:], np.ones(len(rows)), rows[:, -1]]

    flow = of.fit(train[:, :10], get_context(train), iterations=1, hidden=4)
    assert compute_mean_nll(flow, test[:, :10], get_context(test), steps=1) <= expected + TOLERANCE


def test_shrinkage_keeps_a_tight_linear_relation():
    train, test = make_table("identity", 150, 20)
    reference = compute_mean_nll(of.fit(train, iterations=1, hidden=4), test, steps=1)
    for rows in (train, test):
        rows[:, 0] = rows[:, 1] + 1e-4 * rows[:, 0]
    actual = compute_mean_nll(of.fit(train, iterations=1, hidden=4), test, steps=1)
    # The sample covariance of 20 columns costs about 20 · 21 / (4 · 150) = 0.7 nats.
    assert actual == pytest.approx(reference + np.log(1e-4), abs=1)


def test_one_outlier_does_not_inflate_the_covariance(monkeypatch):
    train, test = make_table("dense", 300, 5)
    train[0] = 1e9
    actual = compute_mean_nll(of.fit(train, iterations=1, hidden=4), test, steps=1)
    monkeypatch.setattr(shrinkage, "_MIN_GAIN", np.inf)
    assert (
        actual <= compute_mean_nll(of.fit(train, iterations=1, hidden=4), test, steps=1) + TOLERANCE
    )


@pytest.mark.parametrize("is_resampled", [False, True])
def test_closed_form_equals_refitting_without_each_row(is_resampled):
    x, target = (
        make_random_tensor(19, 4) @ make_random_tensor(4, 4, seed=2),
        1 + make_random_tensor(4, seed=3).exp(),
    )
    intensities = torch.tensor([1e-14, 0.3, 1], dtype=torch.float64)
    expected = torch.zeros(2, 3, dtype=torch.float64)
    sources = torch.arange(19) ** 2 // 25 if is_resampled else torch.arange(19)
    x, copy_counts = x[sources], count_copies(sources if is_resampled else None)
    for source, row in zip(sources, x, strict=True):
        others = x[sources != source]
        weights, residual = intensities[:, None, None], row - others.mean(0)
        diagonal = target.square().diag() * 18 / len(others)
        covariance = (1 - weights) * others.T.cov(correction=0) + weights * diagonal
        expected += torch.stack([covariance.logdet(), covariance.inverse() @ residual @ residual])
    factor = factor_covariance(x, x[:, :0])
    actual = shrinkage._compute_leave_one_out(x, x[:, :0], factor, target, intensities, copy_counts)
    torch.testing.assert_close(torch.stack([actual.logdets, actual.distances]), expected / 19)
