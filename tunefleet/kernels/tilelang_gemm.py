"""A @ B.T in TileLang, with an optional ReLU, on a GPU, an NPU or a CPU. B is [N, K], as weights are."""

from typing import Any

import tilelang
import tilelang.language as T
import torch

import tunefleet


@tilelang.jit
def _gpu_kernel(
    N: int, K: int, dtype: str, relu: bool, BM: int, BN: int, BK: int, stages: int, threads: int, panel: int
) -> Any:
    M = T.dynamic("M")  # One compile serves every batch size.

    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(T.ceildiv(N, BN), T.ceildiv(M, BM), threads=threads) as (column, row):
            a_tile = T.alloc_shared((BM, BK), dtype)
            b_tile = T.alloc_shared((BN, BK), dtype)
            c_tile = T.alloc_shared((BM, BN), dtype)
            total = T.alloc_fragment((BM, BN), "float32")
            # Rasterization: blocks run in panels of this many rows, so those in flight share their inputs in L2.
            T.use_swizzle(panel_size=panel, enable=panel > 0)
            T.clear(total)
            for step in T.Pipelined(T.ceildiv(K, BK), num_stages=stages):
                T.copy(A[row * BM, step * BK], a_tile)
                T.copy(B[column * BN, step * BK], b_tile)
                T.gemm(a_tile, b_tile, total, transpose_B=True)
            if relu:
                for i, j in T.Parallel(BM, BN):
                    total[i, j] = T.max(total[i, j], 0)
            T.copy(total, c_tile)
            T.copy(c_tile, C[row * BM, column * BN])

    return gemm


@tilelang.jit(target="c", target_host="c", execution_backend="cython", compile_flags=["-O3", "-march=native"])
def _cpu_kernel(M: int, N: int, K: int, dtype: str, relu: bool, BM: int, BN: int, BK: int) -> Any:
    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)) -> None:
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
                C[row * BM + i, column * BN + j] = T.max(total[i, j], 0) if relu else total[i, j]

    return gemm


def _npu_kernel(*args: Any, **config: Any) -> Any:
    """Imported on first use, because it needs TileLang's Ascend dialect."""
    from tunefleet.kernels.tilelang_gemm_ascend import kernel

    return kernel(*args, **config)


_DEFAULT = dict(BM=64, BN=64, BK=32, stages=2, threads=128, panel=0)
_GPU_GRID = tunefleet.grid(
    BM=[64, 128, 256], BN=[32, 64, 128, 256], BK=[64, 128], stages=[3, 4, 6, 8], threads=[128, 256], panel=[0, 8]
)


def _space(target: Any, M: int, N: int, K: int, dtype: str, relu: bool = False) -> Any:
    if target.arch.startswith("Ascend"):
        from tunefleet.kernels.tilelang_gemm_ascend import space

        if relu:
            raise tunefleet.BadInput("tilelang_gemm has no ReLU on an NPU")
        return space(target.arch, M, N, K, dtype)
    if target.arch == "cpu":
        return tunefleet.grid(BM=[32, 64], BN=[16, 32, 64, 128], BK=[16, 32, 64])
    # The conditions drop configs that would be correct but slow. In order: a tile too small for its threads, a tile
    # far taller than M, small tiles for a large problem, and panels where there are too few rows of tiles to reorder.
    return [_DEFAULT] + [
        c
        for c in _GPU_GRID
        if c["BM"] * c["BN"] >= 32 * c["threads"] - 2048
        and c["BM"] <= max(64, 2 * M)
        and (c["BM"] * c["BN"] >= 128 * 128 or M * N <= 512 * c["BM"] * c["BN"])
        and (not c["panel"] or M > 2 * c["BM"])
    ]


def _hints(target: Any, M: int, N: int, K: int, dtype: str) -> Any:
    """Configs to try first on an NVIDIA GPU, from TileLang's Carver."""
    return tunefleet.carver_space(max(M, 128), N, K, dtype, top=4) if target.arch.startswith("sm_") else []


def _fits(config: Any, dtype: str, target: Any) -> bool:
    """Whether a GPU config fits in registers and shared memory. CPU and NPU configs have no ``threads``."""
    if "threads" not in config or target.arch.startswith("Ascend"):
        return "threads" not in config
    tile, size = config["BM"] * config["BN"], getattr(torch, dtype).itemsize
    shared = size * max((config["BM"] + config["BN"]) * config["BK"] * config["stages"], tile)
    return bool(tile <= 128 * config["threads"] and shared <= (target.shared_bytes or shared))


@tunefleet.tunable(
    space=_space,
    hints=_hints,
    key=lambda a, b, relu=False: dict(M=a.shape[0], N=b.shape[0], K=a.shape[1]),
    where=_fits,
    default=_DEFAULT,
    name="tilelang_gemm",
)
def gemm(a: torch.Tensor, b: torch.Tensor, relu: bool = False, *, config: Any) -> torch.Tensor:
    (M, K), N, dtype = a.shape, b.shape[0], str(a.dtype).removeprefix("torch.")
    if a.device.type == "cpu":
        kernel = _cpu_kernel(M, N, K, dtype, relu, config["BM"], config["BN"], config["BK"])
    elif a.device.type == "npu":
        kernel = _npu_kernel(M, N, K, dtype, **config)
    else:
        kernel = _gpu_kernel(N, K, dtype, relu, **config)
    c = a.new_empty(M, N)
    kernel(a.contiguous(), b.contiguous(), c)
    return c


def _with_torch(a: torch.Tensor, b: torch.Tensor, relu: bool) -> torch.Tensor:
    return (a @ b.T).relu_() if relu else a @ b.T


@tunefleet.workload(
    gemm,
    reference=lambda a, b, relu: _with_torch(a.float(), b.float(), relu),
    baseline=_with_torch,
    flops=lambda M, N, K: 2 * M * N * K,
)
def tilelang_gemm(M: int, N: int, K: int, dtype: torch.dtype | None = None, relu: bool = False) -> Any:
    """float16 on an accelerator and float32 on a CPU, unless ``dtype`` says otherwise."""
    dtype = dtype or (torch.float32 if torch.empty(0).device.type == "cpu" else torch.float16)
    return torch.randn(M, K, dtype=dtype), torch.randn(N, K, dtype=dtype), bool(relu)
