"""Someone else's library, which knows nothing of tunefleet.

Its autotuners, heuristics and configs are Triton's own. Under them, Python stands in for the compiled kernels.
"""

import inspect
import time

import torch
import triton
from triton.runtime.autotuner import Autotuner

launches, benchmarks = [], []


class OnCpu(triton.runtime.KernelInterface):
    def __init__(self, fn):
        self.fn, self.arg_names = fn, list(inspect.signature(fn).parameters)

    def run(self, *args, grid, warmup, **kwargs):
        given = {**dict(zip(self.arg_names, args, strict=False)), **kwargs}
        launches.append({"kernel": self.fn.__name__, "grid": grid(given) if callable(grid) else grid, **given})
        self.fn(**{name: given[name] for name in self.arg_names})


def count_benchmark(call, quantiles):
    benchmarks.append(call)
    return [1.0] * 3


class Logged(Autotuner):
    def run(self, *args, **kwargs):
        launches.append({"kernel": "subclass"})
        return super().run(*args, **kwargs)


def set_box(arguments):
    arguments["box"][:] = [arguments["BLOCK"]]


def fence(configs, arguments, **kwargs):
    return [config for config in configs if config.kwargs["BLOCK"] <= arguments["n"] and config.kwargs["BLOCK"] != 13]


@triton.heuristics({"EVEN": lambda arguments: arguments["n"] % 2 == 0})
@triton.autotune(
    [triton.Config({"BLOCK": block}, num_warps=2, maxnreg=64, pre_hook=set_box) for block in (1, 4, 8, 13, 16, 64)],
    key=["n"],
    prune_configs_by={"early_config_prune": fence},
    do_bench=count_benchmark,
)
@OnCpu
def scale(x, out, box, n, EVEN, BLOCK):
    if BLOCK == 1:
        raise triton.runtime.errors.OutOfResources(2, 1, "shared memory")
    assert box == [BLOCK]
    time.sleep(0.024 / BLOCK)
    out[: n if BLOCK != 16 else n // 2] = 2 * x[: n if BLOCK != 16 else n // 2]


@triton.heuristics({"DOUBLE": lambda arguments: 2 * arguments["SPLIT"]})
@OnCpu
def _accumulate(x, total, rows, SPLIT, DOUBLE):
    assert DOUBLE == 2 * SPLIT
    time.sleep(0.003 * {(1, 32): 1, (2, 32): 2, (3, 32): 8, (1, 48): 8, (2, 48): 2, (3, 48): 1}.get((SPLIT, len(x)), 1))
    total += x.sum()


_splits = [triton.Config({"SPLIT": split}) for split in (1, 2, 3)]
accumulate = Logged(_accumulate, _accumulate.arg_names, _splits, ["rows"], ["total"], None, do_bench=count_benchmark)


@OnCpu
def shift(x, out, n, BLOCK):
    time.sleep(BLOCK / 16000)
    out[:BLOCK] = x[:BLOCK] + 1


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        out = torch.empty_like(x)
        scale[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, out, [], len(x))
        return out

    @staticmethod
    def backward(context, upstream):
        total = torch.zeros(1)
        accumulate[(1,)](upstream, total, rows=1)  # Only in the backward pass, and its key leaves out the length.
        return 2 * upstream + (total - upstream.sum())


def doubled(x):
    return Scale.apply(x)


def shifted(x):
    out = torch.empty_like(x)
    shift[(1,)](x, out, len(x), 128, num_warps=8)
    return out


def follows_the_winner(x):
    out = doubled(x)
    time.sleep(0.02 * (scale.fn.best_config.kwargs["BLOCK"] == 8))  # as a later kernel that borrows the config might
    return out
