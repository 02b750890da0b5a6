"""The entry point of the `otflow` command."""

import importlib.metadata
from typing import Annotated

from typer import Exit, Option, Typer, echo

from otflow_ext._cli.commands import demo, experiment, fit, mfg, model, plot, transport
from otflow_ext._cli.errors import ErrorReportingGroup
from otflow_ext._ops.backend import describe_backends

app = Typer(
    cls=ErrorReportingGroup,
    help="OT-Flow on fused kernels.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("fit")(fit.run_fit)
app.command("score")(model.run_score)
app.command("sample")(model.run_sample)
app.command("impute")(model.run_impute)
app.command("plot")(plot.run_plot)
app.command("export")(model.run_export)
app.command("transport")(transport.run_transport)
app.command("mfg")(mfg.run_mfg)
app.command("demo")(demo.run_demo)
app.add_typer(experiment.app, name="experiment")


@app.command("info")
def run_info() -> None:
    """Print which kernels were built, which will run, and why."""
    echo(describe_backends())


def _print_version(is_requested: bool) -> None:
    if is_requested:
        echo(f"otflow {importlib.metadata.version('otflow-ext')}")
        raise Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Typer takes the options before the command's name from this signature."""
