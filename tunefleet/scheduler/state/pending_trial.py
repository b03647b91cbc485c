"""A trial from the moment that its study asks for it until it has a result."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tunefleet.model import Config
from tunefleet.scheduler.state.case_search import CaseSearch
from tunefleet.workers import protocol as p

if TYPE_CHECKING:
    from tunefleet.scheduler.state.study import Study


@dataclass(eq=False)
class PendingTrial:
    """A trial with no result yet. Its study makes and ends it; meanwhile it is in one queue, or on one device."""

    study: Study
    case_search: CaseSearch
    config: Config
    mode: p.TrialMode = p.TrialMode.FULL
    vetting: bool = False  # It runs a finalist on an earlier job's case.
    builds: list[str] = field(default_factory=list)  # the compiles that it is known to need
    compile_here: bool = False  # No compile worker can help, so the device's own process is to compile it.
    failed_on: str | None = None  # a device that failed it, and is not known to be sound
    wanted: bool = True  # False: it has ended, and whatever still holds it is to discard it

    def needs_build(self, build: str) -> None:
        if build not in self.builds:
            self.builds.append(build)

    def compile_on_device(self) -> None:
        self.compile_here = True

    def seek_second_opinion(self, failed_on: str) -> None:
        self.failed_on = failed_on

    def end(self) -> None:
        self.wanted = False
