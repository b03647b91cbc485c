"""Drives the product's own strategies and lookup over a recorded landscape. Needs no GPU."""

import argparse
import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from landscape import Landscape, read

from tunefleet.model import Key, Target, geomean, key_position
from tunefleet.reports.rules import fit_rules
from tunefleet.reports.trimming import trimmed
from tunefleet.runtime import table
from tunefleet.runtime.lookup import FAILED, Entry, Section, lookup
from tunefleet.search_spaces.guided import Family, GuidedStrategy
from tunefleet.search_spaces.space import Listed
from tunefleet.search_spaces.strategy import Capacity, RandomStrategy, Strategy

BATCH = 16


def search(landscape: Landscape, keys: list[Key], trials: int | None, seed: int, name: str) -> list[dict]:
    """One job over some shapes, from an empty store. The shapes take turns, and results arrive 16 at a time."""
    family = Family()
    strategies: dict[Key, Strategy] = {}
    for key in keys:
        arguments = (Listed(landscape.times[key]), {}, (), trials, seed)
        guided = name == "guided"
        strategies[key] = (
            GuidedStrategy(*arguments, family=family, position=key_position(key))
            if guided
            else RandomStrategy(*arguments)
        )
    turn, share = list(keys), max(BATCH // len(keys), 4)
    while True:
        batch, idle = [], 0
        while len(batch) < BATCH and idle < len(keys):
            turn.append(key := turn.pop(0))
            asked = strategies[key].ask(min(share, BATCH - len(batch)), Capacity(2 * BATCH))
            batch += [(key, config) for config in asked]
            idle = 0 if asked else idle + 1
        if not batch:
            break
        for key, config in batch:
            strategies[key].tell(config, landscape.times[key][config], landscape.compile_s[config])
    results = []
    for key, strategy in strategies.items():
        passed = {config: time_us for config, time_us in strategy.times.items() if time_us}
        results.append(dict(key=key, config=min(passed, key=passed.get, default=None), trials=len(strategy.times)))
    return results


def section_of(landscape: Landscape, keys: list[Key]) -> Section:
    """What a store holds after an exhaustive job on some shapes."""
    entries = []
    for key in keys:
        times = landscape.times[key]
        best = min((config for config in times if times[config]), key=times.get)
        slowdowns = {config.text: time_us / times[best] if time_us else FAILED for config, time_us in times.items()}
        entries.append(Entry.of(key, best, times[best], True, slowdowns))
    section = Section.of("replayed", "", Target("recorded", "recorded", Key()), None, entries, {})
    section.rules = fit_rules(section)
    return section


def unseen(landscape: Landscape, key: Key) -> dict:
    """Exports a table of all the other shapes, loads it, and looks this one up."""
    exported = table.dumps([trimmed(section_of(landscape, [other for other in landscape.times if other != key]))])
    choice = next(lookup(table.loads(exported.encode(), "replayed"), [], key), None)
    return dict(key=key, config=choice and choice.config, trials=0)


def replay(landscape: Landscape, mode: str, trials: int | None, seed: int, strategy: str = "guided") -> list[dict]:
    keys = list(landscape.times)
    if mode == "unseen":
        return [unseen(landscape, key) for key in keys]
    jobs = [keys] if mode == "joint" else [[key] for key in keys]
    return [result for job in jobs for result in search(landscape, job, trials, seed, strategy)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--mode", choices=["cold", "joint", "unseen"], default="cold")
    parser.add_argument("--strategy", choices=["guided", "random"], default="guided")
    parser.add_argument("--trials", type=int, help="for each shape; by default the search stops when gains do")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=1, help="replay this many seeds, from --seed up")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    landscape = read(options.file)
    seeds = range(options.seed, options.seed + options.seeds)
    results = [r for seed in seeds for r in replay(landscape, options.mode, options.trials, seed, options.strategy)]
    if options.json:
        print(json.dumps(results, indent=1))
    slowdowns = [landscape.slowdown(result["key"], result["config"]) for result in results]
    trials = sum(result["trials"] for result in results) / len(results)
    summary = (
        f"slowdown: geometric mean {geomean(slowdowns):.4f}, worst {max(slowdowns):.3f}; {trials:.0f} trials a shape"
    )
    print(summary, file=sys.stderr if options.json else sys.stdout)


if __name__ == "__main__":
    main()
