"""The script that tests/tabular/test_fit.py runs on two processes with torchrun."""

import atexit
import sys
import weakref
from pathlib import Path
from unittest import mock

import pytest
import torch

import otflow_ext as of
from otflow_ext._tabular import trainer
from otflow_ext._tabular.parameter_groups import get_trained_parameters
from otflow_ext._utils import devices
from tables import make_banana_rows, make_customer_frame

# An odd batch does not split evenly.
SETTINGS = {"batch_size": 101, "hidden": 16}


def fit_with_momentum():
    """Uses SGD, because SOAP amplifies rounding errors enough to hide a wrong gradient."""

    def create_optimizer(flow, sampler):
        return torch.optim.SGD(get_trained_parameters(flow), momentum=0.9)

    with mock.patch.object(trainer, "create_optimizer", create_optimizer):
        context = make_banana_rows(1000, seed=1)  # for a context network, with dropout
        return of.fit(make_banana_rows(1000) + context, context, iterations=50, **SETTINGS)


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    # Registered first, so that it runs after fit's own handler.
    atexit.register(lambda: (output_directory / f"group{rank}").write_text(str(group())))
    flow = of.fit(
        make_banana_rows(1000),
        iterations=50,
        checkpoint=output_directory / "checkpoint",
        **SETTINGS,
    )
    rank, group = torch.distributed.get_rank(), weakref.ref(torch.distributed.group.WORLD)
    flow.save(output_directory / f"rank{rank}")
    fit_with_momentum().save(output_directory / f"momentum{rank}")

    weights = torch.linspace(0, 1, 500)
    whole_table = of.fit(make_customer_frame(500), weights=weights, iterations=25, **SETTINGS)
    whole_table.save(output_directory / f"whole_table{rank}")

    # Only the constructor of DistributedDataParallel broadcasts tensors; no iteration does.
    original = torch.distributed._broadcast_coalesced
    with mock.patch("torch.distributed._broadcast_coalesced", wraps=original) as broadcast:
        resumed = of.fit(
            make_banana_rows(1000),
            iterations=55,
            checkpoint=output_directory / "checkpoint",
            **SETTINGS,
        )
    assert broadcast.call_count == 1
    broadcast.reset_mock()  # Its recorded arguments hold the process group.
    assert [record.iteration for record in resumed.history.records] == [0, 25, 50, 55]
    resumed.save(output_directory / f"resumed{rank}")

    with pytest.raises(ValueError, match="other data or settings"):
        of.fit(make_banana_rows(999), checkpoint=output_directory / "checkpoint", **SETTINGS)
    assert of.fit(make_banana_rows(1000), seconds=0.3, **SETTINGS).history.stopped == "seconds"

    # On a GPU's route, rank 0 alone reads the queued results for a checkpoint.
    with (
        mock.patch.object(devices, "_SYNCHRONOUS_DEVICE_TYPES", ()),
        mock.patch("otflow_ext._tabular.trainer.CHECKPOINT_SECONDS", 0.05),
    ):
        settings = {"seconds": 1000, "iterations": 35, "checkpoint": output_directory / "queued"}
        of.fit(make_banana_rows(1000), **settings, **SETTINGS).save(
            output_directory / f"queued{rank}"
        )
    with pytest.raises(ValueError, match="same rows"):
        of.fit(make_banana_rows(1000, seed=rank), **SETTINGS)
