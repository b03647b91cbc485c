"""Counts how many planted edits fail a gate: five that cost about 10%, and five that cost nothing.

It sweeps one small compute-bound Triton kernel, and then gates each edit against that night. With --cpu, a function that
sleeps takes the kernel's place. The jobs share one fork server, so that torch is imported once; all else is as a user runs it.
"""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import tunefleet
from tunefleet.workers.supervision import forkserver, host

# `y = y / 2 + x` settles at 2x, so more steps cost time and leave the result as it is.
TRITON = """
import torch
import triton
import triton.language as tl

import tunefleet


@triton.jit
def kernel(source, out, blocks, BLOCK: tl.constexpr):
    at = (tl.program_id(0) % blocks) * BLOCK + tl.arange(0, BLOCK)
    x = tl.load(source + at)
    y = x
    for _ in range(1000):
        y = y * 0.5 + x
    tl.store(out + at, y)


@tunefleet.tunable(space=tunefleet.grid(BLOCK=[512, 1024, 2048]), key=lambda x: dict(N=x.numel()))
def double(x, *, config):
    out = torch.empty_like(x)
    blocks = x.numel() // config["BLOCK"]
    kernel[(blocks,)](x, out, blocks, **config)
    return out


@tunefleet.workload(double, reference=lambda x: 2 * x)
def work(N):
    return (torch.randn(N),)
"""
# Each edit replaces one piece of the source with another.
TRITON_SLOWER = {
    "a longer loop": ("range(1000)", "range(1100)"),
    "a second loop": ("    tl.store", "    for _ in range(100):\n        y = y * 0.25 + x * 1.5\n    tl.store"),
    "a loop to start from": ("    y = x\n", "    y = x\n    for _ in range(100):\n        y = y * 0.25 + x\n"),
    "spare programs": ("kernel[(blocks,)]", "kernel[(blocks + blocks // 10,)]"),
    "a second launch": ("    return out", "    kernel[(blocks // 11,)](x, out, blocks, **config)\n    return out"),
}
TRITON_SAME = {
    "terms swapped": ("y * 0.5 + x", "x + 0.5 * y"),
    "another start": ("    y = x\n", "    y = x + x\n"),
    "the loop renumbered": ("range(1000)", "range(1, 1001)"),
    "an assertion": ("    out = torch", "    assert x.is_contiguous()\n    out = torch"),
    "another allocation": ("torch.empty_like(x)", "x.new_empty(x.shape)"),
}

PLAIN = """
import time

import tunefleet


@tunefleet.tunable(space=tunefleet.grid(ms=[10, 12, 14]), key=lambda x: dict(N=x))
def double(x, *, config):
    seconds = config["ms"] / 1000
    time.sleep(seconds)
    return 2 * x


@tunefleet.workload(double, reference=lambda x: 2 * x)
def work(N):
    return (N,)
"""
PLAIN_SLOWER = {
    "a longer sleep": ("sleep(seconds)", "sleep(1.1 * seconds)"),
    "a second sleep": ("    return 2", "    time.sleep(seconds / 10)\n    return 2"),
    "a sleep to start from": ("    seconds =", "    time.sleep(0.001)\n    seconds ="),
    "another unit": ("/ 1000", "/ 909"),
    "a spare millisecond": ('config["ms"]', '(config["ms"] + 1)'),
}
PLAIN_SAME = {
    "terms swapped": ("return 2 * x", "return x * 2"),
    "a sum": ("return 2 * x", "return x + x"),
    "a product": ("/ 1000", "* 0.001"),
    "an assertion": ("    seconds =", "    assert x > 0\n    seconds ="),
    "a conversion": ("sleep(seconds)", "sleep(float(seconds))"),
}

SWEEP = '[[sweep]]\nworkload = "planted.py:work"\ncases = [{ N = 8388608 }]\n'


class SharedForkServer(forkserver.ForkServer):
    """Outlives its job. It ends with this process."""

    instance = None

    @classmethod
    def get(cls, preload, verbose):
        cls.instance = cls.instance or cls(preload, verbose)
        return cls.instance

    def close(self) -> None:
        pass


def edited(source: str, edit: tuple[str, str]) -> str:
    old, new = edit
    assert source.count(old) == 1, old
    return source.replace(old, new)


def main(cpu: bool) -> None:
    source, slower, same = (PLAIN, PLAIN_SLOWER, PLAIN_SAME) if cpu else (TRITON, TRITON_SLOWER, TRITON_SAME)
    started = time.perf_counter()
    host.ForkServer = SharedForkServer.get
    Path("nightly.toml").write_text(SWEEP)

    def sweep(text: str, **options):
        Path("planted.py").write_text(text)
        workers = dict(arch="cpu", compile_workers=0) if cpu else dict(max_devices=1, compile_workers=3)
        return tunefleet.sweep("nightly.toml", store="store.db", **workers, **options)

    def say(text: str) -> None:
        print(f"{time.perf_counter() - started:5.1f} s  {text}", flush=True)

    night = sweep(source)
    if night.exit_code:
        sys.exit("\n".join(map(str, night.findings)))
    (winner,) = night.winners
    say(f"the night: {winner.config}, {winner.time_us:.1f} µs on {winner.target.device}")

    kinds = {"slower": slower, "same speed": same}
    failed = dict.fromkeys(kinds, 0)
    for number in range(len(slower)):  # The kinds take turns, so that a run which is cut short tells of both.
        for kind, edits in kinds.items():
            name, edit = list(edits.items())[number]
            result = sweep(edited(source, edit), against="default")
            (verdict,) = result.verdicts
            if verdict.change is None:
                sys.exit(f"{name} was not compared with the night:\n{result.markdown}")
            failed[kind] += result.exit_code == 4
            flags = "".join(f"; {flag}" for each in result.winners for flag in each.flags)
            say(f"{kind}, {name}: {verdict.change:+.1%}, exit {result.exit_code}, {verdict.verdict}{flags}")
    for kind, edits in kinds.items():
        say(f"{kind}: {failed[kind]} of {len(edits)} gates failed")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        main(arguments.cpu)
