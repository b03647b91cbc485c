"""NVIDIA GPUs, and AMD's, which torch drives through the same interface."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import torch

from tunefleet.errors import Unavailable
from tunefleet.runtime.hardware import cuda_arch
from tunefleet.workers.devices.base import Accelerator

# NVML's reasons for lowered clocks. The power cap is left out: any large GEMM meets it.
_THROTTLES = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}


class CudaDevice(Accelerator):
    torch_device = "cuda"
    foreign_tools: tuple[str, ...] = ("c++", "python", "torch-npu", "triton-ascend")

    def __init__(self, index: int) -> None:
        self.api = torch.cuda
        self._rocm = getattr(torch.version, "hip", None) is not None
        if not self._rocm and torch.version.cuda is None:
            raise Unavailable(f"torch {torch.__version__} was built without CUDA")
        self.count = torch.cuda.device_count()
        by_hip = self._rocm and "HIP_VISIBLE_DEVICES" in os.environ
        self._show_only("HIP_VISIBLE_DEVICES" if by_hip else "CUDA_VISIBLE_DEVICES", index)
        card = torch.cuda.get_device_properties(0)
        self.name, self.id, self.memory_bytes = card.name, str(card.uuid), card.total_memory
        self.arch = cuda_arch(card)
        if self._rocm:
            self.foreign_tools = (*self.foreign_tools, "nvcc")
            # The 256 MB Infinity Cache sits behind the L2 that torch reports.
            self.flush_bytes = 512 << 20
        else:
            self.max_shared_bytes = getattr(card, "shared_memory_per_block_optin", None)
            self.flush_bytes = max(256 << 20, 4 * card.L2_cache_size)
            # Each is a few times what any card does, for fp8 and for a warm L2.
            self.peak_flops = card.multi_processor_count * (40e12 if card.major < 10 else 160e12)
            self.peak_bytes_per_s = card.multi_processor_count * 200e9
        self.has_tf32 = self._rocm or card.major >= 8

    @functools.cached_property
    def _cycles_per_us(self) -> float:
        return 400_000 / self._time_us(lambda: torch.cuda._sleep(400_000))

    def hold(self, duration_us: float) -> None:
        torch.cuda._sleep(int(duration_us * self._cycles_per_us))

    def _new_graph(self) -> Any:
        return torch.cuda.CUDAGraph()

    @functools.cached_property
    def _nvml(self) -> tuple[Any, Any] | None:
        with contextlib.suppress(Exception):  # no library, no driver, or a MIG slice
            import pynvml

            pynvml.nvmlInit()
            return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self.id}")
        return None

    @functools.cached_property
    def card(self) -> str:
        with contextlib.suppress(Exception):
            if not self._rocm and self._nvml is not None:
                return f"GPU-{self.id}, driver {self._nvml[0].nvmlSystemGetDriverVersion()}"
        return f"GPU-{self.id}"

    def disturbances(self) -> list[str]:
        if self._rocm or self._nvml is None:
            return []
        nvml, card = self._nvml
        found = []
        with contextlib.suppress(nvml.NVMLError):
            reasons = nvml.nvmlDeviceGetCurrentClocksThrottleReasons(card)
            found += sorted({f"throttled by {why}" for bit, why in _THROTTLES.items() if reasons & bit})
        with contextlib.suppress(nvml.NVMLError):
            # Counted, because a container's process ids are not the ones that NVML gives.
            if len(nvml.nvmlDeviceGetComputeRunningProcesses(card)) > 1:
                found.append("another process was on the device")
        return found
