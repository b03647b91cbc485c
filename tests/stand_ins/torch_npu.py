"""Stands in for torch_npu, with the behaviour of its source of August 2026 and a simulated clock in µs.

It keeps what a caller can get wrong: which devices count as visible, a task queue that is chosen once, events
that answer ``query`` from that queue, and the conditions on capturing a graph.
"""

import contextlib
import functools
import os
from types import SimpleNamespace

LAUNCH_US = 10  # to hand one operation to the device
BYTES_PER_US = 1 << 20


class Npu:
    def __init__(self, cards=4, soc="Ascend910B3", l2_bytes=192 << 20):
        self._cards, self._soc, self._l2_bytes = cards, soc, l2_bytes
        self.host = self._launched = self._busy_until = 0.0
        self.current, self.current_stream, self.log = 0, "default", []
        self._capturing = self.fault = None
        self.Event, self.NPUGraph = functools.partial(Event, self), functools.partial(Graph, self)

    @functools.cached_property
    def task_queue(self):
        return int(os.environ.get("TASK_QUEUE_ENABLE", "1"))

    def device_count(self):
        listed = os.environ.get("ASCEND_RT_VISIBLE_DEVICES")
        ids = list(range(self._cards)) if listed is None else [int(part) for part in listed.split(",") if part]
        return sum(id < self._cards for id in ids) if ids == sorted(set(ids)) else 0

    def _check(self, index):
        assert 0 <= index < self.device_count(), "Invalid device id"

    def set_device(self, index):
        if index >= self.device_count():
            raise RuntimeError("NPU function error: c10_npu::SetDevice, error code is 107001")
        self.current, _ = index, self.task_queue

    def get_device_name(self, index):
        self._check(index)
        return self._soc

    def get_device_properties(self, index):
        self._check(index)
        return SimpleNamespace(name=self._soc, total_memory=64 << 30, L2_cache_size=self._l2_bytes)

    def memory_allocated(self):
        return 0

    def launch(self, name, duration_us, launch_us=LAUNCH_US):
        """With the task queue on, the caller goes on at once and a second thread pays for the launch."""
        if self._capturing is not None:
            return self._capturing.append(duration_us)
        self.log.append(name)
        self._launched = max(self._launched, self.host) + launch_us
        self.host = self.host + 1 if self.task_queue else self._launched
        self._busy_until = max(self._busy_until, self._launched) + duration_us
        return self._busy_until

    def synchronize(self):
        if self._capturing is not None:
            raise RuntimeError("NPU function error: AclrtSynchronizeDeviceWithTimeout, error code is 107027")
        if self.fault:
            raise RuntimeError(f"NPU function error: AclrtSynchronizeDeviceWithTimeout, error code is {self.fault}")
        self.host = max(self.host, self._busy_until)

    def Stream(self):
        return object()

    @contextlib.contextmanager
    def stream(self, stream):
        before, self.current_stream = self.current_stream, stream
        try:
            yield
        finally:
            self.current_stream = before

    def empty(self, count, dtype, device):
        """What torch.empty gives once torch_npu is loaded."""
        assert device == "npu"
        return SimpleNamespace(zero_=lambda: self.launch("zero", count * dtype.itemsize / BYTES_PER_US))


class Event:
    def __init__(self, npu, enable_timing=False):
        self._npu, self._timing, self._at = npu, enable_timing, None

    def record(self):
        self._at = self._npu.launch("event", 0)

    def query(self):
        return self._at is None or self._at <= self._npu.host

    def elapsed_time(self, end):
        if None in (self._at, end._at) or not (self._timing and end._timing):
            raise RuntimeError("Both events must be recorded before calculating elapsed time.")
        self._npu.host = max(self._npu.host, self._at, end._at)
        return (end._at - self._at) / 1e3


class Graph:
    def __init__(self, npu):
        self._npu, self._durations = npu, []

    def capture_begin(self):
        if self._npu.task_queue == 2:
            raise RuntimeError("Do not support TASK_QUEUE_ENABLE = 2 during NPU graph capture")
        if self._npu.current_stream == "default":
            raise RuntimeError("NPU graphs must be captured on a non-default stream.")
        self._npu._capturing = self._durations

    def capture_end(self):
        self._npu._capturing = None

    def replay(self):
        self._npu.launch("graph", sum(self._durations))
