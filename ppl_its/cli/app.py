"""The list of commands, and the one place where errors and warnings reach the terminal."""

import io
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module
from typing import TYPE_CHECKING, Annotated, TextIO

import typer

from ppl_its._version import __version__
from ppl_its.cli import output
from ppl_its.cli.naming import in_terminal, with_flags
from ppl_its.cli.options import with_groups
from ppl_its.errors import InferenceWarning, InputError, SamplerError

# Each is a module here, with a function called `command`.
COMMANDS = ("fit", "evaluate", "compare", "benchmark", "simulate", "sweep", "bound")
if TYPE_CHECKING:
    _UsageError = typer.BadParameter
else:  # Typer exports neither Click's class nor, where it bundles Click, its own.
    _UsageError = typer.BadParameter.__base__


def main(args: Sequence[str] | None = None) -> int:
    """Run `ppl-its` and return its exit status: 0, or 2 for bad input."""
    args = list(sys.argv[1:] if args is None else args) or ["--help"]
    if isinstance(sys.stdout, io.TextIOWrapper):  # Not every terminal can show every name.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", InferenceWarning)
            warnings.filterwarnings("ignore", module="openpyxl")  # About styles and extensions.
            warnings.showwarning = _WarningPrinter()
            return _app()(args, prog_name="ppl-its", standalone_mode=False) or 0
    except _UsageError as error:
        command = error.ctx.command_path if error.ctx else "ppl-its"
        message = f"{' '.join(error.format_message().split())} (see {command} --help)"
    except InputError as error:
        message = in_terminal(str(error))
    except SamplerError as error:
        message = with_flags(str(error))
    except OSError as error:
        place = error.filename2 or error.filename
        message = f"{place}: {error.strerror}" if place else str(error)
    output.tell(f"error: {message}")
    return 2


def _app() -> typer.Typer:
    app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(_root)
    for name in COMMANDS:
        app.command(name)(with_groups(import_module(f"ppl_its.cli.{name}").command))
    return app


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"ppl-its {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Informed Thompson sampling: learn from the rewards and the choices in experts' logs."""


class _WarningPrinter:
    """Shows each of our warnings once, as a plain line, and leaves the others as they are."""

    def __init__(self) -> None:
        self.fallback = warnings.showwarning
        self.shown: set[str] = set()

    def __call__(
        self,
        message: Warning | str,
        category: type[Warning],
        filename: str,
        lineno: int,
        file: TextIO | None = None,
        line: str | None = None,
    ) -> None:
        if not issubclass(category, InferenceWarning):
            self.fallback(message, category, filename, lineno, file, line)
        elif str(message) not in self.shown:
            self.shown.add(str(message))
            output.tell(f"warning: {with_flags(str(message))}")
