"""The sbibm tasks and their metric."""

import numpy as np
import pytest
import torch

from bench.harness.simulators import TASKS, compute_c2st, load_references
from support import SHARED


def test_slcp_has_four_consecutive_draws_of_one_normal():
    theta = np.tile([1, -2, 1.5, -0.5, 0.7], (20_000, 1))
    x = TASKS["slcp"].simulate(theta, np.random.default_rng(0))
    deviations, correlation = np.tile([1.5**2, 0.5**2], 4), np.tanh(0.7)
    np.testing.assert_allclose(x.mean(0), np.tile([1, -2], 4), atol=0.06)
    np.testing.assert_allclose(x.std(0), deviations, rtol=0.03)
    expected = np.kron(np.eye(4), [[1, correlation], [correlation, 1]])
    np.testing.assert_allclose(np.corrcoef(x.T), expected, atol=0.03)


@pytest.mark.shared
@pytest.mark.parametrize(("name", "radius"), [("two_moons", 0.02), ("gaussian_mixture", 0.15)])
def test_rejection_sampling_reproduces_the_reference_posterior(name, radius):
    observations, references = load_references(SHARED / "data", name)
    theta, x = TASKS[name].draw_simulations(2_000_000, seed=0)
    accepted = theta[(x - observations[0]).norm(dim=1) < radius]
    levels, scale = torch.tensor([0.2, 0.8]), references[0].std(0)
    errors = accepted.quantile(levels, 0) - references[0].quantile(levels, 0)
    assert (errors.abs() < 0.3 * scale).all()


@pytest.mark.parametrize(("shift", "expected"), [(0, 0.5), (2, 0.84)])
def test_c2st_is_near_the_bayes_accuracy(shift, expected):
    reference, samples = torch.randn(2, 400, 1, generator=torch.Generator().manual_seed(0))
    actual = compute_c2st(1e3 * reference, 1e3 * (samples + shift))
    assert actual == pytest.approx(expected, abs=0.05)
