"""The clock of one transaction's wait for a store that is locked, down or silent."""

from __future__ import annotations

import time
from collections.abc import Callable

_REPORT_AFTER_S = 1.0


class TryAgain(Exception):
    """An attempt at a transaction is void, although the driver has raised no error. Another may succeed."""


class ReadOnly(TryAgain):
    """The server takes no writes, as a primary that has been demoted."""


class Outage:
    """Holds when a transaction's trouble began. The loop that retries it, and the watch on its connection, set that.

    ``patience_s`` is asked each time, since a signal may shorten it in the middle of a wait.
    """

    def __init__(self, patience_s: Callable[[], float], on_report: Callable[[str], None] = lambda cause: None) -> None:
        self.patience_s = patience_s
        self._on_report = on_report
        self._began: float | None = None
        self._reported = False

    def begin(self, at: float) -> None:
        """``at`` is a reading of ``time.monotonic``. Only the first call counts."""
        if self._began is None:
            self._began = at

    @property
    def lasted_s(self) -> float:
        return 0.0 if self._began is None else time.monotonic() - self._began

    def report(self, cause: str, waited_s: float) -> None:
        """Tells the user once, and not of a short wait."""
        if waited_s > _REPORT_AFTER_S and not self._reported:
            self._reported = True
            self._on_report(cause)
