"""Job C, fla-core's chunk_gla forward and backward: as a workload, and as a script that makes one plain call."""

import json
import statistics
import sys
import time

import torch
import triton
from fla.ops.gla import chunk_gla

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
    """After its first call, times the operation as it was tuned, and in turns with that as a table has it."""
    benchmarks, bench = [], triton.runtime.Autotuner._bench
    triton.runtime.Autotuner._bench = lambda *args, **kwargs: benchmarks.append(1) or bench(*args, **kwargs)
    with torch.device("cuda"):
        inputs = [x.requires_grad_() for x in gla(**case)]

    def step():
        torch.autograd.grad(chunk_gla(*inputs)[0], inputs, inputs[2].detach())

    step()
    torch.cuda.synchronize()
    result = dict(first_call_ended=time.time(), benchmarks=len(benchmarks))
    times = {None: [], table: []} if table else {}
    for _ in range(15):
        for source, taken in times.items():
            tunefleet.use(source)
            step()
            torch.cuda.synchronize()
            started = time.perf_counter()
            for _ in range(20):
                step()
            torch.cuda.synchronize()
            taken.append((time.perf_counter() - started) / 20)
    print(json.dumps({**result, "step_us": [1e6 * statistics.median(taken) for taken in times.values()]}))


if __name__ == "__main__":
    main(*json.loads(sys.argv[1]), *sys.argv[2:])
