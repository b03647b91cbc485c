"""``history``, ``rollback`` and ``ban``: listing the winners that the tuner chose, and changing them by hand."""

from __future__ import annotations

import functools
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.api.queries import Store, check_fields, normal_fields, resolve_kernel
from tunefleet.api.results import Change
from tunefleet.db import bans, cases, jobs, trials, winners
from tunefleet.db.bans import Ban
from tunefleet.db.database import Database, shown_time
from tunefleet.db.winners import StoredWinner
from tunefleet.errors import BadInput, NoAnswer
from tunefleet.model import (
    HELD,
    OUTSIDE_SPACE,
    CaseTime,
    Config,
    Key,
    Record,
    Target,
    Timing,
    Winner,
    digest,
    geomean,
    plain,
)
from tunefleet.naming.kernels import plain_name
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
    alarm: str  # "regression" or "slow_device", if a sweep found it slower than before
    current: bool  # It is the winner that queries answer with.
    fingerprint: str
    job: int
    created_at: str


@dataclass(frozen=True)
class BanResult(Record):
    """What a ban or a rollback did: the bans that it added, and the winners that it replaced or withdrew."""

    bans: list[Ban]
    changes: list[Change]


def _matching(found: Sequence[StoredWinner], key: Key, arch: str | None) -> list[StoredWinner]:
    """The winners whose keys have these fields, on the targets that ``arch`` names."""
    if found:
        check_fields(found[0].kernel, [stored.key for stored in found], key)
    return [stored for stored in found if has_fields(stored.key, key) and (arch is None or stored.target.matches(arch))]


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
        found = database.read(lambda connection: winners.find_winners(connection, tag, name, current=False), empty=[])
        heads = database.read(lambda connection: winners.heads(connection, tag, name), empty=[])
    current_versions = {head.version for head in heads}
    records = [
        WinnerRecord(
            kernel=stored.kernel,
            key=stored.key,
            target=stored.target,
            config=stored.winner.config,
            time_us=stored.time_us,
            reason=stored.reason,
            alarm=stored.winner.alarm,
            current=stored.current and stored.version in current_versions,
            fingerprint=stored.fingerprint,
            job=stored.job,
            created_at=shown_time(stored.created_at),
        )
        for stored in _matching(found, normal_fields(key), arch)
    ]
    if not records:
        raise NoAnswer(f"no key of {name} that matches has had a winner under the tag {tag}")
    return records


class _WinnerEditor:
    """Makes the changes of one ``ban`` or ``rollback`` to one kernel, within one transaction.

    Creating it records the command as a job. The command then calls ``add_ban`` and ``replace``, and the editor keeps
    what they did for ``finish`` to return.
    """

    def __init__(self, connection: Any, *, uid: str, command: str, kernel: str, tag: str) -> None:
        self.connection = connection
        self.kernel = kernel
        self.changes: dict[Change, None] = {}  # an ordered set, since several versions may change alike
        self._tag = tag
        self._uid = uid
        self._command = command
        self._job = jobs.begin(connection, uid=uid, command=command, subject=kernel, tag=tag, options={})
        jobs.update(connection, self._job, status="done")
        self._banned = bans.Banned(bans.in_force(connection, tag, kernel))
        self._added_ban_ids: set[int] = set()
        self._outside_space: set[tuple[int, Config]] = set()  # by version, those among the alternatives

    def current_winners(self) -> list[StoredWinner]:
        """The winners of the kernel's current version on each device model."""
        return [
            stored
            for head in winners.heads(self.connection, self._tag, self.kernel)
            for stored in winners.find_winners(self.connection, self._tag, version=head.version)
        ]

    def swept_winners(self) -> list[StoredWinner]:
        """Those of the version that a sweep tuned last, where an experiment has since become the current one."""
        versions = winners.last_swept_versions(self.connection, self._tag, self.kernel)
        versions -= {head.version for head in winners.heads(self.connection, self._tag, self.kernel)}
        found = winners.find_winners(self.connection, self._tag, self.kernel) if versions else []
        return [stored for stored in found if stored.version in versions]

    def add_ban(self, *, arch: str | None, key: Key, config: Config, reason: str) -> None:
        ban = Ban(id=0, kernel=self.kernel, arch=arch, key=key, config=config, reason=reason)  # The store gives the id.
        self._added_ban_ids.add(bans.add(self.connection, uid=self._uid, job=self._job, tag=self._tag, ban=ban))

    def ban_winner(self, stored: StoredWinner, reason: str) -> None:
        """Bans a winner's config on its own key and device model."""
        self.add_ban(arch=stored.target.device, key=stored.key, config=stored.winner.config, reason=reason)

    @functools.cached_property
    def _searches(self) -> dict[tuple[str, Target, Key], list[trials.SearchRow]]:
        """The kernel's searches of cases that are not retired, by fingerprint, target and key, oldest first."""
        retired = cases.retired(self.connection)
        by_key = defaultdict(list)
        for row in trials.searches_of(self.connection, self.kernel):
            if row.case not in retired:
                by_key[row.fingerprint, row.target, row.key].append(row)
        return by_key

    def alternatives(self, stored: StoredWinner) -> dict[Config, tuple[CaseTime, ...]]:
        """The configs that could replace a winner, with their times on its cases.

        Each has passed those and the key's other live cases, is not banned, and was never wrong and never crashed on
        a live case.
        """
        required = [time.search for time in stored.winner.times]
        rows = self._searches[stored.fingerprint, stored.target, stored.key]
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
            if trial.message == OUTSIDE_SPACE:
                self._outside_space.add((stored.version, trial.config))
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
        flags = (flag, OUTSIDE_SPACE) if (stored.version, config) in self._outside_space else (flag,)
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

    def finish(self) -> BanResult:
        """Replaces each banned winner, of any version, with its fastest alternative. One that has none is withdrawn."""
        in_force = bans.in_force(self.connection, self._tag, self.kernel)
        self._banned = bans.Banned(in_force)
        for stored in winners.find_winners(self.connection, self._tag, self.kernel):
            if not self._banned(stored.target, stored.key, stored.winner.config):
                continue
            if alternatives := self.alternatives(stored):
                config = _fastest(alternatives, timer=stored.winner.times[0].timing.timer)
                self.replace(stored, config, alternatives[config], held=False)
            else:
                self._record_change(stored, None)
        bans.revoke_banned(self.connection)
        return BanResult([ban for ban in in_force if ban.id in self._added_ban_ids], list(self.changes))

    def _record_change(self, stored: StoredWinner, config: Config | None) -> None:
        change = Change(
            kernel=stored.kernel, key=stored.key, target=stored.target, before=stored.winner.config, config=config
        )
        self.changes[change] = None


def _fastest(alternatives: Mapping[Config, tuple[CaseTime, ...]], timer: str) -> Config:
    """Configs that were timed with ``timer`` come first, because times by different timers can't be compared."""

    def rank(config: Config) -> tuple[bool, float]:
        times = alternatives[config]
        return times[0].timing.timer != timer, geomean(time.timing.time_us for time in times)

    return min(alternatives, key=rank)


def _edit_winners(
    edit: Callable[[_WinnerEditor], None], *, command: str, kernel: Any, tag: str, store: Store
) -> BanResult:
    """Runs ``edit`` in one transaction, which takes effect once even if it is retried."""
    uid = uuid.uuid4().hex
    results: list[BanResult] = []  # one for each attempt
    with Database(store, writing=True) as database:
        name = resolve_kernel(database, kernel)

        def write(connection: Any) -> BanResult:
            already_committed = jobs.exists(connection, uid)
            if not already_committed:
                editor = _WinnerEditor(connection, uid=uid, command=command, kernel=name, tag=tag)
                edit(editor)
                results.append(editor.finish())
            return results[-1]

        return database.write(write)


def _place(stored: StoredWinner) -> tuple[str, Key]:
    return stored.target.device, stored.key


def _put_in_place_by(job: int, config: Config, key_history: Sequence[StoredWinner]) -> bool:
    """Whether a job made a config the key's winner, and did not merely keep it."""
    return any(past.job == job and past.winner.config == config and past.reason != "kept" for past in key_history)


def rollback(
    kernel: Any,
    key: Mapping[str, Any] | None = None,
    *,
    job: int | None = None,
    reason: str = "",
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> BanResult:
    """Puts back the previous winner of each key that matches, and bans the present one there.

    With ``job``, only where that job put the present winner in place. Later jobs keep the restored config until the
    kernel or the toolchain changes, it fails, or the ban is lifted.

    Raises:
        NoAnswer: no key that matches has an earlier winner that is valid for the current version.
    """

    def edit(editor: _WinnerEditor) -> None:
        histories = defaultdict(list)  # by device model and key, newest first
        for past in reversed(winners.find_winners(editor.connection, tag, editor.kernel, current=False)):
            histories[_place(past)].append(past)
        present = editor.current_winners()
        configs = {_place(stored): stored.winner.config for stored in present}
        present += [
            stored
            for stored in editor.swept_winners()
            if job is not None or configs.get(_place(stored)) in (None, stored.winner.config)
        ]
        for stored in _matching(present, normal_fields(key), arch):
            key_history = histories[_place(stored)]
            if job is not None and not _put_in_place_by(job, stored.winner.config, key_history):
                continue
            alternatives = editor.alternatives(stored)
            earlier = (past.winner.config for past in _experiments_last(key_history, stored))
            previous = next((config for config in earlier if config in alternatives), None)
            if previous is not None:
                editor.replace(stored, previous, alternatives[previous], held=True)
                editor.ban_winner(stored, reason or "rolled back")
        if not editor.changes:
            raise NoAnswer(
                f"no key of {editor.kernel} that matches has an earlier winner that is valid now: "
                "see `tunefleet history`, or use `tunefleet ban`"
            )

    return _edit_winners(edit, command="rollback", kernel=kernel, tag=tag, store=store)


def _experiments_last(key_history: Sequence[StoredWinner], present: StoredWinner) -> list[StoredWinner]:
    """Where sweeps keep a key, other code that was only tuned by hand is unlikely to have been in production."""
    swept = {past.fingerprint for past in key_history if past.command == "sweep"}
    if not swept:
        return list(key_history)
    return sorted(key_history, key=lambda past: past.fingerprint not in {*swept, present.fingerprint})


def ban(
    kernel: Any,
    key: Mapping[str, Any] | None = None,
    *,
    config: Mapping[str, Any] | None = None,
    reason: str = "",
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> BanResult:
    """Rules out every config that has the values in ``config``, or else the present winner, on the keys that match.

    Where that leaves a key with no winner, its fastest other valid config stands in until the next job.
    """
    wanted = normal_fields(key)
    if config is not None and not (isinstance(config, Mapping) and config):
        raise BadInput(f"config must be a dict such as dict(BM=256), not {config!r}")

    def edit(editor: _WinnerEditor) -> None:
        finals = winners.find_winners(editor.connection, tag, editor.kernel, current=False, latest=1)
        if not (known := _matching(finals, wanted, arch)):
            raise NoAnswer(f"no tuned key of {editor.kernel} matches under the tag {tag}")
        if config is not None:
            pattern = Config(plain(config))
            check_fields(editor.kernel, [stored.winner.config for stored in known], pattern, what="config")
            editor.add_ban(arch=arch, key=wanted, config=pattern, reason=reason)
        else:
            present = editor.current_winners()
            if wanted:
                places = set(map(_place, present))
                present += [stored for stored in editor.swept_winners() if _place(stored) not in places]
            current = _matching(present, wanted, arch)
            if not current:
                raise NoAnswer(f"no key of {editor.kernel} that matches has a winner to ban")
            if len(current) > 1 and not wanted:
                raise BadInput(f"{editor.kernel} has {len(current)} winners: name a key's fields, or give --config")
            for stored in current:
                editor.ban_winner(stored, reason)

    return _edit_winners(edit, command="ban", kernel=kernel, tag=tag, store=store)


def list_bans(kernel: Any = None, *, tag: str = "default", store: Store = None) -> list[Ban]:
    """The bans in force on a kernel, or on every kernel."""
    with Database(store) as database:
        name = None if kernel is None else resolve_kernel(database, kernel)
        return database.read(lambda connection: bans.in_force(connection, tag, name), empty=[])


def lift(id: int, *, tag: str = "default", store: Store = None) -> Ban:
    """Ends a ban, or undoes the rollback that added it. The next job searches the ban's keys again."""
    lifted = next((ban for ban in list_bans(tag=tag, store=store) if ban.id == id), None)
    if lifted is None:
        raise NoAnswer(f"no ban {id} is in force under the tag {tag}: see `tunefleet ban --list`")

    def write(connection: Any) -> None:
        bans.lift(connection, id)
        covered = [
            stored.id
            for stored in winners.find_winners(connection, tag)
            if lifted.kernel in (stored.kernel, plain_name(stored.kernel))
            and lifted.holds_on(stored.target)
            and has_fields(stored.key, lifted.key)
        ]
        winners.clear_signatures(connection, covered)

    with Database(store, writing=True) as database:
        database.write(write)
    return lifted
