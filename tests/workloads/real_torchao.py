"""torchao 0.18.0, untouched: an int8 product behind torch's dispatcher, whose list holds some configs twice."""

import torch
from torchao.prototype.quantized_training.int8_mm import scaled_int8_mm

import tunefleet


def reference(a, b, row_scales, column_scales):
    return (a.double() @ b.double()) * row_scales[:, None] * column_scales


@tunefleet.workload(scaled_int8_mm, reference=reference)
def int8_mm(M=512, N=512, K=1024):
    a, b = (torch.randint(-128, 128, (rows, K), dtype=torch.int8) for rows in (M, N))
    return a, b.T, torch.rand(M) / 128, torch.rand(N) / 128
