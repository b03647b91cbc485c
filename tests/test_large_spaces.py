"""Spaces that are too large to list: `where` in bulk, sums, and what a search of one may claim."""

import dataclasses
import functools
import json
import pickle
import random

import pytest
from simulation import SimulatedPool, simulate

import tunefleet
from tunefleet import grid
from tunefleet.api import results
from tunefleet.model import Basis, Case, Config, Fields, Key, Outcome, Status, Timing
from tunefleet.runtime.tunable import TunableCall
from tunefleet.scheduler.driver import JobOutcome
from tunefleet.scheduler.job_spec import JobSpec
from tunefleet.scheduler.options import Options
from tunefleet.search_spaces import sifting, strategy
from tunefleet.search_spaces.released import released_digest
from tunefleet.search_spaces.space import Joined, Listed, as_space
from tunefleet.workers import protocol as p
from tunefleet.workers.execution.pinning import Spaces

SMALL = grid(a=range(6), kind=["x", (1, 2), None], b=range(5), c=[True, 1])
MILLION = grid(a=range(100), b=range(100), c=range(100))
HUGE = grid(**{name: range(100) for name in "abcdefghij"})


def sift(space, where):
    return sifting.sift(space, where, keep_alive=lambda: None)


def assert_has_just(space, wanted, among):
    for each in (space, pickle.loads(pickle.dumps(space))):
        assert list(each) == wanted and each.size == len(wanted) and each.digest == space.digest
        assert {each[index] for index in range(each.size)} == set(wanted)
        assert {config for config in among if each.find(config) == config} == set(wanted)
    for name, values in Listed(wanted).values.items():
        assert sorted(map(repr, space.values[name])) == sorted(map(repr, values))


@pytest.mark.parametrize("block", [4, 1024])
@pytest.mark.parametrize(
    "where",
    [
        lambda c: True,
        lambda c: False,
        lambda c: c["b"] > 2 and c["a"] != 1,
        lambda c: c["c"] is True if c["a"] % 2 else c.get("kind") == (1, 2) and c.get("other", 1),
        lambda c: "b" in c and len(c) == 4 and c["b"] == 1,
        lambda c: c["b"] and tuple(c.values())[2] == 2,
        lambda c: (lambda a, b, **rest: a == b)(**c),
        lambda c: dict(c)["a"] == 1 or {**c}["b"] == 1 or (c | {})["kind"] is None,
        lambda c: c in (dict(a=5, kind="x", b=4, c=1), SMALL[7]),
        lambda c: '"b": 3' in json.dumps(c),
        functools.cache(lambda c: c["a"] < c["b"]),
    ],
)
def test_sifting_keeps_what_asking_one_by_one_would(where, block, monkeypatch):
    monkeypatch.setattr(sifting, "_BLOCK", block)
    assert_has_just(sift(SMALL, where).space, list(filter(where, SMALL)), among=SMALL)


def test_a_config_on_which_where_raises_is_left_for_its_trial_to_report():
    assert sift(SMALL, lambda c: 1 / c["b"] == 1).space.values["b"] == [0, 1]


@pytest.mark.parametrize("seed", range(12))
def test_a_sum_has_each_config_once_and_in_order(seed, monkeypatch):
    monkeypatch.setattr(sifting, "_BLOCK", 4)
    rng = random.Random(seed)

    def part():
        axes = {name: rng.sample(range(4), 3) for name in rng.sample("abc", rng.choice([2, 3, 3, 3]))}
        return grid(**axes) if rng.random() < 0.7 else Listed(rng.sample(list(grid(**axes)), 4))

    def where(config):
        return config.get("c") != 2 and (config.get("a") or config.get("b"))

    parts = [part() for _ in range(4)]
    listed = Listed(config for each in parts for config in each)
    assert_has_just(Joined(parts), list(listed), among=listed)
    assert_has_just(sift(Joined(parts), where).space, list(filter(where, listed)), among=listed)
    assert released_digest(Joined(parts)) == listed.digest


def test_a_large_sum_reads_as_a_list_and_is_not_listed():
    first, last = dict(a=-1), dict(a=0, b=0, c=1)
    total = [first] + MILLION + [last]
    total += grid(a=[7])
    total.append(first)
    assert len(total) == 10**6 + 4 and total[0] is total[-1] is first and next(iter(total)) is first
    assert total[1:3] == [MILLION[0], MILLION[1]] and last in total and as_space(total).size == 10**6 + 2
    assert SMALL + [first] == [*SMALL, first] and type([first] + SMALL) is list
    shifted = grid(**{name: range(1, 101) for name in HUGE.axes})
    both = as_space(HUGE + shifted)
    assert HUGE and both.size == 2 * 10**20 - 99**10 and both.find(both[both.size - 1]) == shifted[10**20 - 1]


def test_a_large_grid_is_sifted_kept_whole_or_drawn_from():
    calls = []
    exact = sift(HUGE, lambda c: calls.append(1) or (c["j"] == 99 and c["a"] > 89)).space
    assert exact.size == 10**17 and len(calls) < 1000 and next(iter(exact)) == {**HUGE[0], "a": 90, "j": 99}
    calls.clear()
    assert sift(MILLION, lambda c: calls.append(1) or sum(c.values()) % 10) == (MILLION, False) and len(calls) < 1000


def test_a_grid_that_can_be_neither_sifted_nor_searched_is_drawn_from(monkeypatch):
    monkeypatch.setattr(sifting, "_ENOUGH_DRAWN", 5)
    space, is_drawn = sift(HUGE, lambda c: sum(c.values()) == 350)
    assert is_drawn and [sum(config.values()) for config in space] == [350] * 5


def test_keys_share_a_sifted_space_unless_where_tells_them_apart():
    @tunefleet.tunable(MILLION, key=lambda m, n: dict(M=m, N=n), where=lambda c, N: c["a"] == N)
    def kernel(m, n, *, config): ...

    spaces = Spaces(None)
    calls = [TunableCall(kernel, sizes, {}) for sizes in [(1, 98), (2, 98), (1, 99)]]
    one, same, other = (spaces.allowed(call, p.KernelKey("kernel", call.key)).space for call in calls)
    assert one is same and other.values["a"] == [99]
    assert next(spaces.first_configs(calls[2], p.KernelKey("kernel", calls[2].key))) == dict(a=99, b=0, c=0)


def test_exhaustive_tries_every_allowed_config_and_refuses_an_endless_space(write):
    write("""
        import tunefleet
        space = tunefleet.grid(B=[16, 64, 128], a=range(200), b=range(100))
        allowed = (dict(B=16, a=0, b=0), dict(B=128, a=199, b=0), dict(B=1))
        @tunefleet.tunable(lambda N: space + [dict(B=1)] if N else tunefleet.grid(**dict.fromkeys("abcdefghij", range(100))),
                           key=lambda n: dict(N=n), where=lambda c, N: not N or c in allowed)
        def kernel(n, *, config): return n
        @tunefleet.workload(kernel, reference=lambda n: n)
        def work(N): return (N,)
    """)
    result = tunefleet.tune("work.py:work", [dict(N=0), dict(N=1)], strategy="exhaustive")
    assert sorted(trial.config["B"] for trial in result.cases[0].trials) == [1, 16, 128]
    (refusal,) = result.findings
    assert refusal.kind == "broken" and f"{10**20:,} configs, and the limit is 10,000,000" in refusal.message


def run_job(info, where=lambda config: True, **options):
    """A simulated job on one kernel. Returns how many trials it ran, its study and its findings."""

    def timing(config):
        return Timing(1.0 + sum(config.values()), 0.0, 8, "events")

    class Pool(SimulatedPool):
        def answer(self, worker, task):
            match task:
                case p.Discover(case):
                    replies = [p.Discovered(p.PinnedCase(case), (info,), Basis(case.params, "", "", "ref", Fields()))]
                case p.Measure(pinned):
                    outcomes = {each: Outcome(Status.OK, timing=timing(each)) for each in filter(where, task.configs)}
                    replies = [p.Measured(pinned.case, each, outcomes.get(each)) for each in task.configs]
                case p.Final():
                    replies = [
                        p.Decided(task.finalists[0], (p.Round({each: timing(each) for each in task.finalists}),))
                    ]
                case _:
                    replies = [self.signature(task.case)]
            return [(0.01, reply) for reply in replies]

    spec = JobSpec([Case("work:work", Fields(N=1))])
    _, recorder, (study,) = simulate(None, 0, Pool, Options(**options), spec, configs=0)
    return recorder.measured, study, results.findings_of(JobOutcome([study]), spec)


def info_of(space, **more):
    return p.KernelInfo(p.KernelKey("lib:kernel", Key(N=1)), "1:0", space, None, **more)


@pytest.mark.parametrize("declared", [grid(a=range(9), b=range(9)), Joined([grid(a=range(9)), Listed([Config(a=20)])])])
def test_a_search_that_the_first_release_finished_stays_finished(declared):
    as_released = info_of(Listed(declared) if isinstance(declared, Joined) else declared)

    def where(config):
        return config["a"] % 2 == 0

    today = info_of(sift(declared, where).space, declared=declared)
    assert run_job(as_released, where, strategy="random", trials=4)[0] == 4
    measured, study, _ = run_job(today, where, strategy="random", trials=4)
    assert measured == 0 and not study.decided_now


def test_a_search_that_gave_up_says_so_and_is_resumed(monkeypatch):
    space = grid(a=range(300))

    def where(config):
        return config["a"] in (0, 299)

    monkeypatch.setattr(strategy, "MAX_DROPS_IN_A_ROW", 10)
    monkeypatch.setattr("tunefleet.scheduler.state.target._LEAST_QUEUED", 1)
    measured, study, findings = run_job(info_of(space), where, strategy="exhaustive", trials=5)
    assert (measured, study.winner.signature, [each.kind for each in findings]) == (1, None, ["unfinished"])

    with monkeypatch.context() as as_released:  # It gave up on any search, and signed it as finished.
        as_released.setattr(strategy.Strategy, "ask", lambda *arguments: [])
        assert run_job(info_of(space), where, strategy="exhaustive")[1].winner.signature is not None
    assert run_job(info_of(sift(space, where).space, declared=space), where, strategy="exhaustive")[0] == 1
    assert run_job(dataclasses.replace(info_of(space), fingerprint="1:1"), where, strategy="exhaustive")[0] == 2


def test_a_search_among_drawn_configs_says_so_and_never_counts_as_whole():
    _, study, findings = run_job(info_of(Listed([HUGE[1], HUGE[2]]), declared=HUGE, is_drawn=True))
    assert study.winner.signature == study.plan.search_signature and study.plan.admits(HUGE[3])
    assert "among 2 random allowed configs" in findings[0].message
