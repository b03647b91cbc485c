"""Hardware and tools that are not here, through stand-ins: MIG, ROCm, newer GPUs, NVML and pip's nvcc."""

import json
import os
import subprocess
import sys
from types import ModuleType, SimpleNamespace

import pytest

import tunefleet
from tunefleet.backends import interception
from tunefleet.backends.tilelang import carver, tools
from tunefleet.model import Fields, Target, arch_of

# A torch that can count GPUs only by starting the driver, which then keeps the GPUs that were visible at that moment.
TORCH = """
    import os
    from types import SimpleNamespace as Namespace
    version = Namespace(hip=os.environ.get("HIP"), cuda="13.0")
    driver = {}
    def start():
        if not driver:
            listed = os.environ.get("HIP_VISIBLE_DEVICES") or os.environ.get("CUDA_VISIBLE_DEVICES") or "0,1"
            driver.update(pid=os.getpid(), cards=listed.split(",")[: 1 if "MIG" in listed else None])
        assert driver["pid"] == os.getpid(), "the driver was started before a fork"
        return driver["cards"]
    def properties(index):
        sizes = dict(total_memory=1, L2_cache_size=1, multi_processor_count=1, major=9, minor=0)
        return Namespace(name="card", uuid=start()[index], gcnArchName="gfx942", **sizes)
    _C = Namespace(_cuda_getDeviceCount=lambda: len(start()))
    cuda = Namespace(device_count=lambda: _C._cuda_getDeviceCount(), get_device_properties=properties)
"""
SERVER = """if 1:
    import json, os
    from tunefleet.workers.devices import open_device
    from tunefleet.workers.tasks import fork_loop
    fork_loop._preload(["counts_on_import", "torch"])
    import counts_on_import
    for index in range(2):
        if os.fork() == 0:
            device = open_device(index)
            print(json.dumps([counts_on_import.GPUS, device.count, device.id]), flush=True)
            os._exit(0)
        os.wait()
"""


@pytest.mark.parametrize(
    ("variables", "cards"),
    [
        (dict(CUDA_VISIBLE_DEVICES="MIG-a,MIG-b"), ["MIG-a", "MIG-b"]),
        (dict(HIP="7.0"), ["0", "1"]),
        (dict(HIP="7.0", HIP_VISIBLE_DEVICES="4,6"), ["4", "6"]),
    ],
)
def test_each_child_gets_its_own_gpu_where_counting_would_start_the_driver(write, tmp_path, variables, cards):
    write(TORCH, "torch.py")
    write("import torch; GPUS = torch.cuda.device_count()", "counts_on_import.py")
    environment = {name: value for name, value in os.environ.items() if not name.endswith("VISIBLE_DEVICES")}
    environment.update(variables, PYTHONPATH=f"{tmp_path}{os.pathsep}{os.environ['PYTHONPATH']}")
    done = subprocess.run([sys.executable, "-c", SERVER], capture_output=True, text=True, env=environment)
    assert list(map(json.loads, done.stdout.splitlines())) == [[2, 2, card] for card in cards], done.stderr


@pytest.mark.parametrize("driver_has", ["Event", "Throttle"])
def test_throttling_is_read_under_either_of_nvmls_names(driver_has):
    from tunefleet.workers.devices.cuda import CudaDevice

    def not_in_this_driver(handle):
        raise LookupError

    nvml = SimpleNamespace(NVMLError=LookupError, nvmlDeviceGetCurrentClocksEventReasons=not_in_this_driver)
    nvml.nvmlDeviceGetComputeRunningProcesses = lambda handle: []
    setattr(nvml, f"nvmlDeviceGetCurrentClocks{driver_has}Reasons", lambda handle: 0x20)
    device = CudaDevice.__new__(CudaDevice)
    device._rocm, device._nvml = False, (nvml, None)
    assert device.disturbances() == ["throttled by heat"]


def test_pips_nvcc_comes_after_the_one_on_the_path(write, tmp_path, monkeypatch):
    for folder, version in (("site/nvidia/cu13/bin", "13.1.80"), ("toolkit/bin", "12.9.41")):
        write(f"#!/bin/sh\necho V{version}", f"{folder}/nvcc").chmod(0o755)
    write("Name: nvidia-cuda-nvcc\nVersion: 13.1.80", "site/nvidia_cuda_nvcc-13.1.80.dist-info/METADATA")
    write("nvidia/cu13/bin/nvcc,,", "site/nvidia_cuda_nvcc-13.1.80.dist-info/RECORD")
    monkeypatch.syspath_prepend(tmp_path / "site")
    for name in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert tools.versions()["nvcc"] == "13.1.80"
    monkeypatch.setenv("PATH", str(tmp_path / "toolkit/bin"))
    assert tools.versions()["nvcc"] == "12.9.41"


@pytest.mark.parametrize(
    ("name", "arch", "shared_kb"),
    [
        ("b300", "sm_103", 227),
        ("NVIDIA GB10", "sm_121", 99),
        ("rtx-pro-6000", "sm_120", 99),
        ("NVIDIA RTX 6000 Ada Generation", "sm_89", 99),
        ("AMD Instinct MI355X", "gfx950", 160),
    ],
)
def test_a_model_implies_its_architecture(name, arch, shared_kb):
    assert (arch_of(name), Target(name, arch, Fields()).shared_bytes) == (arch, shared_kb * 1024)


def test_carver_says_that_it_has_nothing_for_a_newer_gpu(monkeypatch):
    stand_in = ModuleType("carver")
    stand_in.get_arch, stand_in.MatmulTemplate = lambda kind: SimpleNamespace(sm_version=103), None
    for name in ("tilelang.carver.arch", "tilelang.carver.template"):
        monkeypatch.setitem(sys.modules, name, stand_in)
    monkeypatch.setattr(carver, "_hints", carver._hints.__wrapped__)  # without its cache
    monkeypatch.setattr(interception, "observer", None)
    with pytest.warns(UserWarning, match="no configs for sm_103"):
        assert tunefleet.carver_space(64, 64, 64) == []
    notes = []
    monkeypatch.setattr(interception, "observer", SimpleNamespace(note=notes.append))
    assert tunefleet.carver_space(64, 64, 64) == [] and "no configs for sm_103" in notes[0]
