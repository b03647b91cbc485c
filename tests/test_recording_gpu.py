"""Record, tune and run, on other people's kernels and a real GPU."""

import importlib.util
import json
import shutil
import sys

import pytest
from conftest import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(600)]


@pytest.fixture(autouse=True)
def programs(tmp_path):
    shutil.copytree(ROOT / "tests" / "programs", tmp_path / "project")


def needs(package):
    return pytest.mark.skipif(importlib.util.find_spec(package) is None, reason=f"needs {package}")


def last_json(text):
    return json.loads(text.strip().splitlines()[-1])


def loop(cli, command, *tune_flags, env=None):
    """Returns the job's result. With no flags, `record` does the tuning."""
    tuning = [] if tune_flags else ["--tune", "--json"]
    recorded = cli(["record", "-o", "project/m.rec", *tuning, "--", sys.executable, *command])
    report, _, rest = recorded.out[recorded.out.index('{"benchmarks"') :].partition("\n")
    job = cli(["tune", "project/m.rec", *tune_flags, "--json"]).json if tune_flags else json.loads(rest)
    print(recorded.err)
    cli("export -o tuned.json")
    before = json.loads(report)
    after = last_json(cli(["run", "--table", "tuned.json", "--", sys.executable, *command], env=env).out)
    assert before["benchmarks"] == after["benchmarks"] == 0
    assert after.get("norms") == pytest.approx(before.get("norms"), rel=0.01)
    assert job["winners"] and not any(winner["verified"] for winner in job["winners"])
    return job


def test_a_scripts_own_kernels(cli):
    job = loop(cli, ["project/with_triton.py"], env={"ONLY_TUNABLE": "1"})
    assert {winner["kernel"] for winner in job["winners"]} == {"with_triton:gather_add", "with_triton:negate"}
    skipped = {finding["kernel"].partition(":")[2]: finding["message"] for finding in job["findings"]}
    assert "addresses" in skipped["through_addresses"]
    assert "scratch" in skipped["partial_sums"]
    assert "graph" in skipped["gather_add"]
    assert {trial["status"] for trial in cli.json("trials")} == {"ok"}


@needs("fla")
def test_packed_sequences_in_fla(cli):
    job = loop(cli, ["project/with_fla.py"])
    assert {finding["kind"] for finding in job["findings"]} <= {"caveat"}
    assert "wrong" not in {trial["status"] for trial in cli.json("trials")}


@needs("flag_gems")
def test_flag_gems(cli):
    job = loop(cli, ["project/with_flag_gems.py"])
    assert any("mm" in winner["kernel"] for winner in job["winners"])


def test_tilelang(cli):
    job = loop(cli, ["project/with_tilelang.py"])
    assert [winner["config"].get("skip", 0) for winner in job["winners"]] == [0, 0]


def test_two_ranks_tuned_on_ray_from_another_folder(cli):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", "project/with_ranks.py"]
    job = loop(cli, torchrun, "--ray", "local")
    assert sorted(row["calls"] for row in cli.json("show project/m.rec")) == [1, 1, 2]
    assert len(job["winners"]) == 3
