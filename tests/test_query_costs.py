"""A query's cost follows its answer, and not the store. Work is counted in SQLite's own steps, and never timed."""

import itertools
import sqlite3

import old_store
import pytest
import sqlalchemy as sa
from hypothesis import given
from hypothesis import strategies as st
from simulation import SimulatedPool

import tunefleet
from tunefleet.api import accepting, queries
from tunefleet.api import winners as winner_api
from tunefleet.db import conditions, history, sections
from tunefleet.db.database import Database
from tunefleet.model import Config, Key
from tunefleet.runtime.bans import BanIndex
from tunefleet.runtime.keys import has_fields

SMALL = old_store.Size(keys=30, nights=40, trials=1200, bans=3, versions=2)
KEY = dict(N=26 * 16)  # It has an open regression.
QUERIES = {
    "exact": lambda: tunefleet.best("kernel", KEY),
    "nearest": lambda: tunefleet.best("kernel", dict(N=100)),
    "trials": lambda: queries.trials("kernel", KEY),
    "history": lambda: tunefleet.history("kernel", KEY),
    "regressions": lambda: accepting.open_regressions("kernel", KEY),
    "ban": lambda: tunefleet.ban("kernel", dict(N=32)).changes,
    "lift": lambda: winner_api.lift(1),
    "rollback": lambda: tunefleet.rollback("kernel", dict(N=48)).changes,
    "retire": lambda: tunefleet.retire("simulated:work", dict(N=64)),
    "tune": lambda: tunefleet.tune("simulated.py:work", [dict(N=80)], strategy="exhaustive").winners,
}
STEPS_FOR_EACH_KEY = 150  # Enough to look at its text in each version, but not at each of its finals or trials.


@pytest.fixture
def on_connect():
    """Calls a function with each SQLite connection that is opened."""
    calls = []

    def listener(connection, record):
        for call in calls:
            call(connection)

    sa.event.listen(sa.pool.Pool, "connect", listener)
    yield calls.append
    sa.event.remove(sa.pool.Pool, "connect", listener)


@pytest.fixture
def simulated(monkeypatch, write):
    write("def work(N): ...", "simulated.py")
    monkeypatch.setattr("tunefleet.api.running.open_pool", lambda setup, options: SimulatedPool(options, SMALL.configs))


def test_no_query_about_one_key_reads_the_finals_or_trials_of_others(simulated, on_connect, monkeypatch):
    large = old_store.Size(keys=90, nights=40, trials=3600, bans=3, versions=2)
    old_store.build("small.db", SMALL)
    old_store.build("large.db", large)
    ticks = []
    on_connect(lambda connection: connection.set_progress_handler(lambda: ticks.append(1), 10))

    def steps(query, store):
        monkeypatch.setenv("TUNEFLEET_STORE", store)
        ticks.clear()
        assert query()
        return 10 * len(ticks)

    growth = {name: steps(query, "large.db") - steps(query, "small.db") for name, query in QUERIES.items()}
    allowed = STEPS_FOR_EACH_KEY * (large.keys - SMALL.keys)
    assert {name: more for name, more in growth.items() if more > allowed} == {}


def test_queries_work_with_more_keys_than_a_statement_may_have_parameters(on_connect):
    old_store.build("store.db", old_store.Size(keys=130, nights=3, trials=130 * 6, bans=3, versions=1))
    on_connect(lambda connection: connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 120))
    assert len(tunefleet.best("kernel")) == tunefleet.export().entries == tunefleet.report().winners == 130
    assert len(tunefleet.history("kernel")) == 3 * 130
    assert len(tunefleet.rollback("kernel", job=2).changes) == 130
    assert tunefleet.ban("kernel", config=dict(x=1)).bans


def test_a_key_is_found_among_those_that_start_like_it(store):
    old_store.build(store, old_store.Size(keys=10, nights=4, trials=200, bans=2, versions=2))
    assert {each.key["N"] for each in tunefleet.history("kernel", dict(N=16))} == {16}
    assert {each.key["N"] for each in queries.trials("kernel", dict(N=16.0), status="ok", job=1)} == {16}
    for query in (tunefleet.best, tunefleet.history, queries.trials, tunefleet.ban, tunefleet.rollback):
        with pytest.raises(tunefleet.BadInput, match="no field M"):
            query("kernel", dict(M=16))
    with Database(store) as database:
        keys = [Key(N=16), Key(N=32), Key(N=1)]
        latest = database.read(lambda c: history.latest_finals(c, "default", old_store.KERNEL, keys, count=3), [])
    assert [(each.job, each.key["N"]) for each in latest] == list(itertools.product([2, 3, 4], [16, 32]))


def test_the_first_shape_failure_is_that_of_the_whole_list(store, monkeypatch):
    monkeypatch.setattr("tunefleet.db.shape_failures._SEARCHES_PER_QUERY", 3)
    old_store.build(store, old_store.Size(keys=20, nights=1, trials=200, bans=0, versions=1))
    found = queries.trials("kernel")
    expected = {}
    for trial in sorted(found, key=lambda trial: (trial.config.text, trial.key.text)):
        if trial.status == "wrong":
            expected.setdefault(trial.config.text, trial.key)

    def read(connection):
        (section,) = sections.sections(connection, "default")
        return section.first_shape_failure, section.shape_failures

    with Database(store) as database:
        assert database.read(read, None) == (next(iter(expected.items())), expected)


VALUES = st.sampled_from([0, 1, 1.0, 16, -16, 2.5, True, None, "1", "16", "none", "true", "f#1f2e3d4c", "f", [1, 2]])
FIELDS = st.dictionaries(st.sampled_from(["M", "a_b", "é%"]), VALUES, max_size=3).map(Key)


@given(bans=st.lists(st.tuples(FIELDS, FIELDS), max_size=6), key=FIELDS, config=FIELDS)
def test_the_index_of_bans_agrees_with_trying_each(bans, key, config):
    bans = [*bans, (Key(list(key.items())[:1]), Config(M=1))]
    expected = any(has_fields(key, fields) and has_fields(config, values) for fields, values in bans)
    index = BanIndex(bans)
    assert index.forbids(key, config) == expected == bool(index.forbidden(key, [config.text]))


def test_the_sieve_passes_every_spelling_of_a_number(store):
    keys = [Key({name: value}) for name in ("a_b", "é%") for value in (16, 16.0, "16", -16)]
    with Database(store, writing=True) as database:
        for key in keys:
            wanted = {name: int(value) for name, value in key.items()}
            sieves = [conditions.may_have(wanted, sa.literal(text)) for text in (key.text, '{"aXb":16,"é%":17}')]
            assert database.write(lambda c, sieves=sieves: c.execute(sa.select(*sieves)).one()) == (True, False)
