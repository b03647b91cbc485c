"""What each release stored must open whole in every later one. Never change a file under released/: add a folder."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import sqlalchemy as sa
from alembic import command, config
from conftest import ROOT
from test_operations import night

import tunefleet
from tunefleet.api import queries, stores, winners
from tunefleet.db.database import Database
from tunefleet.db.tables import REVISIONS
from tunefleet.model import jsonable
from tunefleet.runtime import table

QUERIES = {
    "best total": lambda: tunefleet.best("total"),
    "best total M=100": lambda: tunefleet.best("total", dict(M=100)),
    "trials": queries.trials,
    "jobs": queries.jobs,
    "kernels": queries.kernels,
    "history total": lambda: tunefleet.history("total"),
    "ban --list": winners.list_bans,
    "best gather": lambda: tunefleet.best("gather"),
    "explain gather": lambda: tunefleet.explain("gather"),
    "show program.rec": lambda: tunefleet.show("program.rec"),
    "report's shares": lambda: tunefleet.report().shares,
}
REVISION_OF = {"0.1.0": "0001", "0.2.0": "0004"}


@pytest.fixture(params=sorted((ROOT / "tests/released").iterdir()), ids=lambda folder: folder.name)
def release(request, tmp_path):
    shutil.copytree(request.param, tmp_path / "release")
    os.chdir(tmp_path / "release")
    return request.param.name


def assert_whole(renumbered=()):
    """A later release may add fields, and nothing else."""
    for query, then in json.loads(Path("answers.json").read_text()).items():
        names = [name for name in then[0] if name not in renumbered]
        old, new = (
            sorted(json.dumps([row[name] for name in names]) for row in rows)
            for rows in (then, jsonable(QUERIES[query]()))
        )
        assert new == old, query
    assert [finding.kernel for finding in tunefleet.report().attention] == ["gone.py:sums"]


def test_a_store_opens_whole(release, monkeypatch):
    monkeypatch.setenv("TUNEFLEET_STORE", "store.db")
    assert_whole()
    exported, kept = (
        table.loads(text, "table") for text in (tunefleet.export().text.encode(), Path("tuned.json").read_bytes())
    )
    assert table.dumps(exported) == table.dumps(kept)


def test_a_store_is_copied_whole(release, store):
    stores.copy("store.db", store)
    assert_whole(renumbered=["id"])


def revision(store=None):
    with Database(store) as database:
        return database.revision


@pytest.fixture
def old_store(release, store):
    """The release's store on each database, with that release's schema."""
    with Database(store) as database:
        address = database.address
    if address.path is not None:
        return shutil.copy("store.db", store)
    with sa.create_engine(address.url, poolclass=sa.NullPool).begin() as connection:
        settings = config.Config(attributes={"connection": connection})
        settings.set_main_option("script_location", str(ROOT / "tunefleet/db/migrations"))
        command.upgrade(settings, REVISION_OF[release])
    stores.copy("store.db", store)
    return store


def test_an_old_store_is_read_as_it_is_and_upgraded_whole(release, old_store):
    renumbered = [] if old_store.endswith(".db") else ["id"]  # by the copy into the server
    assert_whole(renumbered)
    assert revision() == REVISION_OF[release]
    assert stores.upgrade(old_store)["to"] == revision() == REVISIONS[-1]
    assert_whole(renumbered)
    night()
    assert tunefleet.best("first")[0].operations


def test_an_old_store_is_pruned_with_no_change_to_its_answers(release, old_store):
    def answers():
        return tunefleet.export().text, tunefleet.best("total"), winners.list_bans(), tunefleet.report().attention

    before = answers()
    planned = tunefleet.prune("1s", dry_run=True)
    assert revision() == REVISION_OF[release]
    assert tunefleet.prune("1s").deleted == planned.deleted and answers() == before


def test_a_read_only_file_is_read(release, monkeypatch):
    monkeypatch.setenv("TUNEFLEET_STORE", "store.db")
    Path("store.db").chmod(0o444)
    before = Path("store.db").read_bytes()
    assert_whole()
    assert Path("store.db").read_bytes() == before


@pytest.mark.parametrize("release", [ROOT / "tests/released/0.1.0"], indirect=True)
def test_a_job_upgrades_a_file_and_leaves_a_server_to_its_owner(old_store, tmp_path):
    notes = [finding.message for finding in night()]
    (winner,) = tunefleet.best("first")
    if revision() == REVISIONS[-1]:
        assert old_store.endswith(".db") and winner.operations and not notes
        return
    assert not winner.operations and "run `tunefleet db upgrade`" in notes[0]
    night(store="new.db")
    jobs = queries.jobs()
    with pytest.raises(tunefleet.BadInput, match="db upgrade"):
        stores.copy("new.db", old_store)
    assert queries.jobs() == jobs


def test_a_table_still_serves_its_kernel(release):
    code = """if 1:
        import tunefleet, work
        tunefleet.use("tuned.json", device="Model A")
        print([work.total([0] * M)[1] for M in (4, 64, 70)])
    """
    served = subprocess.run([sys.executable, "-W", "error", "-c", code], capture_output=True, text=True)
    assert served.stdout == "[1, 2, 2]\n", served.stderr


def test_a_sweep_file_still_gives_its_cases(release, monkeypatch):
    monkeypatch.setenv("TUNEFLEET_DEVICE", "simulated_device:Simulated")
    monkeypatch.setenv("SIMULATED_MODEL", "Model A")
    plan = tunefleet.sweep("nightly.toml", store="store.db", dry_run=True).plan
    assert sorted(item.key["M"] for item in plan) == [4, 9, 16, 64, 256]


@pytest.mark.parametrize("release", [path.parent for path in ROOT.glob("tests/released/*/program.rec")], indirect=True)
def test_a_recording_is_still_tuned_served_and_added_to(release, cli):
    job = tunefleet.tune("program.rec")
    assert [winner.config["block"] for winner in job.winners] == [16, 16] and not job.findings
    assert [trial.config["block"] for trial in tunefleet.trials(status="wrong")] == [32, 32]
    tunefleet.export("new.json")
    program = ["--", sys.executable, "program.py"]
    assert cli(["record", "-o", "program.rec", "--table", "new.json", *program]).out == "[16, 16, 16]\n"
    assert [row.calls for row in tunefleet.show("program.rec")] == [4, 2]


def test_the_wheel_has_every_file_of_the_package(tmp_path):
    shutil.copytree(ROOT / "tunefleet", "source/tunefleet", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    wanted = {str(path.relative_to("source")) for path in Path("source/tunefleet").rglob("*") if path.is_file()}
    subprocess.run(
        [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "./source"], check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("tunefleet-*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("tunefleet/")} == wanted
    assert {"tunefleet/py.typed", "tunefleet/db/migrations/env.py", "tunefleet/reports/page/report.html"} <= wanted
