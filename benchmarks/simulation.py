"""Simulated workers on a simulated clock, behind the real driver, state machine and store."""

import heapq
import itertools
import zlib

from tunefleet.backends.base import Build
from tunefleet.db.database import Database
from tunefleet.model import Basis, Case, Fields, Key, Outcome, Status, Target, Timing
from tunefleet.scheduler.driver import Driver, Watcher
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.planner import Planner
from tunefleet.scheduler.pools.base import Pool
from tunefleet.scheduler.recorder import Recorder
from tunefleet.search_spaces.space import Listed, grid
from tunefleet.workers import protocol as p

TARGET = Target("Simulated", "sim", Fields())
TRIAL_S, FINAL_S, LATENCY_S = 0.02, 0.2, 0.002


def true_time(case, config):
    """None for the one config in eleven that is wrong."""
    noise = zlib.crc32(f"{case.params.text}{config.text}".encode())
    return None if noise % 11 == 0 else 10 + noise % 100_003 / 1000


def cases(count):
    return [Case("simulated:work", Fields(N=16 * (index + 1))) for index in range(count)]


class SimulatedPool(Pool):
    target = TARGET

    def __init__(self, options, configs, devices=1, compilers=0, compile_s=lambda config: 0.5, shared_cache=True):
        super().__init__(options)
        self.now_s, self.compile_s, self.shared_cache = 0.0, compile_s, shared_cache
        self.space = Listed(grid(x=range(configs)))
        self.caches, self.hellos, self.compiles = {}, {}, []
        self.due, self._order, self._names = [], itertools.count(), itertools.count()
        self.compiles_needed = compilers > 0
        for device in [False] * compilers + [True] * devices:
            self.join(device)

    settled = property(lambda self: self.hellos.keys() <= self.seen.keys())

    def join(self, device):
        name = f"{'device' if device else 'compile'}{next(self._names)}"
        cache = "shared" if self.shared_cache else name
        self.hellos[name] = p.Hello("host", cache, Fields(), "cpu", self.target if device else None, name)
        self.caches.setdefault(cache, set())
        self.post(self.now_s, name, 0, self.hellos[name])

    def post(self, at_s, worker, number, reply):
        heapq.heappush(self.due, (at_s, next(self._order), worker, number, reply))

    def poll(self, timeout_s):
        self.now_s = min(self.now_s + timeout_s, max(self.now_s, self.due[0][0] + 0.001) if self.due else float("inf"))
        events = []
        while self.due and self.due[0][0] <= self.now_s:
            events += self._translate(*heapq.heappop(self.due)[2:])
        return events

    def send(self, worker, number, task):
        at_s = self.now_s + LATENCY_S
        for takes_s, reply in self.answer(worker, task):
            at_s += takes_s
            self.post(at_s, worker, number, reply)
        self.post(at_s, worker, number, p.Done())

    def answer(self, worker, task):
        cache = self.caches[self.hellos[worker].cache]
        cache.update(artifact.build for artifact in getattr(task, "artifacts", ()))
        if isinstance(task, p.Inspect):
            yield 0.01, p.Signature(task.case.workload, ("N",), frozenset("N"), frozenset(), False, frozenset())
        elif isinstance(task, p.Discover):
            info = p.KernelInfo(p.KernelKey("simulated:kernel", Key(task.case.params)), "1:0", self.space, None)
            yield 0.01, p.Discovered(p.PinnedCase(task.case), (info,), Basis(task.case.params, "", "", "ref", Fields()))
        elif isinstance(task, p.Compile):
            for build in task.builds:
                cache.add(build.id)
                self.compiles.append(build.id)
                yield (
                    self.compile_s(Fields.parse(build.id)),
                    p.Built(build.id, artifact=b"binary" if task.ship else None),
                )
        elif isinstance(task, p.Measure):
            for config in task.configs:
                missing = self.compiles_needed and config.text not in cache
                if missing and not task.compile_here:
                    yield 0.0005, p.CompileNeeded(task.kernel_key.kernel, config, Build(config.text, "triton", b""))
                    continue
                cache.add(config.text)
                yield (
                    TRIAL_S,
                    p.Measured(
                        task.pinned_case.case, config, self.outcome(worker, task.pinned_case.case, config), missing
                    ),
                )
        else:
            timings = {c: Timing(true_time(task.pinned_cases[0].case, c), 0.0, 20, "events") for c in task.finalists}
            winner = min(timings, key=lambda config: timings[config].time_us)
            yield FINAL_S, p.Decided(winner, (p.Round(timings),), device_s=FINAL_S)

    def outcome(self, worker, case, config):
        time_us = true_time(case, config)
        if time_us is None:
            return Outcome(Status.WRONG, "output 0: simulated", device_s=TRIAL_S)
        return Outcome(Status.OK, timing=Timing(time_us, 0.0, 8, "events"), device_s=TRIAL_S)

    def cancel(self, worker, number):
        done = [entry for entry in self.due if entry[2] == worker and isinstance(entry[4], p.Done)]
        self.release(worker)
        for _, _, _, number, reply in done:
            self.post(self.now_s, worker, number, reply)

    def release(self, worker):
        self.due = [entry for entry in self.due if entry[2] != worker]
        heapq.heapify(self.due)

    def close(self):
        self.due.clear()


def simulate(store, shapes, pool_class=SimulatedPool, options=None, spec=None, **fleet):
    """Runs one job. Returns its pool, its recorder and its studies."""
    options = options or Options(strategy="exhaustive")
    pool = pool_class(options, **fleet)
    with Database(store, writing=True) as database:
        recorder = Recorder(database, "sweep" if spec else "tune", "simulated", options, {})
        spec = spec or JobSpec(cases(shapes))
        planner = Planner(database, options, spec)
        ending = Driver(pool, spec, options, planner, recorder, Watcher(), clock=lambda: pool.now_s).run()
        recorder.finish("done", "")
    return pool, recorder, ending.studies
