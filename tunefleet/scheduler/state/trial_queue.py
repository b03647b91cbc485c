"""Trials that wait for a device."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator

from tunefleet.scheduler.state.pending_trial import PendingTrial
from tunefleet.scheduler.state.study import Study

_GROUPS_SEARCHED = 64  # bounds the work of one `take`


def module_of(workload: str) -> str:
    return workload.partition(":")[0]


class TrialQueue:
    """Pending trials, in groups that can share one ``Measure`` task. The groups take turns.

    A trial that has ended stays, and counts in ``size``, until ``take`` comes to it.
    """

    def __init__(self) -> None:
        self._groups: collections.OrderedDict[Hashable, collections.deque[PendingTrial]] = collections.OrderedDict()
        self.size = 0

    def __iter__(self) -> Iterator[PendingTrial]:
        return itertools.chain.from_iterable(self._groups.values())

    def add(self, trials: Iterable[PendingTrial]) -> None:
        for trial in trials:
            key = (trial.case_search, trial.compile_here, trial.mode)
            group = self._groups.get(key)
            if group is None:
                group = self._groups[key] = collections.deque()
            group.append(trial)
            self.size += 1

    def take(
        self, batch_size: Callable[[Study], int], unless_failed_on: str | None, preferred: Collection[str] = ()
    ) -> list[PendingTrial]:
        """The next batch, all from one group. Trials that failed on the named device are left for another.

        Groups whose workloads are in one of the ``preferred`` modules go first.
        """
        keys = list(itertools.islice(self._groups, _GROUPS_SEARCHED))
        if preferred:
            keys.sort(key=lambda key: module_of(self._groups[key][0].case_search.case.workload) not in preferred)
        for key in keys:
            group = self._groups[key]
            taken: list[PendingTrial] = []
            left: list[PendingTrial] = []
            most = batch_size(group[0].study)
            while group and len(taken) < most:
                trial = group.popleft()
                self.size -= 1
                if not trial.wanted:
                    continue
                if trial.failed_on is not None and trial.failed_on == unless_failed_on:
                    left.append(trial)
                else:
                    taken.append(trial)
            self.add(left)
            if group:
                self._groups.move_to_end(key)
            else:
                del self._groups[key]
            if taken:
                return taken
        return []
