"""How far a job has come, who hears of it, and how it may be cut short."""

from __future__ import annotations

import signal
from collections.abc import Sequence
from dataclasses import dataclass

from tunefleet.model import Config, Target
from tunefleet.wording import count, duration
from tunefleet.workers import protocol as p


@dataclass(frozen=True)
class Progress:
    """How far a job has come. A study is the tuning of one kernel at one key on one target."""

    elapsed_s: float
    left_s: float | None = None
    done: int = 0  # trials, as are the next three
    total: int = 0
    failed: int = 0
    reused: int = 0
    compiling: int = 0  # builds that are queued or running
    devices: int = 0
    decided: int = 0  # studies
    studies: int = 0
    # The best time so far, in microseconds, and its config, for the first few open studies.
    leaders: Sequence[tuple[p.KernelKey, Target, float, Config]] = ()
    queued: bool = False  # It has no device, and is waiting for one that is busy or on its way.
    cases: int = 0  # to be discovered; none until the workloads have been imported
    discovered: int = 0
    finals: int = 0  # studies whose trials are over, and that wait for a final or are in one

    def __str__(self) -> str:
        if not self.studies:
            return self._before_trials()
        parts = [f"{self.done}/{self.total} trials"]
        if self.failed:
            parts.append(f"{self.failed} failed")
        if self.reused:
            parts.append(f"{self.reused} reused")
        if self.compiling:
            parts.append(f"{self.compiling} to compile")
        if self.finals:
            parts.append(f"{count(self.finals, 'final')} to time")
        elif self.done >= self.total and self.decided < self.studies:
            parts.append("checking the winners together")
        parts.append(f"{self.decided}/{self.studies} decided")
        parts.append("queued for a device" if self.queued else count(self.devices, "device"))
        if self.left_s is not None:
            parts.append(f"about {duration(self.left_s)} left")
        return ", ".join(parts)

    def _before_trials(self) -> str:
        if self.queued:
            return "queued for a device"
        if not self.devices:
            return "starting workers"
        if not self.cases:
            return "importing the workload"
        compiles = f", {self.compiling} to compile" if self.compiling else ""
        return f"finding kernels and running the reference: {self.discovered}/{self.cases} cases{compiles}"

    @property
    def contests(self) -> int:
        """The name that release 0.1.0 gave to ``studies``, which users' watchers may read."""
        return self.studies


class Watcher:
    """Hears how a job is going. This one says nothing."""

    def progress(self, progress: Progress) -> None: ...

    def note(self, message: str) -> None: ...


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the job. Everything measured is in the store."""

    def __init__(self, signal_number: int) -> None:
        self.exit_code = 128 + signal_number


class Cancelled(Interrupted):
    """``tunefleet cancel`` ended the job, which exits as it does on SIGTERM."""

    def __init__(self) -> None:
        super().__init__(signal.SIGTERM)
