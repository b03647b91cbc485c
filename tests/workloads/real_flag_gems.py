"""flag-gems 5.0.2, untouched: a subclass of the autotuner, inside a wrapper that caches the compiled kernel."""

import torch
from flag_gems import ops

import tunefleet


def half(*shape):
    return torch.randn(shape, dtype=torch.float16)


@tunefleet.workload(ops.mm, reference=lambda a, b: a.float() @ b.float())
def mm(M=512, N=384, K=256):
    return half(M, K), half(K, N)


@tunefleet.workload(ops.bmm, reference=lambda a, b: a.float() @ b.float())
def bmm(batch=4, M=256, N=192, K=128):
    return half(batch, M, K), half(batch, K, N)


@tunefleet.workload(ops.addmm, reference=lambda bias, a, b: bias.float() + a.float() @ b.float())
def addmm(M=512, N=384, K=256):
    return half(N), half(M, K), half(K, N)
