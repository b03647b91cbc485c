"""``db prune``, on stores that real sweeps have filled over a simulated year."""

import datetime
import functools
import os
import shutil
import types

import old_store
import pytest
import sqlalchemy as sa
from simulated_sweeps import FILE, CodePool, open_now, verdicts

import tunefleet
from tunefleet.api import accepting, queries, stores
from tunefleet.api import winners as winner_api
from tunefleet.db import database as database_module
from tunefleet.db import jobs, operations, tables
from tunefleet.db.database import Database
from tunefleet.db.pruning import deleting
from tunefleet.model import Case, Config, Fields, Timing
from tunefleet.operations import OperationTime, Part
from tunefleet.workers.protocol import WorkloadError

TWO_VERSIONS = old_store.Size(keys=2, nights=80, trials=40, bans=1, versions=2)


@pytest.fixture
def days_ago(monkeypatch):
    """Sets the store's clock. Sweeps read, and prunes keep, only three finals of a key, so that a few nights will do."""
    clock = types.SimpleNamespace(days=0)

    class Shifted(datetime.datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.datetime.now(tz) - datetime.timedelta(days=clock.days)

    monkeypatch.setattr(database_module, "datetime", types.SimpleNamespace(**vars(datetime) | {"datetime": Shifted}))
    monkeypatch.setattr("tunefleet.scheduler.history.FINALS_READ", 3)
    monkeypatch.setattr("tunefleet.api.pruning.FINALS_READ", 3)
    return lambda days: setattr(clock, "days", days)


@pytest.fixture
def nights(sweep, days_ago):
    def nights(*days, **code):
        for day in days:
            days_ago(day)
            result = sweep(**code)
        days_ago(0)
        return result

    return nights


def row_counts():
    with Database(None) as database:
        return {
            name: database.read(lambda c, table=table: c.scalar(sa.select(sa.func.count()).select_from(table)), 0)
            for name, table in tables.metadata.tables.items()
        }


def all_answers(tags=("default",), store=None):
    found = [accepting.open_regressions(store=store), winner_api.list_bans(store=store)]
    for tag in tags:
        for name in (each.kernel for each in queries.kernels(tag=tag, store=store) if each.winners):
            found += [tunefleet.best(name, key, tag=tag, store=store) for key in (None, dict(N=77))]
        exported = tunefleet.export(tag=tag, store=store, max_versions=20)
        found += [exported.text, exported.notes]
    return found


def fingerprints(**filters):
    return sorted({trial.fingerprint.removeprefix("1:") for trial in queries.trials("edited", **filters)})


def three_versions(nights):
    """Returns the night of the middle one."""
    nights(301, edit="oldest")
    result = nights(300, edit="first")
    nights(200, 199, 150, 1, edit="second")
    return result


def test_a_prune_changes_no_answer_and_the_next_night_measures_nothing(nights, sweep, write):
    nights(330, edit="released", tag="stable")
    write(FILE.format([1, 2, 9]), "wide.toml")
    nights(310, edit="wide", file="wide.toml")
    nights(305, edit="elsewhere", device="Other")
    three_versions(nights)
    tunefleet.ban("edited", dict(N=2), config=dict(x=4))
    before, counts = all_answers(["default", "stable"]), row_counts()

    planned = tunefleet.prune("90d", dry_run=True)
    assert row_counts() == counts
    done = tunefleet.prune("90d")
    after = row_counts()
    assert done.deleted == planned.deleted == {name: counts[name] - after[name] for name in done.deleted}
    assert all(done.deleted[name] for name in ("winners", "winner_times", "trials", "searches")) and not done.notes
    # The wide one has a key that the newest lacks, so exports keep it.
    assert fingerprints() == ["elsewhere", "released", "second", "wide"]
    assert all_answers(["default", "stable"]) == before
    assert not any(tunefleet.prune("90d").deleted.values()) and row_counts() == after

    assert sweep(edit="second").measured == sweep(edit="released", tag="stable").measured == 0
    (regression,) = sweep(edit="fourth", slowdown=1.3).findings
    assert regression.kind == "regression" and regression.changed == ("kernel",)


def test_a_version_that_was_replaced_lately_stays_in_exports(nights):
    nights(400, edit="first")
    nights(350, 300, edit="second")
    nights(280, edit="third")
    before = all_answers()
    tunefleet.prune("1h")
    assert fingerprints() == ["second", "third"] and all_answers() == before


def test_the_past_is_told_as_it_was_or_not_at_all(nights, sweep, write, cli):
    write(FILE.format([1, 2, 3]), "nightly.toml")
    nights(300, edit="first")
    old = nights(250, edit="second")
    at_horizon = nights(200, 199, 198, 150, edit="third")
    whole = nights(60, edit="third")
    partial = nights(50, edit="fourth", by_hand=True)
    nights(40, 1, edit="fourth")
    tables_then = {result.job: tunefleet.export(job=result.job).text for result in (at_horizon, whole)}
    newest_alone = tunefleet.export(job=partial.job, max_versions=1).text
    trial = queries.trials("edited")[0].id
    tunefleet.prune("90d")

    assert {job: tunefleet.export(job=job).text for job in tables_then} == tables_then
    stores.copy("store.db", "copy.db")
    for store in ("store.db", "copy.db"):
        with pytest.raises(tunefleet.NoAnswer, match="pruned up to"):
            tunefleet.export(job=old.job, store=store)
    with pytest.raises(tunefleet.NoAnswer, match="pruned up to"):
        tunefleet.rollback("edited", job=old.job)
    # That job left a key out, so its table had every earlier version.
    with pytest.raises(tunefleet.NoAnswer, match=r"earlier version .* has been pruned"):
        tunefleet.export(job=partial.job)
    assert tunefleet.export(job=partial.job, max_versions=1).text == newest_alone
    assert tunefleet.export(job=sweep(edit="fourth").job).text == tunefleet.export().text
    assert "was pruned" in cli("history edited N=2").err and "may have been pruned" in cli(f"repro {trial}", 2).err


def test_old_code_that_comes_back_is_searched_again_but_not_for_what_was_wrong(nights, sweep):
    nights(300, edit="first", wrong=(2,))
    nights(250, 150, edit="second")
    tunefleet.prune("90d")
    assert fingerprints(status="wrong") == ["first"]
    # The config is right this time, as one with a race may be.
    result = sweep(edit="first")
    assert result.measured == 1 and tunefleet.best("edited")[0].config == dict(x=3)


def test_a_case_that_cannot_be_run_any_more_still_rules_out_what_it_never_passed(nights, sweep, write, monkeypatch):
    write(FILE.format([5]), "gone.toml")
    nights(320, file="gone.toml", edit="oldest", key=dict(N=2), space=(2, 3, 4))
    nights(310, file="gone.toml", edit="older", key=dict(N=2), space=(2, 3, 4), wrong=(2,))
    nights(300, file="gone.toml", edit="old", key=dict(N=2), space=(4,))
    discover = CodePool.discover

    def without_that_case(pool, case):
        return WorkloadError(case, "its file is gone") if case.params["N"] == 5 else discover(pool, case)

    monkeypatch.setattr(CodePool, "discover", without_that_case)
    nights(250, 150, edit="second")
    assert tunefleet.prune("90d").deleted["trials"] and "oldest" in fingerprints()
    sweep(edit="third")
    assert tunefleet.best("edited")[0].config == dict(x=3)
    tunefleet.retire("work:work", dict(N=5))
    tunefleet.prune("90d")
    sweep(edit="third")
    assert tunefleet.best("edited")[0].config == dict(x=2)


def test_rollbacks_and_regressions_keep_their_meaning(nights, sweep, days_ago):
    nights(300, edit="first", space=(3, 4))
    nights(290, edit="second")
    accepted = nights(250, edit="slower", slowdown=1.3)
    days_ago(249)
    tunefleet.accept(job=accepted.job)
    still_open = nights(240, edit="slowest", slowdown=2)
    nights(200, 199, 150, edit="slowest", slowdown=2)
    assert tunefleet.prune("90d").deleted["winners"]
    assert open_now() == [(2, still_open.job)]
    assert [job.regressions for job in queries.jobs() if job.id == accepted.job] == [1]

    (change,) = tunefleet.rollback("edited").changes
    assert change.config == dict(x=3)
    tunefleet.prune("1ms")
    assert sweep(edit="slowest", slowdown=2).measured == 0 and tunefleet.best("edited")[0].config == dict(x=3)
    sweep(edit="mended", slowdown=0.5)
    assert open_now() == []


def test_a_rollback_still_finds_a_winner_of_long_ago(nights):
    nights(300, edit="first", space=(4,))
    nights(250, 249, 248, 200, 150, edit="second")
    assert tunefleet.prune("90d").deleted["winners"]
    assert [change.config for change in tunefleet.rollback("edited").changes] == [dict(x=4)]


def test_an_operations_times_go_but_for_the_latest_and_the_one_that_best_shows(store, days_ago):
    old_store.build(store, old_store.Size(keys=1, nights=2, trials=10, bans=0, versions=1))
    (answer,) = tunefleet.best("kernel")
    case = Case("simulated:model", Fields())
    with Database(store, writing=True) as database:
        for day in range(200, 190, -1):
            days_ago(day)
            part = Part(answer.kernel, "1:0", answer.key, answer.config if day >= 199 else Config(x=-1))
            timing = Timing(day, 0, 8, "events")
            time = OperationTime(case, answer.target, Fields(), "", "", "events", (part,), timing, None, None, (), "")
            database.write(functools.partial(operations.save, uid=str(day), job=1, tag="default", time=time))
        days_ago(0)
        deleted = tunefleet.prune("90d").deleted
        left = database.read(lambda connection: operations.history(connection, "default", latest=99), [])
    assert deleted["operations"] == deleted["operation_parts"] == 6
    assert [each.time.timing.time_us for each in left] == [199, 193, 192, 191]
    assert [each.time_us for each in tunefleet.best("kernel")[0].operations] == [199]


def test_old_findings_go_unless_a_report_shows_them(nights):
    nights(300, 200, wrong=(2, 3, 4))
    attention = tunefleet.report().attention
    assert tunefleet.prune("90d").deleted["findings"] and tunefleet.report().attention == attention != []


def test_old_gates_go_and_a_recent_verdict_is_repeated(nights, gate):
    nights(300)
    nights(299, against="default", edit="abandoned", slowdown=1.3)
    nights(10, against="default", edit="open", slowdown=1.3)
    assert tunefleet.prune("90d").deleted["trials"] and fingerprints() == ["main", "open"]
    for edit, measured in (("open", 0), ("abandoned", 3)):
        result = gate(edit=edit, slowdown=1.3)
        assert (result.measured, result.exit_code) == (measured, 4) and verdicts(result)


@pytest.mark.parametrize(
    ("store", "begins"),
    [("sqlite", "before"), ("sqlite", "after the plan"), ("postgresql", "in the middle")],
    indirect=["store"],
)
def test_a_running_job_keeps_the_trials_that_it_may_reuse(store, monkeypatch, begins):
    old_store.build(store, TWO_VERSIONS)
    before = all_answers()

    def begin_job():
        with Database(None, writing=True) as database:
            return database.write(lambda connection: jobs.begin(connection, "other", "tune", "work", "default", {}))

    def after_a_job_begins(method):
        return lambda *args, **kwargs: begin_job() and method(*args, **kwargs)

    with monkeypatch.context() as patched:
        if begins == "before":
            job = begin_job()
            with Database(None, writing=True) as database:  # It has yet to notice that it was cancelled.
                database.write(lambda connection: jobs.ask_to_stop(connection, job))
        else:
            name = "begin" if begins == "after the plan" else "delete_reusable"
            patched.setattr(deleting.Deletion, name, after_a_job_begins(getattr(deleting.Deletion, name)))
        done = tunefleet.prune("5d")
    assert done.deleted["winners"] and not done.deleted["trials"] and "Prune again" in done.notes[0]
    assert (done.freed_bytes is None) == store.startswith("postgresql")
    assert all_answers() == before
    with Database(None, writing=True) as database:
        job = begin_job()
        database.write(lambda connection: jobs.update(connection, job, status="done"))
    assert tunefleet.prune("5d").deleted["trials"] and all_answers() == before


def test_a_prune_that_is_killed_after_any_transaction_changes_no_answer(nights, monkeypatch):
    old = three_versions(nights)
    before = all_answers()
    shutil.copy("store.db", "whole.db")
    tunefleet.prune("90d", store="whole.db")
    write = Database.write

    def write_and_look(database, work):
        result = write(database, work)
        assert all_answers() == before
        with pytest.raises(tunefleet.NoAnswer, match="pruned"):
            tunefleet.export(job=old.job)
        copies.append(f"killed{len(copies)}.db")
        with database.connect() as connection:
            connection.exec_driver_sql(f"VACUUM INTO '{copies[-1]}'")
        return result

    copies = []
    with monkeypatch.context() as patched:
        patched.setattr(Database, "write", write_and_look)
        tunefleet.prune("90d")
    assert len(copies) == 4
    for copy in copies:
        tunefleet.prune("90d", store=copy)
        assert queries.trials(store=copy) == queries.trials(store="whole.db")
        assert tunefleet.history("edited", store=copy) == tunefleet.history("edited", store="whole.db")


def test_the_command_gives_the_space_back(cli):
    old_store.build("store.db", old_store.Size(keys=10, nights=120, trials=800, bans=4, versions=4))
    size, before = os.path.getsize("store.db"), all_answers()
    assert "Would delete" in cli("db prune --older-than 20d --dry-run").out
    done = cli.json("db prune --older-than 20d")
    assert done["deleted"]["winners"] > 700 and done["deleted"]["trials"] and all_answers() == before
    assert done["freed_bytes"] == size - os.path.getsize("store.db") > size / 3


@pytest.mark.parametrize("duration", ["90", "0d", "-3d", "ninety days", "3mo", "", None, True])
def test_a_bad_duration_is_refused(duration):
    with pytest.raises(tunefleet.BadInput, match="such as 90d"):
        tunefleet.prune(duration)


def test_a_missing_store_is_not_made_and_any_age_will_do(sweep):
    with pytest.raises(tunefleet.BadInput, match="no store"):
        tunefleet.prune("90d")
    assert not os.path.exists("store.db")
    sweep()
    for age in ("99999999999d", "1d12h", 3600, datetime.timedelta(weeks=1)):
        assert not any(tunefleet.prune(age).deleted.values())
    assert [job.command for job in queries.jobs()] == ["sweep"]
