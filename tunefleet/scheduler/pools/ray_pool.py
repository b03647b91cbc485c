"""Workers in Ray actors, on as much of a cluster as the job can use and is due.

It looks at the cluster once a second, so it runs in a broker, where nothing else that a job does can hold it up.
"""

from __future__ import annotations

import collections
import concurrent.futures
import contextlib
import dataclasses
import functools
import math
import queue
import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

import ray

from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.base import Needs, Pool
from tunefleet.scheduler.pools.cluster.actors import Actor, Launcher, Worker
from tunefleet.scheduler.pools.cluster.cores import Cores
from tunefleet.scheduler.pools.cluster.devices import Devices
from tunefleet.scheduler.pools.cluster.growth import Growth
from tunefleet.scheduler.pools.cluster.inventory import MAX_FAILURES, OWN_CPU, Kind, Unseen
from tunefleet.scheduler.pools.cluster.lookout import lookout_for
from tunefleet.scheduler.pools.cluster.prospects import Prospects
from tunefleet.scheduler.pools.cluster.sharing import Shares
from tunefleet.scheduler.pools.cluster.view import CORES, Claim, Node, Posting, View
from tunefleet.scheduler.pools.ray_connection import connected
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p

_LOOK_S = 1.0  # between looks at the cluster
_SILENCE_S = 15.0  # An actor that is silent for this long is lost. Ray itself takes a minute to notice a frozen node.
_SLOW_START_S = 10.0  # how long to wait for an actor to start, once some other device is in use
_YIELD_S = 15.0  # how long a task may keep another workload, or a more urgent job, waiting
_MAX_REASON_LENGTH = 300
_SURVEY_RANK = 2  # of a pool that has not been told of any needs. It takes only what is free.
_ALWAYS_FREE = 1e6


class RayPool(Pool):
    """Holds the connection to a cluster, and the job's devices and cores. All changes happen within ``poll``."""

    elastic = True

    def __init__(self, setup: p.Setup, options: Options) -> None:
        super().__init__(options)
        assert options.ray is not None
        self.looks = 0  # that the head has answered
        self._stack = contextlib.ExitStack()
        environment = self._stack.enter_context(connected(options.ray, options.verbose))
        self._name = uuid.uuid4().hex
        self._inbox: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._events: list[e.Event] = []
        launcher = Launcher(setup, environment, on_answer=functools.partial(self.call_soon, self._receive))
        self._devices = Devices(launcher, self._accepts, options.max_devices)
        # Workloads whose own files don't use torch are taken to have nothing to compile.
        may_compile = "torch" in setup.sources.preload or not setup.sources.files
        self._cores = Cores(launcher, options.compile_workers if may_compile else 0)
        self._growth = Growth()
        self._prospects = Prospects(options, self._devices, self._wants_accelerators, self._wants_cpu)
        self._workers: dict[str, Worker] = {}
        self._leaving: list[Worker] = []
        self._name_uses: collections.Counter[str] = collections.Counter()
        self._needs: Needs | None = None
        self._claims: dict[Kind, Claim] = {}
        self._lookout = lookout_for(self._name)
        self._looker = concurrent.futures.ThreadPoolExecutor(1)  # A look takes some calls, which no task waits for.
        self._next_look_at = 0.0

    def call_soon(self, function: Callable[..., None], *arguments: Any) -> None:
        """Has ``poll`` make a call. Safe from any thread."""
        self._inbox.put(functools.partial(function, *arguments))

    # What the driver asks

    @property
    def settled(self) -> bool:
        patience_s = self._options.missing_wait_s
        if any(self._used.values()):
            patience_s = min(patience_s, _SLOW_START_S)
        now = time.monotonic()
        has_given_up = (actor.heard_at is None and now - actor.asked_at > patience_s for actor in self._awaited())
        return self.looks > 0 and not self._prospects.is_deciding and all(has_given_up)

    def _awaited(self) -> list[Actor]:
        """The actors whose workers have yet to say hello, and may tell of something new."""
        holdings = (
            each.actor
            for kind, of_kind in self._devices.by_kind().items()
            for each in of_kind
            if not each.actor.workers and (isinstance(kind, Unseen) or self._needs is None)
        )
        sites = (site.actor for site in self._cores.sites.values() if site.coming)
        return [*holdings, *(actor for actor in sites if self._needs is None or self.looks < _SLOW_START_S / _LOOK_S)]

    def status(self) -> e.PoolStatus:
        status = super().status()
        slow = {actor.name: "it did not start in time" for actor in self._awaited() if actor.heard_at is None}
        busy = self._prospects.unseen_devices() if self._needs is None else {}
        return self._prospects.added_to(dataclasses.replace(status, unusable={**slow, **busy, **status.unusable}))

    def want(self, needs: Needs) -> None:
        now = time.monotonic()
        self._needs = needs
        self._cores.backlog.add(needs.compile_workers, now)
        for target, count in needs.devices.items():
            self._devices.wanted[target].add(count, now)

    def send(self, worker: str, number: int, task: p.Task) -> None:
        if record := self._workers.get(worker):  # Otherwise the driver is about to hear that it has gone.
            record.call("submit", number, task)
            self._set_busy(record, True)

    def cancel(self, worker: str, number: int) -> None:
        if record := self._workers.get(worker):
            record.call("cancel", number)

    def release(self, worker: str) -> None:
        record = self._workers.get(worker)
        if record is None:
            return
        actor = record.actor
        holding = self._devices.holdings.get(actor)
        if holding is None:
            self._cores.sites[actor.place.node].retired += 1
        elif worker in self.problems or holding.target is None or not self._accepts(holding.target):
            holding.is_of_no_use = True
            if worker in self.problems:
                self._devices.inventory.add(actor.place, actor.index, None)
        self._end(record)

    def poll(self, timeout_s: float) -> list[e.Event]:
        if time.monotonic() >= self._next_look_at:
            self._next_look_at = math.inf
            look = self._looker.submit(self._lookout.look, self._posting())
            look.add_done_callback(functools.partial(self.call_soon, self._on_view))
        with contextlib.suppress(queue.Empty):
            self._inbox.get(timeout=max(0.0, min(timeout_s, self._next_look_at - time.monotonic())))()
            while True:
                self._inbox.get_nowait()()
        self._end_dismissed_workers()
        events, self._events = self._events, []
        return events

    def close(self) -> None:
        with self._stack:
            for holding in list(self._devices.holdings.values()):
                self._devices.give_back(holding)
            for site in list(self._cores.sites.values()):
                self._cores.close_site(site.actor)
            self._growth.withdraw()
            self._looker.shutdown()
            self._lookout.leave()

    # Sharing

    def _posting(self) -> Posting:
        return Posting(
            rank=_SURVEY_RANK if self._needs is None else int(not self._needs.is_urgent),
            leases=[*self._devices.leases, *self._cores.leases, *self._growth.leases],
            claims=list(self._claims.values()),
            cores=self._cores.wanted(),
        )

    def _on_view(self, look: concurrent.futures.Future[View]) -> None:
        now = time.monotonic()
        self._next_look_at = now + _LOOK_S
        if isinstance(look.exception(), ray.exceptions.RayError | ConnectionError):
            return  # The head may be restarting. The driver decides how long to wait for it.
        view = look.result()
        self.looks += 1
        self._lose_silent_actors()
        nodes = _with_cpus_as_devices(view.nodes)
        self._devices.drop_unplaced(nodes)
        self._devices.inventory.survey(nodes, self._prospects.resources_to_use(view))
        to_queue_for = () if self._needs is None else self._prospects.worth_queueing_for()
        self._claims = self._devices.claims(nodes, to_queue_for)

        posting = self._posting()
        shares = Shares(nodes, view.requests, {**view.others, self._name: posting})
        due = dict(zip(self._claims, shares.devices(self._name), strict=True))
        is_outranked = shares.others_are_waiting or any(other.rank < posting.rank for other in view.others.values())
        leave_by = now + _YIELD_S if is_outranked else math.inf
        self._devices.adjust(due, nodes, leave_by)
        held = collections.Counter(each.place.node for each in self._devices.holdings.values())
        self._cores.adjust(nodes, functools.partial(shares.cores, self._name), held, leave_by)
        self._leaving = [worker for worker in self._workers.values() if worker.leave_by is not None]
        if self._needs is not None:
            self._growth.ask(self._prospects.wishes(view, self._claims, due), nodes)
            self.notes.update(self._prospects.notes(self._claims, due))
        # Until they hear of a new lease, other jobs take it for another workload's, and divide what is left.
        if (latest := self._posting()).leases != posting.leases:
            self._looker.submit(self._lookout.post, latest)

    def _end_dismissed_workers(self) -> None:
        """One that has just finished a task leaves before the driver can send it another."""
        now = time.monotonic()
        for worker in self._leaving:
            if worker.name in self._workers and worker.must_leave(now):
                self._end(worker)
                self._events.append(e.Lost(worker.name, "its resources were given back"))

    # Actors and their workers

    def _receive(self, actor: Actor, poll: concurrent.futures.Future[Any]) -> None:
        if not actor.is_alive:
            return
        if (error := poll.exception()) is not None:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            exception_lines = [line for line in lines if "Error:" in line]
            is_hopeless = actor.heard_at is None and bool(exception_lines)  # Its constructor raised.
            reason = (exception_lines or lines or [repr(error)])[-1]
            self._lose(actor, reason[:_MAX_REASON_LENGTH], is_hopeless=is_hopeless)
            return
        actor.heard_at = time.monotonic()
        actor.poll()
        actor.index, replies = poll.result()
        for name_in_host, number, reply in replies:
            if not actor.is_alive:  # An earlier reply has ended it.
                break
            if number == 0 and isinstance(reply, p.Hello | p.WorkerError) and name_in_host not in actor.workers:
                self._add_worker(actor, name_in_host, reply)
            if worker := actor.workers.get(name_in_host):
                if isinstance(reply, p.Done):
                    self._set_busy(worker, False)
                self._events += self._translate(worker.name, number, reply)

    def _add_worker(self, actor: Actor, name_in_host: str, greeting: p.Hello | p.WorkerError) -> None:
        name = actor.name
        if actor.place.resource == CORES:
            self._cores.sites[actor.place.node].coming.discard(name_in_host)
            name += f"-{name_in_host.removeprefix('compile')}"
        elif isinstance(greeting, p.Hello):
            self._devices.note_hello(actor, greeting.target)
            if not actor.is_alive:
                return
        self._name_uses[name] += 1
        if self._name_uses[name] > 1:  # A task for a worker that has gone must not reach its successor.
            name += f".{self._name_uses[name]}"
        self._workers[name] = actor.workers[name_in_host] = Worker(name, actor, name_in_host)

    def _set_busy(self, worker: Worker, is_busy: bool) -> None:
        worker.is_busy = is_busy
        if worker.actor.place.resource == CORES:
            self._cores.note_work(worker.actor)
        elif not is_busy:
            self._devices.holdings[worker.actor].note_task_done(time.monotonic())

    def _end(self, worker: Worker) -> None:
        actor = worker.actor
        del self._workers[worker.name], actor.workers[worker.name_in_host]
        self._forget(worker.name)
        holding = self._devices.holdings.get(actor)
        if holding is None:
            worker.call("retire")  # The actor stays, for its other workers.
            self._cores.note_work(actor)
        elif holding.is_of_no_use:
            actor.kill()
        else:
            self._devices.give_back(holding)

    def _lose_silent_actors(self) -> None:
        for actor in [*self._devices.holdings, *(site.actor for site in self._cores.sites.values())]:
            if actor.is_alive and actor.heard_at is not None and time.monotonic() - actor.heard_at > _SILENCE_S:
                self._lose(actor, f"it has not answered for {_SILENCE_S:g} s")

    def _lose(self, actor: Actor, reason: str, *, is_hopeless: bool = False) -> None:
        """Gives up on an actor. Another takes its place, unless too many have failed there."""
        self.problems[actor.name] = reason
        for worker in actor.workers.values():
            del self._workers[worker.name]
            self._forget(worker.name)
            self._events.append(e.Lost(worker.name, reason))
        failures = MAX_FAILURES if is_hopeless else 1
        if actor.place.resource == CORES:
            self._cores.failures[actor.place.node] += failures
            self._cores.close_site(actor)
        else:
            self._devices.inventory.add_failures(actor.place, failures)
            self._devices.give_back(self._devices.holdings[actor])


def _with_cpus_as_devices(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """Jobs share a node's processor through its lock file, trial by trial, as they do without Ray."""
    return {name: dataclasses.replace(node, free={**node.free, OWN_CPU: _ALWAYS_FREE}) for name, node in nodes.items()}
