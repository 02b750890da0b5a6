"""The training loop of `fit`: stopping, step control and recovery from faults."""

import functools
import math
import types
from unittest import mock

import numpy as np
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular import fit as fit_module
from otflow_ext._tabular import trainer
from tables import SMALL_FIT_SETTINGS, compute_banana_nll, compute_mean_nll, make_banana_rows
from training_hooks import patch_loss


def test_converges_and_returns_the_best_weights():
    data = make_banana_rows(200)
    flow = of.fit(data, **SMALL_FIT_SETTINGS)
    history = flow.history
    assert history.stopped == "converged"
    assert history.validation_nll == min(record.validation_nll for record in history.records)
    assert 0 < history.best < len(history.records) - 1
    validation_indices = np.random.default_rng([0, 0]).permutation(200)[: history.validation_rows]
    assert compute_mean_nll(flow, data[validation_indices]) == pytest.approx(
        history.validation_nll, abs=1e-5
    )


def test_fixed_step_nll_estimates_that_of_all_validation_rows():
    data = make_banana_rows(3000)
    flow = of.fit(data, iterations=50, validation_rows=1500, **SMALL_FIT_SETTINGS)
    record = flow.history.records[flow.history.best]
    rows = data[np.random.default_rng([0, 0]).permutation(3000)[:1500]]
    assert record.fixed_step_nll != record.validation_nll
    assert compute_mean_nll(flow, rows, steps=record.steps) == pytest.approx(
        record.fixed_step_nll, abs=0.003
    )


def test_stops_at_seconds(monkeypatch):
    clock = types.SimpleNamespace(seconds=0.0, monotonic=lambda: clock.seconds)

    def advance_clock(loss):
        clock.seconds += 1
        return loss

    monkeypatch.setattr(trainer, "time", clock)
    monkeypatch.setattr(fit_module, "time", clock)
    patch_loss(monkeypatch, range(1000), advance_clock)
    history = of.fit(make_banana_rows(1000), seconds=40, **SMALL_FIT_SETTINGS).history
    assert (history.stopped, history.records[-1].iteration) == ("seconds", 40)


@pytest.mark.parametrize("check_interval", [trainer.STEP_CHECK_INTERVAL, 10**9])
def test_steps_increase_and_validation_nll_has_no_discretization_bias(monkeypatch, check_interval):
    monkeypatch.setattr(trainer, "STEP_CHECK_INTERVAL", check_interval)
    one_step_progress = functools.partial(trainer.TrainingProgress, steps=1, min_steps=1)
    monkeypatch.setattr(trainer, "TrainingProgress", one_step_progress)
    generator = np.random.default_rng(0)
    angles = generator.integers(8, size=20_000) * math.pi / 4
    ring = np.stack([np.cos(angles), np.sin(angles)], 1) + 0.05 * generator.normal(size=(20_000, 2))
    flow = of.fit(ring, iterations=400, learning_rate=0.05, hidden=32, batch_size=128)
    entropy = math.log(8 * 2 * math.pi * math.e * 0.05**2)
    assert max(record.steps for record in flow.history.records[1:]) > 1
    assert flow.history.validation_nll > entropy - 0.1
    assert compute_mean_nll(flow, ring[:2000], steps=64) == pytest.approx(
        flow.history.validation_nll, abs=0.15
    )


def test_outliers_do_not_degrade_the_density_of_other_rows():
    data, test = make_banana_rows(3000), make_banana_rows(3000, seed=1)
    data[:15, 0], data[15:20] = 1e4, -1e12
    flow = of.fit(data, iterations=200, **SMALL_FIT_SETTINGS)
    assert compute_mean_nll(flow, test) < compute_banana_nll(test) + 0.2
    assert flow.log_prob(data[:20]).isfinite().all()


@pytest.mark.parametrize("faulty_iterations", [range(5, 6), range(60, 75)])
def test_non_finite_iterations_are_skipped(monkeypatch, faulty_iterations):
    patch_loss(monkeypatch, faulty_iterations, lambda loss: loss * math.nan)
    history = of.fit(make_banana_rows(1000), iterations=100, **SMALL_FIT_SETTINGS).history
    assert history.skipped_steps == len(faulty_iterations)
    assert history.validation_nll < history.gaussian_nll - 0.3


def test_state_for_other_ranks_is_copied_to_the_cpu():
    """Unpickling a CUDA tensor would create a context on the sender's GPU in every process."""
    on_gpu = mock.Mock(torch.Tensor)
    copied = trainer._copy_to_cpu({"state": {0: {"Q": [on_gpu]}}})
    on_gpu.detach().to.assert_called_once_with("cpu", copy=True)
    assert copied == {"state": {0: {"Q": [on_gpu.detach().to()]}}}
