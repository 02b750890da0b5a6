"""`otflow transport`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, BadParameter, Option, echo

from otflow_ext._cli import options
from otflow_ext._cli.output_checks import (
    TABLE_SUFFIXES,
    check_distinct_outputs,
    check_image_output,
    check_output,
)
from otflow_ext._cli.table_options import add_table_options, open_table
from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._plotting import save_figure
from otflow_ext._transport.fit import fit_transport
from otflow_ext._transport.sample_sets import get_rows

if TYPE_CHECKING:
    from otflow_ext._io.snapshot_tables import Snapshot

_DEFAULT_OUTPUT = Path("otflow-transport.png")
_IMAGE_TITLE = "Optimal transport by otflow transport"


@add_table_options
def run_transport(
    read_options: ReadOptions,
    tables: Annotated[list[Path], Argument(help="The source, the target and any later snapshots.")],
    output: options.ImageOutput = _DEFAULT_OUTPUT,
    save: Annotated[Path | None, Option(help="The map's file, for Python's load.")] = None,
    mapped: Annotated[Path | None, Option(help="A table for the mapped source rows.")] = None,
    times: Annotated[str | None, Option(help="The time of each table, as in 0,2,7.")] = None,
    time_column: Annotated[
        str | None, Option(metavar="COLUMN", help="Split one table into snapshots by this column.")
    ] = None,
    columns: Annotated[list[str] | None, Option(help="Use only these, as in a,b,c.")] = None,
    exclude: Annotated[list[str] | None, Option(help="Leave these columns out.")] = None,
    weights: Annotated[
        str | None, Option(metavar="COLUMN", help="The column of row weights in every table.")
    ] = None,
    seconds: options.Seconds = None,
    iterations: options.Iterations = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    backend: options.Backend = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Fit the optimal map between tables of points, and plot the points and their paths."""
    if (len(tables) == 1) != (time_column is not None):
        raise BadParameter("pass two or more tables, or one table and --time-column")
    if times is not None and time_column is not None:
        raise BadParameter("pass --times or --time-column, not both")
    set_times = _parse_times(times)
    check_image_output(output, _IMAGE_TITLE, *tables, overwrite=overwrite)
    check_output(save, *tables, flag="--save", overwrite=overwrite)
    check_output(mapped, *tables, suffixes=TABLE_SUFFIXES, flag="--mapped", overwrite=overwrite)
    check_distinct_outputs({"--output": output, "--save": save, "--mapped": mapped})
    from otflow_ext._io.snapshot_tables import read_snapshot, read_snapshots
    from otflow_ext._io.table_writer import write_table
    from otflow_ext._io.training_table import ColumnOptions
    from otflow_ext._plotting.transport import plot_transport

    files = [open_table(path, read_options, []) for path in tables]
    known_names = [name for file in files for name in file.all_names]
    selected, excluded = (options.parse_column_names(v, known_names) for v in (columns, exclude))
    snapshots: list[Snapshot] = []
    for file in files:
        # A column to exclude need be in only one of the tables.
        own_excluded = [n for n in excluded if n in file.all_names or n not in known_names]
        selection = ColumnOptions(selected, [], own_excluded, {}, weights)
        if time_column is None:
            snapshots.append(read_snapshot(file, selection))
        else:
            by_time = read_snapshots(file, selection._replace(context=[time_column]))
            set_times, snapshots = list(by_time), list(by_time.values())
    transport = fit_transport(
        *(snapshot.frame for snapshot in snapshots),
        times=set_times,
        weights=[snapshot.weights for snapshot in snapshots],
        seconds=seconds,
        seed=seed,
        iterations=iterations,
        device=device,
        backend=backend,
    ).to("cpu")
    echo(repr(transport))
    if save is not None:
        transport.save(save)
    sets = [(get_rows(s.frame, transport.columns).numpy(), s.weights) for s in snapshots]
    if mapped is not None:
        write_table(mapped, transport.columns, [transport.push_forward(sets[0][0]).numpy()])
    save_figure(plot_transport(transport, sets), output, _IMAGE_TITLE)
    echo(f"saved {', '.join(str(path) for path in (output, save, mapped) if path)}")


def _parse_times(text: str | None) -> list[float] | None:
    try:
        return None if text is None else [float(part) for part in text.split(",")]
    except ValueError:
        raise BadParameter(f"--times takes numbers, as in 0,2,7; got {text!r}") from None
