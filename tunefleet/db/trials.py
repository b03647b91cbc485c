"""Stores and reads searches and their trials. Saving a failed trial also withdraws a winner that it disproves."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from tunefleet.db import tables as t
from tunefleet.db.conditions import is_among, is_of_kernel, is_of_keys, may_have, text_digest
from tunefleet.db.database import clean, find_ids, find_or_add, find_or_add_all, insert, now
from tunefleet.model import (
    MAX_CASES,
    Basis,
    Case,
    Config,
    Fields,
    Key,
    Outcome,
    Record,
    Search,
    Status,
    Target,
    TrialSummary,
    digest,
)

ROWS_PER_FETCH = 2000
TARGET_COLUMNS = (t.targets.c.device, t.targets.c.arch, t.targets.c.toolchain)  # what `target_of` reads
_SEARCHES_FOR_COSTS = 2000
_RESOURCE_COLUMNS = ("registers", "spills", "shared_bytes", "compile_s")


@dataclass(frozen=True)
class Trial(Record):
    """A stored trial, as ``tunefleet trials`` lists it."""

    id: int
    kernel: str
    case: Fields  # the parameters that the user gave
    key: Key
    config: Config
    target: Target
    status: str
    message: str
    time_us: float | None
    spread_us: float | None
    samples: int | None
    timer: str | None
    registers: int | None
    spills: int | None
    shared_bytes: int | None
    compile_s: float | None
    workload: str
    fingerprint: str
    verified: bool
    job: int
    search: int
    # Only `tunefleet.trials` fills in these two.
    winner: bool = False  # Its config is the key's winner.
    final_us: float | None = None  # its config's time in the final that picked the winner


@functools.lru_cache(maxsize=1024)
def _target(device: str, arch: str, toolchain: str) -> Target:
    return Target(device, arch, Fields.parse(toolchain))


def target_of(row: Any) -> Target:
    """The target of a row that has the ``TARGET_COLUMNS``. Equal targets share one object."""
    return _target(row.device, row.arch, row.toolchain)


@functools.lru_cache(maxsize=1024)
def version_digest(kernel: str, fingerprint: str, target: Target, of_gate: bool = False) -> str:
    return (t.GATE_PREFIX if of_gate else "") + digest(kernel, fingerprint, target.to_json())


def version_of(search: Search) -> str:
    return version_digest(search.kernel, search.fingerprint, search.target, search.of_gate)


@functools.lru_cache(maxsize=2 * MAX_CASES)  # Planning asks for each one several times.
def search_digest(search: Search) -> str:
    """Identifies a search. Jobs share trials exactly when their searches have the same digest."""
    basis = [getattr(search.basis, field.name) for field in dataclasses.fields(search.basis)]
    return digest(version_of(search), search.key, basis, search.timer)


def add_version(connection: sa.Connection, search: Search) -> int:
    """The id of a search's kernel version, which is added with its target if it is new."""
    target = search.target
    target_id = find_or_add(
        connection,
        t.targets,
        digest=digest(target.to_json()),
        values=dict(device=target.device, arch=target.arch, toolchain=target.toolchain.text),
    )
    return find_or_add(
        connection,
        t.versions,
        digest=version_of(search),
        values=dict(kernel=search.kernel, fingerprint=search.fingerprint, target_id=target_id),
    )


def add_searches(connection: sa.Connection, searches: Sequence[Search]) -> list[int]:
    """The id of each search. Those that are new are added."""
    versions: dict[tuple[str, str, Target], int] = {}
    rows: dict[str, dict[str, Any]] = {}
    for search in searches:
        version = (search.kernel, search.fingerprint, search.target)
        if version not in versions:
            versions[version] = add_version(connection, search)
        basis = search.basis
        values = dict(
            version_id=versions[version],
            key=search.key.text,
            key_digest=text_digest(search.key.text),
            workload=search.case.workload,
            given=search.case.params.text,
            params=basis.params.text,
            inputs=basis.inputs,
            function=basis.function,
            reference=basis.reference,
            tolerance=basis.tolerance.text,
            timer=search.timer,
            flops=search.flops,
            bytes=search.bytes,
        )
        rows.setdefault(search_digest(search), values)
    ids = find_or_add_all(connection, t.searches, rows)
    return [ids[search_digest(search)] for search in searches]


def find_searches(connection: sa.Connection, searches: Sequence[Search]) -> list[int | None]:
    digests = list(map(search_digest, searches))
    return list(map(find_ids(connection, t.searches, digests).get, digests))


@dataclass(frozen=True)
class SearchRow:
    """A stored search, with its id."""

    id: int
    fingerprint: str
    target: Target
    key: Key
    case: Case
    basis: Basis
    timer: str


def newest_search(connection: sa.Connection) -> int:
    """The highest id, or 0."""
    return connection.scalar(sa.select(sa.func.max(t.searches.c.id))) or 0


def searched_keys(connection: sa.Connection, kernel: str, *, up_to: int) -> list[Key]:
    """The keys of a kernel's searches, as far as the one with the id ``up_to``, in the order that they first came."""
    search = t.searches.c
    query = sa.select(search.key).join_from(t.searches, t.versions).group_by(search.key)
    query = query.where(is_of_kernel(t.searches, kernel), ~t.is_gates_version, search.id <= up_to)
    return list(map(Key.parse, connection.scalars(query.order_by(sa.func.min(search.id)))))


def searches_of(connection: sa.Connection, kernel: str, keys: Collection[Key] | None = None) -> list[SearchRow]:
    """A kernel's searches, of these keys or of all, on every version and target, oldest first. Gates' are left out."""
    query = sa.select(t.searches, t.versions.c.fingerprint, *TARGET_COLUMNS)
    query = query.where(is_of_kernel(t.searches, kernel), ~t.is_gates_version)
    if keys is not None:
        query = query.where(is_of_keys(t.searches, keys))
    rows = connection.execute(query.select_from(t.searches.join(t.versions).join(t.targets)).order_by(t.searches.c.id))
    return [
        SearchRow(
            id=row.id,
            fingerprint=row.fingerprint,
            target=target_of(row),
            key=Key.parse(row.key),
            case=Case(row.workload, Fields.parse(row.given)),
            basis=Basis(
                params=Fields.parse(row.params),
                inputs=row.inputs,
                function=row.function,
                reference=row.reference,
                tolerance=Fields.parse(row.tolerance),
            ),
            timer=row.timer,
        )
        for row in rows
    ]


@functools.cache
def _history_query() -> sa.Executable:
    """A job runs it for each of its searches, and building it takes longer than running it."""
    trial = t.trials.c
    query = sa.select(trial.config, trial.status, trial.time_us, trial.timer, trial.timeout_s)
    return query.where(trial.search_id == sa.bindparam("search")).order_by(trial.id)


def history(connection: sa.Connection, search: int) -> dict[Config, TrialSummary]:
    """The stored trials of a search, in the order that they ran."""
    rows = connection.execute(_history_query(), dict(search=search))
    return {
        Config.parse(config): TrialSummary(Status(status), time_us, timer, timeout_s=timeout_s, stored=True)
        for config, status, time_us, timer, timeout_s in rows
    }


def first_failure(connection: sa.Connection, search: int) -> tuple[Status, str] | None:
    """The status and the message of a search's first failed trial."""
    trial = t.trials.c
    query = sa.select(trial.status, trial.message).where(trial.search_id == search, trial.status != "ok")
    row = connection.execute(query.order_by(trial.id).limit(1)).first()
    return None if row is None else (Status(row.status), row.message)


def mean_costs(connection: sa.Connection, kernel: str) -> tuple[float, float] | None:
    """The mean seconds that the trials of a kernel's latest searches took on the device, and to compile."""
    search, trial = t.searches.c, t.trials.c
    has_trials = sa.exists().where(trial.search_id == search.id)
    latest = sa.select(search.id).where(is_of_kernel(t.searches, kernel), has_trials).order_by(search.id.desc())
    ids = connection.scalars(latest.limit(_SEARCHES_FOR_COSTS)).all()
    query = sa.select(sa.func.avg(trial.device_s), sa.func.avg(trial.compile_s)).where(is_among(trial.search_id, ids))
    device_s, compile_s = connection.execute(query).one()
    return None if device_s is None else (device_s, compile_s or 0.0)


def trial_row(job: int, search: int, config: Config, outcome: Outcome, timeout_s: float) -> dict[str, Any]:
    """A trial's column values, for ``save``."""
    timing = outcome.timing
    used = outcome.resources
    return dict(
        search_id=search,
        job_id=job,
        config=config.text,
        config_digest=text_digest(config.text),
        status=outcome.status.value,
        message=clean(outcome.message),
        time_us=timing.time_us if timing else None,
        spread_us=timing.spread_us if timing else None,
        samples=timing.samples if timing else None,
        timer=timing.timer if timing else None,
        registers=used.registers,
        spills=used.spills,
        shared_bytes=used.shared_bytes,
        compile_s=used.compile_s,
        device_s=outcome.device_s,
        timeout_s=timeout_s,
        overturned=False,
        created_at=now(),
    )


def save(connection: sa.Connection, rows: Sequence[dict[str, Any]], tag: str | None = None) -> None:
    """Stores trials, and withdraws the winners that their failures disprove.

    A search keeps one row for each config. A stored row is replaced in two cases only: a pass by a failure, and a
    timeout by a trial that had a longer limit.
    """
    statement = insert(connection, t.trials)
    old, new = t.trials.c, statement.excluded
    failed_after_pass = (old.status == "ok") & (new.status != "ok")
    had_longer_limit = (old.status == "timeout") & (new.timeout_s > old.timeout_s)
    # A new row that has no figures from the compiler keeps those of the old one.
    changes = {
        name: sa.func.coalesce(new[name], old[name]) if name in _RESOURCE_COLUMNS else new[name] for name in rows[0]
    }
    changes["overturned"] = old.status == "ok"
    upsert = statement.on_conflict_do_update(
        index_elements=["search_id", "config_digest"], set_=changes, where=failed_after_pass | had_longer_limit
    )
    # One statement may not touch a row twice, so duplicates are dropped. The rows are sorted so that all writers take
    # their locks in one order, and can't deadlock.
    latest = {(row["search_id"], row["config_digest"]): row for row in rows}
    connection.execute(upsert, [latest[key] for key in sorted(latest)])
    # A pass can disprove a winner too, by showing that a case which the winner has failed is sound.
    revoke_failed(connection, {row["search_id"] for row in rows}, tag)


def revoke_failed(connection: sa.Connection, searches: set[int] | None = None, tag: str | None = None) -> None:
    """Withdraws the current winners whose configs have a failed trial in ``searches``, or in any search.

    A failure on a case that the winner was chosen on withdraws it under every tag. Under ``tag``, so does a wrong
    result or a crash on any other case of its key, even if the job stops before it has picked another winner, but
    only once some config has passed that case. Until then it may be a broken workload.
    """
    search, trial, winner, times = t.searches.c, t.trials.c, t.winners.c, t.winner_times.c
    current_for_key = (
        (winner.version_id == search.version_id) & (winner.key_digest == search.key_digest) & winner.current
    )
    trial_of_winner = (trial.search_id == search.id) & (trial.config == winner.config)
    joined = t.searches.join(t.winners, current_for_key).join(t.trials, trial_of_winner)
    chosen_on_this_case = sa.exists().where(times.winner_id == winner.id, times.search_id == search.id)
    wrong_under_tag = (winner.tag == clean(tag or "")) & trial.status.in_([Status.WRONG.value, Status.CRASHED.value])
    other = t.trials.alias()
    case_is_sound = sa.exists().where(other.c.search_id == search.id, other.c.status == "ok")
    disproved = chosen_on_this_case | (wrong_under_tag & case_is_sound)
    query = sa.select(winner.id).select_from(joined).where(trial.status != "ok", disproved)
    if searches:
        query = query.where(is_among(search.id, searches))
    if failed_ids := connection.scalars(query).all():
        connection.execute(sa.update(t.winners).where(is_among(winner.id, failed_ids)).values(current=None))


def select_trials(connection: sa.Connection, *conditions: Any) -> Iterator[Trial]:
    """The trials that meet SQL conditions on them or on their search, version and target, oldest first."""
    search, version = t.searches.c, t.versions.c
    query = sa.select(
        t.trials,
        search.given,
        search.key,
        search.workload,
        search.reference,
        version.kernel,
        version.fingerprint,
        *TARGET_COLUMNS,
    )
    query = query.select_from(t.trials.join(t.searches).join(t.versions).join(t.targets))
    query = query.where(*conditions).order_by(t.trials.c.id + 0)  # The sum keeps the database from walking all ids.
    for row in connection.execute(query.execution_options(yield_per=ROWS_PER_FETCH)):
        yield Trial(
            id=row.id,
            kernel=row.kernel,
            case=Fields.parse(row.given),
            key=Key.parse(row.key),
            config=Config.parse(row.config),
            target=target_of(row),
            status=row.status,
            message=row.message,
            time_us=row.time_us,
            spread_us=row.spread_us,
            samples=row.samples,
            timer=row.timer,
            registers=row.registers,
            spills=row.spills,
            shared_bytes=row.shared_bytes,
            compile_s=row.compile_s,
            workload=row.workload,
            fingerprint=row.fingerprint,
            verified=row.reference is not None,
            job=row.job_id,
            search=row.search_id,
        )


def find_trials(
    connection: sa.Connection,
    kernel: str | None = None,
    job: int | None = None,
    status: str | None = None,
    searches: Iterable[int] | None = None,
    id: int | None = None,
    failed: bool = False,
) -> list[Trial]:
    """The trials that match every filter that is given. ``failed`` keeps only those that did not pass."""
    trial = t.trials.c
    wanted = [(t.versions.c.kernel, kernel), (trial.job_id, job), (trial.status, status), (trial.id, id)]
    conditions = [column == value for column, value in wanted if value is not None]
    if failed:
        conditions.append(t.has_failed)
    if searches is not None:
        conditions.append(is_among(trial.search_id, searches))
    return list(select_trials(connection, *conditions))


def searches_with_trials(
    connection: sa.Connection, kernel: str | None, wanted: Key, *, job: int | None, status: str | None
) -> dict[tuple[Key, Fields], list[int]]:
    """By key and case, the ids of the searches that have such trials, and that ``may_have`` the wanted fields."""
    search, trial = t.searches.c, t.trials.c
    query = sa.select(search.id, search.key, search.given).where(may_have(wanted, search.key, search.given))
    if kernel is not None:
        query = query.where(is_of_kernel(t.searches, kernel))
    # The sum keeps the database from reading all the job's trials for each search.
    filters = [
        column == value for column, value in ((trial.job_id + 0, job), (trial.status, status)) if value is not None
    ]
    found = defaultdict(list)
    for id, key, given in connection.execute(query.where(sa.exists().where(trial.search_id == search.id, *filters))):
        found[Key.parse(key), Fields.parse(given)].append(id)
    return found


def job_options(connection: sa.Connection, job: int) -> dict[str, Any]:
    return dict(json.loads(connection.execute(sa.select(t.jobs.c.options).where(t.jobs.c.id == job)).scalar_one()))
