"""``history``, ``rollback`` and ``ban``: looking at the tuner's choices, and overruling them."""

from __future__ import annotations

import functools
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.api.queries import Store, check_fields, normal_fields, resolve_kernel
from tunefleet.api.results import Change
from tunefleet.db import bans, jobs, trials, winners
from tunefleet.db.bans import Ban
from tunefleet.db.database import Database, shown_time
from tunefleet.db.winners import StoredWinner
from tunefleet.errors import BadInput, NoAnswer
from tunefleet.model import HELD, CaseTime, Config, Key, Record, Target, Timing, Winner, digest, geomean, plain
from tunefleet.runtime.keys import has_fields


@dataclass(frozen=True)
class WinnerRecord(Record):
    """One entry of a key's history."""

    kernel: str
    key: Key
    target: Target
    config: Config
    time_us: float
    reason: str  # new, kept, replaced, rollback or ban
    alarm: str
    current: bool
    fingerprint: str
    job: int
    created_at: str


@dataclass(frozen=True)
class Overruled(Record):
    bans: list[Ban]
    changes: list[Change]


def _matching(found: Sequence[StoredWinner], key: Key, arch: str | None) -> list[StoredWinner]:
    if found:
        check_fields(found[0].kernel, [stored.key for stored in found], key)
    return [w for w in found if has_fields(w.key, key) and (arch is None or w.target.matches(arch))]


def history(
    kernel: Any,
    key: Mapping[str, Any] | None = None,
    *,
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> list[WinnerRecord]:
    """Every final of the keys that match, on all versions, oldest first."""
    with Database(store) as database:
        name = resolve_kernel(database, kernel)
        found = database.read(lambda c: winners.find_winners(c, tag, name, current=False), [])
        heads = {head.version for head in database.read(lambda c: winners.heads(c, tag, name), [])}
    reigns = [
        WinnerRecord(
            *(w.kernel, w.key, w.target, w.winner.config, w.winner.times[0].timing.time_us, w.reason, w.winner.alarm),
            *(w.current and w.version in heads, w.fingerprint, w.job, shown_time(w.created_at)),
        )
        for w in _matching(found, normal_fields(key), arch)
    ]
    if not reigns:
        raise NoAnswer(f"no key of {name} that matches has had a winner under the tag {tag}")
    return reigns


class _Ruling:
    """One command's changes, within one transaction."""

    def __init__(self, connection: Any, uid: str, command: str, kernel: str, tag: str) -> None:
        self.connection, self._uid, self._command, self.kernel, self.tag = connection, uid, command, kernel, tag
        self._job = jobs.begin(connection, uid, command, kernel, tag, {})
        jobs.update(connection, self._job, status="done")
        self._banned = bans.Banned(bans.in_force(connection, tag, kernel))
        self._added: set[int] = set()
        self.changes: list[Change] = []

    def reigning(self) -> list[StoredWinner]:
        heads = winners.heads(self.connection, self.tag, self.kernel)
        return [w for head in heads for w in winners.find_winners(self.connection, self.tag, version=head.version)]

    def ban(self, arch: str | None, key: Key, config: Config, reason: str) -> None:
        ban = Ban(0, self.kernel, arch, key, config, reason)
        self._added.add(bans.add(self.connection, self._uid, self._job, self.tag, ban))

    @functools.cached_property
    def _searches(self) -> dict[tuple[str, Target, Key], list[int]]:
        by_key = defaultdict(list)
        for row in trials.searches_of(self.connection, self.kernel):
            by_key[row.fingerprint, row.target, row.key].append(row.id)
        return by_key

    def eligible(self, stored: StoredWinner) -> dict[Config, tuple[CaseTime, ...]]:
        """The other configs that have passed on all of a winner's cases and were never wrong on its key."""
        own = [time.search for time in stored.winner.times]
        found = trials.find_trials(
            self.connection, searches=self._searches[stored.fingerprint, stored.target, stored.key]
        )
        out = {stored.winner.config, *(trial.config for trial in found if trial.status in ("wrong", "crashed"))}
        times: dict[Config, dict[int, CaseTime]] = {}
        for t in found:
            if t.time_us and t.config not in out and not self._banned(stored.target, stored.key, t.config):
                timing = Timing(t.time_us, t.spread_us or 0.0, t.samples or 1, t.timer or "")
                times.setdefault(t.config, {})[t.search] = CaseTime(t.search, timing)
        return {config: tuple(map(each.__getitem__, own)) for config, each in times.items() if each.keys() >= set(own)}

    def replace(self, stored: StoredWinner, config: Config, times: tuple[CaseTime, ...], held: bool) -> None:
        flag = "held by a rollback" if held else "stands in for a banned config until the next job"
        winner = Winner(config, times, stored.winner.verified, (flag,), HELD if held else None)
        uid = digest(self._uid, stored.id)
        winners.promote(self.connection, uid, self._job, self.tag, stored.version, stored.key, winner, self._command)
        self.changes.append(Change(stored.kernel, stored.key, stored.target, stored.winner.config, config))

    def conclude(self) -> Overruled:
        """Replaces every winner that is now banned."""
        in_force = bans.in_force(self.connection, self.tag, self.kernel)
        self._banned = bans.Banned(in_force)
        for stored in (w for w in self.reigning() if self._banned(w.target, w.key, w.winner.config)):
            eligible, timer = self.eligible(stored), stored.winner.times[0].timing.timer

            def rank(config: Config, eligible: Any = eligible, timer: str = timer) -> tuple[bool, float]:
                times = eligible[config]
                return times[0].timing.timer != timer, geomean(time.timing.time_us for time in times)

            if (heir := min(eligible, key=rank, default=None)) is not None:
                self.replace(stored, heir, eligible[heir], held=False)
            else:
                self.changes.append(Change(stored.kernel, stored.key, stored.target, stored.winner.config, None))
        bans.revoke_banned(self.connection)
        return Overruled([ban for ban in in_force if ban.id in self._added], self.changes)


def _rule(command: str, kernel: Any, tag: str, store: Store, work: Callable[[_Ruling], None]) -> Overruled:
    uid = uuid.uuid4().hex
    with Database(store, writing=True) as database:
        name = resolve_kernel(database, kernel)

        def write(connection: Any) -> Overruled:
            if not jobs.exists(connection, uid):  # Otherwise this is a retry of what was committed.
                ruling = _Ruling(connection, uid, command, name, tag)
                work(ruling)
                done.append(ruling.conclude())
            return done[-1]

        done: list[Overruled] = []
        return database.write(write)


def rollback(
    kernel: Any,
    key: Mapping[str, Any] | None = None,
    *,
    job: int | None = None,
    reason: str = "",
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> Overruled:
    """Puts back the previous winner of each key that matches, and bans the present one there.

    With ``job``, only where that job put the present winner in place. Later jobs keep the restored config until the
    kernel or the toolchain changes, it fails, or the ban is lifted.

    Raises:
        NoAnswer: no key that matches has an earlier winner that is valid for the current version.
    """

    def work(ruling: _Ruling) -> None:
        finals = defaultdict(list)
        for final in reversed(winners.find_winners(ruling.connection, tag, ruling.kernel, current=False)):
            finals[final.target.device, final.key].append(final)
        for stored in _matching(ruling.reigning(), normal_fields(key), arch):
            earlier = finals[stored.target.device, stored.key]
            if job is not None and not any(
                (w.job, w.winner.config) == (job, stored.winner.config) and w.reason != "kept" for w in earlier
            ):
                continue
            eligible = ruling.eligible(stored)
            if config := next((w.winner.config for w in earlier if w.winner.config in eligible), None):
                ruling.replace(stored, config, eligible[config], held=True)
                ruling.ban(stored.target.device, stored.key, stored.winner.config, reason or "rolled back")
        if not ruling.changes:
            raise NoAnswer(
                f"no key of {ruling.kernel} that matches has an earlier winner that is valid now: "
                "see `tunefleet history`, or use `tunefleet ban`"
            )

    return _rule("rollback", kernel, tag, store, work)


def ban(
    kernel: Any,
    key: Mapping[str, Any] | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    reason: str = "",
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> Overruled:
    """Rules out every config that has the values in ``config``, or else the present winner, on the keys that match.

    Where that leaves a key with no winner, its fastest other valid config stands in until the next job.
    """
    wanted = normal_fields(key)
    if config is not None and not (isinstance(config, Mapping) and config):
        raise BadInput(f"config must be a dict such as dict(BM=256), not {config!r}")

    def work(ruling: _Ruling) -> None:
        finals = winners.find_winners(ruling.connection, tag, ruling.kernel, current=False, latest=1)
        if not (known := _matching(finals, wanted, arch)):
            raise NoAnswer(f"no tuned key of {ruling.kernel} matches under the tag {tag}")
        if config is not None:
            pattern = Config(plain(config))
            check_fields(ruling.kernel, [stored.winner.config for stored in known], pattern, "config")
            ruling.ban(arch, wanted, pattern, reason)
        else:
            reigning = _matching(ruling.reigning(), wanted, arch)
            if not reigning:
                raise NoAnswer(f"no key of {ruling.kernel} that matches has a winner to ban")
            if len(reigning) > 1 and not wanted:
                raise BadInput(f"{ruling.kernel} has {len(reigning)} winners: name a key's fields, or give --config")
            for stored in reigning:
                ruling.ban(stored.target.device, stored.key, stored.winner.config, reason)

    return _rule("ban", kernel, tag, store, work)


def list_bans(kernel: Any = None, *, tag: str = "default", store: Store = None) -> list[Ban]:
    with Database(store) as database:
        name = None if kernel is None else resolve_kernel(database, kernel)
        return database.read(lambda connection: bans.in_force(connection, tag, name), [])


def lift(id: int, *, tag: str = "default", store: Store = None) -> Ban:
    """Ends a ban, and with it a rollback's hold. The next job lets the config compete again."""
    lifted = next((ban for ban in list_bans(tag=tag, store=store) if ban.id == id), None)
    if lifted is None:
        raise NoAnswer(f"no ban {id} is in force under the tag {tag}: see `tunefleet ban --list`")

    def write(connection: Any) -> None:
        bans.lift(connection, id)
        covered = (w for w in winners.find_winners(connection, tag, lifted.kernel) if lifted.holds_on(w.target))
        winners.release(connection, [w.id for w in covered if has_fields(w.key, lifted.key)])

    with Database(store, writing=True) as database:
        database.write(write)
    return lifted
