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

_CONTROL_SIDE, _CONTROL_WORDS = 2048, 16 << 20


class Device(abc.ABC):
    name: str
    arch: str
    id: str  # the physical device, however it is numbered in this process
    torch_device = "cpu"
    count = 1  # how many of its kind the host has
    max_shared_bytes: int | None = None
    memory_bytes: int
    has_tf32 = False
    peak_flops: float | None = None  # generous bounds, past which a time can't be true
    peak_bytes_per_s: float | None = None
    foreign_tools: tuple[str, ...] = ()  # the parts of the host's toolchain that play no part here

    @abc.abstractmethod
    def synchronize(self) -> None:
        """Waits for all queued work. Raises if the device has faulted."""

    def disturbances(self) -> list[str]:
        """What may be bending times at this moment."""
        return []

    def allocated_bytes(self) -> int:
        return 0

    @property
    def card(self) -> str:
        """Tells this device, as it is set up now, from others of its model."""
        return f"{socket.gethostname()} {self.id}"

    def controls(self) -> list[Callable[[], Any]]:
        """Fixed work to time beside kernels, so that a slow device can be told from a slow kernel."""
        return [lambda: sum(range(20_000))]

    def is_sound(self) -> bool:
        """Whether it gets a computation right that involves none of the user's code."""
        return True


class Accelerator(Device):
    api: Any  # torch.cuda or torch.npu
    flush_bytes: int

    def _show_only(self, variable: str, index: int) -> None:
        """Makes this process's device 0 the ``index``th of those it could see. Must come before the first use."""
        listed = os.environ.get(variable)
        visible = [str(i) for i in range(self.count)] if listed is None else listed.split(",")
        if index >= min(self.count, len(visible)):
            raise Unavailable(f"torch sees {self.count} {self.torch_device} devices here")
        os.environ[variable] = visible[index].strip()

    def synchronize(self) -> None:
        self.api.synchronize()

    def allocated_bytes(self) -> int:
        return int(self.api.memory_allocated())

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

        # Small whole numbers, whose products add up exactly.
        return (torch.arange(_CONTROL_SIDE**2, device=self.torch_device) % 3 - 1).view(_CONTROL_SIDE, -1).half()

    def controls(self) -> list[Callable[[], Any]]:
        """One is bound by the clock, and one by the memory."""
        matrix, (source, destination) = self._control_matrix, self._flush_buffer[:_CONTROL_WORDS].chunk(2)
        return [lambda: matrix @ matrix, lambda: destination.copy_(source)]

    def is_sound(self) -> bool:
        matrix = self._control_matrix
        on_host = matrix.cpu().float()
        return bool((matrix @ matrix)[::64].cpu().float().equal(on_host[::64] @ on_host))

    def _time_us(self, work: Callable[[], Any]) -> float:
        times = []
        for _ in range(3):
            start, end = self.api.Event(enable_timing=True), self.api.Event(enable_timing=True)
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
    def _new_graph(self) -> Any: ...

    def capture(self, work: Callable[[], Any]) -> Callable[[], Any]:
        """Records work as a graph, and returns what replays it."""
        graph = self._new_graph()
        self.synchronize()
        # Not torch's graph context, which stays on its own stream when a capture fails.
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
