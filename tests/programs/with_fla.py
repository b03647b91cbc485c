"""Two training steps of fla's Gated DeltaNet, on packed sequences of different lengths."""

import torch
from counting import report
from fla.layers import GatedDeltaNet

torch.manual_seed(0)
layer = GatedDeltaNet(hidden_size=512, head_dim=64, num_heads=4, expand_v=1, mode="chunk").cuda().bfloat16()
x = torch.randn(1, 1500, 512, device="cuda", dtype=torch.bfloat16, requires_grad=True)
starts = torch.tensor([0, 70, 583, 600, 1500], device="cuda", dtype=torch.int32)
for _ in range(2):
    x.grad = None
    out = layer(x, cu_seqlens=starts)[0]
    out.float().square().sum().backward()
report(out, x.grad)
