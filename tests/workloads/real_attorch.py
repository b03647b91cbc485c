"""attorch, untouched: dropout and its backward pass, with a seed that the host draws from Python's generator."""

import random

import torch
import triton
import triton.language as tl
from attorch.dropout_layer import DropoutAutoGrad

import tunefleet

DROPPED = 0.25


@triton.jit
def uniform(out, size, seed, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, tl.rand(seed, at), at < size)


def reference(x):
    """Draws the same seed as the library, and the same numbers from it."""
    draws = torch.zeros_like(x)
    uniform[(triton.cdiv(x.numel(), 1024),)](draws, x.numel(), random.randint(0, 65535), BLOCK=1024)
    return x * (draws >= DROPPED) / (1 - DROPPED)


@tunefleet.workload(lambda x: DropoutAutoGrad.apply(x, DROPPED, True), reference=reference, backward=True)
def dropout(rows=1000, columns=1001):
    return (torch.randn(rows, columns),)
