"""Tunes the `kernel_options` of PyTorch's FlexAttention, whose kernel Inductor generates.

    tunefleet tune examples/flex_attention.py:sliding_window T=4096 D=64,128

Each config is a compile by Inductor, which runs in the device's own process.
"""

import functools

import torch
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tunefleet

WINDOW = 1024
torch._dynamo.config.recompile_limit = 256  # Each config and shape is a graph of its own.
compiled = torch.compile(flex_attention, dynamic=False)

TILES = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]
SPACE = [dict(BLOCK_M=m, BLOCK_N=n, num_warps=warps, num_stages=stages) for m, n, warps in TILES for stages in (2, 3)]


def in_window(batch, head, query, key):
    return (query >= key) & (query - key < WINDOW)


@functools.cache
def block_mask(length, device):
    return create_block_mask(in_window, None, None, length, length, device=device)


# The empty config leaves the choice to PyTorch, so a winner is never slower than that.
@tunefleet.tunable(space=SPACE, default={}, key=lambda q, k, v: dict(T=q.shape[2], D=q.shape[3]))
def attention(q, k, v, *, config):
    return compiled(q, k, v, block_mask=block_mask(q.shape[2], q.device), kernel_options=dict(config))


def reference(q, k, v):
    places = torch.arange(q.shape[2], device=q.device)
    mask = in_window(0, 0, places[:, None], places[None, :])
    return torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), attn_mask=mask)


@tunefleet.workload(attention, reference=reference)
def sliding_window(T, D, B=2, H=16):
    return tuple(torch.randn(B, H, T, D, dtype=torch.bfloat16) for _ in range(3))
