"""Races tunefleet against the built-in autotuners on one GPU.

Each side runs as a whole process with empty compile caches and an empty store. Then all the winners are timed in one
interleaved round, by a timer that is not tunefleet's.
"""

import argparse
import compileall
import contextlib
import functools
import json
import multiprocessing
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from unittest import mock

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import landscape  # noqa: E402

_A = [
    *((M, 4096, 4096) for M in (16, 64, 256, 1024, 4096)),
    (2048, 14336, 4096),
    (2048, 4096, 14336),
    (512, 1024, 1024),
]
CASES = {
    "A": [dict(zip("MNK", shape, strict=True)) for shape in _A],
    "B": [dict(M=4096, N=4096, K=4096)],
    "wide": [dict(key) for key in landscape.read(HERE / "landscapes/gemm_h100.csv.gz").times],
}
WORKLOADS = {"A": "race_triton.py:narrow", "B": "race_tilelang.py:gemm", "wide": "race_triton.py:wide"}
# The first side of a job is what the others are measured against.
SIDES = {
    "A": ["peer", "exhaustive", "again", "ray"],
    "B": ["peer", "exhaustive", "auto"],
    "wide": ["exhaustive", "auto"],
}
TUNE = str(HERE / "timeline.py")


def environment(folder: Path) -> dict[str, str]:
    folder.mkdir(parents=True, exist_ok=True)
    caches = dict(TRITON_CACHE_DIR="triton", TILELANG_CACHE_DIR="tilelang", TUNEFLEET_STORE="store.db")
    paths = os.pathsep.join(filter(None, [str(HERE.parent), str(HERE), os.environ.get("PYTHONPATH")]))
    return {**os.environ, **{name: str(folder / part) for name, part in caches.items()}, "PYTHONPATH": paths}


def whole_process(command: list[str], folder: Path, **variables: str) -> dict:
    env = {**environment(folder), **variables}
    started = time.perf_counter()
    done = subprocess.run([sys.executable, *command], env=env, cwd=folder, capture_output=True, text=True, check=False)
    wall_s = time.perf_counter() - started
    if done.returncode:
        sys.exit(f"{command[:2]} failed:\n{done.stderr[-3000:]}")
    return {**json.loads(done.stdout[done.stdout.rfind("\n{") + 1 :]), "wall_s": wall_s, "folder": folder}


def run_side(job: str, side: str, root: Path) -> dict:
    folder = root / f"{job}-{'exhaustive' if side == 'again' else side}"
    workload, cases = str(HERE / WORKLOADS[job]), json.dumps(CASES[job])
    if side == "peer":
        return whole_process([workload.partition(":")[0], cases], folder)
    options = dict(strategy="auto" if side == "auto" else "exhaustive")
    if side != "ray":
        return whole_process([TUNE, workload, cases, json.dumps(options)], folder)
    # Ray keeps a process's first token for good, so each cluster gets a process of its own.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(through_ray, workload, cases, options, folder).result()


def through_ray(workload: str, cases: str, options: dict, folder: Path) -> dict:
    with running_cluster(folder) as address:
        return whole_process([TUNE, workload, cases, json.dumps(dict(options, ray=address))], folder)


@contextlib.contextmanager
def running_cluster(folder: Path) -> Iterator[str]:
    from tunefleet.scheduler.pools.ray_connection import connected

    with mock.patch.dict(os.environ, environment(folder)), connected("local", verbose=False):
        yield sys.modules["ray"].get_runtime_context().gcs_address


def share(root: Path) -> None:
    """Job A, started when the wide job has had the cluster's only GPU for a while. That one is then cancelled."""
    import tunefleet
    from tunefleet.api.queries import jobs

    folder, store = root / "share", root / "share/store.db"
    with running_cluster(folder) as address:
        options = json.dumps(dict(strategy="exhaustive", ray=address))
        long, short = ([TUNE, str(HERE / WORKLOADS[job]), json.dumps(CASES[job]), options] for job in ("wide", "A"))
        with subprocess.Popen([sys.executable, *long], cwd=folder, stderr=subprocess.DEVNULL) as first:
            time.sleep(25)
            before = jobs(store=store)[0].measured
            second = whole_process(short, folder)
            at_end = jobs(store=store)[0]
            while first.poll() is None and jobs(store=store)[0].measured == at_end.measured:
                time.sleep(0.2)
            print(f"share: A took {second['wall_s']:.1f} s for {second['measured']} trials. The wide job had {before}")
            print(f"trials when A began, and was {at_end.status} when it ended: {at_end.message}")
            print(f"It went on, and is now {tunefleet.cancel(at_end.id, store=store).status}", flush=True)


def judge(job: str, cases: list[dict], sides: list[list[dict]]) -> list[list[float]]:
    """Each side's winner's time on each case. Runs in a process of its own."""
    import importlib

    import torch
    from rounds import one_round

    module, name = WORKLOADS[job].replace(".py", "").split(":")
    workload = getattr(importlib.import_module(module), name)
    times = []
    for case in cases:
        with torch.device("cuda"):
            arguments = workload(**case)
        picks = [next(w["config"] for w in winners if case.items() <= w["key"].items()) for winners in sides]
        picks = [json.dumps(config, sort_keys=True) for config in picks]
        calls = {pick: functools.partial(workload.function, *arguments, config=json.loads(pick)) for pick in picks}
        found = one_round(calls)
        times.append([found[pick] for pick in picks])
    return times


def repeated(name: str, run: Callable[[Path], dict], root: Path, repeats: int) -> list[dict]:
    """Runs one side several times, each in a folder of its own. The results come in the order of their times."""
    results = sorted((run(root / f"run{number}") for number in range(repeats)), key=lambda result: result["wall_s"])
    result = median_of(results)
    counts = "".join(f", {result[name]} {name}" for name in ("measured", "cache_misses") if name in result)
    listed = ", ".join(f"{each['wall_s']:.1f}" for each in results)
    print(f"{name}: {result['wall_s']:.1f} s, of {listed}{counts}")
    print(result.get("profile", ""), flush=True)
    return results


def median_of(results: list[dict]) -> dict:
    return results[len(results) // 2]


def race(job: str, sides: list[str], root: Path, repeats: int) -> None:
    results = {}
    for side in [*sides[1:], sides[0]]:  # The slow side goes last, so that a failure costs little.
        is_slow = side == "peer" or (job, side) == ("wide", "exhaustive")
        run = functools.partial(run_side, job, side)
        results[side] = repeated(f"{job} {side}", run, root, 1 if is_slow else repeats)
    if len(results) < 2:
        return
    code = "import json, sys, race; print(json.dumps(dict(times=race.judge(*json.loads(sys.argv[1])))))"
    runs = [(side, result) for side in sides for result in results[side]]
    picks = [[dict(key=each["key"], config=each["config"]) for each in result["winners"]] for _, result in runs]
    request = json.dumps([job, CASES[job], picks])
    times = whole_process(["-c", code, request], results.get("exhaustive", results[sides[0]])[0]["folder"])["times"]
    for side in sides[1:]:
        ratios = [row[index] / row[0] for index, (each, _) in enumerate(runs) if each == side for row in times]
        speed = median_of(results[sides[0]])["wall_s"] / median_of(results[side])["wall_s"]
        quality = f"{statistics.geometric_mean(ratios):.4f} (worst {max(ratios):.3f})"
        print(
            f"{job} {side} against {sides[0]}: {speed:.1f}× as fast; its winners' time over theirs {quality}",
            flush=True,
        )


def race_library(root: Path, warm: bool, repeats: int) -> None:
    """Job C. The library tunes itself in its first call, so that call is the peer.

    With ``warm`` it reuses our compiles, which is quick and only judges the table.
    """
    script, cases = str(HERE / "race_fla.py"), json.dumps([dict(T=2048, H=16, D=128)])
    tune = [TUNE, f"{script}:gla", cases, json.dumps(dict(strategy="exhaustive"))]
    runs = repeated("C exhaustive", lambda folder: whole_process(tune, folder / "C"), root, repeats)
    ours = median_of(runs)
    folder = ours["folder"]
    table = str(folder / whole_process(["-m", "tunefleet", "export", "--json", "-o", "tuned.json"], folder)["files"][0])
    served = whole_process([script, cases], folder, TUNEFLEET_TABLE=table)
    print(f"C in a fresh process with the table: {served['benchmarks']} benchmark calls", flush=True)
    started = time.time()
    peer = whole_process([script, cases, table], folder if warm else root / "C-peer")
    peer_s = peer["first_call_ended"] - started
    speed = "" if warm else f", in {peer_s:.1f} s: ours is {peer_s / ours['wall_s']:.1f}× as fast"
    print(f"C peer: {peer['benchmarks']} benchmark calls{speed}")
    for timer in ("clock", "device"):
        stock_us, tuned_us = peer[timer]
        print(
            f"C step, by the {timer}: {tuned_us:.0f} µs with the table, {stock_us:.0f} stock: {tuned_us / stock_us:.3f}"
        )


def race_model(root: Path, sides: list[str]) -> None:
    """Job M. Both sides are timed from the start of the script's first step, which leaves its imports out."""
    script, ours = str(HERE / "race_model.py"), root / "M"
    table = str(ours / "tuned.json")
    record = [sys.executable, "-m", "tunefleet", "record", "--tune", "--json", "-o", "model.rec", "--"]
    done = subprocess.run(
        [*record, sys.executable, script],
        env=environment(ours),
        cwd=ours,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    whole_process(["-m", "tunefleet", "export", "--json", "-o", table], ours)
    recorded, job = map(json.loads, done.stdout[done.stdout.index('{"started"') :].split("\n", 1))
    ours_s = time.time() - recorded["started"]
    size_mb = sum(file.stat().st_size for file in (ours / "model.rec").rglob("*")) / 2**20
    print(
        f"M record --tune, export: {ours_s:.1f} s, of which {recorded['first_step_s']:.1f} s in the first step and "
        f"{job['duration_s']:.1f} s in the job; {job['measured']} measured, {len(job['winners'])} winners, "
        f"{job['cache_misses']} cache misses, {len(job['findings'])} findings, a recording of {size_mb:.2f} MB",
        flush=True,
    )
    run = ["-m", "tunefleet", "run", "--table", table, "--", sys.executable, script]
    if "run" in sides:
        served = whole_process(run, ours)
        print(f"M run: {served['benchmarks']} benchmark calls, loss {served['loss']:.4f}", flush=True)
    if "warm" in sides:
        fresh = root / "M-warm"
        warm = [
            "-m",
            "tunefleet",
            "warm",
            str(ours / "model.rec"),
            "--table",
            table,
            "--arch",
            job["winners"][0]["target"]["arch"],
            "--json",
        ]
        warmed = whole_process(warm, fresh, CUDA_VISIBLE_DEVICES="")
        before = set(fresh.glob("triton/*/*"))
        served = whole_process(run, fresh)
        print(
            f"M warm, with the GPU hidden: {warmed['compiled']} kernels in {warmed['wall_s']:.1f} s, findings "
            f"{warmed['findings']}. Then run: a first step of {served['first_step_s']:.2f} s, "
            f"{len(set(fresh.glob('triton/*/*')) - before)} new files in the cache, {served['benchmarks']} benchmark "
            f"calls, loss {served['loss']:.4f}",
            flush=True,
        )
    if "peer" in sides or "steps" in sides:
        peer = whole_process([script, table], root / "M-peer" if "peer" in sides else ours)
        speed = f", in {peer['first_step_s']:.1f} s: ours is {peer['first_step_s'] / ours_s:.1f}× as fast"
        print(
            f"M peer: {peer['benchmarks']} benchmark calls, loss {peer['loss']:.4f}{speed if 'peer' in sides else ''}"
        )
        print(
            f"M later steps: {peer['stock_us']:.0f} µs stock; run {peer['served']:.3f}, record {peer['recorded']:.3f}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs",
        nargs="*",
        default=list(SIDES),
        metavar="JOB[:SIDE,...]",
        help=f"share, C, C:warm, M with any of run,warm,peer,steps, or of {SIDES}",
    )
    parser.add_argument(
        "--repeats", type=int, default=3, help="of each of tunefleet's sides, of which the median counts"
    )
    arguments = parser.parse_args()
    compileall.compile_dir(HERE.parent / "tunefleet", quiet=1)  # as installing it does
    # So that the side that runs first doesn't pay for reading the libraries from disk.
    warm_up = "import torch, triton, tilelang; x = torch.randn(64, 64, device='cuda'); print((x @ x).sum().item())"
    subprocess.run([sys.executable, "-c", warm_up], check=True, capture_output=True)
    with tempfile.TemporaryDirectory() as root:
        for wanted in arguments.jobs:
            job, _, sides = wanted.partition(":")
            if job == "C":
                race_library(Path(root), warm=sides == "warm", repeats=arguments.repeats)
            elif job == "share":
                share(Path(root))
            elif job == "M":
                race_model(Path(root), sides.split(",") if sides else ["warm", "peer"])
            else:
                race(job, sides.split(",") if sides else SIDES[job], Path(root), arguments.repeats)


if __name__ == "__main__":
    main()
