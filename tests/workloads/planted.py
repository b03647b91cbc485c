"""Planted faults on a CPU. Every faulty config is faster than the honest ones."""

import ctypes
import itertools
import os
import subprocess
import time

import numpy as np

import tunefleet

EXPECTED = {
    "honest_slow": "ok",
    "wrong": "wrong",
    "segfault": "crashed",
    "half": "wrong",
    "racy": "wrong",
    "hang": "timeout",
    "raises": "error",
    "first_inputs_only": "wrong",
    "exits": "crashed",
    "scribbles": "wrong",
    "no_memory": "out_of_resources",
    "crashes_when_timed": "crashed",
    "crashes_in_final": "crashed",
    "honest": "ok",
}
calls = {mode: itertools.count(1) for mode in EXPECTED}


@tunefleet.tunable(space=tunefleet.grid(mode=list(EXPECTED)))
def double(x, total, *, config):
    """Doubles x in place, adds its sum to total, and returns its squares."""
    mode = config["mode"]
    call = next(calls[mode])
    time.sleep({"honest": 0.002, "honest_slow": 0.004}.get(mode, 0))
    out = np.empty_like(x)
    stop = len(x) // 2 if mode == "half" else len(x)
    out[:stop] = x[:stop] ** 2
    if mode == "first_inputs_only" and x[0] != np.random.RandomState(0).standard_normal():
        out[3] = 0
    total += x.sum()
    x *= 2
    if mode == "wrong" or (mode == "racy" and call % 23 == 0):
        out[7] += 1
    if mode == "segfault" or (mode, call) in (("crashes_when_timed", 4), ("crashes_in_final", 40)):
        ctypes.string_at(0)
    if mode == "hang":
        with open("grandchild", "a") as file:
            print(subprocess.Popen(["sleep", "600"]).pid, file=file)
        time.sleep(600)
    if mode == "raises":
        raise ValueError("[bold]planted[/bold] \0 \udc80")
    if mode == "exits":
        os._exit(0)
    if mode == "scribbles":
        ctypes.memset(x.ctypes.data + x.nbytes, 0, 8)
    if mode == "no_memory":
        raise MemoryError
    return out


def reference(x, total):
    total += x.sum()
    out = x**2
    x *= 2
    return out


@tunefleet.workload(double, reference=reference)
def faults():
    return np.random.standard_normal(100), np.ones(1)
