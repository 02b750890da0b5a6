"""`otflow mfg`."""

import math
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, BadParameter, Option, echo

from otflow_ext._cli import options
from otflow_ext._cli.output_checks import check_distinct_outputs, check_image_output, check_output
from otflow_ext._plotting import save_figure
from otflow_ext.mfg._builtin import crowd_motion, mixture_transport
from otflow_ext.mfg._errors import SolverError
from otflow_ext.mfg._grid.solver import solve_on_grid
from otflow_ext.mfg._problem import MAX_FEATURES
from otflow_ext.mfg._solve import solve

_DEFAULT_OUTPUT = Path("otflow-mfg.png")
_IMAGE_TITLE = "Mean field game solved by otflow mfg"


def _check_diffusion(diffusion: float) -> float:
    if not 0 <= diffusion < math.inf:
        raise BadParameter(f"it must be at least 0 and finite; got {diffusion}")
    return diffusion


def run_mfg(
    problem: Annotated[Literal["mixture", "crowd"], Argument(help="A built-in problem.")] = "crowd",
    dimension: Annotated[int, Option("--dimension", "-d", min=2, max=MAX_FEATURES)] = 2,
    diffusion: Annotated[
        float, Option(callback=_check_diffusion, help="The diffusion coefficient; 0 for no noise.")
    ] = 0.0,
    output: options.ImageOutput = _DEFAULT_OUTPUT,
    save: Annotated[Path | None, Option(help="The solution file to write.")] = None,
    seconds: options.Seconds = None,
    seed: options.Seed = 0,
    iterations: options.Iterations = None,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Solve a mean field game, and plot the solution next to a grid solver's."""
    check_image_output(output, _IMAGE_TITLE, overwrite=overwrite or output == _DEFAULT_OUTPUT)
    check_output(save, flag="--save", overwrite=overwrite)
    check_distinct_outputs({"--save": save, "--output": output})
    from otflow_ext._plotting.games import plot_solution

    build_problem = mixture_transport if problem == "mixture" else crowd_motion
    game = build_problem(dimension, diffusion=diffusion)
    try:
        solution = solve(game, seconds, seed, iterations=iterations, device=device, backend=backend)
    except SolverError as error:
        message = f"cannot solve {problem} with --dimension {dimension}: {error}"
        raise SolverError(message) from error
    echo(f"network, d = {dimension}: {solution}")
    if solution.diffusion:
        simulated = f"{solution.simulated_objective:.5g} ± {solution.simulated_standard_error:.2g}"
        echo(f"noisy paths: objective {simulated}")
    if save is not None:
        solution.save(save)
    grid_solution = solve_on_grid(build_problem(2, diffusion=diffusion))
    echo(f"grid, d = 2: objective {grid_solution.objective:.5g}")
    save_figure(plot_solution(solution.to("cpu"), grid_solution), output, _IMAGE_TITLE)
    echo(f"saved {output}")
