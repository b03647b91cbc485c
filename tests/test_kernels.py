"""The built-ins, as far as they can be tried with no GPU, and the API that they lean on."""

import json
import os
import subprocess
import sys

import pytest
import warm_start
from conftest import ROOT

import tunefleet
from tunefleet.api.queries import trials
from tunefleet.kernels import BUILT_INS
from tunefleet.model import Fields, Key, Target

H100 = Target("NVIDIA H100", "sm_90", Fields())

# Each is a workload, its parameters, and how some configs differ from its default.
TRITON = [
    (
        "triton_gemm",
        dict(M=70, N=72, K=200, activation="gelu"),
        [dict(variant="tma"), dict(variant="tma", SPLIT_K=2), dict(SPLIT_K=4, BM=16), dict(variant="persistent")],
    ),
    ("triton_gemm", dict(M=1, N=33, K=128, activation="silu"), [{}]),
    ("triton_attention", dict(S=150, H=2, D=32), [{}, dict(BM=16, BN=64)]),
    ("triton_rmsnorm", dict(M=17, N=700), [dict(ROWS=2), dict(BLOCK=256, ROWS=4)]),
    ("triton_fused_moe", dict(M=37, E=3, N=72, K=128, dtype="float16"), [dict(BLOCK_SIZE_M=16, GROUP_SIZE_M=16)]),
]
RUN = """
import importlib, json, sys, torch
from tunefleet.backends.triton import absent_device
compiling = sys.argv[2] == "compile"
if compiling:
    absent_device.compile_only("sm_90", lambda used: None)
for name, params, configs in json.loads(sys.argv[1]):
    workload = getattr(importlib.import_module(f"tunefleet.kernels.{name}"), name)
    torch.manual_seed(0)
    arguments = workload(**{**params, "dtype": torch.float16})
    for config in configs:
        got = workload.function(*arguments, config={**workload.function.default, **config})
        if not compiling:
            torch.testing.assert_close(got.float(), workload.reference(*arguments), rtol=5e-3, atol=5e-3)
        print(name)
"""


@pytest.mark.backend
@pytest.mark.parametrize("mode", ["interpret", "compile"])
def test_the_triton_kernels_are_right_in_the_interpreter_and_compile_for_hopper(mode, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    if mode == "interpret":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    done = warm_start.python("-c", RUN, json.dumps(TRITON), mode, imports=["triton", "torch"])
    assert len(done.stdout.split()) == 10, done.stderr[-2000:]


@pytest.mark.backend
def test_each_rung_of_the_ladder_adds_its_instructions_and_the_other_kernels_lower():
    import tilelang

    from tunefleet.kernels import tilelang_attention, tilelang_gemm, tilelang_gemm_ladder

    def source(kernel, *sizes, **config):
        with tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}) as target:
            return tilelang.lower(kernel.get_tir(*sizes, **config), target=target).kernel_source

    marks = ("wgmma_ss", "tma_load", "rasterization2D", "ldmatrix")
    sources = [
        source(rung, 17, 256, 256, **tilelang_gemm_ladder.gemm.default) for rung in tilelang_gemm_ladder._RUNGS.values()
    ]
    assert [next(at for at, text in enumerate(sources) if mark in text) for mark in marks] == [1, 2, 3, 4]
    fused = source(tilelang_gemm._gpu_kernel, 256, 256, "bfloat16", True, **dict(tilelang_gemm.gemm.default, panel=8))
    assert "max(" in fused and "rasterization2D" in fused
    attention = source(tilelang_attention._kernel, 64, "float16", **tilelang_attention.attend.default)
    assert all(f"{name}_desc" in attention for name in ("Q", "K", "V", "Out"))


def test_the_gemms_space_follows_the_device():
    from tunefleet.kernels.triton_gemm import gemm

    def allowed(target, **key):
        key = Key(dict(M=4096, N=4096, K=4096, dtype="float16"), **key)
        return list(filter(gemm.filter_for(key, target), gemm.space_for(key, target)))

    def variants(configs):
        return {config["variant"] for config in configs}

    ada = allowed(Target("NVIDIA L4", "sm_89", Fields()))
    assert variants(allowed(H100)) == {"pointers", "tma", "persistent"}
    assert variants(ada) == variants(allowed(H100, K=999)) == {"pointers"}
    assert max(2 * (c["BM"] + c["BN"]) * c["BK"] * c["num_stages"] for c in ada) <= 99 << 10


@pytest.mark.backend
def test_carvers_hints_are_configs_for_the_gemm(monkeypatch):
    import tilelang
    from tilelang.carver import arch

    class Card:
        exist, multi_processor_count, warp_size, compute_version = True, 132, 32, "9.0"

    with pytest.raises(tunefleet.Unavailable, match="Carver needs an NVIDIA GPU"):
        tunefleet.carver_space(1000, 1024, 1024)
    monkeypatch.setattr(tilelang.tvm.runtime, "cuda", lambda index: Card)
    monkeypatch.setattr(arch.cuda.cuda_driver, "get_device_name", lambda: "H100")
    monkeypatch.setattr(arch.cuda.cuda_driver, "get_shared_memory_per_block", lambda: 48 << 10)
    monkeypatch.setattr(arch.cuda, "_get_l2_cache_size_bytes", lambda target: 50 << 20)
    card = arch.CUDA(tilelang.tvm.target.Target({"kind": "cuda", "arch": "sm_90a"}))
    monkeypatch.setattr(arch, "get_arch", lambda kind: card)
    from tunefleet.kernels.tilelang_gemm import gemm

    hints = tunefleet.carver_space(1000, 1024, 1024, "fp16", top=5)
    assert len(hints) == 5 and all(hint.keys() == gemm.default.keys() and hint["BM"] % 16 == 0 for hint in hints)


def test_hints_go_first_and_are_served_and_a_workloads_grid_fills_in_its_cases(write):
    write("""
        import os, time, tunefleet
        def hints(N):
            assert "SERVING" not in os.environ
            return [dict(wait=1), dict(wait=0)]
        @tunefleet.tunable(space=tunefleet.grid(wait=range(5, 50)), hints=hints, key=lambda n: dict(N=n), where=lambda c: c["wait"])
        def kernel(n, *, config):
            time.sleep(config["wait"] / 1e3)
            return config["wait"] if "SERVING" in os.environ else n
        @tunefleet.workload(kernel, reference=lambda n: n, grid=dict(N=[1, 2]))
        def work(N): return (N,)
    """)
    assert [case.case for case in tunefleet.tune("work.py:work", trials=1).cases] == [dict(N=1), dict(N=2)]
    assert [trial.config for trial in trials()] == [dict(wait=1)] * 2
    assert len(tunefleet.tune("work.py:work", [dict(N=7)], trials=1).cases) == 1
    code = "import tunefleet, work; tunefleet.use('store.db'); print(work.kernel(7))"
    served = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, env={**os.environ, "SERVING": "1"}
    )
    assert served.stdout == "1\n", served.stderr


@pytest.mark.gpu
@pytest.mark.timeout(700)
def test_every_built_in_tunes_and_validates_at_awkward_sizes(cli):
    result = cli.json(f"sweep {ROOT / 'benchmarks/built_ins.toml'}")
    assert {winner["kernel"] for winner in result["winners"]} == set(BUILT_INS) and result["findings"] == []
    assert all(winner["verified"] for winner in result["winners"])
    assert not [trial for trial in trials() if trial.status in ("wrong", "crashed")]
    (file,) = tunefleet.export("moe", ["triton_fused_moe"], format="vllm").files
    with open(file) as exported:
        assert list(json.load(exported)) == ["1", "17", "1000", "4096"]
