"""What a job knows of its cluster at one moment: the nodes, other workloads' requests, and the other jobs' claims."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

# Resources, as Ray names them.
ACCELERATORS = ("GPU", "NPU")
CORES = "CPU"
# Labels that Ray gives to nodes.
NODE_ID = "ray.io/node-id"
MODEL = "ray.io/accelerator-type"
# Every lease mentions this label, which no node has. It tells tunefleet's requests from those of other workloads.
LEASE_MARK = "tunefleet/lease"


class Place(NamedTuple):
    """One kind of resource on one node."""

    node: str
    resource: str


@dataclass(frozen=True)
class Node:
    id: str
    host: str
    total: Mapping[str, float]  # by resource
    free: Mapping[str, float]
    labels: Mapping[str, str] = field(default_factory=dict)
    groups: Mapping[str, Mapping[str, float]] = field(default_factory=dict)  # what each placement group has here

    @property
    def name(self) -> str:
        return f"{self.host}-{self.id[:6]}"


class Rule(NamedTuple):
    """A condition on a node's label."""

    label: str
    values: frozenset[str]
    is_among: bool = True

    def allows(self, node: Node) -> bool:
        return (node.labels.get(self.label) in self.values) == self.is_among


class Bundle(NamedTuple):
    """Resources that must be on one node."""

    resources: tuple[tuple[str, float], ...]
    rules: tuple[Rule, ...] = ()


class Request(NamedTuple):
    """A task, an actor or a placement group of another workload, which waits until all its bundles fit."""

    bundles: tuple[Bundle, ...]
    on_separate_nodes: bool = False


@dataclass(frozen=True)
class Claim:
    """A job's wish for a number of like devices."""

    count: int
    limits: Mapping[Place, int]  # how many such devices each place has
    held: Mapping[Place, int] = field(default_factory=dict)
    waiting_since: float = 0.0  # by the wall clock. It counts only while nothing is held.
    has_had_turn: bool = False  # It has held a device for long enough to have paid for setting it up.


@dataclass(frozen=True)
class Posting:
    """What a job tells the others."""

    rank: int  # A lower one goes first.
    leases: Sequence[str] = ()  # the ids of its placement groups
    claims: Sequence[Claim] = ()
    cores: Mapping[str, int] = field(default_factory=dict)  # that it can use now, by node


@dataclass(frozen=True)
class View:
    nodes: Mapping[str, Node]  # by id
    requests: Mapping[Request, int] = field(default_factory=dict)  # each with how many like it are waiting
    others: Mapping[str, Posting] = field(default_factory=dict)  # by job
    may_grow: bool = False  # It has an autoscaler.
    is_growing: bool = False  # Nodes are starting.
