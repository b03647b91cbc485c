"""The work that follows a search: a final for each study, and then a check of each case's winners together."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator

from tunefleet.model import Case
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyMode


class FinalsQueue:
    """The studies that wait for a final, with a queue for each mode. The dispatcher takes from it.

    A study that is abandoned while it waits stays, and is counted, until ``take`` comes to it.

    A *calibration* is a final that is held in mid-search only to learn how long one takes. Its verdict is ignored.
    """

    def __init__(self) -> None:
        self._queues: dict[StudyMode, collections.deque[Study]] = {mode: collections.deque() for mode in StudyMode}
        self._to_calibrate: Study | None = None
        self.calibrating = False  # A calibration is running.
        self.urgent = False  # The finals need all that is left of the budget.

    def __iter__(self) -> Iterator[Study]:
        for queue in self._queues.values():
            yield from queue

    def __len__(self) -> int:
        return sum(map(len, self._queues.values()))

    def waiting(self, mode: StudyMode) -> int:
        return len(self._queues[mode])

    def add(self, study: Study) -> None:
        self._queues[study.plan.mode].append(study)

    def put_back(self, study: Study) -> None:
        """Its final gave no verdict, so it goes first."""
        if study.phase is Phase.FINAL:
            self._queues[study.plan.mode].appendleft(study)

    def take(self, mode: StudyMode) -> Study | None:
        queue = self._queues[mode]
        while queue:
            study = queue.popleft()
            if study.phase is Phase.FINAL:
                return study
        return None

    def set_urgent(self, urgent: bool) -> None:
        self.urgent = urgent

    def request_calibration(self, study: Study | None) -> None:
        """Replaces any request that no device has taken yet."""
        self._to_calibrate = study

    def take_calibration_request(self) -> Study | None:
        study = self._to_calibrate
        self._to_calibrate = None
        return study

    def start_calibration(self) -> None:
        self.calibrating = True

    def end_calibration(self) -> None:
        self.calibrating = False


class Confirmations:
    """The cases that are to run once with all their kernels' winners. Its ``TargetState`` changes it.

    A case whose function is itself the one kernel needs none, as its final has shown as much.
    """

    def __init__(self) -> None:
        self._queue: collections.deque[Case] = collections.deque()
        self._running: set[Case] = set()
        self.unconfirmed: set[Case] = set()  # whether or not they are ready to be queued

    def __contains__(self, case: Case) -> bool:
        return case in self._queue

    def expect(self, cases: Iterable[Case]) -> None:
        self.unconfirmed.update(cases)

    def add(self, case: Case) -> None:
        if case in self.unconfirmed and case not in self._running and case not in self._queue:
            self._queue.append(case)

    def put_back(self, case: Case) -> None:
        self._running.discard(case)
        if case in self.unconfirmed:
            self._queue.appendleft(case)

    def take(self) -> Case | None:
        if not self._queue:
            return None
        case = self._queue.popleft()
        self._running.add(case)
        return case

    def mark_done(self, case: Case) -> None:
        """It has been confirmed, or never will be."""
        self.unconfirmed.discard(case)
        self._running.discard(case)
        if case in self._queue:
            self._queue.remove(case)


def cases_to_confirm(study: Study) -> list[Case]:
    return [each.case for each in study.searches if not each.pinned_case.is_one_call]
