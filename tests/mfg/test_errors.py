"""Invalid problems and arguments raise an `InputError` that names the cause."""

import pytest
import torch
from torch.distributions import Bernoulli, Distribution, Normal, Uniform

from otflow_ext import mfg
from otflow_ext._utils.errors import InputError

NORMAL = Normal(torch.zeros(2), 1.0)


class SampleOnlyDistribution(Distribution):
    def __init__(self):
        super().__init__(event_shape=(2,), validate_args=False)

    def sample(self, sample_shape=()):
        return torch.randn(*sample_shape, 2)


class LogProbOnlyDistribution(SampleOnlyDistribution):
    sample = Distribution.sample

    def log_prob(self, value):
        return NORMAL.log_prob(value).sum(-1)


def compute_sqrt_cost(x, t):
    return x[:, 0].sqrt()


def defer_problem(cost):
    return lambda: mfg.Problem(NORMAL, cost)


def defer_solve(**settings):
    return lambda: mfg.solve(mfg.crowd_motion(2), **settings)


def defer_grid_solve(costs, initial=NORMAL, **settings):
    return lambda: mfg.solve_on_grid(mfg.Problem(initial, costs), **settings)


INVALID_CALLS = {
    "initial must be a torch Distribution with log_prob; SampleOnlyDistribution has none": (
        lambda: mfg.Problem(SampleOnlyDistribution(), mfg.KL(NORMAL))
    ),
    "target of KL must be a torch Distribution with log_prob": lambda: mfg.KL(torch.zeros(9, 2)),
    "initial must implement sample": lambda: mfg.Problem(LogProbOnlyDistribution(), mfg.KL(NORMAL)),
    "target of L2 must implement sample": defer_problem(mfg.L2(LogProbOnlyDistribution())),
    "target of KL has dimension 3, but initial has dimension 2": defer_problem(
        mfg.KL(Normal(torch.zeros(3), 1.0))
    ),
    r"batch_shape=\(4, 2\)": lambda: mfg.KL(Normal(torch.zeros(4, 2), 1.0)),
    "Bernoulli is discrete": lambda: mfg.KL(Bernoulli(0.5)),
    r"Preference\(compute_sqrt_cost\) returned NaN at x = \[-": defer_problem(
        mfg.Preference(compute_sqrt_cost)
    ),
    "log_prob of the target of KL returned -inf": defer_problem(
        mfg.KL(Uniform(torch.zeros(2), 1.0))
    ),
    r"must return a tensor of shape \(61,\)": defer_problem(mfg.Preference(lambda x, t: x)),
    r"failed on torch.float32 points of shape \(61, 2\)": defer_problem(
        mfg.TerminalPreference(lambda x: x[:, 2])
    ),
    "has no gradient": defer_problem(mfg.TerminalPreference(lambda x: (x[:, 0] > 0).float())),
    "gradient of TerminalPreference.* is NaN": defer_problem(
        mfg.TerminalPreference(lambda x: torch.where(x[:, 0] > 0, x[:, 0].sqrt(), 0))
    ),
    "Preference needs a callable": lambda: mfg.Preference(3.0),
    "weight of Entropy must be at least 0": lambda: mfg.Entropy(-1),
    "costs must be a sum": defer_problem(NORMAL),
    "transport_weight must be positive": lambda: mfg.Problem(NORMAL, mfg.KL(NORMAL), 0),
    "diffusion must be at least 0": lambda: mfg.crowd_motion(diffusion=-0.1),
    "diffusion must be finite": lambda: mfg.crowd_motion(diffusion=torch.inf),
    "diffusion=0.1 needs method='stochastic'": lambda: mfg.solve(
        mfg.crowd_motion(diffusion=0.1), method="quasi_newton"
    ),
    "needs an initial density that is positive everywhere": lambda: mfg.solve(
        mfg.Problem(Uniform(torch.zeros(2), 1.0), mfg.KL(NORMAL), diffusion=0.1)
    ),
    "d must be between 2 and 2048": lambda: mfg.mixture_transport(10**9),
    "problem must be an mfg.Problem": lambda: mfg.solve(NORMAL),
    "method must be one of": defer_solve(method="adam"),
    "backend must be one of": defer_solve(backend="cuda"),
    "device must be cpu or cuda": defer_solve(device="gpu"),
    "seconds must be positive": defer_solve(seconds=0),
    "seed must be between": defer_solve(seed=2**64),
    "batch must be between": defer_solve(batch=10**9),
    "needs dimension 2; got 3": lambda: mfg.solve_on_grid(mfg.crowd_motion(3)),
    "needs a KL cost or diffusion": defer_grid_solve(mfg.L2(NORMAL)),
    "slices must be even": defer_grid_solve(mfg.KL(NORMAL), slices=3),
    "the grid would have": defer_grid_solve(mfg.KL(NORMAL), temperature=1e-6),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_input_raises_input_error(message):
    with pytest.raises(InputError, match=message):
        INVALID_CALLS[message]()


@pytest.mark.parametrize("method", ["stochastic", "quasi_newton"])
def test_nan_cost_during_training_names_the_term(method):
    start, goal = Normal(2.0, 0.1), Normal(-2.0, 0.1)
    problem = mfg.Problem(start, mfg.Preference(compute_sqrt_cost) + mfg.KL(goal))
    with pytest.raises(InputError, match=r"Preference\(compute_sqrt_cost\) returned NaN"):
        mfg.solve(problem, method=method, progress=False)
