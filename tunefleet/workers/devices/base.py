"""What every device offers, and what the devices that torch drives through streams have in common."""

from __future__ import annotations

import abc
import functools
import math
import os
import socket
from collections.abc import Callable
from typing import Any

from tunefleet.errors import Unavailable

_CONTROL_MATRIX_SIDE = 2048
_CONTROL_COPY_WORDS = 16 << 20  # int32 elements: half are the source, and half the destination
_CHECKED_ROW_STEP = 64  # The host is slow, so it checks one row in this many of the test's matrix product.
_CALIBRATION_RUNS = 3


class Device(abc.ABC):
    """One device, as the process that runs kernels on it sees it.

    A subclass takes the device's index, and sets these attributes when it opens it. Only the last changes afterwards.
    """

    name: str  # the model, such as "NVIDIA H100 80GB HBM3"
    arch: str  # such as "sm_90"
    id: str  # the physical device, however it is numbered in this process
    torch_device = "cpu"  # where a workload's tensors are made
    count = 1  # how many of its kind the host has
    max_shared_bytes: int | None = None  # the shared memory that one block may use
    memory_bytes: int
    has_tf32 = False  # Its float32 products may be computed at a lower precision.
    # Generous upper bounds. A time that implies more than these can't be true.
    peak_flops: float | None = None
    peak_bytes_per_s: float | None = None
    # Left out of its target's toolchain, as nvcc is for a CPU, so that upgrading them does not outdate its results.
    foreign_tools: tuple[str, ...] = ()

    own_processes = 1  # This one, and its worker's other children, which are idle. The worker keeps it up to date.

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all queued work. Raises if the device has faulted."""

    def disturbances(self) -> list[str]:
        """What may be distorting times at this moment, such as throttling."""
        return []

    def allocated_bytes(self) -> int:
        """The device memory that this process holds, which shows a leak."""
        return 0

    def release_memory(self, keep_bytes: float) -> None:  # noqa: B027
        """Gives unused memory back to the device, if this process has reserved more than this."""

    @property
    def card(self) -> str:
        """Names this physical device. A subclass may add what else affects its speed, such as the driver's version."""
        return f"{socket.gethostname()} {self.id}"

    def controls(self) -> list[Callable[[], Any]]:
        """Fixed work to time beside kernels, as an experiment's control. If it slows too, the device is the cause."""
        return [lambda: sum(range(20_000))]

    def is_sound(self) -> bool:
        """Whether it gets a computation right that involves none of the user's code."""
        return True


class Accelerator(Device):
    """A device that torch drives through streams and events. It keeps a few tensors, each made on first use."""

    api: Any  # torch.cuda or torch.npu
    flush_bytes: int  # Writing this much evicts everything from the last-level cache.

    def _hide_other_devices(self, variable: str, index: int) -> None:
        """Sets a variable such as CUDA_VISIBLE_DEVICES to expose only device ``index``, renumbered as 0.

        This must come before the process first uses a device.
        """
        listed = os.environ.get(variable)
        visible = [str(i) for i in range(self.count)] if listed is None else listed.split(",")
        if index >= min(self.count, len(visible)):
            raise Unavailable(f"torch sees {self.count} {self.torch_device} devices here")
        os.environ[variable] = visible[index].strip()

    def synchronize(self) -> None:
        self.api.synchronize()

    def allocated_bytes(self) -> int:
        return int(self.api.memory_allocated())

    def release_memory(self, keep_bytes: float) -> None:
        if self.api.memory_reserved() > keep_bytes:
            self.api.empty_cache()

    @functools.cached_property
    def _flush_buffer(self) -> Any:
        import torch

        return torch.empty(self.flush_bytes // 4, dtype=torch.int32, device=self.torch_device)

    def flush(self) -> None:
        """Evicts everything from the last-level cache."""
        self._flush_buffer.zero_()

    @functools.cached_property
    def _control_matrix(self) -> Any:
        import torch

        # Only -1, 0 and 1, so that its products are exact even in float16.
        values = torch.arange(_CONTROL_MATRIX_SIDE**2, device=self.torch_device) % 3 - 1
        return values.view(_CONTROL_MATRIX_SIDE, -1).half()

    def controls(self) -> list[Callable[[], Any]]:
        """A matrix product, which the clock rate limits, and a copy, which the memory's bandwidth limits."""
        matrix = self._control_matrix
        source, destination = self._flush_buffer[:_CONTROL_COPY_WORDS].chunk(2)
        return [lambda: matrix @ matrix, lambda: destination.copy_(source)]

    def is_sound(self) -> bool:
        matrix = self._control_matrix
        on_host = matrix.cpu().float()
        got = (matrix @ matrix)[::_CHECKED_ROW_STEP].cpu().float()
        return bool(got.equal(on_host[::_CHECKED_ROW_STEP] @ on_host))

    def _time_us(self, work: Callable[[], Any]) -> float:
        """A rough time, at least 1 µs, by which to calibrate ``hold``."""
        times = []
        for _ in range(_CALIBRATION_RUNS):
            start = self.api.Event(enable_timing=True)
            end = self.api.Event(enable_timing=True)
            start.record()
            work()
            end.record()
            self.synchronize()
            times.append(start.elapsed_time(end) * 1e3)
        return max(float(min(times)), 1.0)

    @functools.cached_property
    def _flush_us(self) -> float:
        return self._time_us(self.flush)

    def hold(self, duration_us: float) -> None:
        """Keeps the stream busy for about this long, so that the host can queue work behind it."""
        for _ in range(math.ceil(duration_us / self._flush_us)):
            self.flush()

    @abc.abstractmethod
    def _new_graph(self) -> Any:
        """An empty graph of torch's for this kind of device."""

    def capture(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """Records work as a graph, and returns what replays it."""
        graph = self._new_graph()
        self.synchronize()
        # torch's graph context manager is avoided: when a capture fails, it leaves its own stream current.
        with self.api.stream(self.api.Stream()):
            work()  # Libraries set up for a new stream on first use, which can't be captured.
            self.synchronize()
            graph.capture_begin()
            try:
                work()
            finally:
                graph.capture_end()
        replay: Callable[[], Any] = graph.replay
        return replay
