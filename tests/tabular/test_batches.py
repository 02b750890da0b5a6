"""The split of a table, and its batches."""

from unittest import mock

import numpy as np
import pytest
import torch

from otflow_ext._tabular import device_batches
from otflow_ext._tabular.batches import BatchSampler
from otflow_ext._tabular.device_batches import DeviceBatchSampler, select_batch_source
from otflow_ext._tabular.preprocessing.columns import preprocess_table


def make_sampler():
    """Each row of the table is its own index, so rounding removes the noise and identifies it."""
    table = preprocess_table(np.arange(50), np.cos(np.arange(50)), None)
    return BatchSampler(table, seed=0, batch_size=10, validation_row_count=10)


@pytest.fixture(params=["host", "device"])
def make_source(request):
    if request.param == "host":
        return make_sampler
    return lambda: DeviceBatchSampler(make_sampler(), torch.device("cpu"))


def test_one_epoch_and_the_validation_set_partition_the_rows(make_source):
    parts = [make_sampler().validation_set, *map(make_source().get_batch, range(4, 8))]
    rows = torch.cat([part.x for part in parts]).flatten()
    assert sorted(rows.round().tolist()) == list(range(50))


def test_batch_does_not_depend_on_earlier_calls(make_source):
    sampler = make_source()
    earlier_batches = [sampler.get_batch(iteration) for iteration in range(9)]
    assert all(map(torch.equal, sampler.get_batch(9), make_source().get_batch(9)))
    assert not torch.equal(earlier_batches[0].x.round(), earlier_batches[4].x.round())


def test_each_row_has_one_trace_node_in_each_half_of_its_path(make_source):
    fractions = make_source().get_batch(0).node_fractions
    assert (2 * fractions).floor().tolist() == [[0, 1]] * 10


def test_rows_have_new_uniform_noise_and_their_own_context(make_source):
    x, context, _ = map(torch.cat, zip(*map(make_source().get_batch, range(40)), strict=True))
    torch.testing.assert_close(context, x.round().cos())
    noise = x - x.round()
    assert len(noise.unique()) == 400 and noise.std() == pytest.approx(12**-0.5, abs=0.03)


@pytest.mark.parametrize(
    ("total_bytes", "error", "is_on_device"),
    [(10**6, None, True), (10**4, None, False), (10**6, torch.OutOfMemoryError, False)],
)
def test_table_stays_on_the_host_unless_it_fits(monkeypatch, total_bytes, error, is_on_device):
    properties = mock.Mock(total_memory=total_bytes)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(device_batches, "DeviceBatchSampler", mock.Mock(side_effect=error))
    sampler = make_sampler()
    assert (select_batch_source(sampler, torch.device("cuda")) is not sampler) == is_on_device
