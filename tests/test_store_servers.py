"""A PostgreSQL store as it is deployed: behind PgBouncer, through a failover, and on a server that freezes."""

import concurrent.futures
import contextlib
import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

import psutil
import psycopg
import pytest
import warm_start
from pooler import PgBouncer
from servers import Postgres, wait_until
from test_store import SEARCH, TIMING, save, start

import tunefleet
from tunefleet.api import stores
from tunefleet.db import database as database_module
from tunefleet.db import jobs, locks, trials, watching
from tunefleet.db.address import Address
from tunefleet.db.database import Database
from tunefleet.errors import BadInput, Unavailable
from tunefleet.model import Config, Outcome, Status

CONFIGS = 16
LOCK = "ab" * 16
PASSED = Outcome(Status.OK, timing=TIMING)
WORK = f"""
import os, time, tunefleet
seen = set()

@tunefleet.tunable(space=tunefleet.grid(n=range({CONFIGS})), key=lambda x: {{}})
def kernel(x, *, config):
    seen.add(config["n"])
    while len(seen) > {CONFIGS // 2} and os.path.exists("hold"):
        time.sleep(0.01)
    time.sleep(0.001 if config["n"] else 0)
    return x

@tunefleet.workload(kernel, reference=lambda x: x)
def work():
    return (1.0,)
"""
COMMAND = """
import os, sys
from tunefleet import cli
from tunefleet.db import database, outage, watching
from tunefleet.scheduler import recorder

database.OUTAGE_S, recorder._LAST_WRITE_PATIENCE_S = float(sys.argv.pop(1)), 0.2
watching._PROBE_AFTER_S = outage._REPORT_AFTER_S = database._LONGEST_PAUSE_S = 0.1
with open("pid", "w") as file:
    file.write(str(os.getpid()))
with open("err", "w") as file:
    os.dup2(file.fileno(), 2)
cli.main()
"""


class Job:
    """A command with short waits for the store. It pauses half way through its trials until it is released."""

    def __init__(self, store, line="tune work.py:work --strategy exhaustive", patience_s=120):
        Path("work.py").write_text(WORK)
        Path("hold").touch()
        self._store = store
        arguments = ("-c", COMMAND, str(patience_s), *line.split(), "--store", store)
        self._thread = concurrent.futures.ThreadPoolExecutor(1)
        self._done = self._thread.submit(warm_start.python, *arguments, imports=[warm_start.COMMANDS])

    def __enter__(self):
        wait_until(lambda: self._done.done() or stored(self._store))
        assert not self._done.done(), self.err
        return self

    @property
    def err(self):
        return Path("err").read_text()

    def release(self):
        Path("hold").unlink()

    def wait_for_outage(self):
        wait_until(lambda: self._done.done() or "the store is not answering" in self.err)
        assert not self._done.done(), self.err

    def send(self, number):
        os.kill(int(Path("pid").read_text()), number)

    def exit_code(self):
        done = self._done.result(timeout=60)
        assert "Traceback" not in self.err and Postgres.password not in done.stdout + self.err, self.err
        return done.returncode

    def __exit__(self, *exception):
        if not self._done.done():
            self.send(signal.SIGKILL)
        self._thread.shutdown()


def stored(store):
    with Database(store) as database:
        return [trial.config["n"] for trial in database.read(trials.find_trials, [])]


def assert_complete(store):
    assert sorted(stored(store)) == list(range(CONFIGS))
    assert len(tunefleet.best("kernel", store=store)) == 1
    with Database(store) as database:
        assert database.read(jobs.list_jobs, [])[-1].status == "done"


def ask(url, query):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(query)
        return cursor.fetchall() if cursor.description else None


def set_for_new_sessions(url, setting):
    ask(
        f"{url}?options=-cdefault_transaction_read_only%3Doff", f"ALTER DATABASE {url.rpartition('/')[2]} SET {setting}"
    )


def lock_holders(url):
    """The oldest transaction that each keeps vacuum from removing, if any."""
    query = "SELECT backend_xmin FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory'"
    return [xmin for (xmin,) in ask(url, f"{query} AND datname = current_database()")]


def is_free(store):
    with Database(store) as database, locks.locked(database, LOCK) as acquired:
        return acquired


@pytest.fixture(scope="module")
def pooler(postgres):
    with PgBouncer(postgres, pool_size=2) as bouncer:
        yield bouncer


@pytest.fixture
def short_waits(monkeypatch):
    monkeypatch.setattr(database_module, "OUTAGE_S", 0.8)
    monkeypatch.setattr(watching, "_PROBE_AFTER_S", 0.1)
    monkeypatch.setattr(locks, "_RENEW_S", 0.05)


def test_upgrade_sweep_and_copy_through_a_pool_of_two_leave_nothing_in_its_sessions(write, postgres, pooler):
    direct = postgres.new_database()
    pooled = pooler.url(direct)
    assert stores.upgrade(pooled)["to"]
    write('strategy = "exhaustive"\n[[sweep]]\nworkload = "work.py:work"\n', "nightly.toml")
    with Job(pooled, "sweep nightly.toml") as job:
        with pytest.raises(Unavailable, match=r"another sweep of nightly\.toml is running"):
            tunefleet.sweep("nightly.toml", store=pooled)
        assert lock_holders(direct) == [None]
        job.release()
        assert job.exit_code() == 0
    assert_complete(pooled)
    other = pooler.url(postgres.new_database())
    assert stores.copy(pooled, other)["trials"] == CONFIGS
    assert_complete(other)
    assert lock_holders(direct) == []
    with psycopg.connect(pooled) as one, psycopg.connect(pooled) as two:
        for session in (one, two):
            assert session.execute("SELECT name FROM pg_prepared_statements").fetchall() == []
            changed = "SELECT name FROM pg_settings WHERE source = 'session' AND setting <> reset_val"
            assert session.execute(changed).fetchall() == []


def hold_until_killed(store):
    with Database(store) as database, locks.locked(database, LOCK):
        signal.pause()


def test_a_pooled_lock_outlasts_the_servers_idle_limit_and_ends_with_its_holder(postgres, pooler):
    direct = postgres.new_database()
    set_for_new_sessions(direct, "idle_in_transaction_session_timeout = '200ms'")
    set_for_new_sessions(direct, "default_transaction_isolation = 'repeatable read'")
    holder = multiprocessing.get_context("fork").Process(target=hold_until_killed, args=[pooler.url(direct)])
    holder.start()
    try:
        wait_until(lambda: lock_holders(direct), 30)
        time.sleep(0.4)
        assert lock_holders(direct) == [None] and not is_free(pooler.url(direct))
    finally:
        holder.kill()
        holder.join()
    wait_until(lambda: not lock_holders(direct), 30)
    assert is_free(pooler.url(direct))


def test_a_pool_with_no_connection_beside_the_locks_is_named(postgres, monkeypatch):
    monkeypatch.setattr(locks, "_ANSWER_TIMEOUT_S", 0.3)
    direct = postgres.new_database()
    with PgBouncer(postgres, pool_size=1) as pooler:
        with pytest.raises(Unavailable, match="pool must be larger"):
            is_free(pooler.url(direct))
        wait_until(lambda: not lock_holders(direct), 30)


def test_a_job_waits_out_a_demoted_server_and_a_read_only_one_is_refused_at_once(postgres):
    store = postgres.new_database()
    with Job(store) as job:
        set_for_new_sessions(store, "default_transaction_read_only = on")
        others = "datname = current_database() AND pid <> pg_backend_pid()"
        ask(store, f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}")
        job.release()
        job.wait_for_outage()
        with pytest.raises(BadInput, match=r"can't write the store .* read-only"):
            Database(store, writing=True)
        assert stored(store)
        set_for_new_sessions(store, "default_transaction_read_only = off")
        assert job.exit_code() == 0
    assert_complete(store)


@pytest.mark.parametrize(
    ("given", "hosts"),
    [
        ("postgres://me:s3c,ret@a:1,b/db?sslmode=require", ["a:1", "b:5432"]),
        ("postgresql://me:s3c%2Fret@[::1]:1,b:2/db", ["[::1]:1", "b:2"]),
        ("postgresql://me:s3cret@/db?host=a:1&host=b:2", ["a:1", "b:2"]),
        ("postgresql://me:s3cret@a,b/db?port=6432", ["a", "b"]),
    ],
)
def test_an_address_may_list_several_hosts(given, hosts):
    address = Address.parse(given)
    assert str(address) == f"postgresql://me:***@{','.join(hosts)}/db"
    assert Address.parse(address.with_password) == address and address.hosts == hosts


def both(store, first, second):
    return store.replace(f"127.0.0.1:{first.port}", f"127.0.0.1:{second.port},127.0.0.1:{first.port}")


def catch_up(primary, replica):
    ((position,),) = ask(primary.url("postgres"), "SELECT pg_current_wal_flush_lsn()")
    wait_until(lambda: ask(replica.url("postgres"), f"SELECT pg_last_wal_replay_lsn() >= '{position}'") == [(True,)])


def test_a_failover_to_a_replica_that_is_behind(monkeypatch):
    """One writer has lost nothing, one its last trial, and one its job and search. Others then get their numbers."""
    monkeypatch.setattr(locks, "_RENEW_S", 0.05)
    with contextlib.ExitStack() as stack:
        primary = stack.enter_context(Postgres())
        direct = [primary.new_database() for _ in range(3)]
        replica = stack.enter_context(Postgres(replica_of=primary))
        whole, lost_trial, lost_ids = (both(store, primary, replica) for store in direct)
        one, two = (stack.enter_context(Database(store, writing=True)) for store in (lost_trial, lost_ids))
        save(one, Config(n=1), PASSED)
        two.prepare()
        assert stack.enter_context(locks.locked(one, LOCK))
        job = stack.enter_context(Job(whole))
        job.send(signal.SIGSTOP)  # so that it commits nothing more
        catch_up(primary, replica)
        replica.promote()
        save(one, Config(n=2), PASSED)
        row = trials.trial_row(*start(two), Config(n=3), PASSED, 60)
        primary.stop()

        with Database(lost_ids, writing=True) as newcomer:
            assert start(newcomer, "newcomer") == (row["job_id"], row["search_id"])
            for number in range(10):
                start(newcomer, f"job{number}")
        for _ in range(2):
            with pytest.raises(Unavailable, match="has lost this command's last commits"):
                two.write(lambda connection: trials.save(connection, [row]))
        assert stored(lost_ids) == []

        with pytest.raises(Unavailable, match="has lost this command's last commits"):
            save(one, Config(n=3), PASSED)
        save(one, Config(n=3), PASSED)  # A job that is stopping can store what it holds.
        assert stored(lost_trial) == [1, 3]
        wait_until(lambda: lock_holders(lost_trial), 30)

        job.send(signal.SIGCONT)
        job.release()
        assert job.exit_code() == 0
        assert_complete(whole)


def test_a_job_goes_on_when_a_frozen_server_thaws(postgres, pooler):
    store = pooler.url(postgres.new_database())
    with Job(store) as job:
        with postgres.frozen():
            job.release()
            job.wait_for_outage()
        assert job.exit_code() == 0
    assert_complete(store)


@pytest.mark.parametrize(("number", "code"), [(None, 3), (signal.SIGTERM, 143)])
def test_a_job_on_a_frozen_server_ends_with_its_patience_or_at_a_signal(postgres, number, code):
    with Job(postgres.new_database(), patience_s=120 if number else 1) as job, postgres.frozen():
        job.release()
        if number:
            job.wait_for_outage()
            job.send(number)
        assert job.exit_code() == code
        assert number or "error: can't use the store" in job.err


def test_a_query_gives_up_on_a_frozen_server_but_not_on_a_slow_one(postgres, pooler, short_waits, monkeypatch):
    store = pooler.url(postgres.new_database())
    attempts, notes = [], []

    def slow(connection):
        attempts.append(connection)
        return connection.exec_driver_sql("SELECT 7 FROM pg_sleep(1.2)").scalar()

    with Database(store, writing=True) as database:
        database.on_outage = notes.append
        database.prepare()
        assert (database.read(slow, None), len(attempts), notes) == (7, 1, [])
        monkeypatch.setattr(watching, "_ANSWER_TIMEOUT_S", 0.3)
        with postgres.frozen(), pytest.raises(Unavailable, match="silent"):
            tunefleet.best(SEARCH.kernel, store=store)


def test_a_connection_that_leads_nowhere_is_replaced(postgres, monkeypatch):
    monkeypatch.setattr(watching, "_PROBE_AFTER_S", 0.1)
    backends = []

    def work(connection):
        backends.append(psutil.Process(connection.exec_driver_sql("SELECT pg_backend_pid()").scalar()))
        if len(backends) == 1:
            backends[0].suspend()
        return jobs.begin(connection, "job", "tune", "w", "default", {})

    with Database(postgres.new_database(), writing=True) as database:
        database.patience_s = 20
        try:
            assert database.write(work) == 1 and len(backends) == 2
        finally:
            backends[0].resume()


def test_ctrl_c_ends_a_query_and_its_work_on_the_server(postgres):
    store = postgres.new_database()

    def sleepers():
        return ask(store, "SELECT pid FROM pg_stat_activity WHERE wait_event = 'PgSleep'")

    def interrupt():
        wait_until(sleepers, 30)
        os.kill(os.getpid(), signal.SIGINT)

    with Database(store, writing=True) as database, pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        database.write(lambda connection: connection.exec_driver_sql("SELECT pg_sleep(100)"))
    wait_until(lambda: not sleepers(), 30)
