"""Asks the cluster's autoscaler for the devices that a job could use and can't get."""

from __future__ import annotations

import time
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tunefleet.scheduler.pools.cluster.leases import Lease
from tunefleet.scheduler.pools.cluster.view import MODEL, NODE_ID

_MOST_REQUESTS = 64  # for one wish. More follow as nodes arrive.
_MOST_AT_ONCE = 8  # Each takes a call to the head.
_SETTLE_S = 2.0  # Withdrawn leases stay in the autoscaler's count for a moment, where new ones would add to them.


class Wish(NamedTuple):
    """A kind of device to add."""

    resource: str
    model: str | None = None  # Ray's label for it, or None for any
    other_than: frozenset[str] = frozenset()  # labels


class Growth:
    """Holds leases that no present node may grant, which the autoscaler takes as demand.

    They are never used. When a node arrives they are withdrawn, and its devices are shared like any others.
    """

    def __init__(self) -> None:
        self._requests: dict[Wish, list[Lease]] = {}
        self._nodes: list[str] = []
        self._settled_at = 0.0

    @property
    def leases(self) -> list[str]:
        return [lease.id for leases in self._requests.values() for lease in leases]

    def ask(self, wishes: Mapping[Wish, int], nodes: Iterable[str]) -> None:
        present = sorted(nodes)
        if not set(present) <= set(self._nodes) and self.leases:
            self.withdraw()
            self._settled_at = time.monotonic() + _SETTLE_S
        self._nodes = present
        if time.monotonic() < self._settled_at:
            return
        for wish in {*wishes, *self._requests}:
            leases = self._requests.setdefault(wish, [])
            count = min(wishes.get(wish, 0), _MOST_REQUESTS, len(leases) + _MOST_AT_ONCE)
            while len(leases) > count:
                leases.pop().give_back()
            while len(leases) < count:
                leases.append(Lease(wish.resource, 1, self._selector(wish)))

    def _selector(self, wish: Wish) -> dict[str, str]:
        selector = {NODE_ID: f"!in({','.join(self._nodes)})"}
        if wish.model is not None:
            selector[MODEL] = wish.model
        elif wish.other_than:
            selector[MODEL] = f"!in({','.join(sorted(wish.other_than))})"
        return selector

    def withdraw(self) -> None:
        for leases in self._requests.values():
            while leases:
                leases.pop().give_back()
