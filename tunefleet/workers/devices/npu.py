"""Ascend NPUs, through torch_npu."""

from __future__ import annotations

import os
from typing import Any

import torch_npu

from tunefleet.errors import Unavailable
from tunefleet.workers.devices.base import Accelerator

_MIN_FLUSH_BYTES = 256 << 20


class NpuDevice(Accelerator):
    """One NPU. Opening it makes it the current device of this process."""

    torch_device = "npu"
    foreign_tools = ("c++", "python", "nvcc", "triton-rocm", "pytorch-triton-rocm")

    def __init__(self, index: int) -> None:
        # With its task queue on, torch_npu launches work from a second thread. A call may then return before its work
        # is on the stream, which defeats the timers' check that it was queued in time. Level 2 also refuses graphs.
        os.environ["TASK_QUEUE_ENABLE"] = "0"
        self.api = torch_npu.npu
        # Once the devices have been counted, a change to ASCEND_RT_VISIBLE_DEVICES may have no effect.
        # So the others are not hidden, as GPUs are, and this one is selected by its index.
        self.count = self.api.device_count()
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if index >= self.count:
            hint = "" if listed is None else f": ASCEND_RT_VISIBLE_DEVICES={listed} must list them in ascending order"
            raise Unavailable(f"torch sees {self.count} npu devices here{hint}")
        self.api.set_device(index)
        card = self.api.get_device_properties(index)
        self.name = self.arch = self.api.get_device_name(index)
        physical_number = listed.split(",")[index] if listed else index
        self.id = f"npu{physical_number}"
        self.memory_bytes = card.total_memory
        self.flush_bytes = max(_MIN_FLUSH_BYTES, 2 * getattr(card, "L2_cache_size", 0))

    def _new_graph(self) -> Any:
        return self.api.NPUGraph()
