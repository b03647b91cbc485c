"""``tunefleet devices``: what a host or a cluster has."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.api.running import with_cluster
from tunefleet.model import Fields, Record
from tunefleet.rows import Rows
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.pools.factory import open_pool
from tunefleet.scheduler.state.workers import can_compile_for
from tunefleet.workers.protocol import Hello, Setup

_DEFAULT_WAIT_S = 20
_LONGEST_SURVEY_S = 300
_POLL_S = 0.1


@dataclass(frozen=True)
class DeviceInfo(Record):
    """A device, or a worker that can't be used."""

    worker: str
    host: str | None
    device: str | None
    arch: str | None
    id: str | None
    toolchain: Fields
    compile_workers: int  # how many cores of the fleet can compile for it
    problem: str | None


def devices(**options: Any) -> Rows[DeviceInfo]:
    """Every device, and every worker that can't be used with the reason."""
    given = {name: value for name, value in options.items() if value is not None}
    checked = with_cluster(Options.of(**{"wait": _DEFAULT_WAIT_S, **given}))
    with open_pool(Setup(verbose=checked.verbose), checked) as pool:
        deadline = time.monotonic() + _LONGEST_SURVEY_S
        while not pool.settled and time.monotonic() < deadline:
            pool.poll(_POLL_S)
        seen = pool.seen
        problems = pool.status().unusable
    found = [
        *_usable_devices(seen, checked.arch),
        *_unusable_compilers(seen),
        *(_unusable(worker, problem) for worker, problem in sorted(problems.items())),
    ]
    return Rows(found)


def _usable_devices(seen: Mapping[str, Hello], archs: Sequence[str]) -> Iterator[DeviceInfo]:
    compilers = [hello for hello in seen.values() if hello.target is None]
    for worker, hello in sorted(seen.items()):
        target = hello.target
        if target is None or (archs and not any(map(target.matches, archs))):
            continue
        yield DeviceInfo(
            worker=worker,
            host=hello.host,
            device=target.device,
            arch=target.arch,
            id=hello.device_id,
            toolchain=target.toolchain,
            compile_workers=sum(can_compile_for(compiler, target) for compiler in compilers),
            problem=None,
        )


def _unusable_compilers(seen: Mapping[str, Hello]) -> Iterator[DeviceInfo]:
    """One entry for each group of compile workers, whose names differ only after the last hyphen."""
    targets = {hello.target for hello in seen.values() if hello.target is not None}
    groups = {worker.rpartition("-")[0] or "compile": hello for worker, hello in seen.items() if hello.target is None}
    problem = "it can't compile for any of the devices: its compilers' versions, or its CPU model, differ"
    for name, hello in sorted(groups.items()):
        if targets and not any(can_compile_for(hello, target) for target in targets):
            yield _unusable(name, problem, hello)


def _unusable(worker: str, problem: str, hello: Hello | None = None) -> DeviceInfo:
    return DeviceInfo(
        worker=worker,
        host=hello.host if hello else None,
        device=None,
        arch=None,
        id=None,
        toolchain=hello.toolchain if hello else Fields(),
        compile_workers=0,
        problem=problem,
    )
