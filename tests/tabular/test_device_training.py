"""The route that `fit` takes on a GPU, on a simulated one."""

import math
from unittest import mock

import numpy as np
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular import device_batches, trainer
from otflow_ext._tabular.batches import BatchSampler
from otflow_ext._tabular.initialization.flow import create_initial_flow
from otflow_ext._tabular.preprocessing.columns import preprocess_table
from otflow_ext._training.distributed import DistributedContext
from simulated_gpu import HostTensorDetector, SimulatedGpu, SyncDetector
from tables import have_equal_weights, make_banana_rows, make_customer_frame
from training_hooks import patch_loss

DATA, CONTEXT = np.split(np.c_[make_banana_rows(300), np.arange(300) % 7], [2], 1)
BOUNDS = {0: (-10, None)}


def make_trainer(device="cpu", dtype=torch.float32, is_mixed=False):
    data = make_customer_frame(300) if is_mixed else DATA
    options = {"numeric_only": not is_mixed, "context_network": True}
    table = preprocess_table(data, CONTEXT, None if is_mixed else BOUNDS, **options)
    sampler = BatchSampler(table, seed=0, batch_size=32, validation_row_count=20)
    flow, weights = create_initial_flow(sampler, hidden=4, layers=2)
    flow.backend, distributed = "fused", DistributedContext(torch.device(device), False)
    return trainer.Trainer(flow.to(device, dtype), weights, sampler, 0.02, distributed)


def run_iterations(instance, count):
    for index in range(count):
        instance._train_iteration(spent_fraction=0.5 + index / 100)


def assert_same_training(actual, expected, tolerance=0):
    actual, expected = actual.copy_state(), expected.copy_state()
    assert vars(actual.progress) == pytest.approx(vars(expected.progress), tolerance, tolerance)
    for name in ("model_weights", "ema_weights"):
        torch.testing.assert_close(
            getattr(actual, name), getattr(expected, name), atol=tolerance, rtol=0
        )


@pytest.mark.parametrize("is_mixed", [False, True])
def test_updates_equal_those_of_the_cpu_route(monkeypatch, is_mixed):
    # Identity bases, because SOAP's eigenvectors amplify rounding differences.
    monkeypatch.setattr(
        torch.linalg, "eigh", lambda a: mock.Mock(eigenvectors=torch.eye(len(a), dtype=a.dtype))
    )
    monkeypatch.setattr(trainer, "_MAX_GRADIENT_NORM", 0.1)
    run_iterations(expected := make_trainer(dtype=torch.float64, is_mixed=is_mixed), 10)
    SimulatedGpu(monkeypatch)
    actual = make_trainer(dtype=torch.float64, is_mixed=is_mixed)
    actual.batch_source = actual.sampler
    run_iterations(actual, 10)
    assert_same_training(actual, expected, tolerance=1e-9)


def test_replay_equals_eager_across_a_refinement_a_step_change_and_a_rollback(monkeypatch):
    gpu, trainers = SimulatedGpu(monkeypatch), []
    for gpu.use_graphs in (False, True):
        trainers.append(instance := make_trainer())
        instance.optimizer.precondition_frequency = 4
        run_iterations(instance, 10)
        instance.progress.increase_steps()
        run_iterations(instance, 4)
        instance._rollback_and_reduce_lr()
        run_iterations(instance, 5)
    assert gpu.get_replay_counts() == [8, 2, 3]
    assert_same_training(*trainers)


@pytest.mark.parametrize("is_mixed", [False, True])
def test_only_the_optimizers_bases_synchronize(monkeypatch, is_mixed):
    SimulatedGpu(monkeypatch)
    instance, names = make_trainer(is_mixed=is_mixed), []
    instance.optimizer.precondition_frequency = 9
    run_iterations(instance, 1)
    with SyncDetector():
        run_iterations(instance, 8)  # The last of these starts an epoch.
    with SyncDetector(names.append):
        run_iterations(instance, 1)
    assert set(names) == {"linalg_qr"}


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize("is_mixed", [False, True])
def test_iteration_uses_no_host_tensor(monkeypatch, is_mixed):
    monkeypatch.setattr(trainer, "compute_initial_nll", lambda *_: torch.zeros(20))
    monkeypatch.setattr(device_batches.DeviceBatchSampler, "_seed_generator", lambda *_: None)
    with mock.patch.object(torch, "Generator", return_value=torch.Generator()):  # none for meta
        instance = make_trainer("meta", is_mixed=is_mixed)
    with HostTensorDetector():
        run_iterations(instance, 2)
    assert [result.device.type for result in instance.device_loop._results] == ["meta"] * 2


@pytest.mark.parametrize("factor", [math.nan, math.inf])
def test_non_finite_iteration_changes_no_weight(monkeypatch, factor):
    SimulatedGpu(monkeypatch)
    patch_loss(monkeypatch, [1, 4], lambda loss: loss * factor)
    run_iterations(instance := make_trainer(), 3)
    before = instance.copy_state()
    run_iterations(instance, 1)
    after = instance.copy_state()
    torch.testing.assert_close(after[-2:], before[-2:], atol=0, rtol=0)
    assert (after.history.skipped_steps, after.progress.training_row_count) == (2, 64)
    assert after.progress.training_nll_sum == before.progress.training_nll_sum
    run_iterations(instance, 1)
    assert all(weight.isfinite().all() for weight in instance.parameters)
    assert not torch.equal(instance.model.potential.A, before.model_weights["potential.A"])


def fit_rows(**settings):
    return of.fit(DATA, CONTEXT, bounds=BOUNDS, hidden=4, layers=2, batch_size=32, **settings)


def test_consecutive_skips_roll_back_at_the_next_step_check(monkeypatch):
    SimulatedGpu(monkeypatch)
    patch_loss(monkeypatch, range(3, 100), lambda loss: loss * math.nan)
    iterations = []
    monkeypatch.setattr(
        trainer.Trainer,
        "_rollback_and_reduce_lr",
        lambda t: iterations.append(t.progress.iteration),
    )
    assert fit_rows(iterations=17).history.skipped_steps == 15
    assert iterations == [16]


def test_fit_resumes_exactly_between_step_checks(monkeypatch, tmp_path):
    SimulatedGpu(monkeypatch)
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", 0)
    expected = fit_rows(iterations=20)
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch_loss(patch, [4], mock.Mock(side_effect=MemoryError))
        fit_rows(iterations=20, checkpoint=tmp_path / "model")
    monkeypatch.setattr(trainer, "CHECKPOINT_SECONDS", math.inf)
    actual = fit_rows(iterations=20, checkpoint=tmp_path / "model")
    assert actual.history.best and have_equal_weights(actual, expected)
    assert actual.history.records[-1].training_nll == expected.history.records[-1].training_nll
