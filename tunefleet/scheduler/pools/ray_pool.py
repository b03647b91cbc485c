"""Workers in Ray actors: one actor for each device, and one on each node for its spare cores."""

from __future__ import annotations

import collections
import contextlib
import os
import time
from dataclasses import dataclass, field
from typing import Any

from tunefleet.model import VERSION
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.pools.ray_connection import connected
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.host import Host

_SURVEY_S = 1.0
_POLL_S = 1.0
SILENCE_S = 15.0  # Ray itself takes a minute to give up on a frozen node.
_STARTS = 3


class HostActor:
    def __init__(self, version: str, setup: p.Setup, kind: str, compilers: int, environment: dict[str, str]) -> None:
        if version != VERSION:
            raise RuntimeError(f"this node has tunefleet {VERSION}, and the driver has {version}")
        os.environ.update(environment)
        if kind in ("cpu", "compile"):  # An actor that asks for no device would see them all.
            os.environ.update(CUDA_VISIBLE_DEVICES="", HIP_VISIBLE_DEVICES="", ASCEND_RT_VISIBLE_DEVICES="")
        self._host = Host(setup, int(kind in ("GPU", "NPU")), kind == "cpu", compilers)

    def call(self, method: str, *arguments: Any) -> None:
        getattr(self._host, method)(*arguments)

    def poll(self) -> list[tuple[str, int, Any]]:
        return self._host.poll(_POLL_S)


@dataclass(eq=False)
class _Actor:
    name: str
    slot: tuple[str, str, int]  # node, kind and index
    handle: Any
    poll: Any
    heard_at: float
    started: bool = False
    workers: set[str] = field(default_factory=set)


class RayPool(Pool):
    elastic = True

    def __init__(self, setup: p.Setup, options: Options) -> None:
        super().__init__(options)
        assert options.ray is not None
        self._stack = contextlib.ExitStack()
        self._environment = self._stack.enter_context(connected(options.ray, options.verbose))
        import ray

        self._ray = ray
        self._class = ray.remote(max_concurrency=4)(HostActor)
        self._setup = ray.put(setup)
        self._may_compile = "torch" in setup.sources.preload or not setup.sources.files
        self._actors: dict[tuple[str, str, int], _Actor] = {}
        self._by_worker: dict[str, tuple[_Actor, str]] = {}
        self._starts: collections.Counter[tuple[str, str, int]] = collections.Counter()
        self._spare: set[tuple[str, str, int]] = set()  # left to others because of --max-devices
        self._use_cpus: bool | None = self._wants_cpu if options.arch else None
        self._surveyed_at = 0.0
        self._survey()

    @property
    def settled(self) -> bool:
        now = time.monotonic()
        # A device that another job holds leaves its actor pending, and is not waited for once others have answered.
        patience_s = min(self._options.wait, 10.0) if any(self._used.values()) else self._options.wait
        return all(a.workers or (not a.started and now - a.heard_at > patience_s) for a in self._actors.values())

    def waiting(self) -> dict[str, str]:
        busy = "it did not start in time: another job may hold its resources"
        return {actor.name: busy for actor in self._actors.values() if not actor.started}

    def _free_cpus(self) -> dict[str, float]:
        with contextlib.suppress(Exception):  # Ray has no public way to ask this of each node.
            return {
                node: free.get("CPU", 0)
                for node, free in self._ray._private.state.available_resources_per_node().items()
            }
        return {}

    def _survey(self) -> None:
        """Starts actors on whatever the cluster has gained since the last look."""
        self._surveyed_at = time.monotonic()
        nodes = [node for node in self._ray.nodes() if node["Alive"]]
        if self._use_cpus is None:
            self._use_cpus = not any(node["Resources"].get(kind) for node in nodes for kind in ("GPU", "NPU"))
        free = self._free_cpus()
        options = self._options
        for node in nodes:
            resources, devices = node["Resources"], 0
            for kind in ("GPU", "NPU") if self._wants_accelerators else ():
                for index in range(min(int(resources.get(kind, 0)), options.max_devices or 1 << 16)):
                    self._start(node, kind, index, {"num_gpus": 1} if kind == "GPU" else {"resources": {"NPU": 1}})
                    devices += 1
            if self._use_cpus and resources.get("CPU"):
                self._start(node, "cpu", 0, {})
                devices += 1
            cores = int(free.get(node["NodeID"], resources.get("CPU", 0)))
            cores = min(cores, max(1, int(resources.get("CPU", 0)) - devices))
            cores = cores if options.compile_workers is None else min(cores, options.compile_workers)
            if cores and self._may_compile:
                self._start(node, "compile", 0, {"num_cpus": cores})

    def _start(self, node: dict[str, Any], kind: str, index: int, needs: dict[str, Any]) -> None:
        slot = (node["NodeID"], kind, index)
        if slot in self._actors or slot in self._spare or self._starts[slot] >= _STARTS:
            return
        self._starts[slot] += 1
        name = f"{node['NodeManagerHostname']}-{node['NodeID'][:6]}/{kind.lower()}{index if kind.isupper() else ''}"
        name += f".{self._starts[slot]}" * (self._starts[slot] > 1)
        placed = self._class.options(**{"num_cpus": 0, **needs}, label_selector={"ray.io/node-id": node["NodeID"]})
        handle = placed.remote(VERSION, self._setup, kind, needs.get("num_cpus", 0), self._environment)
        self._actors[slot] = _Actor(name, slot, handle, handle.poll.remote(), time.monotonic())

    def poll(self, timeout_s: float) -> list[e.Event]:
        ray = self._ray
        if time.monotonic() - self._surveyed_at > _SURVEY_S:
            self._survey()
        polls = {actor.poll: actor for actor in self._actors.values()}
        if not polls:
            time.sleep(timeout_s)
            return []
        events: list[e.Event] = []
        ready, _ = ray.wait(list(polls), num_returns=1, timeout=timeout_s)
        if ready and len(polls) > 1:
            ready, _ = ray.wait(list(polls), num_returns=len(polls), timeout=0)
        for ref in ready:
            events += self._hear(polls.pop(ref))
        for actor in polls.values():
            if actor.started and time.monotonic() - actor.heard_at > SILENCE_S and actor.slot in self._actors:
                events += self._lose(actor, f"it has not answered for {SILENCE_S:g} s")
        return events

    def _hear(self, actor: _Actor) -> list[e.Event]:
        try:
            replies = self._ray.get(actor.poll, timeout=SILENCE_S)
        except self._ray.exceptions.RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            telling = [line for line in lines if "Error:" in line]
            if not actor.started and telling:
                self._starts[actor.slot] = _STARTS  # Its set-up is wrong, so another try would fail alike.
            return self._lose(actor, (telling or lines)[-1][:300])
        actor.started, actor.heard_at, actor.poll = True, time.monotonic(), actor.handle.poll.remote()
        events = []
        for slot, number, reply in replies:
            worker = actor.name if actor.slot[1] != "compile" else f"{actor.name}-{slot.removeprefix('compile')}"
            if not number:
                actor.workers.add(worker)
                self._by_worker[worker] = actor, slot
            events += self._translate(worker, number, reply)
        return events

    def _lose(self, actor: _Actor, reason: str) -> list[e.Event]:
        self.problems[actor.name] = reason
        self._end(actor)
        for worker in actor.workers:
            self._forget(worker)
        self._spare.clear()
        return [e.Lost(worker, reason) for worker in sorted(actor.workers)]

    def _end(self, actor: _Actor) -> None:
        if self._actors.get(actor.slot) is actor:
            del self._actors[actor.slot]
            with contextlib.suppress(Exception):
                self._ray.kill(actor.handle)

    def _call(self, worker: str, method: str, *arguments: Any) -> None:
        actor, slot = self._by_worker[worker]
        actor.handle.call.remote(method, slot, *arguments)  # A failure shows in the actor's next poll.

    def send(self, worker: str, number: int, task: p.Task) -> None:
        self._call(worker, "submit", number, task)

    def cancel(self, worker: str, number: int) -> None:
        self._call(worker, "cancel", number)

    def release(self, worker: str) -> None:
        actor, _ = self._by_worker[worker]
        if actor.slot[1] == "compile":
            return self._call(worker, "retire")
        target = self.seen[worker].target if worker in self.seen else None
        if worker not in self.problems and target is not None and self._used.get(target):
            self._spare.add(actor.slot)
            self._starts[actor.slot] -= 1
        else:
            self._starts[actor.slot] = _STARTS
        return self._end(actor)

    def close(self) -> None:
        for actor in list(self._actors.values()):
            self._end(actor)
        self._stack.close()
