"""A target's studies, indexed for the questions that are asked on every step."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tunefleet.model import Case
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyMode


class Studies:
    """Every study of one target, in the job's order. Its ``TargetState`` ends searches and closes studies here."""

    def __init__(self, studies: Sequence[Study] = ()) -> None:
        self._all = studies
        self.by_case: dict[Case, list[Study]] = {}
        for study in studies:
            for case_search in study.searches:
                self.by_case.setdefault(case_search.case, []).append(study)
        self.in_search = {study for study in studies if study.phase is Phase.SEARCH}
        self.unclosed = set(self.in_search)
        self.unclosed_rechecks = {study for study in self.unclosed if study.plan.mode is StudyMode.RECHECK}
        self._newly_closed: list[Study] = []

    def __iter__(self) -> Iterator[Study]:
        return iter(self._all)

    def cases_of(self, workload: str) -> list[Case]:
        return [case for case in self.by_case if case.workload == workload]

    def detach(self, study: Study, case: Case) -> None:
        """The study has set the case aside."""
        self.by_case[case].remove(study)
        if not self.by_case[case]:
            del self.by_case[case]

    def open_ones(self) -> list[Study]:
        """Those that are not closed, in the job's order."""
        return [study for study in self._all if study in self.unclosed]

    def end_search(self, study: Study) -> None:
        study.end_search()
        self.in_search.remove(study)

    def close(self, study: Study) -> None:
        study.close()
        self.unclosed.remove(study)
        self.unclosed_rechecks.discard(study)
        self._newly_closed.append(study)

    def take_newly_closed(self) -> list[Study]:
        closed = self._newly_closed
        self._newly_closed = []
        return closed
