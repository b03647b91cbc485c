"""``history``, ``rollback`` and ``ban``: listing the winners that the tuner chose, and changing them by hand."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tunefleet.api.queries import Store, check_fields, normal_fields, resolve_kernel
from tunefleet.api.winner_editor import BanResult, WinnerEditor, edit_winners
from tunefleet.db import bans, past, winners
from tunefleet.db import history as history_rows
from tunefleet.db.bans import Ban
from tunefleet.db.database import Database, shown_time
from tunefleet.db.winners import StoredWinner
from tunefleet.errors import BadInput, NoAnswer
from tunefleet.model import Config, Key, Record, Target, plain
from tunefleet.rows import Rows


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


def _tuned_keys(connection: Any, tag: str, kernel: str, wanted: Key) -> list[Key]:
    """The keys that have these fields and have had a winner. Raises ``BadInput`` for fields that no key could have."""
    keys = history_rows.keys_with_finals(connection, tag, kernel, wanted)
    if not keys:
        check_fields(kernel, history_rows.keys_with_finals(connection, tag, kernel, Key()), wanted)
    return keys


def _on_arch(found: Sequence[StoredWinner], arch: str | None) -> list[StoredWinner]:
    return [stored for stored in found if arch is None or stored.target.matches(arch)]


def history(
    kernel: Any,
    key: Mapping[str, Any] | None = None,
    *,
    arch: str | None = None,
    tag: str = "default",
    store: Store = None,
) -> Rows[WinnerRecord]:
    """Every final of the keys that match, on all versions, oldest first."""
    with Database(store) as database:
        name = resolve_kernel(database, kernel)
        wanted = normal_fields(key)

        def finals(connection: Any) -> list[StoredWinner]:
            keys = _tuned_keys(connection, tag, name, wanted)
            return winners.find_winners(connection, tag, name, keys=keys, current=False)

        found = database.read(finals, empty=[])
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
        for stored in _on_arch(found, arch)
    ]
    if not records:
        raise NoAnswer(f"no key of {name} that matches has had a winner under the tag {tag}")
    return Rows(records)


def _place(stored: StoredWinner) -> tuple[str, Key]:
    return stored.target.device, stored.key


def _put_in_place_by(job: int, config: Config, key_history: Sequence[StoredWinner]) -> bool:
    """Whether a job made a config the key's winner, and did not merely keep it."""
    return any(each.job == job and each.winner.config == config and each.reason != "kept" for each in key_history)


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

    wanted = normal_fields(key)

    def edit(editor: WinnerEditor) -> None:
        connection = editor.connection
        keys = _tuned_keys(connection, tag, editor.kernel, wanted)
        if job is not None:
            if horizon := past.pruned_past(connection, job):
                raise NoAnswer(
                    f"what job {job} changed can't be told any more: the store was pruned up to {shown_time(horizon)}. "
                    "Name the keys instead."
                )
            keys = list(history_rows.keys_changed_by(connection, job, editor.kernel).intersection(keys))
        present = editor.current_winners(keys)
        configs = {_place(stored): stored.winner.config for stored in present}
        for stored in editor.swept_winners(keys):
            # Where an experiment has another winner, that is the one meant, unless the job says otherwise.
            is_hidden = configs.get(_place(stored), stored.winner.config) != stored.winner.config
            if job is not None or not is_hidden:
                present.append(stored)
        for stored in _on_arch(present, arch):
            finals = winners.find_winners(connection, tag, editor.kernel, keys=[stored.key], current=False)
            key_history = [final for final in reversed(finals) if _place(final) == _place(stored)]
            if job is not None and not _put_in_place_by(job, stored.winner.config, key_history):
                continue
            alternatives = editor.alternatives(stored)
            earlier = (final.winner.config for final in _experiments_last(key_history, stored))
            previous = next((config for config in earlier if config in alternatives), None)
            if previous is not None:
                editor.replace(stored, previous, alternatives[previous], held=True)
                editor.ban_winner(stored, reason or "rolled back")
        if not editor.changes:
            raise NoAnswer(
                f"no key of {editor.kernel} that matches has an earlier winner that is valid now: "
                "see `tunefleet history`, or use `tunefleet ban`"
            )

    return edit_winners(edit, command="rollback", kernel=kernel, wanted=wanted, tag=tag, store=store)


def _experiments_last(key_history: Sequence[StoredWinner], present: StoredWinner) -> list[StoredWinner]:
    """Where sweeps keep a key, other code that was only tuned by hand is unlikely to have been in production."""
    swept = {final.fingerprint for final in key_history if final.command == "sweep"}
    if not swept:
        return list(key_history)
    return sorted(key_history, key=lambda final: final.fingerprint not in {*swept, present.fingerprint})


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

    def edit(editor: WinnerEditor) -> None:
        keys = _tuned_keys(editor.connection, tag, editor.kernel, wanted)
        finals = history_rows.latest_finals(editor.connection, tag, editor.kernel, keys, count=1)
        if not (known := _on_arch(finals, arch)):
            raise NoAnswer(f"no tuned key of {editor.kernel} matches under the tag {tag}")
        if config is not None:
            pattern = Config(plain(config))
            check_fields(editor.kernel, [stored.winner.config for stored in known], pattern, what="config")
            editor.add_ban(arch=arch, key=wanted, config=pattern, reason=reason)
        else:
            present = editor.current_winners(keys)
            if wanted:
                places = set(map(_place, present))
                present += [stored for stored in editor.swept_winners(keys) if _place(stored) not in places]
            current = _on_arch(present, arch)
            if not current:
                raise NoAnswer(f"no key of {editor.kernel} that matches has a winner to ban")
            if len(current) > 1 and not wanted:
                raise BadInput(f"{editor.kernel} has {len(current)} winners: name a key's fields, or give --config")
            for stored in current:
                editor.ban_winner(stored, reason)

    return edit_winners(edit, command="ban", kernel=kernel, wanted=wanted, tag=tag, store=store)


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
        for kernel in bans.kernels_covered(connection, lifted.kernel):
            keys = history_rows.keys_with_finals(connection, tag, kernel, lifted.key)
            current = winners.find_winners(connection, tag, kernel, keys=keys)
            winners.clear_signatures(connection, [stored.id for stored in current if lifted.holds_on(stored.target)])

    with Database(store, writing=True) as database:
        database.write(write)
    return lifted
