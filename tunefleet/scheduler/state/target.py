"""All the work for one target: its cases to describe, its studies, and the queue that its devices pull from."""

from __future__ import annotations

import collections
import heapq
import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence

from tunefleet.model import Case, Status, Target
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.state.compile_queue import CompileQueue
from tunefleet.scheduler.state.discovery import Discovery
from tunefleet.scheduler.state.study import PendingTrial, Phase, Study
from tunefleet.search_spaces.strategy import Capacity
from tunefleet.workers import protocol as p

_ASKED_AT_ONCE = 16
_FAILURES_IN_FRONT = 64  # A case with no valid config goes before all others until this many have failed.
_LEAST_TRIAL_S, LEAST_FINAL_S = 0.02, 0.15
_FINALS_SLACK, _BATCH_SLACK_S = 1.2, 0.3
_CONTESTS_AT_ONCE = 32  # few enough for a child to keep all their inputs


class TicketQueue:
    """Tickets in batches of one heat, the heats taking turns."""

    def __init__(self) -> None:
        self._by_heat: collections.OrderedDict[Hashable, collections.deque[PendingTrial]] = collections.OrderedDict()
        self.size = 0

    def add(self, tickets: Iterable[PendingTrial]) -> None:
        for ticket in tickets:
            group = (ticket.heat, ticket.compile_here, ticket.again)
            self._by_heat.setdefault(group, collections.deque()).append(ticket)
            self.size += 1

    def take(self, count: Callable[[Study], int], unless_doubted_by: str | None) -> list[PendingTrial]:
        for group in list(itertools.islice(self._by_heat, 64)):
            queue = self._by_heat[group]
            taken: list[PendingTrial] = []
            passed: list[PendingTrial] = []
            most = count(queue[0].study)
            while queue and len(taken) < most:
                ticket = queue.popleft()
                self.size -= 1
                if not ticket.void:
                    (passed if ticket.doubter and ticket.doubter == unless_doubted_by else taken).append(ticket)
            self.add(passed)
            if not queue:
                del self._by_heat[group]
            else:
                self._by_heat.move_to_end(group)
            if taken:
                return taken
        return []


def _usual(times_s: Sequence[float]) -> float | None:
    """The mean without the longest few, which paid for setting up a worker."""
    kept = sorted(times_s)[: len(times_s) - min(len(times_s) // 2, 3)]
    return statistics.fmean(kept) if kept else None


class TargetState:
    def __init__(self, target: Target, spec: JobSpec, budgeted: bool) -> None:
        self.target, self.budgeted = target, budgeted
        self.intake = Discovery(target, spec)
        self.several_workloads = len(spec.workloads) > 1
        self.opening = self.opened = False
        self.studies: list[Study] = []
        self.by_case: dict[Case, list[Study]] = {}
        self.unclosed = 0
        self.searching = 0
        self.fresh, self.ready = TicketQueue(), TicketQueue()  # never attempted; attempted and now able to run
        self.finals: collections.deque[Study] = collections.deque()
        self.checks: collections.deque[Study] = collections.deque()  # the finals that follow no search
        self.rehearsal: Study | None = None  # a final to hold only to see how long one takes
        self.rehearsing = False
        self.confirms: collections.deque[Case] = collections.deque()
        self.confirmed: dict[Case, str | None] = {}  # the failure, if any
        self.concluded: list[Study] = []  # closed, and not yet passed on to the store
        self.builds = CompileQueue()
        self.devices: set[str] = set()
        self.compilers: set[str] = set()
        self.caches: collections.Counter[str] = collections.Counter()
        self.attempting = 0  # fresh tickets on a device just now
        self.foreseen = 0  # compiles that a worker has yet to ask for while it describes a case
        self.closing = False  # the finals need all the time that is left
        self.faults: dict[str, set[str]] = collections.defaultdict(set)  # by workload, the workers that it has stopped
        self.trials, self.trial_s = 0, 0.0
        self.recent_trials_s: collections.deque[float] = collections.deque(maxlen=31)
        self.final_times_s: collections.deque[float] = collections.deque(maxlen=200)
        self.check_times_s: collections.deque[float] = collections.deque(maxlen=200)
        self._checks_left = 0
        self._unconfirmed = 0
        self._askable: list[tuple[tuple[float, ...], int, Study]] = []
        self._to_rerun: set[Study] = set()
        self._listed: set[Study] = set()
        self._index: dict[Study, int] = {}
        self._family: dict[Study, Hashable] = {}
        self._families: dict[Hashable, list[Study]] = {}
        self._awake: dict[Hashable, set[Study]] = {}
        self._asked_at_rest: dict[Hashable, int] = {}

    @property
    def finished(self) -> bool:
        return self.opened and not self.unclosed

    def open(self, studies: list[Study]) -> None:
        self.opened, self.studies = True, studies
        for index, study in enumerate(studies):
            self._index[study] = index
            for heat in study.heats:
                self.by_case.setdefault(heat.pinned_case.case, []).append(study)
            if study.phase is Phase.SEARCH:
                self.unclosed += 1
                self.searching += 1
                self._checks_left += study.strategy is None
                self._to_rerun.update([study] if study.reruns else [])
                self._family[study] = (study.strategy and study.strategy.family) or study
                self._families.setdefault(self._family[study], []).append(study)
                self.wake(study)
        wholes = (
            heat.pinned_case
            for c in studies
            if c.phase is Phase.SEARCH
            for heat in c.heats
            if not heat.pinned_case.direct
        )
        self._unconfirmed = len({pinned_case.case for pinned_case in wholes})

    def priority(self, study: Study) -> tuple[float, ...]:
        if not self.budgeted:
            return self._index[study] // _CONTESTS_AT_ONCE, study.asked
        if study.best is None and study.strategy is not None:
            return (0 if study.failed < _FAILURES_IN_FRONT else 3), study.asked
        if study.strategy is None or study.best is None or study in self._to_rerun:
            return (1,)
        # The chance that a trial sets a record falls as one over the trials so far, and so does the size of the gain.
        # Both fall faster without a recent record.
        tried = len(study.strategy.times) + len(study.tickets) + study.measured - study.improved_at
        cost_s = max(study.spent_s / max(study.measured, 1), _LEAST_TRIAL_S)
        return 2, -study.weight * study.best[0] / (tried**2 * cost_s)

    def wake(self, study: Study) -> None:
        """Something has changed, so its strategy may have more to propose, or be done."""
        if study.phase is Phase.SEARCH and study not in self._listed:
            self._listed.add(study)
            self._awake.setdefault(self._family[study], set()).add(study)
            heapq.heappush(self._askable, (self.priority(study), self._index[study], study))

    def coming(self) -> int:
        """How many more compiles may be asked for in the next moments."""
        return self.foreseen + self.attempting + (self.fresh.size if self.attempting else 0)

    def _capacity(self) -> Capacity:
        devices, compilers = max(len(self.devices), 1), max(len(self.compilers), 1)
        slots = max(2 * compilers, 8 * devices)
        cost = None
        if self.trials:
            sharing = min(max(self.searching, 1), _CONTESTS_AT_ONCE)
            compile_s = self.builds.busy_s / self.builds.done if self.builds.done else 0.0
            cost = max(self.trial_s / self.trials * sharing / devices, compile_s / compilers)
        return Capacity(max(16, math.ceil(slots / min(max(self.searching, 1), _CONTESTS_AT_ONCE))), cost)

    def refill(self) -> None:
        """Asks strategies until the queue is long enough, and sends studies that are done to their finals."""
        wanted = max(256, 32 * len(self.devices), len(self.compilers) * self.builds.group_size)
        if self.budgeted:
            wanted = max(8 * len(self.devices), len(self.compilers) * self.builds.group_size)
        while self._askable and self.fresh.size < wanted:
            _, _, study = heapq.heappop(self._askable)
            self._listed.remove(study)
            tickets = self._ask(study) if study.phase is Phase.SEARCH else []
            if tickets:
                self.fresh.add(tickets)
                self.wake(study)
            elif study.phase is not Phase.SEARCH or not (study.tickets or study.reruns):
                self._rest(study)

    def _ask(self, study: Study) -> list[PendingTrial]:
        if study in self._to_rerun:
            self._to_rerun.remove(study)
            return list(study.reruns)
        unanswered = self.budgeted and study.best is None
        if unanswered and self.closing and study.tickets:
            return []
        return study.ask(1 if unanswered else _ASKED_AT_ONCE, self._capacity())

    def _rest(self, study: Study) -> None:
        family = self._family[study]
        self._awake[family].discard(study)
        if self._awake[family]:
            return
        members = [member for member in self._families[family] if member.phase is Phase.SEARCH]
        asked = sum(member.asked for member in members)
        # What one has learnt since another came to rest may give that one more to try.
        again = len(members) > 1 and self._asked_at_rest.get(family) != asked
        self._asked_at_rest[family] = asked
        for member in members:
            (self.wake if again else self.end_search)(member)

    def end_search(self, study: Study) -> None:
        study.phase = Phase.FINAL
        self.searching -= 1
        self.queue_final(study)

    def queue_final(self, study: Study, first: bool = False) -> None:
        queue = self.checks if study.strategy is None else self.finals
        (queue.appendleft if first else queue.append)(study)

    def stop(self, study: Study) -> None:
        """Ends a search where it stands."""
        study.stop()
        self.wake(study)  # It comes to rest there, so that its family doesn't wait for it.
        self.end_search(study)

    def abandon(self, study: Study, reason: str | None) -> None:
        """Closes it with no winner, and leaves the store's answer as it is."""
        if study.phase is Phase.CLOSED:
            return
        if study.phase is Phase.SEARCH:
            study.cut_short = True  # So its strategy is not asked whether there was more, which takes a while.
            self.stop(study)
        study.failure, study.winner, study.cut_short = reason, None, True
        self._close(study)
        self._queue_confirms(study)

    def on_decided(self, study: Study, task: p.Final, decided: p.Decided, took_s: float) -> None:
        if study.phase is not Phase.FINAL:
            return
        if decided.winner is None:
            study.excluded.update(task.finalists)
            self.queue_final(study, first=True)
            return
        (self.check_times_s if study.strategy is None else self.final_times_s).append(took_s)
        study.crown(decided)
        self.decide(study)

    def decide(self, study: Study) -> None:
        study.phase, study.decided_now = Phase.DECIDED, True
        if study.winner is None or all(heat.pinned_case.direct for heat in study.heats):
            self._close(study)
        self._queue_confirms(study)

    def _queue_confirms(self, study: Study) -> None:
        for heat in study.heats:
            phases = {other.phase for other in self.by_case[heat.pinned_case.case]}
            if not heat.pinned_case.direct and Phase.DECIDED in phases and phases <= {Phase.DECIDED, Phase.CLOSED}:
                self.confirms.append(heat.pinned_case.case)

    def on_confirmed(self, case: Case, failure: str | None) -> None:
        self._unconfirmed -= case not in self.confirmed
        self.confirmed[case] = failure
        for study in self.by_case[case]:
            cases = [heat.pinned_case.case for heat in study.heats if not heat.pinned_case.direct]
            if study.phase is Phase.DECIDED and failure is not None:
                study.winner, study.failure = None, f"the winners of {case} fail together: {failure}"
                study.report_broken(study.heats[0].search, Status.WRONG, study.failure)
            if study.phase is Phase.DECIDED and (failure is not None or all(c in self.confirmed for c in cases)):
                self._close(study)

    def _close(self, study: Study) -> None:
        self._checks_left -= study.strategy is None
        study.close()
        self.unclosed -= 1
        self.concluded.append(study)

    def finals_need_s(self) -> float:
        """How long the finals still to come will take."""
        trial_s = statistics.median_low(self.recent_trials_s) if len(self.recent_trials_s) > 2 else 0.0
        check_s = _usual(self.check_times_s)
        final_s = _usual(self.final_times_s) or max(LEAST_FINAL_S + 12 * trial_s, 2 * (check_s or 0))
        finals = self.unclosed - self._checks_left + self._unconfirmed
        total_s = finals * final_s + self._checks_left * (check_s or final_s / 2)
        # A device must first finish its batch, and the last final can't be shared out.
        return _FINALS_SLACK * (total_s - final_s) / max(1, len(self.devices)) + 2 * final_s + _BATCH_SLACK_S
