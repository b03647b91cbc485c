"""A job's progress on stderr: a live display in a terminal, plain lines when piped."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

from tunefleet.cli.output import printable, say
from tunefleet.scheduler.driver import Progress, Watcher
from tunefleet.wording import count, duration, micros, short_key

_FIRST_LINES_S, _LATER_LINES_S = 3.0, 30.0


def _status(progress: Progress) -> str:
    if not progress.studies:
        return "starting workers" if not progress.devices else "listing kernels and running the reference"
    parts = [f"{progress.done}/{progress.total} trials"]
    parts += [f"{progress.failed} failed"] * bool(progress.failed)
    parts += [f"{progress.reused} reused"] * bool(progress.reused)
    parts += [f"{progress.compiling} to compile"] * bool(progress.compiling)
    parts += [f"{progress.decided}/{progress.studies} decided", count(progress.devices, "device")]
    parts += [] if progress.left_s is None else [f"about {duration(progress.left_s)} left"]
    return ", ".join(parts)


class _Lines(Watcher):
    def __init__(self) -> None:
        self._said_at = 0.0

    def progress(self, progress: Progress) -> None:
        if progress.elapsed_s - self._said_at >= (_FIRST_LINES_S if progress.elapsed_s < 60 else _LATER_LINES_S):
            self._said_at = progress.elapsed_s
            best = "".join(
                f"; best {micros(us)} at {short_key(kernel_key.key)}" for kernel_key, _, us, _ in progress.leaders[:1]
            )
            say(f"[{duration(progress.elapsed_s)}] {_status(progress)}{best}")

    def note(self, message: str) -> None:
        say(message)


class _Live(Watcher):
    def __init__(self, live: Any) -> None:
        self._live = live

    def progress(self, progress: Progress) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        top = Table.grid(padding=(0, 2))
        bar = ProgressBar(progress.total or None, progress.done, width=24)
        top.add_row(bar, duration(progress.elapsed_s), Text(_status(progress)))
        leaders = Table.grid(padding=(0, 2))
        for justify in ("left", "right", "left"):
            leaders.add_column(justify=justify, no_wrap=justify == "right")
        for kernel_key, _, time_us, config in progress.leaders:
            name = printable(f"{kernel_key.kernel.rpartition(':')[2]} {short_key(kernel_key.key)}")
            leaders.add_row(Text(name), Text(micros(time_us), "bold"), Text(printable(str(config)), "dim"))
        self._live.update(Group(top, leaders), refresh=True)

    def note(self, message: str) -> None:
        self._live.console.print(printable(message), markup=False, highlight=False)


@contextlib.contextmanager
def watching(verbose: bool) -> Iterator[Watcher]:
    try:
        if verbose or not sys.stderr.isatty():
            yield _Lines()
        else:
            from rich.console import Console
            from rich.live import Live

            with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as live:
                yield _Live(live)
    except KeyboardInterrupt as interrupt:
        say("Interrupted. Everything measured is kept: run the same command to go on.")
        raise SystemExit(getattr(interrupt, "exit_code", 130)) from None
