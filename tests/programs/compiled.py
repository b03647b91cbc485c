"""An autotuned GEMM under torch.compile. It notes which config ran, and adds to its output, as a benchmark must not."""

import os

import torch
import triton
import triton.language as tl
from torch.library import triton_op, wrap_triton

import tunefleet

TILES = (16, 32, 64)


def small_enough(configs, arguments, **kwargs):
    return [config for config in configs if config.kwargs["TILE"] <= 64 and arguments["M"] > 0]


# Torch 2.11 itself fails on a direct launch that has both a pruner and heuristics.
PRUNING = None if os.environ.get("NO_PRUNER") else {"early_config_prune": small_enough}


@triton.autotune([triton.Config({"TILE": tile}) for tile in (*TILES, 128)], key=["M"], prune_configs_by=PRUNING)
@triton.heuristics({"TWICE": lambda meta: 2 * meta["TILE"]})
@triton.jit
def gemm(a, b, c, ran, bias, M, scale, TILE: tl.constexpr, TWICE: tl.constexpr, OUT: tl.constexpr):
    rows, across = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, 32)[None, :]
    right = tl.load(b + tl.arange(0, 32)[:, None] * 32 + across)
    product = tl.dot(tl.load(a + rows * 32 + across, rows < M), right, input_precision="ieee")
    before = tl.load(c + rows * 32 + across, rows < M)
    tl.store(c + rows * 32 + across, (before + scale * product).to(OUT), rows < M)
    tl.store(ran, TWICE // 2)


def launch(kernel, a, b):
    c, ran = torch.ones_like(a), torch.zeros(1, dtype=torch.int32, device=a.device)
    kernel[lambda meta: (triton.cdiv(a.shape[0], meta["TILE"]),)](a, b, c, ran, None, a.shape[0], 0.5, OUT=tl.float32)
    return c, ran


@triton_op("tests::gemm", mutates_args=())
def as_operator(a: torch.Tensor, b: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return launch(wrap_triton(gemm), a, b)


def directly(a, b):
    return launch(gemm, a, b)


def reference(a, b):
    return 1 + 0.5 * a @ b, None


@tunefleet.workload(torch.compile(directly, fullgraph=True), reference=reference)
def work(M):
    return torch.randn(M, 32), torch.randn(32, 32)
