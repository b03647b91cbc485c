"""Job M: three training steps of a small language model. As a script it knows nothing of tunefleet.

It needs fla-core and flash-linear-attention 0.6.2. Given a table, it compares later steps with and without tunefleet.
"""

import json
import sys
import time

import torch
from fla.models import GLAConfig, GLAForCausalLM
from triton.runtime import Autotuner

benchmarks, bench = [], Autotuner._bench
Autotuner._bench = lambda *args, **kwargs: benchmarks.append(1) or bench(*args, **kwargs)

torch.manual_seed(0)
config = GLAConfig(hidden_size=1024, num_hidden_layers=2, num_heads=8, vocab_size=32000)
model = GLAForCausalLM(config).cuda().bfloat16()
tokens = torch.randint(32000, (2, 2048), device="cuda")


def step():
    loss = model(tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return loss.item()


started = time.time()
loss = step()
result = dict(started=started, first_step_s=time.time() - started, loss=loss)
step()
step()
result["benchmarks"] = len(benchmarks)
if sys.argv[1:]:
    import later_steps

    result.update(later_steps.compared(step, table=sys.argv[1]))
print(json.dumps(result), flush=True)
