"""Sweeps from end to end, on a simulated device model."""

import json
import os
import sqlite3
from pathlib import Path

import pytest
from servers import wait_until
from webhook_receiver import receiving

import tunefleet
from tunefleet.api.queries import jobs, trials

FILE = """
budget = "5m"
threshold = "12%"

[[sweep]]
workload = "nightly.py:scaled"
grid = { M = [1, 2] }

[[sweep]]
workload = "nightly.py:shifted"
cases = [{ X = 1 }]
"""
ONE = 'threshold = 0.12\n[[sweep]]\nworkload = "nightly.py:scaled"\ncases = [{ M = 1 }]\n'


@pytest.fixture
def simulated(workloads, tmp_path):
    return dict(
        TUNEFLEET_DEVICE="simulated_device:Simulated", SIMULATED_MODEL="Model A", SIMULATED_PACE=str(tmp_path / "pace")
    )


@pytest.fixture
def sweep(simulated, monkeypatch, write):
    for name, value in simulated.items():
        monkeypatch.setenv(name, value)
    write(ONE, "nightly.toml")
    return lambda **options: tunefleet.sweep("nightly.toml", compile_workers=0, **options)


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def tile(**key):
    return tunefleet.best("scale", key or dict(M=1))[0].config["tile"]


def test_five_nights_on_a_cluster(cli, write, simulated, ray_cluster):
    ray_cluster.add_node(simulated, num_gpus=1)
    write(FILE, "nightly.toml")
    night = f"sweep nightly.toml --ray {ray_cluster.address}"

    def configs(result):
        return {(w["kernel"], *w["key"].values()): w["config"] for w in result["winners"]}

    first = cli.json(night)
    assert first["measured"] == 12 and configs(first) == {
        ("nightly:scale", 1): {"tile": 2},
        ("nightly:scale", 2): {"tile": 2},
        ("nightly:shift", 1): {"step": 4},
    }

    second = cli.json(night)
    assert (second["measured"], second["changes"], configs(second)) == (0, [], configs(first))
    assert [reign.reason for reign in tunefleet.history("shift")] == ["new", "kept"]

    edit("nightly.py", "3.0 *", "3.9 *")
    third = cli.json(night, code=4)
    assert {trial.kernel for trial in trials(job=third["job"])} == {"nightly:scale"} and third["measured"] == 6
    assert [(f["kind"], f["kernel"], f["changed"]) for f in third["findings"]] == [
        ("regression", "nightly:scale", ["kernel"])
    ] * 2

    edit("nightly.toml", "{ X = 1 }", "{ X = 1 }, { X = 2 }")
    Path("hold").touch()
    fourth = cli.start(night)
    wait_until(lambda: trials(job=4))
    assert "another sweep of nightly.toml is running on this store (job 4" in cli(night, code=3).err
    fourth.kill()
    fourth.communicate()
    Path("hold").unlink()
    kept = len(trials(job=4))

    fifth = cli.json(night)
    assert 0 < kept < 6 and fifth["measured"] == 6 - kept and fifth["findings"] == []
    assert configs(fifth) == {**configs(first), ("nightly:shift", 2): {"step": 4}}
    assert [job.status for job in jobs()] == ["done", "done", "done", "lost", "done"]


def test_a_slow_card_is_not_blamed_on_the_kernel_and_hides_no_regression(sweep):
    sweep()
    Path("pace").write_text("1.5")
    result = sweep()
    assert result.exit_code == 0 and [(f.kind, f.changed) for f in result.findings] == [("slow_device", ("device",))]
    edit("nightly.py", "3.0 *", "4.5 *")
    assert [finding.kind for finding in sweep().findings] == ["regression"]


def test_a_regression_outlives_a_job_by_hand_and_a_killed_sweep_and_is_reported_once(sweep):
    sweep()
    edit("nightly.py", "3.0 *", "4.5 *")
    tunefleet.tune("nightly.py:scaled", [dict(M=1)])
    found = sweep()
    with sqlite3.connect("store.db") as store:
        store.execute("UPDATE jobs SET status = 'running' WHERE id = ?", [found.job])  # as a kill at its end leaves it
    assert found.exit_code == 4 and sweep().findings == found.findings
    assert sweep().exit_code == 0


def test_a_winner_that_turns_wrong_is_replaced_and_the_webhook_hears(sweep, cli, store):
    with receiving(404) as (address, heard):
        env = {"TUNEFLEET_WEBHOOK": f"{address}/s3cret-path"}
        cli("sweep nightly.toml", env=env)
        Path("wrong2").touch()
        ran = cli("sweep nightly.toml", code=4, env=env)
    (body,) = heard
    assert body["exit_code"] == 4 and "the winner tile=2 is now wrong (output 0" in body["text"]
    assert "the webhook answered 404" in ran.err and "s3cret" not in ran.out + ran.err + str(jobs())
    assert tile() == 3 and "tile=2 to tile=3" in ran.out
    assert [finding.kind for finding in tunefleet.report().attention] == ["regression", "newly_wrong"]
    assert sweep().exit_code == 0


def test_later_sweeps_respect_a_rollback_and_a_ban(sweep, cli, store):
    sweep()
    assert "has an earlier winner" in cli("rollback scale", code=1).err
    Path("wider").touch()
    wider = sweep()
    (change,) = wider.changes
    assert (change.config, change.gain) == ({"tile": 1}, pytest.approx(1, abs=0.3))

    assert cli.json(f"rollback scale --job {wider.job} --reason flaky")["changes"][0]["config"] == {"tile": 2}
    assert sweep().findings == [] and tunefleet.tune("nightly.py:scaled", [dict(M=1)]).cases[0].config == {"tile": 2}
    assert tile() == tile(M=5) == 2

    assert "tile=2 to tile=3" in cli("ban scale --config tile=2").out
    assert tile() == tile(M=5) == 3
    edit("nightly.py", "3.0 *", "2.9 *")
    result = sweep()
    assert result.exit_code == 0 and {trial.config["tile"] for trial in trials(job=result.job)} == {3, 4}

    first, second = cli.json("ban --list")
    assert (first["reason"], second["key"]) == ("flaky", {})
    cli(f"ban --lift {first['id']}")
    assert sweep().measured == 1 and tile() == 1
    assert "Did you mean tile?" in cli("ban scale --config tiel=2", code=2).err
    assert [reign.reason for reign in tunefleet.history("scale")] == (
        ["new", "replaced", "rollback", "kept", "ban", "kept", "replaced"]
    )


def test_broken_workloads_stop_no_other(sweep, cli, write):
    write("import no_such_module", "broken.py")
    write("import os; os.abort()", "deadly.py")
    write("raise OSError(28, 'No space left on device')", "stuck.py")
    others = ["missing.py:x", "broken.py:x", "deadly.py:x", "stuck.py:x", "nightly.py:shifted"]
    write(
        ONE + "".join(f'[[sweep]]\nworkload = "{name}"\ngrid = {{ Y = [1, 2] }}\n' for name in others), "nightly.toml"
    )
    result = cli.json("sweep nightly.toml", code=1)
    assert len(result["winners"]) == 1 and [finding["kind"] for finding in result["findings"]] == ["broken"] * 5
    said = " ".join(finding["message"] for finding in result["findings"])
    assert all(cause in said for cause in ("no file", "no_such_module", "SIGABRT", "No space", "no parameter Y"))
    write('[[sweep]]\nworkload = "broken.py:x"', "nightly.toml")
    assert "no_such_module" in cli("sweep nightly.toml", code=2).err


@pytest.mark.parametrize("where", ["kernel", "inputs"])
def test_a_workload_that_hangs_leaves_the_budget_to_the_others(sweep, write, where):
    hanging = f"""
        import time, tunefleet
        @tunefleet.tunable(space=tunefleet.grid(x=range(9)))
        def kernel(n, *, config): time.sleep(999 * {where == "kernel"})
        @tunefleet.workload(kernel, reference=lambda n: n)
        def work(N): return time.sleep(999 * {where == "inputs"}) or (N,)
    """
    write(hanging, "hanging.py")
    write(
        FILE.replace("[[sweep]]", '[[sweep]]\nworkload = "hanging.py:work"\ngrid = { N = [1, 2, 3] }\n[[sweep]]', 1),
        "nightly.toml",
    )
    result = sweep(budget=18)
    assert (len(result.winners), result.exit_code) == (3, 1) and result.duration_s < 18
    assert all("% of the budget" in finding.message for finding in result.findings)


def test_a_night_on_a_host_with_no_compiler_leaves_the_store_as_it_was(sweep, tmp_path):
    (winner,) = sweep().winners
    (tmp_path / "no_compiler").touch()
    result = sweep()
    assert result.exit_code == 3 and "C compiler" in result.findings[0].message
    assert {trial.status for trial in trials()} == {"ok"}
    assert [answer.config for answer in tunefleet.best("scale")] == [winner.config]


def test_shapes_misses_and_a_dry_run(sweep, cli, write):
    write("m;Weight\n3;2,5\n", "lists/shapes.csv")
    missed = [("nightly:scale", "model_a", 7), ("nightly:scale", "sm_90", 8), ("other:kernel", "model_a", 9)]
    lines = [dict(kernel=kernel, arch=arch, key=dict(M=M), count=3) for kernel, arch, M in missed]
    lines.append(dict(lines[0], key=dict(M=7, layout="strided")))
    write("\n".join(map(json.dumps, lines)), "misses.jsonl")
    write('store = "kept.db"\n' + ONE + 'shapes = "lists/shapes.csv"\nmisses = "misses.jsonl"', "nightly.toml")
    os.chdir("lists")
    plan = cli.json("sweep ../nightly.toml --dry-run")["plan"]
    assert [(item["key"]["M"], item["action"], item["to_measure"]) for item in plan] == [
        (M, "search", 3) for M in (3, 1, 7)
    ]
    os.chdir("..")
    assert not list(Path().glob("*.db*"))
    assert {(each.kind, each.kernel, each.device, str(each.key)) for each in sweep().findings} == {
        ("skipped", "nightly:scale", "Model A", "M=7 layout=strided"),
        ("skipped", "nightly:scale", "sm_90", "M=8"),
        ("skipped", "other:kernel", "Model A", "M=9"),
    }
    assert len(trials(store="kept.db")) == 9
    after = sweep(dry_run=True)
    assert {(item.action, item.assumed) for item in after.plan} == {("check", False)} and 0 < after.estimated_s < 60


def test_misses_of_a_suffixed_kernel_with_a_function_argument_are_tuned(sweep, write):
    write("""
        import tunefleet
        def halve(x): return x / 2
        def double(x): return x * 2
        def make(*blocks):
            @tunefleet.tunable(tunefleet.grid(block=blocks), key=lambda M, f: dict(M=M), default=dict(block=1))
            def apply(M, f, *, config): return f(M)
            return apply
        small, large = make(1, 2), make(1, 8)
        @tunefleet.workload(small, reference=lambda M, f: f(M))
        def work(M=1, f="halve"): return M, globals()[f]
    """)
    write('[[sweep]]\nworkload = "work.py:work"\nmisses = "misses.jsonl"', "nightly.toml")
    (winner,) = tunefleet.tune("work.py:work", [dict(M=3, f="double")], store="elsewhere.db").winners
    assert "@" in winner.kernel and winner.key["f"].startswith("double#")
    released = dict(kernel=winner.kernel.partition("@")[0], key=dict(M=5), count=1)
    write("\n".join(map(json.dumps, [dict(kernel=winner.kernel, key=winner.key, count=1), released])), "misses.jsonl")
    result = sweep()
    tuned = {(each.key["M"], each.key["f"].partition("#")[0]) for each in result.winners}
    assert {(3, "double"), (5, "halve")} <= tuned and not result.findings


def test_one_lock_holds_at_a_time_and_ends_with_its_holder(store):
    from tunefleet.db.database import Database
    from tunefleet.db.locks import locked

    with Database(store) as one, Database(store) as other:
        with locked(one, "ab" * 16) as first, locked(other, "ab" * 16) as second, locked(other, "cd" * 16) as third:
            assert (first, second, third) == (True, False, True)

        def free():
            with locked(other, "ab" * 16) as had:
                return had

        assert wait_until(free, 5)
