"""One worker: runs each task in a killable child, and turns the child's death into a reply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tunefleet.workers import blame
from tunefleet.workers import protocol as p
from tunefleet.workers.blame import ChildState
from tunefleet.workers.supervision.children import Children, Hear, TaskEnded, error_for
from tunefleet.workers.supervision.finals import SupervisedFinal
from tunefleet.workers.supervision.forkserver import ForkServer
from tunefleet.workers.supervision.trials import SupervisedTrials

_FIRST_CONFIGS_TRIED = 4  # by a discovery whose child keeps dying


class Supervisor:
    """Holds a worker's children. Its own thread runs its tasks, and other threads may only cancel them."""

    def __init__(self, server: ForkServer, setup: p.Setup, *, device: int | None, emit: Hear) -> None:
        """``device`` is None for a worker that only compiles. ``emit`` takes the replies for the driver."""
        self._children = Children(server, setup, device)
        self._emit = emit
        self._replayed: str | None = None  # the kernel of the last task, if that was a replay for `warm`

    def expect_task(self, cancelled: bool) -> None:
        """Comes before each task, which may have been cancelled before it arrived."""
        self._children.cancelled = cancelled

    def cancel(self) -> None:
        """Ends the running task with no verdict. Safe from any thread."""
        self._children.cancel()

    def close(self) -> None:
        self._children.close()

    def start_early(self) -> None:
        self._children.start_early()

    def identify(self) -> p.Identified | p.WorkerError:
        heard: list[Any] = []
        try:
            death = self._children.attempt(p.Identify(), heard.append)
        except (OSError, TaskEnded) as error:
            return p.WorkerError(str(error), fatal=True)
        if death is not None:
            return p.WorkerError(death.cause, fatal=True)
        return heard[-1]

    def run(self, task: p.Task) -> None:
        handlers: dict[type, Callable[[Any], None]] = {
            p.Inspect: self._inspect,
            p.Discover: self._discover,
            p.Measure: self._measure,
            p.Final: SupervisedFinal(self._children, self._emit).run,
            p.Confirm: self._confirm,
            p.Compile: self._compile,
            p.Warm: self._warm,
        }
        try:
            handlers[type(task)](task)
        except TaskEnded:
            pass
        except OSError as error:
            self._emit(p.WorkerError(f"can't start a process: {error}"))
        self._emit(p.Done())

    def _inspect(self, task: p.Inspect) -> None:
        self._children.switch_to(task.case, sources=None)
        if death := self._children.attempt(task, self._emit):
            self._emit(error_for(death, task.case))

    def _discover(self, task: p.Discover) -> None:
        """Discovery has to run some config. If that kills the child, the next child starts from the next config."""
        self._children.switch_to(task.case, task.sources)
        for skip in range(_FIRST_CONFIGS_TRIED):
            death = self._children.attempt(replace(task, skip=skip), self._emit)
            if death is None:
                self._children.mark(ChildState.USED)
                return
            if blame.came_before_any_kernel(death):
                self._emit(error_for(death, task.case))
                return
        assert death is not None
        message = f"{task.case} fails with each of its first configs: {death.cause}"
        self._emit(p.WorkloadError(task.case, message, deadly=True))

    def _measure(self, task: p.Measure) -> None:
        self._children.switch_to(task.pinned_case.case, task.pinned_case.sources)
        SupervisedTrials(self._children, task, self._emit).run()

    def _confirm(self, task: p.Confirm) -> None:
        """A death counts only if a fresh child dies too."""
        children = self._children
        children.switch_to(task.pinned_case.case, task.pinned_case.sources)
        if children.state is ChildState.SPOILT:
            children.replace()
        death = children.attempt(task, self._emit)
        if death is not None and (death := children.attempt(task, self._emit)):
            self._emit(p.Confirmed(death.cause))
        children.mark(ChildState.USED)

    def _warm(self, task: p.Warm) -> None:
        """A replay imports the user's code, which must not find the compilers pretending.

        So it gets a new child, unless the last task was a replay of the same kernel.
        """
        kernel = task.what.kernel if isinstance(task.what, p.ReplayedCall) else None
        if kernel is not None and kernel != self._replayed:
            self._children.replace()
        self._replayed = kernel
        if death := self._children.attempt(task, self._emit):
            self._emit(p.Warmed(death.cause))

    def _compile(self, task: p.Compile) -> None:
        children = self._children
        pending = {build.id: build for build in task.builds}
        preload = [task.builds[0].backend]

        def hear(reply: Any) -> None:
            if isinstance(reply, p.Built):
                del pending[reply.build]
            self._emit(reply)

        was_fresh = children.state is ChildState.FRESH
        first_death = children.attempt(task, hear, preload=preload, timeouts=len(pending))
        children.mark(ChildState.USED)
        if first_death is None:
            return
        certain = blame.build_surely_caused(first_death, builds=len(task.builds), fresh_child=was_fresh)
        for build in list(pending.values()):
            death = first_death if certain else children.attempt(replace(task, builds=(build,)), hear, preload=preload)
            if death is None:
                continue
            if death.stage.name == "compile":
                self._emit(p.Built(build.id, blame.outcome_of(death)))
            else:
                self._emit(p.WorkerError(death.cause))
