"""Turns a case's last confirmation into its operation's time, and compares that with earlier nights'."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator, Sequence

from tunefleet.findings import Finding
from tunefleet.model import Case
from tunefleet.operations import OperationTime, Part
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state import regressions
from tunefleet.scheduler.state.regressions import ReferenceTime
from tunefleet.scheduler.state.studies import Studies
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.wording import shown_name
from tunefleet.workers import protocol as p


class OperationTimes:
    """Holds each case's latest confirmation until its winners can't change any more. Its ``TargetState`` changes it."""

    def __init__(self, threshold: float) -> None:
        self._threshold = threshold
        self._latest: dict[Case, tuple[p.Confirm, p.Confirmed]] = {}

    def retime_us(self, case: Case, studies: Sequence[Study]) -> float:
        """The time beyond which a case's operation is timed again. ``studies`` are those of its kernels."""
        reference = _reference_of(case, studies)
        return math.inf if reference is None else reference.retime_us(self._threshold)

    def add(self, task: p.Confirm, confirmed: p.Confirmed) -> None:
        self._latest[task.pinned_case.case] = (task, confirmed)

    def take_settled(self, newly_closed: Iterable[Study], studies: Studies) -> Iterator[e.SaveOperation]:
        """The times of the cases whose last study has just closed.

        Where some kernel has ended with no winner, the time is of configs that nobody is served, and is not kept.
        """
        for case in dict.fromkeys(each.case for study in newly_closed for each in study.searches):
            of_case = studies.by_case.get(case, [])
            if case not in self._latest or any(study.phase is not Phase.CLOSED for study in of_case):
                continue
            task, confirmed = self._latest.pop(case)
            winners = {study.plan.kernel_key: study.winner.config if study.winner else None for study in of_case}
            if of_case and of_case[0].searches[0].search.of_gate:  # See `gate_verdict`.
                confirmed = dataclasses.replace(confirmed, disturbances=())
            if confirmed.tuned is not None and winners == task.winners:
                yield self._judged(_time_of(task, confirmed, of_case), confirmed, _reference_of(case, of_case))

    def _judged(self, time: OperationTime, confirmed: p.Confirmed, reference: ReferenceTime | None) -> e.SaveOperation:
        if reference is None:
            return e.SaveOperation(time)
        # The baseline is no control here: it often runs the same host code, and would excuse a slowdown in that.
        round_ = p.Round({}, controls_us=confirmed.controls_us, disturbances=confirmed.disturbances)
        slowdown = regressions.slowdown_of(time.timing, reference, round_, card=time.card, threshold=self._threshold)
        if slowdown is None:
            return e.SaveOperation(time)
        finding = Finding(
            kind=slowdown.kind,
            kernel=shown_name(time.case.workload),
            key=time.case.params,
            device=time.target.device,
            message=f"the whole operation is {slowdown.message}",
            changed=tuple(slowdown.changed),
        )
        return e.SaveOperation(dataclasses.replace(time, alarm=slowdown.kind), finding)


def _reference_of(case: Case, studies: Sequence[Study]) -> ReferenceTime | None:
    return studies[0].plan.operation_times.get(case)


def _time_of(task: p.Confirm, confirmed: p.Confirmed, studies: Sequence[Study]) -> OperationTime:
    assert confirmed.tuned is not None
    case = task.pinned_case.case
    searches = [each.search for study in studies for each in study.searches if each.case == case]
    parts = (
        Part(search.kernel, search.fingerprint, search.key, task.winners[p.KernelKey(search.kernel, search.key)])
        for search in searches
    )
    first = searches[0]
    return OperationTime(
        case=case,
        target=first.target,
        params=first.basis.params,
        inputs=first.basis.inputs,
        function=first.basis.function,
        job_timer=first.timer,
        parts=tuple(parts),
        timing=confirmed.tuned,
        baseline_us=confirmed.baseline.time_us if confirmed.baseline else None,
        default_us=confirmed.default.time_us if confirmed.default else None,
        controls_us=confirmed.controls_us,
        card=confirmed.card,
    )
