"""liger-kernel 0.8.7, untouched."""

import torch
import torch.nn.functional as F
from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
from liger_kernel.ops.mlp import LigerMLPFunction
from liger_kernel.ops.rms_norm import LigerRMSNormFunction

import tunefleet

for _kernel in ("_rms_norm_forward_kernel", "_rms_norm_backward_kernel"):
    _space = tunefleet.grid(BLOCK_SIZE=[1024, 2048], num_warps=[2, 4, 16])  # 1024 is shorter than the row
    tunefleet.override(f"liger_kernel.ops.rms_norm:{_kernel}", _space, key=["n_cols"])
_space = tunefleet.grid(BLOCK_SIZE=[2048, 8192], num_warps=[8, 16])
tunefleet.override("liger_kernel.ops.cross_entropy:liger_cross_entropy_kernel", _space, key=["n_cols"])


def half(*shape, scale=1.0):
    return (scale * torch.randn(shape)).bfloat16()


@tunefleet.workload(
    lambda x, w: LigerRMSNormFunction.apply(x, w, 1e-6),
    reference=lambda x, w: F.rms_norm(x.float(), w.shape, w.float(), 1e-6),
    backward=True,
)
def rms_norm():
    return half(4096, 2048), half(2048)


@tunefleet.workload(
    lambda logits, labels: LigerCrossEntropyFunction.apply(logits, labels, None)[0],
    reference=lambda logits, labels: F.cross_entropy(logits.float(), labels),
    backward=True,
)
def cross_entropy():
    return half(1024, 32000), torch.randint(32000, (1024,))


def _mlp(x, gate, up, down):
    x, gate, up, down = (tensor.float() for tensor in (x, gate, up, down))
    return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)


@tunefleet.workload(LigerMLPFunction.apply, reference=_mlp, backward=True)
def mlp():
    return half(2, 512, 1024), half(2048, 1024, scale=0.03), half(2048, 1024, scale=0.03), half(1024, 2048, scale=0.03)
