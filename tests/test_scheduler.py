"""Whole jobs through the driver, the state machine and the store, with simulated workers."""

import collections
import random
import tempfile

import hypothesis
import hypothesis.strategies as st
import pytest
from simulation import SimulatedPool, cases, simulate, true_time

from tunefleet.api.queries import best, trials
from tunefleet.model import Outcome, Status
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.recorder import Recorder
from tunefleet.scheduler.state import events as e
from tunefleet.workers import protocol as p


def right_winners(space, shapes):
    winners = []
    for case in cases(shapes):
        times_us = {config: true_time(case, config) for config in space if true_time(case, config)}
        winners.append(min(times_us, key=times_us.get))
    return winners


class DriverDied(Exception):
    pass


@hypothesis.settings(max_examples=60, suppress_health_check=list(hypothesis.HealthCheck))
@hypothesis.given(st.integers(0, 10**6), st.integers(1, 4), st.integers(0, 3), st.booleans())
def test_every_trial_is_recorded_once_through_losses_duplicates_and_restarts(
    monkeypatch, seed, devices, compilers, shared
):
    rng = random.Random(seed)
    saves = collections.Counter()

    class Unreliable(SimulatedPool):
        elastic = True
        heard = ()

        def poll(self, timeout_s):
            events = super().poll(timeout_s)
            self.heard = [*self.heard, *(event for event in events if isinstance(event, e.Replied))]
            if self.heard and rng.random() < 0.2:
                position = rng.randrange(len(events) + 1)
                earlier = [event for event in self.heard if event not in events]
                events.insert(position, rng.choice(earlier or [e.Tick(self.now_s)]))
            if rng.random() < 0.05:
                lost = rng.choice(sorted(self.seen.keys() - self.problems.keys()))
                self.problems[lost] = "lost"
                if rng.random() < 0.5:  # Otherwise its replies still arrive, late.
                    self.release(lost)
                self.join(lost.startswith("device"))
                events.append(e.Lost(lost, "lost"))
            if rng.random() < 0.01:
                raise DriverDied
            return events

    def count(self, save, save_it=Recorder.save):
        saves[self, save.search, save.config] += 1
        save_it(self, save)

    with tempfile.TemporaryDirectory() as folder, monkeypatch.context() as patch:
        patch.setattr(Recorder, "save", count)
        store = f"{folder}/store.db"
        pool = None
        while pool is None:
            try:
                pool, _, _ = simulate(
                    store, 3, Unreliable, configs=12, devices=devices, compilers=compilers, shared_cache=shared
                )
            except DriverDied:
                continue
        assert len(saves) == 36
        assert set(saves.values()) == {1}
        assert len({(t.key, t.config) for t in trials(store=store)}) == len(trials(store=store)) == 36
        assert [answer.config for answer in best("kernel", store=store)] == right_winners(pool.space, 3)


@pytest.mark.parametrize("shared_cache", [True, False])
def test_a_config_is_compiled_once_for_all_shapes_and_devices(shared_cache):
    pool, recorder, _ = simulate(None, 5, configs=20, devices=3, compilers=4, shared_cache=shared_cache)
    assert sorted(pool.compiles) == sorted(config.text for config in pool.space)
    assert (recorder.measured, recorder.cache_misses) == (100, 0)


def test_compiling_overlaps_with_timing_and_no_device_idles():
    pool, _, _ = simulate("a.db", 10, configs=40, devices=1, compilers=2)
    compiles_s, trials_s, finals_s = 40 * 0.5 / 2, 400 * 0.02, 10 * 0.2
    assert pool.now_s < 0.75 * (compiles_s + trials_s + finals_s)
    one, eight = (simulate(f"{n}.db", 8, configs=400, devices=n)[0].now_s for n in (1, 8))
    assert one / eight > 7


@pytest.mark.parametrize(("strategy", "waits"), [("exhaustive", True), ("random", False)])
def test_only_an_exhaustive_search_waits_for_a_straggling_compile(strategy, waits):
    options = Options(strategy=strategy)
    pool, _, _ = simulate(
        None, 1, options=options, configs=20, compilers=4, compile_s=lambda c: 50 if c["x"] == 7 else 0.5
    )
    assert (pool.now_s > 50) == waits
    assert (7 in {trial.config["x"] for trial in trials()}) == waits
    assert len(trials()) == (20 if waits else 19)


def test_a_budget_gives_every_case_an_answer_and_the_next_job_carries_on():
    options = Options(strategy="exhaustive", budget=10)
    pool, first, studies = simulate(None, 12, options=options, configs=200)
    assert 9 < pool.now_s <= 10
    assert all("partial" in study.winner.flags[0] for study in studies)
    _, second, studies = simulate(None, 12, configs=200)
    assert (second.reused, second.measured) == (first.measured, 2400 - first.measured)
    assert [study.winner.config for study in studies] == right_winners(pool.space, 12)


def test_a_device_that_is_broken_from_the_start_gets_no_say():
    class OneBroken(SimulatedPool):
        def outcome(self, worker, case, config):
            return Outcome(Status.WRONG, "garbage") if worker == "device0" else super().outcome(worker, case, config)

        def answer(self, worker, task):
            if worker == "device0" and len(getattr(task, "known_good", ())) > 1:
                # A real device's supervisor would find this with its health check.
                return [(0.01, p.WorkerError("it fails known-good configs", fatal=True))]
            return super().answer(worker, task)

    pool, _, _ = simulate(None, 1, OneBroken, configs=6, devices=2)
    assert list(pool.problems) == ["device0"]
    assert len(trials()) == 6
    assert not [trial for trial in trials() if trial.message == "garbage"]


def test_a_compile_worker_with_no_toolchain_is_dropped_and_blames_no_config():
    class NoCompiler(SimulatedPool):
        def answer(self, worker, task):
            return [(0.01, p.WorkerError("no nvcc"))] if isinstance(task, p.Compile) else super().answer(worker, task)

    pool, recorder, _ = simulate(None, 1, NoCompiler, configs=8, compilers=1)
    assert pool.problems == {"compile0": "no nvcc"}
    assert recorder.cache_misses == 8
    assert "compile_error" not in {trial.status for trial in trials()}
