"""A study's starting points: the configs from ``--start-from``, and what becomes of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tunefleet.model import Config, Status, Timing
from tunefleet.scheduler.state.case_search import CaseSearch, describe
from tunefleet.workers import protocol as p

_REFUSED = "`where`, or the library's own pruning, refuses it for this key"


@dataclass(frozen=True)
class Start:
    """A config that another tool has chosen, with the parameters of the kernel that it is to be tried on."""

    config: Config
    source: str  # the file or folder that the user named
    file: str
    format: str
    match: str  # exact, nearest or other-device; "unknown" if the file does not say which key it is for
    changes: tuple[str, ...] = ()  # how it differs from the file's config
    why_skipped: str = ""  # if it is not to be tried


class StartLog:
    """Holds what a study has learnt of its starting points. It outlives the study's results. The study changes it."""

    def __init__(self, configs: Iterable[Config]) -> None:
        self._configs = set(configs)
        self.failures: dict[Config, tuple[str, str]] = {}  # a status and a message
        self.timings: dict[Config, list[Timing]] = {}  # from the final, one for each case
        self.objections: dict[Config, str] = {}  # why one that has not failed was kept out of the final

    def refused(self, config: Config) -> None:
        if config in self._configs:
            self.failures[config] = ("refused", _REFUSED)

    def failed(self, config: Config, status: Status, message: str) -> None:
        if config in self._configs:
            self.failures.setdefault(config, (status.value, describe(status, message)))

    def timed(self, decided: p.Decided) -> None:
        in_every_round = (config for config in self._configs if all(config in each.timings for each in decided.rounds))
        self.timings = {config: [each.timings[config] for each in decided.rounds] for config in in_every_round}

    def close(self, searches: Sequence[CaseSearch], objection_to: Callable[[Config], str | None]) -> None:
        """Adds the failures that earlier jobs have stored, and the objections."""
        for config in self._configs:
            if objection := objection_to(config):
                self.objections[config] = objection
            for each in searches:
                if each.has_failed(config):
                    self.failed(config, each.results[config].status, "")
