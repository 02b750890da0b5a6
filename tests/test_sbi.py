"""`otflow_ext.sbi`, in the real package's trainers and posteriors."""

import copy
import importlib
import pickle
import sys

import numpy as np
import pytest
import torch
from sbi.inference import NLE, NPE
from sbi.inference.posteriors import MCMCPosteriorParameters
from torch import nn
from torch.distributions import MultivariateNormal

from otflow_ext.sbi import OTFlowConfig

pytestmark = pytest.mark.filterwarnings("ignore:Maximum number of epochs")

# With x = 100 + θ + noise of deviation 10, the posterior has mean 0.8 (x − 100) and variance 80.
PRIOR = MultivariateNormal(torch.zeros(2), 400 * torch.eye(2))
OBSERVATIONS = torch.tensor([[110.0, 90.0], [85.0, 100.0]])
POSTERIOR = MultivariateNormal(0.8 * (OBSERVATIONS - 100), 80 * torch.eye(2))


def simulate(theta):
    return 100 + theta + 10 * torch.randn_like(theta)


@pytest.fixture(scope="module", autouse=True)
def log_directory(tmp_path_factory):
    """sbi writes its logs under the working directory."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("sbi"))
        yield


def train_on_prior(trainer_type, epoch_count=12, prior=PRIOR, simulate=simulate, **settings):
    torch.manual_seed(0)
    theta, config = prior.sample((2000,)), OTFlowConfig(hidden=16, layers=2, **settings)
    trainer = trainer_type(prior, density_estimator=config, show_progress_bars=False)
    trainer.append_simulations(theta, simulate(theta)).train(max_num_epochs=epoch_count)
    return trainer


@pytest.fixture(scope="module")
def posterior(log_directory):
    return train_on_prior(NPE).build_posterior()


def assert_posterior_moments(samples, index):
    torch.testing.assert_close(samples.mean(0), POSTERIOR.mean[index], atol=2.5, rtol=0)
    torch.testing.assert_close(samples.std(0), POSTERIOR.stddev[index], atol=0, rtol=0.2)


def test_embedding_net_may_use_a_layer_twice():
    layer, theta = nn.Linear(2, 2), PRIOR.sample((50,))
    config = OTFlowConfig(embedding_net=nn.Sequential(layer, nn.Tanh(), layer), hidden=4)
    estimator = config.build(theta, simulate(theta))
    estimator.loss(theta, simulate(theta)).mean().backward()
    assert all(weight.grad is not None for weight in estimator.scaled_weights)
    assert all(weight.is_leaf for weight in copy.deepcopy(estimator).parameters())


def test_npe_samples_one_observation_and_a_batch(posterior):
    assert_posterior_moments(posterior.sample((1000,), OBSERVATIONS[1]), 1)
    samples = posterior.sample_batched((1000,), OBSERVATIONS)
    for index in range(2):
        assert_posterior_moments(samples[:, index], index)


def test_npe_scores_one_observation_and_a_batch(posterior):
    theta = POSTERIOR.sample((200,))
    log_prob = posterior.log_prob_batched(theta, OBSERVATIONS, norm_posterior=False)
    assert (log_prob - POSTERIOR.log_prob(theta)).mean(0).abs().max() < 0.1
    single = posterior.log_prob(theta[:, 1], OBSERVATIONS[1], norm_posterior=False)
    torch.testing.assert_close(single, log_prob[:, 1], atol=0.02, rtol=0)


def test_condition_may_have_a_sample_axis(posterior):
    estimator, theta = posterior.posterior_estimator, POSTERIOR.sample((3,))
    actual = estimator.log_prob(theta, OBSERVATIONS.expand(3, 2, 2))
    torch.testing.assert_close(actual, estimator.log_prob(theta, OBSERVATIONS))


def test_copies_and_state_dicts_score_and_train_identically(posterior):
    original, theta = copy.deepcopy(posterior.posterior_estimator), POSTERIOR.sample()
    rebuilt = OTFlowConfig(hidden=16, layers=2).build(*torch.randn(2, 10, 2))
    rebuilt.load_state_dict(original.state_dict())
    unpickled = pickle.loads(pickle.dumps(posterior)).posterior_estimator
    for is_training in (False, True):
        torch.manual_seed(0)  # for dropout
        expected = original.train(is_training).log_prob(theta, OBSERVATIONS)
        for estimator in (rebuilt, unpickled):
            torch.manual_seed(0)  # for dropout
            assert torch.equal(estimator.train(is_training).log_prob(theta, OBSERVATIONS), expected)


def test_second_round_of_npe_corrects_for_its_proposal():
    trainer = train_on_prior(NPE, epoch_count=4)
    proposal = trainer.build_posterior().set_default_x(OBSERVATIONS[0])
    theta = proposal.sample((1000,))
    trainer.append_simulations(theta, simulate(theta), proposal)
    trainer.train(num_atoms=5, max_num_epochs=6, use_combined_loss=True)
    assert_posterior_moments(trainer.build_posterior().sample((1000,), OBSERVATIONS[0]), 0)


def test_nle_samples_by_mcmc():
    np.random.seed(0)  # sbi's slice sampler uses NumPy's global generator.
    parameters = MCMCPosteriorParameters(num_chains=20, warmup_steps=20, init_strategy="proposal")
    posterior = train_on_prior(NLE).build_posterior(posterior_parameters=parameters)
    assert_posterior_moments(posterior.sample((600,), OBSERVATIONS[0], show_progress_bars=False), 0)


def test_embedding_net_is_copied_and_trained_on_images_of_one_parameter():
    prior = MultivariateNormal(torch.zeros(1), torch.eye(1))
    embedding = nn.Sequential(nn.Flatten(), nn.Linear(12, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    embedding[3].requires_grad_(False)
    initial = copy.deepcopy(embedding)
    trainer = train_on_prior(
        NPE,
        epoch_count=24,
        prior=prior,
        simulate=lambda theta: theta[:, :, None] + torch.randn(len(theta), 3, 4),
        embedding_net=embedding,
        z_score_condition="structured",
    )
    posterior = trainer.build_posterior()
    samples = posterior.sample((1000,), torch.ones(1, 3, 4))
    assert [samples.mean(), samples.std()] == pytest.approx([12 / 13, 13**-0.5], abs=0.1)
    trained = posterior.posterior_estimator.embedding_net[1]
    assert not torch.equal(trained[1].weight, initial[1].weight)
    assert torch.equal(trained[3].weight, initial[3].weight)
    assert torch.equal(embedding[1].weight, initial[1].weight) and embedding[1].weight.requires_grad


@pytest.mark.parametrize(
    ("z_score", "expected"), [("none", [0, 0]), ("independent", [5, 15]), ("structured", [10, 10])]
)
def test_untrained_estimator_is_centered_by_the_z_score(z_score, expected):
    torch.manual_seed(0)
    theta, x = torch.randn(500, 2) + torch.tensor([5, 15]), torch.randn(500, 3)
    samples = OTFlowConfig(z_score, hidden=4).build(theta, x).sample((1000,), x[:1])
    assert samples.mean((0, 1)).tolist() == pytest.approx(expected, abs=1.5)


def test_training_adds_steps_for_a_stiff_flow():
    theta, x = torch.randn(2, 64, 2)
    estimator = OTFlowConfig(hidden=4).build(theta, x)
    with torch.no_grad():
        for weight in estimator.scaled_weights:
            weight.normal_(std=0.05)
    assert estimator.loss(theta, x).shape == (64,)
    assert estimator.net.step_controller.steps > 3


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden": 0}, "hidden must be between"),
        ({"embedding_net": len}, "embedding_net must be a Module"),
        ({"extra_kwargs": {"bins": 3}}, "extra_kwargs must be empty"),
        ({"z_score_input": "other"}, "z_score_input"),
    ],
)
def test_invalid_config_is_an_error(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        OTFlowConfig(**settings)


def test_import_without_sbi_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "otflow_ext.sbi")
    monkeypatch.setitem(sys.modules, "sbi.neural_nets", None)
    with pytest.raises(ImportError, match=r"otflow-ext\[sbi\]"):
        importlib.import_module("otflow_ext.sbi")
