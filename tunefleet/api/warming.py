"""``tunefleet.warm``: fills the compilers' caches with all that a recorded program will launch under some tables."""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tunefleet import production
from tunefleet.api import fleet
from tunefleet.errors import BadInput
from tunefleet.findings import Finding
from tunefleet.model import Config, Fields, Key, Record, Target, arch_of, key_family, key_position
from tunefleet.naming.kernels import plain_name
from tunefleet.recording import contents, launches
from tunefleet.recording.contents import Kernel, Shape
from tunefleet.recording.folder import Folder
from tunefleet.runtime import hardware
from tunefleet.runtime.lookup import Section, lookup
from tunefleet.scheduler.options import Options
from tunefleet.wording import count
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.replay import shipping
from tunefleet.workers.sources import Sources
from tunefleet.workers.supervision.host import Host

_TIMEOUT_S = 600.0
_POLL_S = 0.5
_RECORD_AGAIN = "A recording that is made with `record --table` on these versions needs no replay."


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
    compile_workers: int | None = None,
    timeout: float | str | None = None,
    verbose: bool = False,
) -> Warmed:
    """Compiles on every core, and launches nothing. With ``arch``, an architecture or a model, it needs no device."""
    started = time.monotonic()
    options = Options.of(timeout=timeout or _TIMEOUT_S, compile_workers=compile_workers or None, verbose=verbose)
    folder = contents.open_folder(Path(recording).expanduser().absolute())
    uses = launches.read_uses(folder)
    described = {use.launch: folder.json(launches.launch_file(use.launch)) for use in uses}
    wanted = arch or _present_or_recorded_device(described)
    sections = production.read_sections(tables, "default")
    plan = _Plan(folder, described, wanted, sections)
    plan.add(contents.read(folder), uses)
    compiled = _run(plan, options) if plan.tasks else 0
    return Warmed(plan.target.arch, compiled, plan.findings, duration_s=time.monotonic() - started)


def _present_or_recorded_device(described: Mapping[str, Mapping[str, Any]]) -> str:
    archs = {str(each.get("arch")) for each in described.values()} - {"cpu"}
    if not archs:
        return "cpu"
    if host_info.may_have_accelerator():
        present = [each for each in fleet.devices(compile_workers=0) if each.device and each.arch != "cpu"]
        if present:
            return str(present[0].device if arch_of(str(present[0].device)) else present[0].arch)
    raise BadInput(f"this host has no accelerator, so say which to compile for, as in --arch {min(archs)}")


class _Plan:
    """Holds the compiles to do, each with the name to report it by, and the findings so far."""

    def __init__(
        self, folder: Folder, described: Mapping[str, Mapping[str, Any]], wanted: str, sections: Sequence[Section]
    ) -> None:
        models = [section.target for section in sections if section.target.matches(wanted)]
        arch = arch_of(wanted) or (models[0].arch if models else None)
        if arch is None or not arch.startswith(("sm_", "gfx", "cpu")):
            raise BadInput(f"warm can compile for sm_NN, gfxNNN, cpu or a known model such as h100, and not {wanted}")
        self.target = Target(wanted, arch, Fields())
        self.tasks: dict[tuple[Any, ...], tuple[str, p.Warm]] = {}
        self.findings: list[Finding] = []
        self.sources = Sources()
        self._folder = folder
        self._described = described
        self._sections = [section for section in sections if section.target.arch == arch]
        # An architecture stands for each of its models that the tables have.
        self._devices = sorted({target.device for target in models}) or [wanted]
        shipping.ship(self.sources, "", folder, to_other_hosts=False)
        for each in described.values():
            self.sources.note_installed(str(each.get("backend")))

    def add(self, kernels: Sequence[Kernel], uses: Sequence[launches.Use]) -> None:
        by_shape: dict[tuple[str | None, str | None], list[launches.Use]] = {}
        for use in uses:
            by_shape.setdefault((use.kernel, use.shape), []).append(use)
        for use in by_shape.get((None, None), ()):
            self._add_launch(use, None)
        compiling = {kernel for kernel, _ in by_shape}
        for kernel in kernels:
            if kernel.name in compiling:
                self._add_kernel(kernel, by_shape)

    def _add_kernel(self, kernel: Kernel, by_shape: Mapping[Any, list[launches.Use]]) -> None:
        names = (kernel.name, plain_name(kernel.name))
        fingerprint = kernel.definition.get("fingerprint")
        sections = [each for each in self._sections if each.kernel in names and each.fingerprint == fingerprint]
        samples = [shape for shape in kernel.shapes.values() if shape.sample]
        unanswered, approximated = set(), set()
        for shape in kernel.shapes.values():
            uses = by_shape.get((kernel.name, shape.id), [])
            configs: list[Config | None] = list(self._answers(sections, shape.key))
            if not configs:
                unanswered.add(shape.key)
            for config in configs or [None]:
                fitting = [use for use in uses if config in (None, use.config) or self._takes_config(use)]
                for use in fitting:
                    self._add_launch(use, None if config == use.config else config)
                if fitting or config is None:
                    continue
                sample = _nearest_sample(samples, shape)
                if sample is not None:
                    call = p.ReplayedCall(kernel.name, sample.id, self.sources)
                    self._add_task((kernel.name, sample.id, config), kernel.name, call, config)
                if sample is None or sample.key != shape.key:
                    approximated.add(shape.key)
        if unanswered and self._sections:
            self._skip(
                kernel.name, f"no table answers for {count(len(unanswered), 'key')}, so it may tune itself there"
            )
        if approximated:
            self._skip(kernel.name, f"{count(len(approximated), 'key')} can't be replayed. {_RECORD_AGAIN}")

    def _answers(self, sections: Sequence[Section], key: Key) -> Iterator[Config]:
        for device in self._devices:
            own = [section for section in sections if section.target.device == device]
            others = [section for section in sections if section.target.device != device]
            if choice := next(lookup(own, others, key), None):
                yield choice.config

    def _takes_config(self, use: launches.Use) -> bool:
        return bool(self._described[use.launch].get("takes_config"))

    def _add_launch(self, use: launches.Use, config: Config | None) -> None:
        described = self._described[use.launch]
        title, backend, then = (str(described.get(name)) for name in ("title", "backend", "version"))
        if described.get("reason"):
            self._skip(title, str(described["reason"]))
        elif then != (now := hardware.installed_version(backend)):
            self._skip(title, f"it was recorded with {backend} {then}, and this is {now}: record again")
        else:
            self._add_task((use.launch, config), title, p.RecordedLaunch(use.launch, use.config), config)

    def _add_task(self, identity: tuple[Any, ...], title: str, what: Any, config: Config | None) -> None:
        self.tasks.setdefault(identity, (title, p.Warm(Folder(self._folder.path), self.target, what, config)))

    def _skip(self, kernel: str, message: str) -> None:
        finding = Finding("skipped", kernel, Key(), device="", message=message)
        if finding not in self.findings:
            self.findings.append(finding)


def _nearest_sample(samples: Sequence[Shape], shape: Shape) -> Shape | None:
    """Its binaries may well be the shape's own too."""
    place = (*key_position(shape.key), *shape.sizes)
    family = (each for each in samples if key_family(each.key) == key_family(shape.key))

    def distance(sample: Shape) -> tuple[bool, float]:
        return sample.key != shape.key, math.dist(place, (*key_position(sample.key), *sample.sizes))

    return min(family, key=distance, default=None)


def _run(plan: _Plan, options: Options) -> int:
    """Returns how many tasks succeeded, and adds a finding to the plan for each of the others."""
    waiting = list(plan.tasks.values())[::-1]
    setup = p.Setup(plan.sources, timeout_s=options.timeout, verbose=options.verbose)
    workers = min(options.compile_workers or host_info.usable_cores(), len(waiting))
    host = Host(setup, accelerators=0, cpu=False, compilers=workers)
    running: dict[str, tuple[str, p.Warm]] = {}
    compiled = 0
    try:
        while waiting or running:
            for worker, _, reply in host.poll(_POLL_S):
                if isinstance(reply, p.WorkerError) and reply.fatal:
                    raise BadInput(f"no compile worker can be started: {reply.message}")
                if isinstance(reply, p.Warmed | p.WorkerError) and reply.message:
                    plan.findings.append(_failure(*running[worker], reply.message))
                elif isinstance(reply, p.Warmed):
                    compiled += 1
                elif isinstance(reply, p.Hello | p.Done):
                    running.pop(worker, None)
                    if waiting:
                        running[worker] = waiting.pop()
                        host.submit(worker, len(waiting) + 1, running[worker][1])
    finally:
        host.close()
    return compiled


def _failure(title: str, task: p.Warm, cause: str) -> Finding:
    message = f"{task.config}: {cause}" if task.config else cause
    if isinstance(task.what, p.ReplayedCall):
        message += f"\n{_RECORD_AGAIN}"
    return Finding("failed", title, Key(), device=task.target.device, message=message)
