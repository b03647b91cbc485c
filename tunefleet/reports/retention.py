"""Which earlier versions of a kernel an export keeps, and what it and the report say of them.

The store does not know which version is in production. The newest may be an experiment, or may not be deployed yet.
Ages are measured between jobs and not to today, so that one store always gives one table.
"""

from __future__ import annotations

import datetime
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tunefleet.db.versions import Version
from tunefleet.findings import Finding
from tunefleet.model import Key, Target, key_family, key_position
from tunefleet.wording import count, short_key

MAX_VERSIONS = 6  # of one kernel on one device model, with the newest
_KEPT_FOR = datetime.timedelta(days=30)  # after it was replaced, a version whose keys the newest all has
_REPORTED_FOR = datetime.timedelta(days=7)  # after a version was replaced, the keys that the newest still lacks
_KEYS_NAMED = 3


@dataclass(frozen=True)
class Retained:
    """The versions of one kernel on one device model. Each list has the latest first."""

    newest: Version
    earlier: list[Version]
    over_limit: list[Version]  # These would be kept if there were room.

    def oldest_first(self) -> list[Version]:
        return [*reversed(self.earlier), self.newest]


def _time_since_replaced(version: Version, lineage: Sequence[Version]) -> datetime.timedelta:
    later = (moment for other in lineage for moment in other.visits.values() if moment > version.last_at)
    newest_at = lineage[0].last_at
    return newest_at - min(later, default=newest_at)


def _likeliest_in_production(versions: Sequence[Version], newest: Version) -> list[Version]:
    """Sorts versions that come latest first, so that no run of experiments pushes out the code that they began from."""
    swept = [each for each in versions if any(job.command == "sweep" and not job.dirty for job in each.jobs)]
    committed = [each for each in versions if any(job.commit and not job.dirty for job in each.jobs)]
    widest = max(reversed(versions), key=lambda each: (len(each.keys_missing_from(newest)), len(each.winner_ids)))
    broad = [each for each in versions if 2 * len(each.winner_ids) >= len(widest.winner_ids)]
    return list(dict.fromkeys([*swept[:1], widest, *committed[:1], *broad, *versions]))


def retained(lineage: Sequence[Version], limit: int) -> Retained:
    """``lineage`` has the newest version first."""
    newest, *others = lineage
    wanted = [
        version
        for version in others
        if version.keys_missing_from(newest) or _time_since_replaced(version, lineage) <= _KEPT_FOR
    ]
    kept = _likeliest_in_production(wanted, newest)[: limit - 1] if wanted else []
    return Retained(
        newest,
        earlier=[version for version in wanted if version in kept],
        over_limit=[version for version in wanted if version not in kept],
    )


def some_keys(keys: Collection[Key]) -> str:
    """Such as ``7 keys (M=1; M=2; M=4; ...)``."""
    first = sorted(keys, key=lambda key: (key_family(key), key_position(key)))[:_KEYS_NAMED]
    named = [short_key(key) or "{}" for key in first] + ["..."] * (len(keys) > _KEYS_NAMED)
    return f"{count(len(keys), 'key')} ({'; '.join(named)})"


def version_name(fingerprint: str, target: Target, beside: Target) -> str:
    """Such as ``version 1f2e3d with triton 3.6.0``. It names the tools that differ from those of ``beside``."""
    tools = [f"{name} {version}" for name, version in target.toolchain.items() if beside.toolchain.get(name) != version]
    return f"version {fingerprint[2:8]}" + (f" with {', '.join(tools)}" if tools else "")


def _name(version: Version, newest: Version) -> str:
    job = f" of job {version.jobs[-1].job}" if version.jobs else ""
    return version_name(version.fingerprint, version.target, newest.target) + job


def notes(versions: Retained) -> list[str]:
    """What an export says of the earlier versions that it kept, and of those that it had no room for."""
    newest = versions.newest
    subject = f"{newest.kernel} on {newest.target.device}"
    lines = []
    for version in versions.earlier:
        missing = version.keys_missing_from(newest)
        why = f"The newest lacks {some_keys(missing)}." if missing else "It may still be deployed."
        lines.append(f"{subject}: kept the earlier {_name(version, newest)}, with {_winners(version)}. {why}")
    if versions.over_limit:
        first, *rest = versions.over_limit
        more = f" and {len(rest):,} more" if rest else ""
        line = (
            f"{subject}: left out the earlier {_name(first, newest)}{more}, which a higher --max-versions would keep."
        )
        held = {key for version in (newest, *versions.earlier) for key in version.winner_ids}
        if gone := {key for version in versions.over_limit for key in version.keys_missing_from(newest)} - held:
            line += f" No version in the table has {some_keys(gone)}."
        lines.append(line)
    return lines


def notes_without_versions(lineage: Sequence[Version], format: str) -> list[str]:
    """What an export says in a format that can hold only the newest version."""
    newest, *others = lineage
    widest = max(others, key=lambda version: len(version.keys_missing_from(newest)), default=newest)
    if not (missing := widest.keys_missing_from(newest)):
        return []
    return [
        f"{newest.kernel} on {newest.target.device}: left out {some_keys(missing)} of the earlier "
        f"{_name(widest, newest)}, since {format} holds only the newest. To export that version, give its job to --job."
    ]


def _winners(version: Version) -> str:
    return count(len(version.winner_ids), "winner")


def findings(lineage: Sequence[Version]) -> list[Finding]:
    """For the report: the keys that a kernel had before its newest version came, and that this one lacks."""
    newest, *others = lineage
    replaced = [
        version
        for version in others
        if version.first_at < newest.first_at and _time_since_replaced(version, lineage) <= _REPORTED_FOR
    ]
    widest = max(replaced, key=lambda version: len(version.keys_missing_from(newest)), default=newest)
    if not (missing := widest.keys_missing_from(newest)):
        return []
    message = (
        f"the newest version has {_winners(newest)}, and lacks {some_keys(missing)} of {_name(widest, newest)}. "
        "Tune those before it is deployed. Exports keep the earlier version for the code and toolchain that it fits."
    )
    return [Finding("uncovered", kernel=newest.kernel, key=Key(), device=newest.target.device, message=message)]
