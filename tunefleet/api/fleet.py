"""``tunefleet devices``: what a host or a cluster has."""

from __future__ import annotations

import time
from dataclasses import dataclass
from typing import Any

from tunefleet.api.running import with_cluster
from tunefleet.model import Fields, Record
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.factory import open_pool
from tunefleet.scheduler.state.machine import can_compile_for
from tunefleet.workers.protocol import Setup


@dataclass(frozen=True)
class DeviceInfo(Record):
    worker: str
    host: str | None
    device: str | None
    arch: str | None
    id: str | None
    toolchain: Fields
    compile_workers: int  # how many cores of the fleet can compile for it
    problem: str | None


def devices(**options: Any) -> list[DeviceInfo]:
    """Every device, and every worker that can't be used with the reason."""
    checked = with_cluster(Options.of(**{"wait": 20, **{name: v for name, v in options.items() if v is not None}}))
    with open_pool(Setup(verbose=checked.verbose), checked) as pool:
        deadline = time.monotonic() + 300
        while not pool.settled and time.monotonic() < deadline:
            pool.poll(0.1)
        seen, problems = pool.seen, {**pool.waiting(), **pool.problems}
    compilers = {worker: hello for worker, hello in seen.items() if hello.target is None}
    found = []
    for worker, hello in sorted(seen.items()):
        if (target := hello.target) is not None and (not checked.arch or any(map(target.matches, checked.arch))):
            able = sum(can_compile_for(other, target) for other in compilers.values())
            found.append(
                DeviceInfo(
                    worker, hello.host, target.device, target.arch, hello.device_id, target.toolchain, able, None
                )
            )
    targets = {hello.target for hello in seen.values() if hello.target}
    idle = {worker.rpartition("-")[0] or "compile": hello for worker, hello in compilers.items()}
    for name, hello in sorted(idle.items()):
        if targets and not any(can_compile_for(hello, target) for target in targets):
            problem = "it can't compile for any of the devices: its compilers' versions, or its CPU model, differ"
            found.append(DeviceInfo(name, hello.host, None, None, None, hello.toolchain, 0, problem))
    return found + [
        DeviceInfo(name, None, None, None, None, Fields(), 0, why) for name, why in sorted(problems.items())
    ]
