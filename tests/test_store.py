"""One suite, on SQLite and on PostgreSQL."""

import concurrent.futures
import multiprocessing
import sqlite3
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

import tunefleet
from tunefleet.db import jobs, tables, trials, winners
from tunefleet.db.database import Database
from tunefleet.model import Basis, Case, CaseTime, Config, Fields, Key, Outcome, Search, Status, Target, Timing, Winner

SEARCH = Search(
    "work:'; DROP TABLE trials;--",
    "1:0",
    Key(M=2**40),
    Target("GPU", "sm_90", Fields()),
    Case("work:w", Fields()),
    Basis(Fields(), "", "", "r", Fields()),
    "events",
)
TIMING = Timing(5.0, 0.1, 8, "events")


def start(database, uid="job"):
    job = database.write(lambda c: jobs.begin(c, uid, "tune", "w", "default", {}))
    return job, database.write(lambda c: trials.add_searches(c, [SEARCH]))[0]


def save(database, config, outcome):
    row = trials.trial_row(*start(database), config, outcome, 60)
    database.write(lambda c: trials.save(c, [row]))


def crown(store, number):
    with Database(store, writing=True) as database:
        job, search = start(database, f"job{number}")
        winner = Winner(Config(n=number), (CaseTime(search, Timing(number + 1, 0, 8, "events")),), True)

        def write(connection):
            version = winners.set_head(connection, "default", SEARCH, None)
            winners.promote(connection, f"win{number}", job, "default", version, SEARCH.key, winner, "new")

        database.write(write)
        database.write(write)  # As after a commit whose answer was lost.


def test_the_migrations_build_the_schema(store):
    with Database(store, writing=True) as database:
        settings = dict(version_table=tables.VERSION_TABLE)
        assert (
            database.write(lambda c: compare_metadata(MigrationContext.configure(c, opts=settings), tables.metadata))
            == []
        )


def test_awkward_values_come_back_whole(store):
    config = Config(big=2**70, huge=1e22, nan=float("nan"), text="\0\udc80'\"", shape=(1, 2))
    with Database(store, writing=True) as database:
        save(database, config, Outcome(Status.ERROR, "a\0b\udc80"))
        (trial,) = database.read(trials.find_trials, [])
    assert (trial.config, trial.key, trial.kernel, trial.message) == (config, SEARCH.key, SEARCH.kernel, "a\\0b\\udc80")


def test_a_failure_replaces_a_pass_and_dethrones_it_for_good(store):
    passed = Outcome(Status.OK, timing=TIMING)
    with Database(store, writing=True) as database:
        save(database, Config(n=1), passed)
        crown(store, 1)
        assert tunefleet.best(SEARCH.kernel)[0].config == dict(n=1)
        for outcome in (Outcome(Status.WRONG, "raced"), passed):
            save(database, Config(n=1), outcome)
        assert [(t.status, t.time_us) for t in database.read(trials.find_trials, [])] == [("wrong", None)]
    with pytest.raises(tunefleet.NoAnswer):
        tunefleet.best(SEARCH.kernel)


def test_many_drivers_create_one_store_and_change_one_winner_atomically(store):
    context = multiprocessing.get_context("fork")
    with concurrent.futures.ProcessPoolExecutor(16, context) as pool:
        list(pool.map(crown, [store] * 16, range(16)))
    with Database(store) as database:
        history = database.read(lambda c: winners.find_winners(c, "default", current=False), [])
    assert len(history) == 16 and sum(stored.current for stored in history) == 1
    assert all(stored.winner.times[0].timing.time_us == stored.winner.config["n"] + 1 for stored in history)


@pytest.mark.parametrize(
    ("statements", "cause"),
    [
        (["CREATE TABLE trials (x int)"], "not a tunefleet store"),
        (["CREATE TABLE tunefleet_version (version_num text)", "INSERT INTO tunefleet_version VALUES ('9')"], "newer"),
    ],
)
def test_a_foreign_or_newer_store_is_refused_untouched(cli, workloads, store, statements, cause):
    with Database(store) as database:
        engine = sa.create_engine(database.address.url, poolclass=sa.NullPool)
    with engine.begin() as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
    before = database.address.path and database.address.path.read_bytes()
    for line in ("tune plain.py:sums N=4", "best total"):
        assert cause in cli(line, code=2).err
    assert len(sa.inspect(engine).get_table_names()) == 1
    assert before == (database.address.path and database.address.path.read_bytes())


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("notes.txt", "not a tunefleet store"),
        (".", "is a folder"),
        ("notes.txt/a.db", "not a folder"),
        ("locked.db", "permission"),
        ("mysql://h/db", "not mysql"),
        ("runtime_resources/x/a.db", "temporary"),
    ],
)
def test_a_store_that_cannot_be_written_is_named(cli, workloads, path, cause):
    Path("notes.txt").write_text("These are my notes.\n" * 10)
    sqlite3.connect("locked.db").close()
    Path("locked.db").chmod(0o444)
    assert cause in cli(f"tune plain.py:sums N=4 --store {path}", code=2).err


def test_a_password_reaches_neither_the_terminal_nor_the_store_nor_the_users_code(cli, write, postgres):
    write("""
        import os, tunefleet
        @tunefleet.tunable(space=[dict(n=1)])
        def kernel(x, *, config): raise RuntimeError(os.environ.get("TUNEFLEET_STORE"))
        @tunefleet.workload(kernel, reference=lambda x: x)
        def work(): return (1,)
    """)
    url = postgres.new_database()
    said = [cli("tune work.py:work", 1, {"TUNEFLEET_STORE": url.replace("postgresql:", "postgres:")})]
    said += [cli(f"{command} --json --store {url}") for command in ("jobs", "trials")]
    said += [
        cli(f"jobs --store {url}_missing", 3),
        cli(f"jobs --store {url.replace('-pw@', '-pw@@')}", 2),
        cli(f"best nothing --store {url}", 1),
    ]
    assert not [ran for ran in said if "s3cret" in ran.out + ran.err]
