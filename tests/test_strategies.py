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


def guided(space=SPACE, known=None, limit=None, family=None, seed=0, hints=(), **options):
    return GuidedStrategy(space, known or {}, hints, limit, seed, family=family or Family(), position=(5.0,), **options)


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


def test_another_devices_trials_cost_one_guess_and_do_not_steer_the_search():
    def search_after(other_device):
        family = Family()
        family.add_stored(1, (5.0,), other_device, remoteness=1)
        return drive(guided(family=family, limit=64))

    reversed_times = {config: 1 / bowl(config) for config in SPACE}
    their_winner = min(reversed_times, key=reversed_times.get)
    asked = search_after(reversed_times)
    assert asked == search_after({their_winner: 1.0})
    assert asked[0] == their_winner and min(map(bowl, asked)) == 1


@pytest.mark.parametrize("seed", range(5))
def test_guided_leaves_a_wide_region_that_is_good_for_a_narrow_one_that_is_better(seed):
    space = tunefleet.grid(a=range(1, 17), b=range(1, 17), c=[1, 2, 4, 8], shared=[False, True])

    def cost(config):
        wide = 1.5 + math.log(config["a"] / 3) ** 2 / 9 + math.log(config["b"] / 3) ** 2 / 9
        narrow = 1 + 2 * math.log(config["a"] / 12) ** 2 + 2 * math.log(config["b"] / 12) ** 2
        return (narrow if config["shared"] else wide) * config["c"] ** 0.05

    asked = drive(guided(space, seed=seed, hints=[Config(a=3, b=3, c=1, shared=False)]), cost)
    assert min(map(cost, asked)) == 1 and len(asked) < space.size / 8


@pytest.mark.parametrize("seed", range(5))
def test_guided_finds_a_best_config_at_the_edge_of_those_that_fail(seed):
    space = tunefleet.grid(m=[2**n for n in range(4, 12)], n=[2**n for n in range(4, 12)], stages=[1, 2, 4, 8])

    def cost(config):
        fits = config["m"] * config["n"] * config["stages"] <= 64 * 64 * 4  # Most of the space does not.
        return 1 / config["m"] + 1 / config["n"] + 0.02 / config["stages"] if fits else None

    asked = drive(guided(space, seed=seed), cost)
    assert min(filter(None, map(cost, asked))) == min(filter(None, map(cost, space)))


def test_shapes_that_share_a_model_do_not_all_settle_in_one_wrong_region():
    landscape = replay.read(ROOT / "benchmarks/landscapes/gemm_h100.csv.gz")
    for seed in range(3):
        results = replay.replay(landscape, "joint", 32, seed)
        assert geomean(landscape.slowdown(result["key"], result["config"]) for result in results) < 1.02


@pytest.mark.parametrize(
    "space",
    [
        [dict(a=1)],
        [dict(a=n) for n in range(-20, 20)] + [dict(b="x"), dict(a=None, b=(1, 2))],
        tunefleet.grid(a=[0.1, 0.5, 9.5, 1e30], b=range(0, 500, 7), c=[True, False, "1", 1.5]),
    ],
)
def test_guided_spends_its_trials_in_a_space_of_any_values(space):
    space = as_space(space)
    asked = drive(guided(space, limit=40), lambda config: 1 + len(config.text))
    assert len(set(asked)) == len(asked) == min(40, space.size)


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
