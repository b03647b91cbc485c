"""Ascend NPUs, through torch_npu."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import torch_npu

from tunefleet.workers.devices.base import Accelerator


class NpuDevice(Accelerator):
    torch_device = "npu"
    foreign_tools = ("c++", "python", "nvcc", "triton-rocm", "pytorch-triton-rocm")

    def __init__(self, index: int) -> None:
        self.api = torch_npu.npu
        # Counting has already read the list of visible devices, so the device is chosen by its index in that list.
        self.count = self.api.device_count()
        self.api.set_device(index)
        card = self.api.get_device_properties(index)
        self.name = self.arch = self.api.get_device_name(index)
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        self.id = f"npu{listed.split(',')[index] if listed else index}"
        self.memory_bytes = card.total_memory
        self.flush_bytes = max(256 << 20, 2 * getattr(card, "L2_cache_size", 0))

    def capture(self, work: Callable[[], Any]) -> Callable[[], Any]:
        graph = self.api.NPUGraph()
        with self.api.graph(graph):
            work()
        replay: Callable[[], Any] = graph.replay
        return replay
