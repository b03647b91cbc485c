"""What only ``explain`` and the report read: the other times of each final, and how often programs call each kernel.

A store from before revision 0004 has no tables for them until it is upgraded, and reads as if they were empty.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db import winners
from tunefleet.db.conditions import is_among
from tunefleet.db.database import clean, insert
from tunefleet.db.winners import StoredWinner
from tunefleet.model import Config, Timing, Winner


def have_tables(connection: sa.Connection) -> bool:
    return sa.inspect(connection).has_table(t.runners_up.name)


def any_stored(connection: sa.Connection) -> bool:
    tables = (t.runners_up, t.call_counts) if have_tables(connection) else ()
    return any(connection.execute(sa.select(table).limit(1)).first() for table in tables)


def save_runners_up(connection: sa.Connection, winner_uid: str, winner: Winner) -> None:
    rows = [
        dict(
            position=position,
            place=place,
            config=config.text,
            timer=timing.timer,
            time_us=timing.time_us,
            spread_us=timing.spread_us,
            samples=timing.samples,
        )
        for position, case in enumerate(winner.times)
        for place, (config, timing) in enumerate(case.runners_up)
    ]
    if rows:
        winner_id = connection.scalar(sa.select(t.winners.c.id).where(t.winners.c.digest == winner_uid))
        connection.execute(insert(connection, t.runners_up).values(winner_id=winner_id).on_conflict_do_nothing(), rows)


@dataclass(frozen=True)
class Contest:
    """The final in which a current winner last met other configs."""

    final: StoredWinner
    runners_up: dict[Config, list[Timing]]  # each one's time on each of the final's cases


def last_contests(connection: sa.Connection, current: Sequence[StoredWinner]) -> dict[int, Contest]:
    """By the id of each winner that has had one. A night that only checks a winner again is no contest."""
    if not current or not have_tables(connection):
        return {}
    now, then = t.winners.alias(), t.winners.alias()
    same_winner = sa.and_(*(now.c[name] == then.c[name] for name in ("key_digest", "tag", "version_id", "config")))
    had_rivals = sa.exists().where(t.runners_up.c.winner_id == then.c.id)
    latest = sa.select(then.c.id).where(same_winner, had_rivals).order_by(then.c.created_at.desc()).limit(1)
    query = sa.select(now.c.id, latest.scalar_subquery()).where(is_among(now.c.id, [each.id for each in current]))
    final_of = {winner: final for winner, final in connection.execute(query) if final is not None}
    times: dict[int, dict[Config, list[Timing]]] = defaultdict(lambda: defaultdict(list))
    rivals = sa.select(t.runners_up).where(is_among(t.runners_up.c.winner_id, final_of.values()))
    for row in connection.execute(rivals.order_by(*t.runners_up.primary_key)):
        times[row.winner_id][Config.parse(row.config)].append(
            Timing(row.time_us, row.spread_us, row.samples, row.timer)
        )
    finals = {final.id: final for final in winners.with_ids(connection, final_of.values())}
    return {winner: Contest(finals[final], dict(times[final])) for winner, final in final_of.items()}


@dataclass(frozen=True)
class CallCount:
    """How often a recording, or one case of an operation, makes the call that a search times."""

    search: int
    program: str
    calls: float
    timed_calls: int  # A time of the search is the sum over this many calls.
    untuned: Config | None  # what runs with no table: the kernel's default, or else the first config that worked


def save_call_counts(connection: sa.Connection, job: int, counts: Sequence[CallCount]) -> None:
    rows = {
        (each.search, clean(each.program)): dict(
            search_id=each.search,
            program=clean(each.program),
            job_id=job,
            calls=each.calls,
            timed_calls=each.timed_calls,
            untuned_config=None if each.untuned is None else each.untuned.text,
        )
        for each in counts
    }
    upsert_call_counts(connection, [rows[key] for key in sorted(rows)])  # in one order, so that writers can't deadlock


def upsert_call_counts(connection: sa.Connection, rows: Sequence[dict[str, Any]]) -> None:
    """Of two rows for one search and program, that of the job which began later stays."""
    statement = insert(connection, t.call_counts)
    changes = {column.name: statement.excluded[column.name] for column in t.call_counts.c if not column.primary_key}

    def start_of(job_id: str) -> Any:
        return sa.select(t.jobs.c.started_at).where(t.jobs.c.id == sa.literal_column(job_id)).scalar_subquery()

    is_later = start_of("call_counts.job_id") <= start_of("excluded.job_id")
    upsert = statement.on_conflict_do_update(index_elements=["search_id", "program"], set_=changes, where=is_later)
    connection.execute(upsert, rows)


def latest_call_counts(connection: sa.Connection, versions: Collection[int]) -> list[Any]:
    """Rows with a ``CallCount``'s columns and its search's version and key.

    For each program and device model, they are those of the last job that tuned it in these versions.
    """
    if not have_tables(connection):
        return []
    search = t.searches.c
    query = sa.select(t.call_counts, search.version_id, search.key, t.targets.c.device, t.jobs.c.started_at)
    joined = t.call_counts.join(t.searches).join(t.versions).join(t.targets)
    query = query.select_from(joined.join(t.jobs, t.jobs.c.id == t.call_counts.c.job_id))
    rows = connection.execute(query.where(is_among(search.version_id, versions)).order_by(t.jobs.c.started_at)).all()
    last_job = {(row.program, row.device): row.job_id for row in rows}
    return [row for row in rows if row.job_id == last_job[row.program, row.device]]


def delete_with(connection: sa.Connection, table: sa.Table, ids: Sequence[int]) -> None:
    """Deletes the details of finals or searches that are about to be deleted."""
    column = {t.winners: t.runners_up.c.winner_id, t.searches: t.call_counts.c.search_id}.get(table)
    if column is not None and have_tables(connection):
        connection.execute(sa.delete(column.table).where(is_among(column, ids)))
