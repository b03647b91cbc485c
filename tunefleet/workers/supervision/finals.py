"""Supervises a final. Finalists share a child, so one's failure is looked into before it is held against it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tunefleet.model import Case, Config, Status
from tunefleet.workers import blame
from tunefleet.workers import protocol as p
from tunefleet.workers.blame import ChildState
from tunefleet.workers.select_winner import choose_for
from tunefleet.workers.supervision.children import Children, Hear, TaskEnded, error_for, module_of

_Result = p.Decided | p.FinalistFailed | p.LeftThreadRunning


def _without(task: p.Final, config: Config) -> p.Final:
    return replace(
        task,
        finalists=tuple(other for other in task.finalists if other != config),
        peers=tuple(other for other in task.peers if other != config),
        default=None if task.default == config else task.default,
    )


def _alone(task: p.Final, config: Config) -> p.Final:
    return replace(task, finalists=(config,), default=None, peers=(), with_baseline=False, allow_threads=True)


class SupervisedFinal:
    """Holds nothing but the worker's children. ``emit`` takes the replies for the driver."""

    def __init__(self, children: Children, emit: Hear) -> None:
        self._children = children
        self._emit = emit

    def run(self, task: p.Final) -> None:
        by_module: dict[str, list[p.PinnedCase]] = {}
        for pinned_case in task.pinned_cases:
            by_module.setdefault(module_of(pinned_case.case), []).append(pinned_case)
        if len(by_module) == 1:
            self._emit(self._decide(task))
        else:
            self._emit(self._decide_across(task, [tuple(cases) for cases in by_module.values()]))

    def _decide_across(self, task: p.Final, groups: list[tuple[p.PinnedCase, ...]]) -> p.Decided:
        """Cases from different modules can't share a child. Each group has a final, and all their rounds decide."""
        results = []
        for group in groups:
            results.append(self._decide(replace(task, pinned_cases=group)))
            if results[-1].winner is None:
                return p.Decided(None)
            for config in task.configs:
                if config not in results[-1].candidates:
                    task = _without(task, config)
        by_case: dict[Case, p.Round] = {}
        for group, result in zip(groups, results, strict=True):
            by_case.update(zip((each.case for each in group), result.rounds, strict=True))
        rounds = tuple(by_case[each.case] for each in task.pinned_cases)
        while task.configs:
            timings = [each.timings for each in rounds]
            winner = choose_for(task, task.configs, timings)
            # A group has fully checked only its own winner. With an endless margin, it checks this one.
            forced = replace(task, finalists=(winner,), incumbent=winner, margin=math.inf, peers=())
            unchecked = (group for group, result in zip(groups, results, strict=True) if result.winner != winner)
            if all(self._decide(replace(forced, pinned_cases=group)).winner == winner for group in unchecked):
                flags = tuple(dict.fromkeys(flag for result in results for flag in result.flags))
                device_s = sum(result.device_s for result in results)
                return replace(results[0], winner=winner, rounds=rounds, flags=flags, device_s=device_s)
            task = _without(task, winner)
        return p.Decided(None)

    def _decide(self, task: p.Final) -> p.Decided:
        """Holds the final again after each failure, without the config that caused it."""
        self._children.switch_to(task.pinned_cases[0].case, task.pinned_cases[0].sources)
        excused: set[Config] = set()
        with_threads: list[Config] = []  # These leave a thread running, which would skew the others' times.
        while task.finalists:
            child = self._children.current
            earlier = child.passed if child is not None and child.state is ChildState.USED else ()
            result = self._attempt(task)
            if isinstance(result, p.Decided):
                if result.winner is not None and result.may_lean_on_others and self._fails_alone(task, result.winner):
                    task = _without(task, result.winner)
                    continue
                flags = (f"{config} leaves a thread running, so it was left out" for config in with_threads)
                return replace(result, flags=(*result.flags, *flags))
            if isinstance(result, p.FinalistFailed):
                for config in self._culprits(task, result.reply, earlier=earlier, excused=excused):
                    task = _without(task, config)
                continue
            if result.config in task.finalists:
                with_threads.append(result.config)
            task = _without(task, result.config)
            if not task.finalists:  # They all do it, so it is part of the function.
                task = replace(task, finalists=tuple(with_threads), allow_threads=True)
                with_threads = []
        return p.Decided(None)

    def _culprits(
        self, task: p.Final, failure: p.Measured, *, earlier: Sequence[p.Measure], excused: set[Config]
    ) -> list[Config]:
        """The configs to drop after a failure. It reports those whose failures are to be stored.

        ``earlier`` are the trials that the child had run before the final. ``excused`` have had a second chance.
        """
        config = failure.config
        if self._fails_alone(task, config):
            return [config]
        beside_it = (other for other in dict.fromkeys([*task.configs, *task.peers]) if other != config)
        others = [other for other in beside_it if self._fails_alone(task, other)]
        if others:
            return others
        if earlier and self._fails_after(earlier, _alone(task, config)):
            return []
        assert failure.outcome is not None
        if failure.outcome.status is Status.WRONG:  # Nothing else explains it, so it has a race.
            self._emit(failure)
            return [config]
        if config in excused:
            return [config]  # It can't be timed with the others, but nothing shows that the fault is its own.
        excused.add(config)
        return []

    def _fails_alone(self, task: p.Final, config: Config) -> bool:
        self._children.replace()
        result = self._attempt(_alone(task, config))
        self._children.replace()
        if isinstance(result, p.FinalistFailed):
            self._emit(result.reply)
        return isinstance(result, p.FinalistFailed)

    def _fails_after(self, earlier: Sequence[p.Measure], task: p.Final) -> bool:
        for trial in earlier:
            self._children.attempt(replace(trial, compile_here=True), lambda reply: None)
        result = self._attempt(task)
        self._children.replace()
        return isinstance(result, p.FinalistFailed)

    def _attempt(self, task: p.Final) -> _Result:
        children = self._children
        if children.state is ChildState.SPOILT:
            children.replace()
        results: list[_Result] = []

        def hear(reply: Any) -> None:
            if isinstance(reply, _Result):
                results.append(reply)
            else:
                self._emit(reply)

        death = children.attempt(task, hear)
        children.mark(ChildState.USED)
        if results:
            return results[0]
        if death is None:  # The child has reported an error of the workload's or the worker's.
            raise TaskEnded
        if death.stage.name == "baseline" and task.with_baseline:
            return self._attempt(replace(task, with_baseline=False))
        case = death.stage.case or task.pinned_cases[0].case
        if death.stage.config is None:
            self._emit(error_for(death, case))
            raise TaskEnded
        return p.FinalistFailed(p.Measured(case, death.stage.config, blame.outcome_of(death)))
