"""Resources that a job holds or asks for. Each lease is a placement group, which Ray frees if the job dies."""

from __future__ import annotations

from collections.abc import Mapping

import ray

from tunefleet.scheduler.pools.cluster.view import LEASE_MARK, NODE_ID, Node, Place


class Lease:
    """A request to Ray, which does not wait for the answer. A later view of the cluster shows if it was granted."""

    def __init__(self, resource: str, amount: int, selector: Mapping[str, str]) -> None:
        self.amount = amount
        self.group = ray.util.placement_group(
            [{resource: amount}], bundle_label_selector=[{**selector, LEASE_MARK: "!never"}]
        )
        self.id: str = self.group.id.hex()

    @classmethod
    def at(cls, place: Place, amount: int = 1) -> Lease:
        return cls(place.resource, amount, {NODE_ID: place.node})

    def is_granted_on(self, node: Node) -> bool:
        return self.id in node.groups

    def give_back(self) -> None:
        ray.util.remove_placement_group(self.group)
