"""How gates share a store with other jobs, and leave those jobs' answers as they are.

A gate runs code that may never be merged. So it has its own rows of ``versions`` and ``searches``, which no other job
reads: its cases do not become live, its failures withdraw no winner, and its times reach no table. It keeps its finals
under a tag of its own. Any other job that comes to the very same search *adopts* the gate's trials.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import sqlalchemy as sa

from tunefleet.db import jobs, trials, winners
from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among, is_of_kernel, is_of_keys
from tunefleet.db.database import clean
from tunefleet.errors import BadInput
from tunefleet.model import Config, Key, Search

COMMAND = "gate"  # of a gate's job
_TAG_PREFIX = "against "
_MAX_TAG_LENGTH = 200


def tag_of_gates(against: str) -> str:
    return f"{_TAG_PREFIX}{against}"[:_MAX_TAG_LENGTH]


def tag_judged(tag_of_gate: str) -> str:
    return tag_of_gate.removeprefix(_TAG_PREFIX)


def refuse_own_tag(connection: sa.Connection, tag: str) -> None:
    """The tag under which ``jobs`` lists gates has pull requests' winners, which nothing else may use."""
    of_gates = sa.select(t.jobs.c.id).where(t.jobs.c.tag == clean(tag), t.jobs.c.command == COMMAND)
    if tag.startswith(_TAG_PREFIX) and connection.scalar(of_gates.limit(1)) is not None:
        raise BadInput(f"the tag {tag!r} is where gates keep their verdicts. Did you mean {tag_judged(tag)}?")


def search_ids(connection: sa.Connection, kernel: str, keys: Collection[Key]) -> dict[str, int]:
    """By digest, the ids of these keys' searches: those of gates that have trials, and all those of other jobs."""
    has_trials = sa.exists().where(t.trials.c.search_id == t.searches.c.id)
    query = sa.select(t.searches.c.digest, t.searches.c.id).join_from(t.searches, t.versions)
    query = query.where(
        is_of_kernel(t.searches, kernel), is_of_keys(t.searches, keys), ~t.is_gates_version | has_trials
    )
    return {row.digest: row.id for row in connection.execute(query)}


def adopt(connection: sa.Connection, search: Search, configs: Collection[Config], tag: str) -> None:
    """Moves the gates' trials of these configs to ``search``, unless it has its own. They stay their gate's work."""
    trial = t.trials.c
    own, twin = trials.find_searches(connection, [search, dataclasses.replace(search, of_gate=True)])
    wanted = {config.text for config in configs}
    wanted -= set(connection.scalars(sa.select(trial.config).where(trial.search_id == own)))
    rows = connection.execute(sa.select(t.trials).where(trial.search_id == twin)).mappings()
    moved = {row["id"]: {**row, "search_id": own} for row in rows if row["config"] in wanted}
    if not moved:
        return
    # They are saved anew and not updated, since another job may be adding the same config to that search.
    trials.save(connection, [{name: row[name] for name in row if name != "id"} for row in moved.values()], tag)
    connection.execute(sa.delete(t.trials).where(trial.id == sa.bindparam("old")), [{"old": old} for old in moved])


def delete_adopted(connection: sa.Connection) -> None:
    """Deletes the gates' rows of adopted trials. A merge leaves those if only one of its stores had adopted them."""
    trial = t.trials.c
    with_versions = t.trials.join(t.searches).join(t.versions)
    gate_jobs = sa.select(trial.job_id).select_from(with_versions).where(t.is_gates_version).distinct()
    identity = (trial.job_id, t.searches.c.key_digest, trial.config_digest, trial.created_at)
    query = sa.select(trial.id, *identity).select_from(with_versions)
    query = query.where(is_among(trial.job_id, connection.scalars(gate_jobs).all()))
    adopted = {row[1:] for row in connection.execute(query.where(~t.is_gates_version))}
    copies = [{"old": row.id} for row in connection.execute(query.where(t.is_gates_version)) if row[1:] in adopted]
    if copies:
        connection.execute(sa.delete(t.trials).where(trial.id == sa.bindparam("old")), copies)


def verdicts(connection: sa.Connection, tag: str, version_digest: str) -> dict[str, winners.StoredWinner]:
    """By signature, the latest final that gates have held on one version, in jobs that ran to their ends."""
    version = connection.scalar(sa.select(t.versions.c.id).where(t.versions.c.digest == version_digest))
    if version is None:
        return {}
    ended = sa.select(t.jobs.c.id).where(t.jobs.c.tag == clean(tag), t.jobs.c.status.in_(jobs.RAN_TO_COMPLETION))
    ended_ids = set(connection.scalars(ended))
    finals = winners.find_winners(connection, tag, version=version, current=False)
    return {final.winner.signature: final for final in finals if final.winner.signature and final.job in ended_ids}


def tags_with_winners(connection: sa.Connection) -> list[str]:
    """Without the gates' own."""
    query = sa.select(t.heads.c.tag).join_from(t.heads, t.versions).where(~t.is_gates_version)
    return list(connection.scalars(query.distinct()))
