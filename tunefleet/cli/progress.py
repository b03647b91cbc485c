"""A job's progress on stderr: a live display in a terminal, plain lines when piped."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from tunefleet.cli.output import printable, say
from tunefleet.labels import Labels
from tunefleet.scheduler.progress import Cancelled, Progress, Watcher
from tunefleet.wording import duration, micros, short_config

# Piped output gets a line every few seconds at first, and fewer later on.
_EARLY_S = 60
_EARLY_INTERVAL_S = 3.0
_LATER_INTERVAL_S = 30.0
_BAR_WIDTH = 24
_CTRL_C_EXIT_CODE = 130


class _Lines(Watcher):
    """Prints a plain line now and then. It remembers when it last did."""

    def __init__(self) -> None:
        self._last_line_s = 0.0

    def say_if_due(self, elapsed_s: float, text: str) -> None:
        interval_s = _EARLY_INTERVAL_S if elapsed_s < _EARLY_S else _LATER_INTERVAL_S
        if elapsed_s - self._last_line_s >= interval_s:
            self._last_line_s = elapsed_s
            say(f"[{duration(elapsed_s)}] {text}")

    def progress(self, progress: Progress) -> None:
        text = str(progress)
        if progress.studies == 1 and progress.leaders:
            _, _, time_us, _ = progress.leaders[0]
            text += f"; best {micros(time_us)}"
        self.say_if_due(progress.elapsed_s, text)

    def note(self, message: str) -> None:
        say(message)


class _Live(Watcher):
    """Redraws a progress bar and the best configs so far, in a ``rich.live.Live`` display."""

    def __init__(self, live: Any) -> None:
        self._live = live

    def progress(self, progress: Progress) -> None:
        from rich.console import Group
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text

        top = Table.grid(padding=(0, 2))
        bar = ProgressBar(progress.total or None, progress.done, width=_BAR_WIDTH)
        top.add_row(bar, duration(progress.elapsed_s), Text(str(progress)))
        leaders = Table.grid(padding=(0, 2))
        leaders.add_column()
        leaders.add_column(justify="right", no_wrap=True)
        leaders.add_column()
        labels = Labels(kernel_key for kernel_key, *_ in progress.leaders)
        for kernel_key, _, time_us, config in progress.leaders:
            name = printable(f"{labels.kernel(kernel_key)} {labels.key(kernel_key)}")
            leaders.add_row(Text(name), Text(micros(time_us), "bold"), Text(printable(short_config(config)), "dim"))
        self._live.update(Group(top, leaders), refresh=True)

    def note(self, message: str) -> None:
        self._live.console.print(printable(message), markup=False, highlight=False)


def occasional_lines() -> Callable[[str], None]:
    """A function that prints what it is given, but only now and then."""
    started, lines = time.monotonic(), _Lines()
    return lambda text: lines.say_if_due(time.monotonic() - started, text)


@contextlib.contextmanager
def watching(verbose: bool) -> Iterator[Watcher]:
    """Gives the watcher that suits stderr, and turns an interruption of the job into a message and an exit code."""
    try:
        if verbose or not sys.stderr.isatty():
            yield _Lines()
        else:
            from rich.console import Console
            from rich.live import Live

            with Live(console=Console(stderr=True), transient=True, auto_refresh=False, redirect_stdout=False) as live:
                yield _Live(live)
    except KeyboardInterrupt as interrupt:
        what = "Cancelled" if isinstance(interrupt, Cancelled) else "Interrupted"
        say(f"{what}. Everything measured is kept: run the same command to go on.")
        raise SystemExit(getattr(interrupt, "exit_code", _CTRL_C_EXIT_CODE)) from None
