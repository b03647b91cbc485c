"""All the versions of each kernel that have winners under a tag: now, or as they stood when some job ended."""

from __future__ import annotations

import dataclasses
import datetime
import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from tunefleet.db import bans, cases, past, prunes, winners
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among
from tunefleet.db.database import clean, shown_time
from tunefleet.db.sections import StoredSection
from tunefleet.db.trials import TARGET_COLUMNS, target_of
from tunefleet.model import Case, Config, Fields, Key, Target

# In a job's options, by the digest of each version that it tuned: its `default` config, which the table `heads` has
# for the newest version only, and the fingerprint of its `factory`. Jobs of release 0.1.0 lack it.
VERSIONS_OPTION = "versions"


@dataclass(frozen=True)
class Stamp:
    """A job, and the code that it ran on."""

    job: int
    command: str
    started_at: datetime.datetime
    commit: str | None
    dirty: bool | None  # The code had edits that were not committed.
    versions: dict[str, Any] | None

    @property
    def has_tuned(self) -> bool:
        return self.command not in ("ban", "rollback")

    def origin(self) -> dict[str, Any]:
        return dict(job=self.job, date=shown_time(self.started_at), commit=self.commit, dirty=self.dirty)


@dataclass(eq=False)
class Version:
    """One fingerprint of a kernel on one target, and what was done with it under a tag. Only ``Shelf`` changes it."""

    id: int
    kernel: str
    fingerprint: str
    target: Target
    digest: str
    winner_ids: dict[Key, int] = field(default_factory=dict)  # of the keys that have a winner
    retired_keys: set[Key] = field(default_factory=set)  # All their cases are retired.
    visits: dict[int, datetime.datetime] = field(default_factory=dict)  # by job, when it last had a result
    jobs: list[Stamp] = field(default_factory=list)  # those that tuned it, oldest first
    changed_by: Stamp | None = None  # the last of them to change a winner
    # If it had winners then that a prune has since taken, all the keys that these may have been for.
    pruned_keys: set[Key] = field(default_factory=set)

    @property
    def first_at(self) -> datetime.datetime:
        return min(self.visits.values(), default=datetime.datetime.min)

    @property
    def last_at(self) -> datetime.datetime:
        return max(self.visits.values(), default=datetime.datetime.min)

    @property
    def noted(self) -> dict[str, Any]:
        """What its last job noted under ``VERSIONS_OPTION``."""
        notes = ((stamp.versions or {}).get(self.digest) for stamp in reversed(self.jobs))
        return next(filter(None, notes), {})

    def keys_missing_from(self, other: Version) -> list[Key]:
        return [key for key in self.winner_ids if key not in other.winner_ids and key not in self.retired_keys]


class Shelf:
    """Holds a tag's versions, as of ``until`` or of now. It can be used only while its connection is open."""

    def __init__(self, connection: sa.Connection, tag: str, until: datetime.datetime | None = None) -> None:
        self._connection = connection
        self._tag = tag
        self._until = until
        self._heads = {(head.kernel, head.target.device): head for head in winners.heads(connection, tag)}
        self.stamps = self._read_stamps()
        self._versions = self._read_versions()
        self._add_jobs()
        self._add_winners()

    def _by_then(self, moment: Any) -> sa.ColumnElement[bool]:
        return sa.true() if self._until is None else moment <= self._until

    def _read_stamps(self) -> dict[int, Stamp]:
        job = t.jobs.c
        query = sa.select(job.id, job.command, job.started_at, job.options)
        query = query.where(job.tag == clean(self._tag), self._by_then(job.started_at))
        stamps = {}
        for id, command, started_at, text in self._connection.execute(query.order_by(job.started_at, job.id)):
            options = json.loads(text)
            commit, dirty, versions = map(options.get, ("commit", "dirty", VERSIONS_OPTION))
            stamps[id] = Stamp(id, command, started_at, commit=commit, dirty=dirty, versions=versions)
        return stamps

    def _read_versions(self) -> dict[int, Version]:
        row = t.versions.c
        query = sa.select(row.id, row.kernel, row.fingerprint, row.digest, *TARGET_COLUMNS)
        found = self._connection.execute(query.join_from(t.versions, t.targets))
        return {
            each.id: Version(each.id, each.kernel, each.fingerprint, target_of(each), each.digest) for each in found
        }

    def _add_jobs(self) -> None:
        by_digest = {version.digest: version for version in self._versions.values()}
        for stamp in self.stamps.values():  # A job that finds all its winners in the store adds no row of its own.
            for digest in (stamp.versions or {}).keys() & by_digest.keys():
                by_digest[digest].visits[stamp.job] = stamp.started_at
        winner = t.winners.c
        changes = sa.func.count(sa.case((winner.reason != "kept", 1)))
        query = sa.select(winner.version_id, winner.job_id, sa.func.max(winner.created_at), changes)
        query = query.where(winner.tag == clean(self._tag), self._by_then(winner.created_at))
        changing = set()
        for version, job, moment, changed in self._connection.execute(query.group_by(winner.version_id, winner.job_id)):
            if job in self.stamps and self.stamps[job].has_tuned:
                self._versions[version].visits[job] = moment
                if changed:
                    changing.add((version, job))
        for each in self._versions.values():
            each.jobs = [self.stamps[job] for job in sorted(each.visits, key=each.visits.__getitem__)]
            changed_by = [stamp for stamp in each.jobs if (each.id, stamp.job) in changing] or each.jobs[:1]
            each.changed_by = changed_by[-1] if changed_by else None

    def _add_winners(self) -> None:
        winner, search = t.winners.c, t.searches.c
        if self._until is None:
            query = sa.select(winner.id, winner.version_id, winner.key)
            rows = self._connection.execute(query.where(winner.tag == clean(self._tag), winner.current)).all()
        else:
            rows = self._without_pruned(past.winners_at(self._connection, self._tag, self._until), self._until)
        for row in rows:
            self._versions[row.version_id].winner_ids[Key.parse(row.key)] = row.id
        if retired := cases.retired(self._connection):
            is_live: dict[tuple[int, str], bool] = defaultdict(bool)
            searches = sa.select(search.version_id, search.key, search.workload, search.given)
            for version, key, workload, given in self._connection.execute(searches):
                is_live[version, key] |= Case(workload, Fields.parse(given)) not in retired
            for (version, key), live in is_live.items():
                if not live:
                    self._versions[version].retired_keys.add(Key.parse(key))

    def _without_pruned(self, rows: list[Any], until: datetime.datetime) -> list[Any]:
        """What is left of a pruned version is only some of its history. Sets ``pruned_keys`` in its place."""
        winner = t.winners.c
        by_digest = {version.digest: version for version in self._versions.values()}
        for prune in prunes.log(self._connection):
            for digest, heir in prune.heirs.get(clean(self._tag), {}).items():
                version = by_digest[digest]
                rows = [row for row in rows if row.version_id != version.id or row.current or row.created_at > prune.at]
                if until < prune.at:
                    keys = sa.select(winner.key).where(winner.version_id == by_digest[heir].id).distinct()
                    keys = keys.where(winner.tag == clean(self._tag), winner.created_at <= prune.horizon)
                    version.pruned_keys.update(map(Key.parse, self._connection.scalars(keys)))
        return rows

    def versions(self) -> list[Version]:
        """All those in the store, even if the tag has nothing of them."""
        return list(self._versions.values())

    def with_pruned(self, lineage: list[Version]) -> list[Version]:
        """A lineage with stand-ins for the versions that a prune has since taken from it. They can't be exported."""
        newest, *earlier = lineage
        for version in self._versions.values():
            is_related = (version.kernel, version.target.device) == (newest.kernel, newest.target.device)
            if is_related and version.pruned_keys and not version.winner_ids and version is not newest:
                retired = {key for each in lineage for key in each.retired_keys}
                winner_ids = dict.fromkeys(version.pruned_keys, 0)
                earlier.append(dataclasses.replace(version, winner_ids=winner_ids, retired_keys=retired))
        return [newest, *sorted(earlier, key=lambda each: each.last_at, reverse=True)]

    def _head_is(self, version: Version) -> bool:
        """Whether ``heads`` names this version, and did so at the time."""
        head = self._heads.get((version.kernel, version.target.device))
        if head is None or head.version != version.id:
            return False
        return self._until is None or head.updated_at <= self._until

    def lineages(self) -> list[list[Version]]:
        """For each kernel and device model, its newest version and then all that have winners, the latest first."""
        groups = defaultdict(list)
        for version in self._versions.values():
            if version.winner_ids or version.visits or self._head_is(version):
                groups[version.kernel, version.target.device].append(version)
        found = []
        for _, group in sorted(groups.items()):
            newest, *earlier = sorted(group, key=lambda each: (self._head_is(each), each.last_at), reverse=True)
            found.append([newest, *(version for version in earlier if version.winner_ids)])
        return found

    def section(self, version: Version) -> StoredSection:
        """It has no rules unless it is of the head, since those of other versions are not stored."""
        head = self._heads.get((version.kernel, version.target.device))
        if head is None or not self._head_is(version):
            default = None if head is None else head.default
            if version.noted:
                default = None if version.noted["default"] is None else Config(version.noted["default"])
            head = winners.Head(
                kernel=version.kernel,
                version=version.id,
                fingerprint=version.fingerprint,
                target=version.target,
                default=default,
                rules=None,
                updated_at=version.last_at,
            )
        then = None if self._until is None else past.Past(self._until, version.winner_ids)
        return StoredSection(self._connection, self._tag, head, then)

    def winning_times(self, version: Version) -> dict[Key, float]:
        """Each winner's time in the final that made it the winner. A night that only keeps a winner changes none.

        Release 0.1.0 exported the time of every final, so those of its jobs all count.
        """
        winner, times = t.winners.c, t.winner_times.c
        released = [stamp.job for stamp in version.jobs if stamp.versions is None]
        counts = (winner.reason != "kept") | is_among(winner.job_id, released)
        # A winner may have been kept from another version or case, and then the first final on this one counts.
        chosen = sa.func.coalesce(sa.func.max(sa.case((counts, winner.id))), sa.func.min(winner.id))
        finals = sa.select(chosen).join_from(t.winners, t.winner_times).group_by(times.search_id, winner.config)
        finals = finals.where(
            winner.version_id == version.id,
            winner.tag == clean(self._tag),
            times.position == 0,
            self._by_then(winner.created_at),
        )
        query = sa.select(winner.key, times.search_id, winner.config, times.time_us).where(times.position == 0)
        query = query.join_from(t.winners, t.winner_times)
        won_in = self._connection.execute(query.where(winner.id.in_(finals.correlate(None))))
        time_of = {(search, config): time_us for _, search, config, time_us in won_in}
        current = self._connection.execute(query.where(is_among(winner.id, version.winner_ids.values())))
        return {Key.parse(key): time_of[search, config] for key, search, config, _ in current}

    def workloads(self, version: Version) -> list[str]:
        """The addresses of those that its winners were chosen on."""
        query = sa.select(t.searches.c.workload).join_from(t.searches, t.winner_times).distinct()
        query = query.where(is_among(t.winner_times.c.winner_id, version.winner_ids.values()))
        return sorted(self._connection.scalars(query))

    def disowned(self, version: Version) -> list[Key]:
        """The keys whose winners of that time have since failed, or are banned now."""
        ids = version.winner_ids.values()
        failed = past.failures_of(self._connection, is_among(t.winners.c.id, ids))
        banned = bans.Banned(bans.in_force(self._connection, self._tag, version.kernel))
        then = winners.with_ids(self._connection, ids)
        return [each.key for each in then if each.id in failed or banned(each.target, each.key, each.winner.config)]
