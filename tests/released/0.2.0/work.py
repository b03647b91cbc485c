import time

import tunefleet


@tunefleet.tunable(
    space=tunefleet.grid(tile=[1, 2, 3, 4, 5], mode=["a"]),
    key=lambda values, exact=True: dict(M=len(values)),
    default=dict(tile=4, mode="a"),
)
def total(values, exact=True, *, config):
    time.sleep(config["tile"] / 1e3)
    return sum(values) + (config["tile"] == 5), config["tile"]


@tunefleet.workload(total, reference=lambda values: (sum(values), None), flops=lambda M: M)
def sums(M):
    return (list(range(M)),)
