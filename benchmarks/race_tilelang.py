"""Job B as a workload, and under TileLang's AutoTuner with its fastest flags when run as a script."""

import json
import sys

import tilelang
import torch
from race_tilelang_kernel import tl_gemm

import tunefleet

SPACE = tunefleet.grid(bm=[64, 128, 256], bn=[64, 128, 256], bk=[32, 64], stages=[2, 3, 4], threads=[128, 256])
kernel = tilelang.jit(tl_gemm)


@tunefleet.tunable(space=SPACE, key=lambda a, b: dict(M=a.shape[0], N=b.shape[0], K=a.shape[1]), name="tl_gemm")
def matmul(a, b, *, config):
    (M, K), N = a.shape, b.shape[0]
    c = a.new_empty(M, N)
    kernel(M, N, K, **config)(a, b, c)
    return c


@tunefleet.workload(matmul, reference=lambda a, b: a.float() @ b.float().T, flops=lambda M, N, K: 2 * M * N * K)
def gemm(M, N, K):
    return torch.randn(M, K, dtype=torch.float16), torch.randn(N, K, dtype=torch.float16)


def peer(M, N, K):
    from tilelang.autotuner import AutoTuner

    def factory(bm=None, bn=None, bk=None, stages=None, threads=None):
        return tl_gemm(M, N, K, bm, bn, bk, stages, threads)

    tuner = AutoTuner.from_kernel(factory, [dict(config) for config in SPACE]).set_compile_args(out_idx=[-1])
    tuner.set_profile_args(supply_type=tilelang.TensorSupplyType.Normal, ref_prog=lambda a, b: a @ b.T, atol=0.1)
    result = tuner.run(use_pipeline=True, enable_grouped_compile=True, group_compile_size=4, early_stop=True)
    return dict(key=dict(M=M, N=N, K=K), config={name: result.config[name] for name in SPACE.axes})


if __name__ == "__main__":
    print("\n" + json.dumps(dict(winners=[peer(**case) for case in json.loads(sys.argv[1])])))
