"""A gated mixture-of-experts layer in Triton, with the parameters that vLLM's and SGLang's config files hold.

Each of M tokens goes through ``topk`` of E experts: down(silu(gate(x)) * up(x)), weighted and summed. ``w1`` is
[E, 2N, K] with the gate's rows first, and ``w2`` is [E, K, N]. As in those servers, one config serves both grouped
GEMMs, and the gating is a pass of its own. The host never waits for the device.

A route is one pair of a token and an expert that it goes through, so there are M * topk of them.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl

import tunefleet

_CHUNK = 1024


@triton.jit(do_not_specialize=["routes"])
def _sort_routes(experts, order, counts, routes, CHUNK: tl.constexpr):
    """Sorts the routes by expert into ``order``, and counts each expert's. There is one program for each expert."""
    expert, lower, at = tl.program_id(0), 0, tl.arange(0, CHUNK)
    for start in range(0, routes, CHUNK):
        lower += tl.sum((tl.load(experts + start + at, at < routes - start, expert) < expert).to(tl.int32))
    count = 0
    for start in range(0, routes, CHUNK):
        mine = (tl.load(experts + start + at, at < routes - start, -1) == expert).to(tl.int32)
        tl.store(order + lower + count + tl.cumsum(mine, 0) - 1, start + at, mine == 1)
        count += tl.sum(mine)
    tl.store(counts + expert, count)


@triton.jit(do_not_specialize=["blocks"])
def _grouped_gemm(
    a,
    w,
    c,
    gains,
    order,
    counts,
    blocks,
    E,
    N,
    K,
    ROUTES_PER_ROW: tl.constexpr,
    E_PADDED: tl.constexpr,
    EVEN_K: tl.constexpr,
    BLOCK_SIZE_M: tl.constexpr,
    BLOCK_SIZE_N: tl.constexpr,
    BLOCK_SIZE_K: tl.constexpr,
    GROUP_SIZE_M: tl.constexpr,
):
    """c[route] = a[its row] @ w[its expert].T. A block of rows has one expert, and ``blocks`` is an upper bound."""
    # Tiles are visited down bands of GROUP_SIZE_M blocks, so that those in flight share their inputs in L2.
    per_band = GROUP_SIZE_M * tl.cdiv(N, BLOCK_SIZE_N)
    band, within = tl.program_id(0) // per_band * GROUP_SIZE_M, tl.program_id(0) % per_band
    height = tl.minimum(blocks - band, GROUP_SIZE_M)
    block, left = band + within % height, within // height * BLOCK_SIZE_N

    # Find this block's expert and routes. sizes are each expert's routes, and spans are the blocks that those take.
    each = tl.arange(0, E_PADDED)
    sizes = tl.load(counts + each, each < E, 0)
    spans = (sizes + BLOCK_SIZE_M - 1) // BLOCK_SIZE_M
    before = tl.cumsum(spans, 0) <= block
    expert = tl.sum(before.to(tl.int32))
    if expert >= E:
        return
    slots = (block - tl.sum(tl.where(before, spans, 0))) * BLOCK_SIZE_M + tl.arange(0, BLOCK_SIZE_M)
    used = slots < tl.load(counts + expert)
    routes = tl.load(order + tl.sum(tl.where(before, sizes, 0)) + slots, used, 0).to(tl.int64)

    columns, depth = left + tl.arange(0, BLOCK_SIZE_N), tl.arange(0, BLOCK_SIZE_K)
    a += (routes // ROUTES_PER_ROW)[:, None] * K + depth[None, :]
    w += (expert.to(tl.int64) * N + columns % N)[None, :] * K + depth[:, None]
    total = tl.zeros((BLOCK_SIZE_M, BLOCK_SIZE_N), tl.float32)
    for start in range(0, K, BLOCK_SIZE_K):
        if EVEN_K:
            total = tl.dot(tl.load(a, used[:, None], 0.0), tl.load(w), total)
        else:
            inside = depth < K - start
            total = tl.dot(tl.load(a, used[:, None] & inside[None, :], 0.0), tl.load(w, inside[:, None], 0.0), total)
        a += BLOCK_SIZE_K
        w += BLOCK_SIZE_K
    if gains is not None:
        total *= tl.load(gains + routes, used, 0.0)[:, None]
    c += routes[:, None] * N + columns[None, :]
    tl.store(c, total.to(c.dtype.element_ty), used[:, None] & (columns < N)[None, :])


@triton.jit
def _gate(both, out, N, CHUNK: tl.constexpr):
    """out = silu(gate) * up. Each row of ``both`` has a route's N gate values and then its N up values."""
    route, at = tl.program_id(0).to(tl.int64), tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    gate = tl.load(both + route * 2 * N + at, at < N).to(tl.float32)
    up = tl.load(both + route * 2 * N + N + at, at < N)
    tl.store(out + route * N + at, (gate * tl.sigmoid(gate) * up).to(out.dtype.element_ty), at < N)


_DEFAULT = dict(BLOCK_SIZE_M=64, BLOCK_SIZE_N=64, BLOCK_SIZE_K=64, GROUP_SIZE_M=1, num_warps=4, num_stages=3)


_CONFIGS = list(
    tunefleet.grid(
        BLOCK_SIZE_M=[16, 32, 64, 128],
        BLOCK_SIZE_N=[32, 64, 128, 256],
        BLOCK_SIZE_K=[64, 128, 256],
        GROUP_SIZE_M=[1, 16],
        num_warps=[4, 8],
        num_stages=[3, 4, 5],
    )
)


def _promising(M: int, E: int, topk: int) -> list[Any]:
    """The configs whose tile suits both its warps and an expert's number of routes.

    This is not left to ``where``, which would also refuse the starting points in an engine's files.
    """
    share = M * topk / E  # the mean number of routes for one expert

    def suits(config: Any) -> bool:
        rows, columns, warps = config["BLOCK_SIZE_M"], config["BLOCK_SIZE_N"], config["num_warps"]
        sized = min(64, share / 2) <= rows <= max(16, 4 * share) and (config["GROUP_SIZE_M"] == 1 or share > rows / 2)
        return sized and rows * columns <= 128 * 32 * warps and (warps == 4 or rows * columns >= 64 * 128)

    return [config for config in _CONFIGS if suits(config) or config == _DEFAULT]


def _fits_shared_memory(config: Any, dtype: str, target: Any) -> bool:
    stage = (config["BLOCK_SIZE_M"] + config["BLOCK_SIZE_N"]) * config["BLOCK_SIZE_K"] * getattr(torch, dtype).itemsize
    shared = stage * config["num_stages"]
    return bool(shared <= (target.shared_bytes or shared))


@tunefleet.tunable(
    space=_promising,
    key=lambda x, w1, w2, gains, experts: dict(
        M=x.shape[0], E=w2.shape[0], N=w2.shape[2], K=w2.shape[1], topk=experts.shape[1]
    ),
    where=_fits_shared_memory,
    default=_DEFAULT,
    name="triton_fused_moe",
)
def fused_moe(
    x: torch.Tensor, w1: torch.Tensor, w2: torch.Tensor, gains: torch.Tensor, experts: torch.Tensor, *, config: Any
) -> torch.Tensor:
    """``gains`` and ``experts`` are [M, topk]: the router's weights, and its choices from 0 to E - 1."""
    (M, topk), (E, K, N) = experts.shape, w2.shape
    if (x.shape, w1.shape, gains.shape) != ((M, K), (E, 2 * N, K), (M, topk)):
        raise ValueError("x is [M, K], w1 is [E, 2N, K], w2 is [E, K, N], and gains and experts are [M, topk]")
    routes = M * topk
    order, counts = (x.new_empty(size, dtype=torch.int32) for size in (routes, E))
    _sort_routes[(E,)](experts.contiguous(), order, counts, routes, _CHUNK)
    # Each expert that has any route may leave one block partly empty.
    blocks = min(routes, routes // config["BLOCK_SIZE_M"] + E)

    def multiply(a: torch.Tensor, w: torch.Tensor, scales: torch.Tensor | None, routes_per_row: int) -> torch.Tensor:
        _, width, depth = w.shape
        c = x.new_empty(routes, width)
        sizes = (
            blocks,
            E,
            width,
            depth,
            routes_per_row,
            triton.next_power_of_2(E),
            depth % config["BLOCK_SIZE_K"] == 0,
        )
        programs = blocks * triton.cdiv(width, config["BLOCK_SIZE_N"])
        _grouped_gemm[(programs,)](a, w.contiguous(), c, scales, order, counts, *sizes, **config)
        return c

    hidden = x.new_empty(routes, N)
    _gate[routes, triton.cdiv(N, _CHUNK)](multiply(x.contiguous(), w1, None, topk), hidden, N, _CHUNK)
    return multiply(hidden, w2, gains.contiguous(), 1).view(M, topk, K).sum(1)


def _reference(x: Any, w1: Any, w2: Any, gains: Any, experts: Any) -> torch.Tensor:
    out = torch.zeros_like(x, dtype=torch.float32)
    for expert in experts.unique().tolist():
        tokens, choices = torch.nonzero(experts == expert, as_tuple=True)
        gate, up = F.linear(x[tokens].float(), w1[expert].float()).chunk(2, 1)
        out.index_add_(0, tokens, F.linear(F.silu(gate) * up, w2[expert].float()) * gains[tokens, choices, None])
    return out


def _with_torch(x: Any, w1: Any, w2: Any, gains: Any, experts: Any) -> torch.Tensor:
    """The baseline, by PyTorch's grouped GEMM. With bfloat16 on Hopper and later, it does not wait for the device."""
    chosen, order = experts.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(w1), dtype=chosen.dtype, device=x.device), right=True).int()
    gate, up = torch._grouped_mm(x[order // experts.shape[1]], w1.mT, ends).chunk(2, 1)
    routed = torch._grouped_mm(F.silu(gate) * up, w2.mT, ends)
    return (gains[:, None].to(x.dtype) @ torch.empty_like(routed).index_copy_(0, order, routed).view(*gains.shape, -1))[
        :, 0
    ]


@tunefleet.workload(
    fused_moe, reference=_reference, baseline=_with_torch, flops=lambda M, N, K, topk: 6 * M * topk * N * K
)
def triton_fused_moe(
    M: int, E: int = 8, N: int = 3584, K: int = 4096, topk: int = 2, dtype: torch.dtype = torch.bfloat16
) -> Any:
    """The defaults are one of four shards of Mixtral 8x7B. Routing is uniform, which a real router's is not."""
    if not 1 <= topk <= E:
        raise tunefleet.BadInput(f"topk must be from 1 to E, which is {E}, not {topk}")
    scores, experts = torch.randn(M, E).topk(topk)
    w1, w2 = torch.randn(E, 2 * N, K, dtype=dtype).mul_(K**-0.5), torch.randn(E, K, N, dtype=dtype).mul_(N**-0.5)
    return torch.randn(M, K, dtype=dtype), w1, w2, scores.softmax(1), experts.int()
