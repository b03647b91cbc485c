"""The host's own cores, for TileLang's C target and plain Python."""

from tunefleet.runtime.hardware import cpu_model
from tunefleet.workers.devices.base import Device
from tunefleet.workers.host_info import memory_limit_bytes


class CpuDevice(Device):
    """All the cores together, as one device."""

    arch = "cpu"
    id = "cpu"
    foreign_tools = ("nvcc", "torch-npu", "triton", "triton-ascend", "triton-rocm", "pytorch-triton-rocm")

    def __init__(self, index: int) -> None:
        self.name = cpu_model()
        self.memory_bytes = memory_limit_bytes()

    def synchronize(self) -> None:
        """A call's work is done when it returns."""
