"""What the two attention kernels share. q, k and v are [batch, heads, sequence, head size]."""

from typing import Any

import torch
import torch.nn.functional as F

import tunefleet

LOG2_E = 1.4426950408889634  # Scores are kept in base 2, where the exponential is one instruction.


def key(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> dict[str, int]:
    return dict(zip("BHSD", q.shape, strict=True))


def checked(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> list[torch.Tensor]:
    """The inputs, made contiguous. Raises if the kernels can't take their shapes."""
    if not q.shape == k.shape == v.shape or q.shape[-1] not in (16, 32, 64, 128, 256):
        raise ValueError("q, k and v must have one shape, with a head size of 16, 32, 64, 128 or 256")
    return [x.contiguous() for x in (q, k, v)]


def with_torch(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def reference(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return with_torch(q.float(), k.float(), v.float())


def flops(S: int, B: int, H: int, D: int) -> int:
    """Two matrix products, counted only for the scores on and below the diagonal."""
    return 2 * B * H * S * (S + 1) * D


def inputs(S: int, B: int, H: int, D: int, dtype: torch.dtype) -> Any:
    if D not in (16, 32, 64, 128, 256):
        raise tunefleet.BadInput(f"the head size D must be 16, 32, 64, 128 or 256, not {D}")
    return tuple(torch.randn(B, H, S, D, dtype=dtype) for _ in range(3))
