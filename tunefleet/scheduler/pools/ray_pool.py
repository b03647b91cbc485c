"""Workers in Ray actors: one actor for each device, and one on each node that compiles on its spare cores."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from tunefleet.model import VERSION
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.pools.ray_connection import connected
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.host import Host

_ACCELERATOR_KINDS = ("GPU", "NPU")  # as Ray names their resources

_SCAN_INTERVAL_S = 1.0  # between looks for new nodes
_ACTOR_POLL_S = 1.0  # An actor answers a poll within this time even if it has no replies, which shows that it is alive.
SILENCE_S = 15.0  # An actor that is silent for this long is lost. Ray itself takes a minute to notice a frozen node.
_PENDING_ACTOR_WAIT_S = 10.0  # how long to wait for an actor to start, once some other device is in use
_MAX_STARTS = 3  # of an actor in one slot
_ACTOR_THREADS = 4  # An actor must take calls while a poll is waiting.
_MAX_REASON_LENGTH = 300


class HostActor:
    """Runs on a node. It holds a ``Host`` with one device, or with the node's compile workers, and passes calls on."""

    def __init__(self, version: str, setup: p.Setup, kind: str, compilers: int, environment: dict[str, str]) -> None:
        if version != VERSION:
            raise RuntimeError(f"this node has tunefleet {VERSION}, and the driver has {version}")
        os.environ.update(environment)
        if kind in ("cpu", "compile"):  # An actor that asks for no device would see them all.
            os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="")
        accelerators = 1 if kind in _ACCELERATOR_KINDS else 0
        self._host = Host(setup, accelerators=accelerators, cpu=kind == "cpu", compilers=compilers)

    def call(self, method: str, *arguments: Any) -> None:
        getattr(self._host, method)(*arguments)

    def poll(self) -> list[tuple[str, int, Any]]:
        return self._host.poll(_ACTOR_POLL_S)


class _Slot(NamedTuple):
    """A place for one actor."""

    node_id: str
    kind: str  # "GPU", "NPU", "cpu" or "compile"
    number: int  # among the node's devices of that kind


@dataclass(eq=False)
class _Actor:
    """The driver's record of one ``HostActor``. ``RayPool`` updates it each time the actor answers."""

    name: str
    slot: _Slot
    handle: Any
    poll: Any  # Ray's reference to the result of the poll that is in flight. There is always one.
    heard_at: float  # when it last answered, or else when it was asked for
    started: bool = False  # It has answered at least once.
    workers: set[str] = field(default_factory=set)  # those that have said hello or failed to start


class RayPool(Pool):
    """Holds the connection to a cluster, and its actors. ``poll`` starts actors on new nodes and replaces lost ones."""

    elastic = True

    def __init__(self, setup: p.Setup, options: Options) -> None:
        super().__init__(options)
        assert options.ray is not None
        self._stack = contextlib.ExitStack()
        self._environment = self._stack.enter_context(connected(options.ray, options.verbose))
        import ray

        self._ray = ray
        self._actor_class = ray.remote(max_concurrency=_ACTOR_THREADS)(HostActor)
        self._setup = ray.put(setup)
        # Workloads whose own files don't use torch are taken to have nothing to compile.
        self._may_compile = "torch" in setup.sources.preload or not setup.sources.files
        self._actors: dict[_Slot, _Actor] = {}
        self._by_worker: dict[str, tuple[_Actor, str]] = {}  # each worker's actor, and its name in that actor's `Host`
        self._starts: collections.Counter[_Slot] = collections.Counter()
        self._spare: set[_Slot] = set()  # devices that work but are not needed, as with --max-devices
        # Whether to tune on CPUs. Without --arch the first scan decides: only if the cluster has no accelerator.
        self._use_cpus: bool | None = self._wants_cpu if options.arch else None
        self._scanned_at = 0.0
        self._scan_cluster()

    @property
    def settled(self) -> bool:
        now = time.monotonic()
        wait_s = self._options.wait
        # A device that another job holds leaves its actor pending. It gets little time once others have answered.
        if any(self._used.values()):
            wait_s = min(wait_s, _PENDING_ACTOR_WAIT_S)
        return all(
            actor.workers or (not actor.started and now - actor.heard_at > wait_s) for actor in self._actors.values()
        )

    def waiting(self) -> dict[str, str]:
        reason = "it did not start in time: another job may hold its resources"
        return {actor.name: reason for actor in self._actors.values() if not actor.started}

    def _free_cpus(self) -> dict[str, float]:
        """By node id. Empty if Ray won't say: it has no public way to ask this of each node."""
        with contextlib.suppress(Exception):
            available = self._ray._private.state.available_resources_per_node()
            return {node_id: resources.get("CPU", 0) for node_id, resources in available.items()}
        return {}

    def _scan_cluster(self) -> None:
        """Starts an actor in every slot that should have one and does not."""
        self._scanned_at = time.monotonic()
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        if self._use_cpus is None:
            self._use_cpus = not any(node["Resources"].get(kind) for node in nodes for kind in _ACCELERATOR_KINDS)
        free_cpus = self._free_cpus()
        for node in nodes:
            devices = self._start_device_actors(node)
            cpus = node["Resources"].get("CPU", 0)
            # One core is left to drive each device.
            cores = min(int(free_cpus.get(node["NodeID"], cpus)), max(1, int(cpus) - devices))
            if self._options.compile_workers is not None:
                cores = min(cores, self._options.compile_workers)
            if cores and self._may_compile:
                self._start(node, "compile", needs={"num_cpus": cores})

    def _start_device_actors(self, node: dict[str, Any]) -> int:
        """Returns how many of the node's devices the job may use."""
        resources = node["Resources"]
        devices = 0
        if self._wants_accelerators:
            for kind in _ACCELERATOR_KINDS:
                count = int(resources.get(kind, 0))
                if self._options.max_devices is not None:
                    count = min(count, self._options.max_devices)
                needs: dict[str, Any] = {"num_gpus": 1} if kind == "GPU" else {"resources": {"NPU": 1}}
                for number in range(count):
                    self._start(node, kind, needs=needs, number=number)
                devices += count
        if self._use_cpus and resources.get("CPU"):
            self._start(node, "cpu", needs={})
            devices += 1
        return devices

    def _start(self, node: dict[str, Any], kind: str, needs: dict[str, Any], number: int = 0) -> None:
        """Starts an actor, unless its slot is taken, spare or given up. ``needs`` are the resources to ask Ray for."""
        node_id = node["NodeID"]
        slot = _Slot(node_id, kind, number)
        if slot in self._actors or slot in self._spare or self._starts[slot] >= _MAX_STARTS:
            return
        self._starts[slot] += 1
        name = f"{node['NodeManagerHostname']}-{node_id[:6]}/{kind.lower()}"
        if kind in _ACCELERATOR_KINDS:
            name += str(number)
        if self._starts[slot] > 1:
            name += f".{self._starts[slot]}"
        on_node = self._actor_class.options(**{"num_cpus": 0, **needs}, label_selector={"ray.io/node-id": node_id})
        handle = on_node.remote(
            VERSION, self._setup, kind=kind, compilers=needs.get("num_cpus", 0), environment=self._environment
        )
        self._actors[slot] = _Actor(name, slot, handle=handle, poll=handle.poll.remote(), heard_at=time.monotonic())

    def poll(self, timeout_s: float) -> list[e.Event]:
        if time.monotonic() - self._scanned_at > _SCAN_INTERVAL_S:
            self._scan_cluster()
        unanswered = {actor.poll: actor for actor in self._actors.values()}
        if not unanswered:
            time.sleep(timeout_s)
            return []
        # Wait for one answer, and then take all the others that are ready too.
        ready, _ = self._ray.wait(list(unanswered), num_returns=1, timeout=timeout_s)
        if ready and len(unanswered) > 1:
            ready, _ = self._ray.wait(list(unanswered), num_returns=len(unanswered), timeout=0)
        events: list[e.Event] = []
        for reference in ready:
            events += self._receive(unanswered.pop(reference))
        for actor in unanswered.values():
            if actor.started and time.monotonic() - actor.heard_at > SILENCE_S and actor.slot in self._actors:
                events += self._lose(actor, f"it has not answered for {SILENCE_S:g} s")
        return events

    def _receive(self, actor: _Actor) -> list[e.Event]:
        """Takes the result of an actor's poll, and starts its next one."""
        try:
            replies = self._ray.get(actor.poll, timeout=SILENCE_S)
        except self._ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            exception_lines = [line for line in lines if "Error:" in line]
            if not actor.started and exception_lines:
                self._starts[actor.slot] = _MAX_STARTS  # Its constructor raised, and would do so again.
            return self._lose(actor, (exception_lines or lines)[-1][:_MAX_REASON_LENGTH])
        actor.started = True
        actor.heard_at = time.monotonic()
        actor.poll = actor.handle.poll.remote()
        events = []
        for name_in_host, number, reply in replies:
            worker = actor.name
            if actor.slot.kind == "compile":  # Only these actors have several workers.
                worker += f"-{name_in_host.removeprefix('compile')}"
            if number == 0:  # It has had no task yet.
                actor.workers.add(worker)
                self._by_worker[worker] = (actor, name_in_host)
            events += self._translate(worker, number, reply)
        return events

    def _lose(self, actor: _Actor, reason: str) -> list[e.Event]:
        """Gives up on an actor. The next scan starts another in its slot, if the slot has starts left."""
        self.problems[actor.name] = reason
        self._kill(actor)
        for worker in actor.workers:
            self._forget(worker)
        self._spare.clear()  # A spare device may be needed in its place.
        return [e.Lost(worker, reason) for worker in sorted(actor.workers)]

    def _kill(self, actor: _Actor) -> None:
        if self._actors.get(actor.slot) is actor:
            del self._actors[actor.slot]
            with contextlib.suppress(Exception):
                self._ray.kill(actor.handle)

    def _call(self, worker: str, method: str, *arguments: Any) -> None:
        """Calls a method of the worker's ``Host``, and does not wait. A lost actor shows in its next poll."""
        actor, name_in_host = self._by_worker[worker]
        actor.handle.call.remote(method, name_in_host, *arguments)

    def send(self, worker: str, number: int, task: p.Task) -> None:
        self._call(worker, "submit", number, task)

    def cancel(self, worker: str, number: int) -> None:
        self._call(worker, "cancel", number)

    def release(self, worker: str) -> None:
        actor, _ = self._by_worker[worker]
        if actor.slot.kind == "compile":
            self._call(worker, "retire")  # The actor stays, for its other workers.
            return
        target = self.seen[worker].target if worker in self.seen else None
        if worker not in self.problems and target is not None and self._used.get(target):
            # It works and the job uses its model, so it may later replace a device that is lost.
            self._spare.add(actor.slot)
            self._starts[actor.slot] -= 1
        else:
            self._starts[actor.slot] = _MAX_STARTS
        self._kill(actor)

    def close(self) -> None:
        for actor in list(self._actors.values()):
            self._kill(actor)
        self._stack.close()
