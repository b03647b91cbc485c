"""Supervises ``tunefleet check``: shares its tasks among children, and turns a child's death into a config's result."""

from __future__ import annotations

import dataclasses
import queue
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Self

from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Case, Config, Fields, Status, Target
from tunefleet.workers import blame
from tunefleet.workers import check_messages as m
from tunefleet.workers import protocol as p
from tunefleet.workers.blame import ChildState, Death
from tunefleet.workers.replay.shipping import is_recorded, split_address
from tunefleet.workers.supervision.children import Children, error_for
from tunefleet.workers.supervision.forkserver import ForkServer
from tunefleet.workers.supervision.host import CPU

_DEATHS_WHILE_LISTING = 4
_TOO_SLOW = "it hangs, or is too slow on a CPU: use smaller sizes, or raise --timeout"
_TIMEOUTS_TO_GIVE_UP = 2  # on a CPU, with no config of the kernel passing


@dataclass
class Answers:
    """All that the children have said of one case, in one mode."""

    kernels: dict[p.KernelKey, m.Found] = field(default_factory=dict)
    checked: dict[tuple[p.KernelKey, Config], m.Checked] = field(default_factory=dict)
    stopped: str = ""  # why the case could not be taken to its end
    error: str = ""  # the same, if the workload is at fault

    def broken(self) -> dict[p.KernelKey, frozenset[Config]]:
        failed = [each for each in self.checked.values() if each.outcome and each.outcome.status is not Status.OK]
        return {key: frozenset(each.config for each in failed if each.kernel_key == key) for key in self.kernels}

    def is_too_slow(self, kernel_key: p.KernelKey) -> bool:
        own = [each for each in list(self.checked.values()) if each.kernel_key == kernel_key]
        timeouts = sum(each.why_not == _TOO_SLOW for each in own)
        return timeouts >= _TIMEOUTS_TO_GIVE_UP and not any(each.outcome for each in own)


class CheckWorkers:
    """Holds a fork server, and up to ``count`` workers that start their children when they first get a task."""

    def __init__(
        self,
        setup: p.Setup,
        device: int,
        *,
        count: int,
        note: Callable[[str], None],
        skip: Callable[[str], None],
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self._note = note
        self._skip = skip  # It is told of each kernel that can't be checked.
        self._on_cpu = device == CPU
        self._server = ForkServer(setup.sources.preload, setup.verbose, environment)
        self._workers = [Children(self._server, setup, device) for _ in range(count)]
        self._idle: queue.LifoQueue[Children] = queue.LifoQueue()  # The last to be used has its imports done.
        for worker in reversed(self._workers):
            self._idle.put(worker)
        self._threads = ThreadPoolExecutor(count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for worker in self._workers:
            worker.cancel()
        self._threads.shutdown(cancel_futures=True)
        self.start_afresh()
        self._server.close()

    def start_afresh(self) -> None:
        """For a change of mode."""
        for worker in self._workers:
            worker.close()

    def target(self) -> Target | None:
        """None if the device can't be used."""
        heard: list[Any] = []
        self._workers[0].attempt(p.Identify(), heard.append)
        return next((reply.hello.target for reply in heard if isinstance(reply, p.Identified)), None)

    def crossed_with_grid(self, cases: list[Case]) -> list[Case]:
        """The cases that ``tune`` would make of these, which are all of one workload or recording."""
        if not cases or is_recorded(cases[0].workload):
            return cases
        heard: list[Any] = []
        task = p.Inspect(Case(cases[0].workload, Fields()))
        if death := self._workers[0].attempt(task, heard.append):
            heard.append(error_for(death, task.case))
        for reply in heard:
            if isinstance(reply, p.WorkloadError | p.WorkerError):
                raise _as_exception(reply)
        (signature,) = (reply for reply in heard if isinstance(reply, p.Signature))
        return list(dict.fromkeys(each for case in cases for each in signature.cases(case.params)))

    def run(self, tasks: Iterable[m.Check], answers: Mapping[Case, Answers], on_done: Callable[[], None]) -> None:
        """Adds the tasks' results to their cases' answers."""
        for _ in self._threads.map(lambda task: self._on_any_worker(task, answers[task.case]), tasks):
            on_done()

    def _on_any_worker(self, task: m.Check, answers: Answers) -> None:
        worker = self._idle.get()
        try:
            if task.kernel_key is None:
                self._list_kernels(worker, task, answers)
            else:
                self._check_configs(worker, task, task.kernel_key, answers)
        finally:
            self._idle.put(worker)

    def _list_kernels(self, worker: Children, task: m.Check, answers: Answers) -> None:
        """If a first config kills the child, the next child passes over it."""
        for _ in range(_DEATHS_WHILE_LISTING):
            death, tried = self._attempt(worker, task, answers)
            if death is not None and tried is None:
                self._note_death_of_case(task, death, answers)
            if death is None or tried is None or (death.late and self._is_interpreting(task)):
                return
            task = dataclasses.replace(task, broken={**task.broken, **answers.broken()})

    def _check_configs(self, worker: Children, task: m.Check, kernel_key: p.KernelKey, answers: Answers) -> None:
        most = len(task.configs)
        while pending := [config for config in task.configs if (kernel_key, config) not in answers.checked]:
            if answers.is_too_slow(kernel_key):
                return _leave_untried(answers, kernel_key, pending, _TOO_SLOW)
            was_fresh = worker.state is ChildState.FRESH
            death, _ = self._attempt(worker, dataclasses.replace(task, configs=tuple(pending[:most])), answers)
            done = [
                answers.checked[kernel_key, config] for config in pending if (kernel_key, config) in answers.checked
            ]
            if not done and death is not None and most > 1:
                most = 1  # It died in a group of compiles, which are now done one by one.
            elif not done:
                reason = death.cause if death else answers.error or answers.stopped or "the kernel was not called again"
                return _leave_untried(answers, kernel_key, pending, reason)
            elif _failed_while_running(task, done[-1]):
                worker.replace()
                if not was_fresh or len(done) > 1:  # An earlier config may be the cause, so it gets a child to itself.
                    del answers.checked[kernel_key, done[-1].config]

    def _attempt(self, worker: Children, task: m.Check, answers: Answers) -> tuple[Death | None, m.Trying | None]:
        """Returns how the child died, if it did, and the config that was to blame."""
        heard: list[Any] = []
        death = worker.attempt(
            task, heard.append, timeouts=len(task.configs) if task.mode.compile_only and task.configs else 1
        )
        worker.mark(ChildState.USED)
        trying = None
        for reply in heard:
            if isinstance(reply, m.Trying | m.Checked):
                trying = reply if isinstance(reply, m.Trying) else None
            self._keep(reply, answers)
        if death is not None and trying is not None:
            checked = m.Checked(trying.kernel_key, trying.config, blame.outcome_of(death))
            if death.late and self._is_interpreting(task):
                checked = dataclasses.replace(checked, outcome=None, why_not=_TOO_SLOW)
            self._keep(checked, answers)
        return death, trying

    def _is_interpreting(self, task: m.Check) -> bool:
        return self._on_cpu and not task.mode.compile_only

    def _keep(self, reply: Any, answers: Answers) -> None:
        match reply:
            case m.Found():
                answers.kernels.setdefault(reply.kernel_key, reply)
            case m.Checked():
                answers.checked.setdefault((reply.kernel_key, reply.config), reply)
            case m.Stopped():
                answers.stopped = reply.reason
            case m.Skipped():
                self._skip(reply.message)
            case p.Note():
                self._note(reply.message)
            case p.WorkloadError() if is_recorded(reply.case.workload):
                self._skip(f"{split_address(reply.case.workload)[1]} is skipped: {reply.message}")
            case p.WorkloadError() if reply.exit_code == BadInput.exit_code:
                answers.error = reply.message
            case p.WorkloadError() | p.WorkerError():
                raise _as_exception(reply)

    def _note_death_of_case(self, task: m.Check, death: Death, answers: Answers) -> None:
        if death.late and self._is_interpreting(task) and death.stage.name != "import":
            answers.stopped = _TOO_SLOW
        else:
            self._keep(p.WorkloadError(task.case, f"{task.case}: {death.cause}"), answers)


def _failed_while_running(task: m.Check, checked: m.Checked) -> bool:
    if task.mode.compile_only or checked.outcome is None or checked.outcome.status is Status.OK:
        return False
    return blame.state_after(checked.outcome.status) is ChildState.SPOILT


def _leave_untried(answers: Answers, kernel_key: p.KernelKey, configs: list[Config], reason: str) -> None:
    answers.checked.update({(kernel_key, config): m.Checked(kernel_key, config, None, reason) for config in configs})


def _as_exception(error: p.WorkloadError | p.WorkerError) -> Exception:
    is_bad_input = isinstance(error, p.WorkloadError) and error.exit_code == BadInput.exit_code
    return BadInput(error.message) if is_bad_input else Unavailable(error.message)
