"""A split-K product inside ``torch.library.triton_op``. The config with SPLIT=8 forgets to clear the output."""

import torch
import triton
import triton.language as tl

import tunefleet


def clear(arguments):
    arguments["c"].zero_()


@triton.autotune(
    [
        triton.Config({"SPLIT": 1}, pre_hook=clear),
        triton.Config({"SPLIT": 4}, pre_hook=clear),
        triton.Config({"SPLIT": 8}),
    ],
    key=["M", "N", "K"],
)
@triton.jit
def split_k(a, b, c, M, N, K, SPLIT: tl.constexpr):
    rows = tl.program_id(0) * 32 + tl.arange(0, 32)[:, None]
    columns = tl.program_id(1) * 32 + tl.arange(0, 32)[None, :]
    total = tl.zeros((32, 32), tl.float32)
    for start in range(tl.program_id(2) * 32, K, SPLIT * 32):
        depth = start + tl.arange(0, 32)
        total = tl.dot(tl.load(a + rows * K + depth[None, :]), tl.load(b + depth[:, None] * N + columns), total)
    tl.atomic_add(c + rows * N + columns, total)


@torch.library.triton_op("tunefleet_tests::matmul", mutates_args=())
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    (M, K), N = a.shape, b.shape[1]
    c = torch.empty(M, N, dtype=torch.float32, device=a.device)
    torch.library.wrap_triton(split_k)[lambda meta: (M // 32, N // 32, meta["SPLIT"])](a, b, c, M, N, K)
    return c


@tunefleet.workload(matmul, reference=lambda a, b: a.double() @ b.double())
def product(M=64, N=64, K=4096):
    return torch.randn(M, K, dtype=torch.float16), torch.randn(K, N, dtype=torch.float16)
