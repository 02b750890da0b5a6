"""The step controller of a user's training loop."""

import math

import pytest
import torch

import otflow_ext as of
from support import make_flow, make_random_tensor
from tables import make_customer_frame

X = make_random_tensor(100, 3)


def run_calls(controller, count, *batch):
    return [controller.choose_steps(*batch) for _ in range(count)]


@torch.no_grad()
def make_steep_flow():
    flow = make_flow(3, 16)
    flow.potential.w.weight.mul_(8)
    return flow


@torch.no_grad()
def test_steps_follow_the_stiffness_of_the_flow():
    controller = of.StepController(flow := make_steep_flow())
    steps = run_calls(controller, 400, X)[-1]
    errors = [(flow.log_prob(X, steps=n) - flow.log_prob(X)).abs().mean() for n in (3, steps)]
    assert errors[1] < 0.06 < errors[0]
    flow.potential.reset_parameters()
    assert run_calls(controller, 400, X)[-1] == 3


def test_loaded_state_continues_the_sequence():
    first, second = (of.StepController(flow) for flow in [make_steep_flow()] * 2)
    run_calls(first, 20, X)
    second.load_state_dict(first.state_dict())
    assert run_calls(second, 100, X) == run_calls(first, 100, X)


def test_non_finite_rows_add_no_steps():
    controller = of.StepController(of.OTFlow(3, context=1).double())
    assert run_calls(controller, 50, X.where(X < 0, math.nan).view(2, 50, 3), X[0, :1])[-1] == 3


def test_fitted_flow_takes_its_table():
    flow = of.fit(frame := make_customer_frame(200), iterations=1, hidden=4)
    assert of.StepController(flow, min_steps=2).choose_steps(frame) == 2


def test_invalid_arguments_are_rejected():
    with pytest.raises(ValueError, match="max_steps"):
        of.StepController(of.OTFlow(3), min_steps=5, max_steps=4)
    with pytest.raises(TypeError, match="must be an OTFlow"):
        of.StepController(of.Potential(3))
    with pytest.raises(ValueError, match="needs the keys"):
        of.StepController(of.OTFlow(3)).load_state_dict({"steps": 3})
