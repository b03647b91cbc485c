"""Whole jobs, with real children that crash and hang."""

import errno
import signal
import sqlite3
from pathlib import Path

import psutil
import pytest
from servers import wait_until

import tunefleet
from tunefleet.api.queries import trials
from tunefleet.workers import blame, devices


def stored_trials():
    try:
        with sqlite3.connect("file:store.db?mode=ro", uri=True) as connection:
            return connection.execute("select count(*) from trials").fetchone()[0]
    except sqlite3.OperationalError:
        return 0


def gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_planted_faults_get_their_statuses_and_the_honest_config_wins(cli, workloads, store):
    from workloads.planted import EXPECTED

    result = cli("tune planted.py:faults --timeout 1 --json")
    assert [w["config"] for w in result.json["winners"]] == [{"mode": "honest"}]
    assert result.json["measured"] == len(EXPECTED)
    found = {trial["config"]["mode"]: trial for trial in cli.json("trials double")}
    assert {mode: trial["status"] for mode, trial in found.items()} == EXPECTED
    assert all((trial["time_us"] is None) == (trial["status"] != "ok") for trial in found.values())
    assert "output 0: 1 of 100 values are wrong; worst at [7]" in found["wrong"]["message"]
    assert "SIGSEGV" in found["segfault"]["message"] and "planted.py" in found["segfault"]["message"]
    assert "[bold]planted[/bold]" in result.err
    for pid in map(int, Path("grandchild").read_text().split()):
        assert not psutil.pid_exists(pid) or gone(psutil.Process(pid))
    assert cli.json("tune planted.py:faults --timeout 1")["measured"] == 0
    assert cli.json("tune planted.py:faults --timeout 1.1")["measured"] == 1  # A timeout is retried with more time.


TEMPLATE = """
import ctypes, errno, os, time, tunefleet
state = []

@tunefleet.tunable(space=tunefleet.grid(step=range(5)))
def kernel(x, *, config):
    step = config["step"]
    time.sleep(0.001 * (1 + step))
    {body}
    return x

@tunefleet.workload(kernel, reference=lambda x: {reference})
def work():
    return (1,)
"""


@pytest.fixture
def job(write):
    return lambda body="pass", reference="x": f"{write(TEMPLATE.format(body=body, reference=reference))}:work"


def test_a_victim_of_an_earlier_config_is_not_blamed(job):
    tunefleet.tune(job("state.append(step); step == 4 and 3 in state and ctypes.string_at(0)"))
    assert [trial.status for trial in trials("kernel")] == ["ok"] * 5


def test_a_child_killed_from_outside_costs_no_verdict(job):
    tunefleet.tune(job("os.path.exists('killed') or (open('killed', 'w').close(), os.kill(os.getpid(), 9))"))
    assert [trial.status for trial in trials("kernel")] == ["ok"] * 5


def test_a_passing_fault_of_the_machine_is_retried(job):
    tunefleet.tune(
        job("if step == 2 and not os.path.exists('full'): open('full', 'w'); raise OSError(errno.ENOSPC, 'full')")
    )
    assert [trial.status for trial in trials("kernel")] == ["ok"] * 5


def test_a_lasting_fault_of_the_machine_is_reported_and_never_stored(cli, job):
    ran = cli(f"tune {job('''if step >= 2: raise RuntimeError('Failed to find C compiler')''')} --json", code=3)
    assert "Failed to find C compiler" in ran.err and not ran.out
    assert [trial.status for trial in trials("kernel")] == ["ok"] * 2


def test_a_device_that_fails_known_good_configs_is_taken_out(cli, job):
    body = "step == 4 and open('broken', 'w').close(); x += os.path.exists('broken')"
    assert "known to be good" in cli(f"tune {job(body)}", code=3).err
    assert {trial.status for trial in trials("kernel")} == {"ok"}


def test_a_leak_is_ended_by_replacing_the_child(job, monkeypatch):
    # Each child finds a limit of 200 MB, of which it may leak a fifth.
    shrink = (
        "import tunefleet.workers.execution.context as c; c.memory_limit_bytes = lambda: 200 << 20; time.sleep(0.03)"
    )
    leak = "step in state or state.extend([step, b'x' * (50 << 20)]); print(os.getpid(), file=open('pids', 'a'))"
    tunefleet.tune(job(f"{shrink}; {leak}"))
    assert [trial.status for trial in trials("kernel")] == ["ok"] * 5
    assert len(set(Path("pids").read_text().split())) >= 5


@pytest.mark.parametrize("reference", ["1 / 0", "ctypes.string_at(0)", "None"])
def test_a_failing_reference_is_the_workloads_mistake(cli, job, reference):
    ran = cli(f"tune {job(reference=reference)}", code=2)
    assert ran.err.count("error: work") + ran.err.count("error: the") == 1 and "reference" in ran.err
    assert not Path("store.db").exists()


def test_when_every_config_fails_there_is_no_winner(cli, job):
    ran = cli(f"tune {job('assert step > 9, f{!r}'.format('step {step} is too small'))} --json", code=1)
    assert ran.json["winners"] == [] and "5 × error: AssertionError: step 0 is too small" in ran.err
    assert cli.json("best kernel", code=1) == []


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGKILL, -9)])
def test_an_ended_driver_loses_nothing_and_leaves_no_process(cli, workloads, number, code):
    line = "tune plain.py:long_job --strategy exhaustive --trials 24"
    driver = cli.start(line)
    wait_until(lambda: stored_trials() >= 5)
    family = psutil.Process(driver.pid).children(recursive=True)
    driver.send_signal(number)
    _, err = driver.communicate()
    assert driver.returncode == code and "Traceback" not in err
    assert len(family) >= 2 and wait_until(lambda: all(map(gone, family)), 5)
    kept = stored_trials()
    result = cli.json(line)
    assert (result["reused"], result["measured"]) == (kept, 24 - kept) and 5 <= kept < 24


def test_two_jobs_never_use_a_device_at_once(cli, job):
    body = "fd = os.open('busy', os.O_CREAT | os.O_EXCL); time.sleep(0.002); os.close(fd); os.remove('busy')"
    drivers = [cli.start(f"tune {job(body)} --store {name}.db") for name in "ab"]
    assert [(driver.communicate(), driver.returncode)[1] for driver in drivers] == [0, 0]
    assert {trial.status for name in "ab" for trial in trials("kernel", store=f"{name}.db")} == {"ok"}


def test_repro_runs_one_trial_in_the_foreground(cli, workloads):
    cli("tune planted.py:faults --timeout 1 --trials 7 --strategy exhaustive")
    ids = {trial["config"]["mode"]: trial["id"] for trial in cli.json("trials double")}
    assert cli.json(f"repro {ids['honest_slow']}")["status"] == "ok"
    assert "worst at [7]" in cli(f"repro {ids['wrong']}", code=1).out
    assert "planted.py" in cli(f"repro {ids['raises']}", code=1).err
    cli(f"repro {ids['segfault']}", code=-signal.SIGSEGV)
    assert "no trial 99" in cli("repro 99", code=2).err


def test_no_error_of_one_builder_or_config_ends_the_job(cli, write):
    write("""
        import asyncio, errno, tunefleet
        class Skipped(BaseException): pass
        ERRORS = dict(skip=Skipped("no flash"), full=OSError(errno.ENOSPC, "scratch is full"))
        @tunefleet.tunable(space=tunefleet.grid(way=["sound", "unavailable", "cancelled"]))
        def kernel(x, *, config):
            if config["way"] == "unavailable": raise tunefleet.Unavailable("needs TMA")
            if config["way"] == "cancelled": raise asyncio.CancelledError
            return x
        @tunefleet.workload(kernel, reference=lambda x: x)
        def work(form):
            if form in ERRORS: raise ERRORS[form]
            return (1,)
    """)
    ran = cli("tune work.py:work form=skip,full,good", code=1)
    assert "no flash" in ran.err and "scratch is full" in ran.err
    found = {trial.config["way"]: trial.status for trial in trials("kernel")}
    assert found == dict(sound="ok", unavailable="error", cancelled="error")


def test_a_full_disk_a_missing_compiler_and_our_own_unavailable_stay_the_workers(monkeypatch):
    full = OSError(errno.ENOSPC, "full")
    assert blame.is_set_ups_mistake(full, lambda: True) and not blame.is_set_ups_mistake(full, lambda: False)
    assert not blame.is_set_ups_mistake(RuntimeError("Failed to find C compiler"), lambda: True)
    monkeypatch.setenv(devices.DEVICE_VARIABLE, "no_such_module:Device")
    with pytest.raises(tunefleet.Unavailable) as ours:
        devices.open_device(0)
    assert blame.surely_not_configs(ours.value, lambda: True) and blame.surely_not_configs(full, lambda: False)
