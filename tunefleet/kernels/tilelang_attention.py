"""Causal attention, forward, in TileLang, for any sequence length. The softmax is online, so no score is stored."""

from typing import Any

import tilelang
import tilelang.language as T
import torch

import tunefleet
from tunefleet.kernels import attention


@tilelang.jit(pass_configs={tilelang.PassConfigKey.TL_ENABLE_FAST_MATH: True})
def _kernel(D: int, dtype: str, BM: int, BN: int, stages: int, threads: int) -> Any:
    heads, S = T.dynamic("heads"), T.dynamic("S")  # One compile serves every batch and length.
    shape = (heads, S, D)
    scale, by_rows = attention.LOG2_E * D**-0.5, T.GemmWarpPolicy.FullRow

    @T.prim_func
    def attend(
        Q: T.Tensor(shape, dtype), K: T.Tensor(shape, dtype), V: T.Tensor(shape, dtype), Out: T.Tensor(shape, dtype)
    ):
        with T.Kernel(T.ceildiv(S, BM), heads, threads=threads) as (block, head):
            query = T.alloc_shared((BM, D), dtype)
            keys, values = T.alloc_shared((BN, D), dtype), T.alloc_shared((BN, D), dtype)
            # shares: the softmax's numerators, in the inputs' dtype. leaving: the result on its way to global memory.
            scores, shares = T.alloc_fragment((BM, BN), "float32"), T.alloc_fragment((BM, BN), dtype)
            result, leaving = T.alloc_fragment((BM, D), "float32"), T.alloc_shared((BM, D), dtype)
            # For each row, peak is the largest score so far, and fade rescales the earlier sums when the peak rises.
            peak, fade = T.alloc_fragment((BM,), "float32"), T.alloc_fragment((BM,), "float32")
            # weight is the softmax's denominator so far, and added is this step's part of it.
            weight, added = T.alloc_fragment((BM,), "float32"), T.alloc_fragment((BM,), "float32")
            top = (T.ceildiv(S, BM) - 1 - block) * BM  # The last rows have most to do, so they start first.
            T.copy(Q[head, top : top + BM, :], query)
            T.clear(result)
            T.clear(weight)
            T.fill(peak, -T.infinity("float32"))
            for step in T.Pipelined(T.ceildiv(T.min(top + BM, S), BN), num_stages=stages):
                T.copy(K[head, step * BN : (step + 1) * BN, :], keys)
                for i, j in T.Parallel(BM, BN):
                    scores[i, j] = T.if_then_else(step * BN + j <= top + i, 0, -T.infinity("float32"))
                T.gemm(query, keys, scores, transpose_B=True, policy=by_rows)
                T.copy(peak, fade)
                T.reduce_max(scores, peak, dim=1, clear=False)
                for i in T.Parallel(BM):
                    fade[i] = T.exp2((fade[i] - peak[i]) * scale)
                for i, j in T.Parallel(BM, BN):
                    scores[i, j] = T.exp2(scores[i, j] * scale - peak[i] * scale)
                T.reduce_sum(scores, added, dim=1)
                T.copy(scores, shares)
                for i in T.Parallel(BM):
                    weight[i] = weight[i] * fade[i] + added[i]
                for i, d in T.Parallel(BM, D):
                    result[i, d] *= fade[i]
                T.copy(V[head, step * BN : (step + 1) * BN, :], values)
                T.gemm(shares, values, result, policy=by_rows)
            for i, d in T.Parallel(BM, D):
                result[i, d] /= weight[i]
            T.copy(result, leaving)
            T.copy(leaving, Out[head, top : top + BM, :])

    return attend


_DEFAULT = dict(BM=64, BN=32, stages=1, threads=128)


def _suits(config: Any, D: int, target: Any) -> bool:
    """Whether the threads match the tile, and the tiles fit in shared memory at two bytes an element."""
    BM, BN = config["BM"], config["BN"]
    shared = 2 * (BM + 2 * BN * config["stages"]) * D
    # Each group of 128 threads takes 64 rows.
    return bool(config["threads"] == 2 * BM and shared <= (target.shared_bytes or shared))


@tunefleet.tunable(
    space=tunefleet.grid(BM=[64, 128], BN=[32, 64, 128], stages=[1, 2, 3], threads=[128, 256]),
    key=attention.key,
    where=_suits,
    default=_DEFAULT,
    name="tilelang_attention",
)
def attend(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *, config: Any) -> torch.Tensor:
    out = q.new_empty(q.shape)
    kernel = _kernel(q.shape[-1], str(q.dtype).removeprefix("torch."), **config)
    kernel(*(x.flatten(0, 1) for x in (*attention.checked(q, k, v), out)))
    return out


@tunefleet.workload(attend, reference=attention.reference, baseline=attention.with_torch, flops=attention.flops)
def tilelang_attention(S: int, B: int = 1, H: int = 32, D: int = 128, dtype: torch.dtype = torch.float16) -> Any:
    return attention.inputs(S, B, H, D, dtype)
