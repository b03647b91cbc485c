"""The body and the space of ``tilelang_gemm`` on an Ascend 950, for which TileLang has a dialect of its own."""

from typing import Any

import tilelang
import tilelang.ascend.language as T

import tunefleet

# The buffers of one cube core: L1 holds the input tiles, and L0C the float32 accumulator.
_L1_BYTES = 512 << 10
_L0C_BYTES = 256 << 10
_ELEMENT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}
_CUBE_CORES = 32
# The prefixes of the architecture names that an Ascend 950 reports.
_ARCHS = ("Ascend950", "Ascend910_95")


def program(M: int, N: int, K: int, dtype: str, BM: int, BN: int, BK: int, stages: int) -> Any:
    if M % BM or N % BN or K % BK:  # TileLang would compile this, and the edge of C would never be written.
        raise ValueError(f"a {BM}x{BN}x{BK} tile doesn't divide M={M} N={N} K={K}")
    across = N // BN
    tiles = M // BM * across
    cores = min(tiles, _CUBE_CORES)

    @T.prim_func
    def gemm(A: T.Tensor((M, K), dtype), B: T.Tensor((N, K), dtype), C: T.Tensor((M, N), dtype)) -> None:
        with T.Kernel(cores) as core:
            a_tile = T.alloc_l1((BM, BK), dtype)
            b_tile = T.alloc_l1((BN, BK), dtype)
            total = T.alloc_l0c((BM, BN), "float32")
            for tile in T.Persistent([tiles], cores, core):
                top, left = tile // across * BM, tile % across * BN
                for step in T.Pipelined(K // BK, num_stages=stages):
                    T.copy(A[top, step * BK], a_tile)
                    T.copy(B[left, step * BK], b_tile)
                    T.gemm(a_tile, b_tile, total, transpose_B=True, clear_accum=step == 0)
                T.copy(total, C[top, left])

    return gemm


kernel = tilelang.jit(target="ascend")(program)


def fits(config: Any, M: int, N: int, K: int, dtype: str) -> bool:
    """Whether the tiles divide the problem and fit in the buffers.

    TileLang checks neither: it overruns L0C, leaves partial tiles out, and drops stages that L1 can't hold.
    """
    BM, BN, BK = config["BM"], config["BN"], config["BK"]
    divides = M % BM == N % BN == K % BK == 0
    in_l1 = (BM + BN) * BK * _ELEMENT_BYTES[dtype] * config["stages"]
    return bool(divides and BM * BN * 4 <= _L0C_BYTES and in_l1 <= _L1_BYTES)


def space(arch: str, M: int, N: int, K: int, dtype: str) -> list[Any]:
    if not arch.startswith(_ARCHS):
        raise tunefleet.BadInput(f"TileLang compiles for the Ascend 950 only, not {arch}: leave it out with --arch")
    if dtype not in _ELEMENT_BYTES:
        raise tunefleet.BadInput(f"tilelang_gemm on an NPU takes {', '.join(_ELEMENT_BYTES)}, not {dtype}")
    if M % 16 or N % 16 or K % 16:
        raise tunefleet.BadInput(f"tilelang_gemm on an NPU needs multiples of 16, not M={M} N={N} K={K}")
    tiles = tunefleet.grid(BM=_sides(M), BN=_sides(N), BK=_sides(K), stages=[1, 2])
    return [config for config in tiles if fits(config, M, N, K, dtype)]


def _sides(size: int) -> list[int]:
    """The three largest tile sides that divide a size."""
    return [side for side in (16, 32, 64, 128, 256) if size % side == 0][-3:]
