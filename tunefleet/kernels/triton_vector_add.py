"""exp(x) + y in Triton, on a GPU or an Ascend NPU, for any number of elements."""

from typing import Any

import torch
import triton
import triton.language as tl

import tunefleet

_UNIFIED_BUFFER_BYTES = 192 << 10  # of one vector core of an Ascend A2 or A3. An Ascend 950 has more.
_MAX_NPU_PROGRAMS = 65535


@triton.jit
def _exp_add(x, y, out, N, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < N
    total = tl.exp(tl.load(x + at, inside).to(tl.float32)) + tl.load(y + at, inside).to(tl.float32)
    tl.store(out + at, total.to(out.dtype.element_ty), inside)


def _space(target: Any, N: int) -> Any:
    if not target.arch.startswith("Ascend"):
        return tunefleet.grid(BLOCK=[256, 512, 1024, 2048, 4096, 8192], num_warps=[2, 4, 8])
    blocks = [block for block in (1024, 2048, 4096, 8192, 16384) if triton.cdiv(N, block) <= _MAX_NPU_PROGRAMS]
    bases = tunefleet.grid(BLOCK=blocks or [16384])
    if target.toolchain.get("triton-ascend", "").startswith(("3.2.0", "3.2.1")):  # The vector options came in 3.2.2.
        return bases
    configs = tunefleet.ascend_space(bases, "vector", num_stages=[1, 2], enable_ubuf_saving=[True, False])
    # Each stage holds at least both inputs, as float32.
    return [c for c in configs if 2 * 4 * c["BLOCK"] * c["num_stages"] <= _UNIFIED_BUFFER_BYTES]


@tunefleet.tunable(
    space=_space,
    key=lambda x, y: dict(N=x.numel()),
    default=dict(BLOCK=1024, num_warps=4),
    name="triton_vector_add",
)
def exp_add(x: torch.Tensor, y: torch.Tensor, *, config: Any) -> torch.Tensor:
    if x.shape != y.shape:
        raise ValueError(f"x and y must have one shape, not {tuple(x.shape)} and {tuple(y.shape)}")
    out = x.new_empty(x.shape)
    _exp_add[(triton.cdiv(x.numel(), config["BLOCK"]),)](x.contiguous(), y.contiguous(), out, x.numel(), **config)
    return out


@tunefleet.workload(
    exp_add,
    reference=lambda x, y: x.float().exp() + y.float(),
    baseline=lambda x, y: x.exp() + y,
    bytes=lambda N, dtype: 3 * N * dtype.itemsize,
)
def triton_vector_add(N: int, dtype: torch.dtype = torch.float32) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.randn(N, dtype=dtype), torch.randn(N, dtype=dtype)
