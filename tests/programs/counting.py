"""Counts Triton's benchmarks, for the programs beside it."""

import json

from triton.runtime import Autotuner

benchmarks, bench = [], Autotuner._bench
Autotuner._bench = lambda *args, **kwargs: benchmarks.append(1) or bench(*args, **kwargs)


def report(*results):
    print(json.dumps({"benchmarks": len(benchmarks), "norms": [each.float().norm().item() for each in results]}))
