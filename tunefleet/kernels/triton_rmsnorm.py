"""RMSNorm over the last dimension in Triton, for any M and N."""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tunefleet

_EPS = 1e-6


@triton.jit(do_not_specialize=["M"])
def _rmsnorm(x, weight, out, M, N, eps, ROWS: tl.constexpr, BLOCK: tl.constexpr, WHOLE_ROW: tl.constexpr):
    rows = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    x += rows * N + columns
    out += rows * N + columns
    if WHOLE_ROW:  # The row fits in one block, so it stays in registers and is read only once.
        inside = (rows < M) & (columns < N)
        values, gains = tl.load(x, inside, 0.0).to(tl.float32), tl.load(weight + columns, columns < N)
        scale = tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / N + eps)
        tl.store(out, (values * scale * gains).to(out.dtype.element_ty), inside)
    else:
        squares = tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, N, BLOCK):
            values = tl.load(x + start, (rows < M) & (columns < N - start), 0.0).to(tl.float32)
            squares += values * values
        scale = tl.rsqrt(tl.sum(squares, 1, keep_dims=True) / N + eps)
        for start in range(0, N, BLOCK):
            inside = (rows < M) & (columns < N - start)
            gains = tl.load(weight + start + columns, columns < N - start)
            tl.store(out + start, (tl.load(x + start, inside) * scale * gains).to(out.dtype.element_ty), inside)


_DEFAULT = dict(ROWS=1, BLOCK=1024, num_warps=4)


def _suits(config: Any, M: int, N: int, target: Any) -> bool:
    """Whether a config's block suits the shape, and gives each thread neither too few values nor too many."""
    threads = config["num_warps"] * (64 if target.arch.startswith("gfx9") else 32)
    each = config["ROWS"] * config["BLOCK"] / threads  # values in each thread's registers
    sized = config["ROWS"] <= M and min(N, 1024) <= config["BLOCK"] < max(2 * N, 512)
    return config == _DEFAULT or (threads <= 1024 and 2 <= each <= 64 and sized)


@tunefleet.tunable(
    space=tunefleet.grid(ROWS=[1, 2, 4], BLOCK=[256, 512, 1024, 2048, 4096, 8192, 16384], num_warps=[2, 4, 8, 16, 32]),
    key=lambda x, weight, eps=_EPS: dict(M=x.numel() // x.shape[-1], N=x.shape[-1]),
    where=_suits,
    default=_DEFAULT,
    name="triton_rmsnorm",
)
def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = _EPS, *, config: Any) -> torch.Tensor:
    if weight.shape != x.shape[-1:]:
        raise ValueError(f"the weight must be [{x.shape[-1]}], not {list(weight.shape)}")
    N, out = x.shape[-1], x.new_empty(x.shape)
    M = x.numel() // N
    launch = _rmsnorm[(triton.cdiv(M, config["ROWS"]),)]
    launch(x.contiguous(), weight.contiguous(), out, M, N, eps, WHOLE_ROW=config["BLOCK"] >= N, **config)
    return out


@tunefleet.workload(
    rmsnorm,
    reference=lambda x, weight: F.rms_norm(x.float(), weight.shape, weight.float(), _EPS),
    baseline=lambda x, weight: F.rms_norm(x, weight.shape, weight, _EPS),
    bytes=lambda M, N, dtype: (2 * M + 1) * N * dtype.itemsize,
)
def triton_rmsnorm(M: int, N: int = 4096, dtype: torch.dtype = torch.float16) -> Any:
    # The rows differ in magnitude, so a kernel that scales a row by another row's norm fails the check.
    return (torch.randn(M, N) * (1 + 3 * torch.rand(M, 1))).to(dtype), torch.randn(N, dtype=dtype)
