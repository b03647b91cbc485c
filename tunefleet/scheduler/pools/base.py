"""What the driver needs of a pool of workers, and the choice of devices that both pools share."""

from __future__ import annotations

import abc
import collections
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from tunefleet.model import Target
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p


@dataclass(frozen=True)
class Needs:
    """What a job could keep busy just now."""

    devices: Mapping[Target, int]  # None are needed for a target that is finished, and at least one for any other.
    compile_workers: int
    is_urgent: bool  # Someone is waiting for the job, so it goes ahead of a nightly sweep.


class Pool(abc.ABC):
    """A job's workers, by name. The driver sends them numbered tasks, and polls for their replies as events.

    It holds which workers have answered, which are in use and which have failed. Only the driver's calls change that.
    """

    elastic = False  # Whether workers may still join after the start.

    def __init__(self, options: Options) -> None:
        self._options = options
        self.seen: dict[str, p.Hello] = {}  # every worker that has answered, used or not
        self.problems: dict[str, str] = {}  # why each worker that failed is not used
        self.notes: set[str] = set()  # the workers' messages for the user
        self._used: dict[Target, set[str]] = collections.defaultdict(set)  # the workers in use on each target
        self._wants_cpu = any(name.lower() == "cpu" for name in options.arch)
        self._wants_accelerators = not options.arch or any(name.lower() != "cpu" for name in options.arch)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    @abc.abstractmethod
    def settled(self) -> bool:
        """Whether every worker that is known of has answered, or is no longer worth waiting for."""

    @abc.abstractmethod
    def poll(self, timeout_s: float) -> list[e.Event]:
        """What has happened since the last call. Waits up to ``timeout_s`` if nothing has."""

    @abc.abstractmethod
    def send(self, worker: str, number: int, task: p.Task) -> None:
        """Starts a task, and does not wait for it. Its replies carry ``number``, which must not be 0."""

    @abc.abstractmethod
    def cancel(self, worker: str, number: int) -> None:
        """Kills the task of that number. The worker stays."""

    @abc.abstractmethod
    def release(self, worker: str) -> None:
        """Gives a worker's device back, for good."""

    @abc.abstractmethod
    def close(self) -> None:
        """Ends every worker."""

    def want(self, needs: Needs) -> None:  # noqa: B027
        """The driver says this several times a second. It matters only to a pool that shares its resources."""

    def status(self) -> e.PoolStatus:
        found = {hello.target for hello in self.seen.values() if hello.target is not None}
        return e.PoolStatus(self.settled, found, unusable=self.problems)

    def retire(self, worker: str, reason: str) -> None:
        """Takes a worker that has failed out of the job."""
        self.problems[worker] = reason
        self._forget(worker)
        self.release(worker)

    def _forget(self, worker: str) -> None:
        """Stops counting a worker toward ``max_devices``."""
        for workers in self._used.values():
            workers.discard(worker)

    def _translate(self, worker: str, number: int, reply: Any) -> list[e.Event]:
        """The events for one reply. ``number`` is its task's, or 0 if the worker has had none yet."""
        if isinstance(reply, p.WorkerError) and reply.fatal and not number:  # It could not start.
            self.retire(worker, reply.message)
            return [e.Lost(worker, reply.message)]
        if isinstance(reply, p.Note) and not isinstance(reply, p.Queued):
            self.notes.add(reply.message)
            return []
        if isinstance(reply, p.Hello):
            return self._admit(worker, reply)
        return [e.Replied(worker, number, reply)]

    def _accepts(self, target: Target) -> bool:
        return not self._options.arch or any(map(target.matches, self._options.arch))

    def _admit(self, worker: str, hello: p.Hello) -> list[e.Event]:
        """Lets a worker join, unless ``arch`` or ``max_devices`` rules its device out."""
        self.seen[worker] = hello
        target = hello.target
        if target is not None:
            if not self._accepts(target) or len(self._used[target]) == self._options.max_devices:
                self.release(worker)
                return []
            self._used[target].add(worker)
        return [e.Joined(worker, hello)]
