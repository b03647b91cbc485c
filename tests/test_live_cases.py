"""Which cases a winner must pass, and which cases and configs may not stand in its way."""

import dataclasses
import re
import shlex

import pytest
from simulation import SimulatedPool, simulate

import tunefleet
from tunefleet.api import queries, results
from tunefleet.db import winners
from tunefleet.db.database import Database
from tunefleet.db.merging import merge
from tunefleet.model import Basis, Case, Config, Fields, Key, Outcome, Status, Timing
from tunefleet.scheduler.driver import JobOutcome
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.options import Options
from tunefleet.search_spaces.space import Listed, grid
from tunefleet.workers import protocol as p

OLD, NEW, DRAFT = (Case(f"{name}:work", Fields(N=1)) for name in ("old", "new", "draft"))


class World:
    """Simulated jobs whose cases share one key. A config's time is 100 - 10 x, so the highest x is the fastest."""

    def __init__(self):
        self.space = Listed(grid(x=range(3)))
        self.default = None
        self.wrong = {DRAFT: range(100)}  # for each case, the values of x that it fails
        self.doubtful = ()  # the values of x that raise what reads like a fault of the host
        self.code = {}  # for each case, a stand-in for its fingerprint
        self.keys = {}
        self.gone = set()  # cases that can't be discovered
        self.breaks_later = set()
        self.scope = p.Scope.DIRECT

    def tune(self, *cases, **options):
        world = self
        self.tasks = []

        class Pool(SimulatedPool):
            def answer(self, worker, task):
                world.tasks.append(task)
                return [(0.01, reply) for reply in world.replies(task) or [self.signature(task.case)]]

        spec = JobSpec(cases)
        options = Options(**{"strategy": "exhaustive", **options})
        self.pool, recorder, studies = simulate(None, 0, Pool, options, spec, configs=0)
        self.measured = recorder.measured
        self.findings = results.findings_of(JobOutcome(studies), spec)
        self.winner = studies[0].winner
        return self.winner and self.winner.config["x"]

    def sent(self, kind):
        return [task for task in self.tasks if isinstance(task, kind)]

    def timing(self, config):
        return Timing(100.0 - 10 * config["x"], 0.0, 8, "events")

    def replies(self, task):
        match task:
            case p.Discover(case) if case in self.gone:
                return [p.WorkloadError(case, "no such module")]
            case p.Discover(case):
                kernel_key = p.KernelKey("lib:kernel", self.keys.get(case, Key(N=1)))
                info = p.KernelInfo(kernel_key, "1:0", self.space, self.default, scope=self.scope)
                basis = Basis(case.params, self.code.get(case, case.workload), "", "reference", Fields())
                return [p.Discovered(p.PinnedCase(case), (info,), basis)]
            case p.Measure(pinned) if pinned.case in self.breaks_later:
                return [p.WorkloadError(pinned.case, "its inputs fail")]
            case p.Measure(pinned):
                return [self.trial(pinned.case, config) for config in task.configs]
            case p.Final():
                timed = [*task.finalists, *([] if task.default is None else [task.default])]
                round_ = p.Round({config: self.timing(config) for config in timed})
                return [p.Decided(max(timed, key=lambda config: config["x"]), (round_,) * len(task.pinned_cases))]
            case p.Confirm():
                return [p.Confirmed(None, defaults_are_faster=task.winners != task.defaults)]

    def trial(self, case, config):
        if config["x"] in self.doubtful:
            outcome = Outcome(Status.ERROR, f"OSError: no space left for /tmp/{config['x']}")
            return p.Measured(case, config, outcome, may_be_workers_fault=True)
        if config["x"] in self.wrong.get(case, ()):
            return p.Measured(case, config, Outcome(Status.WRONG, "3 is not 2"))
        return p.Measured(case, config, Outcome(Status.OK, timing=self.timing(config)))


@pytest.fixture
def world():
    return World()


def served():
    return [answer.config["x"] for answer in tunefleet.best("kernel")]


@pytest.mark.parametrize("edited", [False, True])
def test_only_would_be_finalists_are_run_on_another_files_case(world, edited):
    world.tune(OLD)
    world.space = Listed(grid(x=range(10)))
    world.wrong[OLD] = [9]
    if edited:
        world.code[OLD] = "edited"
    assert world.tune(NEW) == 8
    vetted = {config["x"] for task in world.sent(p.Measure) if task.pinned_case.case == OLD for config in task.configs}
    assert vetted - {2} == {8, 9}
    assert [task.sources is not None for task in world.sent(p.Discover)] == [False, True]


def test_jobs_that_alternate_redo_nothing(world):
    world.wrong[NEW] = [2]
    assert [world.tune(OLD), world.tune(NEW)] == [2, 1]
    for case in (OLD, NEW, OLD):
        assert world.tune(case) == 1
        assert [type(task) for task in world.tasks] == [p.Inspect, p.Discover]


def test_a_case_that_can_not_be_run_holds_new_configs_back_until_it_is_retired(world):
    world.tune(OLD)
    world.space = Listed(grid(x=range(5)))
    world.gone.add(OLD)
    assert world.tune(NEW) == 2
    (finding,) = world.findings
    assert finding.kind == "skipped"
    assert all(part in finding.message for part in ("x=4", "tunefleet retire old:work N=1", "no such module"))
    assert [each.case for each in tunefleet.retire("gone/old.py:work")] == [OLD.params]
    assert (world.tune(NEW), world.measured, world.findings) == (4, 0, [])


def test_a_retirement_is_copied_reopens_the_key_and_ends_when_the_case_is_tuned(world, monkeypatch):
    world.wrong[OLD] = [2]
    assert [world.tune(OLD), world.tune(NEW)] == [1, 1]
    with Database(None) as source, Database("copy.db", writing=True) as copy:
        merge(source, copy)
        tunefleet.retire("old:work", dict(N=1))
        merge(source, copy)
    monkeypatch.setenv("TUNEFLEET_STORE", "copy.db")
    assert [world.tune(case) for case in (NEW, OLD, NEW)] == [2, 1, 1]
    assert world.tune(NEW, tag="other") == 1
    with pytest.raises(tunefleet.NoAnswer, match="no stored case with N=5"):
        tunefleet.retire("old:work", dict(N=5))


@pytest.mark.parametrize("change", ["left the key", "broke"])
def test_an_earlier_case_stops_counting(world, change):
    world.wrong[OLD] = [2]
    world.tune(OLD)
    if change == "broke":
        world.code[OLD], world.wrong[OLD] = "edited", range(3)
    else:
        world.keys[OLD] = Key(N=2)
    assert world.tune(NEW) == 2
    assert [finding.kind for finding in world.findings] == (["skipped"] if change == "broke" else [])


def test_cases_that_need_different_configs_leave_no_winner_and_say_why(world):
    world.wrong = {OLD: [1, 2], NEW: [0]}
    world.tune(OLD)
    world.code[OLD] = "edited"
    assert world.tune(NEW) is None
    assert "no config is valid: x=2 fails (wrong) on the earlier case old:work N=1" in world.findings[0].message


@pytest.mark.parametrize("jobs", [[[DRAFT], [NEW]], [[NEW], [DRAFT]], [[DRAFT, NEW]], [[NEW, DRAFT], [NEW, DRAFT]]])
def test_a_case_that_nothing_passes_neither_blocks_nor_unseats(world, jobs):
    for cases in jobs:
        world.tune(*cases)
        assert ("draft:work N=1 (wrong: 3 is not 2)" in str(world.findings)) == (DRAFT in cases)
    assert served() == [2]


@pytest.mark.parametrize(("configs", "passed_before"), [(6, False), (30, True)])
def test_a_case_is_not_called_broken_because_few_configs_were_tried(world, configs, passed_before):
    last = configs - 1
    world.space, world.default = Listed(grid(x=range(configs))), Config(x=0)
    world.timing = lambda config: Timing(100.0 - config["x"], 0.0, 8, "events")
    if passed_before:
        world.wrong[NEW] = range(last)
        assert world.tune(NEW, strategy="exhaustive") == last
        world.tune(OLD, tag="other")
        world.code[NEW] = "edited"
    world.wrong[NEW] = range(last)
    assert world.tune(OLD, NEW, trials=1, tag="few") == last


def test_a_case_that_fails_in_mid_job_leaves_its_key_to_the_others(world):
    world.breaks_later.add(OLD)
    assert world.tune(OLD, NEW) == 2


def test_a_banned_winners_stand_in_has_passed_the_earlier_cases(world):
    world.space = Listed(grid(x=[0]))
    world.tune(OLD)
    world.space = Listed(grid(x=[0, 1, 9]))
    world.tune(NEW)
    assert tunefleet.ban("kernel").changes[0].config == Config(x=0)


@pytest.mark.parametrize("strategy", ["exhaustive", "random", "guided"])
def test_a_default_outside_a_huge_grid_competes_even_when_the_trials_are_used_up(world, strategy):
    world.space = grid(x=range(3), y=range(300), z=range(300))
    world.tune(NEW, strategy=strategy, trials=3)
    world.default = Config(x=7)
    assert (world.tune(NEW, strategy=strategy, trials=3), world.measured) == (7, 1)
    assert (world.tune(NEW, strategy=strategy, trials=20), world.measured) == (7, 17)


def test_the_default_wins_if_the_whole_operation_is_faster_with_it(world):
    world.default, world.scope = Config(x=0), p.Scope.CALLS
    assert world.tune(OLD, NEW) == 0
    assert "the default" in world.winner.flags[0] and world.winner.times[0].timing.time_us == 100
    assert all(task.winners == task.defaults for task in world.sent(p.Confirm)[-2:])


@pytest.mark.parametrize(
    ("configs", "doubtful", "stored"),
    [(5, [4], 1), (5, [3, 4], 2), (9, range(7), 7), (5, [2, 3, 4], 0), (12, range(8), 0), (2, [0, 1], 0)],
)
def test_an_error_that_reads_like_the_hosts_is_judged_by_how_other_configs_fare(world, configs, doubtful, stored):
    world.space, world.doubtful = Listed(grid(x=range(configs))), doubtful
    world.tune(NEW)
    assert sum(trial.status == "error" for trial in queries.trials()) == stored
    assert ("no space left" in str(world.pool.problems)) == (not stored)


def test_one_configs_error_on_many_shapes_retires_no_device(world):
    cases = [dataclasses.replace(NEW, params=Fields(N=size)) for size in range(10)]
    world.doubtful = [2]
    assert world.tune(*cases) == 1 and not world.pool.problems


def test_a_job_that_the_store_refuses_does_not_stay_running(world, monkeypatch):
    def refuse(*args, **kwargs):
        raise tunefleet.Unavailable("refused")

    monkeypatch.setattr(winners, "promote", refuse)
    with pytest.raises(tunefleet.Unavailable):
        world.tune(NEW)
    assert [job.status for job in queries.jobs()] == ["aborted"]


KERNEL = """
import time, tunefleet

@tunefleet.tunable(space={space}, default={{}}, key=lambda x: dict(N=1))
def double(x, *, config):
    if config:
        return 2 * abs(x)
    time.sleep(0.002)
    return 2 * x
"""
WORK = """
import tunefleet, lib

@tunefleet.workload(lib.double, reference=lambda x: 2 * x)
def work(sign, note="a,b"):
    return (1 / sign,)
"""


def test_a_new_config_is_run_on_an_earlier_case_and_a_bad_case_is_only_named(cli, write):
    write(KERNEL.format(space="[{}]"), "lib.py")
    write(WORK)
    first = cli.json("tune work.py:work sign=0,-1", code=1)
    assert [(each["kind"], each["key"]) for each in first["findings"]] == [("broken", {"sign": 0})]
    write(KERNEL.format(space="[{}, dict(quick=1)]"), "lib.py")
    second = tunefleet.tune("work.py:work", dict(sign=1))
    assert [(each.case, each.config) for each in second.cases] == [({"sign": 1}, {})]

    write(WORK.replace("def work", "def renamed")).rename("other.py")
    write(KERNEL.format(space="[{}, dict(quick=2)]"), "lib.py")
    third = tunefleet.tune("other.py:renamed", dict(sign=2))
    assert third.winners[0].config == {} and third.exit_code == 0
    for finding in third.findings:
        cli(shlex.split(re.search("`tunefleet (.*?)`", finding.message)[1]))
    assert tunefleet.tune("other.py:renamed", dict(sign=2)).winners[0].config == {"quick": 2}


def test_a_new_config_is_run_on_a_case_from_another_folder(write):
    write(KERNEL.format(space="[{}]"), "lib.py")
    write(WORK, "elsewhere/first.py")
    write(WORK, "second.py")
    tunefleet.tune("elsewhere/first.py:work", dict(sign=-1))
    write(KERNEL.format(space="[{}, dict(quick=1)]"), "lib.py")
    result = tunefleet.tune("second.py:work", dict(sign=1))
    assert (result.winners[0].config, result.findings) == ({}, [])
    assert [trial.workload for trial in queries.trials(status="wrong")] == ["first:work"]
