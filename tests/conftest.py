import contextlib
import json
import os
import shutil
import subprocess
import sys
import textwrap
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
import warm_start
from servers import Postgres, RayCluster
from simulated_sweeps import gate, sweep  # noqa: F401 (fixtures)

from tunefleet.workers.host_info import may_have_accelerator

ROOT = Path(__file__).resolve().parents[1]
WORKLOADS = ROOT / "tests" / "workloads"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--cold-start", action="store_true", help="start every process anew: see tests/warm_start.py")


def pytest_configure(config):
    if config.getoption("--cold-start"):
        return
    warm_start.warm_fork_servers()
    if not hasattr(config, "workerinput"):  # The workers of xdist share their controller's templates.
        stack = contextlib.ExitStack()
        stack.enter_context(warm_start.templates())
        config.add_cleanup(stack.close)


def pytest_collection_modifyitems(items):
    # The longest go first, so that no worker is left running one alone at the end.
    items.sort(key=lambda item: "ray_cluster" not in item.fixturenames)
    present = {"gpu": os.path.exists("/dev/nvidiactl"), "npu": os.path.exists("/dev/davinci_manager")}
    for item in items:
        for mark, there in present.items():
            if item.get_closest_marker(mark) and not there:
                item.add_marker(pytest.mark.skip(reason=f"needs a real {mark.upper()}"))


@pytest.fixture
def own_environment():
    """Importing TileLang or Ray sets variables, for which later tests would need new templates."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def isolated(own_environment, tmp_path, monkeypatch, request):
    """Each test has its own folder, store and CPU lock."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TUNEFLEET_STORE", str(tmp_path / "store.db"))
    monkeypatch.setenv(
        "PYTHONPATH", os.pathsep.join(filter(None, [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH")]))
    )
    serving = ("TUNEFLEET_TABLE", "TUNEFLEET_TABLES", "TUNEFLEET_STRICT", "TUNEFLEET_EXACT_ONLY", "TUNEFLEET_LOG")
    for name in ("RAY_ADDRESS", *serving):
        monkeypatch.delenv(name, raising=False)
    if any(request.node.get_closest_marker(mark) for mark in ("cold_start", "gpu", "npu")):
        monkeypatch.delenv(warm_start.FOLDER_VARIABLE, raising=False)
    if extra := request.node.get_closest_marker("warm_imports"):
        monkeypatch.setenv(warm_start.EXTRA_VARIABLE, " ".join(extra.args))
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("TUNEFLEET_LOCK_DIR", str(tmp_path))
        if may_have_accelerator() and not request.node.get_closest_marker("npu"):
            monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


@dataclass
class Ran:
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


class Cli:
    """Runs each command in a process of its own. A call forks it from a template, unless the test is ``cold_start``."""

    def command(self, line):
        return [sys.executable, "-m", "tunefleet", *(line.split() if isinstance(line, str) else map(str, line))]

    def __call__(self, line, code=0, env=None):
        _python, *arguments = self.command(line)
        env, imports = {**os.environ, **(env or {})}, [warm_start.COMMANDS]
        if env.get("RAY_AUTH_TOKEN") == RayCluster.token:
            imports.append("ray.job_submission")
        done = warm_start.python(*arguments, imports=imports, env=env)
        assert code is None or done.returncode == code, f"exit {done.returncode}\n{done.stdout}\n{done.stderr}"
        return Ran(done.returncode, done.stdout, done.stderr)

    def json(self, line, code=0, env=None):
        return self(f"{line} --json", code, env).json

    def start(self, line, **options):
        return subprocess.Popen(
            self.command(line), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options
        )


@pytest.fixture
def cli():
    return Cli()


@pytest.fixture
def write(tmp_path):
    def write(text, name="work.py"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(text))
        return tmp_path / name

    return write


@pytest.fixture
def workloads(tmp_path):
    """Copies of the files in tests/workloads, which a test may edit."""
    shutil.copytree(WORKLOADS, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    return tmp_path


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store(request, tmp_path, monkeypatch):
    address = str(tmp_path / "store.db")
    if request.param == "postgresql":
        address = request.getfixturevalue("postgres").new_database()
    monkeypatch.setenv("TUNEFLEET_STORE", address)
    return address


@pytest.fixture
def ray_cluster(monkeypatch):
    with RayCluster() as cluster:
        monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
        monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        yield cluster


@pytest.fixture
def simulating(tmp_path):
    """The variables that give a node a simulated device."""
    (tmp_path / "log").mkdir()

    def variables(model, name):
        simulated = dict(SIMULATED_MODEL=model, SIMULATED_NODE=name, SIMULATED_LOG=str(tmp_path / "log"))
        return {**simulated, "TUNEFLEET_DEVICE": "simulated_device:Simulated"}

    return variables


@pytest.fixture
def add_device(ray_cluster, simulating):
    return lambda model, name, **settings: ray_cluster.add_node(simulating(model, name), num_gpus=1, **settings)
