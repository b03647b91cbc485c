"""A plain function with the key and parameters of a fused MoE. A larger BLOCK_SIZE_M is faster, and 48 is wrong."""

import time

import tunefleet


def add(values):
    return sum(values)


@tunefleet.tunable(
    space=tunefleet.grid(BLOCK_SIZE_M=[16, 32], GROUP_SIZE_M=[1], reduce=[add]),
    key=lambda values, E, N: dict(M=len(values), E=E, N=N),
    where=lambda config: config["BLOCK_SIZE_M"] != 24,
)
def experts(values, E, N, *, config):
    time.sleep(0.32 / config["BLOCK_SIZE_M"])
    return config["reduce"](values) + (config["BLOCK_SIZE_M"] == 48)


@tunefleet.workload(experts, reference=lambda values, E, N: sum(values))
def layer(M, E=8, N=64):
    return list(range(M)), E, N


@tunefleet.workload(experts, reference=lambda values, E, N: sum(values))
def other_values(M):
    return [1] * M, 8, 64
