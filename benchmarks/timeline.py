"""Runs one job and prints where its time went: when each kind of task began and ended, and how long it kept workers busy.

Usage: timeline.py WORKLOAD CASES_AS_JSON OPTIONS_AS_JSON. The last line is the job's result, with every task, as JSON.
"""

import itertools
import json
import sys
import time

import psutil

import tunefleet
from tunefleet.api import running
from tunefleet.scheduler.state import events
from tunefleet.workers import protocol

STARTED = time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + psutil.Process().create_time() - psutil.boot_time()


def now_s():
    return round(time.time() - STARTED, 3)


def watch(pool, tasks):
    """Has the pool note each task in ``tasks``, by its number."""
    send, poll = pool.send, pool.poll

    def noting_send(worker, number, task):
        size = len(getattr(task, "builds", None) or getattr(task, "configs", None) or [task])
        tasks[number] = dict(kind=type(task).__name__, worker=worker, size=size, start_s=now_s(), replies=[])
        send(worker, number, task)

    def noting_poll(timeout_s):
        heard = poll(timeout_s)
        for event in heard:
            if isinstance(event, events.Joined):
                kind = "Start device" if event.hello.target else "Start compiler"
                tasks[event.worker] = dict(kind=kind, worker=event.worker, size=1, start_s=0, end_s=now_s())
            elif isinstance(event, events.Replied) and isinstance(event.reply, protocol.Done):
                tasks[event.number]["end_s"] = now_s()
            elif isinstance(event, events.Replied):
                tasks[event.number]["replies"].append((type(event.reply).__name__, now_s()))
        return heard

    pool.send, pool.poll = noting_send, noting_poll
    return pool


def summary(tasks):
    lines = [f"{'task':<15}{'count':>6}{'items':>7}{'from s':>8}{'to s':>7}{'busy s':>8}{'longest s':>11}"]
    kinds = itertools.groupby(sorted(tasks, key=lambda task: task["kind"]), key=lambda task: task["kind"])
    for of_kind in sorted((list(group) for _, group in kinds), key=lambda group: max(task["end_s"] for task in group)):
        took_s = [task["end_s"] - task["start_s"] for task in of_kind]
        first_s, last_s = min(task["start_s"] for task in of_kind), max(task["end_s"] for task in of_kind)
        counts = f"{of_kind[0]['kind']:<15}{len(of_kind):>6}{sum(task['size'] for task in of_kind):>7}"
        lines.append(f"{counts}{first_s:>8.1f}{last_s:>7.1f}{sum(took_s):>8.1f}{max(took_s):>11.1f}")
    return "\n".join(lines)


def main(workload, cases, options):
    tasks, open_pool = {}, running.open_pool
    running.open_pool = lambda *arguments: watch(open_pool(*arguments), tasks)
    result = tunefleet.tune(workload, json.loads(cases), **json.loads(options))
    ended = [{"end_s": now_s(), **task} for task in tasks.values()]
    profile = f"{summary(ended)}\nThe job returned at {now_s():.1f} s."
    print(json.dumps(dict(result.to_json(), profile=profile, tasks=ended)))


if __name__ == "__main__":
    main(*sys.argv[1:])
