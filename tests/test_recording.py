"""The loop of record, tune and run, on whole programs."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import textwrap
import zlib
from pathlib import Path

import pytest
from conftest import ROOT

import tunefleet
from tunefleet.recording import folder

PROGRAMS = ROOT / "tests" / "programs"

# A library for programs to import. Its kernel is slower with each config but one, which depends on the size.
OPS = """
    import os, time
    import numpy as np
    import tunefleet

    @tunefleet.tunable(space=tunefleet.grid(block=[1, 2]), key=lambda x: dict(n=len(x)))
    def double(x, *, config):
        time.sleep(0.002 * (config["block"] != (1 if len(x) < 50 else 2)))
        return 2 * x

    def call(n, times=1):
        for _ in range(times):
            assert (double(np.arange(n + 0.0)) == 2 * np.arange(n)).all()
"""


def record(*command, flags=(), path="m.rec", **options):
    line = [sys.executable, "-m", "tunefleet", "record", "-o", path, *flags, "--", *map(str, command)]
    return subprocess.run(line, capture_output=True, text=True, **options)


def record_code(code, **options):
    done = record(sys.executable, "-c", code, **options)
    assert done.returncode == 0, done.stderr
    return done


def calls(path="m.rec"):
    return {row.key["n"]: row.calls for row in tunefleet.show(path)}


def everything_in(path):
    files = (file for file in Path(path).rglob("*") if file.is_file())
    return b"".join(zlib.decompress(f.read_bytes()) if f.parent.name == "blobs" else f.read_bytes() for f in files)


def test_a_script_is_recorded_tuned_elsewhere_and_run_tuned(cli, tmp_path):
    script = shutil.copy(PROGRAMS / "with_tunables.py", "train.py")
    recorded = record(sys.executable, script, 7)
    assert (recorded.returncode, recorded.stdout) == (7, "[16]\n")
    rows = [(row["kernel"], row["key"]["n"], row["calls"], row["tunable"]) for row in cli.json("show m.rec")]
    assert rows == [("train:lookup", 40, 5, True), ("train:lookup", 90, 2, True)]
    assert b"not-for-the-recording" not in everything_in("m.rec")

    moved = shutil.move("m.rec", tmp_path / "other host" / "m.rec")
    os.rename("train.py", "gone")
    job = tunefleet.tune(moved)
    assert [(winner.config["block"], winner.verified) for winner in job.winners] == [(64, False)] * 2
    assert (job.exit_code, job.findings) == (0, [])
    assert Path("script_ran").read_text() == "x"
    assert (tunefleet.tune(moved).measured, job.measured) == (0, 8)
    wrong = next(trial for trial in job.cases[0].trials if trial.status == "wrong")
    assert "is wrong now" in cli(f"repro {wrong.id}", code=1).out

    os.rename("gone", "train.py")
    tunefleet.export("t.json")
    assert cli(["run", "--table", "t.json", "--", sys.executable, script, 5], code=5).out == "[64]\n"
    assert record(sys.executable, script, flags=["--table", "t.json"], path="live.rec").stdout == "[64]\n"
    assert [(row.hits, row.misses) for row in tunefleet.show("live.rec")] == [(5, 0), (2, 0)]
    assert {each.workload for each in tunefleet.retire("m.rec")} == {"m.rec/:train:lookup"}


@pytest.mark.backend
@pytest.mark.slow_backend
def test_tilelang_kernels_compile_while_they_are_recorded(cli):
    script = shutil.copy(PROGRAMS / "with_tilelang.py", ".")
    recorded = record(sys.executable, script, flags=["--tune", "--json"])
    assert recorded.returncode == 0, recorded.stderr
    report, _, job = recorded.stdout[recorded.stdout.index('{"benchmarks"') :].partition("\n")
    assert json.loads(report) == {"benchmarks": 0}
    assert [winner["config"].get("skip") for winner in json.loads(job)["winners"]] == [0, None]
    assert [row.calls for row in tunefleet.show("m.rec")] == [3, 1]
    tunefleet.export("t.json")
    assert cli(["run", "--table", "t.json", "--", sys.executable, script]).out.endswith('{"benchmarks": 0}\n')


@pytest.mark.backend
def test_a_librarys_autotuners_and_an_override_forward_and_backward(cli, workloads, write):
    script = write(
        """
        import torch, tunefleet, library

        tunefleet.override(library.shift, tunefleet.grid(BLOCK=[16, 32]), key=lambda n: dict(n=n))
        x = torch.randn(32, requires_grad=True)
        library.doubled(x).sum().backward()
        assert torch.equal(library.shifted(x.detach()), x.detach() + 1)
        print(len(library.benchmarks), [each.get("BLOCK", each.get("SPLIT")) for each in library.launches if "grid" in each])
        """,
        "train.py",
    )
    assert record(sys.executable, script).stdout == "0 [1, 4, 1, 128]\n"  # The first BLOCK does not fit.
    job = tunefleet.tune("m.rec")
    assert (job.exit_code, job.findings) == (0, [])
    tunefleet.export("t.json")
    assert cli(["run", "--table", "t.json", "--", sys.executable, script]).out == "0 [8, 1, 32]\n"


@pytest.mark.backend
def test_a_wrapper_that_keeps_its_binary_hides_no_call(workloads):
    record_code(
        "import numpy as np, wrapped_library as w; [w.first[(1,)](np.ones(n), np.zeros(n), n) for n in [3] * 9 + [5]]"
    )
    assert (calls()[3], calls()[5]) == (9, 1)


@pytest.mark.backend
@pytest.mark.slow_backend
def test_a_scripts_triton_kernels_replay_without_the_script(cli):
    shutil.copytree(PROGRAMS, "project")
    recorded = record(sys.executable, "project/with_triton.py", env={**os.environ, "TRITON_INTERPRET": "1"})
    assert recorded.returncode == 0, recorded.stderr
    shutil.rmtree("project")
    checked = {row["kernel"].partition(":")[2]: row["status"] for row in cli.json("check m.rec")}
    assert checked == dict.fromkeys(["gather_add", "negate", "partial_sums"], "ok")


def test_every_process_is_counted_however_it_starts_and_ends(write, monkeypatch, tmp_path):
    write(OPS, "ops.py")
    write("import builtins; builtins.CUSTOMISED = True", "site/sitecustomize.py")
    write(
        """
        import multiprocessing, os, subprocess, sys
        import ops, sitecustomize

        if __name__ == "__main__":
            assert CUSTOMISED and "site" in sitecustomize.__file__
            ops.call(1, times=2)
            if os.fork() == 0:
                ops.call(1, times=3)
                os._exit(0)
            os.wait()
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # Leaving the block kills its worker.
                pool.starmap(ops.call, [(1, 10), (2, 20)])
            subprocess.run([sys.executable, "-c", "import ops, os; ops.call(3, 7); os.kill(os.getpid(), 9)"], cwd=os.getcwd())
            print(input())
        """,
        "main.py",
    )
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'site'}:{os.environ['PYTHONPATH']}")
    done = record(sys.executable, "-m", "main", input="from stdin\n")
    assert (done.returncode, done.stdout) == (0, "from stdin\n"), done.stderr
    assert calls() == {1: 15, 2: 20, 3: 7}
    record_code("import ops; ops.call(3)")
    assert calls()[3] == 8
    assert all(row.tunable for row in tunefleet.show("m.rec"))


@pytest.mark.parametrize(("number", "code"), [(signal.SIGTERM, 9), (signal.SIGHUP, -1), (signal.SIGKILL, -9)])
def test_a_server_gets_the_signal_and_leaves_a_recording(cli, write, number, code):
    write(OPS, "ops.py")
    server = "import ops, signal, sys, time; signal.signal(15, lambda *_: sys.exit(9)); ops.call(4, 3); print(flush=True)\nwhile True: time.sleep(0.01)"
    process = cli.start(["record", "-o", "m.rec", "--", sys.executable, "-c", server])
    process.stdout.readline()
    process.send_signal(number)
    process.communicate()  # This waits for the server too, which has the same pipes.
    assert process.returncode == code
    assert [(row.calls, row.tunable) for row in tunefleet.show("m.rec")] == [(3, True)]


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_arrives_once(cli, send):
    server = "import signal, time; got = []; signal.signal(15, lambda *_: got.append(1)); print(flush=True)\nwhile not got: time.sleep(0.01)\ntime.sleep(0.5); print(len(got))"
    process = cli.start(["record", "-o", "m.rec", "--", sys.executable, "-c", server], start_new_session=True)
    process.stdout.readline()
    send(process.pid, signal.SIGTERM)
    assert process.communicate()[0] == "1\n"


def test_a_recording_that_is_moved_away_spoils_no_new_one(write):
    write(OPS, "ops.py")
    again = "subprocess.run([sys.executable, '-m', 'tunefleet', 'record', '-o', 'm.rec', sys.executable, '-c', 'import ops; ops.call(2)'])"
    record_code(
        f"import ops, os, subprocess, sys; ops.call(1); os.rename('m.rec', 'old.rec'); {again}; ops.call(1); ops.call(3)"
    )
    assert (calls("old.rec"), calls()) == ({1: 2}, {2: 1})


def test_a_config_that_fails_half_way_leaves_the_programs_results_right(write):
    script = write("""
        import numpy as np, tunefleet

        @tunefleet.tunable(space=tunefleet.grid(block=[1, 2]))
        def add_one(x, *, config):
            x[:2] += 1
            assert config["block"] == 2
            x[2:] += 1

        x = np.zeros(4)
        add_one(x)
        add_one(x)
        print(x)
    """)
    assert record(sys.executable, script).stdout == "[2. 2. 2. 2.]\n"


def test_a_full_disk_stops_the_recording_and_not_the_program(write):
    write(OPS, "ops.py")
    done = record_code(
        "import ops; [ops.call(n) for n in range(1, 200)]; print('done')",
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000)),
    )
    assert done.stdout == "done\n"
    assert done.stderr.count("no new shapes are recorded") == 1
    assert 10 < len(calls()) < 199


def test_thousands_of_shapes_keep_their_counts_and_few_are_tuned(write):
    write(OPS.replace("0.002 *", "0.002 * ('TUNEFLEET_RECORD' not in os.environ) *"), "ops.py")
    record_code("import ops; [ops.call(n) for n in range(1, 1500)]; ops.call(777, 3000); ops.call(20, 900)")
    counts = calls()
    assert (len(counts), counts[777], counts[1499]) == (1499, 3001, 1)
    assert sum(row.samples for row in tunefleet.show("m.rec")) < 120
    job = tunefleet.tune("m.rec", max_shapes=4)
    tuned = {winner.key["n"]: winner.config["block"] for winner in job.winners}
    assert len(tuned) == 4 and tuned[777] == 2 and tuned[20] == 1
    assert "4 of its 1,499 shapes" in job.findings[0].message


@pytest.mark.parametrize(("short_calls", "block"), [(200, 1), (1, 2)])
def test_shapes_that_share_a_key_weigh_by_their_calls(write, short_calls, block):
    write(OPS.replace("dict(n=len(x))", "dict(n=0)"), "ops.py")
    record_code(f"import ops; ops.call(10, {short_calls}); ops.call(100, 10)")
    (winner,) = tunefleet.tune("m.rec").winners
    assert winner.config["block"] == block


def test_a_sweep_reports_a_recordings_own_numbers_of_calls_whatever_its_weight(write):
    write(OPS, "ops.py")
    record_code("import ops; ops.call(10, 3); ops.call(100, 4)")
    tunefleet.sweep(write('[[sweep]]\nrecording = "m.rec"\nweight = 5', "nightly.toml"))
    assert [each.calls for each in tunefleet.report().shares] == [7]


def test_a_sweep_tunes_todays_code_and_finds_a_regression(write):
    ops = write(OPS, "project/ops.py")
    record_code("import ops; ops.call(10)", path="m.rec", cwd="project")
    sweep = write('[[sweep]]\nrecording = "m.rec"', "project/nightly.toml")
    assert tunefleet.sweep(sweep).exit_code == 0
    ops.write_text(ops.read_text().replace("return 2 * x", "time.sleep(0.01)\n    return 2 * x"))
    assert [finding.kind for finding in tunefleet.sweep(sweep).findings] == ["regression", "caveat"]

    ops.write_text(ops.read_text().replace("x, *, config", "x, y, *, config"))
    with pytest.raises(tunefleet.BadInput, match=r"ops:double .* took \(x, config\), and now takes \(x, y, config\)"):
        tunefleet.sweep(sweep)
    ops.unlink()
    job = tunefleet.tune("project/m.rec")
    assert job.winners and "the recording's own copy" in job.findings[0].message


def test_the_checkout_in_the_working_folder_is_tuned_and_not_the_one_that_was_recorded(write, monkeypatch):
    write(OPS, "main/ops.py")
    record_code("import ops; ops.call(10)", path="../m.rec", cwd="main")
    write(OPS.replace("return 2 * x", "return 2 * x if config['block'] == 1 else x"), "branch/ops.py")
    shutil.copytree("m.rec", "branch/m.rec")
    shutil.move("m.rec", "main/m.rec")
    monkeypatch.chdir("branch")
    assert sorted(trial.status for trial in tunefleet.tune("m.rec").cases[0].trials) == ["ok", "wrong"]
    os.remove("ops.py")
    assert "main/ops.py is tuned, which is outside" in tunefleet.tune("m.rec").findings[0].message


def test_an_edit_to_a_scripts_kernel_is_said_to_be_left_out(write):
    script = write(textwrap.dedent(OPS) + "call(10)", "train.py")
    record(sys.executable, "train.py")
    script.write_text(script.read_text().replace("return 2 * x", "return x + x"))
    (finding,) = tunefleet.tune("m.rec").findings
    assert "train.py has been edited since: record again" in finding.message


def test_a_missing_library_is_named_and_the_rest_is_tuned(write, monkeypatch, tmp_path):
    write(OPS, "program/ops.py")
    write(
        "import sys, os; sys.path.append(os.path.dirname(__file__) + '/hidden'); import inner",
        "libraries/outer/__init__.py",
    )
    write(OPS, "libraries/outer/hidden/inner.py")
    write(OPS, "libraries/gone.py")
    monkeypatch.setenv("PYTHONPATH", f"{tmp_path / 'libraries'}:{os.environ['PYTHONPATH']}")
    record_code(
        "import ops, gone, outer; ops.call(1); gone.call(1); outer.inner.call(1)", path="../m.rec", cwd="program"
    )
    os.remove("libraries/gone.py")
    job = tunefleet.tune("m.rec")
    assert [winner.kernel for winner in job.winners] == ["ops:double", "inner:double"]
    (finding,) = job.findings
    assert (finding.kind, finding.kernel) == ("skipped", "gone:double")
    assert "No module named 'gone'" in finding.message


def test_what_is_wrong_with_a_recording_is_said(write, monkeypatch):
    write(OPS, "ops.py")
    record_code("import ops; ops.call(1)")

    def error(damage):
        shutil.rmtree("bad.rec", ignore_errors=True)
        damage(Path(shutil.copytree("m.rec", "bad.rec")))
        with pytest.raises(tunefleet.BadInput) as raised:
            tunefleet.tune("bad.rec")
        return str(raised.value)

    def overwrite(pattern, content):
        return lambda path: [file.write_bytes(content) for file in path.glob(pattern)]

    assert "newer tunefleet" in error(overwrite("recording.json", b'{"format": "tunefleet-recording", "version": 2}'))
    assert "no recording" in error(shutil.rmtree)
    assert "is empty" in error(lambda path: shutil.rmtree(path / "processes"))
    for pattern in ("recording.json", "processes/*.jsonl", "processes/*.counts", "kernels/*/kernel.json", "blobs/*"):
        assert "is damaged" in error(overwrite(pattern, b"[\n")), pattern
    monkeypatch.setattr(folder, "MAX_BYTES", 100)
    assert "the limit is" in error(lambda path: None)


def test_mistakes_stop_before_the_command_runs(cli, write):
    write("mine", "data/notes.txt")
    assert "is not a recording" in cli("record -o data -- touch ran", code=2).err
    assert "can't read the table" in cli("run --table none.json -- touch ran", code=2).err
    assert "add --tune" in cli("record -o m.rec --budget 1m -- touch ran", code=2).err
    assert "write `python train.py`" in cli("record -o m.rec -- train.py", code=2).err
    assert not Path("ran").exists() and os.listdir("data") == ["notes.txt"]
