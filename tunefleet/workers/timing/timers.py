"""The methods that time one function. Times taken by different methods are never compared.

**The hold.** Two device events around a call measure more than its kernels. On an idle stream the first event fires at
once, and the device then waits while the host runs Python and launches the kernel. That wait can be longer than the
kernel. So the stream is first given filler work, the hold, and the host queues both events and the call behind it. If
the first event has still not fired when all is queued, the device will run them back to back, and the sample has no
host time in it. If it has fired, the sample is discarded and taken again with a longer hold.

**The methods.** The user asks for ``events`` or ``graph``. Where that can't be done, it falls back down this list:

- ``graph``: many calls are captured in one graph, which is replayed behind a hold. The cache stays warm.
- ``graph-once``: the same with one call in the graph, for a function whose arguments must be restored between calls.
- ``events``: one call behind a hold, after the cache is flushed. Also used when a graph can't be captured.
- ``synced``: the same with no hold, for a function that waits for the device, as ``.item()`` does. No hold can outlast
  such a call, so this time includes the host's.
- ``wall``: the host's clock, for a device that has no events, such as the CPU. The time for which other programs
  had the core is left out.
"""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

from tunefleet.model import Timing
from tunefleet.workers.devices.base import Accelerator, Device
from tunefleet.workers.timing.core_use import core_use, own_time_s

# Each works for more functions than the one before it. Functions that are compared all fall back as far as any must.
METHODS = ("graph", "graph-once", "events", "synced", "wall")

_MIN_TIME_US = 1e-3  # Times are divided by each other, so none may be zero.

# A short function is called several times in one sample, so that the sample lasts about this long.
_GRAPH_SAMPLE_US = 500.0
_MAX_GRAPH_CALLS = 50
_WALL_SAMPLE_US = 50.0
_MAX_WALL_CALLS = 1000

_GRAPH_LAUNCH_US = 30.0  # about how long the host takes to queue a replay
_COLD_CALL_RATIO = 3  # A first call that took this many times a later one was loading something, and is no guide.
_MAX_HOLD_ATTEMPTS = 4  # After this many in a row give no sample, the function is taken to wait for the device.


def summarize(samples: Sequence[float], timer: str) -> Timing:
    """The median of some samples, with half their interquartile range as the spread."""
    if len(samples) > 1:
        lower_quartile, median, upper_quartile = statistics.quantiles(samples, n=4, method="inclusive")
    else:
        lower_quartile = median = upper_quartile = samples[0]
    spread_us = (upper_quartile - lower_quartile) / 2
    return Timing(max(median, _MIN_TIME_US), spread_us, len(samples), timer)


def _first_hold_us(host_us: float) -> float:
    """Long enough, with a margin, for the host to queue a call that takes it ``host_us``, and the events around it."""
    return 1.5 * host_us + 60


def _longer_hold_us(hold_us: float, host_us: float) -> float:
    """The hold to try after one that was too short. It grows quickly, and is capped at twice host_us plus 0.1 s."""
    return min(3 * hold_us + 500, 2 * host_us + 100_000)


class Stopwatch:
    """Times one function. ``reset`` restores what the function changes, outside the timed span.

    ``timer`` is the method in use. The stopwatch changes it, when it is made or in ``sample``, if the function turns
    out to need a fallback.
    """

    def __init__(self, device: Device, run: Callable[[], Any], reset: Callable[[], Any] | None, timer: str) -> None:
        self._device: Any = device
        self._run = run
        self._reset = reset or (lambda: None)
        self._calls_per_sample = 1
        self._replay: Callable[[], Any] | None = None  # launches the captured graph
        changes_arguments = reset is not None
        self.timer = timer if isinstance(device, Accelerator) else "wall"
        if self.timer == "graph" and changes_arguments:
            self.timer = "graph-once"
        self._host_us = self._measure_host_us()  # This call is the warm-up too.
        if self.timer.startswith("graph"):
            # One sample shows whether the function waits for the device, and how many calls a graph should have.
            first = self._held_samples(self._run, count=1, flush_cache=True)
            if first is None:
                self.timer = "synced"
            else:
                self._capture_graph(call_us=first[0])
        if self.timer == "wall" and not changes_arguments:
            calls = int(_WALL_SAMPLE_US / max(self._measure_host_us(), 0.1))
            self._calls_per_sample = max(1, min(_MAX_WALL_CALLS, calls))

    def sample(self, count: int) -> list[float]:
        """``count`` times of one call, in µs. If this changes ``timer``, the caller must discard earlier samples."""
        if self.timer == "wall":
            return [self._wall_sample() for _ in range(count)]
        if self.timer != "synced":
            samples = self._held_samples(self._replay or self._run, count, flush_cache=self._replay is None)
            if samples is not None:
                return [sample / self._calls_per_sample for sample in samples]
            self.timer = "synced"
        return [self._synced_sample() for _ in range(count)]

    def _measure_host_us(self) -> float:
        """How long one call takes to return. On an accelerator, that is the time to queue its work."""
        self._reset()
        started = time.perf_counter()
        self._run()
        host_us = (time.perf_counter() - started) * 1e6
        self._device.synchronize()
        return host_us

    def _capture_graph(self, call_us: float) -> None:
        """Falls back to ``events`` if the function can't be captured."""
        calls = 1
        if self.timer == "graph":
            calls = max(1, min(_MAX_GRAPH_CALLS, int(_GRAPH_SAMPLE_US / max(call_us, 1.0))))

        def run_all() -> None:
            for _ in range(calls):
                self._run()

        self._reset()
        with contextlib.suppress(RuntimeError):
            self._replay = self._device.capture(run_all)
        self._device.synchronize()
        if self._replay is None:
            self.timer = "events"
        else:
            self._calls_per_sample = calls
            self._host_us = _GRAPH_LAUNCH_US

    def _new_events(self) -> tuple[Any, Any]:
        api = self._device.api
        return api.Event(enable_timing=True), api.Event(enable_timing=True)

    def _held_samples(self, run: Callable[[], Any], count: int, flush_cache: bool) -> list[float] | None:
        """Samples taken behind a hold, so with no host time in them. None if no hold was long enough."""
        device = self._device
        samples: list[float] = []
        hold_us = _first_hold_us(self._host_us)
        failed_attempts = 0
        while len(samples) < count:
            queued_in_time = []
            for _ in range(count - len(samples)):
                start, end = self._new_events()
                self._reset()
                device.hold(hold_us)
                if flush_cache:
                    device.flush()
                started = time.perf_counter()
                start.record()
                run()
                end.record()
                host_us = (time.perf_counter() - started) * 1e6
                # If the device has not yet reached the start, all the work was queued before it did.
                if not start.query():
                    queued_in_time.append((start, end))
                if host_us * _COLD_CALL_RATIO < self._host_us:
                    self._host_us = host_us
                    hold_us = _first_hold_us(host_us)
            device.synchronize()
            samples += [start.elapsed_time(end) * 1e3 for start, end in queued_in_time]
            failed_attempts = 0 if queued_in_time else failed_attempts + 1
            if failed_attempts == _MAX_HOLD_ATTEMPTS:
                return None
            hold_us = _longer_hold_us(hold_us, self._host_us)
        return samples

    def _synced_sample(self) -> float:
        device = self._device
        start, end = self._new_events()
        self._reset()
        device.flush()
        device.synchronize()
        start.record()
        self._run()
        end.record()
        device.synchronize()
        return float(start.elapsed_time(end) * 1e3)

    def _wall_sample(self) -> float:
        self._reset()
        self._device.synchronize()
        # Looked up before the clock starts.
        run = self._run
        calls = range(self._calls_per_sample)
        before = core_use()
        started = time.perf_counter()
        for _ in calls:
            run()
        self._device.synchronize()
        elapsed_s = time.perf_counter() - started
        return own_time_s(elapsed_s, before, core_use()) * 1e6 / self._calls_per_sample
