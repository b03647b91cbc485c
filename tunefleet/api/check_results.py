"""What ``tunefleet check`` gives back."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

from tunefleet.model import Config, Fields, Key, Record
from tunefleet.rows import Tabular
from tunefleet.wording import count, one_line

COMPILED = "compiled"  # for a GPU that is not here, and not run
NOT_RUN = "not_run"  # and not compiled either
NO_FAULT = ("ok", COMPILED, NOT_RUN)
_FAULTS_LISTED = 20


@dataclass(frozen=True)
class KernelCheck(Record):
    """How one kernel did with its first config, on one case and in one place."""

    kernel: str
    case: Fields
    key: Key
    configs: int  # the size of its space
    config: Config
    ran_on: str
    status: str  # a trial's status, `COMPILED` or `NOT_RUN`
    message: str
    registers: int | None
    shared_bytes: int | None
    spills: int | None = None


@dataclass(frozen=True)
class ConfigCheck(Record):
    """How one config did on one case."""

    kernel: str
    case: Fields
    key: Key
    config: Config
    status: str  # a trial's status, `COMPILED` or `NOT_RUN`
    message: str  # the fault, or why it was not run
    registers: int | None
    spills: int | None  # 32-bit words for each thread
    shared_bytes: int | None
    ran_on: str  # empty if it was not run
    verified: bool  # Its result was compared with a reference, and not only with another config's.


@dataclass(frozen=True)
class SpaceCheck(Record, Tabular):
    """The result of ``check(all_configs=True)``."""

    arch: str | None  # that the configs were compiled for
    configs: list[ConfigCheck]
    notes: list[str] = field(default_factory=list)  # what was left out, and why
    errors: list[str] = field(default_factory=list)  # faults that are no single config's
    unchecked: list[str] = field(default_factory=list)  # those notes that mean a kernel may be missing from `configs`

    def _lists(self) -> dict[str, list[ConfigCheck]]:
        return {"configs": self.configs}

    @property
    def exit_code(self) -> int:
        return int(bool(self.errors) or any(each.status not in NO_FAULT for each in self.configs))

    def assert_ok(self, allow: Collection[str] = ()) -> None:
        """Raises ``AssertionError`` unless every config ran and was right, or has one of the statuses in ``allow``.

        A kernel that was skipped, or may not have been found, counts as ``not_run``.
        """
        __tracebackhide__ = True  # pytest then shows the caller's line.
        allowed = {"ok", *([allow] if isinstance(allow, str) else allow)}
        others = [each for each in self.configs if each.status not in allowed]
        lines = [
            f"{each.status}: {each.kernel} {each.key} with {each.config}: {one_line(each.message)}" for each in others
        ]
        if others or self.errors or not self.configs or (self.unchecked and NOT_RUN not in allowed):
            if others:
                heading = f"{len(others):,} of {count(len(self.configs), 'config')} are not known to be right"
            else:
                heading = "not every kernel was checked"
            raise AssertionError("\n  ".join([heading, *self.errors, *lines[:_FAULTS_LISTED], *self.notes]))
