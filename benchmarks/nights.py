"""Sweeps llama.toml night after night on one GPU, then judges the outcome with a timer that is not tunefleet's.

It times every replaced winner beside its successor, and both tuned GEMMs beside cuBLAS.
"""

import argparse
import collections
import functools
import importlib
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import tunefleet  # noqa: E402


def night(number: int) -> list[dict]:
    """Runs the sweep once. Returns the winners that it replaced."""
    started = time.perf_counter()
    command = [sys.executable, "-m", "tunefleet", "sweep", str(HERE / "llama.toml"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent, check=False)
    if not done.stdout:
        sys.exit(done.stderr[-3000:])
    result = json.loads(done.stdout)
    kinds = dict(collections.Counter(finding["kind"] for finding in result["findings"]))
    print(
        f"night {number}: {time.perf_counter() - started:.1f} s, exit {done.returncode}, {result['measured']} measured, "
        f"{len(result['winners'])} winners, {len(result['changes'])} changed, {kinds}",
        flush=True,
    )
    return result["changes"]


def sizes_of(key: dict) -> dict:
    """The built-in kernels name their sizes in capitals."""
    return {name: value for name, value in key.items() if name.isupper()}


def prepared(kernel: str, key: dict) -> functools.partial:
    """A built-in kernel's function, with inputs of the key's sizes."""
    import torch

    workload = getattr(importlib.import_module(f"tunefleet.kernels.{kernel}"), kernel)
    with torch.device("cuda"):
        return functools.partial(workload.function, *workload(**sizes_of(key)))


def judge_changes(changes: list[dict]) -> None:
    from rounds import one_round

    for change in changes:
        call = prepared(change["kernel"], change["key"])
        times = one_round({name: functools.partial(call, config=change[name]) for name in ("before", "config")})
        gain = times["before"] / times["config"] - 1
        print(f"{change['kernel']} {sizes_of(change['key'])}: claimed {change['gain']:.1%}, found {gain:.1%}")


def judge_gemms() -> None:
    from rounds import one_round

    triton_speeds = []  # relative to cuBLAS
    tilelang_speeds = []
    for answer in tunefleet.best("triton_gemm", dict(dtype="float16", activation=None)):
        sizes = {name: answer.key[name] for name in "MNK"}
        triton = prepared("triton_gemm", sizes)
        tilelang = prepared("tilelang_gemm", sizes)
        a, b, _ = triton.args
        tilelang_answer = tunefleet.best("tilelang_gemm", dict(sizes, dtype="float16", relu=False))[0]
        times = one_round(
            {
                "triton": functools.partial(triton, config=answer.config),
                "tilelang": functools.partial(tilelang.func, a, b, config=tilelang_answer.config),
                "cublas": functools.partial(a.matmul, b.T),
            }
        )
        triton_speeds.append(times["cublas"] / times["triton"])
        tilelang_speeds.append(times["cublas"] / times["tilelang"])
        print(
            sizes,
            {name: round(us, 1) for name, us in times.items()},
            *answer.config.values(),
            "|",
            *tilelang_answer.config.values(),
        )
    better_speeds = list(map(max, triton_speeds, tilelang_speeds))
    mean = statistics.geometric_mean
    print(
        f"Speed over cuBLAS's on {len(better_speeds)} shapes: Triton {mean(triton_speeds):.3f}, "
        f"TileLang {mean(tilelang_speeds):.3f}, the better of them {mean(better_speeds):.3f} "
        f"(worst {min(better_speeds):.3f})"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=3)
    all_changes = []
    for night_number in range(1, parser.parse_args().nights + 1):
        all_changes += night(night_number)
    judge_changes(all_changes)
    judge_gemms()
