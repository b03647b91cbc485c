"""Real Ray clusters on loopback, with simulated device models."""

import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil
from conftest import ROOT
from servers import Postgres, wait_until

import tunefleet
from tunefleet.api.queries import jobs, trials

LIBRARY = """
import os, tunefleet

@tunefleet.tunable(space=tunefleet.grid(tile=[3, 4] if os.environ.get("SIMULATED_MODEL") == "Model B" else [1, 2]))
def double(x, *, config):
    return 2 * x
"""


def stored(store=None):
    return trials(store=store)


def test_a_job_outlives_a_killed_node_and_a_database_restart_and_uses_a_new_node(
    cli, workloads, ray_cluster, add_device
):
    with Postgres() as postgres:
        store = postgres.new_database()
        ray_cluster.add_node(jobs_api=True)
        doomed, _ = add_device("Model A", "first"), add_device("Model B", "other")
        Path("log/hold").touch()
        tune = "tune fleet.py:work X=1,2 --strategy exhaustive --timeout 200 --json"
        line = f"submit --address {ray_cluster.dashboard} {tune}"
        job = cli.start(line, env={**os.environ, "TUNEFLEET_STORE": store})
        wait_until(lambda: job.poll() is not None or len({trial.target for trial in stored(store)}) == 2)
        assert job.poll() is None, job.communicate()
        ray_cluster.kill_node(doomed)
        postgres.stop()
        add_device("Model A", "late")
        Path("log/hold").unlink()
        while "the store is not answering" not in job.stderr.readline():
            assert job.poll() is None
        postgres.start()
        out, err = job.communicate()
        assert job.returncode == 0, err
        assert json.loads(out)["measured"] == 120 and Path("log/late").exists()
        found = stored(store)
        assert len(found) == len({(t.target, t.key, t.config) for t in found}) == 120
        assert {(t.target.device, t.config["tile"]) for t in found if t.status != "ok"} == {
            ("Model A", 21),
            ("Model B", 7),
        }
        for arch, tile in (("model_a", 7), ("model b", 21)):
            assert [answer.config["tile"] for answer in tunefleet.best("kernel", arch=arch, store=store)] == [
                tile,
                tile,
            ]
        logs = b"".join(path.read_bytes() for path in ray_cluster.log_files())
        assert logs and postgres.password.encode() not in logs and postgres.password not in out + err

        # The same fleet tunes a recording, with the space that its library lists on each model.
        Path("library.py").write_text(LIBRARY)
        cli(["record", "-o", "m.rec", "--", sys.executable, "-c", "import library; library.double(3)"])
        line = f"submit --address {ray_cluster.dashboard} tune m.rec --arch model_a --arch model_b"
        cli(line, env={**os.environ, "TUNEFLEET_STORE": store})
        tuned = {(t.target.device, t.config["tile"]) for t in stored(store) if t.kernel == "library:double"}
        assert tuned == {("Model A", 1), ("Model A", 2), ("Model B", 3), ("Model B", 4)}


def test_jobs_api_as_typed_exit_codes_and_stopping(cli, workloads, ray_cluster, tmp_path):
    ray_cluster.add_node(jobs_api=True, num_cpus=2)
    ray = [str(Path(sys.executable).with_name("ray")), "job"]
    address = ["--address", ray_cluster.dashboard]

    def submit(words):
        command = [*ray, "submit", *address, "--working-dir", ".", "--", "tunefleet", *words.split()]
        return subprocess.run(command, capture_output=True, text=True)

    done = submit("tune plain.py:sums N=4")
    assert done.returncode == 0 and "wait_ms=1" in done.stdout
    assert len(stored(re.search(r"Query them with: .* --store (\S+)", done.stdout)[1])) == 3
    assert "temporary and never comes back" in submit("tune plain.py:sums N=4 --store here.db").stdout
    ours = f"submit --address {ray_cluster.dashboard}"
    assert "never come back" in cli(f"{ours} tune plain.py:sums N=4 --store here.db", code=2).err
    assert "Did you mean sums?" in cli(f"{ours} -- tune plain.py:sum", code=2).out
    assert "can't submit" in cli(f"{ours} jobs", code=3, env={"RAY_AUTH_TOKEN": "wrong"}).err

    job = cli.start(
        f"{ours} tune plain.py:long_job --strategy exhaustive", env={**os.environ, "TUNEFLEET_COMMIT": "1f2e"}
    )
    name = job.stdout.readline().split()[1]
    before = len(wait_until(stored))
    subprocess.run([*ray, "stop", *address, name], check=True, capture_output=True)
    job.communicate()
    assert job.returncode == 143 and before <= len(stored()) == jobs()[0].measured < 60
    assert (jobs()[0].status, jobs()[0].options["commit"]) == ("interrupted", "1f2e")

    script = [sys.executable, ROOT / "examples/ray_submit.py"]
    done = subprocess.run(
        script, capture_output=True, text=True, env={**os.environ, "RAY_ADDRESS": ray_cluster.address}
    )
    assert done.stdout.count("rows=") == 2, done.stderr


def test_choosing_devices_and_moving_work_off_a_frozen_node(cli, workloads, ray_cluster, add_device):
    ray_cluster.add_node({"TUNEFLEET_DEVICE": "no_such_module:Device"}, resources={"NPU": 1})
    nodes = {name: add_device("Model A", name) for name in ("one", "two")}
    on_ray = f"--ray {ray_cluster.address}"
    devices = cli.json(f"devices {on_ray}")
    assert [device["device"] for device in devices] == ["Model A", "Model A", None] and devices[0]["toolchain"]
    assert "no_such_module" in devices[2]["problem"]
    tune = f"tune fleet.py:work X=1 --strategy exhaustive {on_ray}"
    assert [item["to_measure"] for item in cli.json(f"{tune} --dry-run")["plan"]] == [30] and not Path(
        "store.db"
    ).exists()
    assert "no device that matches h100; it has Model A" in cli(f"{tune} --arch h100 --wait 15", code=3).err
    assert cli.json(f"{tune} --max-devices 1 --trials 8")["measured"] == 8
    (used,) = os.listdir("log")
    Path("log", used).unlink()

    Path("log/hold").touch()
    job = cli.start(f"{tune} --timeout 200 --json")
    wait_until(lambda: len(os.listdir("log")) == 3)
    raylet = psutil.Process(ray_cluster.raylets[nodes["one"]])
    for process in [raylet, *raylet.children(recursive=True)]:
        process.send_signal(signal.SIGSTOP)
    Path("log/hold").unlink()
    out, err = job.communicate()
    assert job.returncode == 0 and json.loads(out)["winners"][0]["config"] == {"tile": 7}, err
    assert len(stored()) == 30


def test_a_private_head_stays_on_loopback_and_leaves_nothing(cli, workloads, tmp_path):
    job = cli.start("tune plain.py:long_job --trials 12 --ray local", env={**os.environ, "HOME": str(tmp_path)})
    wait_until(stored)
    family = psutil.Process(job.pid).children(recursive=True)
    links = [link for process in family for link in process.net_connections("inet")]
    homes = {Path(process.environ()["HOME"]) for process in family if "dashboard" in " ".join(process.cmdline())}
    assert homes and all((home / "ray_bootstrap_config.yaml").exists() for home in homes)  # So no cloud is probed.
    assert {end.ip.removeprefix("::ffff:") for link in links for end in (link.laddr, link.raddr) if end} <= {
        "127.0.0.1",
        "::1",
    }
    job.communicate()
    assert job.returncode == 0
    wait_until(lambda: not any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in family), 10)


def test_one_store_merges_into_another(cli, workloads, store):
    cli("tune plain.py:sums N=4,8 --store laptop.db")
    cli("tune plain.py:sums N=8,16")
    later = cli.json("best total N=8")
    assert cli.json(f"db copy laptop.db {store}") == dict(jobs=1, trials=3, winners=2)
    assert cli.json("db copy laptop.db") == dict(jobs=0, trials=0, winners=0)
    assert cli.json("best total N=8") == later and cli.json("best total N=4") == cli.json(
        "best total N=4 --store laptop.db"
    )
    assert cli.json("tune plain.py:sums N=4,8,16")["measured"] == 0
    assert "was already" in cli("db upgrade").out and "itself" in cli(f"db copy {store}", code=2).err
