"""The training loop of the experiments and of `fit_log_density`."""

import itertools

import pytest

from otflow_ext._training.loop import TrainingLoop
from otflow_ext.experiments._training import RunOptions

BUDGET = RunOptions(seconds=100).get_budget(default_iterations=5)


@pytest.fixture(autouse=True)
def count_seconds(monkeypatch):
    monkeypatch.setattr("time.monotonic", itertools.count().__next__)


def test_time_limit_ends_loop_and_decays_learning_rate():
    loop = TrainingLoop(BUDGET, "test")
    factors = [loop.learning_rate_factor for _ in loop]
    assert len(factors) == 100 and max(factors) == 1 and max(factors[0], factors[-1]) < 0.05


def test_earlier_and_reserved_seconds_count():
    loop = TrainingLoop(BUDGET, "test", start_time=-30)
    loop.reserved_seconds = 20
    assert len([*loop]) == 50
