"""A small network whose torch operators FlagGems has replaced with its own kernels."""

import flag_gems
import torch
from counting import report

torch.manual_seed(0)
x, w = torch.randn(512, 1024, device="cuda").half(), torch.randn(1024, 2048, device="cuda").half() / 32
want = (x @ w).softmax(-1).sum(0)
with flag_gems.use_gems():
    for _ in range(3):
        got = (x @ w).softmax(-1).sum(0)
torch.testing.assert_close(got, want, rtol=0.02, atol=0.02)
report(got)
