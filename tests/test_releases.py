"""Exports that hold several versions, say where they came from, and go back in time; `diff` and `best --table`."""

import dataclasses
import datetime
import difflib
import json
import subprocess
from pathlib import Path

import pytest
import sqlalchemy as sa
from simulation import TARGET, SimulatedPool, cases, simulate

import tunefleet
from tunefleet import production
from tunefleet.api import commits, stores, submitting, winners
from tunefleet.db import tables as t
from tunefleet.db import trials
from tunefleet.db.database import Database
from tunefleet.model import Config, Fields, Outcome, Status
from tunefleet.runtime import table, table_lines
from tunefleet.scheduler.job_spec import SearchSettings
from tunefleet.scheduler.sweeps.file import SweepEntry
from tunefleet.scheduler.sweeps.job_spec import SweepSpec


def job(version, shapes, *, sweep=False, configs=3, default=None, triton=None, wrong=None, pace=1.0):
    """Tunes a version of the simulated kernel, whose fingerprint is its name. Returns the job's id."""

    class Pool(SimulatedPool):
        target = dataclasses.replace(TARGET, toolchain=Fields(triton=triton)) if triton else TARGET

        def discover(self, case):
            found = super().discover(case)
            info = dataclasses.replace(found.kernels[0], fingerprint=f"1:{version}", default=default)
            return dataclasses.replace(found, kernels=(info,))

        def outcome(self, worker, case, config):
            return Outcome(Status.WRONG, "planted") if config == wrong else super().outcome(worker, case, config)

        def decide(self, task):
            decided = super().decide(task)
            timings = decided.rounds[0].timings
            timings.update({c: dataclasses.replace(each, time_us=each.time_us * pace) for c, each in timings.items()})
            return decided

    spec = None
    if sweep:
        rows = [dict(case.params) for case in cases(shapes)]
        entry = SweepEntry("simulated:work", SearchSettings("exhaustive", None), rows, {}, shapes=None, misses=None)
        spec = SweepSpec([("simulated:work", entry)], 0.05, {})
    return simulate(None, shapes, Pool, spec=spec, configs=configs)[1].job


def sections(**options):
    return table.loads(tunefleet.export(**options).text.encode(), "exported")


def held(found=None, **options):
    """Each version with its number of keys, the newest last."""
    return [(section.fingerprint[2:], len(section.keys)) for section in found or sections(**options)]


def age_by(days):
    def move(connection):
        for column in (t.jobs.c.started_at, t.winners.c.created_at):
            for id, moment in connection.execute(sa.select(column.table.c.id, column)).all():
                values = {column.name: moment - datetime.timedelta(days=days)}
                connection.execute(sa.update(column.table).where(column.table.c.id == id).values(values))

    with Database(None, writing=True) as database:
        database.write(move)


def test_an_experiment_keeps_productions_answers_and_everything_says_so(store):
    job("prod", 8, default=Config(x=0), wrong=Config(x=0))
    (before,) = sections()
    job("trial", 1, default=Config(x=1))
    done = tunefleet.export("tuned.json")
    assert held() == held(production.read_sections([store], "default")) == [("prod", 8), ("trial", 1)]
    assert "kept the earlier version prod of job 1" in done.notes[0] and "lacks 7 keys (N=32;" in done.notes[0]
    after = sections()[0]
    assert after.default_is_wrong and after.entries(after.sorted_keys()) == before.entries(before.sorted_keys())
    (finding,) = tunefleet.report().attention
    assert finding.kind == "uncovered" and "lacks 7 keys" in finding.message
    assert "left out 7 keys" in tunefleet.export(format="csv").notes[0]

    answers = tunefleet.best("kernel", table="tuned.json")
    assert [bool(answer.flags) for answer in answers] == [False] + [True] * 7
    assert [answer.match for answer in tunefleet.best("kernel", dict(N=20), table="tuned.json")] == ["nearest"]

    (loss,) = tunefleet.export("tuned.json", max_versions=1).lost
    assert len(loss.keys) == 8 and "tuned.json has lost 8 keys" in loss.message
    job("prod", 8, default=Config(x=0), wrong=Config(x=0))  # The edit is undone.
    assert held() == [("trial", 1), ("prod", 8)] and not tunefleet.report().attention


def test_a_version_that_the_newest_covers_is_kept_until_other_code_has_been_tuned_for_30_days():
    job("prod", 2)
    age_by(100)  # Time in which nothing was tuned does not count.
    job("edit", 2)
    assert held() == [("prod", 2), ("edit", 2)] and not tunefleet.report().attention
    tunefleet.export("tuned.json")
    age_by(31)
    assert held() == [("prod", 2), ("edit", 2)]
    job("edit", 2, sweep=True)
    assert "has lost 2 keys" in tunefleet.export("tuned.json").notes[0] and held() == [("edit", 2)]


def test_a_toolchain_with_keys_of_its_own_is_kept_until_those_are_retired():
    job("same", 2, triton="3.6")
    job("same", 1, triton="3.7")
    assert "with triton 3.6" in tunefleet.report().attention[0].message
    age_by(60)
    job("same", 1, triton="3.7", sweep=True)
    assert [section.target.toolchain["triton"] for section in sections()] == ["3.6", "3.7"]
    tunefleet.retire("simulated:work", dict(N=32))
    assert held() == [("same", 1)]


@pytest.mark.parametrize(("swept", "shapes"), [(False, 1), (True, 4)])
def test_no_run_of_experiments_pushes_out_production(swept, shapes):
    job("old", 4)
    job("prod", 4, sweep=swept)
    for number in range(7):
        job(f"try{number}", shapes)
    assert [name for name, _ in held()] == ["old", "prod", "try3", "try4", "try5", "try6"]
    assert "left out the earlier version try2 of job 5 and 2 more" in tunefleet.export().notes[-1]


def test_a_night_that_changes_no_winner_changes_two_lines():
    job("prod", 8, sweep=True)
    old = tunefleet.export().text
    night = job("prod", 8, sweep=True, pace=1.02)
    new = tunefleet.export().text
    changed = [line.split('"')[1] for line in difflib.ndiff(old.splitlines(), new.splitlines()) if line[0] == "+"]
    assert changed == ["origin", "text_crc"] and json.loads(new)["origin"]["job"] == night
    assert table_lines._crc_holds(new.encode())


def test_the_table_of_each_job_can_be_had_again(store):
    texts = {}

    def keep():
        text = tunefleet.export().text
        texts[json.loads(text)["origin"]["job"]] = text

    steps = [
        lambda: job("prod", 3, configs=2),
        lambda: job("prod", 4, configs=9, sweep=True),
        lambda: tunefleet.rollback("kernel"),
        lambda: job("trial", 1, default=Config(x=1)),
        lambda: job("prod", 4, configs=9),
        lambda: tunefleet.ban("kernel", dict(N=64)),
        lambda: tunefleet.ban("kernel", dict(N=16), config=tunefleet.best("kernel", dict(N=16))[0].config),
        lambda: job("prod", 4, configs=12, sweep=True, pace=1.01),
    ]
    for step in steps:
        step()
        keep()
    winners.lift(1)
    stores.copy(store, "copy.db")
    assert len(texts) == len(steps)
    for number, text in texts.items():
        assert tunefleet.export(job=number).text == tunefleet.export(job=number, store="copy.db").text == text
    assert "have since failed or been banned" in tunefleet.export(job=2).notes[-1]
    with pytest.raises(tunefleet.BadInput, match="has no job 99"):
        tunefleet.export(job=99)


def test_a_winner_that_failed_later_is_in_the_table_of_its_time_with_a_warning():
    job("prod", 1)
    (first,) = tunefleet.best("kernel")
    with Database(None, writing=True) as database:
        row = trials.trial_row(job("other", 1), 1, first.config, Outcome(Status.WRONG, "planted"), 60)
        database.write(lambda connection: trials.save(connection, [row]))
    assert held(job=job("other", 1)) == [("other", 1)]
    assert "have since failed" in tunefleet.export("then.json", job=1).notes[0]
    assert tunefleet.best("kernel", table="then.json")[0].config == first.config


def test_diff_and_best_from_the_command_line(cli):
    job("prod", 3, configs=2)
    tunefleet.export("old.json")
    job("prod", 3, configs=2, sweep=True, pace=1.02)
    tunefleet.export("same.json")
    assert cli.json("diff old.json same.json") == dict(added=[], removed=[], changed=[])
    job("prod", 4, configs=2)
    (change,) = tunefleet.ban("kernel", dict(N=16)).changes
    tunefleet.export("new.json")
    found, back = tunefleet.diff("old.json", "new.json"), tunefleet.diff("new.json", "old.json")
    assert [each.key["N"] for each in (*found.added, *back.removed)] == [64, 64] and not found.removed
    assert [(each.before, each.config) for each in found.changed] == [(change.before, change.config)]
    assert "1 added, 0 removed, 1 changed" in cli("diff old.json new.json").out
    for size in (16, 40):
        (stored,), (exported,) = (tunefleet.best("kernel", dict(N=size), table=each) for each in (None, "new.json"))
        assert (exported.config, exported.match) == (stored.config, stored.match)
    assert cli.json("best kernel N=16 --table old.json")[0]["config"] == change.before
    with pytest.raises(tunefleet.BadInput, match="is a store"):
        tunefleet.diff("old.json", "store.db")


def test_a_table_names_the_commit_of_the_workloads_repository_under_submit_too(workloads, monkeypatch):
    def git(*words):
        command = ["git", "-C", "repo", "-c", "user.name=t", "-c", "user.email=t@example.com", *words]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()

    monkeypatch.delenv(commits.VARIABLE, raising=False)
    Path("repo").mkdir()
    source = Path("plain.py").rename("repo/plain.py")
    git("init")
    git("add", ".")
    git("commit", "-m", "first")
    commit = git("rev-parse", "HEAD")
    tunefleet.tune("repo/plain.py:sums", [dict(N=4)], compile_workers=0)
    origin = tunefleet.export().origin
    assert (origin["job"], origin["commit"], origin["dirty"]) == (1, commit, False)

    source.write_text(source.read_text() + "# edited\n")
    sent = {}
    monkeypatch.setattr(submitting.ray_jobs, "submit", lambda *_, variables, packages: sent.update(variables))
    submitting.submit(["tune", "repo/plain.py:sums"], None, Path(), None, print)
    monkeypatch.setenv(commits.VARIABLE, sent[commits.VARIABLE])
    assert commits.job_options(["/nowhere/plain.py"]) == dict(commit=commit, dirty=True)
