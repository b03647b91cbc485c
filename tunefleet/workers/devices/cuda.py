"""NVIDIA GPUs, and AMD's, which torch drives through the same interface."""

from __future__ import annotations

import contextlib
import functools
import os
from typing import Any

import torch

from tunefleet.errors import Unavailable
from tunefleet.runtime.hardware import cuda_arch
from tunefleet.workers.devices import counting
from tunefleet.workers.devices.base import Accelerator

# The bits of NVML's reasons for lowered clocks. The power cap is left out, because any large GEMM reaches it.
_THROTTLE_REASONS = {0x8: "hardware slowdown", 0x20: "heat", 0x40: "heat", 0x80: "power brake"}

_MIN_FLUSH_BYTES = 256 << 20
_ROCM_FLUSH_BYTES = 512 << 20  # twice the Infinity Cache, which sits behind the L2 that torch reports
_CALIBRATION_CYCLES = 400_000

# For one multiprocessor. Each is a few times what any card reaches, even with fp8 or a warm L2.
_PEAK_FLOPS_BEFORE_SM_100 = 40e12
_PEAK_FLOPS_FROM_SM_100 = 160e12
_PEAK_BYTES_PER_S = 200e9


def _reasons_for_lowered_clocks(nvml: Any, handle: Any) -> int:
    """NVML has renamed this function, and the driver or its Python binding may have only one of the two."""
    for name in ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons"):
        with contextlib.suppress(AttributeError, nvml.NVMLError):
            return int(getattr(nvml, name)(handle))
    return 0


class CudaDevice(Accelerator):
    """One GPU. Opening it hides the host's other GPUs from this process."""

    torch_device = "cuda"
    foreign_tools: tuple[str, ...] = ("c++", "python", "torch-npu", "triton-ascend")

    def __init__(self, index: int) -> None:
        self.api = torch.cuda
        self._rocm = getattr(torch.version, "hip", None) is not None
        if not self._rocm and torch.version.cuda is None:
            raise Unavailable(f"torch {torch.__version__} was built without CUDA")
        with counting.without_starting_the_driver():
            self.count = torch.cuda.device_count()
        if self._rocm and "HIP_VISIBLE_DEVICES" in os.environ:
            self._hide_other_devices("HIP_VISIBLE_DEVICES", index)
        else:
            self._hide_other_devices("CUDA_VISIBLE_DEVICES", index)
            if self._rocm:  # Where ROCR_VISIBLE_DEVICES is set, torch heeds only this one beside it.
                os.environ["HIP_VISIBLE_DEVICES"] = os.environ["CUDA_VISIBLE_DEVICES"]
        card = torch.cuda.get_device_properties(0)
        self.name = card.name
        self.id = str(card.uuid)
        self.memory_bytes = card.total_memory
        self.arch = cuda_arch(card)
        if self._rocm:
            self.foreign_tools = (*self.foreign_tools, "nvcc")
            self.flush_bytes = _ROCM_FLUSH_BYTES
        else:
            self.max_shared_bytes = getattr(card, "shared_memory_per_block_optin", None)
            self.flush_bytes = max(_MIN_FLUSH_BYTES, 4 * card.L2_cache_size)
            flops_each = _PEAK_FLOPS_BEFORE_SM_100 if card.major < 10 else _PEAK_FLOPS_FROM_SM_100
            self.peak_flops = card.multi_processor_count * flops_each
            self.peak_bytes_per_s = card.multi_processor_count * _PEAK_BYTES_PER_S
        self.has_tf32 = self._rocm or card.major >= 8

    @functools.cached_property
    def _cycles_per_us(self) -> float:
        return _CALIBRATION_CYCLES / self._time_us(lambda: torch.cuda._sleep(_CALIBRATION_CYCLES))

    def hold(self, duration_us: float) -> None:
        """Queues a kernel that spins for a number of cycles, and touches no memory."""
        torch.cuda._sleep(int(duration_us * self._cycles_per_us))

    def _new_graph(self) -> Any:
        return torch.cuda.CUDAGraph()

    @functools.cached_property
    def _nvml(self) -> tuple[Any, Any] | None:
        """The NVML module, and its handle for this GPU."""
        with contextlib.suppress(Exception):  # no library, no driver, or a MIG slice
            import pynvml

            pynvml.nvmlInit()
            return pynvml, pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{self.id}")
        return None

    @functools.cached_property
    def card(self) -> str:
        with contextlib.suppress(Exception):
            if not self._rocm and self._nvml is not None:
                nvml, _ = self._nvml
                return f"GPU-{self.id}, driver {nvml.nvmlSystemGetDriverVersion()}"
        return f"GPU-{self.id}"

    def disturbances(self) -> list[str]:
        if self._rocm or self._nvml is None:
            return []
        nvml, handle = self._nvml
        reasons = _reasons_for_lowered_clocks(nvml, handle)
        found = sorted({f"throttled by {why}" for bit, why in _THROTTLE_REASONS.items() if reasons & bit})
        with contextlib.suppress(nvml.NVMLError):
            # Processes are counted rather than identified, because NVML's process ids are not those of a container.
            if len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)) > self.own_processes:
                found.append("another process was on the device")
        return found
