"""For torchrun. Each rank calls a Triton kernel of the script's own, with a shape of its own and one that they share."""

import os

import torch
import torch.distributed as dist
import triton
import triton.language as tl
from counting import report


@triton.autotune([triton.Config({"BLOCK": block}) for block in (128, 1024, 4096)], key=["n"])
@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


dist.init_process_group("gloo")
for n in (1 << 20, 1000 + int(os.environ["RANK"])):
    x = torch.ones(n, device="cuda")
    out = torch.empty_like(x)
    double[lambda meta, n=n: (triton.cdiv(n, meta["BLOCK"]),)](x, out, n)
    assert (out == 2).all()
total = out.sum().cpu()
dist.all_reduce(total)
if dist.get_rank() == 0:
    report(total)
dist.destroy_process_group()
