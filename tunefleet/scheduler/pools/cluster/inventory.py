"""Which devices a cluster has, as far as a job has seen. Only a worker that holds a device can tell what it is."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tunefleet.model import Target
from tunefleet.scheduler.pools.cluster.view import MODEL, Node, Place

OWN_CPU = "cpu"  # Stands for a node's processor as a device. It is no resource of Ray's, and is always free.
MAX_FAILURES = 3  # of actors at one place, for each of its devices


class Unseen(NamedTuple):
    """Devices of which the job has seen none: all that have one label, or those of one node that has no label."""

    resource: str
    name: str
    is_labelled: bool

    def __str__(self) -> str:
        return f"the {self.name} {self.resource}" if self.is_labelled else f"the {self.resource} of {self.name}"


Kind = Target | Unseen


class Inventory:
    """Holds what each device that has answered turned out to be, and takes the rest to be like their neighbours."""

    def __init__(self, accepts: Callable[[Target], bool]) -> None:
        self._accepts = accepts
        self._found: dict[Place, dict[str, Target | None]] = {}  # by the device's index. None: it does not work.
        self._failures: collections.Counter[Place] = collections.Counter()
        self._groups: dict[Place, Unseen] = {}  # even of nodes that have gone, which still tell what a label means
        self.limits: dict[Kind, collections.Counter[Place]] = {}  # how many devices of each usable kind a place has
        self.guesses: dict[Place, Kind] = {}  # at the devices that have not been seen
        self._counts: dict[Place, int] = {}
        self.names: dict[Place, str] = {}

    def add(self, place: Place, index: str, target: Target | None) -> None:
        self._found.setdefault(place, {})[index] = target

    def has_failed(self, place: Place, index: str) -> bool:
        found = self._found.get(place, {})
        return index in found and found[index] is None

    def add_failures(self, place: Place, count: int) -> None:
        self._failures[place] += count

    def seen(self) -> dict[Place, list[Target]]:
        return {place: list(filter(None, found.values())) for place, found in self._found.items()}

    def unseen(self) -> collections.Counter[Place]:
        return collections.Counter({place: n - len(self._found.get(place, ())) for place, n in self._counts.items()})

    def survey(self, nodes: Mapping[str, Node], resources: tuple[str, ...]) -> None:
        """Brings the public attributes up to date with these nodes."""
        places = list(_places(nodes, resources))
        by_group: dict[Unseen, list[Target]] = collections.defaultdict(list)
        self._groups.update((place, group) for place, _, group in places)
        for place, group in self._groups.items():
            by_group[group] += filter(None, self._found.get(place, {}).values())
        self.limits, self.guesses, self._counts = {}, {}, {}
        for place, count, group in places:
            if self._failures[place] >= MAX_FAILURES * count:
                continue
            found = self._found.get(place, {})
            alike = [*filter(None, found.values()), *by_group[group][:1]]
            # A node with no label may mix models, so one that the job does not want says nothing of the others.
            guess = next((each for each in alike if group.is_labelled or self._accepts(each)), group)
            self.guesses[place] = guess
            self._counts[place] = count
            self.names[place] = f"{nodes[place.node].name}/{place.resource.lower()}"
            for kind in [*found.values(), *[guess] * (count - len(found))]:
                if isinstance(kind, Unseen) or (kind is not None and self._accepts(kind)):
                    self.limits.setdefault(kind, collections.Counter())[place] += 1


def _places(nodes: Mapping[str, Node], resources: tuple[str, ...]) -> Iterator[tuple[Place, int, Unseen]]:
    """Each place that has devices, with their number and the group that they are part of."""
    for node in nodes.values():
        for resource in resources:
            if resource == OWN_CPU:
                count, label = min(1, int(node.total.get("CPU", 0))), None
            else:
                count, label = int(node.total.get(resource, 0)), node.labels.get(MODEL)
            if count:
                yield Place(node.id, resource), count, Unseen(resource, label or node.name, is_labelled=bool(label))
