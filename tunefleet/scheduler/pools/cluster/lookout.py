"""Reads a ``View`` from the cluster's head. Ray has no public way to ask most of this, so all such calls are here."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import ray
from ray.core.generated import autoscaler_pb2, common_pb2, gcs_pb2
from ray.experimental import internal_kv

from tunefleet.scheduler.pools.cluster import sharing
from tunefleet.scheduler.pools.cluster.board import Board
from tunefleet.scheduler.pools.cluster.view import LEASE_MARK, NODE_ID, Bundle, Node, Posting, Request, Rule, View

# These count looks, of which there is one a second. A request is heeded once it has been seen this often in a row.
_LOOKS_TO_HEED = 2
_LOOKS_TO_HEED_PINNED = 8  # Such an actor looks the same while it has its resources and its process is starting.
# One that Ray does not place though there is room lacks something that can't be seen here. It is ignored for a while.
_LOOKS_TO_DOUBT = 20
_LOOKS_IGNORED = 300

_GROUP_RESOURCE = re.compile(r"(.+)_group_([0-9a-f]{36})")  # all that a placement group has of a resource on a node
_SELECTOR = re.compile(r"(!?)(?:in\((.*)\)|(.*))")
_USABLE = (autoscaler_pb2.RUNNING, autoscaler_pb2.IDLE)


class Lookout:
    """Holds a job's end of the board, and for how long each request of another workload has been seen."""

    def __init__(self, job: str) -> None:
        self._board = Board(job)
        self._hosts: dict[str, str] = {}  # by node id
        self._seen: collections.Counter[Request] = collections.Counter()
        self._seen_pinned: collections.Counter[tuple[bytes, Request]] = collections.Counter()
        self._seen_with_room: collections.Counter[Request] = collections.Counter()
        self._ignored: collections.Counter[Request] = collections.Counter()  # for how many more looks

    def post(self, posting: Posting) -> None:
        self._board.post(posting)

    def look(self, posting: Posting) -> View:
        self.post(posting)
        status = autoscaler_pb2.GetClusterStatusReply.FromString(
            internal_kv.internal_kv_get_gcs_client().get_cluster_status()
        )
        state = status.cluster_resource_state
        usable = [each for each in state.node_states if each.status in _USABLE]
        if any(each.node_id.hex() not in self._hosts for each in usable):
            self._hosts = {node["NodeID"]: node["NodeManagerHostname"] for node in ray.nodes()}
        nodes = {each.node_id.hex(): _node_of(each, self._hosts) for each in usable}
        may_grow, is_growing = _autoscaling(status)
        return View(nodes, self._requests(state, nodes), self._board.others(), may_grow, is_growing)

    def leave(self) -> None:
        self._board.withdraw()

    def _requests(self, state: Any, nodes: Mapping[str, Node]) -> collections.Counter[Request]:
        waiting = _waiting(state)
        self._seen = _streaks(self._seen, waiting)
        self._seen_pinned = _streaks(self._seen_pinned, _pinned_actors(waiting))
        heeded = collections.Counter({each: waiting[each] for each in waiting if self._seen[each] >= _LOOKS_TO_HEED})
        heeded.update(each for (_, each), looks in self._seen_pinned.items() if looks >= _LOOKS_TO_HEED_PINNED)

        with_room = sharing.serve(heeded, nodes, sharing.room_in(nodes, leases=set()))
        self._seen_with_room = _streaks(self._seen_with_room, with_room)
        self._ignored -= collections.Counter(self._ignored.keys())
        for request, looks in self._seen_with_room.items():
            if looks >= _LOOKS_TO_DOUBT:
                self._ignored[request] = _LOOKS_IGNORED
        return collections.Counter({each: count for each, count in heeded.items() if each not in self._ignored})


class _RemoteLookout:
    """For a ``ray://`` address, through which only an actor can reach the head."""

    def __init__(self, job: str) -> None:
        self._actor = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(Lookout).remote(job)

    def post(self, posting: Posting) -> None:
        ray.get(self._actor.post.remote(posting))

    def look(self, posting: Posting) -> View:
        view: View = ray.get(self._actor.look.remote(posting))
        return view

    def leave(self) -> None:
        ray.get(self._actor.leave.remote())


def lookout_for(job: str) -> Lookout | _RemoteLookout:
    return _RemoteLookout(job) if ray.util.client.ray.is_connected() else Lookout(job)


def _streaks(before: collections.Counter[Any], present: Iterable[Any]) -> collections.Counter[Any]:
    return collections.Counter({each: before[each] + 1 for each in present})


def _node_of(state: Any, hosts: Mapping[str, str]) -> Node:
    groups: dict[str, dict[str, float]] = {}
    for name, amount in state.total_resources.items():
        if (match := _GROUP_RESOURCE.fullmatch(name)) and match[1] != "bundle":
            groups.setdefault(match[2], {})[match[1]] = amount
    node_id = state.node_id.hex()
    return Node(
        id=node_id,
        host=hosts.get(node_id, state.node_ip_address),
        total=dict(state.total_resources),
        free=dict(state.available_resources),
        labels=dict(state.labels),
        groups=groups,
    )


def _bundle_of(request: Any) -> Bundle:
    conditions = request.label_selectors[0].label_constraints if request.label_selectors else ()
    rules = (
        Rule(each.label_key, frozenset(each.label_values), is_among=each.operator == common_pb2.LABEL_OPERATOR_IN)
        for each in conditions
    )
    return Bundle(_amounts(request.resources_bundle), tuple(rules))


def _amounts(resources: Mapping[str, float]) -> tuple[tuple[str, float], ...]:
    return tuple(sorted((name, amount) for name, amount in resources.items() if amount))


def _waiting(state: Any) -> collections.Counter[Request]:
    """The requests that Ray tells its autoscaler of, without tunefleet's own."""
    found: collections.Counter[Request] = collections.Counter()
    for each in state.pending_resource_requests:
        found[Request((_bundle_of(each.request),))] += each.count
    for gang in state.pending_gang_resource_requests:
        requests = gang.bundle_selectors[0].resource_requests if gang.bundle_selectors else gang.requests
        bundles = tuple(map(_bundle_of, requests))
        if any(rule.label == LEASE_MARK for bundle in bundles for rule in bundle.rules):
            continue
        if "STRICT_PACK" in gang.details:
            bundles = (_joined(bundles),)
        found[Request(bundles, on_separate_nodes="STRICT_SPREAD" in gang.details)] += 1
    return collections.Counter({each: count for each, count in found.items() if any(b.resources for b in each.bundles)})


def _joined(bundles: Iterable[Bundle]) -> Bundle:
    resources: collections.Counter[str] = collections.Counter()
    rules: list[Rule] = []
    for bundle in bundles:
        resources.update(dict(bundle.resources))
        rules += bundle.rules
    return Bundle(_amounts(resources), tuple(rules))


def _pinned_actors(waiting: Iterable[Request]) -> Iterator[tuple[bytes, Request]]:
    """Actors that wait for one particular node, of which the autoscaler is not told. Each comes with its id."""
    told_of = {bundle.resources for request in waiting for bundle in request.bundles}
    for row in ray._private.state.state._connect_and_get_accessor().get_actor_table(None, "PENDING_CREATION"):
        actor = gcs_pb2.ActorTableData.FromString(row)
        resources = _amounts(actor.required_resources)
        if actor.pid or actor.placement_group_id or not resources or resources in told_of:
            continue
        selector = dict(actor.label_selector)
        if NODE_ID not in selector:
            selector[NODE_ID] = actor.address.node_id.hex()
        rules = tuple(_rule_of(label, text) for label, text in sorted(selector.items()))
        yield actor.actor_id, Request((Bundle(resources, rules),))


def _rule_of(label: str, text: str) -> Rule:
    """From Ray's notation: ``a``, ``!a``, ``in(a,b)`` or ``!in(a,b)``."""
    match = _SELECTOR.fullmatch(text)
    assert match is not None
    values = (match[2] or match[3] or "").split(",")
    return Rule(label, frozenset(value.strip() for value in values), is_among=not match[1])


def _autoscaling(status: Any) -> tuple[bool, bool]:
    """Whether nodes can be added, and whether some are starting. Ray has two autoscalers, which report differently."""
    first = json.loads(internal_kv._internal_kv_get(b"__autoscaling_status") or "{}").get("autoscaler_report") or {}
    # On a cluster of fixed size the first one only reports, and makes up a type for each node.
    has_first = any(not kind.startswith("node_") for kind in first.get("active_nodes", ()))
    has_second = any(node.instance_id for node in status.cluster_resource_state.node_states)
    second = status.autoscaling_state
    starting = (first.get("pending_nodes"), first.get("pending_launches"), second.pending_instances)
    return has_first or has_second, any(starting) or bool(second.pending_instance_requests)
