"""The cores that a job compiles on.

Each node has an actor with a worker for every core that the job could have. Those cost nothing while they are idle, so
a job leases cores only while it compiles.
"""

from __future__ import annotations

import collections
import itertools
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tunefleet.scheduler.pools.cluster.actors import Actor, Launcher
from tunefleet.scheduler.pools.cluster.inventory import MAX_FAILURES
from tunefleet.scheduler.pools.cluster.leases import Lease
from tunefleet.scheduler.pools.cluster.recent import Recent
from tunefleet.scheduler.pools.cluster.view import CORES, Node, Place

_IDLE_S = 20.0  # An actor that has no work for this long ends, or the autoscaler could not let its node go.


@dataclass(eq=False)
class _Site:
    """One node's compile actor."""

    actor: Actor
    used_at: float
    coming: set[str] = field(default_factory=set)  # workers that have been asked for and have not said hello
    busy: Recent = field(default_factory=Recent)
    last_share: int = 0  # at the look before
    leases: list[Lease] = field(default_factory=list)
    free: int = 0  # cores that could be leased at once
    retired: int = 0  # workers that have failed, and are not replaced

    @property
    def leased(self) -> int:
        return sum(lease.amount for lease in self.leases)


class Cores:
    """Holds the job's compile actors and their leases. The pool calls it."""

    def __init__(self, launcher: Launcher, most_on_a_node: int | None) -> None:
        self.sites: dict[str, _Site] = {}  # by node
        self.backlog = Recent()  # how many compile workers the job could keep busy
        self.failures: collections.Counter[str] = collections.Counter()  # of actors, by node
        self._launcher = launcher
        self._most = most_on_a_node
        self._numbers = itertools.count()
        self._has_started = False

    @property
    def leases(self) -> list[str]:
        return [lease.id for site in self.sites.values() for lease in site.leases]

    def wanted(self) -> dict[str, int]:
        """By node. With compiles waiting, a job wants more than it has, so that a share that was too small can grow."""
        now = time.monotonic()
        more = max(0, self.backlog.latest - self._workers())
        return {node: site.busy.peak(now) + more for node, site in self.sites.items()}

    def _workers(self) -> int:
        return sum(len(site.actor.workers) + len(site.coming) for site in self.sites.values())

    def note_work(self, actor: Actor) -> None:
        """To be called whenever one of its workers starts or ends a task. The task does not wait for the lease."""
        site = self.sites[actor.place.node]
        now = time.monotonic()
        busy = sum(worker.is_busy for worker in actor.workers.values())
        if busy or site.busy.latest:  # An idle worker that leaves is no reason to keep the actor.
            site.used_at = now
        site.busy.add(busy, now)
        # Compiles come in bursts, so the first takes a core for every worker. The next look corrects that.
        more = min(len(actor.workers) - site.leased, site.free)
        if site.busy.latest > site.leased and more > 0:
            site.leases.append(Lease.at(actor.place, more))
            site.free -= more

    def adjust(
        self, nodes: Mapping[str, Node], share: Callable[[str], int], devices: Mapping[str, int], leave_by: float
    ) -> None:
        """``devices`` is how many the job holds on each node. A compile may run on until ``leave_by``."""
        now = time.monotonic()
        for name in self.sites.keys() - nodes.keys():  # The node has gone, or is being drained.
            self._vacate(self.sites[name], leave_by)
        for node in nodes.values():
            # One core is left to drive each device.
            most = min(share(node.id), max(1, int(node.total.get(CORES, 0)) - devices.get(node.id, 0)))
            most = most if self._most is None else min(most, self._most)
            site = self.sites.get(node.id)
            is_needed = node.id in devices or (bool(devices) and not self._workers())
            if site is None:
                if self.failures[node.id] >= MAX_FAILURES or not most:
                    continue
                if self._has_started and not is_needed and self.backlog.steady(now) <= self._workers():
                    continue
                site = self.sites[node.id] = _Site(self._launcher.start(node, CORES), used_at=now)
                site.last_share = most
            is_last = bool(devices) and len(self.sites) == 1
            if not is_needed and not is_last and not site.busy.latest and now - site.used_at > _IDLE_S:
                most = 0
            # Workers come or go only when two looks agree, since a look may catch a lease half granted.
            fewer, more = sorted([most, site.last_share])
            site.last_share = most
            self._staff(site, least=fewer - site.retired, most=max(0, more - site.retired), leave_by=leave_by)
            self._lease(site, node, min(most, site.busy.peak(now)))
            if not most and not site.actor.workers and now - site.used_at > _IDLE_S:
                self.close_site(site.actor)
        self._has_started = True

    def _vacate(self, site: _Site, leave_by: float) -> None:
        self._staff(site, least=0, most=0, leave_by=leave_by)
        if not site.actor.workers:
            self.close_site(site.actor)

    def _staff(self, site: _Site, *, least: int, most: int, leave_by: float) -> None:
        workers = sorted(site.actor.workers.values(), key=lambda worker: not worker.is_busy)
        for worker in workers[:most]:
            worker.leave_by = None
        for worker in workers[most:]:
            worker.dismiss(leave_by)
        names = [f"compile{next(self._numbers)}" for _ in range(least - len(workers) - len(site.coming))]
        if names:
            site.coming.update(names)
            site.actor.handle.call.remote("add_compilers", names)

    def _lease(self, site: _Site, node: Node, wanted: int) -> None:
        """No more is asked for than Ray can grant at once, because a waiting request would start a node."""
        within_reach = int(node.free.get(CORES, 0)) + sum(
            each.amount for each in site.leases if each.is_granted_on(node)
        )
        count = min(max(wanted, site.busy.latest), within_reach)
        while site.leased > count:
            site.leases.pop().give_back()
        if count > site.leased:
            site.leases.append(Lease.at(Place(node.id, CORES), count - site.leased))
        site.free = within_reach - count

    def close_site(self, actor: Actor) -> None:
        actor.kill()
        for lease in self.sites.pop(actor.place.node).leases:
            lease.give_back()
