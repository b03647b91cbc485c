"""Decides when a job is over: its work is done, or its devices are gone, never came, or stayed busy for too long."""

from __future__ import annotations

import math
from collections.abc import Collection

from tunefleet.model import Target
from tunefleet.scheduler.options import Options
from tunefleet.scheduler.state import events as e
from tunefleet.scheduler.state.target import TargetState


class Ending:
    """How long each target has been without a device, and which were given up. The machine calls it after every step.

    A device that is busy, or on a node that is starting, is waited for until the user's own ``wait`` or ``budget``.
    One that is missing gets the default wait. The pool's status is asked for only when some device is lacking, or the
    job may be about to end.
    """

    def __init__(self, options: Options, *, elastic: bool, dry_run: bool) -> None:
        self._wanted_archs = options.arch
        self._elastic = elastic
        # Only a pool that can grow is worth waiting for.
        self._missing_wait_s = min(options.missing_wait_s, options.budget or math.inf) if elastic else 0.0
        self._busy_wait_s = options.wait or math.inf
        self._budget_s = options.budget or math.inf
        self._dry_run = dry_run
        self._no_device_since_s: dict[Target, float] = {}
        self._in_sight_s: dict[Target | None, float] = {}  # when a device for it was last there or coming. None: any.
        self._given_up: dict[Target, str] = {}  # each with the message that says so
        self._told_of_waiting = False
        self._ended = False

    def decide(self, states: Collection[TargetState], now_s: float, pool: e.PoolStatus | None) -> list[e.Instruction]:
        """``pool`` is given only in the step in which it arrives, so it is never out of date."""
        if self._ended:
            return []
        for state in states:
            if state.devices:
                self._no_device_since_s.pop(state.target, None)
                self._given_up.pop(state.target, None)  # It came while another target kept the job going.
        unfinished = [state for state in states if not state.finished and state.target not in self._given_up]
        if unfinished and all(state.devices for state in unfinished):
            return []
        if pool is None:
            return [e.AskPool()]

        for state in unfinished:
            if not state.devices and (why := self._reason_to_give_up(state.target, now_s, pool)):
                self._given_up[state.target] = why
        if any(state.target not in self._given_up for state in unfinished):
            return []
        past_deadline = now_s > self._budget_s and not self._dry_run
        if not pool.settled and not past_deadline:
            return []  # A device that has yet to answer may bring another target.
        return self._end_or_wait([state.target for state in states], now_s, pool)

    def _reason_to_give_up(self, target: Target, now_s: float, pool: e.PoolStatus) -> str | None:
        since_s = self._no_device_since_s.setdefault(target, now_s)
        if target in pool.present or pool.growing:
            self._in_sight_s[target] = now_s
        if now_s - since_s >= self._busy_wait_s or now_s >= self._budget_s:
            if target in pool.present:
                return f"every {target.device} stayed busy with other work, so the job is not finished"
        elif now_s - max(since_s, self._in_sight_s.get(target, 0.0)) < self._missing_wait_s:
            return None
        return f"no {target.device} is left to finish the job{_reasons(pool)}"

    def _end_or_wait(self, targets: list[Target], now_s: float, pool: e.PoolStatus) -> list[e.Instruction]:
        """No target has work left, but a device that the job should use may never have joined."""
        unavailable = list(self._given_up.values())
        missing = ", ".join(arch for arch in self._wanted_archs if not any(target.matches(arch) for target in targets))
        is_lacking = bool(missing) or not targets
        may_wait = now_s < min(self._busy_wait_s, self._budget_s)
        if pool.busy or (is_lacking and pool.growing):
            self._in_sight_s[None] = now_s
            if may_wait:
                return []
        may_wait = may_wait and now_s - self._in_sight_s.get(None, 0.0) < self._missing_wait_s
        if may_wait and (is_lacking or pool.passed_over):
            return self._tell_of_waiting(missing or ("a device" if is_lacking else ", ".join(pool.passed_over)))
        if pool.busy:
            unavailable += (
                f"{devices} stayed busy with other work, so nothing was tuned on it" for devices in pool.busy
            )
        elif is_lacking:
            unavailable.append(self._no_device_message(missing, pool))
        passed_over = (
            f"{devices} stayed busy, and may be of a model that was not tuned" for devices in pool.passed_over
        )
        self._ended = True
        return [e.EndJob(tuple(unavailable), tuple(passed_over))]

    def _tell_of_waiting(self, wanted: str) -> list[e.Instruction]:
        if self._told_of_waiting:
            return []
        self._told_of_waiting = True
        return [e.Tell(f"waiting up to {self._missing_wait_s:g} s for {wanted} (see --wait)")]

    def _no_device_message(self, missing: str, pool: e.PoolStatus) -> str:
        place = "the cluster" if self._elastic else "this host"
        lack = f"no device that matches {missing}" if missing else "no usable device"
        found = sorted({f"{target.device} ({target.arch})" for target in pool.found})
        instead = f"; it has {', '.join(found)}" if found else ""
        return f"{place} has {lack}{instead}{_reasons(pool)}"


def _reasons(pool: e.PoolStatus) -> str:
    return "".join(f"\n  {worker}: {reason}" for worker, reason in pool.unusable.items())
