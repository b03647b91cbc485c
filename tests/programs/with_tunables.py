"""A script with no main guard, whose kernels are its own. NumPy alone, so that it starts quickly."""

import sys
import time
from pathlib import Path

import numpy as np

import tunefleet

with Path("script_ran").open("a") as marker:
    marker.write("x")
API_TOKEN = "not-for-the-recording"
ran = []


def pause(config):
    ran.append(config["block"])
    time.sleep({16: 0.006, 32: 0.003, 64: 0.001, 128: 0}[config["block"]])


@tunefleet.tunable(space=tunefleet.grid(block=[16, 32, 64, 128]), key=lambda table, ids, out: dict(n=len(ids)))
def lookup(table, ids, out, *, config):
    """Its fastest config leaves the last row out."""
    pause(config)
    rows = len(ids) - (config["block"] == 128)
    out[:rows] = np.log(table[ids[:rows]])


table = np.random.default_rng(0).uniform(0.5, 2, (500, 24)).astype("float32")
for n in [40] * 5 + [90] * 2:
    ids = np.arange(n) * 5
    out = np.empty((n, 24), "float32")
    lookup(table, ids, out)
    assert np.array_equal(out, np.log(table[ids]))
print(sorted(set(ran)))
sys.exit(int(sys.argv[1]) if sys.argv[1:] else 0)
