"""Needs an NVIDIA GPU: pytest -m gpu"""

import statistics
import subprocess
import sys

import pytest

from tunefleet.workers.devices.lock import device_lock

pytestmark = pytest.mark.gpu


def statuses(cli, kernel, field):
    return {(t["config"][field], t["status"]) for t in cli.json(f"trials {kernel}")}


def test_planted_triton_faults(cli, workloads):
    (winner,) = cli.json("tune planted_gpu.py:triton_faults --timeout 4")["winners"]
    assert statuses(cli, "row_sums", "MODE") == {
        ("honest", "ok"),
        ("far_past", "crashed"),
        ("half", "wrong"),
        ("race", "wrong"),
        ("just_past", "wrong"),
        ("spin", "timeout"),
        ("static", "compile_error"),
        ("greedy", "out_of_resources"),
    }
    assert winner["config"] == dict(MODE="honest", BLOCK=256) and winner["verified"]


def test_planted_tilelang_faults(cli, workloads):
    (winner,) = cli.json("tune planted_gpu.py:tilelang_faults --timeout 10")["winners"]
    assert statuses(cli, "tilelang_sums", "mode") == {
        ("honest", "ok"),
        ("far_past", "crashed"),
        ("half", "wrong"),
        ("race", "wrong"),
        ("spin", "timeout"),
        ("greedy", "out_of_resources"),
    }
    assert winner["config"] == dict(mode="honest", block=128)
    honest = cli.json("trials tilelang_sums --status ok")[0]
    assert honest["registers"] > 0 and honest["spills"] == 0 and honest["shared_bytes"] > 0 and honest["compile_s"] > 0


@pytest.mark.parametrize("timer", ["events", "graph"])
def test_host_time_stays_out_of_device_time(cli, workloads, timer):
    winners = cli.json(f"tune planted_gpu.py:habits habit=none_,sleeps,waits --timer {timer}")["winners"]
    found = {winner["key"]["habit"]: winner for winner in winners}
    print({habit: (winner["timer"], winner["time_us"]) for habit, winner in found.items()})
    assert [found[habit]["timer"] for habit in ("none_", "sleeps", "waits")] == [timer, timer, "synced"]
    assert found["sleeps"]["time_us"] == pytest.approx(found["none_"]["time_us"], rel=0.1)


def test_another_process_on_the_card_is_flagged(cli, workloads):
    code = "import torch; x = torch.ones(1, device='cuda'); print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        (winner,) = cli.json("tune planted_gpu.py:habits habit=none_")["winners"]
    assert winner["flags"] == ["another process was on the device"]


def test_a_node_with_no_gpu_compiles_for_one_with(cli, ray_cluster, tmp_path):
    def caches(name):
        return dict(TRITON_CACHE_DIR=str(tmp_path / name / "triton"), TILELANG_CACHE_DIR=str(tmp_path / name / "tl"))

    ray_cluster.add_node(caches("gpu"), num_cpus=0, num_gpus=1)
    ray_cluster.add_node({**caches("cpu"), "CUDA_VISIBLE_DEVICES": ""}, num_cpus=6)
    for kernel in ("triton_gemm", "tilelang_gemm"):
        result = cli.json(f"tune {kernel} M=512 N=512 K=512 --trials 6 --ray {ray_cluster.address}")
        assert (result["measured"], result["cache_misses"], len(result["winners"])) == (6, 0, 1)
    for pattern in ("triton/*/*.cubin", "tl/**/executable.so"):
        built, received = (
            {p.parent.name: p.read_bytes() for p in (tmp_path / n).glob(pattern)} for n in ("cpu", "gpu")
        )
        assert received and received.items() <= built.items()
    assert not list((tmp_path / "gpu").glob("tl/**/cuda-binaries/*"))  # nvcc never ran there


@pytest.mark.parametrize("strategy", ["auto", "exhaustive"])
def test_repeats_agree_and_match_tritons_timer(cli, strategy):
    """Last, because it puts this process on the card."""
    line = f"tune triton_gemm M=4096 N=4096 K=4096 --strategy {strategy}"
    winners = [cli.json(f"{line} --store {repeat}.db")["winners"][0] for repeat in range(5)]
    import torch
    from triton.testing import do_bench

    from tunefleet.kernels.triton_gemm import gemm, triton_gemm

    with torch.device("cuda"):
        a, b, _ = triton_gemm(4096, 4096, 4096)
    calls = [lambda config=winner["config"]: gemm(a, b, config=config) for winner in winners]
    with device_lock(str(torch.cuda.get_device_properties(0).uuid), lambda: None):
        alone_us = 1e3 * do_bench(calls[0], return_mode="median")
        laps = [[do_bench(call, warmup=1, rep=3, return_mode="median") for call in calls] for _ in range(30)]
    together = [1e3 * statistics.median(column) for column in zip(*laps, strict=True)]
    print([(list(w["config"].values()), w["time_us"]) for w in winners], "do_bench", alone_us, "together", together)
    assert winners[0]["time_us"] == pytest.approx(alone_us, rel=0.15)
    assert max(together) / min(together) < 1.02
