"""The job's end of its actors, and of the workers in them."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from tunefleet.model import VERSION
from tunefleet.scheduler.pools.cluster.host_actor import HostActor
from tunefleet.scheduler.pools.cluster.leases import Lease
from tunefleet.scheduler.pools.cluster.view import NODE_ID, Node, Place
from tunefleet.workers import protocol as p

_ACTOR_THREADS = 4  # An actor must take calls while a poll is waiting.


@dataclass(eq=False)
class Worker:
    """A worker that has said hello, or has failed to start. The pool keeps ``is_busy``, and ends it when it is due."""

    name: str
    actor: Actor
    name_in_host: str
    is_busy: bool = False
    leave_by: float | None = None  # If set, it leaves when its task ends, or else at this time.

    def call(self, method: str, *arguments: Any) -> None:
        """Calls a method of its ``Host``, and does not wait. A lost actor shows in its next poll."""
        self.actor.handle.call.remote(method, self.name_in_host, *arguments)

    def must_leave(self, now: float) -> bool:
        return self.leave_by is not None and (not self.is_busy or now > self.leave_by)

    def dismiss(self, by: float) -> None:
        self.leave_by = by if self.leave_by is None else min(by, self.leave_by)


class Actor:
    """The record of one ``HostActor``. It always has a poll in flight, and the pool updates it at each answer."""

    def __init__(self, node: Node, resource: str, handle: Any, on_answer: Callable[[Actor, Any], None]) -> None:
        self.node_name = node.name
        self.place = Place(node.id, resource)
        self.handle = handle
        self.asked_at = time.monotonic()
        self.heard_at: float | None = None
        self.index = ""  # of its device, on the node
        self.workers: dict[str, Worker] = {}  # by their names in its host
        self.is_alive = True
        self._on_answer = on_answer
        self.poll()

    @property
    def name(self) -> str:
        kind = "compile" if self.place.resource == "CPU" else self.place.resource.lower()
        return f"{self.node_name}/{kind}{self.index}"

    def poll(self) -> None:
        self.handle.poll.remote().future().add_done_callback(lambda future: self._on_answer(self, future))

    def kill(self) -> None:
        if self.is_alive:
            self.is_alive = False
            with contextlib.suppress(Exception):
                ray.kill(self.handle)


class Launcher:
    """Holds what every actor of a job starts with."""

    def __init__(self, setup: p.Setup, environment: dict[str, str], on_answer: Callable[[Actor, Any], None]) -> None:
        """``on_answer`` gets each poll's future, on a thread of Ray's."""
        self._actor_class = ray.remote(num_cpus=0, max_concurrency=_ACTOR_THREADS)(HostActor)
        self._setup = ray.put(setup)
        self._environment = environment
        self._on_answer = on_answer

    def start(self, node: Node, resource: str, lease: Lease | None = None) -> Actor:
        """Without a lease, the actor holds none of Ray's resources."""
        options: dict[str, Any] = {"label_selector": {NODE_ID: node.id}}
        if lease is not None:
            options = {"num_gpus": 1} if resource == "GPU" else {"resources": {resource: 1}}
            options["scheduling_strategy"] = PlacementGroupSchedulingStrategy(lease.group)
        handle = self._actor_class.options(**options).remote(VERSION, self._setup, resource, self._environment)
        return Actor(node, resource, handle, self._on_answer)
