"""All the work for one target: its cases to describe, its contests, and the queue that its devices pull from."""

from __future__ import annotations

import collections
import heapq
import itertools
import math
import statistics
from collections.abc import Callable, Hashable, Iterable, Sequence

from tunefleet.model import Case, Status, Target
from tunefleet.scheduler.builds import Builds
from tunefleet.scheduler.contest import Contest, Phase, Ticket
from tunefleet.scheduler.intake import Intake
from tunefleet.scheduler.roster import Roster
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
        self._by_heat: collections.OrderedDict[Hashable, collections.deque[Ticket]] = collections.OrderedDict()
        self.size = 0

    def add(self, tickets: Iterable[Ticket]) -> None:
        for ticket in tickets:
            group = (ticket.heat, ticket.compile_here, ticket.again)
            self._by_heat.setdefault(group, collections.deque()).append(ticket)
            self.size += 1

    def take(self, count: Callable[[Contest], int], unless_doubted_by: str | None) -> list[Ticket]:
        for group in list(itertools.islice(self._by_heat, 64)):
            queue = self._by_heat[group]
            taken: list[Ticket] = []
            passed: list[Ticket] = []
            most = count(queue[0].contest)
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


class Lane:
    def __init__(self, target: Target, roster: Roster, budgeted: bool) -> None:
        self.target, self.budgeted = target, budgeted
        self.intake = Intake(target, roster)
        self.several_workloads = len(roster.workloads) > 1
        self.opening = self.opened = False
        self.contests: list[Contest] = []
        self.by_case: dict[Case, list[Contest]] = {}
        self.unclosed = 0
        self.searching = 0
        self.fresh, self.ready = TicketQueue(), TicketQueue()  # never attempted; attempted and now able to run
        self.finals: collections.deque[Contest] = collections.deque()
        self.checks: collections.deque[Contest] = collections.deque()  # the finals that follow no search
        self.rehearsal: Contest | None = None  # a final to hold only to see how long one takes
        self.rehearsing = False
        self.confirms: collections.deque[Case] = collections.deque()
        self.confirmed: dict[Case, str | None] = {}  # the failure, if any
        self.concluded: list[Contest] = []  # closed, and not yet passed on to the store
        self.builds = Builds()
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
        self._askable: list[tuple[tuple[float, ...], int, Contest]] = []
        self._to_rerun: set[Contest] = set()
        self._listed: set[Contest] = set()
        self._index: dict[Contest, int] = {}
        self._family: dict[Contest, Hashable] = {}
        self._families: dict[Hashable, list[Contest]] = {}
        self._awake: dict[Hashable, set[Contest]] = {}
        self._asked_at_rest: dict[Hashable, int] = {}

    @property
    def finished(self) -> bool:
        return self.opened and not self.unclosed

    def open(self, contests: list[Contest]) -> None:
        self.opened, self.contests = True, contests
        for index, contest in enumerate(contests):
            self._index[contest] = index
            for heat in contest.heats:
                self.by_case.setdefault(heat.scene.case, []).append(contest)
            if contest.phase is Phase.SEARCH:
                self.unclosed += 1
                self.searching += 1
                self._checks_left += contest.strategy is None
                self._to_rerun.update([contest] if contest.reruns else [])
                self._family[contest] = (contest.strategy and contest.strategy.family) or contest
                self._families.setdefault(self._family[contest], []).append(contest)
                self.wake(contest)
        wholes = (heat.scene for c in contests if c.phase is Phase.SEARCH for heat in c.heats if not heat.scene.direct)
        self._unconfirmed = len({scene.case for scene in wholes})

    def priority(self, contest: Contest) -> tuple[float, ...]:
        if not self.budgeted:
            return self._index[contest] // _CONTESTS_AT_ONCE, contest.asked
        if contest.best is None and contest.strategy is not None:
            return (0 if contest.failed < _FAILURES_IN_FRONT else 3), contest.asked
        if contest.strategy is None or contest.best is None or contest in self._to_rerun:
            return (1,)
        # The chance that a trial sets a record falls as one over the trials so far, and so does the size of the gain.
        # Both fall faster without a recent record.
        tried = len(contest.strategy.times) + len(contest.tickets) + contest.measured - contest.improved_at
        cost_s = max(contest.spent_s / max(contest.measured, 1), _LEAST_TRIAL_S)
        return 2, -contest.weight * contest.best[0] / (tried**2 * cost_s)

    def wake(self, contest: Contest) -> None:
        """Something has changed, so its strategy may have more to propose, or be done."""
        if contest.phase is Phase.SEARCH and contest not in self._listed:
            self._listed.add(contest)
            self._awake.setdefault(self._family[contest], set()).add(contest)
            heapq.heappush(self._askable, (self.priority(contest), self._index[contest], contest))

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
        """Asks strategies until the queue is long enough, and sends contests that are done to their finals."""
        wanted = max(256, 32 * len(self.devices), len(self.compilers) * self.builds.group_size)
        if self.budgeted:
            wanted = max(8 * len(self.devices), len(self.compilers) * self.builds.group_size)
        while self._askable and self.fresh.size < wanted:
            _, _, contest = heapq.heappop(self._askable)
            self._listed.remove(contest)
            tickets = self._ask(contest) if contest.phase is Phase.SEARCH else []
            if tickets:
                self.fresh.add(tickets)
                self.wake(contest)
            elif contest.phase is not Phase.SEARCH or not (contest.tickets or contest.reruns):
                self._rest(contest)

    def _ask(self, contest: Contest) -> list[Ticket]:
        if contest in self._to_rerun:
            self._to_rerun.remove(contest)
            return list(contest.reruns)
        unanswered = self.budgeted and contest.best is None
        if unanswered and self.closing and contest.tickets:
            return []
        return contest.ask(1 if unanswered else _ASKED_AT_ONCE, self._capacity())

    def _rest(self, contest: Contest) -> None:
        family = self._family[contest]
        self._awake[family].discard(contest)
        if self._awake[family]:
            return
        members = [member for member in self._families[family] if member.phase is Phase.SEARCH]
        asked = sum(member.asked for member in members)
        # What one has learnt since another came to rest may give that one more to try.
        again = len(members) > 1 and self._asked_at_rest.get(family) != asked
        self._asked_at_rest[family] = asked
        for member in members:
            (self.wake if again else self.end_search)(member)

    def end_search(self, contest: Contest) -> None:
        contest.phase = Phase.FINAL
        self.searching -= 1
        self.queue_final(contest)

    def queue_final(self, contest: Contest, first: bool = False) -> None:
        queue = self.checks if contest.strategy is None else self.finals
        (queue.appendleft if first else queue.append)(contest)

    def stop(self, contest: Contest) -> None:
        """Ends a search where it stands."""
        contest.stop()
        self.wake(contest)  # It comes to rest there, so that its family doesn't wait for it.
        self.end_search(contest)

    def abandon(self, contest: Contest, reason: str | None) -> None:
        """Closes it with no winner, and leaves the store's answer as it is."""
        if contest.phase is Phase.CLOSED:
            return
        if contest.phase is Phase.SEARCH:
            contest.cut_short = True  # So its strategy is not asked whether there was more, which takes a while.
            self.stop(contest)
        contest.failure, contest.winner, contest.cut_short = reason, None, True
        self._close(contest)
        self._queue_confirms(contest)

    def on_decided(self, contest: Contest, task: p.Final, decided: p.Decided, took_s: float) -> None:
        if contest.phase is not Phase.FINAL:
            return
        if decided.winner is None:
            contest.excluded.update(task.finalists)
            self.queue_final(contest, first=True)
            return
        (self.check_times_s if contest.strategy is None else self.final_times_s).append(took_s)
        contest.crown(decided)
        self.decide(contest)

    def decide(self, contest: Contest) -> None:
        contest.phase, contest.decided_now = Phase.DECIDED, True
        if contest.winner is None or all(heat.scene.direct for heat in contest.heats):
            self._close(contest)
        self._queue_confirms(contest)

    def _queue_confirms(self, contest: Contest) -> None:
        for heat in contest.heats:
            phases = {other.phase for other in self.by_case[heat.scene.case]}
            if not heat.scene.direct and Phase.DECIDED in phases and phases <= {Phase.DECIDED, Phase.CLOSED}:
                self.confirms.append(heat.scene.case)

    def on_confirmed(self, case: Case, failure: str | None) -> None:
        self._unconfirmed -= case not in self.confirmed
        self.confirmed[case] = failure
        for contest in self.by_case[case]:
            cases = [heat.scene.case for heat in contest.heats if not heat.scene.direct]
            if contest.phase is Phase.DECIDED and failure is not None:
                contest.winner, contest.failure = None, f"the winners of {case} fail together: {failure}"
                contest.report_broken(contest.heats[0].search, Status.WRONG, contest.failure)
            if contest.phase is Phase.DECIDED and (failure is not None or all(c in self.confirmed for c in cases)):
                self._close(contest)

    def _close(self, contest: Contest) -> None:
        self._checks_left -= contest.strategy is None
        contest.close()
        self.unclosed -= 1
        self.concluded.append(contest)

    def finals_need_s(self) -> float:
        """How long the finals still to come will take."""
        trial_s = statistics.median_low(self.recent_trials_s) if len(self.recent_trials_s) > 2 else 0.0
        check_s = _usual(self.check_times_s)
        final_s = _usual(self.final_times_s) or max(LEAST_FINAL_S + 12 * trial_s, 2 * (check_s or 0))
        finals = self.unclosed - self._checks_left + self._unconfirmed
        total_s = finals * final_s + self._checks_left * (check_s or final_s / 2)
        # A device must first finish its batch, and the last final can't be shared out.
        return _FINALS_SLACK * (total_s - final_s) / max(1, len(self.devices)) + 2 * final_s + _BATCH_SLACK_S
