"""Job A and the wide GEMM job as workloads, and job A under triton.autotune when run as a script."""

import json
import sys

import torch
import triton
from race_kernels import NARROW, WIDE, gemm, launch

import tunefleet


def _workload(space, name):
    @tunefleet.tunable(space=space, key=lambda a, b: dict(M=a.shape[0], N=b.shape[0], K=a.shape[1]), name=name)
    def matmul(a, b, *, config):
        return launch(gemm, a, b, **config)

    @tunefleet.workload(matmul, reference=lambda a, b: a.float() @ b.float().T, flops=lambda M, N, K: 2 * M * N * K)
    def inputs(M, N, K):
        return torch.randn(M, K, dtype=torch.float16), torch.randn(N, K, dtype=torch.float16)

    return inputs


narrow, wide = _workload(NARROW, "narrow"), _workload(WIDE, "wide")


def peer(cases):
    options = ("num_warps", "num_stages")
    configs = [
        triton.Config({n: v for n, v in c.items() if n not in options}, **{n: c[n] for n in options}) for c in NARROW
    ]
    tuned = triton.autotune(configs, key=["M", "N", "K"])(gemm)
    winners = []
    for case in cases:
        with torch.device("cuda"):
            launch(tuned, *narrow(**case))
        winners.append(dict(key=case, config={name: tuned.best_config.all_kwargs()[name] for name in NARROW[0]}))
    return winners


if __name__ == "__main__":
    print(json.dumps(dict(winners=peer(json.loads(sys.argv[1])))))
