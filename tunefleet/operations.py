"""The time of a whole operation, with all that makes it true."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass

from tunefleet.model import Answer, Case, Config, Fields, Key, Operation, Target, Timing
from tunefleet.wording import shown_name


@dataclass(frozen=True)
class Part:
    """One kernel that an operation calls, at one key, and the winner that it ran with."""

    kernel: str
    fingerprint: str
    key: Key
    config: Config


@dataclass(frozen=True)
class OperationTime:
    """What one case took with the winners of all its kernels, and the other times from the same round."""

    case: Case
    target: Target
    params: Fields  # the case's parameters, with the workload's defaults filled in
    inputs: str  # fingerprint of the input builder
    function: str  # fingerprint of the workload's function
    job_timer: str  # the method that its job asked for; `timing` has the one that it needed
    parts: tuple[Part, ...]
    timing: Timing
    baseline_us: float | None
    default_us: float | None  # with each kernel's default config
    controls_us: tuple[float, ...]
    card: str  # the physical device
    alarm: str = ""  # "regression" or "slow_device", if a sweep found it slower than before

    def shown(self) -> Operation:
        return Operation(
            workload=shown_name(self.case.workload),
            case=self.case.params,
            target=self.target,
            time_us=self.timing.time_us,
            timer=self.timing.timer,
            default_us=self.default_us,
            baseline_us=self.baseline_us,
        )


def with_operations(answers: Iterable[Answer], times: Iterable[OperationTime]) -> list[Answer]:
    """The answers, each with the operations that ran its config on its key."""
    by_winner = collections.defaultdict(list)
    for time in times:
        for part in time.parts:
            by_winner[time.target, part.kernel, part.key, part.config].append(time.shown())
    answered = []
    for answer in answers:
        found = by_winner.get((answer.target, answer.kernel, answer.key, answer.config))
        answered.append(dataclasses.replace(answer, operations=tuple(found)) if found else answer)
    return answered
