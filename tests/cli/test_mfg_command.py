"""The `otflow mfg` command."""

from pathlib import Path
from unittest import mock

import pytest
from matplotlib.figure import Figure

from command_line import run_otflow
from otflow_ext import mfg
from otflow_ext._cli.commands import mfg as mfg_command
from otflow_ext._plotting import games
from otflow_ext.mfg._errors import SolverError
from support import DATA_DIRECTORY

SOLUTION_PATH = DATA_DIRECTORY / "mfg_v1.otflow"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def mock_solve(monkeypatch):
    """Replaces both solvers and the plot."""
    monkeypatch.setattr(
        mfg_command, "solve", solve := mock.Mock(return_value=mfg.load(SOLUTION_PATH))
    )
    monkeypatch.setattr(mfg_command, "solve_on_grid", lambda problem: mock.Mock(objective=1.0))
    monkeypatch.setattr(games, "plot_solution", lambda solution, grid: Figure())
    return solve


def run_mfg(arguments, exit_code=0):
    return run_otflow(f"mfg {arguments}", exit_code)


@pytest.mark.filterwarnings("default::otflow_ext.ConvergenceWarning")
def test_mfg_plots_and_saves_an_unconverged_solution():
    result = run_mfg("crowd -d 3 --seconds 0.001 --output game.png --save game.otflow")
    assert "grid, d = 2: objective 19.69" in result.stdout
    assert "not converged" in result.stdout and "warning: the control is" in result.stderr
    assert Path("game.png").read_bytes().startswith(b"\x89PNG")
    solution = mfg.load("game.otflow")
    assert (solution.features, solution.converged) == (3, False)


@pytest.mark.filterwarnings("default::otflow_ext.ConvergenceWarning")
def test_diffusion_reaches_both_solvers_and_the_file():
    result = run_mfg("crowd --diffusion 0.5 --seconds 0.001 --save game.otflow")
    assert "grid, d = 2: objective 20.22" in result.stdout and "noisy paths" in result.stdout
    assert mfg.load("game.otflow").diffusion == 0.5


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--output game.txt", "must end in"),
        ("--save absent/game", "--save must be a file in an existing directory; got absent/game"),
        ("--save .", "must be a file"),
        ("--save game.png --output ./game.png", "must differ"),
        ("--seconds 0", "positive"),
        ("--seconds nan", "positive"),
        ("--iterations 0", "--iterations"),
        ("--backend cuda", "--backend"),
        ("--diffusion -1", "--diffusion"),
        ("--diffusion nan", "--diffusion"),
        ("-d 1", "--dimension"),
        ("--seed -1", "--seed"),
        ("chess", "chess"),
    ],
)
def test_bad_option_is_rejected_before_training(arguments, message, mock_solve):
    (line,) = run_mfg(arguments, 2).stderr.splitlines()
    assert message in line and not mock_solve.called


@pytest.mark.parametrize("option", ["--save", "--output"])
def test_existing_file_needs_overwrite(option, mock_solve):
    (path := Path("photo.png")).write_text("the user's data")
    assert "--overwrite" in run_mfg(f"{option} photo.png", 2).stderr
    assert path.read_text() == "the user's data" and not mock_solve.called
    run_mfg(f"{option} photo.png --overwrite")
    assert path.read_bytes() != b"the user's data"


@pytest.mark.parametrize("suffix", [".png", ".pdf", ".svg"])
def test_earlier_image_is_replaced_without_overwrite(suffix, mock_solve):
    run_mfg(f"--output game{suffix}")
    inode = Path(f"game{suffix}").stat().st_ino
    run_mfg(f"--output game{suffix}")
    assert Path(f"game{suffix}").stat().st_ino != inode


def test_solver_failure_is_one_line_and_keeps_the_files(mock_solve):
    mock_solve.side_effect = SolverError("training failed")
    Path("game").write_text("an earlier solution")
    result = run_mfg("--save game --overwrite", 1)
    assert result.stderr == "error: cannot solve crowd with --dimension 2: training failed\n"
    assert Path("game").read_text() == "an earlier solution"


def test_grid_solver_failure_is_one_line_after_the_solution_is_saved(mock_solve, monkeypatch):
    monkeypatch.setattr(
        mfg_command, "solve_on_grid", mock.Mock(side_effect=SolverError("no convergence"))
    )
    assert run_mfg("--save game", 1).stderr == "error: no convergence\n"
    assert mfg.load("game").objective == mock_solve.return_value.objective


def test_options_are_passed_to_the_solver(mock_solve):
    run_mfg("--backend reference --iterations 7 --device cuda:1")
    assert mock_solve.call_args.kwargs == {
        "iterations": 7,
        "device": "cuda:1",
        "backend": "reference",
    }
