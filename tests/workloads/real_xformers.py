"""xformers 0.0.36, untouched: split-K with hooks and a pruner, inside a custom op that takes lists of tensors."""

import torch
from xformers.ops.tiled_matmul import tiled_matmul

import tunefleet


@tunefleet.workload(tiled_matmul, reference=lambda a, b: [[a[0][0].double() @ tile.double() for tile in b[0]]])
def tiles(M=32, N=128, K=4096):
    # Few rows and a long sum, for which the library's cost model prefers split-K.
    return [[torch.randn(M, K)]], [[torch.randn(K, N), torch.randn(K, 2 * N)]]
