"""How the driver and the store scale, with simulated workers. Needs no GPU."""

import argparse
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from simulation import simulate

from tunefleet.api.queries import best_in
from tunefleet.db.database import Database

CONFIGS = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1_000_000)
    shapes = parser.parse_args().trials // CONFIGS
    with tempfile.TemporaryDirectory() as folder:
        one, many = (simulate(f"{folder}/{n}.db", 64, configs=CONFIGS, devices=n)[0].now_s for n in (1, 64))
        print(f"64 devices finish {one / many:.1f} times sooner than one (64,000 trials, simulated clock)", flush=True)
        took = []
        for count in (shapes // 10, shapes):
            store = f"{folder}/{count}-shapes.db"
            started = time.perf_counter()
            measured = simulate(store, count, configs=CONFIGS, devices=64)[1].measured
            took.append(time.perf_counter() - started)
            print(f"{measured:,} trials in {took[-1]:.1f} s: {measured / took[-1]:,.0f} a second", flush=True)
        print(f"ten times the trials took {took[1] / took[0]:.1f} times as long")
        started = time.perf_counter()
        reused = simulate(store, shapes, configs=CONFIGS, devices=64)[1].reused
        print(f"the finished job run again reused {reused:,} trials in {time.perf_counter() - started:.1f} s")
        print(
            f"peak memory {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB, simulated workers included"
        )
        with Database(store) as database:
            for match, offset in (("exact", 0), ("nearest", 3)):
                times = []
                for index in range(1, shapes, max(1, shapes // 40)):
                    started = time.perf_counter()
                    (answer,) = best_in(database, "kernel", dict(N=16 * index + offset), None, "default")
                    times.append(time.perf_counter() - started)
                    assert answer.match == match
                print(f"best on an open store, {match}: median {1e3 * statistics.median(times):.1f} ms")


if __name__ == "__main__":
    main()
