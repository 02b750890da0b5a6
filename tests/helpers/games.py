"""Mean field games with closed-form optima, and solutions with random weights."""

import math

import torch
from torch.distributions import MultivariateNormal, Normal

from otflow_ext import mfg
from otflow_ext.mfg._dilation import Dilation
from otflow_ext.mfg._evaluation import Estimate, SimulatedObjective
from otflow_ext.mfg._solution_file import SolutionState, Status
from otflow_ext.mfg._trainer import StepCheck
from otflow_ext.mfg._value_network import ValueNetwork
from support import make_potential

# The optimal map of `make_gaussian_problem` is x ↦ FINAL_MEAN + MAP_MATRIX (x − INITIAL_MEAN).
INITIAL_MEAN, FINAL_MEAN = torch.tensor([1.0, 2.0]), torch.tensor([-0.85185185, 0.38709677])
MAP_MATRIX = torch.tensor([[0.72837929, -0.27273519], [-0.27273519, 1.51607658]])
GAUSSIAN_OPTIMUM = 7.08983917

SOLUTION_METHODS = {
    "value": lambda solution, x: solution.value(x, 0.4),
    "velocity": lambda solution, x: solution.velocity(x, 0.4),
    "push_forward": lambda solution, x: solution.push_forward(x)[0],
    "pull_back": lambda solution, x: solution.pull_back(x, 0.7)[1],
    "log_density": lambda solution, x: solution.log_density(x, 0.6),
    "trajectories": lambda solution, x: solution.trajectories(x, [0, 0.5, 1]).log_density,
}


def make_normal(mean, std):
    return Normal(torch.tensor(mean, dtype=torch.float64), std)


def make_gaussian_problem(unit=1.0, origin=0.0):
    covariances = torch.tensor([[[0.5, 0.2], [0.2, 0.3]], [[0.2, 0.0], [0.0, 0.6]]]) * unit**2
    initial = MultivariateNormal(origin + unit * INITIAL_MEAN, covariances[0])
    target = MultivariateNormal(origin + unit * torch.tensor([-1.0, 0.0]), covariances[1])
    return mfg.Problem(initial, mfg.KL(target, 5), transport_weight=2 / unit**2)


def make_congestion_problem(d):
    """At the optimum, each coordinate has the standard deviation 0.73590621 at t = ½."""
    density = Normal(torch.zeros(d), math.sqrt(0.3))
    return mfg.Problem(density, mfg.Entropy(1) + mfg.KL(density, 5))


def make_solution(initial=None, status=(None, []), network=None):
    """With the defaults, return the solution that tests/data/mfg_v1.otflow holds."""
    if network is None:
        potential = make_potential(2, quadratic="full", dtype=torch.float32)
        network = ValueNetwork(potential, torch.tensor([0.5, -1.0]), 1.5, 1.25, 2.0)
    estimate = Estimate(3.0, 0.001, {"transport": 1.0, "kl": 2.0}, 0.02)
    initial, step_checks = (
        initial or mfg.mixture_transport(2).initial,
        [StepCheck(50, 4, 3.25, 3.5)],
    )
    simulation = SimulatedObjective(3.01, 0.02) if network.diffusion else None
    return mfg.Solution(
        SolutionState(network, initial, estimate, step_checks, Status(*status), simulation)
    )


def make_time_varying_network(diffusion):
    """Return a float64 network in two dimensions, whose every term is random."""
    generator = torch.Generator().manual_seed(0)
    center, drift = torch.tensor([[0.3, -0.2], [0.5, -1.0]], dtype=torch.float64)
    network = ValueNetwork(make_potential(2, quadratic="full"), center, 0.7, 1.5, 2.0)
    network.add_time_terms(drift)
    if diffusion:
        network.add_diffusion(diffusion, Dilation(-0.4, 1.5), make_potential(2, quadratic="full"))
    for name, tensor in network.state_dict().items():
        if "time_quadratic" in name:
            tensor.normal_(std=0.05, generator=generator)
    return network
