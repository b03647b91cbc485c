"""The trial results of one kernel and key on one case.

A case is one set of inputs. Several can have the same key, as when a library's key leaves out the sequence length.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field

from tunefleet.model import Case, Config, Search, Status, TrialSummary, geomean
from tunefleet.search_spaces.space import Listed, Space
from tunefleet.workers import protocol as p

_MOST_KNOWN_GOOD = 3
_FAILURES_TO_BE_BROKEN = 8


@dataclass(eq=False)
class CaseSearch:
    """One case's results within a study, from this job and from earlier ones. Only that study adds to them."""

    id: int  # of its row in the store's `searches` table
    search: Search  # what that row holds: the kernel, key, target and case
    pinned_case: p.PinnedCase
    results: dict[Config, TrialSummary]
    best_us: float | None = None
    known_good: list[Config] = field(default_factory=list)  # a few configs that passed, to test a suspect device with
    passed_before: bool = False  # Some config that is not among `results` has passed it, so the case is sound.
    first_failure: str = ""  # as "status: message", to tell the user if nothing passes
    former_passes: Sequence[Config] = ()  # a few configs that passed it before its code or the kernel's changed
    may_be_sound: bool = False  # Its search was stopped before it had its `second_chances`.
    calls: float | None = None  # for a recorded case, how many calls it stands for
    calls_in_a_run: int = 1  # of the kernel at this key, in one run of the case
    # The rest is for an earlier job's case.
    listed: Listed | None = None  # its own space, unless that is too large to list
    refused: set[Config] = field(default_factory=set)  # by `where`, when they were run

    def __post_init__(self) -> None:
        for config, result in self.results.items():
            self.record(config, result)

    @property
    def case(self) -> Case:
        return self.pinned_case.case

    @property
    def is_live(self) -> bool:
        return self.passed_before or self.best_us is not None

    @property
    def seems_broken(self) -> bool:
        """Whether configs have run on it, and none has ever passed."""
        return bool(self.results) and not self.is_live and not self.may_be_sound

    def second_chances(self, space: Space) -> list[Config]:
        """What has yet to fail on it before it is called broken, however few trials the job allows."""
        wanted = max(0, _FAILURES_TO_BE_BROKEN - len(self.results))
        untried = (config for config in space if config not in self.results) if isinstance(space, Listed) else ()
        former = (config for config in self.former_passes if config not in self.results)
        return [*former, *itertools.islice(untried, wanted)]

    def has_failed(self, config: Config) -> bool:
        return config in self.results and self.results[config].status is not Status.OK

    def refuses(self, config: Config) -> bool:
        return config in self.refused or (self.listed is not None and self.listed.find(config) is None)

    def describe_failure(self) -> str:
        cause = f" ({self.first_failure})" if self.first_failure else ""
        return f"no config that was tried passes {self.case}{cause}"

    def refuse(self, config: Config) -> None:
        self.refused.add(config)

    def record(self, config: Config, result: TrialSummary, message: str = "") -> None:
        self.results[config] = result
        if result.status is not Status.OK and not self.first_failure:
            self.first_failure = describe(result.status, message)
        if result.time_us is not None:
            self.best_us = min(self.best_us or result.time_us, result.time_us)
            if len(self.known_good) < _MOST_KNOWN_GOOD:
                self.known_good.append(config)
        elif config in self.known_good:
            self.known_good.remove(config)

    def forget_results(self) -> None:
        """Frees their memory, once the study has closed."""
        self.results = {}


def describe(status: Status, message: str) -> str:
    return f"{status}: {message.splitlines()[0]}" if message else str(status)


def mean_time_us(searches: Sequence[CaseSearch], config: Config) -> float | None:
    """The config's mean time over the cases. None unless it has run and passed on every one."""
    times_us = []
    for case_search in searches:
        result = case_search.results.get(config)
        if result is None or result.time_us is None:
            return None
        times_us.append(result.time_us)
    return mean_over(searches, times_us)


def mean_over(searches: Sequence[CaseSearch], times_us: Sequence[float]) -> float:
    """The time of an average call if the cases are all recorded, and else the geometric mean."""
    calls = [each.calls for each in searches if each.calls is not None]
    return statistics.fmean(times_us, calls) if len(calls) == len(searches) else geomean(times_us)


def sound_ones(searches: list[CaseSearch]) -> list[CaseSearch]:
    """Without the cases that seem broken, unless all do."""
    return [each for each in searches if not each.seems_broken] or searches


def broken_ones(searches: list[CaseSearch]) -> list[CaseSearch]:
    """Those that ``sound_ones`` leaves out."""
    sound = sound_ones(searches)
    return [each for each in searches if each not in sound]


def valid_configs(searches: list[CaseSearch]) -> dict[Config, float]:
    """The mean time of each config that has passed all the sound cases."""
    sound = sound_ones(searches)
    times_us = ((config, mean_time_us(sound, config)) for config in sound[0].results)
    return {config: time_us for config, time_us in times_us if time_us is not None}
