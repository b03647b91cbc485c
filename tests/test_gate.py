"""Gates and open regressions."""

import concurrent.futures
import dataclasses
import json
import os
import re
import shutil
import sqlite3
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT
from simulated_sweeps import FILE, SLOWER, CodePool, all_that_the_tag_shows, open_now, verdicts
from test_operations import night as layers_night
from typer.testing import CliRunner

import tunefleet
from tunefleet.api import accepting, queries, stores, winners
from tunefleet.cli import app
from tunefleet.db import trials as trial_rows
from tunefleet.db.cases import last_job_options
from tunefleet.db.database import Database
from tunefleet.scheduler.driver import Driver, Watcher


def test_a_slower_pull_request_fails_every_time_and_the_night_after_its_merge_measures_nothing(sweep, gate):
    sweep()
    assert verdicts(unchanged := gate()) == [("edited", "unchanged"), ("steady", "unchanged")]
    assert (unchanged.measured, unchanged.exit_code, "|" in unchanged.markdown) == (0, 0, False)

    first = gate(**SLOWER)
    assert (first.exit_code, first.measured) == (4, 3)
    assert verdicts(first) == [("edited", "regression"), ("steady", "unchanged")]
    assert "| **regression** | `work:edited` | `N=2` | `Simulated` | 200 µs | 260 µs | +30.0% |" in first.markdown
    assert sweep().exit_code == 0 and open_now() == []
    lucky = gate(edit="slower", slowdown=1.0)
    assert (lucky.exit_code, lucky.measured, lucky.findings, lucky.markdown) == (4, 0, first.findings, first.markdown)
    assert gate(**SLOWER, remeasure=True).exit_code == 4

    merged = sweep(**SLOWER)
    assert (merged.exit_code, merged.measured, merged.reused) == (4, 0, 5)
    assert len(queries.trials(job=first.job)) == 3 and len(queries.trials("edited")) == 6
    assert verdicts(gate(**SLOWER)) == [("edited", "unchanged"), ("steady", "unchanged")]
    assert verdicts(gate())[0] == ("edited", "faster")
    assert {job.status for job in queries.jobs()} == {"done"}
    with Database(None) as database:  # Later jobs must not load workloads from a pull request's folder.
        search = database.read(lambda connection: trial_rows.searches_of(connection, "work:edited"), [])[-1]
        assert "sweep" in database.read(lambda connection: last_job_options(connection, search.id), {})


def test_no_pull_request_changes_anything_that_the_tag_shows(sweep, gate, write):
    write(FILE.format([1, 2, 3]), "nightly.toml")
    sweep(key=dict(N=2))
    tunefleet.retire("work.py:work", dict(N=3))
    write(FILE.format([1, 2]), "nightly.toml")
    sweep(key=dict(N=2))
    before = all_that_the_tag_shows()
    write(FILE.format([1, 2, 3, 4]), "more.toml")
    pull_requests = [
        (dict(edit="faster", slowdown=0.5), "faster", 0),
        (dict(edit="same", slowdown=1.02), "same", 0),
        (dict(edit="wrong", wrong=(2,)), "regression", 4),
        (dict(edit="all wrong", wrong=(2, 3, 4)), "regression", 4),
        (dict(space=(1, 2, 3, 4)), "faster", 0),
        (dict(space=(3, 4)), "regression", 4),
        (dict(space=(2, 3, 4, 5), wrong=(2,)), "regression", 4),  # The tag's own winner fails, on the tag's own search.
        (dict(inputs="other", slowdown=2), "not judged", 0),
        (dict(triton="2", slowdown=1.3), "regression", 4),
        (dict(name="moved.steady", edit="new"), "new", 0),
        (dict(name="hopeless", wrong=(2, 3, 4)), "failed", 1),
        (dict(file="more.toml", edit="more cases"), "same", 0),
    ]
    for code, verdict, exit_code in pull_requests:
        for _retry in range(2 if exit_code else 1):
            result = sweep(against="default", key=dict(N=2), **code)
            assert (result.verdicts[0].verdict, result.exit_code) == (verdict, exit_code), code
        assert result.measured == 0 or not exit_code, code
    assert all_that_the_tag_shows() == before
    night = sweep(key=dict(N=2))
    assert (night.measured, night.findings, night.changes) == (0, [], [])
    assert {trial.case["N"] for trial in queries.trials("edited") if trial.fingerprint == "1:main"} == {2, 3}
    assert '"x": 1' not in tunefleet.export().text and '"x":1' not in tunefleet.export().text


def test_a_gate_is_not_fooled_by_history_or_by_a_busy_card(sweep, gate):
    sweep(**SLOWER)
    sweep()
    assert gate(**SLOWER).exit_code == 4  # The tag still has winners of the version that this goes back to.
    sweep(by_hand=True, edit="experiment", slowdown=1.3)
    assert gate(edit="experiment", slowdown=1.3).exit_code == 4
    assert verdicts(gate())[0] == ("edited", "unchanged")
    sweep()

    busy = dict(edit="busy", disturbances=("another process was on the device",))
    assert [gate(**busy, slowdown=1.3).exit_code, gate(**busy).exit_code] == [4, 0]
    assert verdicts(gate(edit="hot", slowdown=1.3, control=1.3))[0] == ("edited", "not judged")
    assert gate(edit="hot", slowdown=1.3).exit_code == 4


def test_a_slowdown_that_noise_hides_is_not_called_the_same_and_is_timed_again(sweep, gate):
    sweep()
    noisy = gate(edit="slow", slowdown=2.5, spread_us=400)
    assert verdicts(noisy)[0] == ("edited", "not judged") and "vary too much" in noisy.markdown
    assert gate(edit="slow", slowdown=2.5).exit_code == 4


@pytest.mark.parametrize("reference", ["ref", None])
def test_a_gate_warns_when_no_reference_checked_an_edit(sweep, gate, reference):
    sweep(reference=reference)
    assert ("1 key had no reference" in gate(edit="new", reference=reference).markdown) == (reference is None)


def test_a_gate_with_nothing_to_judge_against_does_not_pass(sweep, gate):
    with pytest.raises(tunefleet.BadInput, match="Run the sweep first"):
        gate()
    assert not Path("store.db").exists()
    sweep()
    with pytest.raises(tunefleet.BadInput, match="Did you mean default"):
        sweep(against="defualt")
    with pytest.raises(tunefleet.BadInput, match="takes no tag"):
        gate(tag="other")
    unlike = gate(edit="new", inputs="other", slowdown=4).markdown
    assert "passed, with 2 keys not judged" in unlike and "the tag's 200 µs is of another case" in unlike
    for use_of_the_gates_tag in (
        lambda tag: sweep(against=tag),
        lambda tag: sweep(tag=tag),
        lambda tag: tunefleet.export(tag=tag),
    ):
        with pytest.raises(tunefleet.BadInput, match="where gates keep their verdicts"):
            use_of_the_gates_tag("against default")
    elsewhere = gate(device="Another")
    assert elsewhere.exit_code == 3 and "only on Simulated" in elsewhere.findings[0].message


def test_a_gate_that_runs_out_of_time_does_not_pass(sweep, gate, monkeypatch):
    def on_the_pools_clock(pool, *arguments, started, **options):
        return Driver(pool, *arguments, clock=lambda: pool.now_s, **options)

    sweep()
    monkeypatch.setattr("tunefleet.api.conducting.Driver", on_the_pools_clock)
    monkeypatch.setattr("simulation.FINAL_S", 1000)
    result = gate(space=(1, 2), budget=20)
    assert (result.exit_code, verdicts(result)[0]) == (1, ("edited", "not judged"))


def test_two_pull_requests_and_a_night_at_once_and_then_in_a_copy(sweep, gate, write, store):
    write(FILE.format([1, 2, 3, 4]), "nightly.toml")
    sweep()
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        runs = [threads.submit(gate, **code) for code in (SLOWER, SLOWER, dict(edit="faster", slowdown=0.8))]
        runs.append(threads.submit(sweep))
    assert [run.result().exit_code for run in runs] == [4, 4, 0, 0]
    stores.copy(store, "copy.db")
    assert gate(edit="slower", store="copy.db").exit_code == 4
    for each in (store, "copy.db"):
        merged = sweep(edit="faster", slowdown=0.8, store=each)
        assert (merged.measured, merged.exit_code, open_now(store=each)) == (0, 0, [])


@pytest.mark.parametrize("merged_in", ["source", "destination"])
def test_a_gates_trials_are_listed_once_when_only_one_of_two_stores_has_seen_the_merge(sweep, gate, store, merged_in):
    sweep()
    merged, still_open = gate(**SLOWER), gate(edit="faster", slowdown=0.8)
    stores.copy(store, "copy.db")
    sweep(**SLOWER, store=store if merged_in == "source" else "copy.db")
    assert stores.copy(store, "copy.db")["trials"] == 0
    for pull_request in (merged, still_open):
        assert len(queries.trials(job=pull_request.job, store="copy.db")) == 3
    assert sweep(edit="faster", slowdown=0.8, store="copy.db").measured == 0


def test_the_report_tells_of_a_wrong_config_that_a_gate_found_once_it_is_merged(sweep, gate):
    sweep()
    assert gate(edit="new", wrong=(4,)).exit_code == 0 and tunefleet.report().attention == []
    sweep(edit="new", wrong=(4,))
    assert [finding.kind for finding in tunefleet.report().attention] == ["newly_wrong"]
    sweep(edit="new", wrong=(4,))
    assert tunefleet.report().attention == []


def test_a_regression_is_open_until_it_is_gone_or_accepted(sweep, write, store):
    write(FILE.format([1, 2, 3]), "nightly.toml")
    sweep()
    assert [sweep(**SLOWER).exit_code, sweep(**SLOWER).exit_code] == [4, 0]
    assert open_now() == [(2, 2), (3, 2)] and "regression, open since job 2" in tunefleet.report().markdown
    assert [(job.status, job.regressions) for job in queries.jobs()] == [("done", 0), ("done", 2), ("done", 0)]
    sweep(by_hand=True)
    sweep(edit="half mended", slowdown=1.15)
    assert open_now() == [(2, 2), (3, 2)]

    (accepted,) = json.loads(CliRunner().invoke(app, "accept edited N=3 --reason safer --json").stdout)
    assert (accepted["key"], accepted["job"]) == ({"N": 3}, 2) and open_now() == [(2, 2)]
    with pytest.raises(tunefleet.NoAnswer):
        tunefleet.accept("edited", dict(N=3))
    with pytest.raises(tunefleet.BadInput, match="no field M"):
        tunefleet.accept("edited", dict(M=3))
    with pytest.raises(tunefleet.BadInput, match="name a kernel or a job"):
        tunefleet.accept()
    stores.copy(store, "copy.db")
    assert [each.key for each in accepting.open_regressions(store="copy.db")] == [{"N": 2}]

    sweep(edit="mended", slowdown=1.01)
    assert tunefleet.report().attention == []
    again = sweep(edit="slower again", slowdown=1.3)
    assert open_now() == [(2, again.job), (3, again.job)]
    assert len(tunefleet.accept(job=again.job)) == 2 and tunefleet.report().attention == []


def test_noise_does_not_close_a_small_regression_and_retiring_its_case_does(sweep):
    sweep()
    sweep(edit="a", slowdown=1.06)
    sweep(edit="a", slowdown=1.045)
    assert open_now() == [(2, 2)]
    tunefleet.retire("work.py:work", dict(N=2))
    assert open_now() == []


def test_nights_on_a_slow_cpu_do_not_close_a_regression(sweep, monkeypatch):
    timing = CodePool.timing
    monkeypatch.setattr(CodePool, "timing", lambda *given: dataclasses.replace(timing(*given), timer="wall"))
    for slowdown, control in [(1, 1), (1, 1), (1.04, 1.2), (1.04, 1.2), (1.04, 1.2)]:
        sweep(slowdown=slowdown, control=control)
    found, _again = (sweep(edit="a", slowdown=1.085) for _ in range(2))
    assert open_now() == [(2, found.job)]


def test_a_gate_ships_nothing_and_leaves_no_case_to_retire(sweep, gate, write):
    write('{"x": 3}', "start.json")
    write('start_from = "start.json"\n' + FILE.format([1, 2]), "nightly.toml")
    sweep()
    assert gate().findings == []
    first, retry = gate(**SLOWER), gate(**SLOWER)
    assert first.markdown == retry.markdown
    assert "1:slower" not in tunefleet.export(job=first.job).text
    write(FILE.format([1, 2, 9]), "more.toml")
    gate("more.toml")
    with pytest.raises(tunefleet.NoAnswer, match="no stored case"):
        tunefleet.retire("work.py:work", dict(N=9))


def test_a_lost_or_wrong_winner_and_a_killed_sweep_open_one_regression_each(sweep):
    sweep()
    assert [sweep(edit="broken", wrong=(2, 3, 4)).exit_code for _ in range(2)] == [4, 4]
    assert open_now() == [(2, 2)]
    sweep()
    assert open_now() == []

    for _ in range(2):  # Its stand-in is as fast as it was.
        sweep(edit="wrong", wrong=(2,), slowdown=2 / 3)
    assert open_now() == [(2, 5)]
    sweep(edit="mended")
    killed = sweep(**SLOWER)
    with sqlite3.connect("store.db") as store:
        store.execute("UPDATE jobs SET status = 'running' WHERE id = ?", [killed.job])
    assert sweep(**SLOWER).exit_code == 4 and open_now() == [(2, killed.job)]
    sweep()
    assert open_now() == []


def test_bans_rollbacks_and_upgrades_are_in_the_summary_and_a_dry_run_says_why(sweep, write):
    def why(**code):
        return {item.kernel: item.reason for item in sweep(dry_run=True, **code).plan}["work:edited"]

    assert why() == ""
    sweep()
    assert why() == ""
    assert why(edit="new", triton="2") == "the kernel changed; the toolchain changed (triton 1 to 2)"
    assert why(inputs="other") == "the workload's inputs changed"
    assert why(space=(3, 4)) == "its winner x=2 has left the space"
    assert why(space=(1, 2, 3, 4)).startswith("its space")
    sweep(space=(1, 2, 3, 4))
    tunefleet.rollback("edited", reason="@everyone | slow")
    (ban,) = tunefleet.ban("edited", config=dict(x=2)).bans
    assert why() == "its winner was banned"

    notes, watcher = [], Watcher()
    watcher.note = notes.append
    sweep(triton="2", watcher=watcher)
    assert {note.partition(":")[0] for note in notes} >= {"toolchain", "rollback", "ban"}
    winners.lift(ban.id)
    assert why(triton="2") == "the ban on x=2 was lifted"
    summary = tunefleet.report().markdown
    for line in ("rolled back from x=1 to x=2 (@everyone \\| slow)`", "x=2 is banned", "x=2 competes", "triton 1 to 2"):
        assert summary.count(line) == 1


def test_a_slower_operation_fails_a_gate_every_time_and_stays_open_after_its_merge():
    layers_night()
    before = tunefleet.report()
    first, lucky = (layers_night(host_us, code="slower", against="default") for host_us in (130, 100))
    assert [(each.kind, each.kernel) for each in first] == [("regression", "layers:layer")] and lucky == first
    assert tunefleet.report() == before
    assert layers_night(130, code="slower") == first and layers_night(130, code="slower") == []
    assert len(tunefleet.report().regressions) == 1
    layers_night()
    assert tunefleet.report().regressions == []
    layers_night(130, code="slower")
    assert len(tunefleet.accept("layers.py:layer", dict(N=16))) == 1


LAYER = """
    from simulated_device import work_for
    import tunefleet

    @tunefleet.tunable(space=tunefleet.grid(ms=[4, 8]), key=lambda x: dict(N=x))
    def first(x, *, config):
        work_for(config["ms"])
        return x + 1

    @tunefleet.tunable(space=tunefleet.grid(ms=[4, 8, 12]), key=lambda x: dict(N=x))
    def second(x, *, config):
        work_for(config["ms"])
        return 2 * x

    def layer(x):
        work_for(0)
        return second(first(x))

    @tunefleet.workload(layer, reference=lambda x: 2 * x + 2)
    def work(N):
        return (N,)
"""


def test_a_gate_searches_only_the_edited_kernel_of_an_operation_and_still_times_the_whole(write, monkeypatch):
    def gate(*edits):
        text = LAYER
        for old, new in edits:
            text = text.replace(old, new)
        write(text)
        return tunefleet.sweep("nightly.toml", against="default")

    monkeypatch.setenv("TUNEFLEET_DEVICE", "simulated_device:Simulated")
    monkeypatch.setenv("SIMULATED_MODEL", "Model A")
    write(LAYER)
    write("threshold = 0.4\ncompile_workers = 0\n" + FILE.format([1]), "nightly.toml")
    tunefleet.sweep("nightly.toml")
    harmless, slower_host = ("2 * x\n", "x + x\n"), ("work_for(0)", "work_for(16)")

    passed = gate(harmless)
    assert (passed.exit_code, passed.measured) == (0, 3)
    assert verdicts(passed) == [("second", "same"), ("first", "unchanged")]
    assert passed.verdicts[0].detail == "the kernel changed"
    failed, retried = gate(harmless, slower_host), gate(harmless, slower_host)
    assert (failed.exit_code, failed.measured, retried.exit_code, retried.measured) == (4, 3, 4, 0)
    assert gate(slower_host).exit_code == 4
    assert gate(("return x + 1", "return work_for(16) or x + 1")).verdicts[0].detail.endswith("; the kernel changed")

    for edit, cause in [(("return 2 * x", "return 3 * x"), "is not right with any"), (("import ", "imp "), "Syntax")]:
        broken = gate(edit)
        assert broken.exit_code == 1 and "A workload is broken" in broken.markdown and cause in broken.markdown


def test_a_gate_from_the_command_line(cli, workloads, write, monkeypatch):
    monkeypatch.setenv("TUNEFLEET_DEVICE", "simulated_device:Simulated")
    monkeypatch.setenv("SIMULATED_MODEL", "Model A")
    monkeypatch.setenv("SIMULATED_PACE", str(workloads / "pace"))
    write('compile_workers = 0\n[[sweep]]\nworkload = "nightly.py:scaled"\ncases = [{ M = 1 }]', "nightly.toml")
    tunefleet.sweep("nightly.toml")
    write(Path("nightly.py").read_text().replace("3.0 *", "6.0 *"), "nightly.py")
    first, retry = (cli("sweep nightly.toml --against default", code=4) for _ in range(2))
    assert first.out == retry.out and re.fullmatch(r"## [^\n]*failed\n\n[^\n]*\n\n(\|[^\n]*\|\n){3}", first.out)
    assert "3 trials measured" in first.err and "--remeasure" in retry.err


@pytest.mark.parametrize(
    ("code", "still_open", "written"),
    [
        (0, [], "tuned.json"),
        (1, [], "tuned.json"),
        (4, [], "tuned.held.json"),
        (0, [dict(kernel="work:edited")], "tuned.held.json"),
    ],
)
def test_the_example_script_holds_the_table_back_while_a_regression_is_open(write, code, still_open, written):
    shutil.copytree(ROOT / "examples/nightly", "nightly")
    answers = f"sweep) exit {code};; export) echo new >$3;; accept) echo '{json.dumps(still_open)}';;"
    stand_in = f"#!/bin/sh\ncase $1 in {answers} esac\n"
    folder = write(stand_in, "bin/tunefleet").parent
    (folder / "tunefleet").chmod(0o755)
    done = subprocess.run(["nightly/run"], env={"PATH": f"{folder}{os.pathsep}{os.defpath}"})
    assert done.returncode == code and [path.name for path in Path("nightly").glob("*.json")] == [written]


def test_the_example_script_fails_if_it_would_ship_no_table_or_another_tags(write):
    shutil.copytree(ROOT / "examples/nightly", "nightly")
    stand_in = write('#!/bin/sh\necho "$@" >>calls\n[ $1 != export ]\n', "bin/tunefleet")
    stand_in.chmod(0o755)
    env = {"PATH": f"{stand_in.parent}{os.pathsep}{os.defpath}", "TAG": "prod"}
    assert subprocess.run(["nightly/run"], env=env).returncode == 1
    assert Path("nightly/calls").read_text().count("--tag prod") == 4
    write('tag = "prod"', "nightly/nightly.toml")
    assert subprocess.run(["nightly/run"], env=env).returncode == 2
