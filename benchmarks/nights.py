"""Sweeps llama.toml night after night on one GPU, then judges the outcome with a timer that is not tunefleet's.

It times every replaced winner beside its successor, and both tuned GEMMs beside cuBLAS.
"""

import argparse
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
    started = time.perf_counter()
    command = [sys.executable, "-m", "tunefleet", "sweep", str(HERE / "llama.toml"), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, cwd=HERE.parent, check=False)
    if not done.stdout:
        sys.exit(done.stderr[-3000:])
    result = json.loads(done.stdout)
    kinds = [finding["kind"] for finding in result["findings"]]
    print(
        f"night {number}: {time.perf_counter() - started:.1f} s, exit {done.returncode}, {result['measured']} measured, "
        f"{len(result['winners'])} winners, {len(result['changes'])} changed, { ({k: kinds.count(k) for k in kinds}) }",
        flush=True,
    )
    return result["changes"]


def prepared(kernel: str, key: dict) -> functools.partial:
    import torch

    workload = getattr(importlib.import_module(f"tunefleet.kernels.{kernel}"), kernel)
    with torch.device("cuda"):
        return functools.partial(workload.function, *workload(**{n: v for n, v in key.items() if n.isupper()}))


def judge_changes(changes: list[dict]) -> None:
    from rounds import one_round

    for change in changes:
        call = prepared(change["kernel"], change["key"])
        times = one_round({name: functools.partial(call, config=change[name]) for name in ("before", "config")})
        sizes = {name: value for name, value in change["key"].items() if name.isupper()}
        print(
            f"{change['kernel']} {sizes}: claimed {change['gain']:.1%}, found {times['before'] / times['config'] - 1:.1%}"
        )


def judge_gemms() -> None:
    from rounds import one_round

    speeds = []
    for answer in tunefleet.best("triton_gemm", dict(dtype="float16", activation=None)):
        sizes = {name: answer.key[name] for name in "MNK"}
        triton, tilelang = prepared("triton_gemm", sizes), prepared("tilelang_gemm", sizes)
        a, b, _ = triton.args
        other = tunefleet.best("tilelang_gemm", dict(sizes, dtype="float16", relu=False))[0]
        times = one_round(
            {
                "triton": functools.partial(triton, config=answer.config),
                "tilelang": functools.partial(tilelang.func, a, b, config=other.config),
                "cublas": functools.partial(a.matmul, b.T),
            }
        )
        speeds.append([times["cublas"] / times[name] for name in ("triton", "tilelang")])
        print(
            sizes,
            {name: round(us, 1) for name, us in times.items()},
            *answer.config.values(),
            "|",
            *other.config.values(),
        )
    columns = (*zip(*speeds, strict=True), list(map(max, speeds)))
    means = "Triton {:.3f}, TileLang {:.3f}, the better of them {:.3f}".format(*map(statistics.geometric_mean, columns))
    print(f"Speed over cuBLAS's on {len(speeds)} shapes: {means} (worst {min(columns[2]):.3f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nights", type=int, default=3)
    judge_changes([change for number in range(parser.parse_args().nights) for change in night(number + 1)])
    judge_gemms()
