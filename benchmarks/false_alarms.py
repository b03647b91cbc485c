"""Counts a sweep's false alarms on a busy CPU, and the real slowdowns that it catches.

It plays real sweeps of one unchanged kernel, night after night, while another process keeps a core busy. Now and then
it also sweeps a copy of the store with the kernel edited to do more work, which should exit 4. If that night finds
the CPU itself too slow to judge, the copy is swept on further nights, as a team's would be.

    python benchmarks/false_alarms.py
    python benchmarks/false_alarms.py --kernel matmul --whole --busy 2
"""

import argparse
import collections
import contextlib
import os
import sqlite3
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tunefleet

# Each does `steps` equal pieces of real work: the module's set-up, and one piece.
KERNELS = {
    "python": ("VALUES = list(range(1000))", "sum(value * value % 7 for value in VALUES)"),
    "hash": ("import hashlib\nBLOCK = bytes(50_000)", "hashlib.md5(BLOCK).digest()[0]"),
    "matmul": ("import numpy\nA = numpy.ones((160, 160), 'float32')", "float((A @ A)[0, 0])"),
}
WORKLOAD = """
import tunefleet
{set_up}

def piece():
    return {piece}

@tunefleet.tunable(space=tunefleet.grid(passes=[1, 3]), key=lambda: dict(N=1))
def kernel(*, config):
    for _ in range(config["passes"] * {steps}):
        result = piece()
    return result

def operation():
    for _ in range({host_steps}):
        piece()
    return kernel()

@tunefleet.workload({function}, reference=piece)
def work():
    return ()
"""
MOST_NIGHTS_TO_JUDGE = 7
SWEEP = 'arch = "cpu"\ncompile_workers = 0\n[[sweep]]\nworkload = "work.py:work"\n'


@contextlib.contextmanager
def busy_cores(count: int) -> Iterator[None]:
    """Each process spins until it is killed, or this one has gone."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    processes = [subprocess.Popen([sys.executable, "-c", spin]) for _ in range(count)]
    try:
        yield
    finally:
        for process in processes:
            process.kill()
            process.wait()


def night(options: argparse.Namespace, store: str, slowdown: float = 0.0) -> str:
    """Runs one sweep, and returns its most urgent finding's kind, or "quiet"."""
    set_up, piece = KERNELS[options.kernel]
    steps = options.steps
    if options.whole:  # Half of the operation is host code, and all the extra work goes there.
        sizes = dict(function="operation", steps=steps, host_steps=round(steps * (1 + 2 * slowdown)))
    else:
        sizes = dict(function="kernel", steps=round(steps * (1 + slowdown)), host_steps=0)
    Path("work.py").write_text(WORKLOAD.format(set_up=set_up, piece=piece, **sizes))
    result = tunefleet.sweep("nightly.toml", store=store)
    findings = result.findings
    kind = findings[0].kind if findings else "quiet"
    if kind not in ("slow_device", "regression" if slowdown else "quiet"):
        what = findings[0] if findings else f"no finding at {result.winners[0].time_us:.0f} µs"
        print(f"  night {result.job}, {'missed' if slowdown else 'unchanged'}: {what}", flush=True)
    return kind


def nights_after_a_slowdown(options: argparse.Namespace, store: str) -> str:
    for number in range(MOST_NIGHTS_TO_JUDGE):
        kind = night(options, store, options.slowdown)
        if kind != "slow_device":
            return f"{kind}, later" if number else kind
    return "slow_device"


def copy_of(store: str, name: str) -> str:
    with contextlib.closing(sqlite3.connect(store)) as source, contextlib.closing(sqlite3.connect(name)) as copy:
        source.backup(copy)
    return name


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--nights", type=int, default=100, help="unchanged nights, after the first")
    parser.add_argument("--plants", type=int, default=20, help="slowdowns, spread evenly from the second night on")
    parser.add_argument("--slowdown", type=float, default=0.2)
    parser.add_argument("--kernel", choices=KERNELS, default="python")
    parser.add_argument("--steps", type=int, default=20, help="the kernel's length; 20 take a millisecond or two")
    parser.add_argument("--whole", action="store_true", help="sweep an operation, and slow down its host code")
    parser.add_argument("--busy", type=int, default=1, help="how many cores to keep busy")
    parser.add_argument("--history", type=int, help="start a new store after this many nights")
    options = parser.parse_args()

    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1", PYTHONDONTWRITEBYTECODE="1")
    os.environ.pop("TUNEFLEET_WEBHOOK", None)
    os.environ.pop("RAY_ADDRESS", None)
    plant_before = {index * options.nights // options.plants for index in range(options.plants)}
    unchanged: collections.Counter[str] = collections.Counter()
    planted: collections.Counter[str] = collections.Counter()
    started = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder), busy_cores(options.busy):
        os.environ["TUNEFLEET_LOCK_DIR"] = folder
        Path("nightly.toml").write_text(SWEEP)
        for number in range(options.nights):
            if number % (options.history or options.nights) == 0:
                store = f"from{number}.db"
                night(options, store)
            if number in plant_before:
                planted[nights_after_a_slowdown(options, copy_of(store, f"planted{number}.db"))] += 1
            unchanged[night(options, store)] += 1

    print(f"False alarms: {unchanged['regression']} in {unchanged.total()} unchanged nights {dict(unchanged)}")
    caught = planted["regression"] + planted["regression, later"]
    print(f"Caught: {caught} of {planted.total()} slowdowns of {options.slowdown:.0%} {dict(planted)}")
    print(f"It took {time.perf_counter() - started:.0f} s.")


if __name__ == "__main__":
    main()
