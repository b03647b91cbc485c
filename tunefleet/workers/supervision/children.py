"""A worker's children: one for each module that its workloads come from.

Importing a module can change the whole process: torch's default dtype, a library's flags, an override. So two modules
never share a child. Only one child runs at a time, and the others wait, since importing again can take many seconds.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import psutil

from tunefleet.model import Case
from tunefleet.workers import blame
from tunefleet.workers import protocol as p
from tunefleet.workers.blame import ChildState, Culprit, Death
from tunefleet.workers.host_info import memory_limit_bytes
from tunefleet.workers.sources import Sources
from tunefleet.workers.supervision.child_process import Child
from tunefleet.workers.supervision.forkserver import ForkServer

_MOST_CHILDREN = 16
_WAITING_SHARE = 0.3  # of the host's memory, and of the device's, that the waiting children may hold between them
_BUILT_INS = "tunefleet.kernels"  # These change nothing outside themselves, so they share a child.

Hear = Callable[[Any], None]


class TaskEnded(Exception):
    """The task was cancelled, or has already been answered with a ``WorkerError`` or a ``WorkloadError``."""


def module_of(case: Case) -> str:
    module = case.workload.partition(":")[0]
    return _BUILT_INS if module.startswith(f"{_BUILT_INS}.") else module


def error_for(death: Death, case: Case) -> p.WorkloadError | p.WorkerError:
    """The reply for a death that no config caused."""
    if blame.for_death(death) is not Culprit.WORKLOAD:
        return p.WorkerError(death.cause)
    hint = ". If it is only slow, raise --timeout" if death.late else ""
    message = f"{case}: {blame.WORKLOAD_STAGES[death.stage.name]} failed: {death.cause}{hint}"
    return p.WorkloadError(death.stage.case or case, message, deadly=True)


class Children:
    """Holds the current child and the waiting ones. Only the worker's own thread uses it, but any may ``cancel``."""

    def __init__(self, server: ForkServer, setup: p.Setup, device: int | None) -> None:
        self._server = server
        if device is None:  # A compile needs none of the user's files, and a recording's may be large.
            setup = dataclasses.replace(setup, sources=Sources())
        self._job_setup = setup
        self._device = device
        self._setup = setup  # of the current child
        self._module: str | None = None  # None until the first workload, which gets the child that opened the device
        self._current: Child | None = None
        self._waiting: collections.OrderedDict[str, Child] = collections.OrderedDict()  # the longest unused first
        self._most = _MOST_CHILDREN
        self.cancelled = False

    def cancel(self) -> None:
        self.cancelled = True
        child = self._current
        if child is not None:
            child.kill()

    def close(self) -> None:
        self.replace()
        self.close_waiting()

    def close_waiting(self) -> None:
        while self._waiting:
            _, child = self._waiting.popitem()
            child.close()

    def replace(self) -> None:
        """Ends the current child. The next attempt gets a fresh one."""
        if self._current is not None:
            self._current.close()

    def start_early(self) -> None:
        """Forks a child before its first task. A failure here shows again when that task comes."""
        with contextlib.suppress(OSError):
            if not self.cancelled:
                self._current = Child(self._server, self._setup, self._device)

    @property
    def current(self) -> Child | None:
        """None if the next attempt will start one."""
        return self._current if self._current is not None and self._current.alive else None

    @property
    def state(self) -> ChildState:
        return ChildState.FRESH if self.current is None else self.current.state

    def mark(self, state: ChildState) -> None:
        """A child's state only gets worse."""
        if self._current is not None:
            self._current.state = max(self._current.state, state)

    def switch_to(self, case: Case, sources: Sources | None) -> None:
        """Makes the child of this case's module the current one."""
        module = module_of(case)
        if module == self._module:
            return
        if self._module is not None or sources is not None:
            self._put_current_aside()
            self._current = self._waiting.pop(module, None)
            self._trim_waiting()
        self._module = module
        self._setup = self._job_setup if sources is None else dataclasses.replace(self._job_setup, sources=sources)

    def _put_current_aside(self) -> None:
        child = self.current
        if child is None or self._module is None:
            self.replace()
            return
        child.run(p.Wait(memory_share=_WAITING_SHARE / (len(self._waiting) + 1)), lambda reply: None)
        if child.alive:
            self._waiting[self._module] = child

    def _trim_waiting(self) -> None:
        while self._waiting and (len(self._waiting) >= self._most or self._waiting_hold_too_much()):
            _, child = self._waiting.popitem(last=False)
            child.close()

    def _waiting_hold_too_much(self) -> bool:
        try:
            held = sum(psutil.Process(child.pid).memory_info().rss for child in self._waiting.values())
        except psutil.Error:  # One has died.
            return True
        return bool(held > _WAITING_SHARE * memory_limit_bytes())

    def attempt(self, task: Any, hear: Hear, *, preload: Sequence[str] = (), timeouts: int = 1) -> Death | None:
        """Runs a task once, in a new child if there is no live one."""
        if not self.cancelled and self.current is None:
            self._start(preload)
        death = None
        if not self.cancelled and self._current is not None:
            death = self._current.run(task, hear, timeouts=timeouts, siblings=len(self._waiting))
        if self.cancelled:
            self.replace()
            raise TaskEnded
        return death

    def _start(self, preload: Sequence[str]) -> None:
        self._current = Child(self._server, self._setup, self._device, preload=preload)
        if self._waiting and not self._opens_device(self._current):
            # A device in exclusive mode takes one process at a time, and a full one has no room for another.
            self._most = 1
            self.close()
            self._current = Child(self._server, self._setup, self._device, preload=preload)

    @staticmethod
    def _opens_device(child: Child) -> bool:
        heard: list[Any] = []
        child.run(p.Identify(), heard.append)
        return any(isinstance(reply, p.Identified) for reply in heard)
