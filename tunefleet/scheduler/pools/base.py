"""What the driver needs of a pool of workers, and the choice of devices that both pools share."""

from __future__ import annotations

import abc
import collections
from typing import Any, Self

from tunefleet.model import Target
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p


class Pool(abc.ABC):
    elastic = False  # workers may still join

    def __init__(self, options: Options) -> None:
        self._options = options
        self.seen: dict[str, p.Hello] = {}  # every worker that has answered, used or not
        self.problems: dict[str, str] = {}
        self.notes: set[str] = set()
        self._used: dict[Target, set[str]] = collections.defaultdict(set)
        self._wants_cpu = any(name.lower() == "cpu" for name in options.arch)
        self._wants_accelerators = not options.arch or any(name.lower() != "cpu" for name in options.arch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    @abc.abstractmethod
    def settled(self) -> bool:
        """Every device that is known of has answered."""

    @abc.abstractmethod
    def poll(self, timeout_s: float) -> list[e.Event]: ...

    @abc.abstractmethod
    def send(self, worker: str, number: int, task: p.Task) -> None: ...

    @abc.abstractmethod
    def cancel(self, worker: str, number: int) -> None:
        """Kills the task of that number. The worker stays."""

    @abc.abstractmethod
    def release(self, worker: str) -> None:
        """Gives a worker's device back, for good."""

    @abc.abstractmethod
    def close(self) -> None: ...

    def waiting(self) -> dict[str, str]:
        """The workers that have not started, and why that may be."""
        return {}

    def retire(self, worker: str, reason: str) -> None:
        self.problems[worker] = reason
        self._forget(worker)
        self.release(worker)

    def _forget(self, worker: str) -> None:
        for workers in self._used.values():
            workers.discard(worker)

    def _translate(self, worker: str, number: int, reply: Any) -> list[e.Event]:
        if isinstance(reply, p.WorkerError) and reply.fatal and not number:
            self.retire(worker, reply.message)
            return [e.Lost(worker, reply.message)]
        if isinstance(reply, p.Note):
            self.notes.add(reply.message)
            return []
        if not isinstance(reply, p.Hello):
            return [e.Replied(worker, number, reply)]
        self.seen[worker] = reply
        target, options = reply.target, self._options
        if target is not None:
            wanted = not options.arch or any(map(target.matches, options.arch))
            if not wanted or len(self._used[target]) == options.max_devices:
                self.release(worker)
                return []
            self._used[target].add(worker)
        return [e.Joined(worker, reply)]
