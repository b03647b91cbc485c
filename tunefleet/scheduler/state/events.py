"""What goes into the state machine, and what comes out of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from tunefleet.model import Case, Config, Outcome, Target
from tunefleet.workers import protocol as p

if TYPE_CHECKING:
    from tunefleet.scheduler.state.study import Study


@dataclass(frozen=True)
class Joined:
    worker: str
    hello: p.Hello


@dataclass(frozen=True)
class Lost:
    worker: str
    reason: str


@dataclass(frozen=True)
class Replied:
    worker: str
    number: int
    reply: p.Reply


@dataclass(frozen=True)
class Opened:
    """Answers ``Open``, with the store's history in the studies."""

    target: Target
    studies: list[Study]


@dataclass(frozen=True)
class Tick:
    now_s: float  # since the job began


Event = Joined | Lost | Replied | Opened | Tick


@dataclass(frozen=True)
class Send:
    worker: str
    number: int
    task: p.Task


@dataclass(frozen=True)
class Cancel:
    worker: str
    number: int


@dataclass(frozen=True)
class Retire:
    worker: str
    reason: str


@dataclass(frozen=True)
class Open:
    target: Target
    described: list[p.Discovered]


@dataclass(frozen=True)
class Save:
    search: int
    config: Config
    outcome: Outcome
    first: bool = True  # False: a trial that had passed has now failed


@dataclass(frozen=True)
class Conclude:
    study: Study


@dataclass(frozen=True)
class Report:
    """A case's mistake, or the result of checking its winners together."""

    target: Target
    case: Case
    finding: p.WorkloadError | p.Confirmed


Instruction = Send | Cancel | Retire | Open | Save | Conclude | Report
