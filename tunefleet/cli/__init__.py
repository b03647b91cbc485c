"""The command line. Each command imports what it needs when it runs, so that queries start quickly."""

import gc
import os
import signal
import sys
from typing import Annotated, Any

import typer

from tunefleet.cli import checks, insight, jobs, nightly, programs, queries, stores, submit, tables, tuning
from tunefleet.cli.terminal import say
from tunefleet.errors import TunefleetError, Unavailable
from tunefleet.model import VERSION

_SIGNAL_EXIT_BASE = 128  # Shells report a death by signal N as exit code 128 + N.
_ALLOCATIONS_PER_COLLECTION = 50_000

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for _wrapper in (programs.record, programs.run):  # The flags after the first word of the command are the command's.
    app.command(context_settings={"allow_interspersed_args": False})(_wrapper)
for _command in (
    programs.show,
    programs.warm,
    tuning.tune,
    queries.best,
    insight.explain,
    insight.trials,
    queries.export,
    tables.diff,
    tables.verify,
    nightly.sweep,
    nightly.report,
    nightly.accept,
    nightly.history,
    nightly.rollback,
    nightly.ban,
    nightly.retire,
    checks.check,
    tuning.repro,
    jobs.jobs,
    jobs.cancel,
    queries.kernels,
    tuning.devices,
):
    app.command()(_command)
app.command(context_settings={"ignore_unknown_options": True})(submit.submit)
app.add_typer(stores.db, name="db")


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
    """Turns SIGTERM into an exception, so that a job can clean up."""
    raise SystemExit(_SIGNAL_EXIT_BASE + number)


def _run() -> None:
    try:
        app(prog_name="tunefleet")
    except Exception as error:
        module = sys.modules.get("tunefleet.db.database")
        if module is not None and module.Database.last_opened is not None:
            module.Database.last_opened.raise_if_damage_explains(error)
        raise
    finally:
        sys.stdout.flush()  # here, so that a failure to write is caught


def _discard_output() -> None:
    """Python flushes stdout at exit, which must not fail again."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main() -> None:
    signal.signal(signal.SIGTERM, _terminate)
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # It was closed, as by `>&-`.
            setattr(sys, name, open(os.devnull, "w"))  # noqa: SIM115
    # Collect garbage rarely: most of a query's time goes to imports, which leave none.
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    try:
        _run()
    except TunefleetError as error:
        say(f"error: {error}")
        sys.exit(error.exit_code)
    except BrokenPipeError:  # The reader, such as `head`, has gone.
        _discard_output()
        sys.exit(_SIGNAL_EXIT_BASE + signal.SIGPIPE)
    except OSError as error:  # The host's fault, such as a full disk.
        _discard_output()
        say(f"error: {error.strerror or error}" + (f": {error.filename}" if error.filename else ""))
        sys.exit(Unavailable.exit_code)
    finally:
        gc.freeze()  # Saves the time of the garbage collections that Python runs at exit.
