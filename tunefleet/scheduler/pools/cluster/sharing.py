"""Divides a cluster among tunefleet's jobs, after other workloads have had what they ask for.

Every job works this out for itself from the same facts, so they agree with no service to decide for them. Ray has the
last word: a job that is wrong for a moment asks for a lease that it does not get.
"""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Mapping, Sequence

from tunefleet.scheduler.pools.cluster.view import CORES, Bundle, Claim, Node, Place, Posting, Request

_ROUNDING = 1e-6

Room = dict[str, collections.Counter[str]]  # by node, and then by resource


class Shares:
    """The division for one view of the cluster."""

    def __init__(self, nodes: Mapping[str, Node], requests: Mapping[Request, int], jobs: Mapping[str, Posting]) -> None:
        self._jobs = jobs
        self._room = room_in(nodes, leases={lease for job in jobs.values() for lease in job.leases})
        self.others_are_waiting = bool(serve(requests, nodes, self._room))
        self._devices = {name: [collections.Counter[Place]() for _ in job.claims] for name, job in jobs.items()}
        self._divide_devices()

    def devices(self, job: str) -> Sequence[collections.Counter[Place]]:
        """For each of a job's claims, how many devices it may hold at each place."""
        return self._devices[job]

    def cores(self, job: str, node: str) -> int:
        """How many of a node's cores a job could have, if it had the work for them."""
        rank = self._jobs[job].rank
        left = self._units(Place(node, CORES))
        left -= sum(other.cores.get(node, 0) for other in self._jobs.values() if other.rank < rank)
        peers = [
            (math.inf if name == job else other.cores.get(node, 0), name, other) for name, other in self._jobs.items()
        ]
        peers = sorted((wanted, name, other) for wanted, name, other in peers if other.rank == rank and wanted)
        # Those that want less than an even share leave the rest to the others.
        while peers[0][0] * len(peers) <= left:
            left -= int(peers.pop(0)[0])
        even, odd = divmod(max(left, 0), len(peers))
        return even + (sorted(name for _, name, _ in peers).index(job) < odd)

    def _units(self, place: Place) -> int:
        room = self._room.get(place.node)
        return 0 if room is None else math.floor(room[place.resource] + _ROUNDING)

    def _divide_devices(self) -> None:
        """Deals them out one at a time, always to the claim that has the best right to another."""
        unconfirmed: collections.Counter[Place] = collections.Counter()  # held, and not yet dealt to their holders
        queue = []
        for name, job in self._jobs.items():
            for number, claim in enumerate(job.claims):
                unconfirmed.update(claim.held)
                if claim.count:
                    queue.append((job.rank, _right_to_another(claim, dealt=0), name, number))
        heapq.heapify(queue)
        while queue:
            rank, _, name, number = heapq.heappop(queue)
            claim, dealt = self._jobs[name].claims[number], self._devices[name][number]
            places = [place for place, limit in claim.limits.items() if dealt[place] < limit and self._units(place) > 0]
            if not places:
                continue
            own = [place for place in places if dealt[place] < claim.held.get(place, 0)]
            if own:
                place = min(own)
                unconfirmed[place] -= 1
            else:  # A free one, or else one from the place where the most are still open.
                place = max(
                    places, key=lambda place: (self._units(place) > unconfirmed[place], self._units(place), place)
                )
            dealt[place] += 1
            self._room[place.node][place.resource] -= 1
            if dealt.total() < claim.count:
                heapq.heappush(queue, (rank, _right_to_another(claim, dealt.total()), name, number))


def _right_to_another(claim: Claim, dealt: int) -> tuple[int, int, float]:
    """Lower is better. Claims get even shares, an odd device stays where it is, and a last one is used in turns."""
    keeps_one = sum(claim.held.values()) > dealt
    if not keeps_one:
        return (dealt, 1, claim.waiting_since if not dealt else 0.0)
    return (dealt, 2 if claim.has_had_turn and not dealt else 0, 0.0)


def room_in(nodes: Mapping[str, Node], leases: set[str]) -> Room:
    """What would be free if these leases were given back."""
    room: Room = {}
    for node in nodes.values():
        room[node.id] = collections.Counter(node.free)
        for lease in leases.intersection(node.groups):
            room[node.id].update(node.groups[lease])
    return room


def serve(requests: Mapping[Request, int], nodes: Mapping[str, Node], room: Room) -> set[Request]:
    """Takes from ``room`` for each request that fits in it. Returns those of which at least one did."""
    served = set()
    for request in sorted(requests, key=lambda request: [bundle.resources for bundle in request.bundles]):
        for _ in range(requests[request]):
            if not _take_whole(request, nodes, room):
                break
            served.add(request)
    return served


def _take_whole(request: Request, nodes: Mapping[str, Node], room: Room) -> bool:
    """Nothing is given up for a request that would still have to wait."""
    taken: list[tuple[str, Bundle]] = []
    for bundle in request.bundles:
        used = {node for node, _ in taken} if request.on_separate_nodes else set()
        fitting = [node for node in nodes.values() if node.id not in used and _fits(bundle, node, room[node.id])]
        if not fitting:
            for node, earlier in taken:
                room[node].update(dict(earlier.resources))
            return False
        chosen = min(fitting, key=lambda node: (not _fits(bundle, node, node.free), node.id))
        room[chosen.id].subtract(dict(bundle.resources))
        taken.append((chosen.id, bundle))
    return True


def _fits(bundle: Bundle, node: Node, available: Mapping[str, float]) -> bool:
    enough = all(available.get(resource, 0) + _ROUNDING >= amount for resource, amount in bundle.resources)
    return enough and all(rule.allows(node) for rule in bundle.rules)
