"""The scheduler's view of its workers: who has joined, and what each is doing."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from tunefleet.backends.registry import BACKENDS
from tunefleet.model import Config, Target
from tunefleet.scheduler.state.pending_trial import PendingTrial
from tunefleet.scheduler.state.study import Study
from tunefleet.scheduler.state.target import TargetState
from tunefleet.scheduler.state.trial_queue import module_of
from tunefleet.workers import protocol as p

MODULES_KEPT = 16  # A device keeps a child for each of this many workload modules. Another one costs an import.


def can_compile_for(hello: p.Hello, target: Target) -> bool:
    """Whether a worker can compile some of a target's kernels. Code for a CPU needs that very model."""
    if target.arch == "cpu" and hello.cpu != target.device:
        return False
    differing = _differing_tools(hello, target)
    if not differing:
        return True
    if differing.difference(*((*each.packages, *each.tools) for each in BACKENDS.values())):
        return False  # Python, say
    installed = {name for name, each in BACKENDS.items() if not target.toolchain.keys().isdisjoint(each.packages)}
    return bool(installed - backends_beyond(hello, target))


def backends_beyond(hello: p.Hello, target: Target) -> frozenset[str]:
    """The backends for which a worker lacks the target's own compilers. Triton needs no nvcc, for example."""
    differing = _differing_tools(hello, target)
    return frozenset(name for name, each in BACKENDS.items() if differing.intersection((*each.packages, *each.tools)))


def _differing_tools(hello: p.Hello, target: Target) -> set[str]:
    """No compile depends on the build of torch."""
    tools = (name for name in target.toolchain if not name.startswith("torch"))
    return {name for name in tools if hello.toolchain.get(name) != target.toolchain[name]}


@dataclass(eq=False)
class Assignment:
    """A task on a worker, until the worker replies ``Done`` or is lost. The dispatcher makes it; replies change it."""

    number: int
    task: p.Task
    state: TargetState  # of the target that the task is for
    sent_s: float
    heard_s: float  # when the latest reply came, or else when it was sent
    study: Study | None = None  # of a `Measure` or a `Final`
    trials: dict[Config, PendingTrial] = field(default_factory=dict)  # those of a `Measure` that have no reply yet
    first_attempt: bool = False  # Its trials are new, so each may turn out to need a compile.
    calibration: bool = False  # It is a `Final` that is held only to see how long one takes.
    answered: bool = False  # The task's one result is in, so another is ignored and the task is not run again.
    cancelled: bool = False
    had_worker_error: bool = False

    def take_trial(self, config: Config) -> PendingTrial | None:
        """The trial that a reply is about. None if the reply is a duplicate, or the trial is no longer wanted."""
        trial = self.trials.pop(config, None)
        return trial if trial is not None and trial.wanted else None

    def mark_heard(self, now_s: float) -> None:
        self.heard_s = now_s

    def mark_answered(self) -> None:
        self.answered = True

    def mark_cancelled(self) -> None:
        self.cancelled = True

    def mark_worker_error(self) -> None:
        self.had_worker_error = True


@dataclass(eq=False)
class Worker:
    """One worker, with the evidence that the machine has gathered against it."""

    name: str
    hello: p.Hello
    state: TargetState | None  # of a device's target; None for a worker that only compiles
    error_streak: list[str | None] = field(default_factory=list)  # the workload of each error since a clean task
    disagreements: int = 0  # configs that failed here and then passed on another device
    recent_modules: list[str] = field(default_factory=list)  # of the workloads that it has run, the latest last

    def note_workload(self, workload: str) -> None:
        module = module_of(workload)
        self.recent_modules = [*(other for other in self.recent_modules if other != module), module][-MODULES_KEPT:]

    def add_error(self, workload: str | None) -> None:
        self.error_streak.append(workload)

    def clear_errors(self) -> None:
        self.error_streak = []

    def add_disagreement(self) -> None:
        self.disagreements += 1


class Workers:
    """The workers in the job. Each is either idle or has one assignment. The machine and its dispatcher change it."""

    def __init__(self) -> None:
        self.by_name: dict[str, Worker] = {}  # in the order that they joined
        self.idle: dict[str, Worker] = {}  # the longest idle first
        self.assignments: dict[str, Assignment] = {}  # by the worker's name

    def __iter__(self) -> Iterator[Worker]:
        return iter(self.by_name.values())

    def add(self, worker: Worker) -> None:
        self.by_name[worker.name] = worker
        self.idle[worker.name] = worker

    def assign(self, worker: Worker, assignment: Assignment) -> None:
        del self.idle[worker.name]
        self.assignments[worker.name] = assignment
        if workload := p.workload_of(assignment.task):
            worker.note_workload(workload)

    def release(self, worker: Worker) -> Assignment | None:
        """Makes the worker idle. Returns what it was doing."""
        self.idle[worker.name] = worker
        return self.assignments.pop(worker.name, None)

    def remove(self, worker: Worker) -> None:
        """It must have been released."""
        del self.by_name[worker.name]
        del self.idle[worker.name]
