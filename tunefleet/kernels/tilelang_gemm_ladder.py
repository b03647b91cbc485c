"""Five float16 GEMMs in TileLang, each of which adds one technique to the last. All compute A @ B.T.

The parameter `rung`, from 1 to 5, chooses one. `tunefleet tune tilelang_gemm_ladder` tunes all five, so that each is
compared with its best config.
"""

from typing import Any

import tilelang
import tilelang.language as T
import torch
from tilelang.cuda.intrinsics import TensorCoreIntrinEmitter, make_mma_swizzle_layout
from tilelang.layout import make_swizzled_layout

import tunefleet

HALF, FLOAT = "float16", "float32"


@tilelang.jit
def naive(M: int, N: int, K: int, BM: int, BN: int, BK: int, threads: int) -> Any:
    """Each block owns a tile of C, and reads every operand from global memory."""

    @T.prim_func
    def gemm(A: T.Tensor((M, K), HALF), B: T.Tensor((N, K), HALF), C: T.Tensor((M, N), HALF)):
        with T.Kernel(T.ceildiv(N, BN), T.ceildiv(M, BM), threads=threads) as (x, y):
            total = T.alloc_fragment((BM, BN), FLOAT)
            T.clear(total)
            for step in T.serial(T.ceildiv(K, BK)):
                for i, j in T.Parallel(BM, BN):
                    for k in T.serial(BK):
                        at = step * BK + k
                        total[i, j] += T.cast(A[y * BM + i, at], FLOAT) * T.cast(B[x * BN + j, at], FLOAT)
            T.copy(total, C[y * BM, x * BN])

    return gemm


@tilelang.jit
def shared(M: int, N: int, K: int, BM: int, BN: int, BK: int, threads: int) -> Any:
    """Tiles are staged in shared memory, and T.gemm multiplies them on tensor cores."""

    @T.prim_func
    def gemm(A: T.Tensor((M, K), HALF), B: T.Tensor((N, K), HALF), C: T.Tensor((M, N), HALF)):
        with T.Kernel(T.ceildiv(N, BN), T.ceildiv(M, BM), threads=threads) as (x, y):
            a, b = T.alloc_shared((BM, BK), HALF), T.alloc_shared((BN, BK), HALF)
            total = T.alloc_fragment((BM, BN), FLOAT)
            T.clear(total)
            for step in T.serial(T.ceildiv(K, BK)):
                T.copy(A[y * BM, step * BK], a)
                T.copy(B[x * BN, step * BK], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C[y * BM, x * BN])

    return gemm


@tilelang.jit
def pipelined(M: int, N: int, K: int, BM: int, BN: int, BK: int, threads: int, stages: int = 2) -> Any:
    """T.Pipelined loads the next tiles while this one is multiplied."""

    @T.prim_func
    def gemm(A: T.Tensor((M, K), HALF), B: T.Tensor((N, K), HALF), C: T.Tensor((M, N), HALF)):
        with T.Kernel(T.ceildiv(N, BN), T.ceildiv(M, BM), threads=threads) as (x, y):
            a, b = T.alloc_shared((BM, BK), HALF), T.alloc_shared((BN, BK), HALF)
            total = T.alloc_fragment((BM, BN), FLOAT)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, BK), num_stages=stages):
                T.copy(A[y * BM, step * BK], a)
                T.copy(B[x * BN, step * BK], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, C[y * BM, x * BN])

    return gemm


@tilelang.jit
def swizzled(M: int, N: int, K: int, BM: int, BN: int, BK: int, threads: int, stages: int = 2) -> Any:
    """Swizzled layouts spread shared memory over its banks, and T.use_swizzle orders the blocks for L2.

    T.gemm infers such layouts for its operands anyway. What this adds is the block order, and a shared tile for C.
    """

    @T.prim_func
    def gemm(A: T.Tensor((M, K), HALF), B: T.Tensor((N, K), HALF), C: T.Tensor((M, N), HALF)):
        with T.Kernel(T.ceildiv(N, BN), T.ceildiv(M, BM), threads=threads) as (x, y):
            a, b, c = T.alloc_shared((BM, BK), HALF), T.alloc_shared((BN, BK), HALF), T.alloc_shared((BM, BN), HALF)
            total = T.alloc_fragment((BM, BN), FLOAT)
            T.annotate_layout({a: make_swizzled_layout(a), b: make_swizzled_layout(b), c: make_swizzled_layout(c)})
            T.use_swizzle(panel_size=8)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, BK), num_stages=stages):
                T.copy(A[y * BM, step * BK], a)
                T.copy(B[x * BN, step * BK], b)
                T.gemm(a, b, total, transpose_B=True)
            T.copy(total, c)
            T.copy(c, C[y * BM, x * BN])

    return gemm


@tilelang.jit
def intrinsics(M: int, N: int, K: int, BM: int, BN: int, BK: int, threads: int, stages: int = 2) -> Any:
    """Each warp issues its own ldmatrix, mma and stmatrix.

    These are Ampere's instructions. On Hopper T.gemm uses the faster wgmma, so this rung is for control, not speed.
    """
    # The block's warps form a grid: this many down the tile, and the rest across it.
    down = 2 if BM < BN or threads == 128 else 4
    across = threads // 32 // down
    warp = TensorCoreIntrinEmitter(
        a_dtype=HALF,
        b_dtype=HALF,
        accum_dtype=FLOAT,
        b_transposed=True,
        block_row_warps=down,
        block_col_warps=across,
        warp_row_tiles=BM // down,
        warp_col_tiles=BN // across,
        chunk=BK,
    )

    @T.prim_func
    def gemm(A: T.Tensor((M, K), HALF), B: T.Tensor((N, K), HALF), C: T.Tensor((M, N), HALF)):
        with T.Kernel(T.ceildiv(N, BN), T.ceildiv(M, BM), threads=threads) as (x, y):
            a, b, c = T.alloc_shared((BM, BK), HALF), T.alloc_shared((BN, BK), HALF), T.alloc_shared((BM, BN), HALF)
            a_held = T.alloc_local(warp.warp_rows * warp.local_size_a, HALF)
            b_held = T.alloc_local(warp.warp_cols * warp.local_size_b, HALF)
            total = T.alloc_local(warp.warp_rows * warp.warp_cols * warp.local_size_out, FLOAT)
            T.annotate_layout(
                {a: make_mma_swizzle_layout(a), b: make_mma_swizzle_layout(b), c: make_swizzled_layout(c)}
            )
            T.use_swizzle(panel_size=8)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, BK), num_stages=stages):
                for i, k in T.Parallel(BM, BK):
                    a[i, k] = A[y * BM + i, step * BK + k]
                for j, k in T.Parallel(BN, BK):
                    b[j, k] = B[x * BN + j, step * BK + k]
                for k in T.serial(BK // warp.micro_size_k):
                    warp.ldmatrix_a(a_held, a, k)
                    warp.ldmatrix_b(b_held, b, k)
                    warp.mma(a_held, b_held, total)
            warp.stmatrix(total, c)
            for i, j in T.Parallel(BM, BN):
                C[y * BM + i, x * BN + j] = c[i, j]

    return gemm


_RUNGS = {"1_naive": naive, "2_shared": shared, "3_pipelined": pipelined, "4_swizzled": swizzled, "5_mma": intrinsics}
_DEFAULT = dict(BM=64, BN=64, BK=32, threads=128)


def _space(rung: str, target: Any) -> list[Any]:
    if rung == "1_naive":
        return list(tunefleet.grid(BM=[32, 64], BN=[32, 64], BK=[32], threads=[128, 256]))
    staged = {} if rung == "2_shared" else dict(stages=[3, 4])
    tiles = tunefleet.grid(BM=[128], BN=[128, 256], BK=[32, 64], threads=[128, 256], **staged)
    # The accumulator must fit in registers, and the pipeline in shared memory.
    return [_DEFAULT] + [
        c
        for c in tiles
        if c["BM"] * c["BN"] <= 128 * c["threads"]
        and 2 * (c["BM"] + c["BN"]) * c["BK"] * c.get("stages", 1) <= (target.shared_bytes or 64 << 10)
    ]


@tunefleet.tunable(
    space=_space,
    key=lambda a, b, rung: dict(M=a.shape[0], N=b.shape[0], K=a.shape[1]),
    default=_DEFAULT,
    name="tilelang_gemm_ladder",
)
def gemm(a: torch.Tensor, b: torch.Tensor, rung: str, *, config: Any) -> torch.Tensor:
    (M, K), N = a.shape, b.shape[0]
    c = a.new_empty(M, N)
    _RUNGS[rung](M, N, K, **config)(a.contiguous(), b.contiguous(), c)
    return c


@tunefleet.workload(
    gemm,
    reference=lambda a, b, rung: a.float() @ b.float().T,
    baseline=lambda a, b, rung: a @ b.T,
    flops=lambda M, N, K: 2 * M * N * K,
    grid=dict(rung=[1, 2, 3, 4, 5]),
)
def tilelang_gemm_ladder(M: int = 4096, N: int = 4096, K: int = 4096, rung: int = 5) -> Any:
    if rung not in range(1, len(_RUNGS) + 1):
        raise tunefleet.BadInput(f"the rungs are 1 to {len(_RUNGS)}, not {rung}")
    return torch.randn(M, K, dtype=torch.float16), torch.randn(N, K, dtype=torch.float16), list(_RUNGS)[rung - 1]
