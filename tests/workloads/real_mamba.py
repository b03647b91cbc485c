"""mamba-ssm 2.3.2, untouched: a backward kernel that adds atomically into outputs that each config's hook clears."""

import torch
import torch.nn.functional as F
from mamba_ssm.ops.triton.ssd_chunk_state import _chunk_cumsum_bwd

import tunefleet


def gradients(d_cumsum, d_steps, dt, A, bias):
    return _chunk_cumsum_bwd(d_cumsum, d_steps, dt, A, dt_bias=bias, dt_softplus=True)


def reference(d_cumsum, d_steps, dt, A, bias):
    d_cumsum, d_steps = (gradient.flatten(2).transpose(1, 2).double() for gradient in (d_cumsum, d_steps))
    shifted = dt.double() + bias
    d_dt = (d_cumsum * A + d_steps) * shifted.sigmoid()
    return d_dt, (d_cumsum * F.softplus(shifted)).sum((0, 1)), d_dt.sum((0, 1))


@tunefleet.workload(gradients, reference=reference)
def cumsum_backward(batch=2, heads=24, chunks=8, chunk=64):
    d_cumsum, d_steps = (torch.randn(batch, heads, chunks, chunk) for _ in range(2))
    return d_cumsum, d_steps, torch.randn(batch, chunks * chunk, heads), -torch.rand(heads), torch.randn(heads)
