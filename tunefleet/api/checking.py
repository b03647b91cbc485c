"""``tunefleet check``: runs each of a workload's kernels once, with no store and no scheduler."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tunefleet.api.recordings import RecordedCases, is_recording
from tunefleet.api.workloads import add_workload, make_case
from tunefleet.backends.registry import BACKENDS
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Case, Config, Fields, Key, Record, Status, Target, arch_of
from tunefleet.scheduler.options import Options
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.replay.shipping import is_recorded, split_address
from tunefleet.workers.sources import Sources
from tunefleet.workers.supervision.forkserver import ForkServer
from tunefleet.workers.supervision.host import CPU
from tunefleet.workers.supervision.supervisor import Supervisor


@dataclass(frozen=True)
class KernelCheck(Record):
    """How one kernel did with its first config, on one case and in one place."""

    kernel: str
    case: Fields
    key: Key
    configs: int  # the size of its space
    config: Config
    ran_on: str
    status: str  # a trial's status, or "compiled"
    message: str
    registers: int | None
    shared_bytes: int | None


class _Worker:
    """Holds one supervisor, its fork server, and the replies to its latest task, which runs on the caller's thread."""

    def __init__(
        self, setup: p.Setup, device: int, *, note: Callable[[str], None], environment: Mapping[str, str] | None = None
    ) -> None:
        self._note = note
        self._server = ForkServer(setup.sources.preload, setup.verbose, environment)
        self._replies: list[Any] = []
        self._supervisor = Supervisor(self._server, setup, device=device, emit=self._replies.append)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._supervisor.close()
        self._server.close()

    def target(self) -> Target | None:
        """None if its device can't be used."""
        identified = self._supervisor.identify()
        return identified.hello.target if isinstance(identified, p.Identified) else None

    def run(self, cases: Sequence[Case], *, ran_on: str, compile_for: str | None = None) -> Iterator[KernelCheck]:
        for case in self._crossed_with_grid(cases):
            task = p.Check(case, compile_for)
            for reply in self._ask(task):
                if isinstance(reply, p.Checked):
                    yield _kernel_check(task, reply, ran_on)

    def _crossed_with_grid(self, cases: Sequence[Case]) -> list[Case]:
        """The cases that ``tune`` would make of these, which are all of one workload or recording."""
        if not cases or is_recorded(cases[0].workload):
            return list(cases)
        replies = self._ask(p.Inspect(Case(cases[0].workload, Fields())))
        (signature,) = (reply for reply in replies if isinstance(reply, p.Signature))
        return list(dict.fromkeys(each for case in cases for each in signature.cases(case.params)))

    def _ask(self, task: p.Task) -> list[Any]:
        """Returns the replies, once it has passed on their notes and raised their errors."""
        self._replies.clear()
        self._supervisor.run(task)
        for reply in self._replies:
            if isinstance(reply, p.Note):
                self._note(reply.message)
            elif isinstance(reply, p.WorkloadError) and is_recorded(reply.case.workload):
                self._note(f"{split_address(reply.case.workload)[1]} is skipped: {reply.message}")
            elif isinstance(reply, p.WorkloadError) and reply.exit_code == BadInput.exit_code:
                raise BadInput(reply.message)
            elif isinstance(reply, p.WorkloadError | p.WorkerError):
                raise Unavailable(reply.message)
        return list(self._replies)


def _kernel_check(task: p.Check, checked: p.Checked, ran_on: str) -> KernelCheck:
    outcome = checked.outcome
    message = outcome.message
    if not message and not checked.verified:
        message = "no reference, so winners will be unverified"
    return KernelCheck(
        kernel=checked.kernel_key.kernel,
        case=task.case.params,
        key=checked.kernel_key.key,
        configs=checked.configs,
        config=checked.config,
        ran_on=ran_on,
        status="compiled" if task.arch and outcome.status is Status.OK else outcome.status.value,
        message=message,
        registers=outcome.resources.registers,
        shared_bytes=outcome.resources.shared_bytes,
    )


def _check_on_cpu(setup: p.Setup, cases: Sequence[Case], note: Callable[[str], None]) -> list[KernelCheck]:
    """Kernels run in their compiler's interpreter, where it has one."""
    ran_on = "cpu"
    environment: dict[str, str] = {}
    for backend in BACKENDS.values():
        environment.update(backend.interpreter_variables)
        if backend.interpreter_variables and backend.name in setup.sources.preload:
            ran_on = f"{backend.title}'s interpreter"
    with _Worker(setup, CPU, note=note, environment=environment) as worker:
        return list(worker.run(cases, ran_on=ran_on))


def check(
    workload: Any,
    cases: Sequence[Mapping[str, Any]],
    arch: str | None = None,
    *,
    note: Callable[[str], None] = lambda message: None,
    **options: Any,
) -> list[KernelCheck]:
    """Runs on this host's accelerator, or else on its CPU. For an ``arch`` that is not here, it also compiles.

    ``note`` is given each message for the user, such as why a kernel can't be tuned.
    """
    note = functools.cache(note)  # Every case and every worker may say the same.
    checked = Options.of(**options)
    sources = Sources()
    if is_recording(workload):
        recorded = RecordedCases()
        listed = list(recorded.add(sources, workload, most=1, ray=False))
        for finding in recorded.skipped:
            note(str(finding))
    else:
        address = add_workload(sources, workload)
        listed = [make_case(address, params) for params in cases]
    setup = p.Setup(sources, timeout_s=checked.timeout, verbose=checked.verbose)
    compile_for = None if arch is None else arch_of(arch)
    target: Target | None = None
    found: list[KernelCheck] = []
    if host_info.may_have_accelerator() and compile_for != "cpu":
        with _Worker(setup, device=0, note=note) as worker:
            target = worker.target()
            if target is not None:
                found += worker.run(listed, ran_on=target.device)
    arch_is_absent = arch is not None and compile_for != "cpu" and not (target and target.matches(arch))
    if arch_is_absent and not (compile_for or "").startswith(("sm_", "gfx")):
        raise BadInput(f"with no such device here, check can compile for sm_NN or gfxNNN only, not for {arch}")
    if target is None:
        found += _check_on_cpu(setup, listed, note)
    if arch_is_absent:
        with _Worker(setup, CPU, note=note) as worker:
            compiled = list(worker.run(listed, ran_on=str(compile_for), compile_for=compile_for))
        if not compiled:
            raise BadInput(
                f"--arch compiles Triton kernels for a device that is not here, and {workload} launches none"
            )
        found += compiled
    return found
