"""What goes into the state machine, and what comes out of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from tunefleet.findings import Finding
from tunefleet.model import Case, Config, Outcome, Target
from tunefleet.operations import OperationTime
from tunefleet.workers import protocol as p

if TYPE_CHECKING:
    from tunefleet.scheduler.state.study import Study

# Events, from the driver to the machine


@dataclass(frozen=True)
class Joined:
    """A worker is ready for tasks."""

    worker: str
    hello: p.Hello


@dataclass(frozen=True)
class Lost:
    """A worker has gone. Replies that still arrive from it are ignored."""

    worker: str
    reason: str


@dataclass(frozen=True)
class Replied:
    worker: str
    number: int  # of the task that it answers
    reply: p.Reply


@dataclass(frozen=True)
class Opened:
    """Answers ``Open``, with studies that hold what the store already knows."""

    target: Target
    studies: list[Study]


@dataclass(frozen=True)
class EarlierCasesWanted:
    """Answers ``Open`` when other jobs' cases have the same keys. ``Open`` comes again once they are discovered."""

    target: Target
    tasks: list[p.Discover]


@dataclass(frozen=True)
class PoolStatus:
    """Answers ``AskPool``."""

    settled: bool  # Every device that the pool knows of has answered.
    found: Collection[Target] = ()  # of every device that has answered, whether or not the job uses it
    unusable: Mapping[str, str] = field(default_factory=dict)  # why, for each worker that is not in use
    present: Collection[Target] = ()  # those of which a shared cluster has devices, whoever is using them
    busy: Sequence[str] = ()  # names devices that the job should use, and that other work has held all along
    passed_over: Sequence[str] = ()  # the same, for devices that are probably like those that the job has used
    growing: bool = False  # The cluster is starting nodes, and the job has asked for some.

    def has_prospects(self, targets: Collection[Target]) -> bool:
        """Whether a job with these targets and no device is in a queue for one."""
        return bool(self.busy) or self.growing or any(target in self.present for target in targets)


@dataclass(frozen=True)
class CompilesBegun:
    """The job takes over compiles from its head start. It comes in the first step, after the workers have joined."""

    target: Target
    running: Mapping[str, tuple[int, Sequence[p.CompileNeeded]]]  # each worker's task: its number and its builds
    queued: Sequence[p.CompileNeeded]


@dataclass(frozen=True)
class Tick:
    """The machine's only source of time."""

    now_s: float  # since the job began


Event = Joined | Lost | Replied | Opened | EarlierCasesWanted | PoolStatus | CompilesBegun | Tick


# Instructions, from the machine to the driver


@dataclass(frozen=True)
class Send:
    worker: str
    number: int  # unique in the job, so that a late reply to an earlier task can be recognised
    task: p.Task


@dataclass(frozen=True)
class Cancel:
    """Kill a task. The worker stays, and is busy until it replies ``Done``."""

    worker: str
    number: int


@dataclass(frozen=True)
class Retire:
    """Take a worker out of the job."""

    worker: str
    reason: str


@dataclass(frozen=True)
class Open:
    """Plan a target's studies from its cases, and answer with ``Opened`` or ``EarlierCasesWanted``."""

    target: Target
    discovered: list[p.Discovered]
    earlier: Mapping[Case, p.Discovered | p.WorkloadError] | None = None  # None: they have not been asked for


@dataclass(frozen=True)
class Save:
    """Store a trial."""

    search: int  # the id of the search's row
    config: Config
    outcome: Outcome
    first: bool = True  # False: a trial that had passed has now failed


@dataclass(frozen=True)
class Conclude:
    """Store the result of a study that has closed."""

    study: Study


@dataclass(frozen=True)
class SaveOperation:
    """Store the time of a case whose studies have all closed. It comes after their ``Conclude``."""

    time: OperationTime
    finding: Finding | None = None  # that it has slowed down


@dataclass(frozen=True)
class Report:
    """Keep for the job's result: why a case can't be tuned, or how its winners did together."""

    target: Target
    case: Case
    finding: p.WorkloadError | p.Confirmed


@dataclass(frozen=True)
class AskPool:
    """Answer with ``PoolStatus``, once the instructions before this one have been performed."""


@dataclass(frozen=True)
class Tell:
    """Show the user a note."""

    message: str


@dataclass(frozen=True)
class EndJob:
    """The job has done all that it can."""

    unavailable: tuple[str, ...] = ()  # a message for each part that was left undone for lack of a device
    passed_over: tuple[str, ...] = ()  # a message for each busy device that may have been of another model


Instruction = Send | Cancel | Retire | Open | Save | Conclude | SaveOperation | Report | AskPool | Tell | EndJob
