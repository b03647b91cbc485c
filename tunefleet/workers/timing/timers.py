"""The timing methods. Times taken by different methods are never compared."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from tunefleet.model import Timing
from tunefleet.workers.devices.base import Accelerator, Device

# From the most demanding of the function to the least. Functions that are timed together use the last that any needs.
METHODS = (
    "graph",  # many calls replayed as one graph, with a warm cache
    "graph-once",  # one call in each replay, because its arguments must be restored in between
    "events",  # device events around one call with a cold cache, queued while the stream is held
    "synced",  # the same with no hold, for a function that waits for the device: this includes the host's time
    "wall",  # the host's clock
)
_GRAPH_US = 500.0
_WALL_US = 50.0


def summarize(samples: Sequence[float], timer: str) -> Timing:
    low, median, high = statistics.quantiles(samples, n=4, method="inclusive") if len(samples) > 1 else [samples[0]] * 3
    return Timing(max(median, 1e-3), (high - low) / 2, len(samples), timer)


class Stopwatch:
    """Times one function. ``reset`` restores what it changes, outside the timed span."""

    def __init__(self, device: Device, run: Callable[[], Any], reset: Callable[[], Any] | None, timer: str) -> None:
        self._device: Any = device
        self._run, self._reset = run, reset or (lambda: None)
        self._calls, self._replay = 1, None
        self._mutates = reset is not None
        self.timer = timer if isinstance(device, Accelerator) else "wall"
        if self.timer == "graph" and self._mutates:
            self.timer = "graph-once"
        self._host_us = self._untimed()
        if self.timer.startswith("graph"):
            first = self._held(self._run, 1, cold=True)
            if first is None:
                self.timer = "synced"
            else:
                self._capture(first[0])
        if self.timer == "wall" and not self._mutates:
            self._calls = max(1, min(1000, int(_WALL_US / max(self._untimed(), 0.1))))

    def _untimed(self) -> float:
        self._reset()
        started = time.perf_counter()
        self._run()
        host_us = (time.perf_counter() - started) * 1e6
        self._device.synchronize()
        return host_us

    def _capture(self, time_us: float) -> None:
        self._calls = max(1, min(50, int(_GRAPH_US / max(time_us, 1.0)))) if self.timer == "graph" else 1

        def calls() -> None:
            for _ in range(self._calls):
                self._run()

        self._reset()
        with contextlib.suppress(RuntimeError):
            self._replay = self._device.capture(calls)
        self._device.synchronize()
        if self._replay is None:
            self.timer, self._calls = "events", 1
        else:
            self._host_us = 30.0

    def _held(self, run: Callable[[], Any], count: int, cold: bool) -> list[float] | None:
        """Samples that no host time has entered. None if the function outwaits every hold, as ``.item()`` does."""
        device = self._device
        samples: list[float] = []
        hold_us, misses = 1.5 * self._host_us + 60, 0
        while len(samples) < count:
            pairs = []
            for _ in range(count - len(samples)):
                start, end = device.api.Event(enable_timing=True), device.api.Event(enable_timing=True)
                self._reset()
                device.hold(hold_us)
                if cold:
                    device.flush()
                start.record()
                run()
                end.record()
                # If the device has not yet reached the start, all the work was queued before it did.
                if not start.query():
                    pairs.append((start, end))
            device.synchronize()
            samples += [start.elapsed_time(end) * 1e3 for start, end in pairs]
            misses = 0 if pairs else misses + 1
            if misses == 4:
                return None
            hold_us = min(3 * hold_us + 500, 2 * self._host_us + 100_000)
        return samples

    def _synced(self) -> float:
        device = self._device
        start, end = device.api.Event(enable_timing=True), device.api.Event(enable_timing=True)
        self._reset()
        device.flush()
        device.synchronize()
        start.record()
        self._run()
        end.record()
        device.synchronize()
        return float(start.elapsed_time(end) * 1e3)

    def _wall(self) -> float:
        self._reset()
        self._device.synchronize()
        run, calls = self._run, range(self._calls)
        started = time.perf_counter()
        for _ in calls:
            run()
        self._device.synchronize()
        return (time.perf_counter() - started) * 1e6 / self._calls

    def sample(self, count: int) -> list[float]:
        """Times in µs. If ``timer`` is not what it was before the call, earlier samples no longer count."""
        if self.timer not in ("synced", "wall"):
            samples = self._held(self._replay or self._run, count, cold=self._replay is None)
            if samples is not None:
                return [sample / self._calls for sample in samples]
            self.timer = "synced"
        return [self._wall() if self.timer == "wall" else self._synced() for _ in range(count)]
