"""Tunes and serves other people's kernels, unmodified. Needs an NVIDIA GPU and each library: pytest -m gpu"""

import importlib.util
import json
import subprocess
import sys
from dataclasses import dataclass

import pytest

from tunefleet.api.queries import trials

pytestmark = pytest.mark.gpu


@dataclass
class Subject:
    library: str
    module: str
    workload: str
    kernels: int
    error: float  # The most that a served result may differ from the reference, relative to its norm.
    flags: str = "--trials 12"
    wrong_splits: tuple[int, ...] = ()


SUBJECTS = [
    Subject("flag_gems", "real_flag_gems", "mm", kernels=1, error=1e-3),
    Subject("flag_gems", "real_flag_gems", "bmm", kernels=1, error=1e-3),
    Subject("flag_gems", "real_flag_gems", "addmm", kernels=1, error=1e-3),
    # Only a few of its configs have a value far out in the tail, so all that its pruners leave are tried.
    Subject("cut_cross_entropy", "real_cut_cross_entropy", "loss", kernels=3, error=3e-2, flags="--trials 32"),
    Subject("triton", "real_triton_op", "product", kernels=1, error=1e-4, wrong_splits=(8,)),
    Subject("attorch", "real_attorch", "dropout", kernels=2, error=1e-5),
    Subject("conch", "real_conch", "suppression", kernels=2, error=0),
    Subject("mamba_ssm", "real_mamba", "cumsum_backward", kernels=1, error=1e-4),
    Subject("torchao", "real_torchao", "int8_mm", kernels=1, error=1e-5),
    Subject("xformers", "real_xformers", "tiles", kernels=1, error=1e-4),
]


@pytest.mark.parametrize("subject", SUBJECTS, ids=lambda subject: f"{subject.library}-{subject.workload}")
def test_a_library_is_tuned_and_then_served_without_benchmarking(cli, workloads, monkeypatch, subject):
    if importlib.util.find_spec(subject.library) is None:  # An import could put this process on the GPU.
        pytest.skip(f"{subject.library} is not installed")
    monkeypatch.setenv("CCE_AUTOTUNE", "1")
    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(workloads / "while_tuning"))

    result = cli.json(f"tune {subject.module}.py:{subject.workload} {subject.flags}")
    failed = [trial for trial in trials() if trial.status != "ok"]
    print(result["measured"], f"trials in {result['duration_s']:.0f} s", result["findings"])
    for trial in failed:
        print(trial.kernel, trial.config, trial.status, trial.message)
    assert [winner["verified"] for winner in result["winners"]] == [True] * subject.kernels
    assert tuple(trial.config.get("SPLIT") for trial in failed if trial.status == "wrong") == subject.wrong_splits

    cli("export -o tuned.json")
    # FlagGems keeps its own winners on disk, which would also spare it the benchmarks.
    monkeypatch.setenv("FLAGGEMS_CACHE_DIR", str(workloads / "while_serving"))
    command = [sys.executable, "serve_workload.py", "tuned.json", subject.module, subject.workload]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    served = json.loads(done.stdout.splitlines()[-1])
    assert served["benchmarks"] == []
    assert all(error <= subject.error for error in served["errors"]), served["errors"]
