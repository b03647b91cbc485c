"""C = A @ B.T in Triton, for any M, N and K. B is [N, K], as the weights of a linear layer are."""

from typing import Any

import torch
import triton
import triton.language as tl

import tunefleet


@triton.jit
def _tile(index, M, N, BM: tl.constexpr, BN: tl.constexpr, GROUP: tl.constexpr):  # type: ignore[no-untyped-def]
    """Tiles are visited down bands of GROUP rows, so that those in flight together share their inputs in L2."""
    per_band = GROUP * tl.cdiv(N, BN)
    top = index // per_band * GROUP
    height = tl.minimum(tl.cdiv(M, BM) - top, GROUP)
    return (top + index % per_band % height) * BM, index % per_band // height * BN


@triton.jit
def _gemm(a, b, c, M, N, K, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, GROUP: tl.constexpr):  # type: ignore[no-untyped-def]
    top, left = _tile(tl.program_id(0), M, N, BM, BN, GROUP)
    rows, columns, depth = top + tl.arange(0, BM), left + tl.arange(0, BN), tl.arange(0, BK)
    # Rows past the edge wrap around, which needs no mask. Their results are not stored.
    a += (rows % M).to(tl.int64)[:, None] * K + depth[None, :]
    b += (columns % N).to(tl.int64)[None, :] * K + depth[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(0, K, BK):
        inside = depth < K - start
        total = tl.dot(tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0), total)
        a += BK
        b += BK
    c += rows.to(tl.int64)[:, None] * N + columns[None, :]
    tl.store(c, total.to(c.dtype.element_ty), (rows < M)[:, None] & (columns < N)[None, :])


def _sensible(config: Any, M: int) -> bool:
    tile = config["BM"] * config["BN"]
    fits_registers = tile <= 128 * 32 * config["num_warps"]
    return bool(fits_registers and config["BM"] <= max(64, 2 * M))


@tunefleet.tunable(
    space=tunefleet.grid(
        BM=[16, 32, 64, 128, 256],
        BN=[32, 64, 128, 256],
        BK=[32, 64, 128],
        GROUP=[8],
        num_warps=[4, 8],
        num_stages=[3, 4, 5],
    ),
    key=lambda a, b: dict(M=a.shape[0], N=b.shape[0], K=a.shape[1]),
    where=_sensible,
    default=dict(BM=64, BN=64, BK=32, GROUP=8, num_warps=4, num_stages=3),
    name="triton_gemm",
)
def gemm(a: torch.Tensor, b: torch.Tensor, *, config: Any) -> torch.Tensor:
    (M, K), N = a.shape, b.shape[0]
    c = a.new_empty(M, N)
    tiles = triton.cdiv(M, config["BM"]) * triton.cdiv(N, config["BN"])
    _gemm[(tiles,)](a.contiguous(), b.contiguous(), c, M, N, K, **config)
    return c


@tunefleet.workload(
    gemm,
    reference=lambda a, b: a.float() @ b.float().T,
    baseline=lambda a, b: a @ b.T,
    flops=lambda M, N, K: 2 * M * N * K,
)
def triton_gemm(M: int, N: int, K: int, dtype: torch.dtype = torch.float16) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(M, K, dtype=dtype), torch.randn(N, K, dtype=dtype)
