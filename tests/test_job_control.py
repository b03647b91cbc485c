"""Following, cancelling and limiting a job, and what it leaves behind."""

import os
import signal
from pathlib import Path

import psutil
import pytest
from servers import free_port, wait_until

import tunefleet
from tunefleet.api.queries import jobs, trials
from tunefleet.workers.devices.cpu import CpuDevice
from tunefleet.workers.devices.lock import device_lock

WORK = """
    import os, subprocess, time, tunefleet
    {on_import}

    @tunefleet.tunable(space=tunefleet.grid(step=range(60)), key=lambda x: dict())
    def slow(x, *, config):
        time.sleep(0.05)
        return x

    @tunefleet.workload(slow, reference=lambda x: x)
    def work():
        return (1.0,)
"""


def test_a_job_is_followed_and_cancelled_through_its_store(cli, write, store):
    write(WORK.format(on_import=""))
    job = cli.start("tune work.py:work --strategy exhaustive")
    wait_until(jobs)
    watcher = cli.start("jobs 1 --watch")
    while "/60 trials" not in (line := watcher.stderr.readline()) or " left" not in line:
        assert line
    assert cli.json("cancel 1")["status"] == "cancelled"
    assert "Cancelled" in job.communicate()[1] and job.returncode == 143
    assert "cancelled" in watcher.communicate()[0] and watcher.returncode == 0
    assert 0 < cli.json("jobs 1")["measured"] == len(trials()) < 60
    assert tunefleet.cancel(1).status == "cancelled"
    for wrong in ("cancel 2", f"jobs {10**30}"):
        assert "has no job" in cli(wrong, code=2).err


def test_a_budget_ends_a_tune_behind_an_import_that_never_ends(cli, write):
    write(WORK.format(on_import="time.sleep(9999)"))
    ran = cli("tune work.py:work --budget 2s", code=1)
    assert "the budget ended first" in ran.out + ran.err


@pytest.mark.parametrize("limit, code", [("--budget 3s", 1), ("--wait 3s", 3)])
def test_a_job_queues_for_a_locked_device_until_its_limit(cli, write, limit, code):
    write(WORK.format(on_import=""))
    with device_lock(CpuDevice(0).id, waiting=lambda: None):
        ran = cli(f"tune work.py:work {limit}", code=code)
    assert ("held the device's lock for 3 s" if code == 3 else "the budget ended") in ran.out + ran.err
    assert code == 1 or "queued for a device" in ran.err


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_daemon_of_the_workload_ends_with_the_job(cli, write, tmp_path, is_killed):
    daemon = f"subprocess.run(['sh', '-c', 'setsid sleep 999 >/dev/null 2>&1 & echo $! >> {tmp_path}/pids'])"
    write(WORK.format(on_import=daemon))
    job = cli.start(f"tune work.py:work --trials {60 if is_killed else 1}")
    wait_until(trials)
    if is_killed:
        job.send_signal(signal.SIGKILL)
    job.communicate()
    pids = list(map(int, Path("pids").read_text().split()))

    def is_running(pid):
        return psutil.pid_exists(pid) and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE

    assert pids and wait_until(lambda: not any(map(is_running, pids)), 10)


def test_a_model_that_a_sweep_has_lost_is_a_finding(cli, workloads, simulating):
    Path("night.toml").write_text('trials = 1\n[[sweep]]\nworkload = "plain.py:sums"\ncases = [{N = 4}]\n')

    cli("sweep night.toml", env=simulating("Model A", "here"))
    ran = cli("sweep night.toml", code=3, env=simulating("Model B", "here"))
    assert "no Model A was found, though job 1 had one" in ran.out + ran.err


def test_submit_names_what_makes_the_working_folder_too_large(cli):
    for folder in ("data", ".venv"):
        os.mkdir(folder)
        with open(f"{folder}/weights", "wb") as file:
            file.truncate(101 << 20)
    line = f"submit --address http://127.0.0.1:{free_port()} jobs"
    assert "at least: data (101 MiB). List what" in cli(line, code=2).err
    Path(".rayignore").write_text("data\n")
    assert "can't submit" in cli(line, code=3).err
