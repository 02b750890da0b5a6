import pytest

from otflow_ext._training.step_control import StepPolicy, evaluate_step_doubling


def test_step_doubling_evaluates_the_steps_and_twice_as_many():
    assert evaluate_step_doubling(lambda steps: f"{steps} steps", 3) == ("3 steps", "6 steps")


@pytest.mark.parametrize("initial_steps", [3, 64])
def test_steps_settle_where_a_fourth_order_error_meets_the_tolerance(initial_steps):
    controller = StepPolicy(initial_steps, min_steps=3, max_steps=64, tolerance=0.05)
    step_counts = []
    for _ in range(100):
        controller.update_steps(500 / controller.steps**4)
        step_counts.append(controller.steps)
    (final_steps,) = set(step_counts[-20:])
    assert 0.05 / 25 <= 500 / final_steps**4 <= 0.05


def test_one_error_slightly_above_the_tolerance_does_not_add_steps():
    controller = StepPolicy(6, min_steps=3, max_steps=64, tolerance=0.05)
    controller.update_steps(0.08)
    assert controller.steps == 6
    controller.update_steps(0.08)
    assert controller.steps == 8


@pytest.mark.parametrize(("error", "expected"), [(0, 3), (1, 20)])
def test_steps_stay_within_their_limits(error, expected):
    controller = StepPolicy(10, min_steps=3, max_steps=20)
    for _ in range(50):
        controller.update_steps(error)
    assert controller.steps == expected


def test_multiply_steps_rounds_up_and_reports_the_limit():
    controller = StepPolicy(3, min_steps=3, max_steps=7)
    results = [(controller.multiply_steps(1.5), controller.steps) for _ in range(3)]
    assert results == [(True, 5), (True, 7), (False, 7)]
