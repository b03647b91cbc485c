"""A @tilelang.autotune GEMM in both styles, for a GPU if there is one and else for the C target."""

import tilelang
import tilelang.language as T
import torch

import tunefleet

ON_GPU = torch.cuda.is_available()
DTYPE = "float16" if ON_GPU else "float32"
jit = tilelang.jit() if ON_GPU else tilelang.jit(target="c", target_host="c", execution_backend="cython")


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
CONFIGS = [dict(tile=64, skip=1), dict(tile=64, skip=0), dict(tile=128, skip=0)]


def reference(a, b):
    return a.float() @ b.float().T


@tilelang.autotune(configs=lambda M, N, K: [config for config in CONFIGS if config["tile"] <= M])
@jit
def factory(M, N, K, tile=64, skip=0):
    @T.prim_func
    def gemm(A: T.Tensor((M, K), DTYPE), B: T.Tensor((N, K), DTYPE), C: T.Tensor((M, N), DTYPE)):
        multiply(A, B, C, tile, skip)

    return gemm


@tilelang.autotune(configs=CONFIGS, ref_prog=reference, rtol=0.02, atol=0.05)
@jit
def eager(A, B, tile: int = 64, skip: int = 0):
    M, N, K = T.const("M, N, K")
    A: T.Tensor((M, K), DTYPE)
    B: T.Tensor((N, K), DTYPE)
    C = T.empty((M, N), DTYPE)
    multiply(A, B, C, tile, skip)
    return C


def through_factory(a, b):
    c = a.new_empty(len(a), len(b))
    factory(len(a), len(b), a.shape[1])(a, b, c)
    return c


def inputs(M):
    return torch.randn(M, 128, dtype=getattr(torch, DTYPE)), torch.randn(128, 128, dtype=getattr(torch, DTYPE))


factory_style = tunefleet.workload(through_factory, reference=reference)(inputs)
eager_style = tunefleet.workload(eager)(inputs)
