"""``tunefleet verify``: whether a table still fits the code that is here. It needs no store and no device."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from tunefleet.api.project_files import File, Project, is_library, read_file
from tunefleet.api.queries import kernel_among
from tunefleet.api.tables import Table, TablePath, read_table
from tunefleet.errors import BadInput, NoAnswer, Unavailable
from tunefleet.model import Record
from tunefleet.naming.kernels import plain_name
from tunefleet.reports.retention import some_keys
from tunefleet.rows import Tabular
from tunefleet.runtime.lookup import Section
from tunefleet.scheduler.options import seconds
from tunefleet.workers import protocol as p
from tunefleet.workers.sources import Sources
from tunefleet.workers.supervision.child_process import Child
from tunefleet.workers.supervision.forkserver import ForkServer
from tunefleet.workers.supervision.host import CPU

_EXIT_STALE = 4


@dataclass(frozen=True)
class KernelFit(Record):
    """How one kernel of a table fits the code."""

    kernel: str
    keys: int  # how many entries fit
    devices: list[str]  # the models that they are for
    checked: bool  # False if the kernel could not be found or loaded, so that it may fit after all
    reason: str  # why no entry fits; or, if some do, what the others lack


@dataclass(frozen=True)
class Verified(Record, Tabular):
    """What ``verify`` found. A kernel is fresh if some entry of it fits."""

    fresh: list[KernelFit]
    stale: list[KernelFit]
    notes: list[str] = field(default_factory=list, repr=False)  # the kernels that are in neither list, and why

    def _lists(self) -> dict[str, list[KernelFit]]:
        return {"stale": self.stale, "fresh": self.fresh}

    @property
    def exit_code(self) -> int:
        return _EXIT_STALE if self.stale else 0


@dataclass
class _Batch:
    """The kernels that one child loads: those of one package that were tuned through the same workloads."""

    imports: list[str]
    files: list[File] = field(default_factory=list)  # the project's, among what it loads
    kernels: list[p.TableKernel] = field(default_factory=list)


def _is_module_name(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


class _Plan:
    """Holds the batches for a table's kernels, and the verdicts on those whose code is not here to be loaded."""

    def __init__(self, table: Table, project: Project, imports: Sequence[str]) -> None:
        self._table = table
        self._project = project
        self._given_files = [read_file(each) for each in imports if each.endswith(".py")]
        self._given = [file.module for file in self._given_files]
        for module in (each for each in imports if not each.endswith(".py")):
            if not _is_module_name(module) or not (self._files_of(module) or is_library(module)):
                raise BadInput(f"there is no module {module} to import: give a module's name, or FILE.py")
            self._given.append(module)
        self._by_plain_name: dict[str, set[str]] = {}
        for section in table.sections:
            self._by_plain_name.setdefault(plain_name(section.kernel), set()).add(section.kernel)
        self.batches: dict[tuple[str, ...], _Batch] = {}
        self.verdicts: dict[str, p.Verdict] = {}

    def _files_of(self, module: str) -> list[File]:
        return [file for file in self._given_files if file.module == module] or self._project.candidates(module)

    def _workload_modules(self, sections: Sequence[Section]) -> list[str]:
        """Those that can be found. A workload's file often overrides a kernel, or calls its factory."""
        lists = (self._table.origins[section].get("workloads") for section in sections)
        modules = {str(each).partition(":")[0] for listed in lists if isinstance(listed, list) for each in listed}
        return [
            each
            for each in sorted(filter(_is_module_name, modules))
            if len(self._files_of(each)) == 1 or is_library(each)
        ]

    def add(self, name: str, sections: Sequence[Section]) -> None:
        module, colon, qualname = plain_name(name).partition(":")
        if not colon:  # It was given a name.
            module, qualname = "", name
        word = qualname.partition(".")[0].strip("<>") if colon else name
        mentions = [file for file in self._project.files.values() if file.mentions(word)]
        own = self._files_of(module) if module else []
        if len(own) > 1:
            own = [file for file in own if file in mentions] or own[:1]
        if len(own) > 1:
            problem = f"{module} could be {' or '.join(file.path for file in own)}: give --path the right folder"
            self.verdicts[name] = p.Verdict(name, problem=problem)
            return
        imports = [*self._given, *self._workload_modules(sections)]
        if module and not own and not is_library(module):
            if not any(name in file.text for file in mentions):  # A given name may have a colon too.
                problem = f"there is no module {module} here: run this in the project, or give --path its folder"
                self.verdicts[name] = p.Verdict(name, problem=problem)
                return
            module, word = "", name
        batch = self.batches.setdefault((module.partition(".")[0], *imports), _Batch(imports))
        if module and not (own and self._project.is_script(own[0])):
            batch.imports.append(module)
        batch.files += [*own, *(file for each in imports for file in self._files_of(each)[:1])]
        others = [file for file in mentions if file.module != module or "override(" in file.text]
        batch.kernels.append(
            p.TableKernel(
                name=name,
                module=module,
                word=word,
                path=own[0].path if own else None,
                mentions=tuple(
                    p.Mention(file.module, file.path, file.root, _may_override(file, module)) for file in others
                ),
                versions=tuple(
                    p.TableVersion(each.fingerprint, each.target, str(self._table.origins[each].get("factory", "")))
                    for each in sections
                ),
                namesakes=frozenset(self._by_plain_name[plain_name(name)]),
            )
        )


def _run(
    server: ForkServer, batch: _Batch, roots: Sequence[str], *, timeout_s: float, verbose: bool
) -> list[p.Verdict]:
    sources = Sources(paths=list(dict.fromkeys([*(file.root for file in batch.files), *roots])))
    for module in dict.fromkeys([*batch.imports, *(file.module for file in batch.files)]):
        with contextlib.suppress(BadInput):  # The child meets the same fault, and reports it for each kernel.
            sources.add(module, [])
    task = p.Verify(tuple(dict.fromkeys(batch.imports)), tuple(batch.kernels))
    verdicts: list[p.Verdict] = []
    try:
        child = Child(server, p.Setup(sources, timeout_s=timeout_s, verbose=verbose), CPU, preload=sources.preload)
    except OSError as error:
        raise Unavailable(f"can't start a process: {error}") from None
    try:
        death = child.run(task, verdicts.append)
    finally:
        child.close()
    problem = "" if death is None else f"loading its code failed: {death.cause}"
    return [*verdicts, *(p.Verdict(kernel.name, problem=problem) for kernel in batch.kernels[len(verdicts) :])]


def _fit(verdict: p.Verdict, sections: Sequence[Section]) -> KernelFit:
    """``sections`` has the newest first."""
    if verdict.problem is not None:
        return KernelFit(verdict.kernel, keys=0, devices=[], checked=False, reason=verdict.problem)
    causes = dict(zip(sections, verdict.causes, strict=True))
    fitting = {(section.target.device, key) for section in sections if not causes[section] for key in section.keys}
    if not fitting:
        # An entry for this code and another compiler says more than one for other code.
        reason = max((cause or "its version has no winner" for cause in verdict.causes), key=len)
        return KernelFit(verdict.kernel, keys=0, devices=[], checked=True, reason=reason)
    remarks = [verdict.remark] if verdict.remark else []
    for device in sorted({section.target.device for section in sections}):
        others = {key for section in sections if section.target.device == device for key in section.keys}
        if missing := [key for key in others if (device, key) not in fitting]:
            remarks.append(f"on {device}, only other versions have {some_keys(missing)}")
    devices = sorted({device for device, _ in fitting})
    return KernelFit(verdict.kernel, keys=len(fitting), devices=devices, checked=True, reason="; ".join(remarks))


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple | set) else [value]


def _chosen(table: Table, path: TablePath, *, skip: Sequence[Any], arch: str | None) -> Mapping[str, list[Section]]:
    """By kernel, the sections to verify, the newest first."""
    known = sorted({section.kernel for section in table.sections})
    try:
        skipped = {kernel_among(known, name, holder=str(path)) for name in skip}
    except NoAnswer as error:
        raise BadInput(str(error)) from None
    chosen: dict[str, list[Section]] = {}
    for section in table.sections:
        if section.kernel not in skipped and (arch is None or section.target.matches(arch)):
            chosen.setdefault(section.kernel, []).insert(0, section)
    if not chosen:
        raise BadInput(f"{path} has no kernel to verify" + (f" for {arch}" if arch else ""))
    return chosen


def verify(
    table: TablePath,
    *,
    arch: str | None = None,
    paths: Sequence[TablePath] = (),
    imports: Sequence[TablePath] = (),
    skip: Sequence[Any] = (),
    timeout: float | str = 120,
    verbose: bool = False,
) -> Verified:
    """Says, for each kernel of a table, whether some entry fits the code and the compilers that are installed here.

    Args:
        arch: count only the entries of this architecture or device model.
        paths: the folders in which to look for the project's code. By default, the working folder.
        imports: modules or files to import first, such as one that overrides a kernel or calls its factory.
        skip: kernels to pass over.
        timeout: for each import. The user's code runs in a child process, which is killed past this.
    """
    timeout_s = seconds("timeout", timeout)
    loaded = read_table(table)
    chosen = _chosen(loaded, table, skip=_as_list(skip), arch=arch)
    project = Project([os.path.abspath(os.path.expanduser(folder)) for folder in _as_list(paths) or [""]])
    plan = _Plan(loaded, project, [os.fspath(each) for each in _as_list(imports)])
    for name, sections in chosen.items():
        plan.add(name, sections)
    with contextlib.closing(ForkServer([], verbose)) as server:
        for batch in plan.batches.values():
            verdicts = _run(server, batch, project.roots, timeout_s=timeout_s, verbose=verbose)
            plan.verdicts |= {verdict.kernel: verdict for verdict in verdicts}
    left_over = [name for name in chosen if plan.verdicts[name].is_left_over]
    fits = [_fit(plan.verdicts[name], sections) for name, sections in chosen.items() if name not in left_over]
    return Verified(
        fresh=[fit for fit in fits if fit.keys],
        stale=[fit for fit in fits if not fit.keys],
        notes=[f"{name} is passed over: it is no longer made, and the table has those that are." for name in left_over],
    )


def _may_override(file: File, module: str) -> bool:
    """A kernel's name may be a common word, so the file must also be in the kernel's package, or name that package."""
    if "override(" not in file.text:
        return False
    if not module:
        return True
    package = module.partition(".")[0]
    return file.module.partition(".")[0] == package or file.mentions(package)
