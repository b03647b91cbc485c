"""Chooses each idle worker's next task."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyMode
from tunefleet.scheduler.state.target import TargetState
from tunefleet.scheduler.state.trial_queue import TrialQueue
from tunefleet.scheduler.state.workers import MODULES_KEPT, Assignment, Worker, Workers
from tunefleet.workers import protocol as p

_BATCH_S = 0.15  # how long a batch of trials should keep a device busy
_LARGEST_BATCH = 32
_SMALL_BATCH = 2
_FIRST_BATCH_WITH_COMPILES = 8  # Most of these trials only report what they need compiled, which is quick.
_SLOW_TRIAL_S = 1.0
_MOST_QUEUED_COMPILES = 256  # With this many, no new config is attempted.


class Dispatcher:
    """Moves work from the targets' queues to idle workers, and numbers the tasks. The machine calls it every step."""

    def __init__(self, workers: Workers, prefetch: int) -> None:
        """``prefetch``: a workload's first case has any space up to this size compiled at once."""
        self._workers = workers
        self._prefetch = prefetch
        self._last_number = 0
        self._now_s = 0.0
        self._sends: list[e.Send] = []  # of the current step

    def dispatch(self, states: Collection[TargetState], now_s: float) -> list[e.Send]:
        self._now_s = now_s
        self._sends = []
        for state in states:
            if not state.compilers:
                state.retries.add(state.compiles.leave_to_devices())
            elif all(state.compilers.values()):
                state.retries.add(state.compiles.leave_to_devices(frozenset.intersection(*state.compilers.values())))
        self._feed_devices()
        # Asking a strategy can take a while and would hold up the tasks just chosen, so it waits for a step that has
        # none, unless a device would sit idle.
        if not self._sends or any(worker.state is not None for worker in self._workers.idle.values()):
            for state in states:
                state.refill()
            self._feed_devices()
        self._feed_compilers(states)
        return self._sends

    def _send(self, worker: Worker, state: TargetState, task: p.Task, **details: Any) -> None:
        """``details`` are further fields of the ``Assignment``."""
        self._last_number += 1
        number = self._last_number
        assignment = Assignment(number, task, state, sent_s=self._now_s, heard_s=self._now_s, **details)
        self._workers.assign(worker, assignment)
        self._sends.append(e.Send(worker.name, number, task))

    # Compile workers

    def _feed_compilers(self, states: Collection[TargetState]) -> None:
        idle = [worker for worker in self._workers.idle.values() if worker.state is None]
        for position, worker in enumerate(idle):
            in_need = [state for state in states if state.compiles.queued and worker.name in state.compilers]
            for state in sorted(in_need, key=lambda state: len(state.compiles.running)):
                builds = state.compiles.take(
                    idle=len(idle) - position,
                    coming=self._compiles_coming(state),
                    now_s=self._now_s,
                    but_for=state.compilers[worker.name],
                )
                if builds:
                    # A job that has yielded its devices can't tell on which host the next will be.
                    ship = not state.devices or any(cache != worker.hello.cache for cache in state.devices.values())
                    self._send(worker, state, p.Compile(builds, ship))
                    break

    def _compiles_coming(self, state: TargetState) -> int:
        """How many more compiles may be asked for in the next moments."""
        assignments = (self._workers.assignments.get(device) for device in state.devices)
        attempts = [each for each in assignments if each is not None and each.first_attempt]
        if not attempts:
            return state.compiles.announced
        return state.compiles.announced + sum(len(each.trials) for each in attempts) + state.new_trials.size

    # Devices. Each `_send_...` method returns whether it found a task.

    def _feed_devices(self) -> None:
        for worker in list(self._workers.idle.values()):
            if worker.state is not None and not worker.state.finished:
                self._send_most_urgent(worker, worker.state)

    def _send_most_urgent(self, worker: Worker, state: TargetState) -> bool:
        if self._send_discovery(worker, state) or self._send_calibration(worker, state):
            return True
        compiles = state.compiles
        short_of_time = state.finals.urgent
        # An attempt at a new config is what finds the next compile, so it comes first while cores would sit idle.
        compilers_need_work = compiles.in_use and compiles.queued < len(state.compilers) * compiles.group_size
        if compilers_need_work and not short_of_time and self._send_trials(worker, state, state.new_trials):
            return True
        if self._send_confirmation(worker, state) or self._send_final(worker, state, StudyMode.SEARCH):
            return True
        # With too little time for everything, a case with no answer comes before a recheck of one that has.
        if not short_of_time and self._send_final(worker, state, StudyMode.RECHECK):
            return True
        if self._send_trials(worker, state, state.retries):
            return True
        if compiles.queued < _MOST_QUEUED_COMPILES and self._send_trials(worker, state, state.new_trials):
            return True
        return self._send_final(worker, state, StudyMode.RECHECK)

    def _send_discovery(self, worker: Worker, state: TargetState) -> bool:
        if not state.discovery.queue:
            return False
        task = state.discovery.take()
        if isinstance(task, p.Discover) and state.compilers and state.discovery.is_first_of_its_workload(task.case):
            task = dataclasses.replace(task, prefetch=self._prefetch)
        self._send(worker, state, task)
        return True

    def _send_trials(self, worker: Worker, state: TargetState, queue: TrialQueue) -> bool:
        if not queue.size:
            return False
        # With no other device to give a second opinion, a trial runs again on the one that failed it.
        unless_failed_on = worker.name if len(state.devices) > 1 else None
        usual_size = _usual_batch_size(state)
        # Under a budget the queue's order is one of urgency, which matters more than an import.
        would_evict = len(worker.recent_modules) == MODULES_KEPT and not state.budgeted
        preferred = worker.recent_modules if would_evict else ()
        trials = queue.take(lambda study: _batch_size(state, study, usual_size), unless_failed_on, preferred)
        if not trials:
            return False
        first = trials[0]
        by_config = {trial.config: trial for trial in trials}
        builds = (build for trial in trials for build in trial.builds)
        task = p.Measure(
            pinned_case=first.case_search.pinned_case,
            kernel_key=first.study.plan.kernel_key,
            configs=tuple(by_config),
            best_us=first.case_search.best_us,
            known_good=tuple(first.case_search.known_good) if first.mode is p.TrialMode.FULL else (),
            compile_here=first.compile_here or not state.compilers,
            artifacts=state.compiles.ship_to(worker.hello.cache, builds),
            mode=first.mode,
        )
        self._send(worker, state, task, study=first.study, trials=by_config, first_attempt=queue is state.new_trials)
        return True

    def _send_final(self, worker: Worker, state: TargetState, mode: StudyMode) -> bool:
        while (study := state.finals.take(mode)) is not None:
            if vettings := study.plan_vettings():  # The last of them to end queues the final again.
                state.retries.add(vettings)
                return self._send_trials(worker, state, state.retries)
            task = study.final_task()
            if task is not None:
                self._send(worker, state, _with_artifacts(task, study, state, worker), study=study)
                return True
            state.end_final(study)
        # A study that has just ended with no finalist may have been the last that its case was waiting for.
        return self._send_confirmation(worker, state)

    def _send_calibration(self, worker: Worker, state: TargetState) -> bool:
        study = state.finals.take_calibration_request()
        if study is None or study.phase is not Phase.SEARCH:
            return False
        task = study.final_task()
        if task is None:
            return False
        state.finals.start_calibration()
        self._send(worker, state, _with_artifacts(task, study, state, worker), study=study, calibration=True)
        return True

    def _send_confirmation(self, worker: Worker, state: TargetState) -> bool:
        case = state.confirmations.take()
        if case is None:
            return False
        studies = state.studies.by_case[case]
        pinned_case = next(each.pinned_case for each in studies[0].searches if each.case == case)
        plans = (study.plan for study in studies)
        defaults = {
            plan.kernel_key: plan.default
            for plan in plans
            if plan.default is not None and not plan.is_banned(plan.default)
        }
        alarm_us = state.operation_times.retime_us(case, studies)
        self._send(worker, state, p.Confirm(pinned_case, state.winners_of(case), defaults, alarm_us=alarm_us))
        return True


def _usual_batch_size(state: TargetState) -> int:
    """Enough trials to be worth a round trip, and no more than one device's share of those that are queued."""
    if state.costs.trials_s:
        size = int(_BATCH_S * state.costs.trials / state.costs.trials_s)
    elif state.compiles.in_use:
        size = _FIRST_BATCH_WITH_COMPILES
    else:
        size = _SMALL_BATCH
    share = math.ceil((state.new_trials.size + state.retries.size) / len(state.devices))
    return max(1, min(size, share, _LARGEST_BATCH))


def _batch_size(state: TargetState, study: Study, usual_size: int) -> int:
    """A few at a time for a kernel whose trials are slow, or under a budget may yet prove so."""
    effort = study.effort
    may_be_slow = effort.spent_s > _SLOW_TRIAL_S * effort.measured if effort.measured else state.budgeted
    return min(usual_size, _SMALL_BATCH) if may_be_slow else usual_size


def _with_artifacts(task: p.Final, study: Study, state: TargetState, worker: Worker) -> p.Final:
    return dataclasses.replace(task, artifacts=state.compiles.ship_to(worker.hello.cache, study.builds_for(task)))
