"""``python serve_workload.py TABLE MODULE WORKLOAD`` runs a workload on the GPU, as a program under the table would.

Prints how often an autotuner benchmarked, and each result's error relative to the reference's.
"""

import importlib
import json
import random
import sys

import tunefleet

table, module, name = sys.argv[1:]
tunefleet.use(table)

import torch  # noqa: E402
import triton  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

benchmarks = []
benchmark = triton.runtime.Autotuner._bench


def counted_benchmark(self, *args, **kwargs):
    benchmarks.append(self.base_fn.__name__)
    return benchmark(self, *args, **kwargs)


def results_of(function, workload):
    """The outputs, and then the gradients if the workload has a backward pass. Every call has the same inputs."""
    random.seed(1)
    torch.manual_seed(1)
    with torch.device("cuda"):
        arguments = workload()
    if not workload.backward:
        return tree_leaves(function(*arguments))
    leaves = [argument.requires_grad_() for argument in arguments if argument.is_floating_point()]
    output = function(*arguments)
    return [output.detach(), *torch.autograd.grad(output, leaves, torch.ones_like(output))]


def relative_error(got, want):
    if not want.is_floating_point():
        return 0.0 if torch.equal(got, want) else 1.0
    return float((got.double() - want.double()).norm() / want.double().norm())


triton.runtime.Autotuner._bench = counted_benchmark
workload = getattr(importlib.import_module(module), name)
expected = results_of(workload.reference, workload)
errors = []
for _ in range(2):  # A library may take a shortcut from its second call on.
    results = results_of(workload.function, workload)
    errors += [relative_error(got, want) for got, want in zip(results, expected, strict=True)]
print(json.dumps(dict(benchmarks=benchmarks, errors=errors)))
