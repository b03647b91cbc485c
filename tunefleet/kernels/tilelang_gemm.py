"""C = A @ B.T in TileLang, on a GPU, an NPU or a CPU. B is [N, K], as the weights of a linear layer are."""

from typing import Any

import tilelang
import tilelang.language as T
import torch

import tunefleet


@tilelang.jit
def _gpu_kernel(M: int, N: int, K: int, dtype: str, BM: int, BN: int, BK: int, stages: int, threads: int) -> Any:
    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)) -> None:  # type: ignore[valid-type]
        with T.Kernel(T.ceildiv(N, BN), T.ceildiv(M, BM), threads=threads) as (column, row):
            a_tile = T.alloc_shared((BM, BK), dtype)
            b_tile = T.alloc_shared((BN, BK), dtype)
            c_tile = T.alloc_shared((BM, BN), dtype)
            total = T.alloc_fragment((BM, BN), "float32")
            T.use_swizzle(panel_size=8)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, BK), num_stages=stages):
                T.copy(A[row * BM, step * BK], a_tile)
                T.copy(B[column * BN, step * BK], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_B=True)
            T.copy(total, c_tile)
            T.copy(c_tile, C[row * BM, column * BN])

    return gemm


@tilelang.jit(target="c", target_host="c", execution_backend="cython", compile_flags=["-O3", "-march=native"])
def _cpu_kernel(M: int, N: int, K: int, dtype: str, BM: int, BN: int, BK: int) -> Any:
    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)) -> None:  # type: ignore[valid-type]
        with T.Kernel(T.ceildiv(N, BN), T.ceildiv(M, BM)) as (column, row):
            a_tile = T.alloc_local((BM, BK), "float32")
            b_tile = T.alloc_local((BK, BN), "float32")
            total = T.alloc_local((BM, BN), "float32")
            for i, j in T.grid(BM, BN):
                total[i, j] = 0
            for step in T.serial(T.ceildiv(K, BK)):
                for i, k in T.grid(BM, BK):
                    a_tile[i, k] = A[row * BM + i, step * BK + k]
                for j, k in T.grid(BN, BK):
                    b_tile[k, j] = B[column * BN + j, step * BK + k]
                for i, k, j in T.grid(BM, BK, BN):
                    total[i, j] += a_tile[i, k] * b_tile[k, j]
            for i, j in T.grid(BM, BN):
                C[row * BM + i, column * BN + j] = total[i, j]

    return gemm


def _npu_kernel(*args: Any, **config: Any) -> Any:
    from tunefleet.kernels.tilelang_gemm_ascend import kernel

    return kernel(*args, **config)


def _space(target: Any, M: int, N: int, K: int, dtype: str) -> Any:
    if target.arch.startswith("Ascend"):
        from tunefleet.kernels.tilelang_gemm_ascend import space

        return space(target.arch, M, N, K, dtype)
    if target.arch == "cpu":
        return tunefleet.grid(BM=[32, 64], BN=[16, 32, 64, 128], BK=[16, 32, 64])
    tiles = tunefleet.grid(BM=[64, 128, 256], BN=[64, 128, 256], BK=[32, 64], stages=[2, 3, 4], threads=[128, 256])
    # The accumulator must fit in registers, and a tile twice as tall as the problem only wastes work.
    return [c for c in tiles if c["BM"] * c["BN"] <= 128 * c["threads"] and c["BM"] <= max(64, 2 * M)]


@tunefleet.tunable(
    space=_space,
    key=lambda a, b: dict(M=a.shape[0], N=b.shape[0], K=a.shape[1]),
    name="tilelang_gemm",
)
def gemm(a: torch.Tensor, b: torch.Tensor, *, config: Any) -> torch.Tensor:
    (M, K), N = a.shape, b.shape[0]
    c = a.new_empty(M, N)
    kernel = {"cpu": _cpu_kernel, "npu": _npu_kernel}.get(a.device.type, _gpu_kernel)
    kernel(M, N, K, str(a.dtype).removeprefix("torch."), **config)(a.contiguous(), b.contiguous(), c)
    return c


@tunefleet.workload(
    gemm,
    reference=lambda a, b: a.float() @ b.float().T,
    baseline=lambda a, b: a @ b.T,
    flops=lambda M, N, K: 2 * M * N * K,
)
def tilelang_gemm(M: int, N: int, K: int, dtype: torch.dtype | None = None) -> tuple[torch.Tensor, torch.Tensor]:
    """float16 on an accelerator and float32 on a CPU, unless ``dtype`` says otherwise."""
    dtype = dtype or (torch.float32 if torch.empty(0).device.type == "cpu" else torch.float16)
    return torch.randn(M, K, dtype=dtype), torch.randn(N, K, dtype=dtype)
