"""Causal attention, forward, in Triton, for any sequence length. The softmax is online, so no score is stored."""

from typing import Any

import torch
import triton
import triton.language as tl

import tunefleet
from tunefleet.kernels import attention


@triton.jit
def _attend(state, query, k, v, rows, start, end, S, scale, BN: tl.constexpr, DIAGONAL: tl.constexpr):
    """Adds the keys from ``start`` to ``end`` to the softmax of one block of queries.

    ``state`` has, for each row, the weighted sum of values, the sum of the weights, and the largest score so far.
    ``DIAGONAL`` applies the causal mask, which only keys near the diagonal need.
    """
    result, weight, peak = state
    D: tl.constexpr = query.shape[1]
    for first in range(start, end, BN):
        columns = first + tl.arange(0, BN)
        at = columns[:, None] * D + tl.arange(0, D)[None, :]
        if DIAGONAL:
            keys, values = tl.load(k + at, columns[:, None] < S, 0.0), tl.load(v + at, columns[:, None] < S, 0.0)
            scores = tl.where(columns[None, :] <= rows[:, None], tl.dot(query, keys.T), float("-inf"))
        else:
            keys, values = tl.load(k + at), tl.load(v + at)
            scores = tl.dot(query, keys.T)
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        # shares are these keys' weights. fade rescales the earlier sums to the new largest score.
        shares, fade = tl.exp2(scores * scale - new_peak[:, None]), tl.exp2(peak - new_peak)
        result = tl.dot(shares.to(values.dtype), values, result * fade[:, None])
        weight, peak = weight * fade + tl.sum(shares, 1), new_peak
    return result, weight, peak


@triton.jit(do_not_specialize=["S"])
def _attention(q, k, v, out, S, scale, D: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    blocks = tl.cdiv(S, BM)
    head = (tl.program_id(0) // blocks).to(tl.int64) * S * D
    top = (blocks - 1 - tl.program_id(0) % blocks) * BM  # The last rows have most to do, so they start first.
    rows = top + tl.arange(0, BM)
    at = head + rows[:, None] * D + tl.arange(0, D)[None, :]
    query = tl.load(q + at, rows[:, None] < S, 0.0)
    state = tl.zeros((BM, D), tl.float32), tl.zeros((BM,), tl.float32), tl.full((BM,), float("-inf"), tl.float32)
    # Every row of the block sees all the keys before this one.
    unmasked = top // BN * BN
    state = _attend(state, query, k + head, v + head, rows, 0, unmasked, S, scale, BN, False)
    state = _attend(state, query, k + head, v + head, rows, unmasked, tl.minimum(top + BM, S), S, scale, BN, True)
    tl.store(out + at, (state[0] / state[1][:, None]).to(out.dtype.element_ty), rows[:, None] < S)


_DEFAULT = dict(BM=64, BN=32, num_warps=4, num_stages=2)


def _suits(config: Any, S: int, D: int, dtype: str, target: Any) -> bool:
    """Whether a config fits in shared memory and registers, gives each warp rows, and has tiles that suit S."""
    BM, BN, warps = config["BM"], config["BN"], config["num_warps"]
    shared = (BM + 2 * BN * config["num_stages"]) * D * getattr(torch, dtype).itemsize
    in_registers = BM * (BN + D) <= 192 * 32 * warps
    # Each warp needs 16 rows. The exception is a 16-row tile with 4 warps, for short sequences.
    fills = BM >= 16 * warps or BM == 16 * (warps == 4)
    sized = min(64, S) <= BM <= max(64, 2 * S) and BN <= max(32, 2 * S)
    return shared <= (target.shared_bytes or shared) and (config == _DEFAULT or (in_registers and fills and sized))


@tunefleet.tunable(
    space=tunefleet.grid(BM=[16, 64, 128], BN=[32, 64, 128], num_warps=[4, 8], num_stages=[1, 2, 3, 4]),
    key=attention.key,
    where=_suits,
    default=_DEFAULT,
    name="triton_attention",
)
def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, config: Any) -> torch.Tensor:
    (B, H, S, D), out = q.shape, q.new_empty(q.shape)
    programs = B * H * triton.cdiv(S, config["BM"])
    _attention[(programs,)](*attention.checked(q, k, v), out, S, attention.LOG2_E * D**-0.5, D, **config)
    return out


@tunefleet.workload(attend, reference=attention.reference, baseline=attention.with_torch, flops=attention.flops)
def triton_attention(S: int, B: int = 1, H: int = 32, D: int = 128, dtype: torch.dtype = torch.float16) -> Any:
    return attention.inputs(S, B, H, D, dtype)
