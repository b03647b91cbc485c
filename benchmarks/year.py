"""Times commands on a year-old store and on a tenth of it, and then prunes the large one. ``scale.py`` runs it.

Each command is a whole process, as a user would run it. Run as a script, this file is that process.
"""

import atexit
import contextlib
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
RUNS = 5
REGRESSED = 26 * 16  # a key that has an open regression in both stores
FIRST_BANNED, FIRST_ROLLED_BACK, FIRST_RETIRED = 30 * 16, 50 * 16, 90 * 16


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float
    output: str


def run(store, line, *, configs=0):
    """With ``configs``, a job runs on simulated workers whose space has that many."""
    environment = {**os.environ, "TUNEFLEET_STORE": store, "PYTHONPATH": str(ROOT)}
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, __file__, str(configs), *shlex.split(line)], env=environment, capture_output=True, text=True
    )
    wall_s = time.perf_counter() - started
    if done.returncode:
        raise SystemExit(f"{line}: exit {done.returncode}\n{done.stderr}")
    cpu_s, peak_mb = map(float, done.stderr.split()[-2:])
    return Cost(wall_s, cpu_s, peak_mb, done.stdout)


def about_one_key(size, turn):
    """By name, the commands of one turn. Those that change a key take another in each turn."""
    return {
        "best, exact": f"best kernel N={REGRESSED}",
        "best, nearest": f"best kernel N={REGRESSED + 3}",
        "trials": f"trials kernel N={REGRESSED}",
        "history": f"history kernel N={REGRESSED}",
        "accept --list": f"accept kernel N={REGRESSED} --list",
        "ban": f"ban kernel N={FIRST_BANNED + 16 * turn}",
        "ban --lift": f"ban --lift {size.bans + 2 * turn + 1}",
        "rollback": f"rollback kernel N={FIRST_ROLLED_BACK + 16 * turn}",
        "retire": f"retire simulated:work N={FIRST_RETIRED + 16 * turn}",
        "tune": "tune simulated.py:work N=32 --strategy exhaustive",
        "sweep": "sweep one_key.toml",
    }


def time_queries(stores, sizes):
    """The two stores take turns, so that other work on the machine weighs on both alike."""
    print(f"median of {RUNS} runs:   seconds   of CPU   peak MB   over a tenth's: seconds, CPU")
    costs = {name: ([], []) for name in about_one_key(sizes[0], 0)}
    for turn in range(RUNS):
        for name, of_stores in costs.items():
            for store, size, found in zip(stores, sizes, of_stores, strict=True):
                configs = size.configs if name in ("tune", "sweep") else 0
                found.append(run(store, about_one_key(size, turn)[name], configs=configs))
    for name, (large, small) in costs.items():
        wall_s, small_wall_s = (statistics.median(cost.wall_s for cost in each) for each in (large, small))
        cpu_s, small_cpu_s = (statistics.median(cost.cpu_s for cost in each) for each in (large, small))
        peak_mb = max(cost.peak_mb for cost in large)
        ratios = f"{wall_s / small_wall_s:25.2f} {cpu_s / small_cpu_s:5.2f}"
        print(f"{name:18} {wall_s:9.2f} {cpu_s:8.2f} {peak_mb:9.0f} {ratios}", flush=True)


def show(name, cost):
    print(f"{name}: {cost.wall_s:.1f} s, {cost.cpu_s:.1f} s of CPU, {cost.peak_mb:.0f} MB", flush=True)


def time_whole_store(store, size):
    for line in ("kernels", "jobs", "report --markdown report.md"):
        show(line, run(store, line))
    show("a night's sweep, --dry-run", run(store, "sweep all_keys.toml --dry-run", configs=size.configs))


def time_export_with_bans(store, size):
    import sqlalchemy as sa

    from tunefleet.db import tables
    from tunefleet.db.database import Database, now

    def set_lifted(moment):
        with Database(store, writing=True) as database:
            database.write(lambda connection: connection.execute(sa.update(tables.bans).values(lifted_at=moment)))

    without, banned = [], []
    for _ in range(3):
        for moment, costs in ((now(), without), (None, banned)):
            set_lifted(moment)
            costs.append(run(store, "export"))
    show("export", sorted(banned)[1])
    ratio = statistics.median(cost.cpu_s for cost in banned) / statistics.median(cost.cpu_s for cost in without)
    print(f"{size.bans} bans make it take {ratio:.2f} times the CPU", flush=True)


def answers(store, size):
    untuned = ",".join(str(16 * index + 3) for index in range(0, size.keys, size.keys // 20))
    lines = ["best kernel --json", f"best kernel N={untuned} --json", "accept --list --json", "ban --list --json"]
    lines += ["export", "export --format csv", f"export --job {size.nights - 30}"]
    return {line: run(store, line).output for line in lines}


def check_prune(store, size):
    before = answers(store, size)
    size_mb = os.path.getsize(store) / 1e6 if os.path.exists(store) else None
    cost = run(store, "db prune --older-than 90d --json")
    show("db prune --older-than 90d", cost)
    print("it deleted", json.loads(cost.output)["deleted"])
    if size_mb:
        print(f"the file went from {size_mb:.0f} MB to {os.path.getsize(store) / 1e6:.0f} MB")
    after = answers(store, size)
    if changed := [line for line in before if before[line] != after[line]]:
        raise SystemExit(f"pruning changed: {changed}")
    print("every key's answer, 20 nearest ones, the regressions, the bans and three exports are unchanged")


def write_project(size):
    Path("simulated.py").write_text("def work(N): ...\n")
    for name, count in (("one_key", 1), ("all_keys", size.keys)):
        sizes = [16 * (index + 1) for index in range(count)]
        entry = f'workload = "simulated.py:work"\nstrategy = "exhaustive"\ngrid = {{ N = {sizes} }}'
        Path(f"{name}.toml").write_text(f"[[sweep]]\n{entry}\n")


def measure(size, addresses=None):
    import old_store

    sizes = (size, size.tenth())
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        stores = addresses or [f"{folder}/year.db", f"{folder}/tenth.db"]
        for store, each in zip(stores, sizes, strict=True):
            old_store.build(store, each)
            print(f"built {each}", flush=True)
        write_project(size)
        time_export_with_bans(stores[0], size)
        time_whole_store(stores[0], size)
        time_queries(stores, sizes)
        check_prune(stores[0], size)


def _tell_cost():
    """The kernel's own figure for a child's peak would count its parent's memory too."""
    peak_kb = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    print(f"\n{time.process_time()} {peak_kb / 1024}", file=sys.stderr)


def _be_the_command():
    atexit.register(_tell_cost)
    if configs := int(sys.argv.pop(1)):
        from simulation import SimulatedPool

        from tunefleet.api import running

        running.open_pool = lambda setup, options: SimulatedPool(options, configs)
    from tunefleet.cli import main

    main()


if __name__ == "__main__":
    _be_the_command()
