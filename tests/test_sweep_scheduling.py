"""Sweeps' budgets and verdicts, with simulated workers on a simulated clock."""

import collections
import dataclasses

import pytest
from simulation import TARGET, SimulatedPool, cases, simulate

import tunefleet
from tunefleet.api.queries import best, trials
from tunefleet.db import winners
from tunefleet.db.database import Database
from tunefleet.model import Config, Fields, Outcome, Status, Timing
from tunefleet.runtime import table
from tunefleet.runtime.lookup import lookup
from tunefleet.scheduler.job_spec import SearchSettings
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.sweeps.file import SweepEntry
from tunefleet.scheduler.sweeps.job_spec import SweepSpec
from tunefleet.workers import protocol as p
from tunefleet.workers.select_winner import choose


def night(shapes, budget=None, pool=SimulatedPool, weights=None, **fleet):
    """Runs one sweep on the default store. ``weights`` are by the size ``N``."""
    rows = [{**case.params, "weight": (weights or {}).get(case.params["N"], 1)} for case in cases(shapes)]
    entry = SweepEntry("simulated:work", SearchSettings("exhaustive", None), rows, grid={}, shapes=None, misses=None)
    with Database(None) as database:
        answered = database.read(lambda connection: winners.last_answered(connection, "default"), {})
    spec = SweepSpec([("simulated:work", entry)], 0.05, answered)
    return simulate(None, shapes, pool, Options(budget=budget, margin=0.02), spec, **fleet)


@pytest.mark.parametrize(("devices", "compilers", "final_s"), [(1, 0, 0.2), (1, 4, 0.9), (4, 8, 0.02), (4, 2, 2.0)])
def test_a_sweep_uses_its_budget_answers_every_case_and_ends_in_time(monkeypatch, devices, compilers, final_s):
    monkeypatch.setattr("simulation.FINAL_S", final_s)
    pool, _, studies = night(30, 60, configs=2000, devices=devices, compilers=compilers)
    assert 57 < pool.now_s <= 60.2
    assert all(study.winner for study in studies)


def test_an_ample_budget_ends_no_search_early_though_the_first_finals_are_slow():
    class SlowStart(SimulatedPool):
        finals = 0

        def answer(self, worker, task):
            if isinstance(task, p.Final):
                self.finals += 1
                if self.finals <= 3:
                    yield 2.5, p.Note("setting up")
            yield from super().answer(worker, task)

    for shapes in (30, 32):
        assert not any(study.cut_short for study in night(shapes, 60, SlowStart, configs=40)[2])


def test_time_goes_where_the_weight_is():
    night(6, 30, weights={32: 100}, configs=2000)
    tried = collections.Counter(trial.key["N"] for trial in trials())
    assert tried.pop(32) > 3 * max(tried.values())
    assert min(tried.values()) > 10


def test_a_budget_too_short_for_every_case_reaches_them_all_in_a_few_nights():
    answered = []
    for _ in range(7):
        pool, _, _ = night(400, 20, configs=3)
        answered.append(len(best("kernel")))
        assert pool.now_s <= 20.2
    assert answered[0] < 100
    assert answered == sorted(answered)
    assert answered[-1] > 380


def test_a_kernel_that_always_hangs_costs_no_other_its_answer():
    class Hangs(SimulatedPool):
        def answer(self, worker, task):
            if isinstance(task, p.Measure) and task.pinned_case.case.params["N"] == 16:
                return [(10, p.Measured(task.pinned_case.case, c, Outcome(Status.TIMEOUT))) for c in task.configs]
            return super().answer(worker, task)

    pool, _, studies = night(8, 60, Hangs, configs=2000)
    assert pool.now_s <= 60.2
    assert [study.winner is not None for study in studies] == [False] + [True] * 7


def changed(slowdown=1.0, control=1.0, card="one", toolchain=None, status=None):
    """Sweeps one case under these conditions. Returns each finding's kind, and what it says has changed."""

    class Pool(SimulatedPool):
        target = dataclasses.replace(TARGET, toolchain=Fields(toolchain or {}))

        def outcome(self, worker, case, config):
            return Outcome(status, "simulated") if status else super().outcome(worker, case, config)

        def answer(self, worker, task):
            for takes_s, reply in super().answer(worker, task):
                if isinstance(reply, p.Decided):
                    timings = {
                        c: Timing(t.time_us * slowdown, 0, 20, "events") for c, t in reply.rounds[0].timings.items()
                    }
                    reply = dataclasses.replace(reply, card=card, rounds=(p.Round(timings, None, (control,)),))
                yield takes_s, reply

    (study,) = night(1, pool=Pool, configs=4)[2]
    return [(finding.kind, *finding.changed) for finding in study.findings]


@pytest.mark.parametrize(
    ("tonight", "found"),
    [
        (dict(slowdown=1.04), []),
        (dict(slowdown=1.2), [("regression",)]),
        (dict(slowdown=1.2, control=1.18), [("slow_device", "device")]),
        (dict(slowdown=1.8, control=1.5), [("slow_device", "device")]),
        (dict(slowdown=1.2, control=0.8, card="two"), [("regression", "device")]),
        (dict(slowdown=1.2, toolchain={"triton": "9"}), [("regression", "toolchain")]),
        (dict(status=Status.WRONG, toolchain={"triton": "9"}), [("regression", "toolchain")]),
    ],
)
def test_a_regression_says_what_changed(tonight, found):
    assert changed() == []
    assert changed(**tonight) == found


def test_a_slow_drift_is_caught_and_a_lucky_night_raises_no_alarm():
    assert [changed(slowdown) for slowdown in (1, 1, 0.93, 1)] == [[]] * 4
    assert [bool(changed(slowdown)) for slowdown in (1.02, 1.04, 1.06, 1.06)] == [False, False, True, False]


@pytest.mark.parametrize(
    ("earlier_us", "tonight_us", "edit", "exit_code"),
    [
        ([22.56], 24.26, "main", 0),  # as a TileLang GEMM did on an H100
        ([22.56], 24.26, "edited", 4),
        ([22.56, 22.56], 24.26, "main", 4),
        ([10], 11.5, "main", 4),
        ([200], 215, "main", 4),
    ],
)
def test_one_lucky_night_of_a_short_kernel_raises_no_alarm(sweep, earlier_us, tonight_us, edit, exit_code):
    usual_us = 200
    for time_us in earlier_us:
        assert sweep(slowdown=time_us / usual_us).exit_code == 0
    assert sweep(slowdown=tonight_us / usual_us, edit=edit).exit_code == exit_code


def test_a_busy_card_is_reported_but_overturns_no_winner():
    changed()
    before = best("kernel")
    assert changed(status=Status.OUT_OF_RESOURCES) == [("regression",)]
    assert best("kernel") == before
    assert changed() == []


@pytest.mark.parametrize(
    ("times", "spread_us", "winner"),
    [
        (dict(held=100, b=98.5), 0, "held"),
        (dict(held=100, b=97), 0, "b"),
        (dict(held=100, b=92), 8, "held"),
        (dict(held=100, a=98.3, b=97.9), 0, "b"),  # a ties with b and sorts first, but has not earned the place
    ],
)
def test_a_challenger_must_win_by_the_margin_and_beyond_noise(times, spread_us, winner):
    timings = {Config(name=name): Timing(time_us, spread_us, 25, "events") for name, time_us in times.items()}
    assert choose(list(timings), [timings], Config(name="held"), 0.02, {}) == {"name": winner}


def test_a_final_on_a_busy_card_overturns_no_earlier_pass():
    class Busy(SimulatedPool):
        def answer(self, worker, task):
            if not isinstance(task, p.Final):
                return super().answer(worker, task)
            full = Outcome(Status.OUT_OF_RESOURCES)
            return [
                *((0.1, p.Measured(task.pinned_cases[0].case, c, full)) for c in task.finalists),
                (0, p.Decided(None)),
            ]

    changed()
    before = best("kernel"), trials()
    assert night(1, pool=Busy, configs=4)[2][0].findings[0].kind == "regression"
    assert (best("kernel"), trials()) == before


def test_two_toolchains_side_by_side_are_each_compared_with_themselves():
    class Mixed(SimulatedPool):
        def join(self, device):
            self.target = dataclasses.replace(TARGET, toolchain=Fields(triton=len(self.hellos)))
            super().join(device)

        def answer(self, worker, task):
            for takes_s, reply in super().answer(worker, task):
                if isinstance(reply, p.Decided) and worker == "device0":
                    timings = {c: Timing(2 * t.time_us, 0, 20, "events") for c, t in reply.rounds[0].timings.items()}
                    takes_s = 0
                    reply = dataclasses.replace(reply, rounds=(p.Round(timings),))
                yield takes_s, reply

    for _ in range(3):
        _, _, studies = night(1, pool=Mixed, configs=4, devices=2)
        assert not any(study.findings for study in studies)


def test_a_ban_holds_on_a_key_that_the_current_version_lacks_and_hides_no_regression():
    class Upgraded(SimulatedPool):
        target = dataclasses.replace(TARGET, toolchain=Fields(triton="9"))

    night(2, configs=4)
    (first,) = best("kernel", dict(N=16))
    tunefleet.ban("kernel", dict(N=32), config=first.config)
    night(1, pool=Upgraded, configs=4)
    (borrowed,) = best("kernel", dict(N=32))
    assert borrowed.match == "nearest"
    assert borrowed.config != first.config == best("kernel", dict(N=20))[0].config
    _earlier, section = table.loads(tunefleet.export().text.encode(), "exported")
    assert next(lookup([section], [], Fields(N=32))).config == borrowed.config
    tunefleet.ban("kernel", dict(N=16))
    assert changed(slowdown=2) == [("regression", "toolchain")]
