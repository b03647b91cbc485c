"""The timers, on a simulated stream, and the choice of a winner."""

import pytest

from tunefleet.model import Config, Timing
from tunefleet.workers.devices.base import Accelerator
from tunefleet.workers.select_winner import choose
from tunefleet.workers.timing.sampling import interleave, race
from tunefleet.workers.timing.timers import Stopwatch


class Stream(Accelerator):
    """Work starts when it is queued or when the work before it ends. All times are µs on one simulated clock."""

    def __init__(self, monkeypatch):
        self.host = self.busy_until = 0.0
        self.api, self.log, self.recording = self, [], None
        monkeypatch.setattr("time.perf_counter", lambda: self.host / 1e6)

    def queue(self, name, duration):
        if self.recording is not None:
            return self.recording.append(duration)
        self.log.append(name)
        self.host += 5
        self.busy_until = max(self.busy_until, self.host) + duration

    def synchronize(self):
        self.host = max(self.host, self.busy_until)

    def flush(self):
        self.queue("flush", 80)

    def hold(self, duration_us):
        self.queue("hold", duration_us)

    _new_graph = None

    def capture(self, work):
        recorded = self.recording = []
        work()
        self.recording = None
        return lambda: self.queue("graph", sum(recorded))

    def Event(stream, enable_timing):
        class Event:
            def record(self):
                stream.queue("event", 0)
                self.at = stream.busy_until

            def query(self):
                return self.at <= stream.host

            def elapsed_time(self, end):
                return (end.at - self.at) / 1e3

        return Event()

    def function(self, kernel_us, host_us=0, waits=False):
        def run():
            self.host += host_us() if callable(host_us) else host_us
            self.queue("kernel", kernel_us() if callable(kernel_us) else kernel_us)
            if waits:
                self.synchronize()

        return run


@pytest.fixture
def stream(monkeypatch):
    return Stream(monkeypatch)


@pytest.mark.parametrize("timer", ["events", "graph"])
def test_host_time_never_enters_a_device_time(stream, timer):
    delays = iter([300, 300, 5000, *[300] * 1000])
    watch = Stopwatch(stream, stream.function(8, lambda: next(delays)), None, timer)
    assert watch.sample(6) == pytest.approx([8] * 6) and watch.timer == timer


def test_a_slow_first_call_does_not_lengthen_every_hold(stream):
    delays = iter([80_000, *[100] * 1000])
    watch = Stopwatch(stream, stream.function(8, lambda: next(delays)), None, "events")
    assert watch.sample(3) + watch.sample(9) == pytest.approx([8] * 12)
    assert stream.host < 3 * 80_000


@pytest.mark.parametrize("timer", ["events", "graph"])
def test_a_function_that_waits_for_the_device_gets_a_timer_of_its_own(stream, timer):
    watch = Stopwatch(stream, stream.function(8, 100, waits=True), None, timer)
    assert min(watch.sample(2)) > 108 and watch.timer == "synced"


@pytest.mark.parametrize(
    ("timer", "expected"), [("events", ["flush", "event", "kernel"]), ("graph", ["event", "graph"])]
)
def test_arguments_are_restored_outside_the_timed_span(stream, timer, expected):
    watch = Stopwatch(stream, stream.function(8), lambda: stream.queue("restore", 500), timer)
    stream.log.clear()
    assert watch.sample(1) == pytest.approx([8]) and stream.log == ["restore", "hold", *expected, "event"]


def test_finalists_share_the_method_that_any_of_them_needs(stream):
    runs = {"plain": stream.function(8), "waits": stream.function(8, waits=True)}
    make = {name: lambda timer, run=run: Stopwatch(stream, run, None, timer) for name, run in runs.items()}
    assert {timing.timer for timing in interleave(make, "events", lambda name: None).values()} == {"synced"}


def test_a_race_spends_samples_near_the_best_and_never_drops_on_one(stream):
    def samples(*times):
        durations = iter([10, *times, *[times[-1]] * 50])
        return race(Stopwatch(stream, stream.function(lambda: next(durations)), None, "events"), 10, lambda: None)

    assert (samples(100).samples, samples(15).samples, samples(10).samples) == (2, 4, 8)
    assert samples(100, 10).time_us == pytest.approx(10)


A, B = Config(x="a"), Config(x="b")


@pytest.mark.parametrize(
    ("a_us", "spread_us", "incumbent", "winner"),
    [(100.3, 0, None, A), (101.5, 0, None, B), (101.5, 4, None, A), (101.5, 0, A, A), (103, 0, A, B), (99, 0, B, B)],
)
def test_near_ties_go_to_the_incumbent_and_otherwise_the_same_way(a_us, spread_us, incumbent, winner):
    timings = {A: Timing(a_us, spread_us, 30, "events"), B: Timing(100, spread_us, 30, "events")}
    assert choose([A, B], [timings], incumbent, 0.02, {}) == choose([B, A], [timings], incumbent, 0.02, {}) == winner
