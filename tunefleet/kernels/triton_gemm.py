"""act(A @ B.T) in Triton, for any M, N and K. B is [N, K], as the weights of a linear layer are.

Inputs are float16, bfloat16 or fp8, and fp8 gives bfloat16. Beside its tiles, a config chooses how they are loaded and
scheduled (``variant``) and into how many slices K is cut (``SPLIT_K``).
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import tunefleet

_ACTIVATIONS = {None: lambda x: x, "relu": F.relu, "gelu": F.gelu, "silu": F.silu}
_BUSY = 128  # About this many programs keep a large GPU busy.


@triton.jit
def _corner(index, M, N, BM: tl.constexpr, BN: tl.constexpr, GROUP: tl.constexpr):
    """The first row and column of the tile with this index.

    Tiles are visited down bands of GROUP rows of tiles, so that those in flight together share their inputs in L2.
    """
    per_band = GROUP * tl.cdiv(N, BN)
    top = index // per_band * GROUP
    height = tl.minimum(tl.cdiv(M, BM) - top, GROUP)
    return (top + index % per_band % height) * BM, index % per_band // height * BN


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.maximum(x, 0.0)
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1.0 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "silu":
        x = x * tl.sigmoid(x)
    return x


@triton.jit
def _add_product(total, left, right):
    # Tensor cores accumulate fp8 products at a low precision, so each step's sum is added to the total in float32.
    return tl.dot(left, right, total, max_num_imprecise_acc=left.shape[1] if left.dtype.is_fp8() else None)


@triton.jit(do_not_specialize=["M"])
def _gemm(
    a,
    b,
    c,
    M,
    N,
    K,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
    SPLIT_K: tl.constexpr,
    TMA: tl.constexpr,
    EVEN_K: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """One program for each tile and slice of K. Each slice has its own [M, N] plane of c."""
    top, left = _corner(tl.program_id(0), M, N, BM, BN, GROUP)
    rows, columns, depth = top + tl.arange(0, BM), left + tl.arange(0, BN), tl.arange(0, BK)
    span = tl.cdiv(K, BK * SPLIT_K) * BK
    first = tl.program_id(1) * span
    if not TMA:
        # Rows past the edge wrap around, which needs no mask. Their results are not stored.
        a += (rows % M).to(tl.int64)[:, None] * K + first + depth[None, :]
        b += (columns % N).to(tl.int64)[None, :] * K + first + depth[:, None]
    total = tl.zeros((BM, BN), tl.float32)
    for start in range(first, tl.minimum(first + span, K), BK):
        if TMA:
            total = _add_product(total, a.load([top, start]), b.load([left, start]).T)
        else:
            if EVEN_K:
                total = _add_product(total, tl.load(a), tl.load(b))
            else:
                inside = depth < K - start
                total = _add_product(total, tl.load(a, inside[None, :], 0.0), tl.load(b, inside[:, None], 0.0))
            a += BK
            b += BK
    if SPLIT_K == 1:
        total = _activate(total, ACTIVATION)
    if TMA and SPLIT_K == 1:
        c.store([top, left], total.to(c.dtype))
    else:
        c += (tl.program_id(1) * M + rows).to(tl.int64)[:, None] * N + columns[None, :]
        tl.store(c, total.to(c.dtype.element_ty), (rows < M)[:, None] & (columns < N)[None, :])


@triton.jit(do_not_specialize=["M"])
def _persistent_gemm(
    a,
    b,
    c,
    M,
    N,
    K,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    GROUP: tl.constexpr,
    ACTIVATION: tl.constexpr,
):
    """One program for each multiprocessor. Its loops are fused, so one tile loads while the one before is stored."""
    for index in tl.range(tl.program_id(0), tl.cdiv(M, BM) * tl.cdiv(N, BN), tl.num_programs(0), flatten=True):
        top, left = _corner(index, M, N, BM, BN, GROUP)
        total = tl.zeros((BM, BN), tl.float32)
        for step in range(tl.cdiv(K, BK)):
            total = _add_product(total, a.load([top, step * BK]), b.load([left, step * BK]).T)
        # Stored in halves, which leaves more shared memory to the pipeline.
        near, far = _activate(total, ACTIVATION).to(c.dtype).reshape(BM, 2, BN // 2).permute(0, 2, 1).split()
        c.store([top, left], near)
        c.store([top, left + BN // 2], far)


@triton.jit
def _add_slices(slices, c, size, SPLIT_K: tl.constexpr, ACTIVATION: tl.constexpr, BLOCK: tl.constexpr):
    """Adds up the partial results of a split K, and applies the activation."""
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for _ in tl.static_range(SPLIT_K):
        total += tl.load(slices + at, at < size)
        slices += size
    tl.store(c + at, _activate(total, ACTIVATION).to(c.dtype.element_ty), at < size)


_DEFAULT = dict(variant="pointers", BM=64, BN=64, BK=64, SPLIT_K=1, GROUP=8, num_warps=4, num_stages=3)


def _suits(config: Any, M: int, N: int, K: int, dtype: str, target: Any) -> bool:
    """Whether a config can run on this shape and target, and has a chance of being fast."""
    BM, BN, BK, split = (config[name] for name in ("BM", "BN", "BK", "SPLIT_K"))
    size, persistent = getattr(torch, dtype).itemsize, config["variant"] == "persistent"
    if config["variant"] != "pointers":
        # These variants use TMA, which needs Hopper or later, and rows that are multiples of 16 bytes.
        has_tma = target.arch.startswith("sm_") and int(target.arch[3:]) >= 90
        if not has_tma or K * size % 16 or N % 8:
            return False
    pipeline = (BM + BN) * BK * size * config["num_stages"]
    # The persistent variant also keeps half an output tile, at two bytes an element, in shared memory.
    if pipeline + BM * BN * persistent > (target.shared_bytes or pipeline):
        return False
    # The conditions below drop configs that would be correct but slow: idle warps, an accumulator that spills,
    # idle rows, and too many or too few programs.
    tiles = triton.cdiv(M, BM) * triton.cdiv(N, BN)
    return config == _DEFAULT or (
        (config["num_warps"] == 4 or BM >= 128)
        and BM * BN <= 128 * 32 * config["num_warps"]
        and (min(64, M) <= BM <= max(16, 2 * M))
        and (BM * BN >= 128 * 128 or tiles <= 4 * _BUSY)
        and (split == 1 or (tiles * split <= 4 * _BUSY and tiles < 2 * _BUSY and 4 * BK * split <= K))
        and (not persistent or (split == 1 and tiles > _BUSY and BM >= 64 and BN >= 64))
    )


@tunefleet.tunable(
    space=tunefleet.grid(
        variant=["pointers", "tma", "persistent"],
        BM=[16, 32, 64, 128, 256],
        BN=[32, 64, 128, 256],
        BK=[64, 128, 256],
        SPLIT_K=[1, 2, 4],
        GROUP=[8],
        num_warps=[4, 8],
        num_stages=[3, 4, 5, 6],
    ),
    key=lambda a, b, activation=None: dict(M=a.shape[0], N=b.shape[0], K=a.shape[1]),
    where=_suits,
    default=_DEFAULT,
    name="triton_gemm",
)
def gemm(a: torch.Tensor, b: torch.Tensor, activation: str | None = None, *, config: Any) -> torch.Tensor:
    if a.shape[1] != b.shape[1] or activation not in _ACTIVATIONS:
        raise ValueError(f"a is [M, K], b is [N, K], and the activation is one of {list(_ACTIVATIONS)}")
    (M, K), N, a, b = a.shape, b.shape[0], a.contiguous(), b.contiguous()
    c = a.new_empty(M, N, dtype=torch.bfloat16 if a.dtype.itemsize == 1 else a.dtype)
    launch: dict[str, Any] = dict(config, ACTIVATION=activation)
    variant, split, (BM, BN, BK) = launch.pop("variant"), launch.pop("SPLIT_K"), (config[n] for n in ("BM", "BN", "BK"))
    tiles = triton.cdiv(M, BM) * triton.cdiv(N, BN)
    out = c if split == 1 else a.new_empty(split, M, N, dtype=torch.float32)
    operands = [a, b, out]
    if variant != "pointers":
        # TMA needs addresses that are multiples of 16 bytes.
        a, b = (x.clone() if x.data_ptr() % 16 else x for x in (a, b))
        blocks = [(a, [BM, BK]), (b, [BN, BK]), (c, [BM, BN // 2 if variant == "persistent" else BN])]
        for index, (tensor, block) in enumerate(blocks if split == 1 else blocks[:2]):
            operands[index] = TensorDescriptor.from_tensor(tensor, block)
    if variant == "persistent":
        _persistent_gemm[(min(tiles, _multiprocessors(a.device)),)](*operands, M, N, K, **launch)
    else:
        _gemm[tiles, split](*operands, M, N, K, SPLIT_K=split, TMA=variant == "tma", EVEN_K=K % BK == 0, **launch)
    if split > 1:
        _add_slices[(triton.cdiv(M * N, 512),)](out, c, M * N, split, activation, 512)
    return c


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return int(torch.cuda.get_device_properties(device).multi_processor_count) if device.type == "cuda" else 2


@functools.cache
def _one(device: torch.device) -> torch.Tensor:
    """The scale of 1 that torch's fp8 product needs, made once so that the baseline's time does not include it."""
    return torch.ones((), device=device)


def _with_torch(a: torch.Tensor, b: torch.Tensor, activation: str | None) -> torch.Tensor:
    if a.dtype.itemsize > 1:
        return _ACTIVATIONS[activation](a @ b.T)
    return _ACTIVATIONS[activation](torch._scaled_mm(a, b.T, _one(a.device), _one(a.device), out_dtype=torch.bfloat16))


@tunefleet.workload(
    gemm,
    reference=lambda a, b, activation: _ACTIVATIONS[activation](a.float() @ b.float().T),
    baseline=_with_torch,
    flops=lambda M, N, K: 2 * M * N * K,
)
def triton_gemm(M: int, N: int, K: int, dtype: torch.dtype = torch.float16, activation: str | None = None) -> Any:
    activation = None if activation == "none" else activation
    if activation not in _ACTIVATIONS:
        raise tunefleet.BadInput(f"the activation is none, relu, gelu or silu, not {activation}")
    # Scaled so that results are near 1, where the activations are not linear.
    a, b = (torch.randn(rows, K) * K**-0.25 for rows in (M, N))
    return a.to(dtype), b.to(dtype), activation
