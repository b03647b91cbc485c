"""Times a step as its library has tuned it, under a table, and while it is recorded: in turns, in one process."""

import operator
import statistics
import tempfile
import time
from pathlib import Path

import torch
from triton.runtime import Autotuner, JITFunction

LAPS = 100


def compared(step, table):
    """The stock step's time, and each other's over it. The host's speed wanders, so each lap is compared by itself."""
    kinds = [kind for kind in (JITFunction, Autotuner, *Autotuner.__subclasses__()) if "run" in vars(kind)]
    stock = [kind.run for kind in kinds]

    import tunefleet
    from tunefleet.backends import interception, registry
    from tunefleet.capture.recorder import Recorder
    from tunefleet.recording import folder

    tunefleet.use(table)
    routed, server = [kind.run for kind in kinds], interception.server
    with tempfile.TemporaryDirectory() as recording:
        folder.create(Path(recording))
        recorder = Recorder(recording, with_values=False, spool=None)
        registry.watch_launches(recorder.on_launch)
        watched = [kind.run for kind in kinds]
        # The stock side has nothing of tunefleet's in its way.
        sides = dict(stock=(stock, None, None), served=(routed, server, None), recorded=(watched, None, recorder))
        times = {name: [] for name in sides}
        for lap in range(LAPS):
            for name in list(sides)[:: 1 if lap % 2 else -1]:
                methods, server, interceptor = sides[name]
                for kind, run in zip(kinds, methods, strict=True):
                    kind.run = run
                interception.set_server(server)
                with interception.intercepting(interceptor):
                    times[name].append(_step_us(step))
    ratios = {name: statistics.median(map(operator.truediv, times[name], times["stock"])) for name in sides}
    return dict(ratios, stock_us=statistics.median(times["stock"]))


def _step_us(step):
    step()
    torch.cuda.synchronize()
    started = time.perf_counter()
    for _ in range(2):
        step()
    torch.cuda.synchronize()
    return 1e6 * (time.perf_counter() - started) / 2
