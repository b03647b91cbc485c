import math
import pickle

import pytest
import replay
from conftest import ROOT

import tunefleet
from tunefleet.model import Config, geomean
from tunefleet.search_spaces.guided import Family, GuidedStrategy
from tunefleet.search_spaces.space import as_space
from tunefleet.search_spaces.strategy import Capacity, RandomStrategy, Strategy

SPACE = tunefleet.grid(a=[2**n for n in range(10)], b=range(1, 11), kind=["x", "y", None])


def bowl(config):
    return 1 + (math.log2(config["a"]) - 7) ** 2 / 9 + (config["b"] - 2) ** 2 / 9 + (config["kind"] != "y")


def guided(space=SPACE, known=None, limit=None, family=None, seed=0, **options):
    return GuidedStrategy(space, known or {}, (), limit, seed, family=family or Family(), position=(5.0,), **options)


def drive(strategy, cost=bowl, capacity=Capacity()):  # noqa: B008
    asked = []
    while batch := strategy.ask(16, capacity):
        asked += batch
        for config in batch:
            strategy.tell(config, cost(config))
    return asked


def test_a_grid_is_indexed_as_it_is_listed():
    assert [SPACE[index] for index in range(300)] == list(SPACE) == list(pickle.loads(pickle.dumps(SPACE)))
    assert len(as_space([dict(a=1), dict(a=1), dict(a=True)] + tunefleet.grid(a=[1, 2])).digest) == 32
    assert as_space([dict(a=1), dict(a=1), dict(a=True)]).size == 2


@pytest.mark.parametrize("make", [Strategy, RandomStrategy, lambda *a: guided(*a[:2], limit=a[3])])
def test_stored_trials_count_toward_the_limit_and_are_not_asked_again(make):
    known = {SPACE[0]: 1.0, SPACE[1]: None}
    asked = drive(make(SPACE, known, (), 40))
    assert len(set(asked)) == len(asked) == 38 and not known.keys() & set(asked)


@pytest.mark.parametrize("make", [lambda seed: RandomStrategy(SPACE, {}, (), 40, seed), lambda seed: guided(seed=seed)])
def test_a_seed_fixes_the_search(make):
    assert drive(make(1)) == drive(make(1)) != drive(make(2))


def test_guided_finds_the_optimum_and_stops_by_itself():
    asked = drive(guided())
    assert min(map(bowl, asked)) == 1 and len(asked) < 120


def test_guided_starts_from_what_the_store_knows():
    family = Family()
    family.add_stored(1, (6.0,), {config: bowl(config) for config in SPACE}, remoteness=1)
    assert bowl(guided(family=family).ask(4, Capacity())[0]) == 1


def test_a_widened_space_has_its_new_values_tried():
    known = {config: bowl(config) for config in drive(guided())}
    wider = tunefleet.grid(a=[2**n for n in range(10)], b=range(1, 11), kind=["x", "y", None, "new"])
    assert Config(a=128, b=2, kind="new") in drive(guided(wider, known))


@pytest.mark.parametrize(("seconds", "exhausts"), [(0.001, True), (1.0, False)])
def test_auto_exhausts_a_space_only_when_that_is_cheap(seconds, exhausts):
    assert (len(drive(guided(may_exhaust=True), capacity=Capacity(16, seconds))) == 300) == exhausts


def test_a_grid_of_a_trillion_points_is_searched_without_being_listed():
    huge = tunefleet.grid(**{name: range(1, 101) for name in "abcdef"})

    def cost(config):
        return 1 + sum(math.log(value / 20) ** 2 for value in config.values())

    modelled, drawn = (
        min(map(cost, drive(s, cost))) for s in (guided(huge, limit=96), RandomStrategy(huge, {}, (), 96))
    )
    assert huge.size == 10**12 and modelled < drawn


def test_guided_beats_random_on_a_recorded_landscape():
    landscape = replay.read(ROOT / "benchmarks/landscapes/attention_h100.csv.gz")
    results = {name: replay.replay(landscape, "joint", 32, 0, name) for name in ("guided", "random")}
    slowdown = {
        name: geomean(landscape.slowdown(r["key"], r["config"]) for r in rows) for name, rows in results.items()
    }
    assert slowdown["guided"] < 1.03 < slowdown["random"] and {r["trials"] for r in results["guided"]} == {32}
