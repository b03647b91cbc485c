"""``tunefleet check``: compiles and runs a workload's configs, with no store, no scheduler and no need of a GPU."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, overload

from tunefleet.api.check_results import COMPILED, NOT_RUN, ConfigCheck, SpaceCheck
from tunefleet.api.check_results import KernelCheck as KernelCheck
from tunefleet.api.recordings import RecordedCases, is_recording
from tunefleet.api.workloads import add_workload, make_case
from tunefleet.backends.registry import BACKENDS
from tunefleet.errors import BadInput, TunefleetError, Unavailable
from tunefleet.model import Case, Config, Fields, Outcome, Resources, Status, Target, arch_of
from tunefleet.rows import Rows
from tunefleet.scheduler.options import Options
from tunefleet.workers import check_messages as m
from tunefleet.workers import host_info, script_guard
from tunefleet.workers import protocol as p
from tunefleet.workers.sources import Sources
from tunefleet.workers.supervision.checks import Answers, CheckWorkers
from tunefleet.workers.supervision.host import CPU

MAX_CONFIGS = 50_000  # over all of a check's kernels and cases
_DEFAULT_ARCH = "sm_90"
_LARGEST_BATCH = 8
_INTERPRETER = "Triton's interpreter"
_NO_REFERENCE = "no reference, so winners will be unverified"

_ByCase = dict[Case, Answers]


@dataclass
class _Pass:
    """What one mode found: by compiling for an absent GPU, or by running on a device."""

    place: str
    mode: m.Mode
    by_case: _ByCase

    def all_checked(self) -> Iterator[m.Checked]:
        return (checked for answers in self.by_case.values() for checked in answers.checked.values())

    @property
    def kernels_tried(self) -> int:
        return len({checked.kernel_key for checked in self.all_checked() if checked.outcome is not None})

    @property
    def is_whole(self) -> bool:
        has_gap = any(answers.stopped for answers in self.by_case.values())
        return not has_gap and all(checked.outcome is not None for checked in self.all_checked())

    def ran_on(self, checked: m.Checked | None) -> str:
        return _INTERPRETER if checked is not None and checked.interpreted else self.place


class _Check:
    """Holds one command's cases and workers, and runs its passes."""

    def __init__(self, setup: p.Setup, stack: contextlib.ExitStack, note: Callable[[str], None], cores: int) -> None:
        self.cases: list[Case] = []
        self.notes: list[str] = []
        self.unchecked: list[str] = []  # the notes that came through `skip`
        self.progress: Callable[[str], None] = lambda text: None
        self._tell = note
        self._cores = cores
        self._open = lambda device, count, environment=None: stack.enter_context(
            CheckWorkers(setup, device, count=count, note=self.note, skip=self.skip, environment=environment)
        )
        self._compilers: CheckWorkers | None = None
        self.runners: CheckWorkers
        self.device: Target | None = None  # the host's accelerator, if configs run on it

    def note(self, message: str) -> None:
        if message not in self.notes:  # Every case and every worker may say the same.
            self.notes.append(message)
            self._tell(message)

    def skip(self, message: str) -> None:
        """Notes that a kernel was, or may have been, left out."""
        self.note(message)
        if message not in self.unchecked:
            self.unchecked.append(message)

    def open_runners(self, *, may_use_accelerator: bool) -> None:
        if may_use_accelerator and host_info.may_have_accelerator():
            self.runners = self._open(0, 1)
            self.device = self.runners.target()
        if self.device is None:
            variables = {
                name: value for each in BACKENDS.values() for name, value in each.interpreter_variables.items()
            }
            self.runners = self._open(CPU, self._cores, variables)

    @property
    def compilers(self) -> CheckWorkers:
        if self._compilers is None:
            self._compilers = self._open(CPU, self._cores)
        return self._compilers

    def _first_configs(self, workers: CheckWorkers, place: str, mode: m.Mode, after: _Pass | None = None) -> _Pass:
        self.progress("listing kernels")
        workers.start_afresh()
        found = _Pass(place, mode, {case: Answers() for case in self.cases})
        tasks = [m.Check(case, mode, broken=after.by_case[case].broken() if after else {}) for case in self.cases]
        workers.run(tasks, found.by_case, lambda: None)
        return found

    def compile_first_configs(self, target: Target, *, may_disguise: bool) -> _Pass:
        """Host code that launches no kernel on CPU tensors is tried again, with tensors that pass for CUDA's."""
        plain = self._first_configs(self.compilers, target.arch, m.Mode(target, compile_only=True))
        if (plain.is_whole and plain.kernels_tried) or not may_disguise:
            return plain
        disguised = self._first_configs(self.compilers, target.arch, dataclasses.replace(plain.mode, as_cuda=True))
        if disguised.kernels_tried > plain.kernels_tried:
            return disguised
        self.compilers.start_afresh()
        return plain

    def run_first_configs(self, compiled: _Pass | None) -> _Pass:
        if self.device is not None:
            return self._first_configs(self.runners, self.device.device, m.Mode())
        mode = m.Mode() if compiled is None else dataclasses.replace(compiled.mode, compile_only=False)
        return self._first_configs(self.runners, "cpu", mode, compiled)

    def other_configs(self, workers: CheckWorkers, found: _Pass, after: _Pass | None = None) -> None:
        """Adds the rest of each space to a pass, but for the configs that have failed in the pass before."""
        kernels = [kernel for answers in found.by_case.values() for kernel in answers.kernels.values()]
        for kernel in kernels:
            if kernel.is_drawn:
                name = kernel.kernel_key.kernel
                raise BadInput(f"{name} has too many configs to put to `where`: make the grid smaller, or list them")
        total = sum(kernel.space.size for kernel in kernels)
        if total > MAX_CONFIGS:
            raise BadInput(f"that is {total:,} configs, and the limit is {MAX_CONFIGS:,}: check fewer cases or configs")
        size = max(1, min(_LARGEST_BATCH, total // self._cores))
        tasks = []
        for case, answers in found.by_case.items():
            broken = (after or found).by_case[case].broken()
            for key, kernel in answers.kernels.items():
                left = [c for c in kernel.space if (key, c) not in answers.checked and c not in broken.get(key, ())]
                batches = (tuple(left[start : start + size]) for start in range(0, len(left), size))
                tasks += [m.Check(case, found.mode, key, batch, broken) for batch in batches]
        doing = f"compiling for {found.place}" if found.mode.compile_only else "running"
        finished = itertools.accumulate(len(task.configs) for task in tasks)
        wanted = sum(len(task.configs) for task in tasks)
        workers.run(tasks, found.by_case, lambda: self.progress(f"{doing}: {next(finished)}/{wanted} configs"))


def _absent_target(arch: str) -> Target:
    known = arch_of(arch) or ""
    if not known.startswith(("sm_", "gfx")):
        raise BadInput(f"with no such device here, check can compile for sm_NN or gfxNNN only, not for {arch}")
    return Target(arch, known, Fields())


def _compile_and_run(check: _Check, arch: str | None, *, all_configs: bool) -> tuple[_Pass | None, _Pass]:
    """Kernels are compiled for an ``arch`` that is not here, and for the default one if the CPU can't judge them."""
    compiled = ran = None
    if arch is not None and arch_of(arch) != "cpu" and not (check.device and check.device.matches(arch)):
        target = _absent_target(arch)
        if target.shared_bytes is None:
            check.note(
                f"tunefleet does not know {target.arch}, so it can't tell whether a config fits its shared memory. "
                "If nothing compiles, check the name."
            )
        compiled = check.compile_first_configs(target, may_disguise=True)
        if not compiled.kernels_tried:
            raise _why_nothing(compiled, f"no kernel could be compiled for {arch}")
    elif check.device is None:
        ran = check.run_first_configs(None)
        was_interpreted = any(checked.interpreted for checked in ran.all_checked())
        if not ran.is_whole or (all_configs and was_interpreted):
            attempt = check.compile_first_configs(_absent_target(_DEFAULT_ARCH), may_disguise=not ran.is_whole)
            if attempt.kernels_tried:
                check.note(f"No GPU is in use, so kernels are compiled for {_DEFAULT_ARCH}. --arch names another.")
                compiled, ran = attempt, None
    elif all_configs and check.device is not None and check.device.arch.startswith(("sm_", "gfx")):
        with contextlib.suppress(TunefleetError):  # It only fills the cache, on all cores. The device is the judge.
            check.other_configs(check.compilers, check.compile_first_configs(check.device, may_disguise=True))
    if compiled is not None and all_configs:
        check.other_configs(check.compilers, compiled)
    ran = ran or check.run_first_configs(compiled)
    if all_configs:
        check.other_configs(check.runners, ran, compiled if check.device is None else None)
    return compiled, ran


def _why_nothing(found: _Pass, headline: str) -> TunefleetError:
    if error := next((answers.error for answers in found.by_case.values() if answers.error), None):
        return BadInput(error)
    reasons = [*(each.why_not for each in found.all_checked()), *(each.stopped for each in found.by_case.values())]
    reason = next(filter(None, reasons), "it calls no kernel that has a config")
    return (BadInput if found.mode.compile_only else Unavailable)(f"{headline}: {reason}")


def _kernel_checks(found: _Pass, listed_by: _Pass) -> Iterator[KernelCheck]:
    """``listed_by`` has the kernels that this pass may have stopped short of."""
    for case, answers in found.by_case.items():
        for key, kernel in {**listed_by.by_case[case].kernels, **answers.kernels}.items():
            checked = answers.checked.get((key, kernel.first)) or m.Checked(key, kernel.first, None, answers.stopped)
            outcome = checked.outcome or Outcome(Status.OK)
            status = COMPILED if found.mode.compile_only and outcome.status is Status.OK else outcome.status.value
            yield KernelCheck(
                kernel=key.kernel,
                case=case.params,
                key=key.key,
                configs=kernel.space.size,
                config=kernel.first,
                ran_on=found.ran_on(checked),
                status=NOT_RUN if checked.outcome is None else status,
                message=outcome.message or checked.why_not or ("" if checked.verified else _NO_REFERENCE),
                registers=outcome.resources.registers,
                shared_bytes=outcome.resources.shared_bytes,
                spills=outcome.resources.spills,
            )


def _config_check(case: Case, key: p.KernelKey, config: Config, compiled: _Pass | None, ran: _Pass) -> ConfigCheck:
    """A failure to compile outranks the run's result."""
    compile_ = compiled and compiled.by_case[case].checked.get((key, config))
    answers = ran.by_case[case]
    run = answers.checked.get((key, config))
    built = compile_.outcome if compile_ else None
    result = run.outcome if run and (built is None or built.status is Status.OK) else None
    if result is not None:
        status, message = result.status.value, result.message
        if compiled is not None and built is None and result.status is Status.OK:
            reason = (compile_ and compile_.why_not) or compiled.by_case[case].stopped or "the kernel was not called"
            message = f"it was not compiled for {compiled.place}: {reason}"
    elif built is not None and built.status is not Status.OK:
        status, message = built.status.value, built.message
    else:
        status = NOT_RUN if built is None else COMPILED
        message = (run and run.why_not) or answers.stopped or answers.error or "the run did not call this kernel"
    used = built.resources if built else result.resources if result else Resources()
    return ConfigCheck(
        kernel=key.kernel,
        case=case.params,
        key=key.key,
        config=config,
        status=status,
        message=message,
        registers=used.registers,
        spills=used.spills,
        shared_bytes=used.shared_bytes,
        ran_on="" if result is None else ran.ran_on(run),
        verified=result is not None and run is not None and run.verified,
    )


def _config_checks(compiled: _Pass | None, ran: _Pass) -> Iterator[ConfigCheck]:
    for case, answers in ran.by_case.items():
        kernels = {**answers.kernels, **(compiled.by_case[case].kernels if compiled else {})}
        for key, kernel in kernels.items():
            yield from (_config_check(case, key, config, compiled, ran) for config in kernel.space)


def _cases_of(workload: Any, cases: Iterable[Mapping[str, Any]] | None, sources: Sources, check: _Check) -> list[Case]:
    if not is_recording(workload):
        address = add_workload(sources, workload)
        listed = [{}] if cases is None else [cases] if isinstance(cases, Mapping) else cases
        return [make_case(address, params) for params in listed]
    recorded = RecordedCases()
    added = list(recorded.add(sources, workload, most=1, ray=False))
    for finding in recorded.skipped:
        check.note(str(finding))
    for finding in recorded.untunable:
        check.skip(str(finding))
    return added


_Cases = Iterable[Mapping[str, Any]] | None


@overload
def check(
    workload: Any, cases: _Cases = ..., arch: str | None = ..., *, all_configs: Literal[True], **options: Any
) -> SpaceCheck: ...
@overload
def check(workload: Any, cases: _Cases = ..., arch: str | None = ..., **options: Any) -> Rows[KernelCheck]: ...
def check(
    workload: Any,
    cases: _Cases = None,
    arch: str | None = None,
    *,
    all_configs: bool = False,
    note: Callable[[str], None] = lambda message: None,
    progress: Callable[[str], None] = lambda text: None,
    **options: Any,
) -> Rows[KernelCheck] | SpaceCheck:
    """Runs each kernel's first config against the reference, or with ``all_configs`` its whole space.

    They run on this host's accelerator, or else on its CPU. For an ``arch`` that is not here, they are compiled too.

    Args:
        workload, cases: as for ``tune``.
        note: is given each message for the user, such as why a kernel can't be tuned.
        progress: is given a few words on how far the check has come.
        options: ``timeout``, ``compile_workers`` and ``verbose``.
    """
    script_guard.stop_if_importing()
    given = Options.of(**options)
    setup = p.Setup(Sources(), timeout_s=given.timeout, verbose=given.verbose)
    with contextlib.ExitStack() as stack:
        job = _Check(setup, stack, note, cores=given.compile_workers or host_info.usable_cores())
        job.progress = progress
        listed = _cases_of(workload, cases, setup.sources, job)
        job.open_runners(may_use_accelerator=arch is None or arch_of(arch) != "cpu")
        job.cases = job.runners.crossed_with_grid(listed)
        compiled, ran = _compile_and_run(job, arch, all_configs=all_configs)
    passes = [ran] if compiled is None else [ran, compiled]
    errors = list(dict.fromkeys(answers.error for each in passes for answers in each.by_case.values() if answers.error))
    if errors and (not all_configs or compiled is None):
        raise BadInput(errors[0])
    if not any(each.kernels_tried for each in passes) and not ran.is_whole:
        raise _why_nothing(ran, "no kernel can be checked on this host")
    for stopped in (each.stopped for each in (compiled or ran).by_case.values() if each.stopped):
        job.skip(f"Some kernels may not have been found: {stopped}")
    if all_configs:
        target = job.device if compiled is None else compiled.mode.target
        configs = list(_config_checks(compiled, ran))
        return SpaceCheck(target.arch if target else None, configs, job.notes, errors, job.unchecked)
    return Rows(row for each in passes for row in _kernel_checks(each, compiled or ran))
