"""Saving and loading of solutions."""

import math

import pytest
import safetensors.torch
import torch
from torch import distributions

import otflow_ext as of
from games import SOLUTION_METHODS, make_solution, make_time_varying_network
from otflow_ext import mfg
from otflow_ext._serialization.container import read_container, write_container
from otflow_ext._utils.errors import InputError
from otflow_ext.mfg._solution_file import FORMAT
from otflow_ext.mfg._trainer import StepCheck
from support import DATA_DIRECTORY, make_random_tensor

VERSION_1_FILE = DATA_DIRECTORY / "mfg_v1.otflow"


@pytest.fixture
def solution():
    return make_solution()


@pytest.mark.parametrize("method", SOLUTION_METHODS.values(), ids=SOLUTION_METHODS)
def test_loaded_solution_gives_identical_results(solution, method, tmp_path):
    solution.save(tmp_path / "game")
    assert torch.equal(
        method(mfg.load(tmp_path / "game"), make_random_tensor(4, 2)),
        method(solution, make_random_tensor(4, 2)),
    )


@pytest.mark.parametrize("diffusion", [0.0, 0.3])
def test_time_varying_solution_round_trips(diffusion, tmp_path):
    solution = make_solution(network=make_time_varying_network(diffusion))
    solution.save(tmp_path / "game")
    loaded, x = mfg.load(tmp_path / "game"), make_random_tensor(4, 2)
    for name in ("diffusion", "simulated_objective", "simulated_standard_error"):
        assert getattr(loaded, name) == getattr(solution, name)
    for method in SOLUTION_METHODS.values():
        assert torch.equal(method(loaded, x), method(solution, x))


@pytest.mark.parametrize("key", ["drift", "potential.time.matrices", "log_density.time.vectors"])
def test_load_rejects_time_varying_tensor_of_wrong_shape(key, tmp_path):
    make_solution(network=make_time_varying_network(0.3)).save(path := tmp_path / "game")
    _, metadata, tensors = read_container(path, FORMAT, "a solution")
    write_container(path, FORMAT, metadata, tensors | {key: tensors[key][:1]})
    with pytest.raises(InputError, match=key.split(".")[-1]):
        mfg.load(path)


def test_load_reads_version_1(solution):
    loaded = mfg.load(VERSION_1_FILE)
    assert loaded.converged is None
    assert (repr(loaded), loaded.audits) == (repr(solution), solution.audits)
    torch.testing.assert_close(
        *(s.log_density(make_random_tensor(4, 2).float(), 1) for s in (loaded, solution))
    )


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("status", [(True, []), (False, ["not optimal"]), (None, [])])
def test_status_round_trips(status, tmp_path):
    make_solution(status=status).save(tmp_path / "game")
    loaded = mfg.load(tmp_path / "game")
    assert (loaded.converged, loaded.warnings) == status


def test_non_finite_step_check_round_trips(solution, tmp_path):
    solution.audits.append(StepCheck(100, 4, math.nan, math.inf))
    solution.save(tmp_path / "game")
    assert str(mfg.load(tmp_path / "game").audits) == str(solution.audits)


def test_load_rejects_damaged_weights(solution, tmp_path):
    solution.save(path := tmp_path / "game")
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))
    with pytest.raises(InputError, match="checksum"):
        mfg.load(path)


def test_unsupported_initial_density_must_be_passed_to_load(tmp_path):
    initial = distributions.Independent(distributions.Gumbel(torch.zeros(2), 1.0), 1)
    solution, x = make_solution(initial), make_random_tensor(4, 2)
    with pytest.warns(UserWarning, match="without the initial density.*Gumbel.*initial="):
        solution.save(tmp_path / "game")
    with pytest.raises(InputError, match="initial="):
        mfg.load(tmp_path / "game").log_density(x, 1)
    loaded = mfg.load(tmp_path / "game", initial)
    assert torch.equal(loaded.log_density(x, 1), solution.log_density(x, 1))


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(VERSION_1_FILE.read_bytes()[:-9]), "truncated"),
        (lambda path: of.OTFlow(2, 4).save(path), "not the solution of a mean field game"),
        (
            lambda path: safetensors.torch.save_file({}, path, {"format": FORMAT, "version": "3"}),
            "format version 3",
        ),
    ],
)
def test_load_error_names_file_and_cause(write, message, tmp_path):
    write(tmp_path / "bad")
    with pytest.raises(InputError, match=f"cannot load .*bad.*{message}"):
        mfg.load(tmp_path / "bad")


@pytest.mark.parametrize("section", ["estimate", "status"])
def test_load_rejects_key_outside_schema(solution, section, tmp_path):
    solution.save(path := tmp_path / "game")
    _, metadata, tensors = read_container(path, FORMAT, "a solution")
    metadata["solution"][section]["extra"] = 1
    write_container(path, FORMAT, metadata, tensors)
    with pytest.raises(InputError, match=r"cannot load .*expected the keys .*extra"):
        mfg.load(path)
