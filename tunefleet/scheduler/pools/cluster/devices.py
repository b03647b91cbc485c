"""The devices that a job holds: it claims as many as its work can use, and takes or returns them as its share says."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from tunefleet.model import Target
from tunefleet.scheduler.pools.cluster.actors import Actor, Launcher
from tunefleet.scheduler.pools.cluster.inventory import OWN_CPU, Inventory, Kind, Unseen
from tunefleet.scheduler.pools.cluster.leases import Lease
from tunefleet.scheduler.pools.cluster.recent import KEPT_S, Recent
from tunefleet.scheduler.pools.cluster.view import Claim, Node, Place

# A turn on a device that another job waits for lasts this long, or this many times as long as setting it up took.
_LEAST_TURN_S = 15.0
_TURN_OVER_SET_UP = 4
_GRANT_S = 3.0  # A lease that Ray has not granted by then has lost a race for the device.
_AVOID_S = 20.0  # how long to stay away from a place whose only free devices are of no use


@dataclass(eq=False)
class Holding:
    """One device, from when it is asked for until its lease is given back."""

    actor: Actor
    lease: Lease | None  # None for a node's CPU
    target: Target | None = None  # once it has said hello
    hello_at: float = math.inf
    turn_ends_at: float = math.inf  # set when its first task is done
    is_of_no_use: bool = False  # Its actor is gone, and the lease only keeps Ray from offering the same device again.

    @property
    def place(self) -> Place:
        return self.actor.place

    @property
    def is_busy(self) -> bool:
        return any(worker.is_busy for worker in self.actor.workers.values())

    @property
    def is_starting(self) -> bool:
        return self.actor.is_alive and not self.actor.workers

    def note_task_done(self, now: float) -> None:
        if self.turn_ends_at == math.inf:
            asked_at = self.actor.asked_at
            self.turn_ends_at = asked_at + max(_LEAST_TURN_S, _TURN_OVER_SET_UP * (now - asked_at))


class Devices:
    """Holds the job's devices, and how many of each target it has lately been able to use. The pool calls it."""

    def __init__(self, launcher: Launcher, accepts: Callable[[Target], bool], max_devices: int | None) -> None:
        self.inventory = Inventory(accepts)
        self.holdings: dict[Actor, Holding] = {}
        self.wanted: dict[Target, Recent] = collections.defaultdict(Recent)
        self.joined: set[Target] = set()  # those of which the job has had a device
        self._launcher = launcher
        self._accepts = accepts
        self._most = max_devices or math.inf
        self._waiting_since: dict[Kind, float] = {}
        self._avoided_until: dict[Place, float] = {}
        self._last_shares: Mapping[Kind, Mapping[Place, int]] = {}  # at the look before

    @property
    def leases(self) -> list[str]:
        return [each.lease.id for each in self.holdings.values() if each.lease is not None]

    def note_hello(self, actor: Actor, target: Target | None) -> None:
        """Ends the actor if Ray has handed it a device that has failed in this job."""
        holding = self.holdings[actor]
        if self.inventory.has_failed(actor.place, actor.index):
            holding.is_of_no_use = True
            actor.kill()
            return
        holding.target, holding.hello_at = target, time.monotonic()
        self.inventory.add(actor.place, actor.index, target)
        if target is not None and self._accepts(target):
            self.joined.add(target)

    def by_kind(self) -> dict[Kind | None, list[Holding]]:
        """Those that work, or may yet."""
        found: dict[Kind | None, list[Holding]] = collections.defaultdict(list)
        for each in self.holdings.values():
            if not each.is_of_no_use:
                found[each.target or self.inventory.guesses.get(each.place)].append(each)
        return found

    def claims(self, nodes: Mapping[str, Node], to_queue_for: Collection[Unseen]) -> dict[Kind, Claim]:
        """One for each kind of device that the job wants, even if the cluster has none of it just now."""
        now = time.monotonic()
        holdings = self.by_kind()
        claims = {}
        for kind in dict.fromkeys([*self.inventory.limits, *self.wanted]):
            all_limits = self.inventory.limits.get(kind, collections.Counter())
            held = collections.Counter(each.place for each in holdings[kind])
            limits = {
                place: held[place] if now < self._avoided_until.get(place, 0) else limit
                for place, limit in all_limits.items()
            }
            if isinstance(kind, Unseen):
                # All that are free are taken at once, so that a job that has the cluster to itself starts in full.
                limits = {place: int(min(limit, self._most)) for place, limit in limits.items()}
                within_reach = (min(limit, held[place] + _free(nodes, place)) for place, limit in limits.items())
                count = max(sum(within_reach), int(kind in to_queue_for))
            else:
                count = int(min(self._useful(kind, holdings[kind], now), self._most))
            if held:
                self._waiting_since.pop(kind, None)
            claims[kind] = Claim(
                count,
                limits,
                held,
                waiting_since=0.0 if held else self._waiting_since.setdefault(kind, time.time()),
                has_had_turn=any(each.turn_ends_at < now for each in holdings[kind]),
            )
        return claims

    def _useful(self, target: Target, holdings: list[Holding], now: float) -> int:
        new = sum(now - each.hello_at < KEPT_S for each in holdings)  # They have not had time to show their use.
        wanted = self.wanted.get(target)
        if wanted is None:
            return new
        if not wanted.latest:
            return 0
        return max(1, new, wanted.steady(now), min(len(holdings), wanted.peak(now)))

    def adjust(self, shares: Mapping[Kind, Mapping[Place, int]], nodes: Mapping[str, Node], leave_by: float) -> None:
        """Takes what is due and free, and dismisses the rest. A busy device may work on until ``leave_by``."""
        holdings = self.by_kind()
        taken: collections.Counter[Place] = collections.Counter(
            each.place
            for each in self.holdings.values()
            if each.lease and each.place.node in nodes and not each.lease.is_granted_on(nodes[each.place.node])
        )
        for kind in dict.fromkeys([*shares, *holdings]):
            share, last_share = (
                collections.Counter({} if kind is None else each.get(kind, {})) for each in (shares, self._last_shares)
            )
            # A device goes only when two looks agree, since a look may catch a lease as it changes hands.
            left = share | last_share
            for each in sorted(holdings[kind], key=lambda each: (not each.is_busy, each.hello_at)):
                left[each.place] -= 1
                self._keep_or_dismiss(each, keep=left[each.place] >= 0, leave_by=leave_by)
            for place, missing in (share - collections.Counter(each.place for each in holdings[kind])).items():
                for _ in range(min(missing, _free(nodes, place) - taken[place])):
                    self._take(nodes[place.node], place)
                    taken[place] += 1
        self._last_shares = shares
        trying = {each.place for each in self.holdings.values() if each.is_starting}
        for each in list(self.holdings.values()):
            if each.is_of_no_use and each.place not in trying:
                self._avoided_until[each.place] = time.monotonic() + _AVOID_S
                self.give_back(each)

    def _keep_or_dismiss(self, holding: Holding, *, keep: bool, leave_by: float) -> None:
        if not keep and not holding.actor.workers:
            self.give_back(holding)
        for worker in holding.actor.workers.values():
            if keep:
                worker.leave_by = None
            else:
                worker.dismiss(leave_by)

    def _take(self, node: Node, place: Place) -> None:
        lease = None if place.resource == OWN_CPU else Lease.at(place)
        actor = self._launcher.start(node, place.resource, lease)
        self.holdings[actor] = Holding(actor, lease)

    def drop_unplaced(self, nodes: Mapping[str, Node]) -> None:
        """Withdraws each request that another job has beaten, or whose node has gone."""
        now = time.monotonic()
        for each in list(self.holdings.values()):
            if each.actor.heard_at is None and now - each.actor.asked_at > _GRANT_S:
                node = nodes.get(each.place.node)
                if node is None or (each.lease is not None and not each.lease.is_granted_on(node)):
                    self.give_back(each)

    def give_back(self, holding: Holding) -> None:
        del self.holdings[holding.actor]
        holding.actor.kill()
        if holding.lease is not None:
            holding.lease.give_back()


def _free(nodes: Mapping[str, Node], place: Place) -> int:
    return int(nodes[place.node].free.get(place.resource, 0))
