"""A timer that shares no code with tunefleet's, for judging its winners."""

import statistics

import torch


def one_round(calls: dict, laps: int = 40, hold_cycles: int = 500_000) -> dict:
    """Each call's median time in µs. They take turns, with a cold cache and the host's time kept out."""
    flush = torch.empty(64 << 20, dtype=torch.int32, device="cuda")
    events = {name: [] for name in calls}
    for lap in range(laps + 1):
        for name in list(calls)[:: 1 if lap % 2 else -1]:
            for _ in range(3):
                start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
                torch.cuda._sleep(hold_cycles)
                flush.zero_()
                start.record()
                calls[name]()
                end.record()
                events[name] += [(start, end)] * bool(lap)
    torch.cuda.synchronize()
    return {name: 1e3 * statistics.median(a.elapsed_time(b) for a, b in pairs) for name, pairs in events.items()}
