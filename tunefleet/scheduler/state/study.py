"""A study finds the winner for one kernel, key and target. It has a search for each case that lands on the key."""

from __future__ import annotations

import enum
import heapq
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tunefleet.findings import Finding
from tunefleet.model import CaseTime, Config, Outcome, Search, Status, TrialSummary, Winner, geomean
from tunefleet.scheduler.state import regressions
from tunefleet.search_spaces.space import Space, edges
from tunefleet.search_spaces.strategy import Capacity, Strategy
from tunefleet.workers import protocol as p

_PARTIAL = "partial: the budget ended the search"
# A busy host or card can cause these, so they never overturn an earlier pass.
_PASSING_FAILURES = (Status.TIMEOUT, Status.OUT_OF_RESOURCES)
_FINALISTS = 6
_WITNESSES = 3
# How far behind the best the first three finalists may be, and the rest. A CPU's times are the noisier.
_REACH, _WALL_REACH = (1.15, 1.05), (2.0, 1.5)


class Phase(enum.Enum):
    SEARCH = enum.auto()
    FINAL = enum.auto()
    DECIDED = enum.auto()  # waits for the check of all the operation's winners together
    CLOSED = enum.auto()


@dataclass(eq=False)
class CaseSearch:
    """One search of a study."""

    id: int
    search: Search
    pinned_case: p.PinnedCase
    known: dict[Config, TrialSummary]
    best_us: float | None = None
    known_good: list[Config] = field(default_factory=list)

    def __post_init__(self) -> None:
        for config, known in self.known.items():
            self.note(config, known)

    def note(self, config: Config, known: TrialSummary) -> None:
        self.known[config] = known
        if known.time_us is not None:
            self.best_us = min(self.best_us or known.time_us, known.time_us)
            if len(self.known_good) < _WITNESSES:
                self.known_good.append(config)
        elif config in self.known_good:
            self.known_good.remove(config)


@dataclass(eq=False)
class PendingTrial:
    """A trial that is wanted and has no result yet."""

    study: Study
    heat: CaseSearch
    config: Config
    builds: list[str] = field(default_factory=list)  # the compiles that it is known to need
    compile_here: bool = False
    doubter: str | None = None  # a worker that failed it with nothing to show that the worker is sound
    again: bool = False  # it passed in an earlier job, and is only to be compiled and validated
    void: bool = False


def score(heats: list[CaseSearch], config: Config) -> tuple[bool, float | None]:
    """Whether the config's result is in, and its mean time if it passed on every case."""
    results = [heat.known.get(config) for heat in heats]
    if any(known is not None and known.time_us is None for known in results):
        return True, None
    times = [known.time_us for known in results if known is not None and known.time_us is not None]
    return (True, geomean(times)) if len(times) == len(heats) else (False, None)


@dataclass(eq=False)
class Study:
    kernel_key: p.KernelKey
    heats: list[CaseSearch]
    space: Space
    incumbent: Winner | None = None
    default: Config | None = None
    signatures: tuple[str, str] = ("", "")  # of this search run to its end, and of the whole space tried
    margin: float = 0.01
    weight: float = 1.0
    strategy: Strategy | None = None  # None: nothing is left to search
    past: regressions.Past | None = None
    banned: Callable[[Config], bool] = lambda config: False
    reused: int = 0
    elsewhere: Mapping[Config, tuple[float, ...]] = field(default_factory=dict)
    excluded: set[Config] = field(default_factory=set)  # may not win
    phase: Phase = Phase.SEARCH
    winner: Winner | None = None
    decided_now: bool = False
    cut_short: bool = False
    failure: str | None = None
    asked: int = 0
    measured: int = 0
    failed: int = 0
    improved_at: int = 0
    spent_s: float = 0.0  # of devices' time
    downfall: str = ""  # how the last winner failed
    findings: list[Finding] = field(default_factory=list)
    reruns: list[PendingTrial] = field(default_factory=list)
    best: tuple[float, Config] | None = None
    tickets: dict[Config, list[PendingTrial]] = field(default_factory=dict)
    builds: dict[Config, list[str]] = field(default_factory=dict)

    def search_with(self, strategy: Strategy) -> None:
        self.strategy = strategy
        passed = ((time_us, config) for config, time_us in strategy.times.items() if time_us)
        self.best = min(passed, key=lambda entry: entry[0], default=None)

    @property
    def previous(self) -> Config | None:
        """The winner before this job. A sweep knows that of an earlier version too."""
        return next((winner.config for winner in (self.incumbent, self.past) if winner), None)

    @property
    def expected(self) -> int:
        """How many trials this job will probably have run for it."""
        if self.strategy is None or self.phase is not Phase.SEARCH:
            return self.measured
        return self.measured + (self.strategy.expected - len(self.strategy.times)) * len(self.heats)

    def ask(self, count: int, capacity: Capacity) -> list[PendingTrial]:
        tickets: list[PendingTrial] = []
        while self.strategy and not self.cut_short and not tickets and (configs := self.strategy.ask(count, capacity)):
            for config in configs:
                if self.banned(config):
                    self.strategy.drop(config)
                    continue
                self.tickets[config] = [
                    PendingTrial(self, heat, config) for heat in self.heats if config not in heat.known
                ]
                tickets += self.tickets[config]
                self.asked += 1
        return tickets

    def plan_reruns(self) -> None:
        """Stored finalists go through the fleet's compile workers first, so that no final waits for a compile."""
        if task := self.final_task():
            configs = dict.fromkeys([*task.finalists, *filter(None, [task.default])])
            self.reruns = [PendingTrial(self, heat, config, again=True) for config in configs for heat in self.heats]

    def tell_rerun(self, ticket: PendingTrial, outcome: Outcome) -> bool:
        """Returns whether the outcome is a failure to store."""
        ticket.void = True
        self.reruns.remove(ticket)
        self.builds[ticket.config] = ticket.builds
        return outcome.status is not Status.OK and self.overturn(ticket.heat, ticket.config, outcome)

    def overturn(self, heat: CaseSearch, config: Config, outcome: Outcome) -> bool:
        """A config that had passed has failed. Returns whether that is to be stored."""
        if outcome.status not in _PASSING_FAILURES or not heat.known[config].stored:
            self.revise(heat, config, outcome)
            return True
        self.excluded.add(config)
        if self.incumbent is not None and config == self.incumbent.config:
            self.failure = f"its winner could not be run ({outcome.status}), and stays"
            self.report_broken(heat.search, outcome.status, outcome.message)
        return False

    def report_broken(self, search: Search, status: Status, message: str) -> None:
        if self.past is not None:
            self.findings = [regressions.broken(self.past, search, status, message)]

    def tell(self, ticket: PendingTrial, outcome: Outcome) -> None:
        config = ticket.config
        self.measured += 1
        self.failed += outcome.status is not Status.OK
        self.revise(ticket.heat, config, outcome)
        ticket.void = True
        self.tickets[config].remove(ticket)
        if ticket.builds:
            self.builds[config] = ticket.builds
        if not self.tickets[config] and self.strategy is not None:
            del self.tickets[config]
            _, time_us = score(self.heats, config)
            self.strategy.tell(config, time_us, outcome.resources.compile_s)
            if time_us is not None and (self.best is None or time_us < self.best[0]):
                self.best, self.improved_at = (time_us, config), self.measured

    def revise(self, heat: CaseSearch, config: Config, outcome: Outcome) -> None:
        timing = outcome.timing
        heat.note(
            config, TrialSummary(outcome.status, timing.time_us if timing else None, timing.timer if timing else None)
        )
        if self.past is not None and config == self.past.config and outcome.message:
            self.downfall = outcome.message

    def refuse(self, ticket: PendingTrial) -> None:
        """``where`` refuses its config."""
        if ticket.again:
            self.reruns.remove(ticket)
            self.excluded.add(ticket.config)
        else:
            self.drop(ticket.config)

    def drop(self, config: Config, counts: bool = False) -> None:
        for ticket in self.tickets.pop(config, ()):
            ticket.void = True
        if self.strategy is not None:
            self.strategy.drop(config, counts)

    def close(self) -> None:
        """Lets go of the trials, so that a job's memory follows its open studies and not its length."""
        self._report_downfall()
        self.phase, self.strategy, self.builds = Phase.CLOSED, None, {}
        for heat in self.heats:
            heat.known = {}

    def _report_downfall(self) -> None:
        """A new version may well refuse the old winner's tiles. That matters only if nothing takes its place."""
        for heat in self.heats:
            known = self.past and heat.known.get(self.past.config)
            if self.past is not None and known and known.status is not Status.OK:
                unreplaced = self.winner is None and not self.cut_short
                if known.status in (Status.WRONG, Status.CRASHED) or not self.past.changed or unreplaced:
                    self.report_broken(heat.search, known.status, self.downfall)
                    return

    def stop(self) -> None:
        """Gives up what has not been measured."""
        for ticket in self.reruns:
            ticket.void = True
        self.reruns = []
        self.cut_short = bool(self.tickets or self.ask(1, Capacity()))
        for config in list(self.tickets):
            self.drop(config)

    def _slowdowns(self) -> dict[str | None, list[tuple[float, Config]]]:
        """The configs that may win, by timing method."""
        groups: dict[str | None, list[tuple[float, Config]]] = {}
        for config, known in self.heats[0].known.items():
            _, time_us = score(self.heats, config)
            if time_us is not None and config not in self.excluded:
                # Other cases of the key, from earlier jobs, weigh as much as this job's.
                others = self.elsewhere.get(config, ())
                own = time_us / geomean(heat.best_us or time_us for heat in self.heats)
                groups.setdefault(known.timer, []).append((geomean([own] * len(self.heats) + list(others)), config))
        return groups

    def final_task(self) -> p.Final | None:
        finalists: list[Config] = []
        groups = self._slowdowns()
        eligible = {config for group in groups.values() for _, config in group}
        # The winner of an earlier version holds its place too, so that an upgrade swaps nothing on noise.
        holder = self.previous if self.previous in eligible else None
        finalists += filter(None, [holder])
        for timer, group in groups.items() if self.strategy or not holder else ():
            leaders = heapq.nsmallest(_FINALISTS, group, key=lambda entry: (entry[0], entry[1].text))
            for rank, (slowdown, config) in enumerate(leaders):
                reach = (_WALL_REACH if timer == "wall" else _REACH)[rank >= 3]
                if slowdown <= reach * leaders[0][0] and config not in finalists:
                    finalists.append(config)
        if not finalists:
            return None
        return p.Final(
            tuple(heat.pinned_case for heat in self.heats),
            self.kernel_key,
            tuple(finalists),
            holder,
            self.margin,
            self.default if self.default in eligible else None,
            {config: self.elsewhere[config] for config in finalists if config in self.elsewhere},
            tuple(self.heats[0].known_good) if len(finalists) > 1 or self.strategy else (),
            {heat.pinned_case.case: self.past.alarm_us(at) for at, heat in enumerate(self.heats) if self.past},
        )

    def crown(self, decided: p.Decided) -> None:
        config = decided.winner
        assert config is not None
        times, alarms = [], []
        for position, (heat, round_) in enumerate(zip(self.heats, decided.rounds, strict=True)):
            timing = round_.timings[config]
            others = (
                round_.timings.get(c) if c else None for c in (self.default, self.previous != config and self.previous)
            )
            default_us, previous_us = (t.time_us if t and t.timer == timing.timer else None for t in others)
            baseline_us = round_.baseline.time_us if round_.baseline else None
            times.append(CaseTime(heat.id, timing, baseline_us, default_us, previous_us, round_.controls_us))
            if self.past is not None:
                alarms.append(regressions.slower(self.past, position, heat.search, config, round_, decided.card))
        alarm = min(filter(None, alarms), key=lambda found: found.kind != "regression", default=None)
        self.findings += filter(None, [alarm])
        self.winner = Winner(
            config,
            tuple(times),
            all(heat.search.basis.verified for heat in self.heats),
            decided.flags + ((_PARTIAL,) if self.cut_short else ()),
            self._signature(config),
            edges(self.space, config),
            decided.card,
            decided.device_s,
            alarm.kind if alarm else "",
        )

    def _signature(self, winner: Config) -> str | None:
        if self.strategy is None:
            return self.incumbent.signature if self.incumbent and self.incumbent.config == winner else None
        return None if self.cut_short else self.signatures[self.strategy.complete]
