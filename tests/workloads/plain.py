"""Plain Python workloads, which start in a fraction of a second."""

import time

import tunefleet


@tunefleet.tunable(
    space=tunefleet.grid(wait_ms=[6, 3, 1], style=["a", "b"]),
    key=lambda values: dict(N=len(values)),
    where=lambda config, N: config["style"] == "a" or N >= 8,
    default=dict(wait_ms=6, style="a"),
)
def total(values, *, config):
    time.sleep(config["wait_ms"] / 1e3)
    return sum(values)


@tunefleet.workload(total, reference=lambda values: sum(values), baseline=sum, flops=lambda N: N)
def sums(N, start=0):
    return (list(range(start, start + N)),)


@tunefleet.tunable(space=tunefleet.grid(step=range(60)), key=lambda x: {})
def slow(x, *, config):
    time.sleep(0.01 + config["step"] / 1e3)
    return x


@tunefleet.workload(slow, reference=lambda x: x)
def long_job():
    return (1.0,)
