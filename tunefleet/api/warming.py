"""``tunefleet.warm``: fills the compilers' caches with all that a recorded program will launch under some tables."""

from __future__ import annotations

import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefleet import production
from tunefleet.api import fleet
from tunefleet.api.warm_plan import Plan, Step
from tunefleet.errors import BadInput
from tunefleet.findings import Finding
from tunefleet.model import Fields, Record, Target, arch_of
from tunefleet.recording import contents, launches
from tunefleet.runtime import hardware
from tunefleet.runtime.lookup import Section
from tunefleet.scheduler.options import Options
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.supervision.host import Host

_TIMEOUT_S = 600.0
_POLL_S = 0.5


@dataclass(frozen=True)
class Warmed(Record):
    """What ``warm`` has done."""

    arch: str
    compiled: int  # launches and calls that are now in the caches, whether or not they were before
    findings: list[Finding]  # "failed" or "skipped": what will still be compiled when the program runs
    duration_s: float

    @property
    def exit_code(self) -> int:
        return 1 if any(finding.kind == "failed" for finding in self.findings) else 0


def warm(
    recording: str | os.PathLike[str],
    *tables: str | os.PathLike[str],
    arch: str | None = None,
    exact_only: bool = False,
    compile_workers: int | None = None,
    timeout: float | str | None = None,
    verbose: bool = False,
) -> Warmed:
    """Compiles on every core, and launches nothing. With ``arch``, an architecture or a model, it needs no device.

    ``exact_only`` is for a program that will be served with that option.
    """
    started = time.monotonic()
    options = Options.of(timeout=timeout or _TIMEOUT_S, compile_workers=compile_workers or None, verbose=verbose)
    folder = contents.open_folder(Path(recording).expanduser().absolute())
    uses = launches.read_uses(folder)
    described = {use.launch: folder.json(launches.launch_file(use.launch)) for use in uses}
    sections = production.read_sections(tables, "default")
    targets = _targets(arch, described, sections)
    with tempfile.TemporaryDirectory(prefix="tunefleet-warm-") as scratch:
        plan = Plan(
            folder,
            described,
            targets=targets,
            sections=sections if tables else None,
            exact_only=exact_only,
            scratch=Path(scratch),
        )
        plan.add(uses)
        if plan.waiting:
            _run(plan, options, most_workers=max(len(plan.waiting), len(uses)))
    return Warmed(targets[0].arch, plan.compiled, plan.findings(), duration_s=time.monotonic() - started)


def _targets(
    wanted: str | None, described: Mapping[str, Mapping[str, Any]], sections: Sequence[Section]
) -> list[Target]:
    """The device models to compile for. An architecture stands for each of its models that the tables have."""
    recorded = {str(each["arch"]) for each in described.values() if "arch" in each}
    if not wanted:
        return [hardware.target_of(None) if recorded <= {"cpu"} else _accelerator_here(min(recorded - {"cpu"}))]
    models = [section.target for section in sections if section.target.matches(wanted)]
    arch = arch_of(wanted) or (models[0].arch if models else None)
    if arch is None or not arch.startswith(("sm_", "gfx", "cpu")):
        raise BadInput(f"warm can compile for sm_NN, gfxNNN, cpu or a known model such as h100, and not {wanted}")
    if arch == "cpu" and recorded and "cpu" not in recorded:
        raise BadInput(
            f"the recording's kernels are for a GPU, and can't be compiled for a CPU: try --arch {min(recorded)}"
        )
    devices = sorted({model.device for model in models if model.arch == arch}) or [wanted]
    return [Target(device, arch, Fields()) for device in devices]


def _accelerator_here(recorded_arch: str) -> Target:
    present = fleet.devices(compile_workers=0) if host_info.may_have_accelerator() else []
    found = next((each for each in present if each.device and each.arch != "cpu"), None)
    if found is None:
        raise BadInput(f"this host has no accelerator, so say which to compile for, as in --arch {recorded_arch}")
    if not str(found.arch).startswith(("sm_", "gfx")):
        raise BadInput(f"warm can compile for NVIDIA's and AMD's GPUs and for CPUs, and not for {found.device}")
    return Target(str(found.device), str(found.arch), Fields())


def _run(plan: Plan, options: Options, *, most_workers: int) -> None:
    """Runs the plan's steps, and those that it adds on hearing their replies."""
    setup = p.Setup(plan.sources, timeout_s=options.timeout, verbose=options.verbose)
    workers = min(options.compile_workers or host_info.usable_cores(), most_workers)
    host = Host(setup, accelerators=0, cpu=False, compilers=workers)
    running: dict[str, Step] = {}
    idle: list[str] = []
    submitted = 0
    try:
        while plan.waiting or running:
            for worker, _, reply in host.poll(_POLL_S):
                if isinstance(reply, p.WorkerError) and reply.fatal:
                    raise BadInput(f"no compile worker can be started: {reply.message}")
                if isinstance(reply, p.Answered | p.Warmed | p.WorkerError):
                    plan.hear(running[worker], reply)
                elif isinstance(reply, p.Hello | p.Done):
                    running.pop(worker, None)
                    idle.append(worker)
            while idle and plan.waiting:
                worker = idle.pop()
                running[worker] = plan.waiting.popleft()
                submitted += 1
                host.submit(worker, submitted, running[worker].task)
    finally:
        host.close()
