"""Record, tune and run, on other people's kernels and a real GPU."""

import importlib.util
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
    import json

    return json.loads(text.strip().splitlines()[-1])


def loop(cli, command, *tune_flags, env=None):
    """Returns the job's result. With no flags, `record` does the tuning."""
    recorded = cli(
        ["record", "-o", "project/m.rec", *([] if tune_flags else ["--tune"]), "--", sys.executable, *command]
    )
    print(recorded.out, recorded.err)
    job = cli(["tune", "project/m.rec", *tune_flags, "--json"])
    print(job.err)
    cli("export -o tuned.json")
    before = last_json(next(line for line in recorded.out.splitlines() if line.startswith('{"benchmarks"')))
    after = last_json(cli(["run", "--table", "tuned.json", "--", sys.executable, *command], env=env).out)
    assert before["benchmarks"] == after["benchmarks"] == 0
    assert after.get("norms") == pytest.approx(before.get("norms"), rel=0.01)
    assert job.json["winners"] and not any(winner["verified"] for winner in job.json["winners"])
    return job.json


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
