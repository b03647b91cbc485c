"""What a job may yet get from its cluster: devices that are busy, and nodes that the autoscaler can add."""

from __future__ import annotations

import collections
import dataclasses
import re
import time
from collections.abc import Iterator, Mapping

from tunefleet.model import Target
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.cluster.devices import Devices
from tunefleet.scheduler.pools.cluster.growth import Wish
from tunefleet.scheduler.pools.cluster.inventory import OWN_CPU, Kind, Unseen
from tunefleet.scheduler.pools.cluster.view import ACCELERATORS, MODEL, Claim, Place, View
from tunefleet.scheduler.state import events as e

_AUTOSCALER_REACTS_S = 20.0  # One that has started no node by then has no accelerators to add.
_MOST_WRONG_NODES = 3  # A job stops asking for nodes once so many have come that it has no use for.

Due = Mapping[Kind, collections.Counter[Place]]


class Prospects:
    """Holds what a job has asked of the autoscaler and what came of it. The pool calls it after each look."""

    def __init__(self, options: Options, devices: Devices, wants_accelerators: bool, wants_cpu: bool) -> None:
        self._archs = [name for name in options.arch if name.lower() != "cpu"]
        self._devices = devices
        self._inventory = devices.inventory
        self._wants_accelerators = wants_accelerators
        self._uses_cpus: bool | None = wants_cpu if options.arch else None  # None until it is decided
        self._hope_ends_at = time.monotonic() + min(_AUTOSCALER_REACTS_S, options.missing_wait_s)
        self._wish_for: dict[Target, Wish] = {}  # what to ask for, to get another device of each target
        self._is_asking = False
        self._is_growing = False
        self._nodes: set[str] = set()
        self._arrivals: set[str] = set()  # nodes that came while the job was asking, and have not been seen
        self._wrong_nodes = 0

    @property
    def is_deciding(self) -> bool:
        """Whether it is still open if the job will tune on CPUs."""
        return self._uses_cpus is None and not self._is_growing

    def resources_to_use(self, view: View) -> tuple[str, ...]:
        """Without ``arch``, a job tunes on CPUs only if the cluster has no accelerator and will get none."""
        if self._uses_cpus is None:
            if view.is_growing:
                self._hope_ends_at = time.monotonic() + _AUTOSCALER_REACTS_S
            if any(node.total.get(resource) for node in view.nodes.values() for resource in ACCELERATORS):
                self._uses_cpus = False
            elif not view.may_grow or time.monotonic() > self._hope_ends_at:
                self._uses_cpus = True
        return (*(ACCELERATORS if self._wants_accelerators else ()), *([OWN_CPU] if self._uses_cpus else ()))

    # The autoscaler

    def wishes(self, view: View, claims: Mapping[Kind, Claim], due: Due) -> Mapping[Wish, int]:
        """How many devices of each kind to ask for."""
        self._learn_labels(view)
        on_their_way = sum(due[kind].total() for kind in claims if isinstance(kind, Unseen))
        short = {
            target: claims[target].count - due[target].total() - on_their_way
            for target in self._wish_for
            if target in claims
        }
        wishes: collections.Counter[Wish] = collections.Counter()
        for target, count in short.items():
            wishes[self._wish_for[target]] += max(count, 0)
        if self._lacks_a_model() and not on_their_way:
            ruled_out = frozenset(wish.model for wish in self._wish_for.values() if wish.model)
            wishes.update(Wish(resource, other_than=ruled_out) for resource in ACCELERATORS)
        self._judge_arrivals(view)
        wishes = +wishes if self._wrong_nodes < _MOST_WRONG_NODES else collections.Counter()
        self._is_asking = bool(wishes)
        self._is_growing = self._is_asking and view.is_growing
        return wishes

    def _learn_labels(self, view: View) -> None:
        for place, targets in self._inventory.seen().items():
            if place.resource in ACCELERATORS and place.node in view.nodes:
                for target in targets:
                    self._wish_for[target] = Wish(place.resource, view.nodes[place.node].labels.get(MODEL))

    def _judge_arrivals(self, view: View) -> None:
        if self._is_asking:
            self._arrivals |= view.nodes.keys() - self._nodes
        self._nodes = set(view.nodes)
        useful = {place.node for limits in self._inventory.limits.values() for place in limits}
        for node in self._arrivals - useful:
            self._arrivals.remove(node)
            if node in view.nodes and any(view.nodes[node].total.get(resource) for resource in ACCELERATORS):
                self._wrong_nodes += 1

    def _missing_archs(self) -> list[str]:
        return [name for name in self._archs if not any(target.matches(name) for target in self._devices.joined)]

    def _lacks_a_model(self) -> bool:
        if self._archs:
            return bool(self._missing_archs())
        return self._wants_accelerators and not self._uses_cpus and not self._devices.joined

    # Busy devices

    def _unseen(self) -> list[Unseen]:
        """Those on which the job has not been able to start a worker."""
        held = self._devices.by_kind()
        return [kind for kind in self._inventory.limits if isinstance(kind, Unseen) and not held[kind]]

    def worth_queueing_for(self) -> list[Unseen]:
        """No other job is made to yield a device whose label shows that this one would not use it."""
        unseen = [kind for kind in self._inventory.limits if isinstance(kind, Unseen)]
        fits_no_label = any(not any(_may_be(kind, name) for kind in unseen) for name in self._missing_archs())
        if fits_no_label or not self._archs:
            return unseen
        return [kind for kind in unseen if any(_may_be(kind, name) for name in self._archs)]

    def added_to(self, status: e.PoolStatus) -> e.PoolStatus:
        missing = self._missing_archs()
        busy: list[str] = []
        passed_over: list[str] = []
        for unseen in self._unseen():
            if any(_may_be(unseen, name) for name in missing):
                busy.append(str(unseen))
            elif not self._archs:
                # A node with no label is likely to have a model that the job has already, if it has any.
                is_new = unseen.is_labelled or not self._devices.joined
                (busy if is_new else passed_over).append(str(unseen))
        present = [kind for kind in self._inventory.limits if isinstance(kind, Target)]
        return dataclasses.replace(
            status, present=present, busy=busy, passed_over=passed_over, growing=self._is_growing
        )

    def unseen_devices(self) -> dict[str, str]:
        """For a list of the cluster's devices: each place that has some which are in use."""
        starting = collections.Counter(each.place for each in self._devices.holdings.values() if each.is_starting)
        unseen = self._inventory.unseen() - starting
        return {self._inventory.names[place]: f"{count} busy with other work" for place, count in unseen.items()}

    def notes(self, claims: Mapping[Kind, Claim], due: Due) -> Iterator[str]:
        for kind, claim in claims.items():
            if claim.count and claim.limits and not claim.held and not due[kind].total():
                yield f"queued for {kind.device if isinstance(kind, Target) else kind}, which other work is using"
        if self._is_growing:
            yield "the cluster is starting nodes"


def _may_be(unseen: Unseen, arch: str) -> bool:
    """Whether a device may be what an ``arch`` value names. A label tells of the model, and not of the architecture."""
    if not unseen.is_labelled or re.match(r"sm_?\d|gfx", arch.lower()):
        return True
    label, wanted = (re.sub(r"[\W_]", "", text.lower()) for text in (unseen.name, arch))
    return label in wanted or wanted in label
