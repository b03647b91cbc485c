"""Findings: the problems that jobs and reports bring to a person's attention."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tunefleet.model import Key, Record
from tunefleet.wording import short_key

# The most urgent first.
KINDS = (
    "regression",  # A key is slower than it was, or its winner fails.
    "newly_wrong",  # A config that had passed gives a wrong result. Only reports have this kind.
    "unavailable",  # A device that the job needs can't be used.
    "mistake",  # What release 0.1.0 stored in place of "broken", for a job that was not a sweep.
    "broken",  # A case has an error that the user must fix, or no config passes it.
    "failed",  # No config of a key is valid.
    "suspect",  # Most configs of a recorded call agree with each other, and not with the kernel's own.
    "unanswered",  # The job ended before a key had any winner.
    "cut_off",  # A job is still running, or did not run to its end. Only reports have this kind.
    "uncovered",  # A kernel's newest version lacks keys that an earlier one has. Only reports have this kind.
    "slow_device",  # A key is slower than it was, and so is the device itself.
    "skipped",  # Something was left out: a kernel, a key from a miss log, an earlier job's case or a config.
    "caveat",  # A recorded call was tuned, but not quite as it was recorded.
    "unfinished",  # A key has a winner, but the job ended before its search or check did.
)


@dataclass(frozen=True)
class Finding(Record):
    """Something in a job that needs attention."""

    kind: str  # one of KINDS
    kernel: str
    key: Key
    device: str
    message: str
    changed: tuple[str, ...] = ()  # what changed before a regression: kernel, toolchain, workload, space or device

    def __str__(self) -> str:
        parts = [self.kernel, short_key(self.key), f"on {self.device}" if self.device else ""]
        subject = " ".join(part for part in parts if part)
        if not subject:
            return f"{self.kind}: {self.message}"
        return f"{self.kind}: {subject}: {self.message}"


def by_urgency(findings: Iterable[Finding]) -> list[Finding]:
    """The most urgent first, without duplicates."""
    return sorted(dict.fromkeys(findings), key=lambda finding: KINDS.index(finding.kind))
