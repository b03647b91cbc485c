"""The state machine alone: events in, instructions out. There is no driver, store or clock."""

import collections
import dataclasses
import itertools
import random
from unittest import mock

import pytest

from tunefleet.backends.base import Build
from tunefleet.model import (
    Basis,
    Case,
    Config,
    Fields,
    Key,
    Outcome,
    Search,
    Status,
    Target,
    Timing,
    TrialSummary,
    Winner,
)
from tunefleet.scheduler.job_spec import JobKind, JobSpec
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.case_search import CaseSearch
from tunefleet.scheduler.state.compile_queue import CompileQueue
from tunefleet.scheduler.state.earlier_cases import EarlierCases
from tunefleet.scheduler.state.invariants import BrokenInvariant
from tunefleet.scheduler.state.machine import Machine
from tunefleet.scheduler.state.study import Phase, Study
from tunefleet.scheduler.state.study_plan import StudyMode, StudyPlan
from tunefleet.scheduler.state.workers import backends_beyond, can_compile_for
from tunefleet.search_spaces.space import Listed, grid
from tunefleet.search_spaces.strategy import RandomStrategy, Strategy
from tunefleet.workers import protocol as p

TARGET = Target("Simulated", "sim", Fields())
CASE = Case("a:work", Fields(N=1))
KERNEL = p.KernelKey("a:kernel", Key(N=1))
EARLIER = [Case("a:work", Fields(N=100)), Case("old:work", Fields(N=100))]
FIRST, SECOND = Config(x=0), Config(x=1)
SETTLED = e.PoolStatus(settled=True)
WRONG = Outcome(Status.WRONG, "simulated")


def passed(time_us):
    return Outcome(Status.OK, timing=Timing(time_us, 0.0, 8, "events"), device_s=0.02)


def device(name, target=TARGET, cache="shared"):
    return e.Joined(name, p.Hello("host", cache, Fields(), "cpu", target))


def compiler(name, cache="shared"):
    return device(name, target=None, cache=cache)


def signature(workload):
    return p.Signature(workload, ("N",), frozenset(), frozenset(), open_ended=False, kernels=frozenset())


def discovered(case, scope=p.Scope.DIRECT):
    return p.Discovered(p.PinnedCase(case, scope=scope), (), Basis(case.params, "", "", "reference", Fields()))


def decided(winner, cases=1, default=None):
    timed = [winner] if default is None else [winner, default]
    return p.Decided(winner, (p.Round(dict.fromkeys(timed, passed(1).timing)),) * cases)


def case_search(search_id, kernel_key, found, results=()):
    case = found.pinned_case.case
    search = Search(kernel_key.kernel, "1:0", kernel_key.key, TARGET, case, found.basis, "events")
    return CaseSearch(search_id, search, found.pinned_case, dict(results))


def job_spec(cases, kind):
    spec = JobSpec(cases)
    spec.kind = kind
    return spec


class Script:
    """Feeds a machine one step at a time, and checks its invariants after each."""

    def __init__(self, cases=(CASE,), kind=JobKind.TUNE, elastic=False, **options):
        self.machine = Machine(job_spec(cases, kind), Options(**options), elastic=elastic)
        self.latest = {}  # each worker's latest `Send`

    def step(self, *events):
        instructions = self.machine.handle(events)
        self.machine.check_invariants()
        self.latest.update({each.worker: each for each in instructions if isinstance(each, e.Send)})
        return instructions

    def reply(self, worker, *replies):
        """Answers the worker's task, and ends it."""
        number = self.latest[worker].number
        return self.step(*(e.Replied(worker, number, reply) for reply in (*replies, p.Done())))

    def task(self, worker):
        return self.latest[worker].task

    def open_study(self, configs=2, scope=p.Scope.DIRECT):
        """Takes the device d0 through discovery, up to its first trials."""
        self.step(device("d0"))
        self.reply("d0", signature(CASE.workload))
        self.reply("d0", discovered(CASE, scope))
        space = Listed(grid(x=range(configs)))
        study = Study(StudyPlan(KERNEL, space), [case_search(7, KERNEL, discovered(CASE, scope))], Strategy(space, {}))
        self.step(e.Opened(TARGET, [study]))
        return study


def test_a_job_from_its_first_device_to_its_end():
    script = Script()
    assert script.step(device("d0")) == [e.Send("d0", 1, p.Inspect(Case("a:work", Fields())))]
    assert script.reply("d0", signature("a:work")) == [e.Send("d0", 2, p.Discover(CASE))]
    assert script.reply("d0", discovered(CASE)) == [e.Open(TARGET, [discovered(CASE)])]

    space = Listed([FIRST, SECOND])
    study = Study(StudyPlan(KERNEL, space), [case_search(7, KERNEL, discovered(CASE))], Strategy(space, {}))
    trials = p.Measure(p.PinnedCase(CASE), KERNEL, (FIRST, SECOND), compile_here=True)
    assert script.step(e.Opened(TARGET, [study])) == [e.Send("d0", 3, trials)]
    assert script.reply("d0", p.Measured(CASE, FIRST, WRONG), p.Measured(CASE, SECOND, passed(5))) == [
        e.Save(7, FIRST, WRONG),
        e.Save(7, SECOND, passed(5)),
        e.Send("d0", 4, p.Final((p.PinnedCase(CASE),), KERNEL, (SECOND,), peers=(SECOND,))),
    ]
    assert script.reply("d0", decided(SECOND)) == [e.Conclude(study), e.AskPool()]
    assert study.winner.config == SECOND
    assert script.step(e.PoolStatus(settled=False)) == []
    assert script.step(SETTLED) == [e.EndJob()]
    assert script.step(e.Tick(1)) == []


def test_a_lost_workers_trials_go_to_another_and_its_late_replies_are_ignored():
    script = Script()
    script.open_study()
    number = script.latest["d0"].number
    first_reply = e.Replied("d0", number, p.Measured(CASE, FIRST, passed(5)))
    assert script.step(first_reply, first_reply) == [e.Save(7, FIRST, passed(5))]
    script.step(e.Lost("d0", "gone"), device("d1"))
    assert script.task("d1").configs == (SECOND,)
    assert script.step(e.Replied("d0", number, p.Measured(CASE, SECOND, passed(4)))) == []


def test_a_trial_waits_for_its_compile_and_shares_its_failure():
    script = Script()
    script.step(compiler("c0"))
    script.open_study(configs=1)
    build = Build("b", "backend", b"")
    assert script.reply("d0", p.CompileNeeded(KERNEL.kernel, FIRST, build)) == [e.Send("c0", 4, p.Compile((build,)))]
    failure = Outcome(Status.COMPILE_ERROR, "simulated")
    save, conclude, _ = script.reply("c0", p.Built("b", failure))
    assert save == e.Save(7, FIRST, failure)
    assert conclude.study.winner is None


def test_a_failure_on_an_unproven_device_is_not_stored_until_another_agrees():
    script = Script()
    script.open_study(configs=1)
    script.step(device("d1"))
    (send,) = script.reply("d0", p.Measured(CASE, FIRST, WRONG))
    assert (send.worker, send.task.configs) == ("d1", (FIRST,))
    assert script.reply("d1", p.Measured(CASE, FIRST, WRONG))[0] == e.Save(7, FIRST, WRONG)


def test_winners_that_fail_together_are_revoked():
    script = Script()
    study = script.open_study(configs=1, scope=p.Scope.CALLS)
    script.reply("d0", p.Measured(CASE, FIRST, passed(5)))
    script.reply("d0", decided(FIRST))
    assert script.task("d0").winners == {KERNEL: FIRST}
    failure = p.Confirmed("wrong")
    assert script.reply("d0", failure) == [e.Report(TARGET, CASE, failure), e.Conclude(study), e.AskPool()]
    assert study.winner is None


def test_a_sweep_cancels_its_work_at_the_deadline_and_does_not_wait_for_the_pool():
    script = Script(kind=JobKind.SWEEP, budget=10)
    study = script.open_study()
    assert script.step(e.Tick(10.5)) == [e.Cancel("d0", 3), e.Conclude(study), e.AskPool()]
    assert script.step(e.PoolStatus(settled=False)) == [e.EndJob()]


def test_a_host_with_no_device_ends_the_job_at_once():
    script = Script()
    assert script.step(e.Tick(0)) == [e.AskPool()]
    status = e.PoolStatus(settled=True, unusable={"d0": "no driver"})
    assert script.step(status) == [e.EndJob(("this host has no usable device\n  d0: no driver",))]


def test_a_cluster_is_given_time_to_bring_the_device_that_was_asked_for():
    script = Script(elastic=True, arch=("sm_90",), wait=30)
    status = e.PoolStatus(settled=True, found=[TARGET])
    assert script.step(e.Tick(1), status) == [e.Tell("waiting up to 30 s for sm_90 (see --wait)")]
    assert script.step(e.Tick(29), status) == []
    message = "the cluster has no device that matches sm_90; it has Simulated (sim)"
    assert script.step(e.Tick(30), status) == [e.EndJob((message,))]


def test_a_target_is_given_up_once_it_has_been_without_a_device_for_the_whole_wait():
    script = Script(elastic=True, wait=30)
    script.open_study()
    assert script.step(e.Tick(1), e.Lost("d0", "gone"), SETTLED) == []
    script.step(e.Tick(20), device("d1"))
    assert script.step(e.Tick(21), e.Lost("d1", "gone"), SETTLED) == []
    assert script.step(e.Tick(50), SETTLED) == []
    assert script.step(e.Tick(51)) == [e.AskPool()]
    assert script.step(SETTLED) == [e.EndJob(("no Simulated is left to finish the job",))]


@pytest.mark.parametrize("limit", [{}, dict(wait=5000), dict(budget=5000)])
def test_a_busy_device_is_waited_for_until_the_users_own_limit(limit):
    never_had = Script(elastic=True, **limit)
    busy = e.PoolStatus(settled=True, busy=["the H100 GPU"])
    has_yielded = Script(elastic=True, **limit)
    has_yielded.open_study()
    present = e.PoolStatus(settled=True, present=[TARGET])
    has_yielded.step(e.Tick(0), e.Lost("d0", "given back"), present)
    for script, status in ((never_had, busy), (has_yielded, present)):
        assert script.step(e.Tick(4999), status) == []
        ends = [each for each in script.step(e.Tick(5000), status) if isinstance(each, e.EndJob)]
        assert ["stayed busy" in end.unavailable[0] for end in ends] == ([True] if limit else [])


def test_the_wait_for_a_missing_device_starts_when_nodes_stop_coming():
    script = Script(elastic=True)
    assert script.step(e.Tick(500), e.PoolStatus(settled=True, growing=True)) == []
    assert script.step(e.Tick(559), SETTLED) == [e.Tell("waiting up to 60 s for a device (see --wait)")]
    assert script.step(e.Tick(560), SETTLED) == [e.EndJob(("the cluster has no usable device",))]


def test_a_node_without_nvcc_compiles_for_triton_alone():
    full = Fields(python="3.11", torch="2.11+cu128", triton="3.6", tilelang="0.1", nvcc="12.8")
    target = Target("H100", "sm_90", full)
    bare = p.Hello("host", "cache", Fields(python="3.11", torch="2.11+cpu", triton="3.6", tilelang="0.1"), "cpu")
    assert can_compile_for(bare, target) and backends_beyond(bare, target) == {"tilelang"}
    for unlike in (dict(triton="3.7"), dict(python="3.12")):
        assert not can_compile_for(dataclasses.replace(bare, toolchain=Fields({**bare.toolchain, **unlike})), target)

    queue = CompileQueue(budgeted=False)
    for backend in ("tilelang", "triton"):
        queue.prefetch(
            mock.Mock(build=mock.Mock(id=backend, backend=backend), group_size=1, config=FIRST, kernel=backend)
        )
    assert queue.take(idle=1, coming=0, now_s=0, but_for={"tilelang"}) == ()
    queue.leave_to_devices({"tilelang"})
    assert [build.id for build in queue.take(idle=1, coming=0, now_s=0, but_for={"tilelang"})] == ["triton"]


@pytest.mark.parametrize("kind", JobKind)
def test_a_broken_workload_is_reported_by_any_job(kind):
    script = Script(kind=kind)
    script.step(device("d0"))
    error = p.WorkloadError(CASE, "no such module")
    assert script.reply("d0", error)[0] == e.Report(TARGET, CASE, error)


def test_the_cases_that_are_dropped_after_two_deaths_are_named():
    cases = [Case("a:work", Fields(N=size)) for size in range(3)]
    script = Script(cases)
    script.step(device("d0"))
    script.reply("d0", signature("a:work"))
    script.reply("d0", p.WorkloadError(cases[0], "killed", deadly=True))
    *reports, _ = script.reply("d0", p.WorkloadError(cases[1], "killed", deadly=True))
    assert [report.case for report in reports] == cases[1:]


def test_three_errors_in_a_row_retire_a_worker():
    script = Script()
    script.step(device("d0"))
    error = p.WorkerError("disk full")
    for _ in range(2):
        assert [type(each) for each in script.reply("d0", error)] == [e.Send]
    assert script.reply("d0", error) == [e.Retire("d0", "disk full"), e.AskPool()]


def test_a_workload_that_is_given_up_after_its_task_was_answered_does_not_stall_discovery():
    other = Case("b:work", Fields(N=1))
    script = Script([other, CASE], kind=JobKind.SWEEP)
    script.step(device("d0"))
    script.reply("d0", signature(other.workload))
    script.reply("d0", signature(CASE.workload))
    script.reply("d0", discovered(other))
    error = p.WorkerError("killed")
    script.reply("d0", error)
    script.reply("d0", error)
    report, opening = script.reply("d0", discovered(CASE), error)
    assert report.finding.message == "a:work: killed"
    assert opening == e.Open(TARGET, [discovered(other), discovered(CASE)])


def lose_a_trial(machine, state, study):
    machine.workers.assignments["d0"].trials.popitem()


def queue_a_trial_twice(machine, state, study):
    state.retries.add(study.pending[FIRST])


def idle_a_busy_worker(machine, state, study):
    machine.workers.idle["d0"] = machine.workers.by_name["d0"]


def miscount_discovery(machine, state, study):
    state.discovery.running += 1


def queue_a_final_too_early(machine, state, study):
    state.finals.add(study)


def forget_to_wake_a_study(machine, state, study):
    study.drop(FIRST)
    study.drop(SECOND)


@pytest.mark.parametrize(
    ("corrupt", "rule"),
    [
        (lose_a_trial, "exactly one place"),
        (queue_a_trial_twice, "exactly one place"),
        (idle_a_busy_worker, "an idle worker has no task"),
        (miscount_discovery, "discovery counts"),
        (queue_a_final_too_early, "no final queued"),
        (forget_to_wake_a_study, "is to be asked"),
    ],
)
def test_the_invariant_check_notices_a_corrupted_state(corrupt, rule):
    script = Script()
    study = script.open_study()
    corrupt(script.machine, script.machine.targets[TARGET], study)
    with pytest.raises(BrokenInvariant, match=rule):
        script.machine.check_invariants()


class FaultyJob:
    """Plays the driver, the planner and the workers of one random job, and makes things go wrong at random."""

    MOST_STEPS = 20_000

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.fault_rate = rng.choice([0, 0.03, 0.15])
        self.budget_s = rng.choice([None, None, 1, 5])
        self.scope = rng.choice([p.Scope.DIRECT, p.Scope.CALLS])
        self.space = Listed(grid(x=range(rng.randint(1, 6))))
        self.shares_cache = rng.random() < 0.5
        self.failing_workload = rng.choice([None, None, "b:work"])  # Most of its tasks meet a worker error.
        workloads = ["a:work", "b:work"][: rng.randint(1, 2)]
        cases = [Case(workload, Fields(N=size)) for workload in workloads for size in range(rng.randint(1, 3))]
        self.script = Script(cases, rng.choice(list(JobKind)), elastic=True, budget=self.budget_s)
        self.earlier = EARLIER[: rng.randint(0, 2)]
        self.broken_case = rng.choice([None, None, cases[0], EARLIER[0]])  # No config passes it.
        self.doubt_rate = rng.choice([0, 0, 0.1, 0.5])
        self.ids = itertools.count()
        self.events = []  # for the next step
        self.unsent = {}  # the replies that each live worker has yet to give
        self.delivered = []
        self.compiled = set()
        self.studies = []
        self.to_measure = set()  # each search's id with each config that it has no stored result for
        self.may_vet = set()  # the same for earlier cases
        self.passed = set()  # each case with each config that has passed it
        self.saved = collections.Counter()
        self.concluded = collections.Counter()
        self.ending = None
        for kind in ["device"] * rng.randint(1, 3) + ["compiler"] * rng.randint(0, 2):
            self.join(kind)

    def goes_wrong(self, rarity=1):
        return self.rng.random() < self.fault_rate / rarity

    def join(self, kind):
        name = f"{kind}-{next(self.ids)}"
        cache = "shared" if self.shares_cache else name
        self.unsent[name] = collections.deque()
        self.events.append(device(name, cache=cache) if kind == "device" else compiler(name, cache))

    def replace(self, worker):
        del self.unsent[worker]
        self.join(worker.partition("-")[0])

    def run(self):
        for step in range(self.MOST_STEPS):
            self.gather_events()
            events, self.events = self.events, []
            for instruction in self.script.step(e.Tick(0.05 * step), *events):
                self.perform(instruction)
            if self.ending is not None:
                return
        pytest.fail("the job does not end")

    def gather_events(self):
        for replies in self.unsent.values():
            while replies and self.rng.random() < 0.6:
                self.delivered.append(replies.popleft())
                self.events.append(self.delivered[-1])
        if self.delivered and self.goes_wrong():
            self.events.append(self.rng.choice(self.delivered[-5:]))
        if self.goes_wrong(rarity=5):
            lost = self.rng.choice(list(self.unsent))
            late_replies = self.unsent[lost]
            self.events += [e.Lost(lost, "simulated"), *late_replies]
            self.replace(lost)

    def perform(self, instruction):
        match instruction:
            case e.Send(worker, number, task):
                self.unsent[worker] += [e.Replied(worker, number, reply) for reply in self.replies(task)]
            case e.Cancel(worker, number):
                self.unsent[worker] = collections.deque([e.Replied(worker, number, p.Done())])
            case e.Retire(worker) if worker in self.unsent:
                self.replace(worker)
            case e.Open(target, found, None) if self.earlier:
                self.events.append(e.EarlierCasesWanted(target, list(map(p.Discover, self.earlier))))
            case e.Open(target, found):
                self.studies = self.plan(found)
                self.events.append(e.Opened(target, self.studies))
            case e.Save(search, config, first=True):
                self.saved[search, config] += 1
            case e.Conclude(study):
                self.concluded[study] += 1
            case e.AskPool():
                self.events.append(SETTLED)
            case e.EndJob():
                self.ending = self.ending or instruction

    def plan(self, found):
        """Cases of one size share a key. If they call several kernels, all of them share another."""
        cases_by_key = collections.defaultdict(list)
        for each in found:
            cases_by_key[p.KernelKey("own", Key(each.pinned_case.case.params))].append(each)
            if self.scope is p.Scope.CALLS:
                cases_by_key[p.KernelKey("shared", Key())].append(each)
        family = self.rng.choice([None, "family"])
        return [self.study(kernel_key, cases, family) for kernel_key, cases in cases_by_key.items()]

    def study(self, kernel_key, cases, family):
        plan = StudyPlan(kernel_key, self.space, default=self.rng.choice([None, FIRST]))
        others = [case_search(next(self.ids), kernel_key, discovered(case)) for case in self.earlier]
        for other in others:
            other.former_passes = [FIRST]
            self.may_vet.update((other.id, config) for config in self.space)
        if self.rng.random() < 0.25:
            stored = {config: TrialSummary(Status.OK, 10.0, "events", stored=True) for config in self.space}
            plan = dataclasses.replace(plan, mode=StudyMode.RECHECK, incumbent=Winner(FIRST, (), verified=True))
            study = Study(
                plan,
                [case_search(next(self.ids), kernel_key, each, stored) for each in cases],
                None,
                EarlierCases(others),
            )
            study.plan_revalidations()
            return study
        strategy = self.rng.choice([Strategy, RandomStrategy])(self.space, {})
        strategy.family = family
        searches = [case_search(next(self.ids), kernel_key, each) for each in cases]
        self.to_measure.update((search.id, config) for search in searches for config in self.space)
        return Study(plan, searches, strategy, EarlierCases(others))

    def replies(self, task):
        replies = list(self.answers(task))
        workload = p.workload_of(task)
        kept = self.rng.randint(0, len(replies))
        if self.goes_wrong() or (workload and workload == self.failing_workload and self.rng.random() < 0.7):
            replies[kept:] = [p.WorkerError("simulated", fatal=self.rng.random() < 0.1)]
        elif workload and self.goes_wrong(rarity=10):
            replies[kept:] = [p.WorkloadError(case_of(task), "simulated", deadly=True)]
        return [*replies, p.Done()]

    def answers(self, task):
        match task:
            case p.Inspect():
                yield signature(task.case.workload)
            case p.Discover():
                yield discovered(task.case, self.scope)
            case p.Compile():
                for build in task.builds:
                    if self.goes_wrong():
                        yield p.Built(build.id, Outcome(Status.COMPILE_ERROR))
                    else:
                        self.compiled.add(build.id)
                        yield p.Built(build.id, usable=not self.goes_wrong(), artifact=b"" if task.ship else None)
            case p.Measure():
                yield from (self.trial(task, config) for config in task.configs)
            case p.Final():
                rejected = [config for config in task.finalists if self.goes_wrong()]
                yield from (p.Measured(case_of(task), config, self.failure()) for config in rejected)
                left = [config for config in task.finalists if config not in rejected]
                yield decided(left[-1], len(task.pinned_cases), task.default) if left else p.Decided(None)
            case p.Confirm():
                yield p.Confirmed(
                    "simulated" if self.goes_wrong() else None, defaults_are_faster=self.rng.random() < 0.3
                )

    def trial(self, task, config):
        if not task.compile_here and (config.text not in self.compiled or self.goes_wrong()):
            return p.CompileNeeded(task.kernel_key.kernel, config, Build(config.text, "backend", b""), group_size=2)
        if self.goes_wrong(rarity=3):
            return p.Measured(case_of(task), config, outcome=None)
        if self.rng.random() < self.doubt_rate:
            return p.Measured(case_of(task), config, Outcome(Status.ERROR, "disk full"), may_be_workers_fault=True)
        if self.goes_wrong() or case_of(task) == self.broken_case:
            return p.Measured(case_of(task), config, self.failure())
        self.passed.add((case_of(task), config))
        return p.Measured(case_of(task), config, passed(10 + config["x"] / 10))

    def failure(self):
        return Outcome(self.rng.choice([Status.WRONG, Status.CRASHED, Status.TIMEOUT]))


def case_of(task):
    if isinstance(task, p.Final):
        return task.pinned_cases[0].case
    return task.pinned_case.case if isinstance(task, p.Measure | p.Confirm) else task.case


@pytest.mark.parametrize("first_seed", range(0, 400, 100))
def test_whatever_goes_wrong_the_job_ends_and_no_trial_is_saved_twice(first_seed):
    for seed in range(first_seed, first_seed + 100):
        print("seed", seed)  # A failure shows the last.
        job = FaultyJob(seed)
        job.run()
        assert set(job.saved.values()) <= {1}
        assert job.saved.keys() <= job.to_measure | job.may_vet
        assert job.ending == e.EndJob()
        assert job.concluded == collections.Counter(job.studies)
        assert all(study.phase is Phase.CLOSED for study in job.studies)
        assert len(job.saved) == sum(study.effort.measured for study in job.studies)
        if not job.fault_rate and not job.doubt_rate and job.budget_s is None and job.failing_workload is None:
            assert job.saved.keys() >= job.to_measure
            for study in job.studies:
                if any(each.case != job.broken_case for each in study.searches):
                    live = [case for case in job.earlier if case != job.broken_case]
                    assert all((case, study.winner.config) in job.passed for case in live) and study.winner
