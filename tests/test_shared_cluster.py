"""Jobs on real Ray clusters on loopback, beside each other and beside other work. The devices are simulated."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from servers import wait_until
from webhook_receiver import receiving

from tunefleet.api.queries import jobs, trials

SWEEP = """
strategy = "exhaustive"
[[sweep]]
workload = "fleet.py:open_ended"
cases = [{name = "night"}]
"""


@pytest.fixture
def other_program(ray_cluster):
    """Runs code in a Ray driver that stays for the whole test, and returns the value of its last line."""
    loop = """
        import json, os, sys, ray
        answers = os.fdopen(os.dup(1), "w", buffering=1)
        os.dup2(2, 1)
        ray.init(sys.argv[1], log_to_driver=False)
        for line in sys.stdin:
            *statements, last = json.loads(line).strip().splitlines()
            exec("\\n".join(statements))
            print(json.dumps(eval(last)), file=answers)
    """
    started = []

    def run(code):
        if not started:
            command = [sys.executable, "-c", textwrap.dedent(loop), ray_cluster.address]
            started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        print(json.dumps(textwrap.dedent(code)), file=started[0].stdin, flush=True)
        return json.loads(started[0].stdout.readline())

    yield run
    for process in started:
        process.kill()
        process.communicate()


@pytest.fixture
def start(cli, ray_cluster, workloads):
    """Starts a job whose trials are slow until ``hurry`` is called."""
    started = []

    def start(name, line=None):
        Path("log", name).touch()
        line = line or f"tune fleet.py:open_ended name={name} --strategy exhaustive"
        started.append(cli.start(f"{line} --ray {ray_cluster.address} --json"))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def hurry(name):
    Path("log", name).unlink()


def measured(name):
    return [trial.config for trial in trials() if trial.key["name"] == name]


def wait_for_more(name):
    before = len(measured(name))
    wait_until(lambda: len(measured(name)) > before)


def finish(job, name):
    """Returns what it said."""
    out, err = job.communicate()
    assert job.returncode == 0, err
    assert len(json.loads(out)["winners"]) == 1
    assert len(measured(name)) == len(set(measured(name))) == 120
    return err


def test_a_sweep_yields_its_gpu_to_a_task_and_to_two_tunes_that_take_turns(
    cli, ray_cluster, add_device, other_program, start
):
    add_device("Model A", "only")
    Path("night.toml").write_text(SWEEP)
    sweep = start("night", "sweep night.toml")
    wait_for_more("night")
    code = """
        task = ray.remote(num_gpus=1, num_cpus=1)(lambda: ray.get_gpu_ids())
        ray.get(task.remote(), timeout=60)
    """
    assert other_program(code) == [0]
    wait_for_more("night")

    first = start("first")
    wait_for_more("first")
    of_night = len(measured("night"))
    second = start("second")
    hurry("second")
    assert "queued for the GPU of" in finish(second, "second")
    wait_for_more("first")  # The GPU is free for a moment, between the two.
    assert first.poll() is None and len(measured("night")) == of_night

    assert re.search(r"\d+/120 trials, 0/1 decided, queued for a device", cli("jobs 1").out)
    assert cli.json(f"devices --ray {ray_cluster.address}")[-1]["problem"] == "1 busy with other work"
    hurry("first")
    finish(first, "first")
    hurry("night")
    assert "queued for Model A" in finish(sweep, "night")
    assert [job.measured for job in jobs()] == [120] * 3
    assert other_program("ray.available_resources()['GPU']") == 1


def test_a_job_grows_an_empty_cluster_lets_it_shrink_and_reports_the_loss_of_its_head(
    ray_cluster, simulating, other_program, start, monkeypatch
):
    kind = dict(resources={"CPU": 1, "GPU": 1, "object_store_memory": 100 << 20}, max_workers=5)
    ray_cluster.add_autoscaling_head(simulating("Model A", "any"), {"gpu": kind})
    job = start("wide", "tune fleet.py:open_ended name=wide --strategy exhaustive --max-devices 3")
    wait_until(lambda: job.poll() is not None or any("3 devices" in each.message for each in jobs()))
    hurry("wide")
    finish(job, "wide")
    assert {trial.target.device for trial in trials()} == {"Model A"}
    started = other_program("len(ray.nodes())") - 1
    assert started in (3, 4)  # Ray's autoscaler may still count a request that a new node has just met.
    wait_until(lambda: other_program("sum(node['Alive'] for node in ray.nodes())") == 1)

    with receiving() as (address, heard):
        monkeypatch.setenv("TUNEFLEET_WEBHOOK", address)
        Path("night.toml").write_text(SWEEP)
        sweep = start("night", "sweep night.toml --max-devices 1")
        wait_for_more("night")
        (head,) = (process for process in ray_cluster.processes() if process.name() == "gcs_server")
        head.kill()
        _, err = sweep.communicate()
        assert sweep.returncode == 3 and "lost the Ray cluster" in err
        assert ["lost the Ray cluster" in body["text"] for body in heard] == [True]
    assert (jobs()[-1].status, jobs()[-1].measured) == ("aborted", len(measured("night")))
