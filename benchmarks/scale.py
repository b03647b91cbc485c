"""How the driver and the store scale: one large job on simulated workers, and a year of nights. Needs no GPU."""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import year
from old_store import Size
from simulation import simulate

from tunefleet.api.queries import best_in
from tunefleet.db.database import Database

CONFIGS = 1000  # of each shape
DEVICES = 64
LOOKUPS = 40


def time_more_devices(folder: str) -> None:
    one, _, _ = simulate(f"{folder}/1.db", 64, configs=CONFIGS, devices=1)
    many, _, _ = simulate(f"{folder}/{DEVICES}.db", 64, configs=CONFIGS, devices=DEVICES)
    speedup = one.now_s / many.now_s
    print(f"{DEVICES} devices finish {speedup:.1f} times sooner than one (64,000 trials, simulated clock)", flush=True)


def time_new_job(store: str, shapes: int) -> float:
    started = time.perf_counter()
    _, recorder, _ = simulate(store, shapes, configs=CONFIGS, devices=DEVICES)
    took_s = time.perf_counter() - started
    print(f"{recorder.measured:,} trials in {took_s:.1f} s: {recorder.measured / took_s:,.0f} a second", flush=True)
    return took_s


def time_finished_job(store: str, shapes: int) -> None:
    started = time.perf_counter()
    _, recorder, _ = simulate(store, shapes, configs=CONFIGS, devices=DEVICES)
    print(f"the finished job run again reused {recorder.reused:,} trials in {time.perf_counter() - started:.1f} s")


def time_lookups(store: str, shapes: int) -> None:
    with Database(store) as database:
        # The tuned sizes are the multiples of 16.
        for match, offset in (("exact", 0), ("nearest", 3)):
            times_s = []
            for index in range(1, shapes, max(1, shapes // LOOKUPS)):
                started = time.perf_counter()
                (answer,) = best_in(database, "kernel", dict(N=16 * index + offset), None, "default")
                times_s.append(time.perf_counter() - started)
                assert answer.match == match
            print(f"best on an open store, {match}: median {1e3 * statistics.median(times_s):.1f} ms")


def time_large_job(trials: int) -> None:
    shapes = trials // CONFIGS
    with tempfile.TemporaryDirectory() as folder:
        time_more_devices(folder)
        store = f"{folder}/large.db"
        small_s = time_new_job(f"{folder}/small.db", shapes // 10)
        large_s = time_new_job(store, shapes)
        print(f"ten times the trials took {large_s / small_s:.1f} times as long")
        time_finished_job(store, shapes)
        peak_mb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"peak memory {peak_mb:.0f} MB, simulated workers included")
        time_lookups(store, shapes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["job", "year"])
    parser.add_argument("--trials", type=int, default=Size.trials)
    parser.add_argument("--versions", type=int, default=Size.versions, help="of the kernel, over the year")
    parser.add_argument("--postgres", nargs=2, metavar="URL", help="two empty databases, for the year and its tenth")
    given = parser.parse_args()
    if given.only != "year":
        time_large_job(given.trials)
    if given.only != "job":
        year.measure(Size(trials=given.trials, versions=given.versions), given.postgres)


if __name__ == "__main__":
    main()
