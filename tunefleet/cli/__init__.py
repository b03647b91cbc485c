"""The command line. Each command imports what it needs when it runs, so that queries start quickly."""

import gc
import os
import signal
import sys
from typing import Annotated, Any

import typer

from tunefleet.cli import fleet, nightly, queries, tuning
from tunefleet.errors import TunefleetError
from tunefleet.model import VERSION

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _command in (
    tuning.tune,
    queries.best,
    queries.trials,
    queries.export,
    nightly.sweep,
    nightly.report,
    nightly.history,
    nightly.rollback,
    nightly.ban,
    tuning.check,
    tuning.repro,
    queries.jobs,
    queries.kernels,
    tuning.devices,
):
    app.command()(_command)
app.command(context_settings={"ignore_unknown_options": True})(fleet.submit)
app.add_typer(fleet.db, name="db")


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tunefleet {VERSION}")
        raise typer.Exit


@app.callback()
def _program(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find the fastest correct config of Triton and TileLang kernels."""


def _terminate(number: int, frame: Any) -> None:
    raise SystemExit(128 + number)


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    gc.set_threshold(50_000)  # Most of a query's time is imports, which leave no garbage to collect.
    try:
        app(prog_name="tunefleet")
    except TunefleetError as error:
        from tunefleet.cli.output import printable

        print(f"error: {printable(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    finally:
        gc.freeze()  # Spares the collections that Python runs on its way out.
