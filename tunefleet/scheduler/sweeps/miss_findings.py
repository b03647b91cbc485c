"""Names the misses that a sweep has left out, in few enough findings that the others still show."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tunefleet.findings import Finding
from tunefleet.model import Key
from tunefleet.scheduler.sweeps.miss_history import Miss
from tunefleet.wording import count, short_key

_KEYS_NAMED = 3  # of one kernel, for one reason
_MOST_GROUPS = 10  # The kernels of any further ones are only listed.


@dataclass(frozen=True)
class Omission:
    """A miss that no entry has tuned."""

    miss: Miss
    device: str
    calls: int
    reason: str  # the same for all misses that have the same cause
    detail: str = ""  # what is particular to this one


def findings_of(omissions: Iterable[Omission]) -> Iterator[Finding]:
    """A few misses get a finding each. Many of one kernel with one reason share that of the commonest."""
    groups: dict[tuple[str, str, str], list[Omission]] = collections.defaultdict(list)
    for omission in sorted(omissions, key=lambda each: -each.calls):
        groups[omission.miss.kernel, omission.device, omission.reason].append(omission)
    commonest = sorted(groups.values(), key=lambda group: -_calls(group))

    for group in commonest[:_MOST_GROUPS]:
        if len(group) <= _KEYS_NAMED:
            yield from (_finding(each, "this miss was not tuned") for each in group)
        else:
            named = "; ".join(short_key(each.miss.key) for each in group[1:_KEYS_NAMED])
            others = f"{len(group) - 1:,} more of this kernel ({named}; ...)"
            yield _finding(group[0], f"this miss and {others}, with {count(_calls(group), 'call')}, were not tuned")

    kernels: dict[tuple[str, str], list[str]] = collections.defaultdict(list)
    for group in commonest[_MOST_GROUPS:]:
        first = group[0]
        kernels[first.device, first.reason].append(f"{first.miss.kernel} ({count(len(group), 'key')})")
    for (device, reason), names in kernels.items():
        message = f"misses of these kernels were not tuned, each because {reason}: {', '.join(names)}"
        yield Finding("skipped", kernel="", key=Key(), device=device, message=message)


def _calls(group: Sequence[Omission]) -> int:
    return sum(each.calls for each in group)


def _finding(omission: Omission, subject: str) -> Finding:
    message = f"{subject}: {omission.reason}" + (f" ({omission.detail})" if omission.detail else "")
    return Finding("skipped", omission.miss.kernel, omission.miss.key, device=omission.device, message=message)
