"""Prints warnings and expected failures as one line on stderr. Bugs keep their traceback."""

import contextlib
import logging
import re
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from otflow_ext._io.table_reader.source import ReadOptions
from otflow_ext._training.distributed import is_main_process
from otflow_ext._utils.errors import InputError
from otflow_ext._utils.logger import logger
from otflow_ext.mfg._errors import SolverError

_OPTION_NAMES = (*ReadOptions._fields, "columns", "column_types", "context", "exclude", "output")
_OPTION_REFERENCE = re.compile(f"`(?P<name>{'|'.join(_OPTION_NAMES)})(?:=(?P<value>[^`]+))?`")
# torch's allocators raise a RuntimeError, not a MemoryError.
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|not enough memory|bad_alloc")


class ErrorReportingGroup(TyperGroup):
    """Exits with code 2 for a usage error, and with code 1 for any other expected failure."""

    def invoke(self, ctx: Any) -> Any:
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: print_note(f"warning: {message}")
                return super().invoke(ctx)
        except BrokenPipeError:
            raise  # Typer exits silently, as a reader such as `head` expects.
        except typer.TyperException as error:
            _exit_with_error(error.format_message(), error.exit_code)
        except (InputError, OSError, SolverError) as error:
            _exit_with_error(str(error))
        except ImportError as error:
            if (error.name or "").startswith("otflow_ext"):
                raise  # A bug, unlike a missing optional dependency.
            _exit_with_error(str(error))
        except (MemoryError, RuntimeError) as error:
            if not isinstance(error, MemoryError) and not _OUT_OF_MEMORY.search(str(error)):
                raise
            _exit_with_error(_format_memory_error(error, ctx.invoked_subcommand))


def print_note(message: str) -> None:
    """Prints `message` on standard error, in the main process only."""
    if is_main_process():
        typer.echo(format_message(message), err=True)


@contextlib.contextmanager
def suppress_repeated_warnings() -> Iterator[None]:
    """Logs a warning once for each value of its first argument, such as a column's name.

    A model otherwise repeats its warnings for each block of a table.
    """
    seen_keys = set()

    def is_first(record: logging.LogRecord) -> bool:
        key = record.msg, repr(tuple(record.args or ())[:1])
        is_new = key not in seen_keys
        seen_keys.add(key)
        return is_new

    logger.addFilter(is_first)
    try:
        yield
    finally:
        logger.removeFilter(is_first)


def format_message(message: str) -> str:
    """Joins the lines of `message`, and rewrites `header_line=2` as `--header-line 2`."""

    def format_flag(match: re.Match[str]) -> str:
        return f"--{match['name'].replace('_', '-')} {match['value'] or ''}".rstrip()

    return _OPTION_REFERENCE.sub(format_flag, " ".join(message.splitlines()))


def _exit_with_error(message: str, exit_code: int = 1) -> NoReturn:
    typer.echo(f"error: {format_message(message)}", err=True)
    raise typer.Exit(exit_code)


def _format_memory_error(error: Exception, command: str) -> str:
    size = re.search(r"allocate ([\d.]+ \w+)", str(error))
    cause = f"out of memory while allocating {size[1]}" if size else "out of memory"
    if command == "fit":
        return f"{cause}; reduce --hidden, --layers or --batch-size, or use a smaller table"
    return f"{cause}; use a smaller model or table"
