"""A script with a @tilelang.autotune GEMM in each style, for a GPU if there is one and else for the C target."""

import json

import tilelang
import tilelang.language as T
import torch
from tilelang.autotuner.tuner import AutoTuner

ON_GPU = torch.cuda.is_available()
DTYPE = "float16" if ON_GPU else "float32"
jit = tilelang.jit() if ON_GPU else tilelang.jit(target="c", target_host="c", execution_backend="cython")
benchmarks = []
stock_run = AutoTuner.run
AutoTuner.run = lambda *args, **kwargs: benchmarks.append(1) or stock_run(*args, **kwargs)


@T.macro
def on_gpu(A, B, C, tile, skip):
    with T.Kernel(A.shape[0] // tile, B.shape[0] // tile, threads=128) as (row, column):
        a, b = T.alloc_shared((tile, 32), DTYPE), T.alloc_shared((tile, 32), DTYPE)
        total = T.alloc_fragment((tile, tile), "float32")
        T.clear(total)
        for step in T.Pipelined(A.shape[1] // 32 - skip, num_stages=2):
            T.copy(A[row * tile, step * 32], a)
            T.copy(B[column * tile, step * 32], b)
            T.gemm(a, b, total, transpose_B=True)
        T.copy(total, C[row * tile, column * tile])


@T.macro
def on_cpu(A, B, C, tile, skip):
    with T.Kernel(A.shape[0] // tile, B.shape[0] // tile) as (row, column):
        for i, j in T.grid(tile, tile):
            C[row * tile + i, column * tile + j] = 0
            for k in T.serial(A.shape[1] - 32 * skip):
                C[row * tile + i, column * tile + j] += A[row * tile + i, k] * B[column * tile + j, k]


multiply = on_gpu if ON_GPU else on_cpu


@tilelang.autotune(configs=lambda M, N, K: [dict(tile=64, skip=0), dict(tile=64, skip=1)])
@jit
def factory(M, N, K, tile=64, skip=0):
    @T.prim_func
    def gemm(A: T.Tensor((M, K), DTYPE), B: T.Tensor((N, K), DTYPE), C: T.Tensor((M, N), DTYPE)):
        multiply(A, B, C, tile, skip)

    return gemm


@tilelang.autotune(configs=[dict(tile=64), dict(tile=128)])
@jit
def eager(A, B, tile: int = 64):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), DTYPE)
    B: T.Tensor((N, K), DTYPE)
    C = T.empty((M, N), DTYPE)
    multiply(A, B, C, tile, 0)
    return C


a, b = torch.randn(2, 128, 64, dtype=getattr(torch, DTYPE), device="cuda" if ON_GPU else "cpu")
want = a.float() @ b.float().T
kernel = factory(128, 128, 64)
for _ in range(3):
    c = a.new_empty(128, 128)
    kernel(a, b, c)
    torch.testing.assert_close(c.float(), want, rtol=0.02, atol=0.05)
torch.testing.assert_close(eager(a, b).float(), want, rtol=0.02, atol=0.05)
print(json.dumps({"benchmarks": len(benchmarks)}))
