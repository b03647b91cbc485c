"""Ascend NPUs, through torch_npu."""

from __future__ import annotations

import os
from typing import Any

import torch_npu

from tunefleet.errors import Unavailable
from tunefleet.workers.devices.base import Accelerator


class NpuDevice(Accelerator):
    torch_device = "npu"
    foreign_tools = ("c++", "python", "nvcc", "triton-rocm", "pytorch-triton-rocm")

    def __init__(self, index: int) -> None:
        # With its task queue on, torch_npu launches from a second thread. An event that the device has not reached
        # then doesn't show that the work behind it was queued in time, and at level 2 graphs are refused.
        os.environ["TASK_QUEUE_ENABLE"] = "0"
        self.api = torch_npu.npu
        # Counting may have fixed the list of visible devices, so the device is chosen by its index in that list.
        self.count = self.api.device_count()
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        if index >= self.count:
            hint = "" if listed is None else f": ASCEND_RT_VISIBLE_DEVICES={listed} must list them in ascending order"
            raise Unavailable(f"torch sees {self.count} npu devices here{hint}")
        self.api.set_device(index)
        card = self.api.get_device_properties(index)
        self.name = self.arch = self.api.get_device_name(index)
        self.id = f"npu{listed.split(',')[index] if listed else index}"
        self.memory_bytes = card.total_memory
        self.flush_bytes = max(256 << 20, 2 * getattr(card, "L2_cache_size", 0))

    def _new_graph(self) -> Any:
        return self.api.NPUGraph()
