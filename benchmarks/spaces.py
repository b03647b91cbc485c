"""What large spaces and many cases cost, as whole `tunefleet tune` processes on a function that does nothing."""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MILLION = "tunefleet.grid(a=range(100), b=range(100), c=range(100))"
HUGE = "tunefleet.grid(**{name: range(100) for name in 'abcdefghij'})"
MIXED = "(c['a'] * 10007 + c['b'] * 101 + c['c'] * 7)"  # It reads every parameter, so no point can be skipped.
SPACES = {
    "a million points, no `where`": (MILLION, None),
    "90% allowed, all parameters read": (MILLION, f"{MIXED} % 10"),
    "10% allowed, all read": (MILLION, f"{MIXED} % 10 == 0"),
    "1% allowed, all read": (MILLION, f"{MIXED} % 100 == 0"),
    "0.1% allowed, all read": (MILLION, f"{MIXED} % 1000 == 0"),
    "0.1% allowed, by three conditions": (MILLION, "c['a'] % 10 == 3 and c['b'] % 10 == 3 and c['c'] % 10 == 3"),
    "a million points plus a list": (f"{MILLION} + [dict(a=-1, b=0, c=0)]", None),
    "10^20 points, 0.1% allowed by two parameters": (HUGE, "c['a'] == 50 and c['j'] < 10"),
    "10^20 points, 0.1% allowed, all read": (HUGE, "sum(c.values()) % 100 == 0 and c['a'] < 10"),
}
WORKLOAD = """
import tunefleet

@tunefleet.tunable({space}, key=lambda m, n: dict(M=m, N=n), where={where})
def kernel(m, n, *, config):
    return n

@tunefleet.workload(kernel, reference=lambda m, n: n, grid=dict(M=range({rows}), N=range({columns})))
def work(M, N):
    return M, N
"""


def time_job(folder: str, *flags: str) -> tuple[float, dict]:
    command = [sys.executable, "-m", "tunefleet", "tune", "work.py:work", "--arch", "cpu", "--json", *flags]
    environment = dict(
        os.environ, PYTHONPATH=str(ROOT), TUNEFLEET_STORE=f"{folder}/store.db", TUNEFLEET_LOCK_DIR=folder
    )
    started = time.perf_counter()
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, check=True)
    return time.perf_counter() - started, json.loads(done.stdout)


def write_workload(folder: str, space: str, where: str | None = None, cases: int = 1) -> None:
    columns = min(cases, 100)
    text = WORKLOAD.format(space=space, where=where and f"lambda c: {where}", rows=cases // columns, columns=columns)
    Path(folder, "work.py").write_text(text)


def time_spaces(repeats: int) -> None:
    times_s: dict[str, list[float]] = {name: [] for name in SPACES}
    for _ in range(repeats):
        for name, (space, where) in SPACES.items():
            with tempfile.TemporaryDirectory() as folder:
                write_workload(folder, space, where)
                took_s, result = time_job(folder, "--trials", "30")
            assert result["measured"] == 30
            times_s[name].append(took_s)
    medians_s = {name: statistics.median(each) for name, each in times_s.items()}
    first_s = next(iter(medians_s.values()))
    for name, took_s in medians_s.items():
        print(f"{name}: {took_s:.2f} s, {took_s / first_s:.2f} times the first", flush=True)


def time_cases(cases: int) -> None:
    times_s = []
    for count in (1, cases):
        with tempfile.TemporaryDirectory() as folder:
            write_workload(folder, "tunefleet.grid(a=range(8), b=range(8))", "c['a'] != 3", count)
            took_s, result = time_job(folder, "--dry-run")
        assert len(result["plan"]) == count
        times_s.append(took_s)
    print(f"a dry run of {cases:,} cases: {times_s[1]:.1f} s, {times_s[1] / times_s[0]:.1f} times that of one")


def time_finished_job(repeats: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_workload(folder, "tunefleet.grid(a=range(8), b=range(8))", cases=8)
        first_s, _ = time_job(folder, "--strategy", "exhaustive")
        again_s = statistics.median(time_job(folder, "--strategy", "exhaustive")[0] for _ in range(repeats))
    print(f"a finished job of 512 trials run again: {again_s:.2f} s, {again_s / first_s:.2f} times its first run")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["spaces", "cases", "again"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cases", type=int, default=20_000, help="a multiple of 100")
    given = parser.parse_args()
    if given.only in (None, "spaces"):
        time_spaces(given.repeats)
    if given.only in (None, "cases"):
        time_cases(given.cases)
    if given.only in (None, "again"):
        time_finished_job(given.repeats)


if __name__ == "__main__":
    main()
