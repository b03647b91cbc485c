"""Each simulated model has its own fastest config, and gets the other's wrong."""

import os
import time

import tunefleet


@tunefleet.tunable(space=tunefleet.grid(tile=range(30)), key=lambda x: dict(X=x))
def kernel(x, *, config):
    best, miscompiled = {"Model A": (7, 21), "Model B": (21, 7)}[os.environ["SIMULATED_MODEL"]]
    tile = config["tile"]
    with open(os.path.join(os.environ["SIMULATED_LOG"], os.environ["SIMULATED_NODE"]), "a") as log:
        log.write(".")
    # The test holds the job here until it has done all its damage.
    while tile >= 20 and os.path.exists(os.path.join(os.environ["SIMULATED_LOG"], "hold")):
        time.sleep(0.05)
    time.sleep(0 if tile == miscompiled else 0.004 if tile == best else 0.02)
    return x + (tile == miscompiled)


@tunefleet.workload(kernel, reference=lambda x: x)
def work(X):
    return (X,)


@tunefleet.tunable(space=tunefleet.grid(tile=range(120)), key=lambda name: dict(name=name))
def paced(name, *, config):
    """Slow for as long as the test keeps a file of that name."""
    is_slow = os.path.exists(os.path.join(os.environ["SIMULATED_LOG"], name))
    time.sleep(0.15 if is_slow else 0.001)
    return name


@tunefleet.workload(paced, reference=lambda name: name)
def open_ended(name):
    return (name,)
