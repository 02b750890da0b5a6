"""The context network of a conditional fit."""

from unittest import mock

import numpy as np
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular.transforms.context_network import ContextNetwork
from tables import SMALL_FIT_SETTINGS, compute_mean_nll, have_equal_weights


def simulate(row_count, seed=0):
    """Both columns have the mean c₀c₁ and the standard deviation 0.1 exp(c₂)."""
    context, noise = np.split(np.random.default_rng(seed).normal(size=(row_count, 5)), [3], 1)
    deviations = 0.1 * np.exp(context[:, 2:])
    nll = (noise**2 / 2 + np.log(deviations * (2 * np.pi) ** 0.5)).sum(1).mean()
    return context[:, :1] * context[:, 1:2] + deviations * noise, context, nll


@pytest.fixture(scope="module")
def flow():
    return of.fit(*simulate(100_000)[:2], iterations=250, **SMALL_FIT_SETTINGS)


def test_network_learns_a_nonlinear_mean_and_scale(flow):
    x, context, true_nll = simulate(2000, seed=1)
    assert compute_mean_nll(flow, x, context, steps=8) < true_nll + 0.3


def test_inverse_undoes_forward(flow):
    x, context, _ = simulate(5000, seed=1)  # more than one chunk
    z, logdet = flow(x, context, steps=12)
    restored, inverse_logdet = flow.inverse(z, context, steps=12)
    assert np.quantile(np.abs(restored.detach().numpy() - x), 0.99) < 1e-3
    assert (logdet + inverse_logdet).abs().quantile(0.99) < 0.01


def test_density_integrates_to_one(flow):
    axis = torch.linspace(-0.8, 0.8, 60, dtype=torch.float64) + 0.5
    log_prob = flow.log_prob(torch.cartesian_prod(axis, axis), [1.0, 0.5, 0.0], steps=8)
    assert float(log_prob.detach().exp().sum() * axis.diff()[0] ** 2) == pytest.approx(1, abs=0.01)


def test_blank_is_integrated_out(flow):
    context, axis = [1.0, 2.0, 0.0], torch.linspace(0, 4, 200, dtype=torch.float64)
    densities = flow.log_prob(torch.stack([torch.full_like(axis, 2), axis], 1), context).exp()
    expected = (densities.sum() * axis.diff()[0]).log().item()
    assert flow.log_prob([[2.0, np.nan]], context).item() == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_rows_without_a_density_leave_the_gradients_finite(flow, backend, monkeypatch):
    monkeypatch.setattr(flow, "backend", backend)
    x, context, _ = simulate(4)
    x[0, 0], context[1, 0] = np.inf, np.inf
    log_prob = flow.log_prob(x, context, steps=3)
    gradients = torch.autograd.grad(log_prob[2:].sum(), [*flow.conditioner.parameters()])
    assert log_prob.isnan().tolist() == [True, True, False, False]
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)


def test_sample_runs_the_network_once(flow):
    with mock.patch.object(flow.conditioner, "forward", wraps=flow.conditioner.forward) as forward:
        flow.sample((10,), [1.0, 0.5, 0.0], steps=2)
    assert forward.call_count == 1


def test_training_mode_has_no_dropout(flow):
    x, context, _ = simulate(10)
    assert torch.equal(flow.train().log_prob(x, context), flow.eval().log_prob(x, context))


def test_dropout_masks_have_the_rate_and_are_independent():
    network, noise = ContextNetwork(2, 2, 48), torch.rand(4000, dtype=torch.float64)
    with network.enable_dropout(0.25, noise):
        masks = network._dropout_masks.transpose(0, 1).flatten(1)
    assert (masks.mean(0) - 1).abs().max() < 0.05
    assert (masks == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    assert torch.cat([masks.T, noise[None]]).corrcoef().tril(-1).abs().max() < 0.09


def test_resume_keeps_the_choice_of_network(tmp_path):
    x, context, _ = simulate(300)
    settings = {"hidden": 4, "checkpoint": tmp_path / "model"}
    of.fit(x, context, iterations=2, context_network=False, **settings)
    assert of.fit(x, context, iterations=3, **settings).potential.context == 3
    flow = of.fit(x, context, iterations=26, resume=False, **settings)
    assert have_equal_weights(of.load(tmp_path / "model"), flow) and flow.potential.context == 19
    with pytest.raises(ValueError, match="other data or settings"):
        of.fit(x, context, iterations=27, context_network=False, **settings)


def test_state_dict_without_a_network_names_the_option(flow):
    plain = of.fit(*simulate(300)[:2], iterations=1, context_network=False, **SMALL_FIT_SETTINGS)
    with pytest.raises(RuntimeError, match="context_network=False"):
        flow.load_state_dict(plain.state_dict())
