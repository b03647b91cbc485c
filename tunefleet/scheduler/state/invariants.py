"""What holds between the parts of the machine's state after every step.

Together these say that no work is lost or doubled: whatever is unfinished is queued, is running, or waits for something
that is. A job whose workers keep answering therefore ends.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Sequence

from tunefleet.scheduler.state.finals import cases_to_confirm
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyMode
from tunefleet.scheduler.state.target import Stage, TargetState
from tunefleet.scheduler.state.workers import Assignment, Workers, can_compile_for
from tunefleet.workers import protocol as p


class BrokenInvariant(AssertionError):
    """The scheduler has a bug."""


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise BrokenInvariant(f"it does not hold that {rule}")


def check(workers: Workers, states: Collection[TargetState]) -> None:
    _check_workers(workers)
    for state in states:
        assignments = [each for each in workers.assignments.values() if each.state is state]
        _check_membership(state, workers)
        _check_discovery(state, assignments)
        _check_study_index(state)
        _check_trials(state, assignments)
        _check_compiles(state, assignments)
        _check_doubts(state)
        _check_finals(state, assignments)
        for study in state.studies:
            if study.phase is Phase.SEARCH:
                _check_search_can_end(state, study)
            elif study.phase is Phase.DECIDED:
                _check_confirmation_will_come(state, study, assignments)


def _check_workers(workers: Workers) -> None:
    idle, busy = workers.idle.keys(), workers.assignments.keys()
    _require(idle.isdisjoint(busy), "an idle worker has no task")
    _require(idle | busy == workers.by_name.keys(), "each worker in the job, and no other, is idle or has a task")
    for name, assignment in workers.assignments.items():
        if isinstance(assignment.task, p.Compile):
            _require(name in assignment.state.compilers, "a compile runs on one of its target's compile workers")
        else:
            _require(name in assignment.state.devices, "a task runs on one of its target's devices")


def _check_membership(state: TargetState, workers: Workers) -> None:
    devices = {worker.name: worker.hello.cache for worker in workers if worker.hello.target == state.target}
    _require(state.devices == devices, "a target lists the devices that are in the job")
    compilers = {each.name for each in workers if each.state is None and can_compile_for(each.hello, state.target)}
    _require(state.compilers.keys() == compilers, "a target lists the compile workers that can build for it")


def _check_discovery(state: TargetState, assignments: Sequence[Assignment]) -> None:
    running = sum(isinstance(each.task, p.Inspect | p.Discover) and not each.answered for each in assignments)
    _require(state.discovery.running == running, "discovery counts the tasks that are running for it")
    in_discovery = state.stage is Stage.DISCOVERY
    _require(in_discovery == (state.discovery.unanswered > 0), "discovery lasts for as long as a task is unanswered")


def _check_study_index(state: TargetState) -> None:
    studies = state.studies
    in_search = {study for study in studies if study.phase is Phase.SEARCH}
    unclosed = {study for study in studies if study.phase is not Phase.CLOSED}
    rechecks = {study for study in unclosed if study.plan.mode is StudyMode.RECHECK}
    _require(studies.in_search == in_search, "the index of searching studies matches their phases")
    _require(studies.unclosed == unclosed, "the index of unclosed studies matches their phases")
    _require(studies.unclosed_rechecks == rechecks, "the index of unclosed rechecks matches their phases")
    pairs = {(each.case, study) for study in studies for each in study.searches}
    indexed = {(case, study) for case, of_case in studies.by_case.items() for study in of_case}
    _require(indexed == pairs, "the index of cases has those that no study has set aside")


def _check_trials(state: TargetState, assignments: Sequence[Assignment]) -> None:
    held = [*state.compiles.waiting_trials(), *(doubt.trial for doubt in state.doubts)]
    for queue in (state.new_trials, state.retries):
        queued = list(queue)
        _require(queue.size == len(queued), "a trial queue's size is the number of its trials")
        held += queued
    for assignment in assignments:
        held += assignment.trials.values()

    pending = []
    for study in state.studies:
        trials = list(study.pending_trials())
        for trial in trials:
            phase = Phase.FINAL if trial.vetting else Phase.SEARCH
            searches = study.earlier.searches if trial.vetting else study.searches
            _require(study.phase is phase, "vettings are pending only before a final, and other trials in a search")
            _require(trial.case_search in searches, "no trial is pending on a case that has dropped out")
        _require(all(study.pending.values()), "a pending config has a pending trial")
        pending += trials
        if state.ask_order.awaits_revalidation(study):
            held += study.revalidations
    places = collections.Counter(trial for trial in held if trial.wanted)
    _require(places == collections.Counter(pending), "each pending trial, and no other, is in exactly one place")


def _check_compiles(state: TargetState, assignments: Sequence[Assignment]) -> None:
    on_workers = {build.id for each in assignments if isinstance(each.task, p.Compile) for build in each.task.builds}
    _require(on_workers.issuperset(state.compiles.running), "a running compile is on a worker")
    _require(bool(state.compilers) or not state.compiles.queued, "a queued compile has a worker that can do it")


def _check_doubts(state: TargetState) -> None:
    held = {doubt.trial for doubt in state.doubts}
    for doubt in state.doubts:
        study = doubt.trial.study
        _require(doubt.worker in state.devices, "a held error is of a device that is in the job")
        has_more_to_run = study in state.ask_order or not held.issuperset(study.pending_trials())
        _require(has_more_to_run, "an error is held only while its study has more to run")


def _check_finals(state: TargetState, assignments: Sequence[Assignment]) -> None:
    running = [
        each.study
        for each in assignments
        if isinstance(each.task, p.Final) and not each.calibration and not each.answered
    ]
    places = collections.Counter([*state.finals, *running])
    for study in state.studies:
        if study.phase is Phase.FINAL:
            expected = 0 if study.vettings else 1
            _require(places[study] == expected, "a study's final is queued or running, once, or waits for vettings")
        elif study.phase is not Phase.CLOSED:
            _require(places[study] == 0, "a study in another phase has no final queued or running")
    if state.finals.calibrating:
        _require(any(each.calibration for each in assignments), "the calibration that is waited for is running")


def _check_search_can_end(state: TargetState, study: Study) -> None:
    active = state.ask_order.active_relatives(study)
    _require(bool(active), "a search goes on only while a study of its family is active")
    for relative in active:
        waits_for_trial = any(relative.pending_trials()) and not state.ask_order.awaits_revalidation(relative)
        _require(relative in state.ask_order or waits_for_trial, "an active study is to be asked, or waits for a trial")


def _check_confirmation_will_come(state: TargetState, study: Study, assignments: Sequence[Assignment]) -> None:
    cases = state.confirmations.unconfirmed.intersection(cases_to_confirm(study))
    _require(study.winner is not None and bool(cases), "a decided study has a winner that is yet to be confirmed")
    running = {
        each.task.pinned_case.case for each in assignments if isinstance(each.task, p.Confirm) and not each.answered
    }
    for case in cases:
        undecided = any(other.phase in (Phase.SEARCH, Phase.FINAL) for other in state.studies.by_case[case])
        _require(
            undecided or case in state.confirmations or case in running,
            "a case's confirmation is queued or running, or waits for another kernel's winner",
        )
