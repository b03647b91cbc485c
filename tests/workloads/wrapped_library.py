"""A library with a kernel factory, a pruner that attaches hooks, and a wrapper that caches the binary."""

import functools
import time

import numpy as np
import triton

import tunefleet

benchmarks, launches = [], []


class OnCpu(triton.runtime.KernelInterface):
    """Python stands in for a jitted function. As that does, it returns something to launch again."""

    def __init__(self, fn):
        self.fn, self.arg_names = fn, fn.__code__.co_varnames[: fn.__code__.co_argcount]

    def run(self, *args, grid, warmup, **kwargs):
        binary = functools.partial(self.fn, **{name: kwargs[name] for name in kwargs if name in self.arg_names})
        binary(*args)
        return binary


class KeepsBinaries(triton.runtime.KernelInterface):
    def __init__(self, fn):
        self.fn, self.by_device = fn, ({},)

    def run(self, *args, **kwargs):
        known, key = self.by_device[0], (args[-1],)
        if key in known:
            binary, config = known[key]
            if config.pre_hook is not None:
                config.pre_hook(dict(zip(self.fn.arg_names, args, strict=False)))
            binary(*args)
        else:
            known[key] = self.fn.run(*args, **kwargs), self.fn.best_config


def count_benchmark(call, quantiles):
    benchmarks.append(call)
    return [1.0] * 3


def autotune(splits, prune=None):
    configs = [triton.Config({"SPLIT": split}) for split in splits]
    return triton.autotune(configs, ["n"], prune_configs_by={"early_config_prune": prune}, do_bench=count_benchmark)


def clear_if_split(configs, arguments, **kwargs):
    return [
        triton.Config(config.kwargs, pre_hook=(lambda a: a["out"].fill(0)) if config.kwargs["SPLIT"] > 1 else None)
        for config in configs
    ]


def make(splits):
    @KeepsBinaries
    @autotune(splits, clear_if_split)
    @OnCpu
    def copy(x, out, n, SPLIT):
        launches.append(SPLIT)
        time.sleep(0.008 / SPLIT)
        out[:] = x + (out if SPLIT > 1 else 0)

    return copy


first, second = make([1, 4]), make([1, 2, 8])


@autotune([3], prune=lambda *args, **kwargs: [])  # Triton never asks the pruner about a lone config.
@OnCpu
def negate(x, n, SPLIT):
    x *= -1


def negated(x):
    between, out = np.ones_like(x), np.ones_like(x)
    first[(1,)](x, between, len(x))
    second[(1,)](between, out, len(x))
    negate[(1,)](out, len(x))
    return out


negated(np.zeros(4))  # a warm-up, which fills the caches


@tunefleet.workload(negated, reference=lambda x: -x)
def work():
    return (np.arange(4.0),)
