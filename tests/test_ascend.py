"""All of the Ascend and ROCm paths that is real without a card, and tests marked npu for a host that has one."""

import importlib
import importlib.machinery
import json
import os
import re
import shutil
import sys
import tomllib
import types
import warnings
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from stand_ins.torch_npu import Npu

import tunefleet
from tunefleet.model import Fields, Status, Target
from tunefleet.workers import blame
from tunefleet.workers.devices import open_device
from tunefleet.workers.timing.timers import Stopwatch

ROOT = Path(__file__).resolve().parents[1]
CASES = json.loads((ROOT / "tests" / "ascend_cases.json").read_text())["cases"]


# The space


def flat(base):
    return {**base["kwargs"], **{name: value for name, value in base.items() if name != "kwargs"}}


def triton_config(base):
    import triton

    return triton.Config(**{"num_stages": 2, **base})


@pytest.mark.parametrize("make", [flat, triton_config])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_the_space_is_what_max_autotune_tries(case, make):
    bases, expect = [make(base) for base in case["base"]], case["expect"]
    if case["name"] == "unknown_list_dropped_silently":  # The one difference: a typo is an error.
        expect = dict(error="ValueError", option="num_warps")
    if "error" in expect:
        with pytest.raises(ValueError, match=expect["option"]):
            tunefleet.ascend_space(bases, case["kernel_type"], **case["lists"])
        return
    with warnings.catch_warnings(record=True, action="always") as caught:
        configs = tunefleet.ascend_space(bases, case["kernel_type"], **case["lists"])
    assert configs == [{**expect["common"], **dict(zip(expect["columns"], row, strict=True))} for row in expect["rows"]]
    assert len(caught) == expect["warns"] and all(type(config) is dict for config in configs)


def test_mix_is_the_default_and_a_base_config_pins_an_option():
    base = tunefleet.grid(BLOCK=[64], tile_mix_cube_loop=[8], num_warps=[8])
    configs = tunefleet.ascend_space(base)
    assert configs == tunefleet.ascend_space(base, "mixcv") == tunefleet.ascend_space(base, "mix")
    assert [(config["tile_mix_cube_loop"], config["num_warps"]) for config in configs] == [(8, 8)] * 4


@pytest.mark.parametrize(
    ("bases", "options", "named"),
    [
        ([], {}, "empty"),
        (dict(BLOCK=64), {}, "list of dicts"),
        ([dict(BLOCK=64)], dict(kernel_type="Vector"), "'Vector'"),
        ([dict(BLOCK=64)], dict(num_stage=[1]), "num_stage:"),
        ([dict(BLOCK=64)], dict(num_stages=[]), "num_stages"),
        ([dict(BLOCK=64)], dict(num_stages=[True]), "num_stages"),
        ([dict(BLOCK=64)], dict(unit_flag=[1]), "unit_flag"),
        ([dict(BLOCK=64, tile_mix_cube_loop=3)], {}, "tile_mix_cube_loop"),
    ],
)
def test_bad_input_is_named(bases, options, named):
    with pytest.raises(tunefleet.BadInput, match=named):
        tunefleet.ascend_space(bases, **options)


def test_community_tritons_default_of_three_stages_gets_the_fix():
    with pytest.raises(tunefleet.BadInput, match="set num_stages=2"):
        tunefleet.ascend_space([triton_config(dict(kwargs=dict(BLOCK=64), num_stages=3))])


# The built-ins


def space_of(tunable, arch, toolchain=(), **key):
    return list(tunable.space_for(key, Target(arch, arch, Fields(toolchain))))


def test_vector_add_has_ascends_options_on_an_npu_alone():
    from tunefleet.kernels.triton_vector_add import exp_add

    assert {name for config in space_of(exp_add, "sm_90", N=1 << 20) for name in config} == {"BLOCK", "num_warps"}
    configs = space_of(exp_add, "Ascend910B3", N=1 << 27)
    assert {config["BLOCK"] for config in configs} == {4096, 8192, 16384}  # Smaller blocks need too large a grid.
    assert len({(config["num_stages"], config["enable_ubuf_saving"]) for config in configs}) == 4
    assert {config["num_stages"] for config in configs if config["BLOCK"] == 16384} == {1}
    old = space_of(exp_add, "Ascend910B3", {"triton-ascend": "3.2.0"}, N=1 << 20)
    assert {name for config in old for name in config} == {"BLOCK"}


@pytest.mark.backend
def test_vector_add_is_right_in_the_interpreter(cli):
    said = cli("check triton_vector_add N=1000 dtype=fp32,fp16")
    assert "triton_vector_add" in said.out


@pytest.mark.backend
@pytest.mark.slow_backend
@pytest.mark.parametrize("arch", ["gfx942", "sm_90"])
def test_vector_add_compiles_for_a_gpu(cli, tmp_path, arch):
    cli(f"check triton_vector_add N=1000 --arch {arch}", env={"TRITON_CACHE_DIR": str(tmp_path / "cache")})
    assert list(tmp_path.glob("cache/*/_exp_add." + ("hsaco" if arch == "gfx942" else "cubin")))


@pytest.mark.backend
@pytest.mark.parametrize(
    ("M", "N", "K", "dtype", "size"),
    [
        pytest.param(4096, 4096, 4096, "float16", 54, marks=pytest.mark.slow_backend),
        (16, 96, 48, "bfloat16", 4),
        (16, 16, 1024, "float32", 6),
    ],
)
def test_every_config_of_the_gemm_lowers_to_ascend_c(M, N, K, dtype, size):
    import tilelang

    from tunefleet.kernels.tilelang_gemm import gemm
    from tunefleet.kernels.tilelang_gemm_ascend import program

    configs = space_of(gemm, "Ascend950PR_9589", M=M, N=N, K=K, dtype=dtype)
    assert len(configs) == size
    for config in configs:
        source = tilelang.lower(program(M, N, K, dtype, **config), target="ascend").kernel_source
        assert "__cube__" in source and "<{BM}, {BK}, {BN},".format(**config) in source, config


def test_the_gemm_keeps_the_limits_that_tilelang_does_not_check():
    from tunefleet.kernels.tilelang_gemm_ascend import fits, program

    def allowed(BM, BN, BK, stages, dtype="float16"):
        return fits(dict(BM=BM, BN=BN, BK=BK, stages=stages), 1024, 1024, 1024, dtype)

    assert allowed(256, 256, 256, 2)  # fills both L0C and L1
    assert not allowed(512, 256, 64, 1) and not allowed(256, 256, 256, 3) and not allowed(96, 128, 64, 1)
    assert not allowed(256, 256, 256, 2, "float32")
    with pytest.raises(ValueError, match="doesn't divide"):
        program(1024, 1024, 1024, "float16", BM=96, BN=128, BK=64, stages=1)


@pytest.mark.parametrize(
    ("arch", "M", "dtype", "said"),
    [
        ("Ascend910B3", 64, "float16", "950 only"),
        ("Ascend950", 100, "float16", "16"),
        ("Ascend950", 64, "int8", "int8"),
    ],
)
def test_the_gemm_says_what_it_cannot_do_on_an_npu(arch, M, dtype, said):
    from tunefleet.kernels.tilelang_gemm import gemm

    with pytest.raises(tunefleet.BadInput, match=said):
        space_of(gemm, arch, M=M, N=64, K=64, dtype=dtype)


# The devices


@pytest.fixture
def npu(monkeypatch):
    module = types.ModuleType("torch_npu")
    module.npu, module.__spec__ = Npu(), importlib.machinery.ModuleSpec("torch_npu", None)
    monkeypatch.setitem(sys.modules, "torch_npu", module)
    monkeypatch.setattr(importlib.import_module("tunefleet.workers.devices.npu"), "torch_npu", module)
    monkeypatch.setattr(torch, "empty", module.npu.empty)
    monkeypatch.setattr("time.perf_counter", lambda: module.npu.host / 1e6)
    monkeypatch.setenv("TASK_QUEUE_ENABLE", "1")
    monkeypatch.delenv("ASCEND_RT_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("TUNEFLEET_DEVICE", raising=False)
    yield module.npu
    del sys.modules["tunefleet.workers.devices.npu"]


def test_an_npu_is_known_by_its_soc_and_its_physical_number(npu, monkeypatch):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "1,3")
    device = open_device(1)
    assert (device.name, device.arch, device.id, device.count) == ("Ascend910B3", "Ascend910B3", "npu3", 2)
    assert npu.current == 1 and device.memory_bytes == 64 << 30 and device.flush_bytes == 2 * (192 << 20)


@pytest.mark.parametrize(("visible", "index"), [("", 0), ("3,1", 0), ("2", 1)])
def test_a_missing_npu_is_unavailable(npu, monkeypatch, visible, index):
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", visible)
    with pytest.raises(tunefleet.Unavailable, match="ASCEND_RT_VISIBLE_DEVICES"):
        open_device(index)


@pytest.mark.parametrize("task_queue", ["1", "2"])
@pytest.mark.parametrize("timer", ["events", "graph"])
def test_a_slow_launch_never_enters_an_npus_time(npu, monkeypatch, timer, task_queue):
    monkeypatch.setenv("TASK_QUEUE_ENABLE", task_queue)
    watch = Stopwatch(open_device(0), lambda: npu.launch("kernel", 8, launch_us=2000), None, timer)
    assert watch.sample(5) == pytest.approx([8] * 5) and watch.timer == timer


def test_l2_is_flushed_before_each_sample(npu):
    Stopwatch(open_device(0), lambda: npu.launch("kernel", 8), None, "events").sample(1)
    assert npu.log[-4:] == ["zero", "event", "kernel", "event"]


def test_a_refused_capture_falls_back_to_events_on_the_default_stream(npu, monkeypatch):
    def refuse(graph):
        raise RuntimeError("ACLGraph capture is not supported when pin_memory_expandable_segments=True.")

    monkeypatch.setattr("stand_ins.torch_npu.Graph.capture_begin", refuse)
    watch = Stopwatch(open_device(0), lambda: npu.launch("kernel", 8), None, "graph")
    assert watch.sample(2) == pytest.approx([8, 8]) and (watch.timer, npu.current_stream) == ("events", "default")


def test_a_fault_on_the_npu_surfaces_as_a_crash(npu):
    device, npu.fault = open_device(0), 507035
    with pytest.raises(RuntimeError) as raised:
        device.synchronize()
    assert blame.status_of(raised.value, compiling=False) == Status.CRASHED


def test_a_rocm_card_is_known_by_its_gfx_name(monkeypatch):
    from tunefleet.workers.devices.cuda import CudaDevice

    card = SimpleNamespace(name="AMD Instinct MI300X", gcnArchName="gfx942:sramecc+:xnack-", major=9, minor=4)
    card.uuid, card.total_memory, card.L2_cache_size = "6633", 192 << 30, 4 << 20
    monkeypatch.setattr(torch.version, "hip", "7.0.0")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: card)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,6")
    device = CudaDevice(1)
    assert (device.name, device.arch, os.environ["HIP_VISIBLE_DEVICES"]) == (card.name, "gfx942", "6")
    assert device.flush_bytes > 256 << 20 and "nvcc" in device.foreign_tools and device.disturbances() == []


# The errors


class MLIRCompilationError(Exception):
    """Triton-Ascend's, which is known by its name."""


def acl(code):
    return RuntimeError(f"NPU function error: AclrtSynchronizeDeviceWithTimeout, error code is {code}")


@pytest.mark.parametrize(
    ("error", "status"),
    [
        *[
            (MLIRCompilationError(f"{buffer} overflow, requires 3145728 bits while 1572864 bits"), "out_of_resources")
            for buffer in ("ub", "cbuf", "cc")
        ],
        (MLIRCompilationError("'hivm.hir.vadd' op failed to verify"), "compile_error"),
        (RuntimeError("coreDim=131072 can't be greater than UINT16_MAX"), "out_of_resources"),
        (RuntimeError("grid should be less than 65536! You can try"), "out_of_resources"),
        (RuntimeError("NPU out of memory. Tried to allocate 2.00 GiB"), "out_of_resources"),
        (acl(207001), "out_of_resources"),
        *[(acl(code), "crashed") for code in (507014, 507015, 507017, 507018, 507034, 507035, 507046)],
        (RuntimeError("The Inner error is reported as above. The process exits for this inner error"), "crashed"),
        (KeyError("Keyword argument enable_ubuf_saving was specified but unrecognised"), "error"),
    ],
    ids=str,
)
def test_a_configs_errors_are_sorted(error, status):
    assert blame.status_of(error, compiling=False) == Status(status) and not blame.machine_fault(error)


@pytest.mark.parametrize(
    ("error", "broken"),
    [
        (MLIRCompilationError("ASCEND_HOME_PATH is not set, source <ascend-toolkit>/set_env.sh first"), False),
        *[(RuntimeError(text), True) for text in ("UCE ERROR", "HBM MULTI BIT ECC ERROR")],
        *[(acl(code), True) for code in (507033, 507899)],
    ],
    ids=str,
)
def test_the_machines_faults_are_never_a_configs(error, broken):
    assert blame.machine_fault(error) and blame.device_broken(error) == broken


@pytest.mark.backend
def test_tilelangs_own_overflow_of_l1_is_out_of_resources():
    import tilelang

    from tunefleet.kernels.tilelang_gemm_ascend import program

    with pytest.raises(Exception, match=r"shared\.l1") as raised:
        tilelang.lower(program(1024, 1024, 2048, "float16", BM=256, BN=256, BK=1024, stages=2), target="ascend")
    assert blame.status_of(raised.value, compiling=True) == Status.OUT_OF_RESOURCES


@pytest.mark.backend
@pytest.mark.skipif(bool(shutil.which("bisheng") or os.environ.get("BISHENG_HOME")), reason="CANN is installed")
def test_a_missing_ascend_compiler_is_the_machines_fault():
    from tunefleet.kernels.tilelang_gemm import _npu_kernel

    with pytest.raises(RuntimeError, match="bisheng") as raised:
        _npu_kernel(64, 64, 64, "float16", BM=64, BN=64, BK=64, stages=1)
    assert blame.machine_fault(raised.value)


# The install


def test_the_npu_requirements_are_the_projects_less_the_vendors_packages():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    wanted = [line for line in dependencies if re.match(r"[\w-]+", line)[0] not in ("torch", "triton", "tilelang")]
    listed = (ROOT / "requirements-npu.txt").read_text().splitlines()
    assert [line for line in listed if not line.startswith("#")] == wanted


# On a card: pytest -m npu


@pytest.mark.npu
@pytest.mark.timeout(1800)
def test_vector_add_is_tuned_on_a_card(cli):
    (winner,) = cli.json("tune triton_vector_add N=1000003")["winners"]
    assert winner["target"]["arch"].startswith("Ascend") and "triton-ascend" in winner["target"]["toolchain"]
    assert winner["verified"] and 0 < winner["time_us"] < 1000
    assert {trial["status"] for trial in cli.json("trials triton_vector_add")} <= {"ok", "out_of_resources"}


@pytest.mark.npu
@pytest.mark.timeout(1800)
def test_the_gemm_is_tuned_on_a_950(cli):
    pytest.importorskip("tilelang")
    ran = cli("tune tilelang_gemm M=1024 N=1024 K=1024 --trials 8 --json", code=None)
    if "950 only" in ran.err:
        pytest.skip("needs an Ascend 950")
    assert ran.code == 0 and ran.json["winners"][0]["verified"], ran.err
    assert {trial["status"] for trial in cli.json("trials tilelang_gemm")} == {"ok"}


@pytest.mark.npu
@pytest.mark.timeout(1800)
def test_a_card_survives_an_overflow_of_its_buffer(cli, write):
    write("""
        import torch, tunefleet
        from tunefleet.kernels.triton_vector_add import exp_add

        @tunefleet.tunable(space=tunefleet.grid(BLOCK=[1 << 20, 1024]))
        def add(x, y, *, config):
            return exp_add(x, y, config=config)

        @tunefleet.workload(add, reference=lambda x, y: x.exp() + y)
        def vectors(N):
            return torch.randn(N), torch.randn(N)
    """)
    cli("tune work.py:vectors N=2097152")
    statuses = {trial["config"]["BLOCK"]: trial["status"] for trial in cli.json("trials work:add")}
    assert statuses == {1 << 20: "out_of_resources", 1024: "ok"}
