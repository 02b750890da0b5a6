"""The default width and batch size, and resuming with those of another device."""

from unittest import mock

import pytest
import torch

import otflow_ext as of
from otflow_ext._serialization.container import read_container, write_container
from otflow_ext._tabular import fit as fit_module
from otflow_ext._tabular.checkpoint import STATE_FORMAT, get_state_path, read_saved_settings
from otflow_ext._tabular.default_sizes import FitSizes, choose_default_sizes
from tables import make_banana_rows

DATA = make_banana_rows(100)


@pytest.mark.parametrize(
    ("device_type", "row_count", "process_count", "expected"),
    [
        ("cpu", 10**6, 4, (64, 256)),
        ("cuda", 10**6, 1, (128, 2112)),
        ("cuda", 10**6, 2, (128, 4224)),
        ("cuda", 100_000, 2, (128, 768)),
        ("cuda", 34_816, 1, (128, 272)),
        ("cuda", 34_815, 1, (64, 256)),
        ("cuda", 5, 1, (64, 256)),
    ],
)
def test_sizes_follow_device_and_table(
    monkeypatch, device_type, row_count, process_count, expected
):
    properties = mock.Mock(multi_processor_count=132)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    assert choose_default_sizes(torch.device(device_type), row_count, process_count) == expected


def test_checkpoint_keeps_the_defaults_of_its_first_device(tmp_path):
    path = tmp_path / "model"
    with mock.patch.object(fit_module, "choose_default_sizes", return_value=FitSizes(8, 48)):
        of.fit(DATA, iterations=1, checkpoint=path)
    assert of.fit(DATA, iterations=2, checkpoint=path).history.records[-1].iteration == 2
    assert read_saved_settings(path).sizes == (8, 48)
    with pytest.raises(ValueError, match="other data or settings"):
        of.fit(DATA, iterations=3, checkpoint=path, batch_size=256)
    of.fit(DATA, iterations=1, checkpoint=path, resume=False)
    assert read_saved_settings(path).sizes == (64, 256)


def test_state_file_without_a_batch_size_resumes(tmp_path):
    of.fit(DATA, iterations=1, checkpoint=(path := tmp_path / "model"))
    _, metadata, tensors = read_container(get_state_path(path), STATE_FORMAT, "a training state")
    del metadata["batch_size"]
    write_container(get_state_path(path), STATE_FORMAT, metadata, tensors)
    assert of.fit(DATA, iterations=2, checkpoint=path).history.records[-1].iteration == 2
