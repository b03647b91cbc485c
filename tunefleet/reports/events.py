"""What has changed a tag's answers other than a search: bans, rollbacks, acceptances and new toolchains."""

from __future__ import annotations

import datetime
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.db import bans, jobs, regressions, summaries
from tunefleet.db.database import shown_time
from tunefleet.model import Key, Record, Target
from tunefleet.wording import short_key, toolchain_change

_RECENT = datetime.timedelta(days=8)  # before the tag's newest job


@dataclass(frozen=True)
class Event(Record):
    """One such change. An empty kernel, key or device stands for all."""

    kind: str  # ban, rollback, ban lifted, accepted or toolchain
    kernel: str
    key: Key
    device: str
    message: str
    created_at: str

    def __str__(self) -> str:
        subject = " ".join(filter(None, [self.kernel, short_key(self.key), self.device and f"on {self.device}"]))
        return f"{self.kind}: {subject}: {self.message}"


def recent(
    connection: Any, tag: str, listed: Sequence[jobs.Job], since: datetime.datetime | None = None
) -> list[Event]:
    """The newest first. ``listed`` are the tag's jobs. By default: those of the last days, and every ban in force."""
    if not listed:
        return []
    logged = bans.log(connection, tag)
    found = [*_lifts(logged), *_acceptances(listed), *_upgrades(connection, tag)]
    if since is None:
        newest = datetime.datetime.fromisoformat(max(job.started_at for job in listed)).replace(tzinfo=None)
        since = newest - _RECENT
        found += [_imposed(each) for each in logged if each.lifted_at is not None]
        standing = [_imposed(each) for each in logged if each.lifted_at is None]
    else:
        found += map(_imposed, logged)
        standing = []
    events = [*standing, *(event for event in found if event.created_at >= shown_time(since))]
    return sorted(events, key=lambda event: event.created_at, reverse=True)


def _event(kind: str, ban: bans.Ban, message: str, moment: datetime.datetime) -> Event:
    return Event(kind, ban.kernel, ban.key, device=ban.arch or "", message=message, created_at=shown_time(moment))


def _with_reason(message: str, reason: str) -> str:
    return f"{message} ({reason})" if reason else message


def _imposed(logged: bans.LoggedBan) -> Event:
    ban = logged.ban
    message = f"{ban.config} is banned"
    if logged.command == "rollback":
        message = f"rolled back from {ban.config} to {logged.restored}"
    return _event(logged.command, ban, _with_reason(message, ban.reason), logged.created_at)


def _lifts(logged: Sequence[bans.LoggedBan]) -> Iterator[Event]:
    for each in logged:
        if each.lifted_at is not None:
            yield _event("ban lifted", each.ban, f"{each.ban.config} competes again", each.lifted_at)


def _acceptances(listed: Sequence[jobs.Job]) -> Iterator[Event]:
    for job in listed:
        if job.command == regressions.ACCEPT:
            for each in job.options["accepted"]:
                message = _with_reason(each["message"], job.options["reason"])
                yield Event("accepted", each["kernel"], Key(each["key"]), each["device"], message, job.started_at)


def _upgrades(connection: Any, tag: str) -> list[Event]:
    """A job's toolchain that the job before it on that device model did not have. Of equal changes, the last."""
    last_targets: dict[str, list[Target]] = {}
    events = {}
    for (_, started_at), rows in itertools.groupby(summaries.targets_of_jobs(connection, tag), key=lambda row: row[:2]):
        targets = defaultdict(list)
        for *_, target in rows:
            targets[target.device].append(target)
        for device, of_job in targets.items():
            before = last_targets.get(device, of_job)
            for target in of_job:
                if target not in before:
                    message = f"the toolchain changed ({toolchain_change(before[-1].toolchain, target.toolchain)})"
                    events[device, message] = Event("toolchain", "", Key(), device, message, shown_time(started_at))
        last_targets |= targets
    return list(events.values())
