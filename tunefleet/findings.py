"""What jobs and reports say needs attention."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from tunefleet.model import Key, Record
from tunefleet.wording import short_key

# The most urgent first. Only reports have newly_wrong and cut_off, and only sweeps call a mistake broken.
KINDS = (
    *("regression", "newly_wrong", "unavailable", "mistake", "broken", "failed", "unanswered"),
    *("cut_off", "slow_device", "skipped", "unfinished"),
)


@dataclass(frozen=True)
class Finding(Record):
    """Something in a job that needs attention."""

    kind: str
    kernel: str
    key: Key
    device: str
    message: str
    changed: tuple[str, ...] = ()  # for a regression: kernel, toolchain, workload, space or device

    def __str__(self) -> str:
        about = " ".join(filter(None, [self.kernel, short_key(self.key), self.device and f"on {self.device}"]))
        return f"{self.kind}: {about}{': ' * bool(about)}{self.message}"


def by_urgency(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(dict.fromkeys(findings), key=lambda finding: KINDS.index(finding.kind))
