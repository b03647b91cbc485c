"""``tunefleet check``."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.api.workloads import add_workload, make_case
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Config, Fields, Key, Record, Status, Target, arch_of
from tunefleet.scheduler.options import Options
from tunefleet.workers import host_info
from tunefleet.workers import protocol as p
from tunefleet.workers.sources import Sources
from tunefleet.workers.supervision.forkserver import ForkServer
from tunefleet.workers.supervision.host import CPU
from tunefleet.workers.supervision.supervisor import Supervisor


@dataclass(frozen=True)
class KernelCheck(Record):
    kernel: str
    case: Fields
    key: Key
    configs: int
    config: Config
    ran_on: str
    status: str  # a trial's status, or "compiled"
    message: str
    registers: int | None
    shared_bytes: int | None


@contextlib.contextmanager
def _worker(setup: p.Setup, device: int, interpret: bool = False) -> Iterator[tuple[Supervisor, list[Any]]]:
    server = ForkServer(setup.sources.preload, setup.verbose, {"TRITON_INTERPRET": "1"} if interpret else None)
    replies: list[Any] = []
    supervisor = Supervisor(server, setup, device, replies.append)
    try:
        yield supervisor, replies
    finally:
        supervisor.close()
        server.close()


def _run(worker: tuple[Supervisor, list[Any]], tasks: Sequence[p.Check], place: str) -> Iterator[KernelCheck]:
    supervisor, replies = worker
    for task in tasks:
        replies.clear()
        supervisor.run(task)
        for reply in replies:
            if isinstance(reply, p.WorkloadError | p.WorkerError):
                raise (BadInput if getattr(reply, "exit_code", 3) == 2 else Unavailable)(reply.message)
            if isinstance(reply, p.Checked):
                outcome, used = reply.outcome, reply.outcome.resources
                status = "compiled" if task.arch and outcome.status is Status.OK else outcome.status.value
                message = outcome.message or ("" if reply.verified else "no reference, so winners will be unverified")
                about = (
                    reply.kernel_key.kernel,
                    task.case.params,
                    reply.kernel_key.key,
                    reply.configs,
                    reply.config,
                    place,
                )
                yield KernelCheck(*about, status, message, used.registers, used.shared_bytes)


def check(
    workload: Any, cases: Sequence[Mapping[str, Any]], arch: str | None = None, **options: Any
) -> list[KernelCheck]:
    checked = Options.of(**options)
    sources = Sources()
    address = add_workload(sources, workload)
    listed = [make_case(address, params) for params in cases]
    setup = p.Setup(sources, checked.timeout, verbose=checked.verbose)
    compile_for = None if arch is None else arch_of(arch)
    target: Target | None = None
    found: list[KernelCheck] = []
    if host_info.may_have_accelerator() and compile_for != "cpu":
        with _worker(setup, 0) as worker:
            if isinstance(identified := worker[0].identify(), p.Identified) and (target := identified.hello.target):
                found += _run(worker, [p.Check(case) for case in listed], target.device)
    wanted = arch is not None and compile_for != "cpu" and not (target and target.matches(arch))
    if wanted and not (compile_for or "").startswith(("sm_", "gfx")):
        raise BadInput(f"with no such device here, check can compile for sm_NN or gfxNNN only, not for {arch}")
    if target is None:
        place = "Triton's interpreter" if "triton" in sources.preload else "cpu"
        with _worker(setup, CPU, interpret=True) as worker:
            found += _run(worker, [p.Check(case) for case in listed], place)
    if wanted:
        with _worker(setup, CPU) as worker:
            compiled = list(_run(worker, [p.Check(case, compile_for) for case in listed], str(compile_for)))
        if not compiled:
            raise BadInput(
                f"--arch compiles Triton kernels for a device that is not here, and {workload} launches none"
            )
        found += compiled
    return found
