"""Triton kernels of the script's own, with the things that make a replay hard. It runs in the interpreter too."""

import os

import torch
import triton
import triton.language as tl
from counting import report
from triton.tools.tensor_descriptor import TensorDescriptor

DEVICE = "cpu" if os.environ.get("TRITON_INTERPRET") else "cuda"
SHIFT = tl.constexpr(1.0)
BLOCKS = [triton.Config({"BLOCK": block}) for block in (64, 128, 256)]


@triton.jit
def shifted(x):
    return x + SHIFT


@triton.autotune(BLOCKS, key=["n"])
@triton.heuristics({"EVEN": lambda meta: meta["n"] % meta["BLOCK"] == 0})
@triton.jit
def gather_add(x, ids, out, n, stride, BLOCK: tl.constexpr, EVEN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = (at < n) | EVEN
    found = tl.load(x + stride * tl.load(ids + at, inside), inside)
    tl.store(out + at, tl.load(out + at, inside) + shifted(found), inside)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(context, x, ids):
        context.n, context.ids = len(ids), ids
        return x[ids]

    @staticmethod
    def backward(context, upstream):
        out = torch.zeros(context.n, device=DEVICE)
        column = torch.stack([upstream, upstream], 1)[:, 1]  # It is strided and misaligned.
        gather_add[lambda meta: (triton.cdiv(context.n, meta["BLOCK"]),)](column, context.ids, out, context.n, 2)
        return out, None


def set_boxes(arguments):
    arguments["x"].block_shape = arguments["out"].block_shape = [arguments["ROWS"], 64]


@triton.autotune([triton.Config({"ROWS": rows}, pre_hook=set_boxes) for rows in (16, 32, 64)], key=["M"])
@triton.jit
def negate(x, out, M, ROWS: tl.constexpr):
    out.store([tl.program_id(0) * ROWS, 0], -x.load([tl.program_id(0) * ROWS, 0]))


@triton.autotune(BLOCKS, key=["n"])
@triton.jit
def partial_sums(x, partial, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(partial + tl.program_id(0), tl.sum(tl.load(x + at, at < n, other=0)))


@triton.autotune(BLOCKS, key=["n"])
@triton.jit
def through_addresses(table, n, BLOCK: tl.constexpr):
    x = tl.load(table + tl.program_id(1)).to(tl.pointer_type(tl.float32))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, 7.0, at < n)


def blocks(n, *more):
    return lambda meta: (triton.cdiv(n, meta["BLOCK"]), *more)


torch.manual_seed(0)
x = torch.randn(1000, device=DEVICE, requires_grad=True)
ids = torch.randperm(1000, device=DEVICE)
Gather.apply(x, ids).backward(x.detach())
assert torch.equal(x.grad, x.detach()[ids] + 1)

matrix = torch.randn(256, 64, device=DEVICE)
negated = torch.empty_like(matrix)
boxes = [TensorDescriptor.from_tensor(each, [16, 64]) for each in (matrix, negated)]
negate[lambda meta: (256 // meta["ROWS"],)](*boxes, 256)
assert torch.equal(negated, -matrix)

if not os.environ.get("ONLY_TUNABLE"):
    partial = torch.zeros(16, device=DEVICE)
    partial_sums[blocks(1000)](x.detach(), partial, 1000)
    torch.testing.assert_close(partial.sum(), x.detach().sum(), rtol=1e-3, atol=1e-3)
    groups = [torch.zeros(300, device=DEVICE) for _ in range(2)]
    if DEVICE == "cuda":
        through_addresses[blocks(300, 2)](torch.tensor([each.data_ptr() for each in groups], device=DEVICE), 300)
        assert all((each == 7).all() for each in groups)

if DEVICE == "cuda":
    graph, total, ones = torch.cuda.CUDAGraph(), torch.zeros(1000, device=DEVICE), torch.ones(1000, device=DEVICE)
    gather_add[blocks(1000)](ones, ids, torch.zeros_like(total), 1000, 1)
    with torch.cuda.graph(graph):
        gather_add[blocks(1000)](ones, ids, total, 1000, 1)
        gather_add[blocks(500)](ones, ids, total, 500, 1)  # Its first call is in the graph.
    graph.replay()
    graph.replay()
    assert total[:500].eq(8).all() and total[500:].eq(4).all()
report(x.grad, negated)
