"""A real PostgreSQL and a real Ray cluster for the tests, both on loopback."""

import contextlib
import glob
import itertools
import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
    return value


class Postgres:
    """With ``replica_of``, a streaming replica of that server."""

    password = "s3cret-pw"

    def __init__(self, replica_of=None):
        self._primary = replica_of

    def __enter__(self):
        found = shutil.which("initdb") or next(iter(sorted(glob.glob("/usr/lib/postgresql/*/bin/initdb"))), None)
        if found is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("PostgreSQL's server programs are not installed")
        self._bin, self._folder = Path(found).resolve().parent, Path(tempfile.mkdtemp(prefix="tunefleet-pg-"))
        self._user = "nobody" if os.geteuid() == 0 else None  # The server refuses to run as root.
        self.port, self._names = free_port(), itertools.count()
        (self._folder / "password").write_text(self.password)
        if self._user:
            shutil.chown(self._folder, self._user)
        if self._primary:
            self._run("pg_basebackup", "-D", "data", "-d", self._primary.url("postgres"), "-R", "-c", "fast", "-N")
        else:
            login = ("-U", "tuner", "-A", "scram-sha-256", "--pwfile=password")
            self._run("initdb", "-D", "data", *login, "-E", "UTF8", "-N")
        self.start()
        return self

    def _run(self, program, *arguments):
        environment = {**os.environ, "LC_ALL": "C"}
        subprocess.run(
            [self._bin / program, *arguments],
            cwd=self._folder,
            user=self._user,
            env=environment,
            check=True,
            stdout=subprocess.DEVNULL,
        )

    def start(self):
        # No test cuts the power, and files that were synced are slow to write and to delete.
        options = f"-p {self.port} -h 127.0.0.1 -k {self._folder} -c fsync=off"
        self._run("pg_ctl", "-D", "data", "-o", options, "-l", "log", "-w", "start")

    def stop(self):
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def promote(self):
        self._run("pg_ctl", "-D", "data", "-w", "promote")

    @contextlib.contextmanager
    def frozen(self):
        """Stops every process of the server. Their sockets stay open."""
        postmaster = psutil.Process(int((self._folder / "data" / "postmaster.pid").read_text().split()[0]))
        postmaster.suspend()
        children = postmaster.children()
        try:
            for child in children:
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.suspend()
            yield
        finally:
            for process in (*children, postmaster):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.resume()

    def url(self, name):
        return f"postgresql://tuner:{self.password}@127.0.0.1:{self.port}/{name}"

    def new_database(self):
        import psycopg

        name = f"store{next(self._names)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)

    def __exit__(self, *exception):
        with contextlib.suppress(subprocess.CalledProcessError):
            self.stop()
        shutil.rmtree(self._folder)


_KEEPER = """
import json, os, sys
from ray.cluster_utils import Cluster

answers = os.fdopen(os.dup(1), "w", buffering=1)
os.dup2(2, 1)
cluster, nodes = Cluster(), []
for line in sys.stdin:
    action, settings = json.loads(line)
    if action == "add":
        before = dict(os.environ)
        os.environ.update(settings.pop("env"))
        nodes.append(cluster.add_node(object_store_memory=100 << 20, **settings))
        os.environ.clear()
        os.environ.update(before)
        raylet = nodes[-1].all_processes["raylet"][0].process.pid
        print(json.dumps([len(nodes) - 1, cluster.address, raylet]), file=answers)
    else:
        cluster.remove_node(nodes[settings], allow_graceful=False)
        print("null", file=answers)
cluster.shutdown()
"""


class RayCluster:
    """Lives in a process of its own, with token authentication on. The first node added is the head."""

    token = secrets.token_hex(16)  # the same for each cluster of a process, so that their clients share a template

    def __enter__(self):
        # With this file in its home, a head doesn't ask cloud metadata addresses where it runs.
        self._home = Path(tempfile.mkdtemp(prefix="ray-"))
        (self._home / "ray_bootstrap_config.yaml").write_text("{}")
        self.raylets = {}
        quiet = dict(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_AUTH_TOKEN=self.token)
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        # No test reads Ray's metrics, and a worker that is started in advance may import Ray for nothing.
        quiet.update(RAY_enable_metrics_collection="0", RAY_enable_worker_prestart="0")
        quiet.update(RAY_worker_niceness="0")  # By default they would wait for the cores while another test runs.
        env = {**os.environ, **quiet, "HOME": str(self._home), "RAY_TMPDIR": str(self._home), "PATH": path}
        env.pop("TUNEFLEET_STORE", None)
        pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1)
        self._keeper = subprocess.Popen([sys.executable, "-c", _KEEPER], env=env, cwd=self._home, **pipes)
        return self

    def _ask(self, action, settings):
        print(json.dumps([action, settings]), file=self._keeper.stdin)
        return json.loads(self._keeper.stdout.readline())

    def add_node(self, env=None, jobs_api=False, **settings):
        if not self.raylets:
            port = free_port()
            self.dashboard = f"http://127.0.0.1:{port}"
            settings.update(include_dashboard=jobs_api, dashboard_port=port, dashboard_host="127.0.0.1")
            # The autoscaler, and what relays workers' output to a driver. Each is one more process that imports Ray.
            settings = {"no_monitor": True, "include_log_monitor": False, **settings}
        settings = {"num_cpus": 1, "num_gpus": 0, "dashboard_agent_listen_port": free_port(), **settings}
        node, self.address, self.raylets[len(self.raylets)] = self._ask("add", {**settings, "env": env or {}})
        return node

    def add_autoscaling_head(self, env, node_types, version=2):
        """Ray's own autoscaler adds the other nodes, as processes of this host. They inherit ``env``."""
        port = free_port()
        # It is named by its class, since its own type needs a file of defaults that Ray's wheel lacks.
        module = "ray.autoscaler._private.fake_multi_node.node_provider.FakeMultiNodeProvider"
        provider = dict(type="external", module=module, gcs_address=f"127.0.0.1:{port}", use_node_id_as_ip=True)
        provider.update(disable_node_updaters=True, disable_launch_config_check=True)
        env = {**env, "RAY_FAKE_CLUSTER": "1", "AUTOSCALER_UPDATE_INTERVAL_S": "1"}
        head_id = "fffffffffffffffffffffffffffffffffffffffffffffffffff00000"
        env.update(RAY_OVERRIDE_NODE_ID_FOR_TESTING=head_id, RAY_enable_autoscaler_v2=str(version - 1))
        if version == 2:
            provider.update(launch_multiple=True, head_node_id=head_id)
            env.update(RAY_CLOUD_INSTANCE_ID=head_id)
        types = {"ray.head.default": dict(resources={"CPU": 1}, max_workers=0), **node_types}
        config = dict(
            cluster_name="test",
            provider=provider,
            available_node_types={name: {"node_config": {}, "min_workers": 0, **kind} for name, kind in types.items()},
            head_node_type="ray.head.default",
            max_workers=8,
            idle_timeout_minutes=0.1,
            upscaling_speed=10,
            auth={},
            docker={},
            file_mounts={},
            cluster_synced_files=[],
        )
        for step in ("initialization", "setup", "head_setup", "worker_setup", "head_start_ray", "worker_start_ray"):
            config[f"{step}_commands"] = []
        path = self._home / "autoscaling.yaml"
        path.write_text(json.dumps(config))
        return self.add_node(env, no_monitor=False, autoscaling_config=str(path), gcs_server_port=port)

    def processes(self):
        return psutil.Process(self._keeper.pid).children(recursive=True)

    def log_files(self):
        return [path for path in self._home.glob("ray/session_latest/logs/**/*") if path.is_file()]

    def kill_node(self, node):
        self._ask("remove", node)

    def __exit__(self, *exception):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
        self._keeper.kill()
        self._keeper.communicate()
        shutil.rmtree(self._home, ignore_errors=True)
