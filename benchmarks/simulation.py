"""Simulated workers on a simulated clock, behind the real driver, state machine and store."""

import heapq
import itertools
import zlib
from typing import NamedTuple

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
TRIAL_S = 0.02
FINAL_S = 0.2
LATENCY_S = 0.002
SET_UP_S = 0.01
CACHE_MISS_S = 0.0005
POLL_LAG_S = 0.001  # A poll returns this long after the first reply, and so may bring several.


class Due(NamedTuple):
    """A reply on its way to the driver."""

    at_s: float
    order: int  # keeps replies that are due at the same time in order
    worker: str
    number: int
    reply: p.Reply


def true_time(case, config):
    """A fixed, arbitrary time in microseconds. None for the one config in eleven that is wrong."""
    noise = zlib.crc32(f"{case.params.text}{config.text}".encode())
    return None if noise % 11 == 0 else 10 + noise % 100_003 / 1000


def cases(count):
    return [Case("simulated:work", Fields(N=16 * (index + 1))) for index in range(count)]


class SimulatedPool(Pool):
    """Workers for one kernel whose space is ``x`` from 0 up to ``configs``. The clock, ``now_s``, moves only in ``poll``.

    Tests subclass it, and override ``answer`` or ``outcome`` to make workers misbehave.
    """

    target = TARGET

    def __init__(self, options, configs, devices=1, compilers=0, compile_s=lambda config: 0.5, shared_cache=True):
        super().__init__(options)
        self.now_s = 0.0
        self.compile_s = compile_s
        self.shared_cache = shared_cache
        self.compiles_needed = compilers > 0
        self.space = Listed(grid(x=range(configs)))
        self.hellos = {}  # by worker
        self.caches = {}  # the builds that each compile cache holds
        self.compiles = []  # every build that a compile worker has done
        self.due = []  # a heap of `Due`
        self._order = itertools.count()
        self._names = itertools.count()
        for _ in range(compilers):
            self.join(device=False)
        for _ in range(devices):
            self.join(device=True)

    @property
    def settled(self):
        return self.hellos.keys() <= self.seen.keys()

    def join(self, device):
        name = f"{'device' if device else 'compile'}{next(self._names)}"
        cache = "shared" if self.shared_cache else name
        target = self.target if device else None
        self.hellos[name] = p.Hello("host", cache, toolchain=Fields(), cpu="cpu", target=target, device_id=name)
        self.caches.setdefault(cache, set())
        self.post(self.now_s, name, number=0, reply=self.hellos[name])

    def post(self, at_s, worker, number, reply):
        heapq.heappush(self.due, Due(at_s, next(self._order), worker, number, reply))

    def poll(self, timeout_s):
        next_reply_s = self.due[0].at_s + POLL_LAG_S if self.due else float("inf")
        self.now_s = min(self.now_s + timeout_s, max(self.now_s, next_reply_s))
        events = []
        while self.due and self.due[0].at_s <= self.now_s:
            due = heapq.heappop(self.due)
            events += self._translate(due.worker, due.number, due.reply)
        return events

    def send(self, worker, number, task):
        at_s = self.now_s + LATENCY_S
        for takes_s, reply in self.answer(worker, task):
            at_s += takes_s
            self.post(at_s, worker, number, reply)
        self.post(at_s, worker, number, p.Done())

    def answer(self, worker, task):
        """Yields each reply to a task, with the time that it takes."""
        cache = self.caches[self.hellos[worker].cache]
        cache.update(artifact.build for artifact in getattr(task, "artifacts", ()))
        if isinstance(task, p.Inspect):
            yield SET_UP_S, self.signature(task.case)
        elif isinstance(task, p.Discover):
            yield SET_UP_S, self.discover(task.case)
        elif isinstance(task, p.Compile):
            yield from self._compile(task, cache)
        elif isinstance(task, p.Measure):
            yield from self._measure(worker, task, cache)
        else:
            yield FINAL_S, self.decide(task)

    def signature(self, case):
        return p.Signature(
            case.workload,
            parameters=("N",),
            required=frozenset("N"),
            fractional=frozenset(),
            open_ended=False,
            kernels=frozenset(),
        )

    def discover(self, case):
        info = p.KernelInfo(p.KernelKey("simulated:kernel", Key(case.params)), "1:0", self.space, default=None)
        basis = Basis(case.params, inputs="", function="", reference="ref", tolerance=Fields())
        return p.Discovered(p.PinnedCase(case), (info,), basis)

    def _compile(self, task, cache):
        for build in task.builds:
            cache.add(build.id)
            self.compiles.append(build.id)
            built = p.Built(build.id, artifact=b"binary" if task.ship else None)
            yield self.compile_s(Fields.parse(build.id)), built

    def _measure(self, worker, task, cache):
        case = task.pinned_case.case
        for config in task.configs:
            missing = self.compiles_needed and config.text not in cache
            if missing and not task.compile_here:
                yield CACHE_MISS_S, p.CompileNeeded(task.kernel_key.kernel, config, Build(config.text, "triton", b""))
            else:
                cache.add(config.text)
                outcome = self.outcome(worker, case, config)
                yield TRIAL_S, p.Measured(case, config, outcome, local_compiles=1 if missing else 0)

    def decide(self, task):
        case = task.pinned_cases[0].case
        timings = {config: Timing(true_time(case, config), 0.0, 20, "events") for config in task.finalists}
        winner = min(timings, key=lambda config: timings[config].time_us)
        return p.Decided(winner, (p.Round(timings),), device_s=FINAL_S)

    def outcome(self, worker, case, config):
        time_us = true_time(case, config)
        if time_us is None:
            return Outcome(Status.WRONG, "output 0: simulated", device_s=TRIAL_S)
        return Outcome(Status.OK, timing=Timing(time_us, 0.0, 8, "events"), device_s=TRIAL_S)

    def cancel(self, worker, number):
        dones = [due for due in self.due if due.worker == worker and isinstance(due.reply, p.Done)]
        self.release(worker)
        for done in dones:
            self.post(self.now_s, worker, done.number, done.reply)

    def release(self, worker):
        self.due = [due for due in self.due if due.worker != worker]
        heapq.heapify(self.due)

    def close(self):
        self.due.clear()


def simulate(store, shapes, pool_class=SimulatedPool, options=None, spec=None, **fleet):
    """Runs one job. Returns its pool, its recorder and its studies."""
    options = options or Options(strategy="exhaustive")
    pool = pool_class(options, **fleet)
    with Database(store, writing=True) as database:
        recorder = Recorder(database, options, command="sweep" if spec else "tune", subject="simulated", extra={})
        spec = spec or JobSpec(cases(shapes))
        planner = Planner(database, options, spec)
        driver = Driver(
            pool, spec, options, planner=planner, recorder=recorder, watcher=Watcher(), clock=lambda: pool.now_s
        )
        outcome = driver.run()
        recorder.finish("done", "")
    return pool, recorder, outcome.studies
