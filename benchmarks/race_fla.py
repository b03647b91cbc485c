"""Job C, fla-core's chunk_gla forward and backward: as a workload, and as a script that makes one plain call."""

import functools
import json
import operator
import statistics
import sys
import time

import torch
from fla.ops.gla import chunk_gla
from rounds import one_round
from triton.runtime import Autotuner

import tunefleet


def reference(q, k, v, g):
    """The same recurrence in float32, in chunks of 16 steps."""
    q, k, v, g = (x.float().transpose(1, 2).unflatten(2, (-1, 16)) for x in (q, k, v, g))
    q, decay = q * q.shape[-1] ** -0.5, g.cumsum(3)
    within = ((q * decay.exp()) @ (k * (-decay).exp()).mT).tril() @ v
    updates = (k * (decay[..., -1:, :] - decay).exp()).mT @ v
    state, states = torch.zeros_like(updates[:, :, 0]), []
    for update, fade in zip(updates.unbind(2), decay[..., -1, :].exp().unbind(2), strict=True):
        states.append(state)
        state = state * fade[..., None] + update
    return (within + (q * decay.exp()) @ torch.stack(states, 2)).flatten(2, 3).transpose(1, 2), None


@tunefleet.workload(chunk_gla, reference=reference, backward=True)
def gla(T, H, D):
    q, k, v, g = (torch.randn(1, T, H, D) for _ in range(4))
    return tuple(x.bfloat16() for x in (q, k, v, torch.nn.functional.logsigmoid(g)))


def main(case, table=None):
    """Makes one plain call, and then compares the outcome with a table if there is one."""
    benchmarks, bench = [], Autotuner._bench
    Autotuner._bench = lambda *args, **kwargs: benchmarks.append(1) or bench(*args, **kwargs)
    with torch.device("cuda"):
        inputs = [x.requires_grad_() for x in gla(**case)]

    def step():
        torch.autograd.grad(chunk_gla(*inputs)[0], inputs, inputs[2].detach())

    step()
    torch.cuda.synchronize()
    result = dict(first_call_ended=time.time(), benchmarks=len(benchmarks))
    print(json.dumps({**result, **(compared(step, table) if table else {})}))


def compared(step, table):
    """The step as the library tuned it and as a table has it, in turns: on the clock, and on the device alone."""
    kinds = [kind for kind in (Autotuner, *Autotuner.__subclasses__()) if "run" in vars(kind)]
    stock = [kind.run for kind in kinds]
    tunefleet.use(table)

    def step_with(methods):
        # So the stock side has nothing of tunefleet's in its way.
        for kind, run in zip(kinds, methods, strict=True):
            if kind.run is not run:
                kind.run = run
        step()

    steps = [functools.partial(step_with, methods) for methods in (stock, [kind.run for kind in kinds])]
    times = [[], []]
    for lap in range(200):
        for each, taken in list(zip(steps, times, strict=True))[:: 1 if lap % 2 else -1]:
            each()
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(5):
                each()
            torch.cuda.synchronize()
            taken.append(1e6 * (time.perf_counter() - started) / 5)
    on_device = one_round(dict(enumerate(steps)), laps=10, hold_cycles=20_000_000)
    # The host's speed wanders, so each time is compared with its neighbour.
    stock_us, ratio = statistics.median(times[0]), statistics.median(map(operator.truediv, times[1], times[0]))
    return dict(clock=[stock_us, stock_us * ratio], device=list(on_device.values()))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]), *sys.argv[2:])
