"""Fitting, scoring and sampling on a CUDA device."""

import copy
import math
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular import device_batches, trainer
from otflow_ext._tabular.batches import BatchSampler
from otflow_ext._tabular.preprocessing.columns import preprocess_table
from otflow_ext._training.device_loop import DeviceLoop
from simulated_gpu import check_cuda_replays, forbid_cuda_sync, needs_gpu
from support import make_flow, make_random_tensor
from tables import compute_banana_nll, compute_mean_nll, make_banana_rows, make_customer_frame
from training_hooks import patch_loss

pytestmark = [needs_gpu, pytest.mark.filterwarnings("error:otflow_ext")]


@pytest.fixture(scope="module")
def frame():
    noise = np.random.default_rng(0).normal(size=(2000, 3))
    price = np.exp(noise[:, 0] + noise[:, 1] ** 2 / 3)
    return pd.DataFrame({"price": price, "size": noise[:, 1], "season": noise[:, 2]})


def fit_on_cuda(frame, **keywords):
    data, context = frame[["price", "size"]], frame[["season"]]
    return of.fit(data, context, bounds={"price": (0, None)}, hidden=16, device="cuda", **keywords)


@torch.no_grad()
def score_frame(flow, frame):
    return flow.log_prob(frame[["price", "size"]], frame[["season"]]).cpu()


def test_fit_resumes_and_its_file_matches_on_the_cpu(frame, tmp_path):
    path = tmp_path / "model.otflow"
    fit_on_cuda(frame, iterations=50, checkpoint=path)
    flow = fit_on_cuda(frame, iterations=150, checkpoint=path)
    assert flow.history.records[-1].iteration == 150
    assert flow.history.validation_nll < flow.history.gaussian_nll
    samples = flow.sample((), frame[["season"]])
    assert samples.is_cuda and (samples[:, 0] >= 0).all()
    expected = score_frame(of.load(path), frame)
    torch.testing.assert_close(score_frame(flow, frame), expected, atol=0.01, rtol=0)


def test_whole_table_trains_in_a_graph_and_matches_on_the_cpu(monkeypatch):
    replay, table = check_cuda_replays(monkeypatch), make_customer_frame()
    flow = of.fit(table, iterations=100, hidden=16, device="cuda")
    assert replay.call_count >= 80 and flow.history.validation_nll < flow.history.gaussian_nll
    pd.testing.assert_series_equal(flow.sample_frame(100).dtypes, table.dtypes)
    rows = table[:50].assign(spend=table["spend"].mask(table.index % 2 == 0))
    assert flow.impute(rows).notna().all(axis=None)
    actual = flow.log_prob(rows).cpu()
    torch.testing.assert_close(actual, flow.cpu().log_prob(rows), atol=0.02, rtol=0)


@pytest.mark.parametrize("memory_fraction", [0.25, 0], ids=["device table", "host table"])
def test_fit_replays_a_graph_without_synchronizing(frame, monkeypatch, memory_fraction):
    monkeypatch.setattr(device_batches, "_MAX_MEMORY_FRACTION", memory_fraction)
    replay = check_cuda_replays(monkeypatch)
    history = fit_on_cuda(frame, iterations=100).history
    assert replay.call_count >= 80 and history.skipped_steps == 0
    assert history.validation_nll < history.gaussian_nll


@pytest.mark.parametrize("column_count", [20, 130])
def test_fit_captures_each_of_torchs_lu_routines(monkeypatch, column_count):
    replay = check_cuda_replays(monkeypatch)
    of.fit(make_random_tensor(600, column_count), iterations=5, hidden=32, device="cuda")
    assert replay.call_count == 3


def test_batches_are_drawn_without_synchronizing():
    sampler = BatchSampler(preprocess_table(np.arange(50), None, None), 0, 10, 10)
    source = device_batches.select_batch_source(sampler, torch.device("cuda"))
    with forbid_cuda_sync():
        rows = torch.cat([source.get_batch(iteration).x for iteration in range(4, 8)])
    assert rows.is_cuda
    assert sorted(rows.round().flatten().tolist()) == sorted(sampler.training_indices)


@pytest.fixture
def freeze_splines(monkeypatch):
    """Makes a fit repeatable. The splines' gradients are summed in no fixed order, and the
    optimizer amplifies a relative difference of 1e-7 to 0.2 nats within 20 iterations."""
    create_optimizer = trainer.create_optimizer

    def create_without_splines(model, *arguments):
        for name, parameter in model.named_parameters():
            if name.endswith(".bends"):
                parameter.register_hook(torch.zeros_like)
        return create_optimizer(model, *arguments)

    monkeypatch.setattr(trainer, "create_optimizer", create_without_splines)


def fit_and_score(frame):
    flow = fit_on_cuda(frame, iterations=100)
    assert flow.history.best > 0  # Two Gaussian fits would be equal without any training.
    return score_frame(flow, frame)


@pytest.mark.usefixtures("freeze_splines")
def test_fit_in_a_graph_matches_eager_iterations(frame, monkeypatch):
    actual = fit_and_score(frame)
    monkeypatch.setattr(trainer, "DeviceLoop", lambda device, _: DeviceLoop(device, False))
    expected = fit_and_score(frame)
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


def test_non_finite_replays_are_skipped(frame, monkeypatch):
    factor, train_iteration = torch.ones((), device="cuda"), trainer.Trainer._train_iteration

    def train_faulty_iteration(self, spent_fraction):
        factor.fill_(math.nan if self.progress.iteration in (5, 6, 40) else 1)
        train_iteration(self, spent_fraction)

    monkeypatch.setattr(trainer.Trainer, "_train_iteration", train_faulty_iteration)
    patch_loss(monkeypatch, range(1000), lambda loss: loss * factor)
    history = fit_on_cuda(frame, iterations=100).history
    assert history.skipped_steps == 3 and history.validation_nll < history.gaussian_nll


def test_fit_stops_at_seconds_when_the_device_is_slower_than_the_host(frame, monkeypatch):
    def delay_device(loss):
        torch.cuda._sleep(200_000_000)  # about 0.1 s
        return loss

    fit_on_cuda(frame, iterations=4)
    patch_loss(monkeypatch, range(1000), delay_device)
    start = time.monotonic()
    assert fit_on_cuda(frame, seconds=2.5).history.stopped == "seconds"
    assert time.monotonic() - start < 3.3


def test_default_sizes_learn_and_resume_on_the_cpu(tmp_path):
    rows, test, path = make_banana_rows(10**5), make_banana_rows(3000, seed=1), tmp_path / "model"
    of.fit(rows, iterations=200, device="cuda", checkpoint=path)
    flow = of.fit(rows, iterations=201, checkpoint=path)
    assert (flow.potential.hidden, flow.history.records[-1].iteration) == (128, 201)
    assert compute_mean_nll(flow, test) == pytest.approx(compute_banana_nll(test), abs=0.06)


@pytest.mark.usefixtures("freeze_splines")
def test_fit_in_an_nccl_process_group_matches_one_process(frame):
    expected = fit_and_score(frame)
    torch.distributed.init_process_group(
        "nccl", store=torch.distributed.HashStore(), rank=0, world_size=1
    )
    try:
        actual = fit_and_score(frame)
    finally:
        torch.distributed.destroy_process_group()
    torch.testing.assert_close(actual, expected, atol=0.02, rtol=0)


@torch.no_grad()
def test_error_control_meets_a_tight_tolerance_on_a_steep_flow():
    flow = make_flow(7, 72, dtype=torch.float32, tolerance=0.001)
    flow.potential.w.weight.mul_(10)
    x, exact = 1.5 * make_random_tensor(600, 7).cuda(), copy.deepcopy(flow).double().cuda()
    flow.cuda()
    assert (flow.log_prob(x.float()) - exact.log_prob(x, steps=400)).abs().max() <= 0.001
    assert (flow.generate(x.float()) - exact.generate(x, steps=400)).norm(dim=1).max() <= 0.0001


def test_threads_share_a_model():
    flow = make_flow(5, 40, dtype=torch.float32).cuda().requires_grad_(False)
    batches = make_random_tensor(8, 300, 5, dtype=torch.float32).cuda()
    with ThreadPoolExecutor(4) as pool:
        actual = list(pool.map(flow.log_prob, batches))
    assert all(map(torch.equal, actual, map(flow.log_prob, batches)))


def test_mmd_matches_the_cpu():
    first, second = make_random_tensor(500, 4), make_random_tensor(400, 4, seed=2) + 0.3
    expected = float(of.mmd(first, second))
    assert float(of.mmd(first.cuda(), second.cuda())) == pytest.approx(expected, rel=1e-6)
