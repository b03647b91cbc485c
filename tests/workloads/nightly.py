"""Kernels for a simulated device. Files beside SIMULATED_PACE change how they behave, and leave their code as it is."""

import os
import time

from simulated_device import work_for

import tunefleet


def flagged(name):
    return os.path.exists(os.path.join(os.path.dirname(os.environ["SIMULATED_PACE"]), name))


@tunefleet.tunable(
    space=lambda: tunefleet.grid(tile=[2, 3, 4] + [1] * flagged("wider")),
    key=lambda values: dict(M=len(values)),
    default=dict(tile=4),
)
def scale(values, *, config):
    if flagged("no_compiler"):
        raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")
    work_for(3.0 * config["tile"])
    return [2 * value + flagged(f"wrong{config['tile']}") for value in values]


@tunefleet.workload(scale, reference=lambda values: [2 * value for value in values])
def scaled(M, start=0):
    return (list(range(start, start + M)),)


@tunefleet.tunable(space=tunefleet.grid(step=range(6)), key=lambda x: dict(X=x))
def shift(x, *, config):
    while config["step"] >= 3 and flagged("hold"):
        time.sleep(0.05)
    work_for(5 + 2 * abs(config["step"] - 4))
    return x + 1


@tunefleet.workload(shift, reference=lambda x: x + 1)
def shifted(X):
    return (X,)
