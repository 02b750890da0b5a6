from unittest import mock

import pytest

from otflow_ext._training.clock import TrainingClock


def read_clock(distributed, iteration_count):
    """Measures every 16th iteration. The first takes 100 s, and each of the others 2 s."""
    get_seconds = mock.Mock()
    clock, readings = TrainingClock(get_seconds, distributed), []
    for iteration in range(iteration_count):
        get_seconds.return_value = 98 + 2 * iteration if iteration else 0
        read_seconds = clock.estimate_seconds if iteration % 16 else clock.measure_seconds
        readings.append(read_seconds(iteration))
    return readings, get_seconds.call_count


def test_one_process_always_measures():
    assert read_clock(None, 40) == ([0, *range(100, 178, 2)], 40)


def test_estimates_skip_the_broadcast_and_ignore_the_first_iteration():
    distributed = mock.Mock(**{"broadcast_elapsed_time.side_effect": lambda seconds: seconds})
    readings, _ = read_clock(distributed, 64)
    assert readings == pytest.approx([0, *range(100, 226, 2)])
    assert distributed.broadcast_elapsed_time.call_count == 17 + 2
