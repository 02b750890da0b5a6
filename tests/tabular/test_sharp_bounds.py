"""Conditional fits of bounded columns that have a tight linear relation to the context."""

import math

import numpy as np
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular.initialization import flow as initialization
from tables import SMALL_FIT_SETTINGS, compute_mean_nll

NOISE_DEVIATION = 0.02
SETTINGS = {"bounds": (-1, 1), "hidden": 4, "iterations": 1}


def simulate(row_count, seed=0):
    """Returns two uniform parameters, and a noisy observation of the second."""
    generator = np.random.default_rng(seed)
    theta = generator.uniform(-1, 1, (row_count, 2))
    return theta, generator.normal(theta[:, 1:], NOISE_DEVIATION)


def compute_true_nll(theta, x):
    normal = torch.distributions.Normal(torch.tensor(x[:, 0]), NOISE_DEVIATION)
    masses = normal.cdf(torch.tensor(1.0)) - normal.cdf(torch.tensor(-1.0))
    return float((masses.log() - normal.log_prob(torch.tensor(theta[:, 1]))).mean()) + math.log(2)


@pytest.fixture(scope="module")
def flow():
    return of.fit(*simulate(5000), bounds=(-1, 1), iterations=120, **SMALL_FIT_SETTINGS)


def test_fit_is_close_to_the_truncated_normal(flow):
    theta, x = simulate(3000, seed=1)
    assert flow.description.sharp_bound_columns == [1]
    assert compute_mean_nll(flow, theta, x, steps=4) < compute_true_nll(theta, x) + 0.03


@pytest.mark.parametrize("sign", [-1, 1])
def test_samples_have_no_peak_at_a_bound(flow, sign):
    samples = flow.sample((4000,), [0.995 * sign], 4, torch.Generator().manual_seed(0))
    is_near_bound = sign * samples[:, 1] > 1 - 1e-5  # The true probability is 0.0003.
    assert is_near_bound.double().mean() < 0.003


def test_distant_context_gives_samples_at_the_nearest_bound(flow):
    samples = flow.sample((), [[-1e6], [-10.0], [10.0], [1e6]], 4, torch.Generator().manual_seed(0))
    assert samples[:, 1].tolist() == pytest.approx([-1, -1, 1, 1], abs=0.01)


def test_bound_inputs_are_the_excess_in_residual_deviations(flow):
    context = flow.encoder.standardize_context(torch.tensor([[-1.0], [0], [1]]).double()).float()
    weights, bias = flow.conditioner.bound_projection.T
    expected = torch.tensor([[0.0, -2], [-1, -1], [-2, 0]]) / NOISE_DEVIATION
    torch.testing.assert_close(context * weights + bias, expected, rtol=0.15, atol=0.3)


def test_loaded_model_has_the_same_scores(flow, tmp_path):
    flow.save(tmp_path / "model")
    theta, x = simulate(20, seed=1)
    assert torch.equal(of.load(tmp_path / "model").log_prob(theta, x), flow.log_prob(theta, x))


@pytest.mark.parametrize(
    "keywords",
    [{"bounds": None}, {"bounds": (-1, None)}, {"bounds": (-1, 100)}, {"context_network": False}],
)
def test_sharp_bounds_need_a_narrow_interval_and_a_network(keywords):
    assert not of.fit(*simulate(500), **SETTINGS | keywords).description.sharp_bound_columns


def test_relation_that_is_linear_in_the_logit_keeps_the_default_scale():
    context, noise = np.random.default_rng(0).normal(size=(2, 1000))
    flow = of.fit(np.tanh(context + 0.1 * noise), context, **SETTINGS)
    assert not flow.description.sharp_bound_columns


def test_choice_does_not_depend_on_the_units_of_the_context():
    theta, x = simulate(500)
    context = np.hstack([1e-6 * x, np.random.default_rng(1).normal(0, 1e6, x.shape), 0 * x])
    assert of.fit(theta, context, **SETTINGS).description.sharp_bound_columns == [1]


def test_resumed_fit_equals_an_uninterrupted_fit(tmp_path, monkeypatch):
    monkeypatch.setattr("otflow_ext._tabular.trainer.compute_decay_factor", lambda _: 1)
    settings = SETTINGS | {"iterations": 50}
    of.fit(*simulate(500), checkpoint=tmp_path / "model", **settings | {"iterations": 25})
    resumed = of.fit(*simulate(500), checkpoint=tmp_path / "model", **settings)
    expected = of.fit(*simulate(500), **settings).history.records[-1]
    assert resumed.history.records[-1].validation_nll == expected.validation_nll


def test_checkpoint_without_sharp_bounds_resumes_without_them(tmp_path, monkeypatch):
    settings = SETTINGS | {"checkpoint": tmp_path / "model"}
    with monkeypatch.context() as patch:
        patch.setattr(initialization, "find_sharp_bound_columns", lambda *_: [])
        of.fit(*simulate(500), **settings)
    flow = of.fit(*simulate(500), **settings | {"iterations": 2})
    assert (flow.description.sharp_bound_columns, flow.history.records[-1].iteration) == ([], 2)
