"""Carries out a ban or a rollback in the store, and finds the configs that take the winners' places."""

from __future__ import annotations

import functools
import uuid
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from tunefleet.api.changes import Change
from tunefleet.api.queries import Store, resolve_kernel
from tunefleet.db import bans, cases, history, jobs, trials, winners
from tunefleet.db.bans import Ban
from tunefleet.db.database import Database
from tunefleet.db.winners import StoredWinner
from tunefleet.model import (
    HELD,
    OUTSIDE_SPACE,
    Case,
    CaseTime,
    Config,
    Key,
    Record,
    Timing,
    Winner,
    digest,
    geomean,
)


@dataclass(frozen=True)
class BanResult(Record):
    """What a ban or a rollback did: the bans that it added, and the winners that it replaced or withdrew."""

    bans: list[Ban]
    changes: list[Change]


class WinnerEditor:
    """Makes the changes of one ``ban`` or ``rollback`` to one kernel, within one transaction.

    Creating it records the command as a job. The command then calls ``add_ban`` and ``replace``, and the editor keeps
    what they did for ``finish`` to return.
    """

    def __init__(self, connection: Any, *, uid: str, command: str, kernel: str, tag: str) -> None:
        self.connection = connection
        self.kernel = kernel
        self.changes: list[Change] = []
        self._tag = tag
        self._uid = uid
        self._command = command
        self._job = jobs.begin(connection, uid=uid, command=command, subject=kernel, tag=tag, options={})
        jobs.update(connection, self._job, status="done")
        self._banned = bans.Banned(bans.in_force(connection, tag, kernel))
        self._added_ban_ids: set[int] = set()

    def current_winners(self, keys: Collection[Key]) -> list[StoredWinner]:
        """These keys' winners in the kernel's current version on each device model."""
        return [
            stored
            for head in winners.heads(self.connection, self._tag, self.kernel)
            for stored in winners.find_winners(self.connection, self._tag, version=head.version, keys=keys)
        ]

    def swept_winners(self, keys: Collection[Key]) -> list[StoredWinner]:
        """Those of the version that a sweep tuned last, where an experiment has since become the current one."""
        versions = history.last_swept_versions(self.connection, self._tag, self.kernel)
        versions -= {head.version for head in winners.heads(self.connection, self._tag, self.kernel)}
        found = winners.find_winners(self.connection, self._tag, self.kernel, keys=keys) if versions else []
        return [stored for stored in found if stored.version in versions]

    def add_ban(self, *, arch: str | None, key: Key, config: Config, reason: str) -> None:
        ban = Ban(id=0, kernel=self.kernel, arch=arch, key=key, config=config, reason=reason)  # The store gives the id.
        self._added_ban_ids.add(bans.add(self.connection, uid=self._uid, job=self._job, tag=self._tag, ban=ban))

    def ban_winner(self, stored: StoredWinner, reason: str) -> None:
        """Bans a winner's config on its own key and device model."""
        self.add_ban(arch=stored.target.device, key=stored.key, config=stored.winner.config, reason=reason)

    @functools.cached_property
    def _retired(self) -> set[Case]:
        return cases.retired(self.connection)

    def _searches_beside(self, stored: StoredWinner) -> list[trials.SearchRow]:
        """The searches of a winner's version and key, oldest first, without those of retired cases."""
        return [
            row
            for row in trials.searches_of(self.connection, self.kernel, [stored.key])
            if (row.fingerprint, row.target) == (stored.fingerprint, stored.target) and row.case not in self._retired
        ]

    def alternatives(self, stored: StoredWinner) -> dict[Config, tuple[CaseTime, ...]]:
        """The configs that could replace a winner, with their times on its cases.

        Each has passed those and the key's other live cases, is not banned, and was never wrong and never crashed on
        a live case.
        """
        required = [time.search for time in stored.winner.times]
        rows = self._searches_beside(stored)
        found = trials.find_trials(self.connection, searches={*required, *(row.id for row in rows)})
        passed = {trial.search for trial in found if trial.status == "ok"}
        live = [row for row in rows if row.id in passed]
        own = {(row.case.workload, row.basis.params) for row in rows if row.id in required}
        latest = {(row.case.workload, row.basis.params): row.id for row in live}
        to_pass = {*required, *(search for case, search in latest.items() if case not in own)}
        wrong = (trial for trial in found if trial.status in ("wrong", "crashed") and trial.search in passed)
        excluded = {stored.winner.config, *(trial.config for trial in wrong)}
        times: dict[Config, dict[int, CaseTime]] = {}
        for trial in found:
            if not trial.time_us or trial.config in excluded or self._banned(stored.target, stored.key, trial.config):
                continue
            timing = Timing(
                time_us=trial.time_us,
                spread_us=trial.spread_us or 0.0,
                samples=trial.samples or 1,
                timer=trial.timer or "",
            )
            times.setdefault(trial.config, {})[trial.search] = CaseTime(trial.search, timing)
        return {
            config: tuple(by_search[search] for search in required)
            for config, by_search in times.items()
            if by_search.keys() >= to_pass
        }

    def replace(self, stored: StoredWinner, config: Config, times: tuple[CaseTime, ...], *, held: bool) -> None:
        """Makes ``config`` the winner in place of ``stored``. Later jobs keep it if it is ``held``, and else search."""
        flag = "held by a rollback" if held else "stands in for a banned config until the next job"
        of_cases = trials.find_trials(self.connection, searches={time.search for time in times})
        is_outside_space = any(trial.config == config and trial.message == OUTSIDE_SPACE for trial in of_cases)
        flags = (flag, OUTSIDE_SPACE) if is_outside_space else (flag,)
        winner = Winner(
            config=config, times=times, verified=stored.winner.verified, flags=flags, signature=HELD if held else None
        )
        winners.promote(
            self.connection,
            uid=digest(self._uid, stored.id),
            job=self._job,
            tag=self._tag,
            version=stored.version,
            key=stored.key,
            winner=winner,
            reason=self._command,
        )
        self._record_change(stored, config)

    def finish(self, wanted: Key) -> BanResult:
        """Replaces each banned winner, of any version, with its fastest alternative. One that has none is withdrawn.

        Every key that the command's bans cover must have the ``wanted`` fields.
        """
        in_force = bans.in_force(self.connection, self._tag, self.kernel)
        self._banned = bans.Banned(in_force)
        keys = history.keys_with_finals(self.connection, self._tag, self.kernel, wanted)
        for stored in winners.find_winners(self.connection, self._tag, self.kernel, keys=keys):
            if not self._banned(stored.target, stored.key, stored.winner.config):
                continue
            if alternatives := self.alternatives(stored):
                config = _fastest(alternatives, timer=stored.winner.times[0].timing.timer)
                self.replace(stored, config, alternatives[config], held=False)
            else:
                self._record_change(stored, None)
        bans.revoke_banned_on(self.connection, self._tag, self.kernel, wanted)
        changes = list(dict.fromkeys(self.changes))  # Several versions may have changed alike.
        return BanResult([ban for ban in in_force if ban.id in self._added_ban_ids], changes)

    def _record_change(self, stored: StoredWinner, config: Config | None) -> None:
        change = Change(
            kernel=stored.kernel, key=stored.key, target=stored.target, before=stored.winner.config, config=config
        )
        self.changes.append(change)


def _fastest(alternatives: Mapping[Config, tuple[CaseTime, ...]], timer: str) -> Config:
    """Configs that were timed with ``timer`` come first, because times by different timers can't be compared."""

    def rank(config: Config) -> tuple[bool, float]:
        times = alternatives[config]
        return times[0].timing.timer != timer, geomean(time.timing.time_us for time in times)

    return min(alternatives, key=rank)


def edit_winners(
    edit: Callable[[WinnerEditor], None], *, command: str, kernel: Any, wanted: Key, tag: str, store: Store
) -> BanResult:
    """Runs ``edit``, on keys with the ``wanted`` fields, in one transaction. That takes effect once even if retried."""
    uid = uuid.uuid4().hex
    results: list[BanResult] = []  # one for each attempt
    with Database(store, writing=True) as database:
        name = resolve_kernel(database, kernel)

        def write(connection: Any) -> BanResult:
            already_committed = jobs.exists(connection, uid)
            if not already_committed:
                editor = WinnerEditor(connection, uid=uid, command=command, kernel=name, tag=tag)
                edit(editor)
                results.append(editor.finish(wanted))
            return results[-1]

        return database.write(write)
